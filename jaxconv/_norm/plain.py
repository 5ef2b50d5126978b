"""The norm and its derivatives in plain JAX.

Without saved statistics, these forms compute them from x, and can then be differentiated again.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Results, accumulator
from jaxconv._norm.problem import PER_GROUP, NormProblem
from jaxconv._sharding.types import broadcast_like
from jaxconv._stages import epilogue, prologue
from jaxconv._stages.activations import activate


class _Moments(NamedTuple):
    centred: jax.Array  # the input less its mean
    mean: jax.Array
    rest: jax.Array  # what that lacks of the exact mean
    variance: jax.Array
    inverse_deviation: jax.Array

    @property
    def normal(self) -> jax.Array:
        return self.centred * self.inverse_deviation


def inverse_deviation(problem: NormProblem, variance: jax.Array) -> jax.Array:
    square = variance + problem.epsilon
    if not problem.floor:
        return jax.lax.rsqrt(square)
    is_low = square < problem.floor
    return jnp.where(is_low, ceiling(problem), jax.lax.rsqrt(jnp.where(is_low, 1, square)))


def ceiling(problem: NormProblem) -> float:
    """To the last bit what the kernels save for a group that lies under the floor."""
    return 1 / math.sqrt(problem.floor)


class _Grouped:
    """A call's arrays in the accumulator's dtype, split into groups and ready to broadcast."""

    def __init__(self, problem: NormProblem, arrays: Arrays) -> None:
        self.problem, rank = problem, len(problem.spatial)
        self.positions = tuple(range(-rank - 2, -2) if problem.channels_last else range(-rank, 0))
        self.within_group = (*self.positions, -1 if problem.channels_last else -rank - 1)
        self.operands = {
            name: self._grouped(name, array)
            for name, array in arrays.items()
            if name not in PER_GROUP
        }
        self.statistics = arrays.get("statistics")
        self.gradient_means = arrays.get("gradient_means")

    def _grouped(self, name: str, array: jax.Array) -> jax.Array:
        problem = self.problem
        spatial = (1,) * len(problem.spatial) if problem.is_parameter(name) else problem.spatial
        groups = (problem.groups, problem.channels // problem.groups)
        item = spatial + groups if problem.channels_last else groups + spatial
        return array.reshape(problem.batch_shape(name, array) + item).astype(
            accumulator(problem.dtype)
        )

    def means(self, *values: jax.Array) -> tuple[jax.Array, ...]:
        local = tuple(value.mean(self.within_group, keepdims=True) for value in values)
        axis_name = self.problem.axis_name
        return local if axis_name is None else jax.lax.pmean(local, axis_name)

    @functools.cached_property
    def moments(self) -> _Moments:
        x = prologue.core_input(self.problem.prologue, self.operands)
        if self.statistics is not None:
            mean, inverse, rest = (self.spread(self.statistics[..., i]) for i in range(3))
            variance = inverse**-2 - self.problem.epsilon
            return _Moments(x - mean - rest, mean, rest, variance, inverse)
        if self.problem.is_centred:
            # Sums about a rough mean keep the variance beside a large one.
            (mean,) = self.means(jax.lax.stop_gradient(x))
            rest, square = self.means(x := x - mean, jnp.square(x))
            spread = square - jnp.square(rest)
            x, variance = x - rest, jnp.where(spread < 0, 0, spread)
        else:
            (variance,) = self.means(jnp.square(x))
            mean = rest = jnp.zeros_like(variance)
        return _Moments(x, mean, rest, variance, inverse_deviation(self.problem, variance))

    def spread(self, per_group: jax.Array) -> jax.Array:
        return jnp.expand_dims(per_group, self.within_group)

    def stacked(self, *per_group: jax.Array) -> jax.Array:
        return jnp.stack([value.squeeze(self.within_group) for value in per_group], -1)

    def preactivation(self) -> jax.Array:
        """With one factor for each channel, XLA recomputes it rather than storing dz."""
        factor = epilogue.scaled(self.operands, self.moments.inverse_deviation)
        return epilogue.preactivation(self.operands | {"scale": factor}, self.moments.centred)

    def through_activation(self, to: str = "z") -> jax.Array:
        return epilogue.through_activation(
            self.problem.activation, self.operands, self.operands["dy"], self.preactivation, to
        )

    def position_sum(self, value: jax.Array) -> jax.Array:
        return value.sum(self.positions, keepdims=True)

    def through_normalisation(self, value: jax.Array, scale: Any = 1) -> jax.Array:
        """Multiplies `value * scale` by the normalisation's Jacobian, which is symmetric.

        Its sums over positions are those of the parameters' gradients, so XLA makes each once.
        """
        normal, weight = self.moments.normal, scale / math.prod(self.problem.spatial)
        if self.gradient_means is None:
            offset, slope = self.means(
                *(weight * self.position_sum(v) for v in (value, value * normal))
            )
        else:
            offset, slope = (self.spread(self.gradient_means[..., i]) for i in range(2))
        if self.problem.floor:
            slope = jnp.where(self.moments.inverse_deviation == ceiling(self.problem), 0, slope)
        centred = value * scale - offset if self.problem.is_centred else value * scale
        return self.moments.inverse_deviation * (centred - normal * slope)

    def ungrouped(self, value: jax.Array) -> jax.Array:
        problem = self.problem
        split = value.ndim - 2 - (0 if problem.channels_last else len(problem.spatial))
        shape = (*value.shape[:split], problem.channels, *value.shape[split + 2 :])
        return value.reshape(shape)


def forward(problem: NormProblem, arrays: Arrays, results: Results) -> Arrays:
    g = _Grouped(problem, arrays)
    z = g.ungrouped(g.preactivation())
    if problem.activation == "relu":  # The result is the same, and XLA then stores no mask.
        z = z.astype(problem.dtype)
    coefficients = {name: g.ungrouped(g.operands[name]) for name in problem.coefficients}
    outputs = {"y": activate(problem.activation, z, coefficients).astype(problem.dtype)}
    if "statistics" in dict(results):
        outputs["statistics"] = g.stacked(
            g.moments.mean, g.moments.inverse_deviation, g.moments.rest
        )
    if "moments" in dict(results):
        outputs["moments"] = g.stacked(g.moments.mean + g.moments.rest, g.moments.variance)
    return outputs


def channel_moments(problem: NormProblem, x: jax.Array) -> jax.Array:
    """Of a problem with a group for each channel."""
    g = _Grouped(problem, {"x": x})
    mean = g.moments.mean + g.moments.rest
    return g.stacked(mean, g.moments.variance, g.moments.rest - (mean - g.moments.mean))


def applied(problem: NormProblem, arrays: Arrays, statistics: jax.Array) -> jax.Array:
    """y, without splitting x into groups. XLA can then write it over x."""
    if problem.batch_shape("x", arrays["x"]) == (1,) and problem.kind == "batch norm":
        # Nor with the axis that makes its whole batch one sample.
        own = {name: array.squeeze(0) for name, array in arrays.items()}
        return applied(problem, own, statistics.squeeze(0))[None]
    rank, wide = len(problem.spatial), accumulator(problem.dtype)
    positions = tuple(range(-rank - 1, -1) if problem.channels_last else range(-rank, 0))
    operands = {
        name: jnp.expand_dims(array, positions * problem.is_parameter(name)).astype(wide)
        for name, array in arrays.items()
    }
    per_channel = statistics.repeat(problem.channels // problem.groups, -2)
    mean, inverse = (jnp.expand_dims(per_channel[..., i], positions) for i in range(2))
    centred = prologue.core_input(problem.prologue, operands) - mean
    z = epilogue.preactivation(operands, centred * inverse)
    return activate(problem.activation, z, operands).astype(problem.dtype)


def from_moments(problem: NormProblem, arrays: Arrays, moments: jax.Array) -> jax.Array:
    """The same. Since the moments have derivatives, so has this."""
    mean, variance = jnp.unstack(moments, axis=-1)
    return applied(problem, arrays, jnp.stack([mean, inverse_deviation(problem, variance)], -1))


def backward(problem: NormProblem, arrays: Arrays, results: Results) -> Arrays:
    g = _Grouped(problem, arrays)
    dz = g.through_activation()
    # Once for all of the prologue's inputs, since XLA does not merge equal exchanges.
    dh = functools.cache(lambda: g.through_normalisation(dz, g.operands.get("scale", 1)))
    outputs = {}
    for name, summed in results:
        if name in prologue.TANGENTS:
            value = prologue.gradient(problem.prologue, g.operands, dh(), name)
        elif problem.primal(name) in problem.coefficients:
            value = g.through_activation(problem.primal(name))
        else:
            value = dz * g.moments.normal if name == "dscale" else dz
        if problem.is_parameter(name):
            value = value.sum(g.positions).sum(summed, keepdims=True)
            outputs[name] = value.reshape(*value.shape[:-2], problem.channels).astype(
                problem.item_dtype(name)
            )
        else:
            outputs[name] = g.ungrouped(value).astype(problem.item_dtype(name))
    return outputs


def tangent(problem: NormProblem, arrays: Arrays) -> jax.Array:
    g = _Grouped(problem, arrays)
    dx = prologue.core_input_tangent(problem.prologue, g.operands)
    dcore = None if dx is None else g.through_normalisation(dx)
    dz = epilogue.preactivation_tangent(g.operands, dcore, lambda: g.moments.normal)
    dy = epilogue.output_tangent(problem.activation, g.operands, dz, g.preactivation)
    return g.ungrouped(dy).astype(problem.dtype)


def moments_tangent(problem: NormProblem, arrays: Arrays) -> jax.Array:
    """Given the moments themselves, and a tangent of the prologue."""
    g = _Grouped(problem, arrays)
    mean = g.spread(arrays["moments"][..., 0])
    centred = prologue.core_input(problem.prologue, g.operands) - mean
    dx = prologue.core_input_tangent(problem.prologue, g.operands)
    assert dx is not None
    dx = broadcast_like(dx, jax.typeof(centred))
    dmean, dvariance = g.means(dx, 2 * centred * dx)
    return g.stacked(dmean if problem.is_centred else 0 * dmean, dvariance)
