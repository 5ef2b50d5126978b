"""Padding that is not zeros, where no kernel gathers it: as a copy of x, and its gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Results
from jaxconv._conv.geometry import Axis
from jaxconv._conv.problem import ConvProblem
from jaxconv._core.lowering import Core, Lowering
from jaxconv._sharding.types import derived_type


def of_the_copy(problem: ConvProblem) -> ConvProblem:
    """The problem whose x holds such padding already."""
    axes = tuple(
        Axis(a.low + a.input + a.high, a.kernel, a.stride, a.dilation, 0, 0) if a.mode else a
        for a in problem.geometry.axes
    )
    return dataclasses.replace(problem, geometry=problem.geometry._replace(axes=axes))


def _copy(problem: ConvProblem, x: jax.Array) -> jax.Array:
    roles = problem.item_roles("x")
    for position, a in enumerate(problem.geometry.axes):
        if a.mode:
            widths = [(0, 0)] * x.ndim
            widths[roles.index(position) - len(roles)] = a.low, a.high
            x = jnp.pad(x, widths, a.mode.name)
    return x


def on_a_copy(core: Core, problem: ConvProblem, arrays: Arrays, results: Results) -> Arrays:
    """`core` of a bare convolution, which sees only zeros as padding."""
    if not any(problem.geometry.each("mode")):
        return core(problem, arrays, results)
    copy, inner = functools.partial(_copy, problem), of_the_copy(problem)
    outputs = dict(core(inner, {n: copy(a) if n == "x" else a for n, a in arrays.items()}, results))
    if (dx := outputs.get("dx")) is not None:
        shape = inner.batch_shape("dx", dx) + problem.item_shape("x")
        (outputs["dx"],) = jax.linear_transpose(
            copy, derived_type(jax.typeof(dx), shape, dx.dtype)
        )(dx)
    return outputs


@dataclasses.dataclass(frozen=True)
class PaddingLowering(Lowering):
    """Where dx is no convolution of dy, the kernels give the copy's gradient, and XLA folds it."""

    def compute(self, devices: int, problem: Any, arrays: Arrays, results: Results) -> Arrays:
        if "dx" not in dict(results) or problem.geometry.is_invertible:
            return super().compute(devices, problem, arrays, results)
        compute = functools.partial(self.compute, devices)
        if problem.stages:
            return self.op.around_core(problem, arrays, results, compute)
        dw = tuple(result for result in results if result[0] != "dx")
        dx = on_a_copy(compute, problem, {"dy": arrays["dy"], "w": arrays["w"]}, (("dx", ()),))
        return {**dx, **(compute(problem, arrays, dw) if dw else {})}
