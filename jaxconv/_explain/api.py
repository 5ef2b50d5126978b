"""The public `explain`, which reads a function's jaxpr and asks the planner."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from jaxconv._core.notes import OF_A_PART, PLAIN_NORM, Inquiry, Note, expected_platform, explaining
from jaxconv._core.options import without_options
from jaxconv._explain import times
from jaxconv._explain.calls import BACKWARD, FORWARD, records_of
from jaxconv._explain.explanation import Explanation
from jaxconv._explain.nest import Nest
from jaxconv._explain.operands import Operands
from jaxconv._explain.records import Record
from jaxconv._graph import holders
from jaxconv._graph.internals import name_of, params_of
from jaxconv._graph.match import norms
from jaxconv._graph.match.jaxprs import Equation, is_backward, is_entered, opened
from jaxconv._graph.nodes import conv
from jaxconv._graph.passes import written_norm

_PLATFORMS = {"cuda": "cuda", "gpu": "cuda", "cpu": "cpu", "rocm": "rocm", "tpu": "tpu"}
_PASSES_OF_A_NORM, _PASSES_OF_ITS_GRADIENT = 3, 5  # over its input, in XLA


def explain(fn: Callable[..., Any], platform: str | None = None) -> Callable[..., Explanation]:
    """Returns a function that takes `fn`'s arguments, and lists its convolutions and norms.

    The list prints as a table of equal layers, by their estimated time. `fn` is traced as it is,
    and not run, so pass it with its `grad` and its `accelerate`. Arrays may be
    `jax.ShapeDtypeStruct`.

    Args:
      platform: `"cuda"` (or `"gpu"`), `"cpu"`, `"rocm"` or `"tpu"`; JAX's default if None. The
        device need not be present.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")
    if not isinstance(platform, str | None) or platform not in (None, *_PLATFORMS):
        raise ValueError(f"platform must be None or one of {list(_PLATFORMS)}, got {platform!r}")

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        inquiry = Inquiry(_PLATFORMS[platform] if platform else expected_platform())
        with explaining(inquiry):
            jaxpr = _live_jaxpr(as_call(fn, args, kwargs))
        return _records(Nest(jaxpr), inquiry.platform)

    return explained


def as_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The same call, with the objects that `function` is bound to among its arguments."""
    if type(function) is functools.partial:
        return as_call(function.func, (*function.args, *args), function.keywords | kwargs)
    if inspect.ismethod(function):
        return as_call(function.__func__, (function.__self__, *args), kwargs)
    return function, args, kwargs


def _live_jaxpr(call: tuple[Any, ...]) -> Any:
    """Without what no result needs. Flattening leaves the caller's nnx objects untouched."""
    leaves, tree = jax.tree.flatten(call)
    is_abstract = [isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) for leaf in leaves]

    def traced_leaves(arrays: dict[int, Any]) -> list[Any]:
        own = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        function, args, kwargs = own
        result = function(*args, **kwargs)
        # A step's results may all be changes to its arguments.
        kept = holders.reachable([result, own])
        return [value for value in kept if issubclass(type(value), jax.core.Tracer)]

    arrays = {i: leaf for i, leaf in enumerate(leaves) if is_abstract[i]}
    jaxpr = opened(jax.make_jaxpr(traced_leaves)(arrays))
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _note_on(found: norms.Norm | norms.Miss) -> Note:
    reason = found.reason if isinstance(found, norms.Miss) else "it is not under accelerate"
    x = found.x.aval
    return Note((x.shape,), op=written_norm.name_of(found), dtype=x.dtype.name, reason=reason)


class _Found(NamedTuple):
    eqn: Equation
    scope: str  # its names
    is_recomputed: bool
    note: Note | None  # if it stands for a norm in plain JAX
    barrier: str  # why `accelerate` cannot reach it; empty if it can
    trips: int


def _equations(
    graph: Nest, scope: str = "", recomputed: bool = False, barrier: str = "", trips: int = 1
) -> Iterator[_Found]:
    stock = {found.root: _note_on(found) for found in norms.find(graph) if PLAIN_NORM not in scope}
    for eqn in graph.eqns:
        if not (eqn.outvars or eqn.effects):  # JAX prunes nothing in a while loop.
            continue
        names, params = f"{scope}/{eqn.source_info.name_stack}", params_of(eqn)
        again, mark = recomputed or "rematted_computation" in names, params.get("name")
        note = mark if isinstance(mark, Note) else stock.get(eqn)
        yield _Found(eqn, names, again, note, barrier, trips)
        own = f"it is inside a {name_of(eqn)}, which accelerate does not enter" * (
            not is_entered(eqn)
        )
        again = again or params.get("differentiated", False)
        length = times.size_of((params["length"],)) if name_of(eqn) == "scan" else 1
        for inner in graph.bodies[eqn]:
            yield from _equations(inner, names, again, barrier or own, trips * length)


def _name(scope: str) -> str:
    """Without the transformations that JAX writes into a name stack."""
    scope = re.sub(
        rf"\w+\(|\)|rematted_computation|{PLAIN_NORM}|{OF_A_PART}", "", without_options(scope)
    )
    return "/".join(filter(None, scope.split("/")))


def _records(graph: Nest, platform: str) -> Explanation:
    """A norm of a convolution's weights is no layer, wherever it runs."""
    layers: list[tuple[_Found, list[Equation]]] = []  # each with its passes, if they are jaxconv's
    by_note: dict[Note, list[list[Equation]]] = {}
    operands, copies = Operands(graph), []
    for found in _equations(graph):
        eqn = found.eqn
        if eqn.primitive in FORWARD and "y" not in dict(eqn.params["results"]):
            continue  # It only measures, for a norm that a convolution has taken in.
        if eqn.primitive in FORWARD | BACKWARD:
            same = by_note.setdefault(eqn.params["problem"].options.note, [])
            if same and eqn.primitive in BACKWARD:
                # Calls of one jitted function share a note. Their backward passes come in reverse.
                next((call for call in reversed(same) if len(call) == 1), same[0]).append(eqn)
            elif not (same and found.is_recomputed):
                same.append([eqn])
                layers += [(found, same[-1])] * (eqn not in operands.kernel_makers)
        elif found.is_recomputed:
            continue
        elif eqn in operands.copies:
            copies.append(_placed(_of_copy(eqn, operands.copies[eqn]), found))
        elif eqn.primitive is jax.lax.conv_general_dilated_p or (
            found.note and eqn not in operands.kernel_makers
        ):
            layers.append((found, []))
    records = (
        _placed(record, found)
        for found, own in layers
        for record in (
            records_of(OF_A_PART in found.scope, own, platform) if own else [_of_xla(found)]
        )
    )
    return Explanation(records, copies)


def _placed(record: Record, found: _Found) -> Record:
    """With what follows from where it stands."""
    return dataclasses.replace(
        record,
        name=_name(found.scope),
        trips=found.trips,
        mapped=record.mapped if "vmap(" in found.scope else 1,
        microseconds=record.microseconds * found.trips,
        is_backward=is_backward(found.scope) and not found.is_recomputed,
    )


def _of_copy(eqn: Equation, op: str) -> Record:
    out = eqn.outvars[0].aval
    reason, time = "it copies a layer's input", times.of_passes(2, out.shape, out.dtype)
    return Record("", op, (out.shape,), out.dtype.name, ("xla",), reason=reason, microseconds=time)


def _of_xla(found: _Found) -> Record:
    eqn, out = found.eqn, found.eqn.outvars[0].aval
    if note := found.note:
        mapped = max(times.size_of(out.shape) // (times.size_of(note.marked or out.shape) or 1), 1)
        passes = _PASSES_OF_A_NORM + _PASSES_OF_ITS_GRADIENT * ("jvp(" in found.scope)
        time = times.of_passes(passes * mapped, note.shapes[0], jax.numpy.dtype(note.dtype))
        layer, reason = (note.op, note.shapes, note.dtype), note.reason
    else:
        mapped, time = 1, times.of_lax_conv(eqn)
        layer = "convolution", (*(var.aval.shape for var in eqn.invars), out.shape), out.dtype.name
        reason = conv.refusal(eqn) or "it is lax's: not under accelerate, or implementation='xla'"
    return Record(
        "", *layer, ("xla",), reason=found.barrier or reason, mapped=mapped, microseconds=time
    )
