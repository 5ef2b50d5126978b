"""Rewrites a channels-last convolution into a problem that the engines run well.

Here x is `[batch, *spatial, channels]` and w is `[*taps, in / groups, out]`. Every step is plain
JAX around the op, so JAX differentiates it, and XLA fuses it with its neighbours.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._conv.plain import crop, swap_channels
from jaxconv._conv.problem import Axis, Geometry
from jaxconv._core.problem import accumulator

# Tensor cores take channels in multiples of this. Fewer leave them mostly idle.
_CHANNEL_TILE = 8
# From this many positions per stride, cuDNN's strided kernels lose to a copy and a dense one.
_LARGE_STRIDE = 16
# The depthwise kernels take this many positions of a line at once.
_LEAST_LINE = 16
# Below this, a dilated line's halo is a small part of the narrow engine's tiles.
_LEAST_NARROW_DILATION = 16


class Conv(NamedTuple):
    x: jax.Array
    w: jax.Array  # always the kernel of `geometry`
    bias: jax.Array | None
    geometry: Geometry
    transposed: bool


Run = Callable[[Conv], jax.Array]


def convolve(conv: Conv, input_dilation: tuple[int, ...], run: Run) -> jax.Array:
    """Computes lax's convolution, whose padding may be negative, with one call of `run`."""
    g = conv.geometry
    if 1 < g.groups == g.in_channels < g.out_channels:
        # A channel multiplier is a plain depthwise conv of repeated channels.
        g = g._replace(in_channels=g.out_channels, groups=g.out_channels)
        conv = conv._replace(x=jnp.repeat(conv.x, g.groups // conv.x.shape[-1], -1), geometry=g)
    if max(input_dilation) == 1:
        if not _is_dilated_line(g):
            return _fold_strides(conv, run)
        return (_dilation_to_channels if g.is_depthwise else _dilation_to_columns)(conv, run)
    # Dilating the input makes it the input gradient of a strided conv, so no zeros are inserted.
    axes = tuple(
        Axis(
            (a.input - 1) * s + 1 + a.low + a.high - a.reach,
            a.kernel,
            s,
            a.dilation,
            a.reach - a.low,
            a.reach - a.high,
        )
        for a, s in zip(g.axes, input_dilation, strict=True)
    )
    geometry = Geometry(axes, g.out_channels, g.in_channels, g.groups)
    y = _fold_strides(Conv(conv.x, swap_channels(conv.w, g.groups), conv.bias, geometry, True), run)
    return y[:, *(slice(None, None, a.stride) for a in g.axes)]


def _is_dilated_line(g: Geometry) -> bool:
    a, *others = g.axes
    is_aligned = not any(n % a.dilation or n < 0 for n in (a.input, a.low, a.high))
    if g.is_depthwise:
        pays = a.input >= _LEAST_LINE * a.dilation
    else:
        pays = a.dilation >= _LEAST_NARROW_DILATION or not g.is_narrow
    return not others and a.stride == 1 < a.dilation and is_aligned and pays


def _undilated(a: Axis) -> Axis:
    return Axis(a.input // a.dilation, a.kernel, 1, 1, a.low // a.dilation, a.high // a.dilation)


def _dilation_to_columns(conv: Conv, run: Run) -> jax.Array:
    """The positions from one tap to the next become a second axis, which is a free reshape.

    cuDNN's kernels for Hopper take only small dilations.
    """
    g, batch = conv.geometry, conv.x.shape[0]
    (a,) = g.axes
    rows, columns = _undilated(a), Axis(a.dilation, 1, 1, 1, 0, 0)
    x = conv.x.reshape(batch, rows.input, columns.input, g.in_channels)
    y = run(Conv(x, conv.w[:, None], conv.bias, g._replace(axes=(rows, columns)), False))
    return y.reshape(batch, a.output, g.out_channels)


def _dilation_to_channels(conv: Conv, run: Run) -> jax.Array:
    """The positions from one tap to the next become channels, which is a free reshape."""
    (a,), channels = conv.geometry.axes, conv.geometry.groups
    d, batch = a.dilation, conv.x.shape[0]

    def tiled(parameter: jax.Array) -> jax.Array:
        wide = parameter.astype(accumulator(parameter.dtype))  # for its gradient's sum
        return jnp.tile(wide, d).astype(parameter.dtype)

    axis = _undilated(a)
    x, bias = conv.x.reshape(batch, axis.input, d * channels), conv.bias
    geometry = Geometry((axis,), *[d * channels] * 3)
    y = run(Conv(x, tiled(conv.w), None if bias is None else tiled(bias), geometry, False))
    return y.reshape(batch, a.output, channels)


def _blocks(g: Geometry) -> tuple[int, ...]:
    """How many positions of each axis to move into the channels."""
    blocks = tuple(a.stride if a.dilation == 1 and a.kernel >= a.stride else 1 for a in g.axes)
    if g.groups > 1:
        return (1,) * len(blocks)
    if g.in_channels < _CHANNEL_TILE or math.prod(blocks) >= _LARGE_STRIDE:
        return blocks
    # Whole windows along the last axis are channels already, so that much costs no copy.
    last = g.axes[-1]
    is_free = last.kernel == last.stride and last.low % last.stride == last.input % last.stride == 0
    return (1,) * (len(blocks) - 1) + (blocks[-1] if is_free else 1,)


def copies_input(g: Geometry) -> bool:
    """Whether x is rearranged in memory, if it is not dilated."""
    return max(_blocks(g)[:-1], default=1) > 1


def _fold_strides(conv: Conv, run: Run) -> jax.Array:
    """Space to depth on the input side. Where the stride equals the kernel, a matmul is left."""
    g = conv.geometry
    blocks = _blocks(g)
    if max(blocks) == 1:
        return _remove_negative_padding(conv, run)
    axes, tap_padding = [], []
    for a, block in zip(g.axes, blocks, strict=True):
        shift = -a.low % block  # zero taps in front, which align the windows with the blocks
        tap_padding.append((shift, -(shift + a.kernel) % block))
        if block > 1:
            size, taps = -(-a.input // block), -(-(shift + a.kernel) // block)
            low = (a.low + shift) // block
            a = Axis(size, taps, 1, 1, low, a.output - 1 + taps - low - size)
        axes.append(a)
    channels = math.prod(blocks) * g.in_channels
    spare = -channels % _CHANNEL_TILE
    folded = Geometry(tuple(axes), channels + spare, g.out_channels, 1)

    w = _to_depth(jnp.pad(conv.w, [*tap_padding, (0, 0), (0, 0)]), blocks, 0, spare)
    if not conv.transposed:
        whole = [(0, -a.input % block) for a, block in zip(g.axes, blocks, strict=True)]
        x = _to_depth(jnp.pad(conv.x, [(0, 0), *whole, (0, 0)]), blocks, 1, spare)
        return _remove_negative_padding(Conv(x, w, conv.bias, folded, False), run)
    bias = conv.bias
    if bias is not None:
        bias = jnp.pad(jnp.tile(bias, math.prod(blocks)), (0, spare))
    y = _remove_negative_padding(Conv(conv.x, w, bias, folded, True), run)
    return _to_space(y[..., :channels], blocks)[:, *(slice(a.input) for a in g.axes)]


def _to_depth(array: jax.Array, blocks: tuple[int, ...], first: int, spare: int) -> jax.Array:
    """Moves blocks of the axes from `first` on into the channels, and adds `spare` zeros."""
    rank, channel_axis = len(blocks), first + len(blocks)
    before, (channels, *after) = array.shape[:first], array.shape[channel_axis:]
    sizes = [size // block for size, block in zip(array.shape[first:], blocks, strict=False)]
    split = [n for pair in zip(sizes, blocks, strict=True) for n in pair]
    array = array.reshape(*before, *split, channels, *after)
    array = jnp.moveaxis(array, range(first, first + 2 * rank, 2), range(first, channel_axis))
    array = array.reshape(*before, *sizes, math.prod(blocks) * channels, *after)
    return jnp.pad(array, [(0, spare * (i == channel_axis)) for i in range(array.ndim)])


def _to_space(y: jax.Array, blocks: tuple[int, ...]) -> jax.Array:
    batch, *sizes, depth = y.shape
    rank, channels = len(blocks), depth // math.prod(blocks)
    y = y.reshape(batch, *sizes, *blocks, channels)
    y = jnp.moveaxis(y, range(1, rank + 1), range(1, 2 * rank, 2))
    return y.reshape(batch, *(n * block for n, block in zip(sizes, blocks, strict=True)), channels)


def _remove_negative_padding(conv: Conv, run: Run) -> jax.Array:
    """Positions that no window reaches are sliced off an input, or fed with zeros in an output."""
    g = conv.geometry
    if min(g.each("low") + g.each("high")) >= 0:
        return run(conv)
    axes, zeros = [], []
    for a in g.axes:
        if conv.transposed:
            front = max(-(a.low // a.stride), 0)
            axes.append(a._replace(low=a.low + front * a.stride, high=max(a.high, 0)))
            zeros.append((front, axes[-1].output - a.output - front))
        else:
            size = a.input + min(a.low, 0) + min(a.high, 0)
            axes.append(a._replace(input=size, low=max(a.low, 0), high=max(a.high, 0)))
    if conv.transposed:
        x = jnp.pad(conv.x, [(0, 0), *zeros, (0, 0)])
    elif min(a.input for a in axes) > 0:
        x = crop(conv.x, range(1, len(axes) + 1), [(a.low, a.high) for a in g.axes])
    else:  # Nothing of x is left, so pad and crop in one step.
        config = [(0, 0, 0), *((a.low, a.high, 0) for a in g.axes), (0, 0, 0)]
        x = jax.lax.pad(conv.x, conv.x.dtype.type(0), config)
        axes = [a._replace(input=a.low + a.input + a.high, low=0, high=0) for a in g.axes]
    return run(conv._replace(x=x, geometry=g._replace(axes=tuple(axes))))
