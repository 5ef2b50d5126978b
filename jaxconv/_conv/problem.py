"""The static description of a convolution."""

import dataclasses
import math
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._core.problem import Arrays, Problem, Shape

# XLA updates a whole graph on the host, whenever a buffer has moved, before any of it runs. Its own
# convolutions cut a step into short graphs, which hides that, and so do ours from this size on.
_MOST_CAPTURED_BYTES = int(os.getenv("CAPTURE", 4 << 20))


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
    def kernel_layout(self) -> str:
        """cuDNN wants output channels first; depthwise kernels read them along with the data's."""
        return "kio" if self.is_depthwise else "oki"


@dataclasses.dataclass(frozen=True)
class ConvProblem(Problem):
    op = "convolution"
    parameters = frozenset({"w", "bias"})

    geometry: Geometry
    # If so, y is the input gradient of `geometry`: x lies on its output side, y on its input side.
    transposed: bool
    precision: tuple[jax.lax.Precision, jax.lax.Precision]
    # Channels come last, except where the CPU has a kernel for them first; see `can_be_planar`.
    planar: bool = False

    @property
    def can_be_planar(self) -> bool:
        return (
            self.geometry.is_depthwise and self.geometry.axes[-1].stride == 1 and self == self.bare
        )

    def lowered_for(self, platform: str | None) -> "ConvProblem":
        return self if platform == "cpu" else dataclasses.replace(self, planar=False)

    def converted(self, arrays: Arrays, to: "ConvProblem") -> Arrays:
        if self.planar == to.planar:
            return arrays
        first = -1 - len(self.geometry.axes)
        move = (first, -1) if self.planar else (-1, first)
        return {
            name: array if self.is_parameter(name) else jnp.moveaxis(array, *move)
            for name, array in arrays.items()
        }

    @property
    def linear(self) -> "ConvProblem":
        """The same without the activation."""
        return dataclasses.replace(self, activation=None)

    @property
    def bare(self) -> "ConvProblem":
        """The same without the bias and the activation."""
        return dataclasses.replace(self, activation=None, inputs=self.inputs[:2])

    def item_shape(self, name: str) -> Shape:
        g, name = self.geometry, self.primal(name)
        if name == "w":
            taps = (*g.each("kernel"), g.in_channels // g.groups)
            return (*taps, g.out_channels) if g.kernel_layout == "kio" else (g.out_channels, *taps)
        if (name == "x") != self.transposed:
            shape = (*g.each("input"), g.in_channels)
        else:
            shape = (*g.each("output"), g.out_channels)
        if name == "bias":
            return shape[-1:]
        return (shape[-1], *shape[:-1]) if self.planar else shape

    def is_captured(self, samples: int) -> bool:
        size = sum(math.prod(self.item_shape(name)) for name in "xy") * self.dtype.itemsize
        return samples * size < _MOST_CAPTURED_BYTES

    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        needed = {"w"} if "dx" in gradients else set()
        if "dw" in gradients:
            needed.add("x")
        if self.activation and gradients:
            if self.activation == "relu":
                needed.add("y")
            elif self.geometry.is_depthwise:
                needed.update(self.input_names)  # Recomputing costs less than a pass over memory.
            else:
                needed.add("preactivation")
        return tuple(name for name in ("x", "w", "bias", "y", "preactivation") if name in needed)

    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        # The bias's gradient alone is a plain sum, unless it takes a convolution to get there.
        only_bias = list(gradients) == ["dbias"] and "w" not in self.saved(gradients)
        return () if only_bias else tuple(gradients)

    def attributes(self) -> dict[str, Any]:
        g = self.geometry
        return {
            "strides": g.each("stride"),
            "dilations": g.each("dilation"),
            "padding_low": g.each("low"),
            "padding_high": g.each("high"),
            "groups": g.groups,
            "kernel_layout": g.kernel_layout,
            "channels_last": int(not self.planar),
            "transposed": int(self.transposed),
            "activation": self.activation or "none",
            "tf32": int(jax.lax.Precision.HIGHEST not in self.precision),
            "deterministic": int(self.options.deterministic),
            "autotune": int(self.options.autotune),
        }
