"""`activation(x + input_bias, *input_coefficients)`, and its derivatives."""

from typing import Any

import jax

from jaxconv._arrays import Arrays
from jaxconv._stages import activations, epilogue
from jaxconv._stages.activations import AnyActivation, activate, coefficients_of
from jaxconv._stages.expression import COEFFICIENTS

INPUT = "input_"  # begins the names of its parameters
INPUTS = ("x", "input_bias", *(INPUT + name for name in COEFFICIENTS))
TANGENTS = tuple("d" + name for name in INPUTS)


def parameters_of(activation: AnyActivation) -> tuple[str, ...]:
    return tuple(INPUT + name for name in coefficients_of(activation))


def attributes_of(activation: AnyActivation, is_backward: bool) -> dict[str, Any]:
    """The custom call's. Going backward, it needs both the value and the derivative."""
    return {
        prefix + name: value
        for prefix in ("prologue_", "prologue_gradient_")[: 1 + is_backward]
        for name, value in activations.attributes_of(activation, "gradient" in prefix).items()
    }


def _own(operands: Arrays) -> Arrays:
    """The coefficients and their tangents, under the names that an activation has for them."""
    return {n.replace(INPUT, ""): a for n, a in operands.items() if INPUT + "coefficient" in n}


def _biased(operands: Arrays) -> jax.Array:
    return epilogue.total(operands, INPUTS[:2])


def core_input(activation: AnyActivation, operands: Arrays) -> jax.Array:
    return activate(activation, _biased(operands), _own(operands))


def core_input_tangent(activation: AnyActivation, operands: Arrays) -> jax.Array | None:
    if not operands.keys() & set(TANGENTS):
        return None
    dz = epilogue.total(operands, TANGENTS[:2]) if operands.keys() & set(TANGENTS[:2]) else None
    return epilogue.output_tangent(activation, _own(operands), dz, lambda: _biased(operands))


def gradient(activation: AnyActivation, operands: Arrays, dh: jax.Array, name: str) -> jax.Array:
    """The terms of one of `TANGENTS`, from the gradient of the core's input."""
    to = "z" if name in TANGENTS[:2] else name.removeprefix("d" + INPUT)
    return epilogue.through_activation(
        activation, _own(operands), dh, lambda: _biased(operands), to
    )
