"""Measures the published GPU figures on this build, and writes them into the files beside it.

Layers and models compile side by side and are timed one at a time, so no first call is recorded.
For a release, those are measured afterwards.
"""

import argparse
import collections
import dataclasses
import fnmatch
import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAXCONV_RETUNE"] = "1"

import jax
import scheduler

from jaxconv._bench import backend, draw, run, steps, stored, workloads
from jaxconv._bench.models.published import PUBLISHED
from jaxconv._bench.rows import Row
from jaxconv._compare import clock

FOLDER = pathlib.Path(__file__).parent
MODELS = steps.MODELS | PUBLISHED
IN_JAX, IN_TORCH = ("jaxconv", "xla"), ("torch", "compile")
XLA_FLAGS = {
    "h100_xla_nhwc": "--xla_gpu_force_conv_nhwc=true",
    "h100_xla_fusion": "--xla_gpu_experimental_enable_conv_fusion=true",
}
FIRST_CALLS = "h100_first_calls"
ROWS_PER_JOB = 8  # A process takes seconds to start, and keeps the GPU memory that it has used.
ATTEMPTS = 2  # The other jobs may have held the GPU's memory.
# What a job may hold of the GPU: its libraries and tuning, and a step's memory as the pool rounds
# it up. A larger step waits for the others by itself.
GPU_MEGABYTES, JOB_MEGABYTES, POOL_FACTOR, MOST_SHARE = 75_000, 2_000, 1.5, 1 / 3
UNKNOWN_STEP_MEGABYTES = 10_000
# XLA tries plans whose workspace is most of the GPU, and its pool would keep that from other jobs.
POOL_IN_SHARES, LEAST_POOL = 2, 1 / 8
MOST_GRADIENTS = 2**24  # to estimate the gap from
MOST_SLOWDOWN = 1.3  # Beside another process's work, times are about 2.2 times as long.


class Figure(NamedTuple):
    file: str
    subject: Row | str  # or a model's name
    implementation: str

    @property
    def name(self) -> str:
        return self.subject if isinstance(self.subject, str) else self.subject.name

    @property
    def path(self) -> str:
        return f"{self.file}/{self.name}/{self.implementation}"

    def is_in(self, results: dict[str, Any]) -> bool:
        table = results.get("models" if isinstance(self.subject, str) else "rows", {})
        return self.implementation in table.get(self.name, {})


Measurement = tuple[Figure, dict[str, Any], Any]  # The last is a sample of a model's gradients.


def every_figure(seed: int) -> Iterator[Figure]:
    listed, drawn = workloads.load(), draw.draw(seed, 150)
    sample = [row for row in listed if not row.is_norm][::4]
    ours, everyone = IN_JAX[:1], IN_JAX + IN_TORCH

    def other(name: str, implementations: tuple[str, ...]) -> Any:
        return f"h100_{name}", workloads.load(FOLDER / f"{name}.json"), implementations

    forward = [
        dataclasses.replace(row, name=f"forward-{row.name}", grads="")
        for row in workloads.load(FOLDER / "wide.json")
        if row.dtype == "bfloat16"
    ]
    for file, subjects, implementations in (
        ("h100_published", PUBLISHED, everyone),
        ("h100", [*steps.MODELS, *listed], everyone),
        ("h100_drawn", drawn, ours),
        ("h100_drawn", drawn[::3], everyone[1:]),
        ("h100_lopsided", draw.draw(seed, 60, "lopsided"), ("jaxconv", "torch")),
        ("h100_drawn_norms", draw.draw(seed, 48, "norms"), IN_JAX),
        *(other(name, IN_JAX) for name in ("more_narrow", "more_depthwise", "far_apart")),
        other("wide", ("jaxconv", "fp8", "torch")),
        ("h100_wide_forward", forward, ("jaxconv", "fp8", "torch")),
        ("h100_published", [name for name in PUBLISHED if "f32" not in name], ["fp8"]),
        ("h100", ["video-vae-decoder-f32"], ["fp8"]),
        *(other(name, ours) for name in ("awkward", "video_shards", "tenfold")),
        *((file, ["resnet-50-batch-norm", "convnext-t", *sample], ["xla"]) for file in XLA_FLAGS),
    ):
        for subject in subjects:
            is_timed = (
                subject.is_timed_on
                if isinstance(subject, Row)
                else functools.partial(steps.is_written_for, MODELS[subject])
            )
            yield from (Figure(file, subject, name) for name in implementations if is_timed(name))


def measure(figures: list[Figure], parents_backend: str, share: float) -> Iterator[Measurement]:
    """In a new process. The figures share a file and an implementation.

    A failure ends it. After one, JAX may be on the CPU, or PyTorch inside a graph's capture.
    """
    if flags := XLA_FLAGS.get(figures[0].file):
        os.environ["XLA_FLAGS"] = flags
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(max(POOL_IN_SHARES * share, LEAST_POOL))
    backend.require(parents_backend)
    for figure in figures:
        if isinstance(figure.subject, Row):
            yield figure, run.measure(figure.subject, figure.implementation), None
        else:
            result, gradients = steps.measure_here(MODELS[figure.subject], figure.implementation)
            yield figure, result, gradients[:: 1 + gradients.size // MOST_GRADIENTS].copy()


def grouped(figures: list[Figure], failed: Container[str]) -> dict[str, list[Figure]]:
    """Each job's figures. A model has a process to itself, since XLA keeps what it has tuned.

    So has a row that has failed, since it may fail again.
    """
    groups: list[list[Figure]] = []
    rows = collections.defaultdict(list)
    for figure in figures:
        if isinstance(figure.subject, Row) and figure.path not in failed:
            rows[figure.file, figure.implementation].append(figure)
        else:
            groups.append([figure])
    for alike in rows.values():
        groups += [alike[i : i + ROWS_PER_JOB] for i in range(0, len(alike), ROWS_PER_JOB)]
    return {group[0].path: group for group in groups}


def memory_share(figure: Figure, failures: int) -> float:
    """A model's follows the most that it has needed in the published results."""
    if failures:
        return MOST_SHARE
    if isinstance(figure.subject, Row):
        return JOB_MEGABYTES / GPU_MEGABYTES
    sides = published_models().get(figure.subject, {}).values()
    step = max((s["megabytes"] for s in sides if "megabytes" in s), default=UNKNOWN_STEP_MEGABYTES)
    return min((JOB_MEGABYTES + POOL_FACTOR * step) / GPU_MEGABYTES, MOST_SHARE)


@functools.cache
def published_models() -> dict[str, Any]:
    files = [FOLDER / "h100.json", FOLDER / "h100_published.json"]
    results = (json.loads(file.read_bytes()) for file in files if file.exists())
    return {name: model for one in results for name, model in one.get("models", {}).items()}


def quiet_gpu_check() -> Callable[[], bool]:
    """Whether some milliseconds of work take as long as they do now, when no job is running."""
    if jax.default_backend() != "gpu":
        return lambda: True
    add, x = jax.jit(lambda x: x + 1), jax.numpy.zeros(2**26)

    def seconds() -> float:
        return clock.seconds(
            lambda: functools.reduce(lambda y, _: add(y), range(48), x).block_until_ready()
        )

    undisturbed = min(seconds() for _ in range(10))
    return lambda: seconds() < MOST_SLOWDOWN * undisturbed


def measurements(figures: list[Figure], at_once: int) -> Iterator[Measurement]:
    """What fails is tried again in a new process. What has a time is never timed again."""
    missing, is_quiet = {figure.path: figure for figure in figures}, quiet_gpu_check()
    failures: collections.Counter[str] = collections.Counter()
    while left := [figure for path, figure in missing.items() if failures[path] < ATTEMPTS]:
        groups = grouped(left, failures)
        shares = {name: memory_share(group[0], failures[name]) for name, group in groups.items()}
        jobs = {
            name: functools.partial(measure, group, jax.default_backend(), shares[name])
            for name, group in groups.items()
        }
        for name, message in scheduler.side_by_side(jobs, at_once, is_quiet, shares.__getitem__):
            if not isinstance(message, ChildProcessError):
                del missing[message[0].path]
                yield message
            elif unfinished := [figure.path for figure in groups[name] if figure.path in missing]:
                failures[unfinished[0]] += 1
                print(f"{unfinished[0]} failed: {message}", flush=True)


def without_other_draws(results: dict[str, Any], known: Container[str]) -> dict[str, Any]:
    """The means are over a file's rows, so a new seed's replace those of the last."""
    return results | {"rows": {name: row for name, row in results["rows"].items() if name in known}}


def record(
    figures: list[Figure], at_once: int, files: dict[str, dict[str, Any]], folder: pathlib.Path
) -> set[str]:
    """Saves each figure as it arrives, and returns their paths."""
    done, gradients = set(), collections.defaultdict(dict)

    def result_of(figure: Figure) -> dict[str, Any]:
        if isinstance(figure.subject, Row):
            return stored.of_row(files[figure.file], figure.subject)
        return stored.of_model(files[figure.file], figure.subject)

    results = {figure.path: result_of(figure) for figure in figures}  # in the tables' order
    for figure, measured, gradient in measurements(figures, at_once):
        result = results[figure.path]
        measured.pop("first_call_seconds", None)
        result[figure.implementation] = stored.stamped(measured)
        if gradient is not None:
            (sides := gradients[figure.file, figure.name])[figure.implementation] = gradient
            if gap := steps.gradient_gap(sides):
                result["jaxconv"] |= stored.stamped(gap)
        stored.save(files[figure.file], folder / f"{figure.file}.json")
        done.add(figure.path)
        print(f"{figure.path} {measured['microseconds']:,.0f} µs", flush=True)
    return done


def record_first_calls(seed: int, folder: pathlib.Path) -> bool:
    """In a process to itself, which finds jaxconv's cache and the driver's both empty."""
    command = [
        sys.executable,
        "-m",
        "jaxconv",
        "bench",
        "--draw",
        str(seed),
        "50",
        "--only",
        *IN_JAX,
    ]
    with tempfile.TemporaryDirectory() as empty:
        caches = {name: f"{empty}/{name}" for name in ("JAXCONV_CACHE_DIR", "CUDA_CACHE_PATH")}
        file = folder / f"{FIRST_CALLS}.json"
        return not subprocess.call([*command, "--json", file], env=os.environ | caches)


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="of file/name/implementation, as 'h100/bn-*/xla'"
    )
    parser.add_argument("--seed", type=int, required=True, help="of the drawn layers")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--folder", type=pathlib.Path, default=FOLDER, help="of the results")
    parser.add_argument(
        "--release",
        action="store_true",
        help="drop all old figures first, and add first calls",
    )
    parser.add_argument(
        "--resume", action="store_true", help="measure only what the files lack, to finish a run"
    )
    arguments = parser.parse_args()
    if arguments.release and arguments.patterns != ["*"]:
        parser.error(f"--release measures every figure, but got the patterns {arguments.patterns}")
    if arguments.jobs < 1:
        parser.error(f"--jobs must be 1 or more, got {arguments.jobs}")
    known, wanted = {figure.path: figure for figure in every_figure(arguments.seed)}, {}
    for pattern in arguments.patterns:
        if not (matches := fnmatch.filter(known, pattern)):
            parser.error(f"no figure matches {pattern!r}; one is {next(iter(known))}")
        wanted |= {path: known[path] for path in matches}
    names = {figure.file for figure in wanted.values()} | set([FIRST_CALLS] * arguments.release)
    paths = {name: arguments.folder / f"{name}.json" for name in names}
    try:
        files = {name: stored.load(path) for name, path in paths.items()}
    except (OSError, ValueError) as error:
        parser.error(f"--folder: {error}")
    published_models()  # before their files go
    if arguments.resume:
        wanted = {path: one for path, one in wanted.items() if not one.is_in(files[one.file])}
    elif arguments.release:
        for name, path in paths.items():
            path.unlink(missing_ok=True)
            files[name] = stored.load(path)
    rows = {figure.name for figure in known.values()}
    files = {name: without_other_draws(results, rows) for name, results in files.items()}
    done = record(list(wanted.values()), arguments.jobs, files, arguments.folder)
    missing = [path for path in wanted if path not in done]
    if arguments.release and not record_first_calls(arguments.seed, arguments.folder):
        missing.append(FIRST_CALLS)
    return f"Not measured: {' '.join(missing)}" if missing else None


if __name__ == "__main__":
    sys.exit(main())
