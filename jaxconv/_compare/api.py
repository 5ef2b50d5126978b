"""The public `compare`."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxconv._compare import agreement, clock, profile
from jaxconv._compare.comparison import Comparison
from jaxconv._compare.program import Call, Program
from jaxconv._compare.wide_sums import with_wide_sums
from jaxconv._core.options import options
from jaxconv._graph.holders import Snapshot


class _Side(NamedTuple):
    program: Program
    results: list[np.ndarray]
    first_call: float


def _say(text: str) -> None:
    print(f"jaxconv.compare: {text}…", file=sys.stderr, flush=True)


def _results(program: Program, arrays: Sequence[Any]) -> list[np.ndarray]:
    return list(map(agreement.on_host, program.repeating(arrays)()))


def _start(call: Call) -> _Side:
    start = time.perf_counter()
    program = Program(call)
    compiling, run = time.perf_counter() - start, program.repeating(call.arrays)
    start, results = time.perf_counter(), jax.block_until_ready(run())
    first_call = compiling + time.perf_counter() - start
    return _Side(program, list(map(agreement.on_host, results)), first_call)


def _with_wide_sums(stock: _Side, call: Call) -> list[np.ndarray]:
    if (jaxpr := with_wide_sums(stock.program.jaxpr)) is stock.program.jaxpr:
        return stock.results
    return list(map(agreement.on_host, jax.jit(jaxpr_as_fun(jaxpr))(*call.arrays)))


def _time(program: Program, call: Call) -> tuple[float, dict[str, float]]:
    run = program.repeating(call.arrays)
    seconds, parts = clock.median_seconds(run, jax.block_until_ready), {}
    if jax.default_backend() == "gpu":
        with contextlib.suppress(RuntimeError):  # The caller may be profiling already.
            parts = profile.seconds_by_part(run)
    return seconds, parts


@contextlib.contextmanager
def _refusing_outside_state() -> Iterator[None]:
    """A trace of a step with state of its own would leave tracers in place of that state."""
    snapshot = Snapshot(jax.live_arrays())
    try:
        yield
    finally:
        if changed := snapshot.undo_tracers():
            raise ValueError(
                f"step must keep its state in its arguments or its results, but it changes an array"
                f" in a {changed[0]}. That has been undone. In Keras, use `model.stateless_call`."
            )


def _compare(call: Call) -> Comparison:
    _say("compiling the step")
    with _refusing_outside_state():
        ours = _start(call)
    if not ours.results:
        raise ValueError(
            "step must return an array or change one in its arguments, but did neither"
        )
    _say("compiling it for stock JAX")
    with options(implementation="xla"):
        stock = _start(call)
    types = [[(r.shape, r.dtype.name) for r in side.results] for side in (ours, stock)]
    if ours.program.names != stock.program.names or types[0] != types[1]:
        raise ValueError(f"step must give the same arrays both ways, got {types[0]} and {types[1]}")
    _say("timing both")
    (seconds, parts), (stock_seconds, stock_parts) = (_time(s.program, call) for s in (ours, stock))
    _say("measuring stock's rounding noise")
    distances = agreement.distances(
        stock.program.names,
        call.arrays,
        ours.results,
        stock.results,
        lambda arrays: _results(stock.program, arrays),
        lambda: _with_wide_sums(stock, call),
        agreement.last_bit_of(stock.program.jaxpr),
    )
    return Comparison(
        seconds=seconds,
        stock_seconds=stock_seconds,
        memory=sum(ours.program.memory),
        stock_memory=sum(stock.program.memory),
        first_call=ours.first_call,
        stock_first_call=stock.first_call,
        arrays=tuple(distances),
        has_kernels=ours.program.has_kernels,
        has_fp8=ours.program.has_fp8,
        parts=parts,
        stock_parts=stock_parts,
    )


def compare(step: Callable[..., Any]) -> Callable[..., Comparison]:
    """Returns a function that takes `step`'s arguments, and runs it with and without jaxconv.

    `step` runs as it is, so it must use an accelerated model or function; the other side is the
    same step under `implementation="xla"`. Both are jitted, and run many times on copies of the
    arguments, which stay as they are. The result prints as a report.
    """
    if not callable(step):
        raise TypeError(f"step must be callable, got {step!r}")
    return lambda *args, **kwargs: _compare(Call(step, args, kwargs))
