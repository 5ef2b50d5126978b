"""The kernel of an upsampling that is folded into a transposed convolution.

Each *phase* of the result has its own sums of the taps. Rounded to 16 bits one by one, they would
turn a constant input into a pattern. Stock's error is then a constant, which a norm takes away. So
each phase's smallest tap makes up for the others' roundings, and all phases keep the same total.
Zeros stay zero, as a masked kernel needs.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._arrays import Shape
from jaxconv._conv.repeats import boxed


def _balanced(taps: jax.Array, bits: int) -> jax.Array:
    """[tap, phase, the rest], with so many bits of mantissa."""
    rounded = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=bits)
    smallest = jnp.where(taps != 0, abs(taps), jnp.inf).argmin(0, keepdims=True)
    is_smallest = lax.broadcasted_iota(smallest.dtype, taps.shape, 0) == smallest
    total, others = taps[:, :1].sum(0), jnp.where(is_smallest, 0, rounded(taps)).sum(0)
    # Every phase can reach a total that is a multiple of all those taps' last bits.
    largest = abs(total - others).max(0)
    unit = jnp.ldexp((largest > 0).astype(total.dtype), jnp.frexp(largest)[1] - 1 - bits)
    rest = jnp.round(total / unit) * unit - others
    return rounded(jnp.where(is_smallest & jnp.isfinite(rest), rest, taps))


def _by_phases(summed: jax.Array, factors: Shape, bits: int) -> jax.Array:
    """The taps' axes come first."""
    rank, sizes = len(factors), summed.shape[: len(factors)]
    counts = [-(-size // factor) for size, factor in zip(sizes, factors, strict=True)]
    whole = [count * factor for count, factor in zip(counts, factors, strict=True)]
    split = [n for pair in zip(counts, factors, strict=True) for n in pair]
    order = *range(0, 2 * rank, 2), *range(1, 2 * rank, 2), 2 * rank
    spare = [(0, length - size) for length, size in zip(whole, sizes, strict=True)]
    taps = (
        jnp.pad(summed.reshape(*sizes, -1), [*spare, (0, 0)]).reshape(*split, -1).transpose(order)
    )
    taps = _balanced(taps.reshape(math.prod(counts), math.prod(factors), -1), bits).reshape(
        taps.shape
    )
    taps = taps.transpose(np.argsort(order)).reshape(*whole, -1)
    return taps[*map(slice, sizes)].reshape(summed.shape)


def summed_taps(kernel: jax.Array, factors: Shape, axes: Shape, dtype: np.dtype) -> jax.Array:
    """For a convolution in `dtype`, of taps that lie along `axes`."""
    summed, first = boxed(kernel, factors, axes), range(len(axes))
    if dtype.itemsize > 2:
        return summed

    def rounded(_: object, summed: jax.Array) -> jax.Array:
        taps = _by_phases(jnp.moveaxis(summed, axes, first), factors, int(jnp.finfo(dtype).nmant))
        return jnp.moveaxis(taps, first, axes)

    # To a transposition, this is the identity, as a cast is.
    return lax.custom_linear_solve(lambda w: w, summed, rounded, lambda _, w: w)
