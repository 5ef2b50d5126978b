"""Lets `checkify` see a NaN that one of jaxconv's ops makes.

It checks the results of a fixed list of lax's primitives. So each of our results is summarised, and
passed through one of those. Nothing uses the outcome, so compiling removes all this.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax

Probe = Callable[[jax.Array], None]  # of a scalar


@jax.jit
def through_convolution(value: jax.Array) -> None:
    lax.conv(value.reshape(1, 1, 1), jnp.ones((1, 1, 1), value.dtype), (1,), "VALID")


@jax.jit
def through_sum(value: jax.Array) -> None:
    lax.reduce_sum(value.reshape(1), (0,))


def show_to_checkify(arrays: Iterable[jax.Array], probe: Probe) -> None:
    for array in arrays:
        if isinstance(array, jax.core.Tracer):
            probe(lax.reduce_max(lax.stop_gradient(array), range(array.ndim)))
