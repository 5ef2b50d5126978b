"""Nearest-neighbour upsampling by whole factors before a convolution:

    y = conv(jax.image.resize(x, (n, 2 * h, 2 * w, c), "nearest"), kernel)

becomes a transposed convolution of x itself. Taps that would read copies of one element are summed,
so 3×3 taps for each output become 2×2, and the upsampled tensor never exists.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._core.notes import expected_platform
from jaxconv._core.problem import Shape, accumulator
from jaxconv._core.sharding import spec_of
from jaxconv._graph.match.repeats import repeats_in
from jaxconv._graph.match.trails import Trail

# Transposed convolutions keep up with ordinary ones only on whole tiles of tensor cores, and with
# small strides.
_LEAST_CHANNELS, _CHANNEL_TILE, _MOST_FACTOR = 32, 8, 2
# The summed kernel is larger. Moving it costs as much as the products of 250 positions save.
_LEAST_POSITIONS = 512


class Upsampling(NamedTuple):
    source: Trail
    shape: Shape  # to give the source, for the trail's view to hold
    factors: Shape  # of the spatial axes

    def rewritten(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters of lax's convolution."""
        pairs = zip(params["padding"], self.factors, strict=True)
        padding = tuple((low + factor - 1, high + factor - 1) for (low, high), factor in pairs)
        return {**params, "padding": padding, "lhs_dilation": self.factors}

    def summed_taps(self, kernel: jax.Array, axes: Shape) -> jax.Array:
        """The kernel convolved with a box of ones, and rounded once."""
        wide = kernel.astype(accumulator(kernel.dtype))
        for axis, factor in zip(axes, self.factors, strict=True):
            edges = [(0, 0)] * kernel.ndim
            shifted = (
                jnp.pad(wide, [*edges[:axis], (shift, factor - 1 - shift), *edges[axis + 1 :]])
                for shift in range(factor)
            )
            wide = sum(shifted, next(shifted))
        return wide.astype(kernel.dtype)


def _pays(found: Upsampling, kernel: Any, params: Mapping[str, Any]) -> bool:
    channels = [kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec[:2]]
    positions = math.prod(size for size in found.shape if isinstance(size, int)) // channels[1]
    return (
        expected_platform() == "cuda"
        and params["feature_group_count"] == 1
        and all(count >= _LEAST_CHANNELS and count % _CHANNEL_TILE == 0 for count in channels)
        and max(found.factors) <= _MOST_FACTOR
        and positions >= _LEAST_POSITIONS
    )


def before(trail: Trail, kernel: Any, params: Mapping[str, Any], always: bool) -> Upsampling | None:
    """`trail` leads back from the convolution's input. `always` even takes one that may not pay."""
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    if max(steps) > 1 or params["batch_group_count"] > 1:
        return None
    source, shape, factors = repeats_in(trail)
    along = dict(zip(trail.view.axes, factors, strict=True))
    spatial = tuple(along.get(axis, 1) for axis in params["dimension_numbers"].lhs_spec[2:])
    is_split = any(f > 1 and s for f, s in zip(factors, spec_of(trail.var.aval), strict=True))
    if not 1 < math.prod(spatial) == math.prod(factors) or is_split:
        return None
    found = Upsampling(source, shape, spatial)
    return found if always or _pays(found, kernel, params) else None
