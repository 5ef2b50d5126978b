"""Max and average pooling, as the frameworks write them:

    y = lax.reduce_window(x, -inf, lax.max, window, strides, padding)
    y = lax.reduce_window(x, 0.0, lax.add, window, strides, padding) / count
    y = x.reshape(n, h // 2, 2, w // 2, 2, c).max((2, 4))

become one call each. `count` is a number, or the same sum over ones, which leaves the padding out.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxconv._arrays import KERNEL_DTYPES
from jaxconv._conv.geometry import Axis
from jaxconv._core import derivatives
from jaxconv._core.arguments import is_static
from jaxconv._core.lowering import plan_call
from jaxconv._core.notes import expected_platform
from jaxconv._core.shards import with_split
from jaxconv._graph.match import readers
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.expressions import constant
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation, as_function
from jaxconv._graph.nodes.fusion import Function, Fusion, unless_differentiated
from jaxconv._graph.scopes import Scope
from jaxconv._pool.problem import PoolProblem, Reduction
from jaxconv._pool.rules import POOLING
from jaxconv._sharding.split import typed_spec

_REDUCTIONS: dict[Any, Reduction] = {lax.reduce_window_max_p: "max", lax.reduce_window_sum_p: "sum"}
_apply = jax.jit(functools.partial(derivatives.apply, POOLING), static_argnums=0)


def _pooled_axes(eqn: Equation) -> dict[int, Axis] | None:
    """Those that a window changes. None if one is dilated, cropped or symbolic."""
    p, shape = eqn.params, eqn.invars[0].aval.shape
    fields = zip(shape, p["window_dimensions"], p["window_strides"], p["padding"], strict=True)
    axes = [Axis(size, taps, stride, 1, *padding) for size, taps, stride, padding in fields]
    pooled = {i: a for i, a in enumerate(axes) if a != Axis(a.input, 1, 1, 1, 0, 0)}
    if not all(is_static(a) and min(a) >= 0 for a in pooled.values()):
        return None
    is_dilated = {*p["base_dilation"], *p["window_dilation"]} != {1}
    return None if is_dilated else {i: Axis._make(map(int, a)) for i, a in pooled.items()}


class _Found(NamedTuple):
    eqns: list[Equation]
    source: Atom
    pooled: dict[int, Axis] | None
    reduction: Reduction


def _by_window(graph: Graph, eqn: Equation) -> _Found:
    (x,) = eqn.invars
    return _Found([eqn], x, _pooled_axes(eqn), _REDUCTIONS[eqn.primitive])


def _by_reshape(graph: Graph, eqn: Equation) -> _Found | None:
    """Each reduced axis is the inner part of one of x's."""
    reshape, reduced = Chain.start(graph, eqn.invars[0]).neighbour(onward=False), eqn.params["axes"]
    if not reshape or reshape.primitive is not lax.reshape_p or reshape.params["dimensions"]:
        return None
    (x,), parts = reshape.invars, eqn.invars[0].aval.shape
    if any(i < 2 or i - 1 in reduced for i in reduced) or not is_static(parts[1:]):
        return None
    shape, pooled = list[int](), {}
    for i, size in enumerate(parts):
        if i in reduced:
            shape[-1] *= size
            pooled[len(shape) - 1] = Axis(shape[-1], size, size, 1, 0, 0)
        else:
            shape.append(size)
    return _Found([reshape, eqn], x, pooled, "shared max") if x.aval.shape == tuple(shape) else None


_FINDERS = {**dict.fromkeys(_REDUCTIONS, _by_window), lax.reduce_max_p: _by_reshape}


def _counts_taps(graph: Graph, atom: Any, pooled: dict[int, Axis]) -> bool:
    eqn = graph.producer(atom)
    if eqn is None or eqn.primitive is not lax.reduce_window_sum_p:
        return False
    # Sums of ones stop growing in 16 bits, but not before the most taps that the kernels take.
    found = _pooled_axes(eqn) if constant(graph, eqn.invars[0]) == 1 else None
    return found is not None and list(found.values()) == list(pooled.values())


def _averaged(
    chain: Chain, problem: PoolProblem, pooled: dict[int, Axis]
) -> tuple[Chain, PoolProblem]:
    """Past a sum's division."""
    found = chain.past("div", True, range(chain.view.op_rank)) or chain.past("mul", True, ())
    if found is None:
        return chain, problem
    (divided, operand), divides = found, found[0].eqns[-1].primitive is lax.div_p
    value = constant(chain.graph, operand.atom)
    if value and math.isfinite(value):
        return divided, dataclasses.replace(problem, factor=1 / value if divides else value)
    counter = chain.graph.producer(operand.atom)
    if divides and _counts_taps(chain.graph, operand.atom, pooled):
        own = [operand.view.axes[operand.positions[i]] for i in _pooled_axes(counter) or ()]
        if all(axis in (None, i) for axis, i in zip(own, pooled, strict=True)):
            return divided, dataclasses.replace(problem, reduction="mean")
    return chain, problem


def _order(rank: int, pooled: dict[int, Axis]) -> tuple[list[int], list[int], int]:
    """The batch axes, the spatial ones, and the channels'. Channels come last, or else second."""
    channel = rank - 1 if rank - 1 not in pooled else min(min(pooled) - 1, 1)
    batch = [i for i in range(min(pooled)) if i != channel]
    return batch, [i for i in range(min(pooled), rank) if i != channel], channel


def _is_fast(problem: PoolProblem, samples: Any, saved: tuple[str, ...] = ()) -> bool:
    x = jax.ShapeDtypeStruct((samples, *problem.item_shape("x")), problem.dtype)
    results = tuple((name, ()) for name in ("y", *saved))
    call = plan_call(POOLING.forward_p.name, expected_platform(), problem, {"x": x}, results)
    return call is not None and bool(call.plan.engines) and not call.falls_back


def _in_turn(eqns: list[Equation], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda value, eqn: as_function(eqn)(value), eqns, x)


def lift(graph: Graph, eqn: Equation, scope: Scope) -> Fusion | None:
    if not (found := eqn.primitive in _FINDERS and _FINDERS[eqn.primitive](graph, eqn)):
        return None
    eqns, source, pooled, reduction = found
    x, out, options = source.aval, eqn.outvars[0].aval, scope.of(eqn).for_call()
    if options.implementation == "xla" or not pooled or constant(graph, source) is not None:
        return None
    batch, spatial, channel = _order(x.ndim, pooled)
    if x.dtype not in KERNEL_DTYPES or out.weak_type or 0 in x.shape + out.shape:
        return None
    inner = [*spatial, channel]
    if channel < 0 or len(spatial) > 3 or not is_static(tuple(x.shape[i] for i in inner)):
        return None

    dtype = x.dtype
    axes = tuple(pooled.get(i, Axis(x.shape[i], 1, 1, 1, 0, 0)) for i in spatial)
    problem = PoolProblem(dtype, (("x", dtype),), None, options, reduction, axes, x.shape[channel])
    result = Chain.start(graph, eqn.outvars[0], may_cast=False)
    if problem.reduction == "sum":
        result, problem = _averaged(result, problem, pooled)
    samples, spec = math.prod(x.shape[i] for i in batch), typed_spec(x)
    if any(spec[i] for i in inner):
        types = {"x": jax.ShapeDtypeStruct((samples, *problem.item_shape("x")), dtype)}
        problem = with_split(
            problem, x.sharding.mesh, types, {"x": [(), *(spec[i] for i in inner)]}
        )
    if not _is_fast(problem, samples, problem.saved(["dx"])):
        return None

    def pool(x: jax.Array) -> jax.Array:
        x = x.transpose(*batch, *inner)
        y = _apply(problem, {"x": x if batch else x[None]})["y"]
        y = (y if batch else y[0]).transpose(np.argsort(batch + inner))
        return result.named(result.view.from_op(y) if result.eqns else y)

    function: Function = pool
    if options.implementation == "auto":
        # Convolutions run channels last, so XLA cancels the transposes between them and the call.
        is_last = channel == x.ndim - 1 and not readers.is_transposed(graph, source)
        if not is_last and not readers.is_beside_conv(graph, source, result.var):
            return None
        # XLA makes the input inside its own pooling. Only a maximum's gradient makes up for that.
        if not readers.is_stored(graph, source) or not _is_fast(problem, samples):
            if not problem.is_max:
                return None
            function = unless_differentiated(functools.partial(_in_turn, eqns), pool)
    if options.note:
        options.note.shapes = x.shape, out.shape
    return Fusion(eqn, [*eqns, *result.eqns], [source], [result.var], function)
