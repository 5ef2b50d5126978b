"""The custom call's side of a convolution with its neighbours; csrc/conv/neighbours.h has it too.

It knows no norm, only a *prologue* with a table of values for each channel. It is never
differentiated.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax

from jaxconv._arrays import Results, Shape
from jaxconv._neighbours.problem import PRIOR, FusedProblem, is_prior, recast, span_of, summed_axes
from jaxconv._norm import by_channel
from jaxconv._stages import prologue
from jaxconv._stages.activations import coefficients_of, never_grows

# The bound is up to the root of this many deviations. Beyond it, usual values would lose bits.
_MOST_BOUNDED_POSITIONS = 1 << 20


@dataclasses.dataclass(frozen=True)
class CallProblem(FusedProblem):
    """Its operand `prologue` stands for all of the prior's."""

    may_leave_stages = False

    @classmethod
    def of(cls, problem: FusedProblem, is_backward: bool) -> "CallProblem":
        """Going backward, it starts from the gradient of the bare convolution."""
        own = recast(problem, cls)
        inputs = own.inputs[:2] + tuple(pair for pair in own.inputs if is_prior(pair[0]))
        return dataclasses.replace(own, inputs=inputs, activation=None) if is_backward else own

    @property
    def is_affine(self) -> bool:
        return bool(self.prior and self.prior.norm) or PRIOR + "input_bias" in self.input_names

    @property
    def rows(self) -> tuple[str, ...]:
        """Of the table."""
        affine = ("offset", "scale", "bias") * self.is_affine
        return affine + self._coefficients if self.prior else ()

    @property
    def summed_rows(self) -> tuple[str, ...]:
        """Of its gradient. Unless the kernels normalise, the offset's follows from the bias's."""
        return self.rows[self.is_affine and not (self.prior and self.prior.by_position) :]

    @property
    def _coefficients(self) -> tuple[str, ...]:
        assert self.prior
        named = coefficients_of if self.prior.norm else prologue.parameters_of
        return named(self.prior.activation)

    @property
    def is_bounded(self) -> bool:
        """Whether FP8 takes its scales from the norm's moments, as the operand `largest`."""
        norm = self.prior and self.prior.by_channel
        if not (self.options.fp8 and self.prior and norm):
            return False
        return (
            never_grows(self.prior.activation)
            and math.prod(norm.spatial) <= _MOST_BOUNDED_POSITIONS
        )

    def is_parameter(self, name: str) -> bool:
        return self.primal(name) == "prologue" or super().is_parameter(name)

    def item_shape(self, name: str) -> Shape:
        if name == "largest":
            return ()
        if self.primal(name) != "prologue":
            return super().item_shape("x" if name == "activated" else name)
        return len(
            self.summed_rows if name == "dprologue" else self.rows
        ), self.geometry.in_channels

    def item_dtype(self, name: str) -> Any:
        return super().item_dtype(
            "moments" if self.primal(name) in ("prologue", "largest") else name
        )

    def total(self, name: str, parts: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return by_channel.combined(parts, axes) if name == "moments" else parts.sum(axes)

    def backward_results(self, batch: Shape, wanted: Results) -> Results:
        """Those that lead to the gradients of x, w and the prior's inputs."""
        own = self.conv_gradients(dict(wanted))
        results = [(name, dict(wanted).get(name, ())) for name in own if name in ("dx", "dw")]
        shared = [set(summed) for name, summed in wanted if is_prior(name)]
        if self.prior and self.prior.by_channel and "dx" in own:
            results.append(("dprologue", summed_axes(span_of(self.prior.by_channel), batch)))
        elif shared:
            results.append(("dprologue", tuple(sorted(set.intersection(*shared)))))
        return tuple(results)

    def backward_operands(self, gradients: Collection[str]) -> tuple[str, ...]:
        """A group norm's gradient still needs a pass behind the call, which adds any `dskip`."""
        adds = self.prior and not self.prior.by_channel
        return "dy", "x", "prologue", *(("w", "dskip")[: 1 + bool(adds)] * ("dx" in gradients))

    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        return tuple(gradients)

    def attributes(self, is_backward: bool = False) -> dict[str, Any]:
        attributes = super().attributes(is_backward)
        if self.kernel_norm:
            attributes |= {"kernel_" + n: v for n, v in self.kernel_norm.root_attributes.items()}
        if not self.prior:
            return attributes
        attributes |= prologue.attributes_of(self.prior.activation, is_backward)
        if norm := self.prior.by_position:
            own = {"norm": "layer" if norm.is_centred else "rms", **norm.root_attributes}
            attributes |= {"prologue_" + name: value for name, value in own.items()}
        return attributes | {"prologue_affine": int(self.is_affine)}
