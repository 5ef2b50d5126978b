"""The convolution's three raw passes in plain JAX.

None of them gives XLA a negative padding, for which its CPU backend can return garbage.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._arrays import Arrays, Results, accumulator, own_batch
from jaxconv._conv.kernels import swap_channels
from jaxconv._conv.problem import ConvProblem, move_axis
from jaxconv._core.arguments import is_static
from jaxconv._sharding.types import derived_type


def crop(array: jax.Array, axes: Sequence[int], padding: Sequence[tuple[int, int]]) -> jax.Array:
    """Applies the negative entries of `padding`."""
    for axis, (low, high) in zip(axes, padding, strict=True):
        if min(low, high) < 0:
            array = array[*[slice(None)] * axis, max(-low, 0) : high if high < 0 else None]
    return array


class _Passes:
    """One instance's passes. Data is `[batch, *spatial, channels]`."""

    def __init__(self, problem: ConvProblem) -> None:
        self.g, self.precision = problem.geometry, problem.precision
        rank = len(self.g.axes)
        self.spatial, self.ones = tuple(range(1, rank + 1)), (1,) * rank
        self.data = (0, rank + 1, *self.spatial)
        self.kio = (rank + 1, rank, *range(rank))

    def _convolve(self, data: jax.Array, w: jax.Array, *window: Any) -> jax.Array:
        """`window` is the strides, the padding and the data's dilation."""
        numbers = lax.ConvDimensionNumbers(self.data, self.kio, self.data)
        groups = data.shape[-1] // w.shape[-2]
        arguments: Any = (*window, self.g.each("dilation"), numbers, groups, 1, self.precision)
        return lax.conv_general_dilated(data, w, *arguments)

    def output(self, input: jax.Array, w: jax.Array) -> jax.Array:
        padding = [(a.low, a.high) for a in self.g.axes]
        return self._convolve(input, w, self.g.each("stride"), padding, None)

    def input(self, output: jax.Array, w: jax.Array) -> jax.Array:
        g = self.g
        padding = [(a.reach - a.low, a.reach - a.overhang) for a in g.axes]
        # XLA mistakes an unpadded window of 2 on data dilated by 2 for a batch axis, and may abort.
        least = [int(a.kernel == a.stride == 2 and a.low >= a.reach) for a in g.axes]
        positive = [
            (max(low, 0), max(high, n)) for (low, high), n in zip(padding, least, strict=True)
        ]
        w = swap_channels(w, g.groups)
        result = self._convolve(output, w, self.ones, positive, g.each("stride"))
        return crop(result, self.spatial, np.subtract(padding, positive).tolist())

    def kernel(self, input: jax.Array, output: jax.Array) -> jax.Array:
        g = self.g
        swapped = (self.data[1], 0, *self.spatial)
        numbers = lax.ConvDimensionNumbers(
            swapped, swapped, (self.kio[1], self.kio[0], *self.kio[2:])
        )
        high = g.each("overhang")
        dw = lax.conv_general_dilated(
            crop(input, self.spatial, [(0, n) for n in high]),
            output,
            g.each("dilation"),
            [(a.low, max(n, 0)) for a, n in zip(g.axes, high, strict=True)],
            None,
            g.each("stride"),
            numbers,
            batch_group_count=g.groups,
            precision=self.precision,
        )
        return dw[tuple(slice(a.kernel) for a in g.axes)]  # There is more if all windows miss x.


class _UngroupedPasses(_Passes):
    """Without groups, which XLA's CPU backend makes dense, and for which it gathers sharded data.

    A grouped kernel gradient over several devices can even get wrong sums there.
    """

    def _convolve(self, data: jax.Array, w: jax.Array, *window: Any) -> jax.Array:
        convolve, groups = super()._convolve, self.g.groups
        if groups == 1 or self.g.is_depthwise:
            return convolve(data, w, *window)
        split = [a.reshape(*a.shape[:-1], groups, a.shape[-1] // groups) for a in (data, w)]
        y = lax.map(lambda pair: convolve(*pair, *window), [move_axis(a, -2, 0) for a in split])
        return move_axis(y, 0, -2).reshape(*y.shape[1:-1], w.shape[-1])

    def kernel(self, input: jax.Array, output: jax.Array) -> jax.Array:
        """One batched matrix product per tap, in a loop, so that one copy of x serves them all."""
        g = self.g
        input = jnp.pad(input, [(0, 0), *((a.low, a.high) for a in g.axes), (0, 0)])
        input, output = (
            a.reshape(*a.shape[:-1], g.groups, a.shape[-1] // g.groups) for a in (input, output)
        )
        positions, groups = (0, *self.spatial), (len(g.axes) + 1,)

        def product(starts: jax.Array) -> jax.Array:
            window = input
            for axis, start, a in zip(self.spatial, starts, g.axes, strict=True):
                size = (a.output - 1) * a.stride + 1
                window = lax.dynamic_slice_in_dim(window, start, size, axis)
                window = lax.slice_in_dim(window, 0, size, a.stride, axis)
            numbers = ((positions, positions), (groups, groups))
            return lax.dot_general(output, window, numbers, self.precision)

        starts = np.multiply(list(np.ndindex(g.each("kernel"))), g.each("dilation"))
        dw = move_axis(lax.map(product, starts), 0, 2)
        dw = dw.reshape(g.out_channels, *g.each("kernel"), g.in_channels // g.groups)
        return move_axis(dw, 0, -1)


class _Products(_Passes):
    """As matrix products with a copy of the input's windows, for a kernel that outweighs those."""

    def __init__(self, problem: ConvProblem) -> None:
        super().__init__(problem)
        self.is_oik = problem.stored_layout == "oik"

    def _windows(self, input: jax.Array) -> jax.Array:
        """`[batch, *positions, *taps, channels]`"""
        edges = [(0, 0, 0), *((a.low, a.high, 0) for a in self.g.axes), (0, 0, 0)]
        windows = lax.pad(input, input.dtype.type(0), edges)
        for axis, a in zip(self.spatial, self.g.axes, strict=True):
            starts, size = range(0, a.reach + 1, a.dilation), (a.output - 1) * a.stride + 1
            taps = [lax.slice_in_dim(windows, i, i + size, a.stride, axis) for i in starts]
            windows = jnp.stack(taps, -2)
        return windows

    def _product(self, a: jax.Array, b: jax.Array, axes: Any, dtype: Any) -> jax.Array:
        return jnp.tensordot(a, b, axes, precision=self.precision, preferred_element_type=dtype)

    def output(self, input: jax.Array, w: jax.Array) -> jax.Array:
        sums = self._product(self._windows(input), w, w.ndim - 1, accumulator(w.dtype))
        return sums.astype(w.dtype)

    def input(self, output: jax.Array, w: jax.Array) -> jax.Array:
        windows = self._product(output, w, (-1, -1), accumulator(w.dtype))
        shape = (output.shape[0], *self.g.each("input"), self.g.in_channels)
        like = derived_type(jax.typeof(windows), shape, windows.dtype)
        return jax.linear_transpose(self._windows, like)(windows)[0].astype(w.dtype)

    def kernel(self, input: jax.Array, output: jax.Array) -> jax.Array:
        """The product writes it in the caller's layout, so that XLA cancels the transposition."""
        windows, axes = self._windows(input), ((0, *self.spatial),) * 2
        if not self.is_oik:
            return self._product(windows, output, axes, input.dtype)
        dw = self._product(output, move_axis(windows, -1, input.ndim - 1), axes, input.dtype)
        return dw.transpose(*range(2, dw.ndim), 1, 0)


class _Instances:
    """Rearranges batch axes into `[instances, samples]`, where `own` lists the instances' axes.

    Without any, only the samples' axis is left.
    """

    def __init__(self, batch: tuple[int, ...], own: list[int]) -> None:
        self.batch, self.own = batch, own
        self.order = own + [i for i in range(len(batch)) if i not in own]
        self.shape = (math.prod(batch[i] for i in own),) if own else ()

    def gather(self, data: jax.Array) -> jax.Array:
        item = range(len(self.batch), data.ndim)
        samples = math.prod(self.batch) // math.prod(self.shape)
        return data.transpose(*self.order, *item).reshape(
            *self.shape, samples, *data.shape[item.start :]
        )

    def scatter(self, data: jax.Array) -> jax.Array:
        item = data.shape[len(self.shape) + 1 :]
        data = data.reshape(*(self.batch[i] for i in self.order), *item)
        return data.transpose(*np.argsort(self.order), *range(len(self.batch), data.ndim))

    def map(self, function: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
        return (jax.vmap(function) if self.own else function)(*args)


def _passes(problem: ConvProblem, platform: str | None, instances: _Instances) -> _Passes:
    if platform == "cpu":
        return _UngroupedPasses(problem)
    is_sized = platform == "cuda" and is_static(instances.batch)
    sizes = math.prod(instances.batch), math.prod(instances.shape)
    is_product = is_sized and problem.form("cuda", *sizes).is_matrix_product
    return (_Products if is_product else _Passes)(problem)


def _convolve(problem: ConvProblem, name: str, arrays: Arrays, platform: str | None) -> jax.Array:
    """y from `x`, or dx from `dy`."""
    data, w = arrays[name], arrays["w"]
    own = [i for i, size in enumerate(problem.batch_shape("w", w)) if size != 1]
    instances = _Instances(problem.batch_shape(name, data), own)
    passes = _passes(problem, platform, instances)
    function = passes.output if (name == "x") != problem.transposed else passes.input
    w = w.reshape(*instances.shape, *problem.item_shape("w"))
    return instances.scatter(instances.map(function, instances.gather(data), w))


def _kernel_gradient(
    problem: ConvProblem, x: jax.Array, dz: jax.Array, summed: tuple[int, ...], platform: str | None
) -> jax.Array:
    batch = problem.batch_shape("x", x)
    instances = _Instances(batch, [i for i in range(len(batch)) if i not in summed])
    sides = (dz, x) if problem.transposed else (x, dz)
    grouped = problem.geometry.groups > 1 or instances.own  # Instances become groups too.
    passes = _passes(problem, platform if grouped or platform != "cpu" else None, instances)
    dw = instances.map(passes.kernel, *map(instances.gather, sides))
    return dw.reshape(*own_batch(batch, summed), *problem.item_shape("w"))


def _behind_a_pad(
    problem: ConvProblem, arrays: Arrays, results: Results, platform: str | None
) -> Arrays:
    """As the user wrote it: XLA splits some convolutions wrongly only if they are padded."""
    g, edges = problem.geometry, [(a.low, a.high) for a in problem.geometry.axes]
    axes = tuple(a._replace(input=a.low + a.input + a.high, low=0, high=0) for a in g.axes)
    options = problem.options._replace(has_pad=False)
    inner = dataclasses.replace(problem, geometry=g._replace(axes=axes), options=options)

    def padded(x: jax.Array, sign: int) -> jax.Array:
        config = [*((sign * low, sign * high, 0) for low, high in edges), (0, 0, 0)]
        return lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - len(config)) + config)

    outputs = bare(
        inner, {n: padded(a, 1) if n == "x" else a for n, a in arrays.items()}, results, platform
    )
    return {name: padded(a, -1) if name == "dx" else a for name, a in outputs.items()}


def bare(problem: ConvProblem, arrays: Arrays, results: Results, platform: str | None) -> Arrays:
    """y, or dx and dw, without any stage."""
    if problem.options.has_pad and not problem.transposed:
        return _behind_a_pad(problem, arrays, results, platform)
    return {
        name: _kernel_gradient(problem, arrays["x"], arrays["dy"], summed, platform)
        if name == "dw"
        else _convolve(problem, "x" if name == "y" else "dy", arrays, platform)
        for name, summed in results
    }
