"""`x + input_bias`. Its gradients are that of the sum."""

import jax

from jaxconv._arrays import Arrays
from jaxconv._stages.epilogue import total

TANGENTS = ("dx", "dinput_bias")


def core_input(operands: Arrays) -> jax.Array:
    return total(operands, ("x", "input_bias"))


def core_input_tangent(operands: Arrays) -> jax.Array | None:
    return total(operands, TANGENTS) if any(name in operands for name in TANGENTS) else None
