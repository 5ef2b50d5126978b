"""The static description of a convolution."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from jaxconv._core.problem import Arrays, Problem, Results, Shape

# Whenever a buffer has moved, XLA updates a whole CUDA graph on the host before any of it runs. A
# call that stays out of graphs cuts a step into shorter ones, which hides that. It costs the host
# more, so it must keep the GPU busy meanwhile: an H100 for 45 µs, by its bytes or its arithmetic.
_LEAST_UNCAPTURED_BYTES, _LEAST_UNCAPTURED_PRODUCTS = 135e6, 18e9
# In a model, the layers around it also keep the GPU busy, and they make the graphs much longer.
_WORK_PER_CALL_IN_MODEL = 4


def move_axis(array: jax.Array, source: int, destination: int) -> jax.Array:
    """`jnp.moveaxis` without its `jit`, which takes as long to trace as a convolution."""
    order = list(range(array.ndim))
    order.insert(destination % array.ndim, order.pop(source))
    return jax.lax.transpose(array, order)


class Axis(NamedTuple):
    input: int
    kernel: int
    stride: int
    dilation: int
    low: int  # padding
    high: int

    @property
    def reach(self) -> int:
        """The distance from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation

    @property
    def output(self) -> int:
        return (self.low + self.input + self.high - self.reach - 1) // self.stride + 1


class Geometry(NamedTuple):
    """An ordinary strided convolution."""

    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    groups: int

    def each(self, field: str) -> Shape:
        return tuple(getattr(axis, field) for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        return self.in_channels == self.out_channels == self.groups > 1

    @property
    def is_narrow(self) -> bool:
        """Whether a GPU is likely to run it on the narrow engine, given 16-bit data."""
        few, many = sorted((self.in_channels, self.out_channels))
        has_window = max(self.each("kernel")) > 1
        return self.groups > 1 or (has_window and (many <= 64 or few <= 16))


@dataclasses.dataclass(frozen=True)
class ConvProblem(Problem):
    op = "convolution"
    parameters = frozenset({"w", "bias"})

    geometry: Geometry
    # If so, y is the input gradient of `geometry`: x lies on its output side, y on its input side.
    transposed: bool
    precision: tuple[jax.lax.Precision, jax.lax.Precision]
    # Channels come last, except where there is a kernel for them first; see `can_be_planar`.
    planar: bool = False
    # cuDNN and the plain forms want a kernel's output channels first. The narrow engine also takes
    # them last, as most callers have them, which saves transposing the kernel and its gradient.
    outputs_last: bool = False
    # The layout in which a model's optimizer has the kernel, if that is known.
    stored_layout: str | None = None

    @property
    def kernel_layout(self) -> str:
        return "kio" if self.outputs_last or self.geometry.is_depthwise else "oki"

    def can_be_planar(self, platform: str | None) -> bool:
        g = self.geometry
        if not g.is_depthwise or self != self.bare:
            return False
        if platform == "cpu":
            return g.axes[-1].stride == 1
        # In a model, the layers around it run channels last, and XLA cancels the transposes.
        is_small = (
            g.each("kernel") in ((3, 3), (5, 5)) and max(g.each("stride") + g.each("dilation")) == 1
        )
        return platform in ("cuda", "gpu") and is_small and not self.options.in_model

    def lowered_for(self, platform: str | None, instanced: Collection[str] = ()) -> "ConvProblem":
        is_narrow = self.outputs_last or ("dw" in instanced and self.on_tensor_cores)
        planar = self.planar and self.can_be_planar(platform)
        return dataclasses.replace(
            self, planar=planar, outputs_last=is_narrow and platform == "cuda"
        )

    def converted(self, arrays: Arrays, to: "ConvProblem") -> Arrays:
        rank, converted = len(self.geometry.axes), dict(arrays)
        for name, array in arrays.items():
            if self.primal(name) == "w" and self.kernel_layout != to.kernel_layout:
                converted[name] = self._rearranged(array, self.kernel_layout, to.kernel_layout)
            elif not self.is_parameter(name) and self.planar != to.planar:
                move = (-1 - rank, -1) if self.planar else (-1, -1 - rank)
                converted[name] = move_axis(array, *move)
        return converted

    def shielded(self, results: Arrays) -> Arrays:
        """Transposes dw to the stored layout in a kernel of its own.

        XLA would fuse that into the optimizer's update, which then cannot work in place: it copies
        the parameter and each of its moments.
        """
        own, stored = self.kernel_layout, self.stored_layout or self.kernel_layout
        if "dw" not in results or own == stored:
            return results
        dw = self._rearranged(results["dw"], own, stored)
        # Flat, or XLA would choose a layout that moves the transposition past the barrier.
        dw = jax.lax.optimization_barrier(jax.lax.reshape(dw, (dw.size,))).reshape(dw.shape)
        return {**results, "dw": self._rearranged(dw, stored, own)}

    def _rearranged(self, kernel: jax.Array, source: str, target: str) -> jax.Array:
        """From one layout to another, where "k" stands for all the axes of taps."""
        taps = "012"[: len(self.geometry.axes)]
        source, target = source.replace("k", taps), target.replace("k", taps)
        batch = kernel.ndim - len(source)
        order = [*range(batch), *(batch + source.index(axis) for axis in target)]
        return jax.lax.transpose(kernel, order)

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype.itemsize == 2 or jax.lax.Precision.HIGHEST not in self.precision

    @property
    def linear(self) -> "ConvProblem":
        """The same without the activation."""
        return dataclasses.replace(self, activation=None)

    @property
    def bare(self) -> "ConvProblem":
        """The same without the bias, the residual and the activation."""
        return dataclasses.replace(self, activation=None, inputs=self.inputs[:2])

    def item_shape(self, name: str) -> Shape:
        g, name = self.geometry, self.primal(name)
        if name == "w":
            taps = (*g.each("kernel"), g.in_channels // g.groups)
            return (
                (*taps, g.out_channels) if self.kernel_layout == "kio" else (g.out_channels, *taps)
            )
        if (name == "x") != self.transposed:
            shape = (*g.each("input"), g.in_channels)
        else:
            shape = (*g.each("output"), g.out_channels)
        if name == "bias":
            return shape[-1:]
        return (shape[-1], *shape[:-1]) if self.planar else shape

    def worth_delaying(self, batch: Shape, results: Results) -> Results:
        """Per-example gradients that outweigh x and dy would sit beside all earlier activations."""
        summed = dict(results).get("dw")
        if summed is None or "dx" not in dict(results) or not self.options.in_model:
            return ()
        samples = math.prod(batch[i] for i in summed)
        if self.activation or not isinstance(samples, int) or samples == math.prod(batch):
            return ()
        x, y, w = (math.prod(self.item_shape(name)) for name in "xyw")
        return (("dw", summed),) if w > samples * (x + y) else ()

    def stays_out_of_graphs(self, samples: int) -> bool:
        x, y, w = (math.prod(self.item_shape(name)) for name in "xyw")
        samples *= _WORK_PER_CALL_IN_MODEL if self.options.in_model else 1
        return (
            samples * (x + y) * self.dtype.itemsize >= _LEAST_UNCAPTURED_BYTES
            or samples * w * math.prod(self.geometry.each("output")) >= _LEAST_UNCAPTURED_PRODUCTS
        )

    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        needed = {"w"} if "dx" in gradients else set()
        if "dw" in gradients:
            needed.add("x")
        if self.activation and gradients:
            if self.activation == "relu":
                needed.add("y")
            elif self.geometry.is_depthwise and "residual" not in self.input_names:
                needed.update(self.input_names)  # Recomputing costs less than a pass over memory.
            else:
                needed.add("preactivation")
        return tuple(name for name in ("x", "w", "bias", "y", "preactivation") if name in needed)

    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        # The bias's gradient alone is a plain sum, unless it takes a convolution to get there.
        rest = tuple(name for name in gradients if name != "dresidual")
        return () if rest == ("dbias",) and "w" not in self.saved(rest) else rest

    def attributes(self) -> dict[str, Any]:
        g = self.geometry
        return {
            "strides": g.each("stride"),
            "dilations": g.each("dilation"),
            "padding_low": g.each("low"),
            "padding_high": g.each("high"),
            "groups": g.groups,
            "kernel_layout": self.kernel_layout,
            "channels_last": int(not self.planar),
            "transposed": int(self.transposed),
            "activation": self.activation or "none",
            "tf32": int(jax.lax.Precision.HIGHEST not in self.precision),
            "deterministic": int(self.options.deterministic),
            "autotune": int(self.options.autotune),
        }
