"""A kernel's layouts, which csrc/conv/geometry.h lists.

Each names its axes: "o" is the output channels, "i" the input channels of a group, "k" all the axes
of taps, and "r" those reversed.
"""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core.notes import expected_platform

T = TypeVar("T")

# A kernel without groups is also that of the transposed convolution, in another layout.
SWAPPED = {"kio": "roi", "oik": "ior"}


def layout_of(spec: tuple[int, ...]) -> str | None:
    """Flax's or Equinox's, from lax's dimension numbers."""
    rank = len(spec) - 2
    return {(rank + 1, rank, *range(rank)): "kio", tuple(range(rank + 2)): "oik"}.get(tuple(spec))


def in_order(layout: str, taps: Sequence[T], inputs: T, outputs: T) -> tuple[T, ...]:
    parts = {"k": taps, "r": taps, "i": [inputs], "o": [outputs]}
    return tuple(entry for axis in layout for entry in parts[axis])


def rearranged(kernel: jax.Array, rank: int, source: str, target: str) -> jax.Array:
    """Behind any batch axes."""
    is_reversed = ("r" in source) != ("r" in target)
    if is_reversed and kernel.dtype == jnp.bfloat16 and expected_platform() == "cpu":
        # With only AVX2, jaxlib 0.12.1 aborts on some reversed transpositions in bfloat16.
        return rearranged(kernel.astype(np.float32), rank, source, target).astype(kernel.dtype)
    own, new = (in_order(layout, range(rank), -1, -2) for layout in (source, target))
    batch = kernel.ndim - len(own)
    if is_reversed:
        kernel = lax.rev(kernel, [batch + own.index(tap) for tap in range(rank)])
    return lax.transpose(kernel, [*range(batch), *(batch + own.index(axis) for axis in new)])


def swap_channels(w: jax.Array, groups: int, batch_axes: int = 0) -> jax.Array:
    """The `[*batch, *taps, in / groups, out]` kernel of the transposed convolution."""
    *taps, inputs, outputs = w.shape
    w, n = rearranged(w, len(taps) - batch_axes, "roi", "kio"), len(taps)
    if groups == 1:
        return w
    w = w.reshape(*taps, groups, outputs // groups, inputs).transpose(*range(n), n + 1, n, n + 2)
    return w.reshape(*taps, outputs // groups, groups * inputs)
