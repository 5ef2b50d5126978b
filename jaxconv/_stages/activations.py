"""The fused activations in plain JAX. csrc/device/activation.h has the kernels' own."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxconv._arrays import Arrays
from jaxconv._sharding.types import broadcast_like
from jaxconv._stages.expression import Expression

_Name = Literal[
    "relu", "silu", "gelu", "gelu_exact", "hard_swish", "relu6", "leaky_relu", "elu", "mish"
]
Activation = _Name | tuple[Literal["leaky_relu"], float] | None
AnyActivation = Activation | Expression  # Only `accelerate` makes the latter.

_FUNCTIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "hard_swish": jax.nn.hard_swish,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "mish": jax.nn.mish,
}
ACTIVATIONS = tuple(filter(None, _FUNCTIONS))
_DEFAULT_SLOPE = 0.01  # jax.nn.leaky_relu's


def check_activation(activation: Any) -> None:
    match activation:
        case str() | None if activation in _FUNCTIONS:
            return
        case tuple([str("leaky_relu"), numbers.Real() as slope]) if math.isfinite(slope):
            return
    raise ValueError(
        f"activation must be one of {list(_FUNCTIONS)}, or ('leaky_relu', slope) with a finite"
        f" number that is not traced, got {activation!r}"
    )


def name_of(activation: AnyActivation) -> str | None:
    if isinstance(activation, Expression):
        return "expression"
    return activation[0] if isinstance(activation, tuple) else activation


def coefficients_of(activation: AnyActivation) -> tuple[str, ...]:
    """The names of its operands besides z."""
    return activation.coefficients if isinstance(activation, Expression) else ()


def never_grows(activation: AnyActivation) -> bool:
    """Whether no result is larger in magnitude than its input."""
    return (
        abs(activation[1]) <= 1
        if type(activation) is tuple
        else name_of(activation) != "expression"
    )


def attributes_of(activation: AnyActivation, is_backward: bool) -> dict[str, Any]:
    """The custom call's."""
    if isinstance(activation, Expression):
        return {"expression": activation.backward_text if is_backward else activation.forward_text}
    if activation == "leaky_relu":
        activation = activation, _DEFAULT_SLOPE
    if isinstance(activation, tuple):
        return {"activation": activation[0], "slope": float(activation[1])}
    return {"activation": activation or "none"}


def activate(activation: AnyActivation, z: jax.Array, operands: Arrays | None = None) -> jax.Array:
    """`operands` has its coefficients."""
    if isinstance(activation, Expression):
        return activation(z, *((operands or {})[name] for name in activation.coefficients))
    if isinstance(activation, tuple):
        return jax.nn.leaky_relu(z, float(activation[1]))
    return _FUNCTIONS[activation](z)


def activation_tangent(activation: AnyActivation, operands: Arrays, tangents: Arrays) -> jax.Array:
    """`operands` has "z" and the coefficients, and `tangents` a tangent for some of those names."""
    like = jax.typeof(operands["z"])

    def of_moving(moving: Arrays) -> jax.Array:
        return activate(activation, moving.get("z", operands["z"]), {**operands, **moving})

    primals = {name: broadcast_like(operands[name], like) for name in tangents}
    return jax.jvp(
        of_moving, (primals,), ({name: broadcast_like(t, like) for name, t in tangents.items()},)
    )[1]
