"""benchmarks/publish.py, whose jobs compile side by side and are timed one at a time."""

import functools
import json
import os
import pathlib
import subprocess
import sys
import time

import pytest
from support import child_environment

from jaxconv._bench import turns

SCRIPT = pathlib.Path(__file__).parents[1] / "benchmarks/publish.py"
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
    messages = {(name, str(result)) for name, result in turns.side_by_side(jobs, 2)}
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
    assert dict(turns.side_by_side(jobs, 2, is_quiet))["takes_a_turn"] >= seen[0] + 10


def publish(*arguments):
    command = [sys.executable, SCRIPT, "--seed", "0", *arguments]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True)


def test_figures_are_saved_without_a_first_call(tmp_path):
    result = publish("--folder", tmp_path, "h100_more_depthwise/batch-1-small/*")
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "h100_more_depthwise.json").read_text())["rows"]
    assert rows["batch-1-small"].keys() == {"family", "floor", "jaxconv", "xla"}
    assert rows["batch-1-small"]["xla"].keys() == {"microseconds", "date"}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("h100/no-such/*", "no figure matches 'h100/no-such/*'"), ("h100/*", "results of 'NVIDIA")],
)
def test_a_mistake_is_refused_before_anything_runs(pattern, message):
    result = publish(pattern)
    assert result.returncode == 2 and message in result.stderr
