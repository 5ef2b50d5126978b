"""Pooling in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._arrays import Arrays, accumulator
from jaxconv._pool.problem import PoolProblem


def _taps(problem: PoolProblem, x: jax.Array, fill: float) -> list[jax.Array]:
    """What each tap reads in all windows. Beyond x, that is `fill`."""
    batch = [(0, 0)] * len(problem.batch_shape("x", x))
    x = jnp.pad(x, [*batch, *((a.low, a.high) for a in problem.axes), (0, 0)], constant_values=fill)

    def read(tap: tuple[int, ...]) -> jax.Array:
        pairs = zip(tap, problem.axes, strict=True)
        return x[..., *(slice(t, t + (a.output - 1) * a.stride + 1, a.stride) for t, a in pairs), :]

    return list(map(read, np.ndindex(problem.each("kernel"))))


def _sums(problem: PoolProblem, x: jax.Array) -> jax.Array:
    """As one operation, for which XLA exchanges a split x's halos once, and not for each tap."""
    batch = len(problem.batch_shape("x", x))
    window, strides = ((*[1] * batch, *problem.each(field), 1) for field in ("kernel", "stride"))
    padding = [*[(0, 0)] * batch, *((a.low, a.high) for a in problem.axes), (0, 0)]
    return lax.reduce_window(x, 0.0, lax.add, window, strides, padding)


def _weights(problem: PoolProblem, dtype: np.dtype) -> jax.Array:
    """What a tap counts for in each window's sum."""
    weights = jnp.asarray(problem.factor, dtype)
    for a in problem.axes if problem.reduction == "mean" else ():
        starts = jnp.arange(a.output) * a.stride - a.low
        inside = jnp.minimum(starts + a.kernel, a.input) - jnp.maximum(starts, 0)
        weights = weights[..., None] / jnp.maximum(inside, 0).astype(dtype)
    return weights[..., None]


def maximum(problem: PoolProblem, x: jax.Array) -> Arrays:
    y, *others = taps = _taps(problem, x, -np.inf)
    if problem.reduction == "shared max":
        y = functools.reduce(jnp.maximum, taps)
        bits = ((tap == y).astype(np.uint8) << index for index, tap in enumerate(taps))
        return {"y": y, "choice": functools.reduce(jnp.bitwise_or, bits)}
    choice = lax.full_like(y, 0, np.uint8)
    for index, tap in enumerate(others, 1):
        wins = ~(tap <= y) & (y == y)  # A NaN wins, and stays.
        y, choice = jnp.where(wins, tap, y), jnp.where(wins, np.uint8(index), choice)
    return {"y": y, "choice": choice}


def linear(problem: PoolProblem, x: jax.Array, choice: jax.Array | None) -> jax.Array:
    """A sum or a mean; or the taps that a maximum chose."""
    x = x.astype(accumulator(problem.dtype))
    if choice is None:
        sums = _sums(problem, x)
    else:
        taps = enumerate(_taps(problem, x, 0))
        if problem.reduction == "shared max":  # No tap equals a NaN.
            count = jnp.maximum(lax.population_count(choice), 1).astype(x.dtype)
            terms = [jnp.where(choice & np.uint8(1 << i), tap / count, 0) for i, tap in taps]
        else:
            terms = [jnp.where(choice == i, tap, 0) for i, tap in taps]
        sums = functools.reduce(jnp.add, terms)
    return (sums * _weights(problem, x.dtype)).astype(problem.dtype)


def gradient(problem: PoolProblem, dy: jax.Array, choice: jax.Array | None) -> jax.Array:
    x = lax.full_like(dy, 0, shape=problem.batch_shape("dy", dy) + problem.item_shape("x"))
    return jax.vjp(lambda x: linear(problem, x, choice), x)[1](dy)[0]
