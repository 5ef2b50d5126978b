"""The static description of a pooling, with channels last."""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal

import numpy as np

from jaxconv._arrays import Shape
from jaxconv._conv import windows
from jaxconv._conv.geometry import Axis
from jaxconv._core.problem import Problem
from jaxconv._sharding.split import GROUPS, Role, Split

# A mean is over the taps that lie inside the input.
Reduction = Literal["max", "shared max", "sum", "mean"]


@dataclasses.dataclass(frozen=True)
class PoolProblem(Problem):
    """A maximum saves only `choice`, the tap that gave it. Of equal taps, that is the first.

    If they share its gradient, as under `reduce_max`, `choice` has a bit for each of them.
    """

    core_inputs = ("x",)
    is_public = False

    reduction: Reduction
    axes: tuple[Axis, ...]  # not dilated
    channels: int
    factor: float = 1.0  # of a sum or a mean

    @property
    def is_max(self) -> bool:
        return self.reduction.endswith("max")

    @property
    def op(self) -> str:
        return "max pooling" if self.is_max else "average pooling"

    def each(self, field: str) -> Shape:
        return tuple(getattr(axis, field) for axis in self.axes)

    def item_shape(self, name: str) -> Shape:
        return (*self.each("input" if self.primal(name) == "x" else "output"), self.channels)

    def item_roles(self, name: str) -> tuple[Role, ...]:
        return (*range(len(self.axes)), GROUPS)

    def refusal_of(self, split: Split) -> str:
        pads = any(a.low + a.high for i, a in enumerate(self.axes) if split.of(i))
        if self.reduction == "mean" and pads:
            return "a shard could not tell its halo from the padding that the mean leaves out"
        axes = self.padded_for(split).axes
        return split.uneven(GROUPS, self.channels) or windows.refusal_of(axes, split)

    def padded_for(self, split: Split) -> "PoolProblem":
        """With longer axes where that evens the shards. XLA would exchange halos for each tap."""
        helps = split.can_be_padded and windows.refusal_of(self.axes, split)
        if self.reduction == "mean" or not helps:
            return self
        return dataclasses.replace(self, axes=windows.evened(self.axes, split))

    def item_dtype(self, name: str) -> np.dtype:
        return np.dtype(np.uint8) if name == "choice" else self.dtype

    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        return ("choice",) if gradients and self.is_max else ()

    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        return tuple(gradients)

    def attributes(self, is_backward: bool = False) -> dict[str, Any]:
        return {
            "reduction": self.reduction,
            "factor": self.factor,
            "window": self.each("kernel"),
            "strides": self.each("stride"),
            "padding_low": self.each("low"),
            "padding_high": self.each("high"),
        }
