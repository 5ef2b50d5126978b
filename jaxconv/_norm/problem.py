"""The static description of a norm.

All four are one op. A batch norm is one sample with a group for each channel. Layer and RMS norms
have one group and no positions.
"""

import dataclasses
import math
from collections.abc import Collection, Hashable
from typing import Any, Literal

import jax
import numpy as np

from jaxconv._arrays import Arrays, Results, Shape, accumulator
from jaxconv._core.arguments import is_static
from jaxconv._core.problem import Problem
from jaxconv._sharding.split import GROUPS, Role, Split
from jaxconv._stages import prologue
from jaxconv._stages.activations import AnyActivation, name_of
from jaxconv._stages.epilogue import saves_output

Kind = Literal["group norm", "batch norm", "layer norm", "RMS norm"]
# The mean, 1 / deviation and what rounding dropped of the mean, for the backward pass; the mean and
# variance, for the caller; and the means of the gradient of the normalised x and of their product,
# which shards exchange.
PER_GROUP = ("statistics", "moments", "gradient_means")
# An input that spares the forward pass its sums; see by_channel.py.
CHANNEL_MOMENTS = "channel_moments"


def _holding(a: np.dtype, b: np.dtype) -> np.dtype:
    return a if a == b else max(np.dtype(np.float32), a, b, key=lambda dtype: dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class NormProblem(Problem):
    core_inputs = ("x",)

    kind: Kind
    spatial: Shape
    channels: int
    groups: int
    channels_last: bool
    epsilon: float
    prologue: AnyActivation = None  # Only `accelerate` gives it one.
    floor: float = 0.0  # under the variance plus epsilon
    gives_moments: bool = False
    axis_name: Hashable = None  # The statistics span that axis too. The op takes only a mesh's.
    # The caller has channels behind so many axes of positions. A GPU's kernels read them there.
    stored_axis: int | None = None
    is_as_stored: bool = False  # Only lowering sets it.

    @property
    def op(self) -> str:
        return self.kind

    @property
    def is_centred(self) -> bool:
        """If not, the mean counts as 0, so that the variance is the mean square."""
        return self.kind != "RMS norm"

    @property
    def spans_a_position(self) -> bool:
        """Whether its statistics are those of one position's channels."""
        return self.kind in ("layer norm", "RMS norm") and not self.spatial and self.groups == 1

    @property
    def root_attributes(self) -> dict[str, float]:
        return {"epsilon": self.epsilon} | ({"floor": self.floor} if self.floor else {})

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y", "moments") if self.gives_moments else ("y",)

    @property
    def cancelled(self) -> tuple[str, ...]:
        cancels = self.kind == "batch norm" and self.axis_name is None and not self.prologue
        return ("input_bias",) * cancels

    @property
    def stages(self) -> tuple[str, ...]:
        own = (name for name in super().stages if name not in prologue.parameters_of(self.prologue))
        return (*[f"prior {name_of(self.prologue)}"] * bool(self.prologue), *own)

    def refusal_on(self, devices: int) -> str:
        # A batch norm's batch lies among the positions, which a kernel would have to gather.
        is_hidden = self.kind == "batch norm" and devices > 1 and not self.split
        return f"its statistics may span {devices} devices" if is_hidden else super().refusal_on(1)

    def refusal_of(self, split: Split) -> str:
        if self.axis_name is not None:
            return f"its statistics span axis_name={self.axis_name!r} too"
        if split.uneven(GROUPS, self.groups):
            return (
                f"{split.shards(GROUPS)} shards of its channels would cut its {self.groups} groups"
            )
        return next(filter(None, (split.uneven(*axis) for axis in enumerate(self.spatial))), "")

    @property
    def on_shard(self) -> "NormProblem":
        assert self.split
        spatial = tuple(size // self.split.shards(i) for i, size in enumerate(self.spatial))
        channels, groups = (n // self.split.shards(GROUPS) for n in (self.channels, self.groups))
        return dataclasses.replace(
            self, spatial=spatial, channels=channels, groups=groups, split=None
        )

    def on(self, inputs: Arrays) -> tuple["NormProblem", dict[str, jax.Array]]:
        """The problem for these inputs, and those in dtypes that the kernels take.

        x may have 16 bits and y 32, or the other way round. The residual has y's dtype. Where that
        does not hold already, they are widened, and y is left to be rounded.
        """
        x, y = inputs["x"].dtype, self.dtype
        if "residual" in inputs:
            y = _holding(y, inputs["residual"].dtype)
        if x != y and {x.itemsize, y.itemsize} != {2, 4}:
            y = _holding(x, y)
            x = x if (x.itemsize, y.itemsize) == (2, 4) else y
        dtypes = {name: a.dtype if a.dtype == np.float32 else x for name, a in inputs.items()}
        dtypes |= {name: dtype for name, dtype in (("x", x), ("residual", y)) if name in inputs}
        problem = dataclasses.replace(self, dtype=y, inputs=tuple(dtypes.items()))
        return problem, {name: inputs[name].astype(dtype) for name, dtype in dtypes.items()}

    @property
    def axis_names(self) -> tuple[Hashable, ...]:
        name = self.axis_name
        return name if isinstance(name, tuple) else () if name is None else (name,)

    def alike_over(self, name: str) -> tuple[Hashable, ...]:
        return self.axis_names if name in PER_GROUP else ()

    def lowered_for(self, platform: str | None, batch: Shape, results: Results) -> "NormProblem":
        may = platform == "cuda" and self.stored_axis is not None and is_static(batch)
        return dataclasses.replace(
            self, is_as_stored=may and math.prod(batch + self.item_shape("x")) < 2**31
        )

    def converted(self, arrays: Arrays, to: "NormProblem") -> Arrays:
        if self.stored_axis is None or self.is_as_stored == to.is_as_stored:
            return arrays
        stored = self.stored_axis - len(self.spatial) - 1
        move = (stored, -1) if self.is_as_stored else (-1, stored)
        data = (name for name in arrays if not self.is_parameter(name) and name not in PER_GROUP)
        return {**arrays, **{name: jax.numpy.moveaxis(arrays[name], *move) for name in data}}

    def data_shape(self, spatial: Shape) -> Shape:
        if self.is_as_stored:
            return *spatial[: self.stored_axis], self.channels, *spatial[self.stored_axis :]
        return (*spatial, self.channels) if self.channels_last else (self.channels, *spatial)

    def item_shape(self, name: str) -> Shape:
        if name == CHANNEL_MOMENTS:
            return self.channels, 3
        if name in PER_GROUP:
            return (self.groups, 3 if name == "statistics" else 2)
        return (self.channels,) if self.is_parameter(name) else self.data_shape(self.spatial)

    def item_roles(self, name: str) -> tuple[Role, ...]:
        if name in (*PER_GROUP, CHANNEL_MOMENTS):
            return (GROUPS, None)
        positions = range(0 if self.is_parameter(name) else len(self.spatial))
        return (*positions, GROUPS) if self.channels_last else (GROUPS, *positions)

    def item_dtype(self, name: str) -> np.dtype:
        return accumulator(self.dtype) if name in PER_GROUP else super().item_dtype(name)

    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        if not self.kernel_gradients(gradients):
            return ()
        needed = set(prologue.INPUTS)
        # The next layer keeps y anyway, but often not the residual.
        reads_output = saves_output(self.activation) and "residual" in self.input_names
        if self.activation and not reads_output:
            needed |= {"scale", "bias", "residual", *self.coefficients}
        if not set(prologue.TANGENTS).isdisjoint(gradients):
            needed.add("scale")
        inputs = (name for name in self.input_names if name in needed)
        return (*inputs, *["y"] * reads_output, "statistics")

    @property
    def has_forward_kernel(self) -> bool:
        """What is left of it with known moments, XLA can fuse with the steps behind."""
        return CHANNEL_MOMENTS not in self.input_names

    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        if self.activation:
            return tuple(gradients)
        # The residual's gradient is dy itself, and the bias's alone is a plain sum.
        rest = tuple(name for name in gradients if name != "dresidual")
        return () if rest == ("dbias",) else rest

    def attributes(self, is_backward: bool = False) -> dict[str, Any]:
        return {
            "groups": self.groups,
            "channels_last": int(self.channels_last and not self.is_as_stored),
            **({"outer_axes": self.stored_axis} if self.is_as_stored else {}),
            "centred": int(self.is_centred),
            **self.root_attributes,
            **(prologue.attributes_of(self.prologue, is_backward) if self.prologue else {}),
            **super().attributes(is_backward),
        }
