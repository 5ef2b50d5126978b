"""The fused activations in plain JAX. csrc/device/activation.h has the kernels' own."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxconv._sharding.types import broadcast_like

_Name = Literal[
    "relu", "silu", "gelu", "gelu_exact", "hard_swish", "relu6", "leaky_relu", "elu", "mish"
]
Activation = _Name | tuple[Literal["leaky_relu"], float] | None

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


def name_of(activation: Activation) -> str | None:
    return activation[0] if isinstance(activation, tuple) else activation


def attributes_of(activation: Activation) -> dict[str, Any]:
    """The custom call's."""
    if isinstance(activation, tuple):
        return {"activation": activation[0], "slope": float(activation[1])}
    if activation == "leaky_relu":
        return attributes_of((activation, _DEFAULT_SLOPE))
    return {"activation": activation or "none"}


def activate(activation: Activation, z: jax.Array) -> jax.Array:
    if isinstance(activation, tuple):
        return jax.nn.leaky_relu(z, float(activation[1]))
    return _FUNCTIONS[activation](z)


def times_derivative(activation: Activation, z: jax.Array, v: jax.Array) -> jax.Array:
    """`v` times the activation's derivative at `z`, to whose shape `v` broadcasts."""
    return jax.jvp(
        functools.partial(activate, activation), (z,), (broadcast_like(v, jax.typeof(z)),)
    )[1]
