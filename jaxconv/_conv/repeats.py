"""The gradients of a convolution whose x is repeated, without multiplying each copy.

Repeating is dilating, and then convolving with a box of ones. The box may just as well go to dy or
to the kernel, which leaves a transposed convolution of x itself. But no sum may be rounded to 16
bits, so what is done depends on the dtype:

    float32     dx and dw come from the boxed dy
    bfloat16    dx comes from the boxed dy, in two terms
    16 bits     dw comes from the boxed kernel's gradient, which is float32
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._arrays import Arrays, Results, Shape, accumulator
from jaxconv._conv import gathers
from jaxconv._conv.geometry import Axis, Geometry
from jaxconv._conv.problem import ConvProblem, assumed
from jaxconv._core import native
from jaxconv._core.lowering import Core, cost_of_call, plan_call
from jaxconv._sharding.split import OUTPUTS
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


@dataclasses.dataclass(frozen=True)
class Shortcut:
    problem: ConvProblem
    results: Results
    boxes_dy: bool

    @property
    def _terms(self) -> int:
        """Of each element of dy. They lie side by side, as more channels."""
        return 2 if self.boxes_dy and self.problem.dtype.itemsize == 2 else 1

    @property
    def _windows(self) -> Iterator[Axis]:
        """Over dy. Their padding is negative where they leave some of it unread."""
        for a in self.problem.geometry.axes:
            more = a.repeats - 1
            kernel = a.kernel + (0 if self.boxes_dy else more)
            small = Axis(a.input // a.repeats, kernel, 1, 1, a.low + more, a.high + more)
            yield small.transposed(a.repeats)

    @property
    def transposed(self) -> ConvProblem:
        problem, g = self.problem, self.problem.geometry
        axes = tuple(
            a._replace(
                input=a.input + min(a.low, 0) + min(a.high, 0),
                low=max(a.low, 0),
                high=max(a.high, 0),
            )
            for a in self._windows
        )
        wider = {} if self.boxes_dy else {"w": np.dtype(np.float32)}
        return dataclasses.replace(
            problem.with_input_dilation(g.each("repeats")),
            geometry=Geometry(axes, self._terms * g.out_channels, g.in_channels, 1),
            kernel_layout=str(problem.swapped_layout),
            inputs=tuple((dict(problem.inputs) | wider).items()),
            keeps_wide_kernel=bool(wider),
        )

    def operands(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arrays[name] for name in ("dy", *self.problem.saved(dict(self.results)))}

    def _spatial_axes(self, name: str, array: jax.Array) -> Shape:
        roles = enumerate(self.problem.item_roles(name), len(self.problem.batch_shape(name, array)))
        return tuple(axis for axis, role in roles if role not in self.problem.channel_roles)

    def _boxed(self, name: str, array: jax.Array) -> jax.Array:
        factors = self.problem.geometry.each("repeats")
        return boxed(
            array.astype(accumulator(array.dtype)), factors, self._spatial_axes(name, array)
        )

    def _side_by_side(self, name: str, *terms: jax.Array) -> jax.Array:
        roles = self.problem.item_roles(name)
        axis = roles.index(OUTPUTS) - len(roles)
        return jnp.concatenate([term.astype(self.problem.item_dtype(name)) for term in terms], axis)

    def compute(self, core: Core, arrays: Arrays) -> Arrays:
        operands, problem = self.operands(arrays), self.transposed
        dy = self._boxed("dy", arrays["dy"]) if self.boxes_dy else arrays["dy"]
        for axis, a in zip(self._spatial_axes("dy", dy), self._windows, strict=True):
            dy = jax.lax.slice_in_dim(dy, -min(a.low, 0), a.input + min(a.high, 0), axis=axis)
        if self._terms > 1:  # XLA would drop a cast there and back.
            high = jax.lax.reduce_precision(dy, exponent_bits=8, mantissa_bits=7)
            dy = self._side_by_side("dy", high, dy - high)
            operands["w"] = self._side_by_side("w", arrays["w"], arrays["w"])
        outputs = core(problem, operands | {"dy": dy}, self.results)
        if self.boxes_dy:
            return outputs
        longer = outputs["dw"]
        shape = problem.batch_shape("dw", longer) + self.problem.item_shape("dw")
        like = derived_type(jax.typeof(longer), shape, longer.dtype)
        (dw,) = jax.linear_transpose(functools.partial(self._boxed, "dw"), like)(longer)
        return {"dw": dw.astype(self.problem.item_dtype("dw"))}

    def gain(self, target: str, types: Mapping[str, Any]) -> float:
        """A GPU's microseconds."""
        problem, copied = self.problem, gathers.of_the_copy(self.problem)
        spared = sum(
            cost_of_call(target, own, {"dy": types["dy"], other: types[other]}, (result,))
            for result in self.results
            for own, other in [(problem, "x") if result[0] == "dw" else (copied, "w")]
        )
        if self.boxes_dy:  # That moves dy, in place of folding the copy's dx.
            samples = math.prod(map(assumed, problem.batch_shape("dy", types["dy"])))
            for count, own, name in ((1, copied, "dx"), (-1 - self._terms, problem, "dy")):
                size = samples * math.prod(own.item_shape(name)) * problem.dtype.itemsize
                spared += count * native.module.cost_of_moving(size)
        return spared - cost_of_call(target, self.transposed, self.operands(types), self.results)


def shortcuts(
    target: str,
    platform: str,
    problem: ConvProblem,
    types: Mapping[str, Any],
    results: Results,
    devices: int,
) -> Iterator[Shortcut]:
    """Of a bare backward pass, those that an engine takes and that are expected to gain."""
    g, insists = problem.geometry, problem.options.implementation == "native"
    is_plain = problem.swapped_layout and all(
        a.stride == a.dilation == 1 and not a.mode for a in g.axes
    )
    if not (is_plain and 1 < math.prod(g.each("repeats")) <= _MOST_REPEATS):
        return
    # A sum of float16 values might overflow.
    from_dy = {"float16": (), "bfloat16": ("dx",)}.get(problem.dtype.name, ("dx", "dw"))
    for names, boxes_dy in ((from_dy, True), ({"dw"}.difference(from_dy), False)):
        one = Shortcut(problem, tuple(r for r in results if r[0] in names), boxes_dy)
        call = plan_call(
            target, platform, one.transposed, one.operands(types), one.results, devices
        )
        if (
            call
            and not call.falls_back
            and (insists or (platform == "cuda" and one.gain(target, types) > 0))
        ):
            yield one
