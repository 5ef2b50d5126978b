"""The static description of a convolution with its neighbours.

A *prior* is the layer before it: a norm with its activation, or an activation alone. Its result
never exists. Its inputs are those of the norm's op, with a prefix.

The result `moments` is the `channel_moments` of y, for the norm behind it.

A call that nobody differentiates may have a `kernel_norm`, which standardises each output channel's
weights. Its scale is the input `kernel_scale`.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from jaxconv._arrays import Arrays, Shape
from jaxconv._conv.problem import ConvProblem, Form
from jaxconv._norm.problem import CHANNEL_MOMENTS, NormProblem
from jaxconv._sharding.split import Role
from jaxconv._stages.activations import AnyActivation, name_of

P = TypeVar("P", bound=ConvProblem)

PRIOR, KERNEL_SCALE = "prior_", "kernel_scale"
# What a norm's statistics span: the positions of a sample, or the innermost batch axis too.
Span = Literal["sample", "batch"]


def span_of(norm: NormProblem) -> Span:
    return "batch" if norm.kind == "batch norm" else "sample"


def summed_axes(span: Span, batch: Shape) -> tuple[int, ...]:
    return (len(batch) - 1,) if span == "batch" else ()


def is_prior(name: str) -> bool:
    return name.removeprefix("d").startswith(PRIOR)


def is_neighbours(name: str) -> bool:
    return is_prior(name) or name == KERNEL_SCALE


def of_prior(arrays: Arrays) -> Arrays:
    """Its parameters, under the names that the norm's op has for them."""
    return {name.removeprefix(PRIOR): a for name, a in arrays.items() if name.startswith(PRIOR)}


def recast(problem: ConvProblem, kind: type[P], **changes: Any) -> P:
    """With the fields that both kinds have."""
    names = (field.name for field in dataclasses.fields(kind) if field.name in vars(problem))
    return kind(**{name: getattr(problem, name) for name in names} | changes)


class Prior(NamedTuple):
    activation: AnyActivation
    norm: NormProblem | None = None  # with channels last

    @property
    def by_channel(self) -> NormProblem | None:
        """A group or batch norm, whose channels' moments give the kernels a scale and a shift."""
        return None if not self.norm or self.norm.spans_a_position else self.norm

    @property
    def by_position(self) -> NormProblem | None:
        """A layer or RMS norm, of which the kernels do all."""
        return self.norm if self.norm and self.norm.spans_a_position else None


@dataclasses.dataclass(frozen=True)
class FusedProblem(ConvProblem):
    prior: Prior | None = None
    moments: Span | None = None
    kernel_norm: NormProblem | None = None

    @property
    def conv(self) -> ConvProblem:
        """Without the neighbours. With a prior, its x is the prior's result."""
        inputs = tuple(pair for pair in self.inputs if not is_neighbours(pair[0]))
        return recast(self, ConvProblem, inputs=inputs, forks=self.forks and not self.prior)

    def form(self, platform: str, batch: int = 1, instances: int = 1) -> Form:
        """cuDNN takes no prior or norm of the kernel, so its needs do not count."""
        form = super().form(platform, batch, instances)
        layout = "kio" if form.kernel_layout == "oki" else form.kernel_layout
        ours = form._replace(kernel_layout=layout, rounding_passes=("y", "dx", "dw"))
        return ours if (self.prior or self.kernel_norm) and not self.geometry.is_depthwise else form

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y", "moments") if self.moments else ("y",)

    @property
    def cancelled(self) -> tuple[str, ...]:
        norm = self.prior and self.prior.norm
        return tuple(PRIOR + name for name in norm.cancelled) if norm else ()

    @property
    def stages(self) -> tuple[str, ...]:
        before = self.prior and (
            self.prior.norm.op if self.prior.norm else name_of(self.prior.activation)
        )
        first = [f"prior {before}"] * bool(before) + ["kernel norm"] * bool(self.kernel_norm)
        return (*first, *self.conv.stages, *self.outputs[1:])

    @property
    def backwards(self) -> None:
        return None

    def is_parameter(self, name: str) -> bool:
        return is_neighbours(name) or name == "moments" or super().is_parameter(name)

    def shared_axes(self, name: str, batch: Shape) -> tuple[int, ...]:
        return summed_axes(self.moments, batch) if self.moments and name == "moments" else ()

    def item_shape(self, name: str) -> Shape:
        if name == "moments":
            return *super().item_shape("bias"), 3
        if self.primal(name) == PRIOR + CHANNEL_MOMENTS:
            return self.geometry.in_channels, 3
        return (self.geometry.in_channels,) if is_prior(name) else super().item_shape(name)

    def item_roles(self, name: str) -> tuple[Role, ...]:
        """Only the batch is ever split."""
        return (None,) * len(self.item_shape(name))

    def item_dtype(self, name: str) -> np.dtype:
        return np.dtype(np.float32) if name == "moments" else super().item_dtype(name)

    def conv_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        """Those of `conv` that lead to these."""
        names = ("dx" if is_prior(name) else name for name in gradients)
        return tuple(dict.fromkeys(names))

    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        own = self.conv_gradients(gradients)
        saved = self.conv.saved(own)
        if not self.prior or not ("dx" in own or "x" in saved):
            return saved
        return tuple(dict.fromkeys(("x", *saved, *filter(is_prior, self.input_names))))
