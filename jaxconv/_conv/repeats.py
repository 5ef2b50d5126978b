"""The gradients of a convolution whose x is repeated, without multiplying each copy.

Repeating is dilating, and then convolving with a box of ones. The box may just as well go to the
kernel or to dy, which leaves a transposed convolution of x itself. But no sum may be rounded to 16
bits. So in float32 it goes to dy, and otherwise only to the kernel's gradient, which is float32.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._arrays import Arrays, Results, Shape
from jaxconv._conv import gathers
from jaxconv._conv.geometry import Axis, Geometry
from jaxconv._conv.problem import ConvProblem, assumed
from jaxconv._core import native
from jaxconv._core.lowering import Core, cost_of_call, plan_call
from jaxconv._sharding.types import derived_type

_MOST_REPEATS = 64  # XLA adds up a box term by term.


def boxed(array: jax.Array, factors: Shape, axes: Shape) -> jax.Array:
    """Convolved with a box of ones, which makes each of those axes longer."""
    for axis, factor in zip(axes, factors, strict=True):
        edges = [(0, 0)] * array.ndim
        shifted = (
            jnp.pad(array, [*edges[:axis], (shift, factor - 1 - shift), *edges[axis + 1 :]])
            for shift in range(factor)
        )
        array = functools.reduce(jnp.add, list(shifted))
    return array


class Shortcut(NamedTuple):
    problem: ConvProblem
    transposed: ConvProblem
    unread: Shape  # positions at the start of its dy that only padding makes
    results: Results  # that it gives

    def operands(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arrays[name] for name in ("dy", *self.problem.saved(dict(self.results)))}

    def _axes(self, name: str, array: jax.Array) -> Shape:
        roles = enumerate(self.problem.item_roles(name), len(self.problem.batch_shape(name, array)))
        return tuple(axis for axis, role in roles if role not in self.problem.channel_roles)

    def _boxed(self, name: str, array: jax.Array) -> jax.Array:
        return boxed(array, self.problem.geometry.each("repeats"), self._axes(name, array))

    def compute(self, core: Core, arrays: Arrays) -> Arrays:
        dy, is_16_bit = arrays["dy"], self.problem.dtype.itemsize == 2
        dy = dy if is_16_bit else self._boxed("dy", dy)
        for axis, a, first in zip(
            self._axes("dy", dy), self.transposed.geometry.axes, self.unread, strict=True
        ):
            dy = jax.lax.slice_in_dim(dy, first, first + a.input, axis=axis)
        operands = self.operands({**arrays, "dy": dy})
        if not is_16_bit:
            return core(self.transposed, operands, self.results)
        longer = core(self.transposed, operands, self.results)["dw"]
        shape = self.problem.batch_shape("dw", longer) + self.problem.item_shape("dw")
        like = derived_type(jax.typeof(longer), shape, longer.dtype)
        (dw,) = jax.linear_transpose(functools.partial(self._boxed, "dw"), like)(longer)
        return {"dw": dw.astype(self.problem.item_dtype("dw"))}

    def gain(self, target: str, types: Mapping[str, Any]) -> float:
        """A GPU's microseconds."""
        problem, operands = self.problem, self.operands(types)
        copied = gathers.of_the_copy(problem)
        spared = sum(
            cost_of_call(target, own, {"dy": types["dy"], other: types[other]}, (result,))
            for result in self.results
            for own, other in [(problem, "x") if result[0] == "dw" else (copied, "w")]
        )
        if problem.dtype.itemsize > 2:  # It reads and writes dy, in place of folding the copy's dx.
            more = 2 * math.prod(problem.item_shape("dy")) - math.prod(copied.item_shape("dx"))
            samples = math.prod(map(assumed, problem.batch_shape("dy", types["dy"])))
            spared -= native.module.cost_of_moving(max(more, 0) * samples * problem.dtype.itemsize)
        return spared - cost_of_call(target, self.transposed, operands, self.results)


def _of(problem: ConvProblem, results: Results) -> Shortcut:
    g, is_16_bit = problem.geometry, problem.dtype.itemsize == 2
    axes, unread = [], []
    for a in g.axes:
        more = a.repeats - 1
        small = Axis(
            a.input // a.repeats, a.kernel + is_16_bit * more, 1, 1, a.low + more, a.high + more
        )
        own = small.transposed(a.repeats)
        size = own.input + min(own.low, 0) + min(own.high, 0)
        axes.append(own._replace(input=size, low=max(own.low, 0), high=max(own.high, 0)))
        unread.append(max(-own.low, 0))
    transposed = dataclasses.replace(
        problem.with_input_dilation(g.each("repeats")),
        geometry=Geometry(tuple(axes), g.out_channels, g.in_channels, 1),
        kernel_layout=str(problem.swapped_layout),
    )
    if is_16_bit:
        inputs = tuple((dict(problem.inputs) | {"w": np.dtype(np.float32)}).items())
        transposed = dataclasses.replace(transposed, inputs=inputs, keeps_wide_kernel=True)
    wanted = ("dw",) if is_16_bit else ("dx", "dw")
    return Shortcut(problem, transposed, tuple(unread), tuple(r for r in results if r[0] in wanted))


def shortcut(
    target: str,
    platform: str,
    problem: ConvProblem,
    types: Mapping[str, Any],
    results: Results,
    devices: int,
) -> Shortcut | None:
    """For a bare backward pass, if an engine takes that and it is expected to gain."""
    g = problem.geometry
    is_plain = all(a.stride == a.dilation == 1 and not a.mode for a in g.axes)
    if not (
        1 < math.prod(g.each("repeats")) <= _MOST_REPEATS and is_plain and problem.swapped_layout
    ):
        return None
    found = _of(problem, results)
    call = plan_call(
        target, platform, found.transposed, found.operands(types), found.results, devices
    )
    if not call or call.falls_back:
        return None
    insists = problem.options.implementation == "native"
    return found if insists or (platform == "cuda" and found.gain(target, types) > 0) else None
