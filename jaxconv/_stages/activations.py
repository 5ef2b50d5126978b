"""The fused activations in plain JAX. csrc/device/activation.h has the kernels' own."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxconv._sharding.types import broadcast_like

Activation = Literal["relu", "silu", "gelu", "gelu_exact", "hard_swish"] | None

_FUNCTIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "hard_swish": jax.nn.hard_swish,
}
ACTIVATIONS = tuple(filter(None, _FUNCTIONS))


def check_activation(activation: Any) -> None:
    if not isinstance(activation, str | None) or activation not in _FUNCTIONS:
        raise ValueError(f"activation must be one of {list(_FUNCTIONS)}, got {activation!r}")


def activate(activation: Activation, z: jax.Array) -> jax.Array:
    return _FUNCTIONS[activation](z)


def times_derivative(activation: Activation, z: jax.Array, v: jax.Array) -> jax.Array:
    """`v` times the activation's derivative at `z`, to whose shape `v` broadcasts."""
    return jax.jvp(_FUNCTIONS[activation], (z,), (broadcast_like(v, jax.typeof(z)),))[1]
