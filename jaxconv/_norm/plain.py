"""Group norm and its derivatives in plain JAX.

These forms recompute the statistics from x and ignore saved ones, so that they can be
differentiated again.
"""

import functools

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Results, accumulator
from jaxconv._norm.problem import NormProblem
from jaxconv._stages import epilogue, prologue
from jaxconv._stages.activations import activate


class _Grouped:
    """A call's arrays in the accumulator's dtype, split into groups and ready to broadcast."""

    def __init__(self, problem: NormProblem, arrays: Arrays) -> None:
        self.problem, rank = problem, len(problem.spatial)
        self.positions = tuple(range(-rank - 2, -2) if problem.channels_last else range(-rank, 0))
        self.within_group = (*self.positions, -1 if problem.channels_last else -rank - 1)
        self.operands = {
            name: self._grouped(name, array)
            for name, array in arrays.items()
            if name != "statistics"
        }

    def _grouped(self, name: str, array: jax.Array) -> jax.Array:
        problem = self.problem
        spatial = (1,) * len(problem.spatial) if problem.is_parameter(name) else problem.spatial
        groups = (problem.groups, problem.channels // problem.groups)
        item = spatial + groups if problem.channels_last else groups + spatial
        return array.reshape(problem.batch_shape(name, array) + item).astype(
            accumulator(problem.dtype)
        )

    def mean(self, value: jax.Array) -> jax.Array:
        return value.mean(self.within_group, keepdims=True)

    @functools.cached_property
    def moments(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The normalised input, the mean, and 1 / deviation."""
        x = prologue.core_input(self.operands)
        # Centring twice removes the rounding error of a large mean.
        rough = jax.lax.stop_gradient(self.mean(x))
        rest = self.mean(x - rough)
        centred = x - rough - rest
        inverse_deviation = jax.lax.rsqrt(self.mean(jnp.square(centred)) + self.problem.epsilon)
        return centred * inverse_deviation, rough + rest, inverse_deviation

    def preactivation(self) -> jax.Array:
        return epilogue.preactivation(self.operands, self.moments[0])

    def through_activation(self, value: jax.Array) -> jax.Array:
        return epilogue.through_activation(
            self.problem.activation, self.operands, value, self.preactivation
        )

    def through_normalisation(self, value: jax.Array) -> jax.Array:
        """Multiplies by the normalisation's Jacobian, which is symmetric."""
        normal, _, inverse_deviation = self.moments
        return inverse_deviation * (value - self.mean(value) - normal * self.mean(value * normal))

    def ungrouped(self, name: str, value: jax.Array) -> jax.Array:
        problem = self.problem
        split = value.ndim - 2 - (0 if problem.channels_last else len(problem.spatial))
        shape = (*value.shape[:split], problem.channels, *value.shape[split + 2 :])
        return value.reshape(shape).astype(problem.item_dtype(name))


def forward(problem: NormProblem, arrays: Arrays, results: Results) -> Arrays:
    g = _Grouped(problem, arrays)
    outputs = {"y": g.ungrouped("y", activate(problem.activation, g.preactivation()))}
    if "statistics" in dict(results):
        outputs["statistics"] = jnp.stack([v.squeeze(g.within_group) for v in g.moments[1:]], -1)
    return outputs


def backward(problem: NormProblem, arrays: Arrays, results: Results) -> Arrays:
    g = _Grouped(problem, arrays)
    dz = g.through_activation(g.operands["dy"])
    outputs = {}
    for name, summed in results:
        if name in prologue.TANGENTS:
            value = g.through_normalisation(epilogue.scaled(g.operands, dz))
        else:
            value = dz * g.moments[0] if name == "dscale" else dz
        if problem.is_parameter(name):
            value = value.sum(g.positions).sum(summed, keepdims=True)
            outputs[name] = value.reshape(*value.shape[:-2], problem.channels).astype(
                problem.item_dtype(name)
            )
        else:
            outputs[name] = g.ungrouped(name, value)
    return outputs


def tangent(problem: NormProblem, arrays: Arrays) -> jax.Array:
    g = _Grouped(problem, arrays)
    dx = prologue.core_input_tangent(g.operands)
    dcore = None if dx is None else g.through_normalisation(dx)
    dz = epilogue.preactivation_tangent(g.operands, dcore, lambda: g.moments[0])
    return g.ungrouped("dy", g.through_activation(dz))
