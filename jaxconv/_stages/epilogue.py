"""`activation((core + offset) * scale + bias + residual, *coefficients)`, and its derivatives."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays
from jaxconv._stages.activations import AnyActivation, activation_tangent, coefficients_of

# Computes the core's result, or the activation's input, only where it is needed.
Lazy = Callable[[], jax.Array]


def total(operands: Arrays, names: tuple[str, ...], *others: jax.Array | None) -> jax.Array:
    """The sum of those terms that are there."""
    terms = [*others, *map(operands.get, names)]
    return functools.reduce(jnp.add, [term for term in terms if term is not None])


def scaled(operands: Arrays, value: jax.Array) -> jax.Array:
    return value * operands["scale"] if "scale" in operands else value


def preactivation(operands: Arrays, core: jax.Array) -> jax.Array:
    return total(
        operands, ("bias", "residual"), scaled(operands, total(operands, ("offset",), core))
    )


def preactivation_tangent(
    operands: Arrays, dcore: jax.Array | None, core: Lazy | None = None
) -> jax.Array | None:
    """None if only coefficients have tangents."""
    of_core = None if dcore is None else scaled(operands, dcore)
    of_scale = operands["dscale"] * core() if core and "dscale" in operands else None
    terms = of_core, of_scale, operands.get("dbias"), operands.get("dresidual")
    return total({}, (), *terms) if any(term is not None for term in terms) else None


def saves_output(activation: AnyActivation) -> bool:
    """Whether y tells the activation's derivative as well as its input does."""
    return activation == "relu"


def _at_input(activation: AnyActivation, operands: Arrays, recomputed: Lazy) -> Arrays:
    z = operands.get("y" if saves_output(activation) else "preactivation")
    return {**operands, "z": recomputed() if z is None else z}


def output_tangent(
    activation: AnyActivation, operands: Arrays, dz: jax.Array | None, recomputed: Lazy
) -> jax.Array:
    """From that of the activation's input, and those of the coefficients among `operands`."""
    tangents = {
        name: operands["d" + name] for name in coefficients_of(activation) if "d" + name in operands
    }
    tangents |= {} if dz is None else {"z": dz}
    if not activation:
        return tangents["z"]
    return activation_tangent(activation, _at_input(activation, operands, recomputed), tangents)


def through_activation(
    activation: AnyActivation, operands: Arrays, dy: jax.Array, recomputed: Lazy, to: str = "z"
) -> jax.Array:
    """`dy` times the activation's derivative, at what was saved or else at `recomputed()`.

    By `to`, that is the gradient of z, or the terms of a coefficient's.
    """
    if not activation:
        return dy
    return activation_tangent(activation, _at_input(activation, operands, recomputed), {to: dy})
