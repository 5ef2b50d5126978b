"""Traces a call on its own arguments, and afterwards leaves no sign that it was traced.

`jax.jit` rebuilds arguments and results as pytrees, and loses side effects. Here the function gets
the caller's objects, and may store arrays wherever it likes. Every tracer that outlives the trace
is a result of the jaxpr, and is replaced by its value where it lies.
"""

import copy
import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import find_top_trace

from jaxconv._graph import holders
from jaxconv._graph.match.jaxprs import evaluate, with_equations

_ADVICE = (
    "jaxconv.accelerate traces its function, as jax.jit does. Put it around the loss or the"
    " model's forward pass, with the model among the arguments, and keep the training loop and"
    " whatever needs an array's value outside. In Keras, wrap `model.compute_loss_and_updates`."
)


def _nnx_states(root: Any) -> list[Any]:
    """nnx lets a trace change only its own objects. These say that theirs is the current one."""
    kind: Any = getattr(sys.modules.get("flax.nnx.tracers"), "TraceState", None)
    objects = holders.reachable(root, holders.with_named_globals) if kind else ()
    return [state for state in objects if type(state) is kind and state.is_valid()]


def _adopt(nnx_states: Iterable[Any]) -> None:
    for state in nnx_states:
        state.__init__()


def _advised(error: BaseException) -> BaseException:
    """Says what to do, if the error is one that only tracing causes."""
    of_tracing = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
    if (of_tracing or type(error).__name__ == "TraceContextError") and _ADVICE not in str(error):
        error.args = (f"{_ADVICE}\n\n{error}",)
    return error


class _Recording:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.result: list[Any] = []
        self.error: BaseException | None = None
        self.holders: list[Any] = []  # of the tracers, among the result and the arguments
        self.other_holders: list[Any] = []

        checks_leaks, nnx_states = jax.config.jax_check_tracer_leaks, _nnx_states(function)

        def traced() -> None:
            self._start_counting()
            _adopt(nnx_states)
            try:
                with jax.check_tracer_leaks(checks_leaks):
                    self.result.append(function())
            except BaseException as error:  # What it has done until then must hold too.
                self.error = error
            nnx_states.extend(_nnx_states([function, self.result]))
            self._stop_counting()

        with jax.check_tracer_leaks(False):
            self.jaxpr = jax.make_jaxpr(traced)()
        _adopt(nnx_states)

    # Each tracer refers to its trace's debug info. So the references to a copy of our own count the
    # tracers that are alive, and the heap is searched only if some are missing.
    def _start_counting(self) -> None:
        self._trace: Any = find_top_trace(())
        self._debug_info = self._trace.frame.debug_info
        self._counter = copy.copy(self._debug_info)
        self._no_references = sys.getrefcount(self._counter)
        self._trace.frame.debug_info = self._counter

    def _stop_counting(self) -> None:
        self._trace.frame.debug_info = self._debug_info

    def _own_tracers(self, objects: Iterable[Any]) -> list[Any]:
        found = [
            value
            for value in objects
            if issubclass(type(value), jax.core.Tracer) and value._trace is self._trace
        ]
        for tracer in found:
            tracer.parent = None  # It would keep all that it was computed from alive.
        return found

    def live_tracers(self) -> list[Any]:
        for root in (self.result, [self.result, self.function]):
            self.holders = list(holders.reachable(root))
            tracers = self._own_tracers(self.holders)
            if len(tracers) == sys.getrefcount(self._counter) - self._no_references:
                return tracers
        self._own_tracers(gc.get_referrers(self._trace))
        gc.collect()  # A value that only garbage holds must not stand in a fusion's way.
        tracers = self._own_tracers(gc.get_referrers(self._trace))
        self.other_holders = holders.holding(tracers)
        return tracers

    def unreplaced(self) -> Any:
        """An object of the caller's that still holds a tracer, if there is one."""
        for holder in holders.reachable([self.result, self.function]):
            if not isinstance(holder, jax.core.Tracer) and self._own_tracers(
                gc.get_referents(holder)
            ):
                return holder
        return None


def run_recorded(function: Callable[[], Any], rewrite: Callable[[Any], Any]) -> Any:
    """Does what `function` does, by running `rewrite` of its jaxpr."""
    recording = _Recording(function)
    tracers = recording.live_tracers()
    jaxpr = with_equations(recording.jaxpr, recording.jaxpr.eqns, [t.val for t in tracers])
    try:
        jaxpr = jaxpr if recording.error else rewrite(jaxpr)
    except Exception as error:
        recording.error = error

    pairs = []
    others = [h for h in recording.other_holders if h is not recording.holders and h is not tracers]
    for index, value in evaluate(jaxpr) if tracers or not recording.error or jaxpr.effects else ():
        pairs.append((tracers[index], value))
        # At once: a derivative rule that is still to be traced may close over it.
        holders.Replacement(pairs[-1:]).apply(others)
    holders.Replacement(pairs).apply(h for h in recording.holders if h is not recording.holders)

    # One that was found in the result may have been stored elsewhere too.
    left = [(weakref.ref(tracer), value) for tracer, value in pairs]
    del tracers, pairs, others
    recording.holders = recording.other_holders = []
    if tracers := [tracer for reference, _ in left if (tracer := reference()) is not None]:
        found = holders.holding(tracers)
        holders.Replacement((r(), value) for r, value in left if r() is not None).apply(found)
        if not recording.error and (holder := recording.unreplaced()) is not None:
            kind = type(holder).__name__
            raise TypeError(f"fn keeps a tracer in a {kind}, which cannot be changed. {_ADVICE}")
    if recording.error:
        raise _advised(recording.error)
    return recording.result[0]
