"""A norm whose x comes with each channel's moments, so that it needs no sums over x of its own.

`channel_moments` is `[*batch, channels, 3]`: the mean, the variance, and what rounding dropped of
the mean. It is a cache, without a derivative. All that follows from it here is as small as it is.
With an `axis_name`, it spans those devices already.
"""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Results
from jaxconv._norm import plain
from jaxconv._norm.problem import CHANNEL_MOMENTS, NormProblem

_MOST_ROWS = 32  # of devices, in one exchange
_ROUNDING = 1.01  # covers that of z to 16 bits


class Correction(NamedTuple):
    """dx = gain * dz + slope * (x + offset) + level"""

    slope: jax.Array
    level: jax.Array
    gradients: Arrays  # of the parameters, for each sample


class Line:
    """z = (x + offset) * gain + bias, each for a sample and channel.

    The offset is the channel's own mean, so that x + offset is exact beside a large one.
    """

    def __init__(self, problem: NormProblem, arrays: Arrays) -> None:
        self._problem = problem
        mean, variance, self._rest = jnp.unstack(arrays[CHANNEL_MOMENTS], axis=-1)
        self._scale, self._bias, input_bias = (
            arrays[name].astype(mean.dtype) if name in arrays else mean.dtype.type(name == "scale")
            for name in ("scale", "bias", "input_bias")
        )
        rough = self._grouped(mean + input_bias)[..., 0]
        distance = mean - self._spread(rough) + input_bias + self._rest
        step = self._grouped(distance).mean(-1)
        distance -= self._spread(step)
        self._mean = rough + step
        self._mean_rest = step - (self._mean - rough)
        self._variance = self._grouped(variance + jnp.square(distance)).mean(-1)
        self._lead = distance - self._rest  # What x + offset lacks of being centred.
        self._of_channels, self.offset = variance, -mean

    @functools.cached_property
    def _inverse(self) -> jax.Array:
        """Only on demand: `explain` would take an unused root in a custom rule for a norm's."""
        return plain.inverse_deviation(self._problem, self._variance)

    @functools.cached_property
    def gain(self) -> jax.Array:
        return self._spread(self._inverse) * self._scale

    @property
    def bias(self) -> jax.Array:
        return self._bias + self._lead * self.gain

    @property
    def largest(self) -> jax.Array:
        """No finite z of a sample exceeds it: one squared deviation is at most the sum of all."""
        name = self._problem.axis_name
        count = math.prod(self._problem.spatial) * (1 if name is None else jax.lax.axis_size(name))
        deviation = jnp.sqrt(self._of_channels + jnp.finfo(jnp.float32).tiny)
        reach = (deviation * count**0.5 + abs(self._rest)) * abs(self.gain)
        finite = jnp.nan_to_num(jnp.stack([reach, abs(self.bias)]), posinf=0)
        return finite.sum(0).max(-1) * _ROUNDING

    def _grouped(self, per_channel: jax.Array) -> jax.Array:
        groups = self._problem.groups
        return per_channel.reshape(*per_channel.shape[:-1], groups, per_channel.shape[-1] // groups)

    def _spread(self, per_group: jax.Array) -> jax.Array:
        return per_group.repeat(self._problem.channels // self._problem.groups, -1)

    @property
    def moments(self) -> jax.Array:
        return jnp.stack([self._mean, self._variance], -1)

    @property
    def statistics(self) -> jax.Array:
        return jnp.stack([self._mean, self._inverse, self._mean_rest], -1)

    def correction(self, products: jax.Array, sums: jax.Array) -> Correction:
        """From each channel's sums of dz * (x + offset), and of dz."""
        inverse, positions = self._spread(self._inverse), math.prod(self._problem.spatial)
        dscale = (products + self._lead * sums) * inverse
        means = self._grouped(
            jnp.stack([self._scale * terms for terms in (sums, dscale * inverse)])
        ).mean(-1)
        if self._problem.axis_name is not None:
            means = jax.lax.pmean(means, self._problem.axis_name)
        level, slope = (self._spread(terms) * -inverse / positions for terms in jnp.unstack(means))
        if self._problem.floor:
            slope = jnp.where(inverse == plain.ceiling(self._problem), 0, slope)
        level += slope * self._lead
        of_input = self.gain * sums + positions * (level + slope * self._rest)
        return Correction(slope, level, {"dscale": dscale, "dbias": sums, "dinput_bias": of_input})


def forward(problem: NormProblem, arrays: Arrays, results: Results) -> Arrays:
    line = Line(problem, arrays)
    # Or XLA might work them out again for each element.
    statistics = jax.lax.optimization_barrier(line.statistics)
    operands = {name: array for name, array in arrays.items() if name != CHANNEL_MOMENTS}
    y = plain.applied(problem, operands, statistics)
    if "residual" in arrays:  # Or each block would compute all the earlier blocks' sums again.
        y = jax.lax.optimization_barrier(y)
    outputs = {"y": y, "statistics": statistics, "moments": line.moments}
    return {name: outputs[name] for name, _ in results}


def of_call(results: Arrays) -> jax.Array:
    """From a call's `statistics` and `moments`, for each of its groups."""
    statistics = results["statistics"]
    return jnp.stack([statistics[..., 0], results["moments"][..., 1], statistics[..., 2]], -1)


def combined(moments: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The channels' moments over equal parts that lie along these axes, which go."""
    mean, variance, rest = jnp.unstack(moments, axis=-1)
    rough = mean.mean(axes, keepdims=True)
    distance = mean - rough + rest
    step = distance.mean(axes, keepdims=True)
    variance = (variance + jnp.square(distance - step)).mean(axes, keepdims=True)
    mean = rough + step
    return jnp.stack([mean, variance, step - (mean - rough)], -1).squeeze(axes)


def exchanged(moments: jax.Array, axis_name: Hashable) -> jax.Array:
    """The same over devices. If they are few, each has its own row in one exchange."""
    devices = jax.lax.axis_size(axis_name)
    if devices <= _MOST_ROWS:
        is_own = jnp.arange(devices) == jax.lax.axis_index(axis_name)
        rows = jnp.where(jnp.expand_dims(is_own, range(1, 1 + moments.ndim)), moments, 0)
        return combined(jax.lax.psum(rows, axis_name), (0,))
    mean, variance, rest = jnp.unstack(moments, axis=-1)
    rough = jax.lax.pmean(mean, axis_name)
    distance = mean - rough + rest
    step, spread = jax.lax.pmean(jnp.stack([distance, variance + jnp.square(distance)]), axis_name)
    return jnp.stack([rough, spread, step], -1)
