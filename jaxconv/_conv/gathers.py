"""An x that is gathered: padded with its own values, repeated, or joined behind a `head`.

Where no kernel reads it so, it is copied. Its gradient is the copy's, folded, unless a
convolution of dy gives it directly.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Results, accumulator
from jaxconv._conv.geometry import Axis
from jaxconv._conv.problem import ConvProblem
from jaxconv._core.lowering import Core
from jaxconv._sharding.types import derived_type

SOURCES = "head", "x"  # in the order in which they are joined
DX: Results = (("dx", ()),)


def _unjoined(problem: ConvProblem, **geometry: Any) -> ConvProblem:
    inputs = tuple(pair for pair in problem.inputs if pair[0] != "head")
    return dataclasses.replace(
        problem, geometry=problem.geometry._replace(**geometry), inputs=inputs, join=None
    )


def of_the_copy(problem: ConvProblem) -> ConvProblem:
    """The problem whose x holds all that already."""
    axes = tuple(
        Axis(a.low + a.input + a.high, a.kernel, a.stride, a.dilation, 0, 0)
        if a.mode
        else a._replace(repeats=1)
        for a in problem.geometry.axes
    )
    return _unjoined(problem, axes=axes)


def _copy(problem: ConvProblem, sources: Arrays) -> jax.Array:
    x, roles = sources["x"], problem.item_roles("x")
    if problem.join:
        x = jnp.concatenate([sources["head"], x], problem.join[0] - len(roles))
    for position, a in enumerate(problem.geometry.axes):
        axis = roles.index(position) - len(roles)
        if a.repeats > 1 or a.mode:  # The copies' gradients are summed in the wider dtype.
            x = x.astype(accumulator(x.dtype))
        if a.repeats > 1:
            x = x.repeat(a.repeats, axis)
        if a.mode:
            widths = [(0, 0)] * x.ndim
            widths[axis] = a.low, a.high
            x = jnp.pad(x, widths, a.mode.name)
    return x.astype(sources["x"].dtype)


def _of_sources(results: Results) -> list[str]:
    return [name for name, _ in results if name in ("dx", "dhead")]


def on_a_copy(core: Core, problem: ConvProblem, arrays: Arrays, results: Results) -> Arrays:
    """`core` of a bare convolution, which sees one x, and only zeros as padding."""
    if (inner := of_the_copy(problem)) == problem:
        return core(problem, arrays, results)
    copy, wanted = functools.partial(_copy, problem), _of_sources(results)
    operands = {n: copy(arrays) if n == "x" else a for n, a in arrays.items() if n != "head"}
    rest = tuple(result for result in results if result[0] not in wanted)
    outputs = dict(core(inner, operands, DX * bool(wanted) + rest))
    if wanted:
        dx = outputs.pop("dx")
        batch, like = inner.batch_shape("dx", dx), jax.typeof(dx)
        types = {
            name: derived_type(like, batch + problem.item_shape(name), dx.dtype)
            for name in SOURCES[not problem.join :]
        }
        (folded,) = jax.linear_transpose(copy, types)(dx)
        outputs |= {name: folded[problem.primal(name)] for name in wanted}
    return outputs


def dx_passes(problem: ConvProblem, results: Results) -> Iterator[tuple[str, ConvProblem, slice]]:
    """The plain problems whose dx are the wanted gradients, each with its share of w's inputs.

    For one part of a join, the other counts as padding. A gradient that needs the copy's has no
    name.
    """
    g, wanted = problem.geometry, _of_sources(results)
    axis, length = problem.join or (len(g.axes), 0)
    if wanted and not (g.is_invertible and not any(a.mode for a in g.axes[axis : axis + 1])):
        yield "", of_the_copy(problem), slice(None)
        return
    whole = (*g.each("input"), g.in_channels)[axis]
    for name in wanted:
        begin, end = (0, length) if name == "dhead" else (length, whole)
        if axis == len(g.axes):
            yield name, _unjoined(problem, in_channels=end - begin), slice(begin, end)
            continue
        a = g.axes[axis]
        own = a._replace(input=end - begin, low=a.low + begin, high=a.high + whole - end)
        axes = (*g.axes[:axis], own, *g.axes[axis + 1 :])
        yield name, _unjoined(problem, axes=axes), slice(None)


def is_direct(problem: ConvProblem, results: Results) -> bool:
    """Whether one call can give these."""
    return not _of_sources(results) or (problem.geometry.is_invertible and not problem.join)
