"""Checks and conversions for the arguments of the public functions."""

from typing import Any

import jax
import numpy as np

_PLAIN = (int, str, type(None))


def hashable(value: Any) -> Any:
    """Turns lists, iterators and arrays into tuples, for use as a static argument of `jit`."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is tuple or kind is list or hasattr(kind, "__next__"):
        return tuple([hashable(item) for item in value])
    if isinstance(value, np.ndarray | jax.Array):
        return hashable(value.tolist())
    if isinstance(value, jax.lax.ConvDimensionNumbers):
        return kind(*map(hashable, value))
    return value


def as_array(name: str, value: Any) -> jax.Array:
    """Also makes a weak type strong, so that an array and its gradient have the same type."""
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    return jax.lax.convert_element_type(value, jax.dtypes.canonicalize_dtype(value.dtype))


def check_parameter(
    name: str, value: Any, shapes: list[tuple[int, ...]], dtype: np.dtype
) -> jax.Array:
    """A bias or scale is an array of one of `shapes`, in the data's dtype or float32."""
    value = as_array(name, value)
    if value.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, got {value.shape}"
        )
    if value.dtype not in (dtype, np.float32):
        allowed = " or ".join(dict.fromkeys((dtype.name, "float32")))
        raise TypeError(f"{name} must have dtype {allowed}, got {value.dtype}")
    return value


def is_static(shape: tuple[Any, ...]) -> bool:
    """Whether no size is one of `jax.export`'s symbols."""
    return not any(map(jax.export.is_symbolic_dim, shape))
