"""Where a convolution's windows lie. csrc/conv/geometry.h has the same for C++."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxconv._arrays import Shape
from jaxconv._sharding.halos import Stretch

# The parameters of lax's `conv_general_dilated` equation, and any `padding_modes`.
Params = Mapping[str, Any]


class Mode(enum.IntEnum):
    """What padding holds, as `jnp.pad` names it."""

    zeros = 0
    wrap = 1
    reflect = 2
    edge = 3


class Axis(NamedTuple):
    input: int
    kernel: int
    stride: int
    dilation: int
    low: int  # padding
    high: int
    mode: Mode = Mode.zeros
    repeats: int = 1  # So many positions of the input in a row are one of x.

    @property
    def reach(self) -> int:
        """The distance from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation

    @property
    def output(self) -> int:
        return (self.low + self.input + self.high - self.reach - 1) // self.stride + 1

    @property
    def overhang(self) -> int:
        """How far the last window passes the input's end; negative if it stops short."""
        return (self.output - 1) * self.stride + self.reach + 1 - self.low - self.input

    @property
    def is_invertible(self) -> bool:
        """If so, its input's gradient is a convolution of dy, with the same kind of padding."""
        wraps = self.mode is Mode.wrap and self.output * self.stride == self.input
        return self.repeats == 1 and (not self.mode or wraps)

    @property
    def is_gatherable(self) -> bool:
        """Whether its padding holds no more than one image of the input."""
        most = self.input - (self.mode is Mode.reflect)
        fits = self.mode in (Mode.zeros, Mode.edge) or max(self.low, self.high) <= most
        return fits and min(self.low, self.high) >= 0

    def transposed(self, input_dilation: int) -> "Axis":
        """The axis whose input gradient this one computes, if its input is dilated so."""
        size = (self.input - 1) * input_dilation + 1 + self.low + self.high - self.reach
        low, high = self.reach - self.low, self.reach - self.high
        return Axis(size, self.kernel, input_dilation, self.dilation, low, high, self.mode)

    def undilated(self) -> "Axis":
        """One of the interleaved axes that a dilation leaves, if it divides all sizes."""
        size, low, high = (n // self.dilation for n in (self.input, self.low, self.high))
        return Axis(size, self.kernel, 1, 1, low, high)

    def evened(self, shards: int) -> "Axis":
        """The same windows and some more, over a longer input, so that both divide into shards."""
        longer = self._replace(input=self.input + -self.input % (shards * self.stride), high=0)
        output = max(self.output, longer.output)
        more = output + -output % shards - longer.output
        return longer._replace(high=max(longer.overhang + more * self.stride, 0))

    def by_outputs(self, shards: int) -> tuple["Axis", Stretch]:
        """The axis of a shard with an equal share of the outputs, and the inputs that it reads."""
        held, step = self.input // shards, self.output // shards * self.stride
        least = step - self.stride + self.reach + 1
        size = max(least, min(held + self.low, least + self.stride - 1))  # which may spare a slice
        stretch = Stretch(-self.low, step, size, held, shards, self.mode is Mode.wrap)
        return self._replace(input=size, low=0, high=0, mode=Mode.zeros), stretch

    def by_inputs(self, shards: int) -> tuple["Axis", Stretch]:
        """The same for a share of the inputs in whole strides, and the outputs over them."""
        size, stride = self.input // shards, self.stride
        first = min(-((self.reach - self.low) // stride), self.low // stride)
        low = self.low - first * stride
        count = (size - 1 + low) // stride + 1
        high = max((count - 1) * stride + self.reach + 1 - low - size, 0)
        held, wraps = self.output // shards, self.mode is Mode.wrap
        stretch = Stretch(first, size // stride, count, held, shards, wraps)
        return self._replace(input=size, low=low, high=high, mode=Mode.zeros), stretch

    def refusal_of(self, shards: int) -> str:
        """Why it cannot be split so; empty if it can."""
        if min(self.low, self.high) < 0:
            return f"its padding of {self.low, self.high} is negative"
        if shards == 1:
            return ""
        if self.input % (shards * self.stride) or self.output % shards:
            sizes = f"{self.input} and {self.output} positions at a stride of {self.stride}"
            return f"{sizes} do not divide into {shards} equal shards"
        return self.by_outputs(shards)[1].refusal or self.by_inputs(shards)[1].refusal


def modes_of(params: Params) -> tuple[Mode, ...]:
    return params.get("padding_modes") or (Mode.zeros,) * len(params["padding"])


class Geometry(NamedTuple):
    """An ordinary strided convolution."""

    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    groups: int

    @classmethod
    def of_lax(cls, lhs: Shape, rhs: Shape, params: Params) -> "Geometry":
        """Without the input's dilation. Groups of the batch become groups of channels."""
        (_, channels, *spatial), (outputs, _, *taps), _ = params["dimension_numbers"]
        steps = params["window_strides"], params["rhs_dilation"], params["padding"]
        axes = tuple(
            Axis(int(lhs[i]), int(rhs[j]), int(stride), int(dilation), int(low), int(high), mode)
            for i, j, stride, dilation, (low, high), mode in zip(
                spatial, taps, *steps, modes_of(params), strict=True
            )
        )
        parts, groups = int(params["batch_group_count"]), int(params["feature_group_count"])
        return cls(axes, lhs[channels] * parts, rhs[outputs], groups * parts)

    def transposed(self, input_dilation: Shape) -> "Geometry":
        axes = tuple(map(Axis.transposed, self.axes, input_dilation))
        return Geometry(axes, self.out_channels, self.in_channels, self.groups)

    def each(self, field: str) -> Shape:
        return tuple(getattr(axis, field) for axis in self.axes)

    @property
    def is_invertible(self) -> bool:
        return all(axis.is_invertible for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        return self.in_channels == self.out_channels == self.groups > 1
