"""What a convolution may have taken in, and how that reaches the op."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Shape, accumulator
from jaxconv._core.options import Options
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.fusion import Function
from jaxconv._stages.activations import AnyActivation

Step = tuple[str, str, Operand]  # the epilogue's operand, and how this one goes into it


def channels_of(eqn: Equation) -> tuple[int, int]:
    """The result's axis, and its size."""
    axis = eqn.params["dimension_numbers"].out_spec[1]
    return axis, eqn.outvars[0].aval.shape[axis]


def is_depthwise(eqn: Equation) -> bool:
    return eqn.params["feature_group_count"] == channels_of(eqn)[1] > 1


class Ending(NamedTuple):
    """The epilogue."""

    chain: Chain
    steps: Sequence[Step] = ()
    activation: AnyActivation = None
    is_maximum: bool = False  # ReLU, written with another derivative at 0

    @property
    def stages(self) -> set[str]:
        return {stage for stage, *_ in self.steps}

    def allows_a_prior(self, eqn: Equation) -> bool:
        """A prior needs a backward pass, which a call with a scale lacks. A depthwise one would
        make its activation's input again, through the prior."""
        return not ("scale" in self.stages or (is_depthwise(eqn) and self.activation))

    def operands(self, eqn: Equation, arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """Those of the op's epilogue, from an array for each step."""
        per_channel, residual = [], {}
        for (stage, primitive, operand), array in zip(self.steps, arrays, strict=True):
            if stage == "residual":
                residual[stage] = operand.to_op(array)
                continue
            if "scale" in self.stages or (stage != "bias" and array.dtype != self.chain.dtype):
                array = array.astype(accumulator(self.chain.dtype))
            array = jnp.broadcast_to(operand.given(array).reshape(-1), channels_of(eqn)[1:])
            per_channel.append((stage, primitive, array))
        return {**_combined(per_channel), **residual}


def _combined(steps: Sequence[tuple[str, str, jax.Array]]) -> Arrays:
    """One operand for each stage that has steps."""
    terms: dict[str, list[jax.Array]] = {}
    for stage, primitive, value in steps:
        value = -value if primitive == "sub" else 1 / value if primitive == "div" else value
        terms.setdefault(stage, []).append(value)
    return {
        stage: functools.reduce(jnp.multiply if stage == "scale" else jnp.add, values)
        for stage, values in terms.items()
    }


class Join(NamedTuple):
    eqn: Equation  # the concatenation that makes the source
    in_training: bool  # If not, differentiation copies its parts after all.


class Upsampling(NamedTuple):
    source: Chain
    shape: Shape  # to give the source, for the chain's view to hold
    factors: Shape  # of the spatial axes

    def rewritten(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters of lax's convolution."""
        pairs = zip(params["padding"], self.factors, strict=True)
        padding = tuple((low + factor - 1, high + factor - 1) for (low, high), factor in pairs)
        return {**params, "padding": padding, "lhs_dilation": self.factors}

    def folded_types(
        self, large: Shape, kernel: Any, params: Mapping[str, Any]
    ) -> tuple[Shape, Any, Mapping[str, Any]]:
        """The small input's shape, the summed kernel's type, and the rewritten parameters."""
        x, w = (
            dict(zip(spec[2:], self.factors, strict=True))
            for spec in params["dimension_numbers"][:2]
        )
        small = tuple(size // x.get(axis, 1) for axis, size in enumerate(large))
        summed = tuple(size + w.get(axis, 1) - 1 for axis, size in enumerate(kernel.shape))
        return small, kernel.update(shape=summed), self.rewritten(params)


def gated_kernels(gate: jax.Array, kernel: jax.Array, numbers: Any) -> jax.Array:
    """One for each sample, along a new first axis. `gate` has the axes of lax's input."""
    gate = gate.transpose(numbers.lhs_spec).reshape(gate.shape[numbers.lhs_spec[0]], -1)
    others = [1 + axis for axis in range(kernel.ndim) if axis != numbers.rhs_spec[1]]
    return jnp.expand_dims(gate.astype(kernel.dtype), others) * kernel[None]


def for_each_sample(call: Function, eqn: Equation, options: Options) -> Function:
    """`call` takes lax's input, one kernel and a residual. The result takes gated kernels."""
    (x_axis, *_), _, (y_axis, *_) = eqn.params["dimension_numbers"]

    def mapped(x: jax.Array, w: jax.Array, residual: jax.Array | None) -> jax.Array:
        residual = None if residual is None else jnp.expand_dims(residual, y_axis + 1)
        each = jax.vmap(call, (x_axis, 0, y_axis), y_axis)
        y = each(jnp.expand_dims(x, x_axis + 1), w, residual).squeeze(y_axis + 1)
        if options.note:
            options.note.shapes = x.shape, w.shape[1:], y.shape
        return y

    return mapped
