"""The static description of a group norm."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxconv._core.problem import Problem, Shape, accumulator


@dataclasses.dataclass(frozen=True)
class NormProblem(Problem):
    op = "group norm"
    parameters = frozenset({"scale", "bias", "input_bias"})

    spatial: Shape
    channels: int
    groups: int
    channels_last: bool
    epsilon: float

    def data_shape(self, spatial: Shape) -> Shape:
        return (*spatial, self.channels) if self.channels_last else (self.channels, *spatial)

    def item_shape(self, name: str) -> Shape:
        if name == "statistics":
            return (self.groups, 2)  # the mean, and 1 / deviation
        return (self.channels,) if self.is_parameter(name) else self.data_shape(self.spatial)

    def item_dtype(self, name: str) -> np.dtype:
        return accumulator(self.dtype) if name == "statistics" else super().item_dtype(name)

    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        if not self.kernel_gradients(gradients):
            return ()
        needed = {"x", "input_bias"}
        # The next layer keeps y anyway, but often not the residual.
        reads_output = self.activation == "relu" and "residual" in self.input_names
        if self.activation and not reads_output:
            needed |= {"scale", "bias", "residual"}
        if "dx" in gradients or "dinput_bias" in gradients:
            needed.add("scale")
        inputs = (name for name in self.input_names if name in needed)
        return (*inputs, *["y"] * reads_output, "statistics")

    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        if self.activation:
            return tuple(gradients)
        # The residual's gradient is dy itself, and the bias's alone is a plain sum.
        rest = tuple(name for name in gradients if name != "dresidual")
        return () if rest == ("dbias",) else rest

    def attributes(self) -> dict[str, Any]:
        return {
            "groups": self.groups,
            "channels_last": int(self.channels_last),
            "epsilon": self.epsilon,
            "activation": self.activation or "none",
        }
