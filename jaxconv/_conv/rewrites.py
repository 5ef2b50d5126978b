"""Rewrites a channels-last convolution as the planner says, and applies the op to what is left.

Here x is `[batch, *spatial, channels]` and w is `[*taps, in / groups, out]`. Every step is plain
JAX around the op, so JAX differentiates it, and XLA fuses it with its neighbours.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxconv._arrays import Arrays, Shape, accumulator
from jaxconv._conv.geometry import Axis, Geometry
from jaxconv._conv.kernels import swap_channels
from jaxconv._conv.plain import crop
from jaxconv._conv.problem import ConvProblem, Form
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core import derivatives
from jaxconv._core.notes import expected_platform
from jaxconv._core.op import Op
from jaxconv._stages.expression import Expression


class Conv(NamedTuple):
    x: jax.Array
    w: jax.Array  # of the problem's geometry, and in its layout
    per_channel: (
        Arrays  # the epilogue's offset, scale, bias and coefficients, as far as it has them
    )
    residual: jax.Array | None
    problem: ConvProblem  # It is planar if the caller has channels first.

    def on(self, geometry: Geometry, **arrays: Any) -> "Conv":
        problem = dataclasses.replace(self.problem, geometry=geometry)
        return self._replace(problem=problem, **arrays)

    def with_input_dilation(self, dilation: Shape) -> "Conv":
        if max(dilation) == 1:
            return self
        problem = self.problem.with_input_dilation(dilation)
        if layout := self.problem.swapped_layout:
            return self._replace(problem=dataclasses.replace(problem, kernel_layout=layout))
        return self._replace(w=swap_channels(self.w, problem.geometry.groups), problem=problem)

    def for_a_rewrite(self) -> "Conv":
        """Its arrays have channels last, and XLA writes its kernel in any layout."""
        w = self.problem.rearranged(self.w, self.problem.kernel_layout, "kio")
        stored = None if self.problem.transposed else self.problem.stored_layout
        changes: Any = {"planar": False, "kernel_layout": "kio", "stored_layout": stored}
        return self._replace(w=w, problem=dataclasses.replace(self.problem, **changes))

    def gathering(self, x: jax.Array, head: jax.Array | None = None) -> "Conv":
        """Its own x is these two joined, or else this one repeated."""
        g = self.problem.geometry
        if head is None:
            pairs = zip(g.axes, x.shape[1:-1], strict=True)
            axes = tuple(a._replace(repeats=a.input // stored) for a, stored in pairs)
            return self.on(g._replace(axes=axes), x=x)
        axis = next(i for i, n in enumerate(x.shape) if n != self.x.shape[i])
        problem = dataclasses.replace(self.problem, join=(axis - 1, head.shape[axis]))
        return self._replace(x=x, problem=problem)

    def forking(self) -> "Conv":
        return self._replace(problem=dataclasses.replace(self.problem, forks=True))

    def widened(self) -> "Conv":
        wide = accumulator(self.problem.dtype)
        arrays = jax.tree.map(lambda array: array.astype(wide), self[:-1])
        return Conv._make((*arrays, dataclasses.replace(self.problem, dtype=wide)))

    def tiled(self, count: int, spare: int = 0) -> Arrays:
        """`per_channel` for copies of y's channels. The copies' gradients stay in float32."""
        return {
            name: jnp.pad(jnp.tile(array.astype(accumulator(array.dtype)), count), (0, spare))
            for name, array in self.per_channel.items()
        }


def convolve(conv: Conv, input_dilation: Shape) -> jax.Array:
    """Computes lax's convolution, whose padding may be negative, with one call of the op."""
    g, core = conv.problem.geometry, conv.with_input_dilation(input_dilation)
    # A rewrite would move positions or channels from one device to another.
    is_split = conv.problem.split or conv.problem.options.may_be_split
    form = Form() if is_split else core.problem.form(expected_platform(), conv.x.shape[0])
    if form.rewrite == "repeat channels":  # A channel multiplier becomes a plain depthwise conv.
        g = g._replace(in_channels=g.out_channels, groups=g.out_channels)
        wide = conv.widened()  # The copies' gradients must not be rounded before their sum.
        x = jnp.repeat(wide.x, g.groups // conv.x.shape[-1], -1)
        return convolve(wide.on(g, x=x), input_dilation).astype(conv.problem.dtype)
    y = _rewritten(core, form)
    return y if core is conv else y[:, *(slice(None, None, a.stride) for a in g.axes)]


def _rewritten(conv: Conv, form: Form) -> jax.Array:
    if not form.rewrite:
        return _apply(conv)
    conv = conv.for_a_rewrite()
    problem = conv.problem
    if form.rewrite != "space to depth":
        return _SIMPLE[form.rewrite](conv)

    def folded(*arrays: Any) -> jax.Array:
        return _space_to_depth(Conv._make((*arrays, problem)), form)

    # A model's input stays alive anyway, so a stem does not save a rearranged copy as well.
    copies = max(form.blocks[:-1], default=1) > 1 and not problem.transposed
    is_stem = problem.options.in_model and copies and not problem.activation
    return (jax.checkpoint(folded) if is_stem else folded)(*conv[:-1])


def _dilation_to_columns(conv: Conv) -> jax.Array:
    """The positions from one tap to the next become a second axis, which is a free reshape."""
    g, batch = conv.problem.geometry, conv.x.shape[0]
    (a,) = g.axes
    rows, columns = a.undilated(), Axis(a.dilation, 1, 1, 1, 0, 0)
    x = conv.x.reshape(batch, rows.input, columns.input, g.in_channels)
    y = _apply(conv.on(g._replace(axes=(rows, columns)), x=x, w=conv.w[:, None]))
    return y.reshape(batch, a.output, g.out_channels)


def _dilation_to_channels(conv: Conv) -> jax.Array:
    """The positions from one tap to the next become channels, which is a free reshape."""
    (a,), channels, *_ = conv.problem.geometry
    d, batch, axis = a.dilation, conv.x.shape[0], a.undilated()
    x = conv.x.reshape(batch, axis.input, d * channels)
    wider = Geometry((axis,), *[d * channels] * 3)
    y = _apply(conv.on(wider, x=x, w=jnp.tile(conv.w, d), per_channel=conv.tiled(d)))
    return y.reshape(batch, a.output, channels)


def _with_spare_channels(conv: Conv) -> jax.Array:
    """Zeros go behind each group's channels, if the planner says so."""
    g, form = conv.problem.geometry, conv.problem.form(expected_platform(), conv.x.shape[0])
    # An expression's derivative need not be finite in a result that is dropped.
    if form.rewrite != "spare channels" or isinstance(conv.problem.activation, Expression):
        return _apply(conv)
    inputs, outputs = form.spare_channels, form.spare_outputs

    def resized(array: jax.Array, more: int) -> jax.Array:
        *rest, channels = array.shape
        array = array.reshape(*rest, g.groups, channels // g.groups)
        array = jax.lax.pad(
            array, array.dtype.type(0), [(0, 0, 0)] * (array.ndim - 1) + [(0, more, 0)]
        )
        return array.reshape(*rest, channels + g.groups * more)

    of_x, of_y = (outputs, inputs) if conv.problem.transposed else (inputs, outputs)
    wider = Geometry(
        g.axes, g.in_channels + g.groups * inputs, g.out_channels + g.groups * outputs, g.groups
    )
    w = resized(jnp.pad(conv.w, [(0, 0)] * len(g.axes) + [(0, inputs), (0, 0)]), outputs)
    per_channel, residual = jax.tree.map(
        lambda a: resized(a, of_y), (conv.per_channel, conv.residual)
    )
    y = _apply(
        conv.on(wider, x=resized(conv.x, of_x), w=w, per_channel=per_channel, residual=residual)
    )
    return resized(y, -of_y)


def _space_to_depth(conv: Conv, form: Form) -> jax.Array:
    """On the input side. Where the stride equals the kernel, a matmul is left."""
    g, blocks, spare = conv.problem.geometry, tuple(form.blocks), form.spare_channels
    axes, tap_padding, padding = [], [], []
    for a, block in zip(g.axes, blocks, strict=True):
        shift = -a.low % block  # zero taps in front, which align the windows with the blocks
        # Where that would take another block of taps, the zeros go in front of the input instead.
        front = a.low % block if shift > -a.kernel % block else 0
        shift = 0 if front else shift
        a = a._replace(input=a.input + front, low=a.low - front)
        padding.append((front, -a.input % block))
        tap_padding.append((shift, -(shift + a.kernel) % block))
        if block > 1:
            size, taps = -(-a.input // block), -(-(shift + a.kernel) // block)
            low = (a.low + shift) // block
            a = Axis(size, taps, 1, 1, low, a.output - 1 + taps - low - size)
        axes.append(a)
    channels = math.prod(blocks) * g.in_channels
    folded = Geometry(tuple(axes), channels + spare, g.out_channels, 1)

    w = _to_depth(jnp.pad(conv.w, [*tap_padding, (0, 0), (0, 0)]), blocks, 0, spare)
    if not conv.problem.transposed:
        x = _to_depth(jnp.pad(conv.x, [(0, 0), *padding, (0, 0)]), blocks, 1, spare)
        return _with_spare_channels(conv.on(folded, x=x, w=w))
    y = _with_spare_channels(conv.on(folded, w=w, per_channel=conv.tiled(math.prod(blocks), spare)))
    kept = (slice(front, front + a.input) for a, (front, _) in zip(g.axes, padding, strict=True))
    return _to_space(y[..., :channels], blocks)[:, *kept]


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


def _without_negative_padding(conv: Conv) -> Conv:
    """Positions that no window reaches are sliced off an input, or fed with zeros in an output."""
    g, transposed = conv.problem.geometry, conv.problem.transposed
    if min(g.each("low") + g.each("high")) >= 0:
        return conv
    axes, zeros = [], []
    for a in g.axes:
        if transposed:
            front = max(-(a.low // a.stride), 0)
            axes.append(a._replace(low=a.low + front * a.stride, high=max(a.high, 0)))
            zeros.append((front, axes[-1].output - a.output - front))
        else:
            size = a.input + min(a.low, 0) + min(a.high, 0)
            axes.append(a._replace(input=size, low=max(a.low, 0), high=max(a.high, 0)))
    if transposed:
        x = jnp.pad(conv.x, [(0, 0), *zeros, (0, 0)])
    elif min(a.input for a in axes) > 0:
        x = crop(conv.x, range(1, len(axes) + 1), [(a.low, a.high) for a in g.axes])
    else:  # Nothing of x is left, so pad and crop in one step.
        config = [(0, 0, 0), *((a.low, a.high, 0) for a in g.axes), (0, 0, 0)]
        x = jax.lax.pad(conv.x, conv.x.dtype.type(0), config)
        axes = [a._replace(input=a.low + a.input + a.high, low=0, high=0) for a in g.axes]
    return conv.on(g._replace(axes=tuple(axes)), x=x)


def may_fork(conv: Conv, input_dilation: Shape) -> bool:
    """Whether the backward pass would add a `dskip` to dx sooner than XLA."""
    problem, where = conv.problem, (expected_platform(), conv.x.shape[0])
    is_split = problem.split or problem.options.may_be_split
    if is_split or max(input_dilation) > 1 or not problem.backwards:
        return False
    form, is_native = problem.form(*where), problem.options.implementation == "native"
    is_plain = not form.rewrite and not form.planar
    return is_plain and (is_native or problem.backwards.form(*where).beats_adding)


def _apply(conv: Conv) -> jax.Array:
    return outputs_of(conv)["y"]


def outputs_of(conv: Conv, op: Op[Any] = CONVOLUTION, others: Arrays | None = None) -> Arrays:
    """Without a rewrite. `others` are a `head`, or inputs that only `op` knows."""
    x, w, per_channel, residual, asked = _without_negative_padding(conv)
    inputs = {"x": x, "w": w.reshape(1, *w.shape)}
    inputs |= {
        name: per_channel[name][None]
        for name in ("offset", "scale", "bias", *asked.coefficients)
        if name in per_channel
    }
    if residual is not None:
        y = dataclasses.replace(asked, planar=False).item_shape("y")
        inputs["residual"] = residual.reshape(x.shape[0], *y)
    inputs |= others or {}
    asked = dataclasses.replace(asked, inputs=tuple((name, a.dtype) for name, a in inputs.items()))
    given = dataclasses.replace(asked, planar=False)
    # Saved arrays keep these layouts. XLA cancels the transposes against those of the caller's.
    problem = asked.lowered_for(expected_platform(), x.shape[:1], ())
    outputs = derivatives.apply(op, problem, given.converted(inputs, problem))
    if problem.options.is_named:
        outputs = {**outputs, "y": checkpoint_name(outputs["y"], CONVOLUTION.forward_p.name)}
    return problem.converted(outputs, given)


_SIMPLE = {
    "to channels": _dilation_to_channels,
    "to columns": _dilation_to_columns,
    "spare channels": _with_spare_channels,
}
