"""The types that every layer uses, and two helpers for them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

Arrays = Mapping[str, jax.Array]
Shape = tuple[int, ...]
# The results of a call, each with the batch axes that it is summed over.
Results = tuple[tuple[str, tuple[int, ...]], ...]
Y_ALONE: Results = (("y", ()),)

KERNEL_DTYPES = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype of sums and statistics."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def own_batch(batch: Shape, summed: tuple[int, ...]) -> Shape:
    return tuple(1 if i in summed else size for i, size in enumerate(batch))
