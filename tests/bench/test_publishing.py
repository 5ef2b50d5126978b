"""benchmarks/publish.py, whose jobs compile side by side and are timed one at a time."""

import functools
import json
import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest
import scheduler
from helpers.support import child_environment

from jaxconv._bench import draw, steps, stored, turns

SCRIPT = pathlib.Path(__file__).parents[2] / "benchmarks/publish.py"
pytestmark = [pytest.mark.host, pytest.mark.slow]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def bystander(folder):
    """Its child writes until it is told to stop."""
    loop = "until [ -e stop ]; do echo >> log; sleep 0.01; done"
    yield subprocess.call(["sh", "-c", loop], cwd=folder)


def timed(folder, ending):
    log = folder / "log"
    wait_until(log.exists)
    try:
        with turns.alone(), turns.alone():
            time.sleep(0.2)
            size = log.stat().st_size
            time.sleep(0.3)
            yield log.stat().st_size - size
            if ending == "crash":
                (folder / "stop").touch()
                os._exit(3)
        wait_until(lambda: log.stat().st_size > size)
    finally:
        (folder / "stop").touch()


@pytest.mark.parametrize("ending", ["return", "crash"])
def test_the_other_jobs_pause_for_a_turn_and_go_on(ending, tmp_path):
    jobs = {
        "bystander": functools.partial(bystander, tmp_path),
        "timed": functools.partial(timed, tmp_path, ending),
    }
    messages = {(name, str(result)) for name, result in scheduler.side_by_side(jobs, 2)}
    crash = {("timed", "it ended with code 3")} if ending == "crash" else set()
    assert messages == {("bystander", "0"), ("timed", "0")} | crash


def takes_a_turn(folder):
    wait_until((folder / "log").exists)
    with turns.alone():
        yield (folder / "log").stat().st_size
    (folder / "stop").touch()


def test_a_turn_waits_while_a_paused_job_keeps_the_gpu_busy(tmp_path):
    size, seen = lambda: (tmp_path / "log").stat().st_size, []

    def is_quiet():
        seen.append(size())
        return seen[-1] >= seen[0] + 10  # only if the bystander is let go on

    jobs = {job.__name__: functools.partial(job, tmp_path) for job in (bystander, takes_a_turn)}
    assert dict(scheduler.side_by_side(jobs, 2, is_quiet))["takes_a_turn"] >= seen[0] + 10


def small():
    with turns.alone():
        yield "timed"
    yield "ends"


def large():
    yield "compiled"
    turns.go_last()
    turns.take()
    yield "timed"
    yield "ends"


@pytest.mark.parametrize("at_once", [1, 3])
def test_jobs_that_go_last_run_one_by_one_after_the_others(at_once):
    jobs = {"large 1": large, "large 2": large, "small 1": small, "small 2": small}
    order = [name for name, result in scheduler.side_by_side(jobs, at_once) if result != "compiled"]
    assert sorted(order[:4]) == ["small 1", "small 1", "small 2", "small 2"]
    assert order[4] == order[5] != order[6] == order[7]


def test_a_job_waits_for_its_share_of_memory_and_smaller_ones_pass_it(tmp_path):
    def ending_with(name):
        return functools.partial(touches_and_awaits, tmp_path, *name.split())

    shares = {"first light": 0.6, "second second": 0.6, "light light": 0.3}
    jobs = {name: ending_with(name) for name in shares}
    seen = dict(scheduler.side_by_side(jobs, 3, share_of=shares.get))
    assert seen["first light"] == ["first", "light"]
    assert seen["second second"] == ["first", "light", "second"]


def touches_and_awaits(folder, own, other):
    (folder / own).touch()
    wait_until((folder / other).exists)
    time.sleep(0.5)
    yield sorted(path.name for path in folder.iterdir())


def large_and_doomed():
    yield os.getpid()
    turns.go_last()
    yield "survived"


def test_a_job_that_dies_while_it_waits_holds_up_no_other():
    messages = []
    for name, result in scheduler.side_by_side({"doomed": large_and_doomed, "large": large}, 1):
        messages.append((name, result))
        if result == "compiled":  # The first job has made room, so it is waiting.
            os.kill(messages[0][1], signal.SIGKILL)
    assert ("large", "ends") in messages
    assert ("doomed", "it ended with code -9") in [(name, str(text)) for name, text in messages]


def publish(*arguments, script=SCRIPT):
    command = [sys.executable, script, "--seed", "0", *arguments]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True)


def test_figures_are_saved_without_a_first_call(tmp_path):
    result = publish("--folder", tmp_path, "h100_more_depthwise/batch-1-small/*")
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "h100_more_depthwise.json").read_text())["rows"]
    assert rows["batch-1-small"].keys() == {"family", "floor", "jaxconv", "xla"}
    assert rows["batch-1-small"]["xla"].keys() == {"microseconds", "date"}


FLAKY = """
import pathlib, sys
sys.path.insert(0, {folder!r})
import publish

def measure(row, implementation):
    with pathlib.Path(__file__).with_name(implementation).open("a") as attempts:
        attempts.write(".")
        if implementation == "xla" and attempts.tell() <= {failures}:
            raise MemoryError
    return dict(microseconds=1.0)

publish.run.measure = measure
if __name__ == "__main__":
    sys.exit(publish.main())
"""


@pytest.mark.parametrize("failures", [1, 2])
def test_only_a_figure_that_failed_is_tried_again(failures, tmp_path):
    script, row = tmp_path / "flaky.py", "h100_more_depthwise/batch-1-small"
    script.write_text(FLAKY.format(folder=str(SCRIPT.parent), failures=failures))
    result = publish("--folder", tmp_path, f"{row}/*", script=script)
    assert [(tmp_path / side).read_text() for side in ("jaxconv", "xla")] == [".", ".."]
    saved = json.loads((tmp_path / "h100_more_depthwise.json").read_text())["rows"]["batch-1-small"]
    assert ("xla" in saved) == (result.returncode == 0) == (failures == 1)
    assert (f"Not measured: {row}/xla" in result.stderr) == (failures == 2)


def test_a_job_has_a_small_pool_until_it_has_failed(tmp_path):
    script = tmp_path / "flaky.py"
    source = FLAKY.replace("1.0", "float(publish.os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION'])")
    script.write_text(source.format(folder=str(SCRIPT.parent), failures=1))
    publish("--folder", tmp_path, "h100_more_depthwise/batch-1-small/*", script=script)
    row = json.loads((tmp_path / "h100_more_depthwise.json").read_text())["rows"]["batch-1-small"]
    assert (row["jaxconv"]["microseconds"], row["xla"]["microseconds"]) == (0.125, 0.6667)


SPOILED = """
import sys
sys.path.insert(0, {folder!r})
import publish

spoiled = False

def measure(row, implementation):
    global spoiled
    if row.name != "batch-1-small":
        spoiled = True
        raise MemoryError
    return dict(microseconds=1e6 if spoiled else 1.0)

publish.run.measure = measure
if __name__ == "__main__":
    sys.exit(publish.main())
"""


def test_a_row_is_timed_in_a_process_in_which_nothing_has_failed(tmp_path):
    script, file = tmp_path / "spoiled.py", "h100_more_depthwise"
    script.write_text(SPOILED.format(folder=str(SCRIPT.parent)))
    result = publish("--folder", tmp_path, f"{file}/batch-1-*/xla", script=script)
    assert f"Not measured: {file}/batch-1-k3/xla {file}/batch-1-k7/xla\n" in result.stderr
    rows = json.loads((tmp_path / f"{file}.json").read_text())["rows"]
    assert rows["batch-1-small"]["xla"]["microseconds"] == 1


PARENT_ON_A_GPU = """
import sys
sys.path.insert(0, {folder!r})
import publish

if __name__ == "__main__":
    publish.jax.default_backend = lambda: "gpu"
    publish.quiet_gpu_check = lambda: lambda: True
    sys.exit(publish.main())
"""


def test_a_job_that_has_lost_the_gpu_stores_no_time(tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(PARENT_ON_A_GPU.format(folder=str(SCRIPT.parent)))
    result = publish("--folder", tmp_path, "h100_more_depthwise/batch-1-small/xla", script=script)
    assert result.returncode == 1 and "this process has the cpu" in result.stderr
    assert not list(tmp_path.glob("*.json"))


def test_a_model_that_has_lost_the_gpu_is_not_timed(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(steps.jax, "default_backend", lambda: "gpu")
    with pytest.raises(RuntimeError, match="runs on the gpu, but this process has the cpu"):
        steps.measure(steps.MODELS["hifi-gan"], ["xla"])


def test_rows_keep_their_order_whenever_they_arrive(tmp_path):
    script, names = tmp_path / "flaky.py", ["batch-1-k3", "batch-1-k7", "batch-1-small"]
    script.write_text(FLAKY.format(folder=str(SCRIPT.parent), failures=1))
    sides = zip(names, ["xla", "jaxconv", "jaxconv"], strict=True)
    paths = [f"h100_more_depthwise/{name}/{side}" for name, side in sides]
    result = publish("--folder", tmp_path, *paths, script=script)
    assert names[0] in result.stdout.splitlines()[-1]
    assert list(json.loads((tmp_path / "h100_more_depthwise.json").read_text())["rows"]) == names


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("h100/no-such/*", "no figure matches 'h100/no-such/*'"), ("h100/*", "results of 'NVIDIA")],
)
def test_a_mistake_is_refused_before_anything_runs(pattern, message):
    result = publish(pattern)
    assert result.returncode == 2 and message in result.stderr


RELEASE = """
import os, sys
sys.path.insert(0, {folder!r})
import publish

def bench(command, env):
    print(*command[2:], *(os.path.exists(env[n]) for n in ("JAXCONV_CACHE_DIR", "CUDA_CACHE_PATH")))

publish.run.measure = lambda row, implementation: dict(microseconds=1.0)
if __name__ == "__main__":
    publish.subprocess.call = bench
    every = publish.every_figure
    publish.every_figure = lambda seed: [f for f in every(seed) if "batch-1-small/xla" in f.path]
    sys.exit(publish.main())
"""


def test_a_release_keeps_no_old_figure_and_times_first_calls_with_empty_caches(tmp_path):
    script, file = tmp_path / "release.py", tmp_path / "h100_more_depthwise.json"
    script.write_text(RELEASE.format(folder=str(SCRIPT.parent)))
    stored.save(stored.load(None) | {"rows": {"old": {}}}, file)
    refused = publish("--folder", tmp_path, "--release", "*/xla", script=script)
    assert "--release measures every figure" in refused.stderr and "old" in file.read_text()
    result = publish("--folder", tmp_path, "--release", script=script)
    assert result.returncode == 0, result.stderr
    assert list(json.loads(file.read_text())["rows"]) == ["batch-1-small"]
    assert f"--json {tmp_path}/h100_first_calls.json False False" in result.stdout


def test_a_resumed_release_measures_only_what_is_missing(tmp_path):
    script, file = tmp_path / "release.py", tmp_path / "h100_more_depthwise.json"
    script.write_text(
        RELEASE.format(folder=str(SCRIPT.parent)).replace("batch-1-small/xla", "batch-1-small/")
    )
    earlier = {"xla": {"microseconds": 5}}
    stored.save(stored.load(None) | {"rows": {"batch-1-small": earlier}}, file)
    result = publish("--folder", tmp_path, "--release", "--resume", script=script)
    assert result.returncode == 0, result.stderr
    row = json.loads(file.read_text())["rows"]["batch-1-small"]
    assert (row["xla"]["microseconds"], row["jaxconv"]["microseconds"]) == (5, 1)


def test_a_new_draw_replaces_the_last(tmp_path):
    script, file = tmp_path / "flaky.py", tmp_path / "h100_drawn.json"
    script.write_text(FLAKY.format(folder=str(SCRIPT.parent), failures=0))
    kept, timed = (row.name for row in draw.draw(0, 2))
    stored.save(stored.load(None) | {"rows": {draw.draw(1, 1)[0].name: {}, kept: {}}}, file)
    result = publish("--folder", tmp_path, f"h100_drawn/{timed}/jaxconv", script=script)
    assert result.returncode == 0, result.stderr
    assert list(json.loads(file.read_text())["rows"]) == [kept, timed]


def test_the_version_that_is_recorded_is_the_one_that_python_imports(tmp_path, monkeypatch):
    for version in ("5.0", "4.0"):
        folder = tmp_path / version / f"transformers-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: transformers\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)
    assert stored.load(None)["versions"]["transformers"] == "4.0"
