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


def _weights(problem: PoolProblem, dtype: np.dtype) -> jax.Array:
    """What a tap counts for in each window's sum."""
    weights = jnp.asarray(problem.factor, dtype)
    for a in problem.axes if problem.reduction == "mean" else ():
        starts = jnp.arange(a.output) * a.stride - a.low
        inside = jnp.minimum(starts + a.kernel, a.input) - jnp.maximum(starts, 0)
        weights = weights[..., None] / jnp.maximum(inside, 0).astype(dtype)
    return weights[..., None]


def maximum(problem: PoolProblem, x: jax.Array) -> Arrays:
    y, *others = _taps(problem, x, -np.inf)
    choice = lax.full_like(y, 0, np.uint8)
    for index, tap in enumerate(others, 1):
        wins = ~(tap <= y) & (y == y)  # A NaN wins, and stays.
        y, choice = jnp.where(wins, tap, y), jnp.where(wins, np.uint8(index), choice)
    return {"y": y, "choice": choice}


def linear(problem: PoolProblem, x: jax.Array, choice: jax.Array | None) -> jax.Array:
    """A sum or a mean; or the taps that a maximum chose."""
    wide = accumulator(problem.dtype)
    taps = _taps(problem, x.astype(wide), 0)
    if choice is not None:
        taps = [jnp.where(choice == index, tap, 0) for index, tap in enumerate(taps)]
    return (functools.reduce(jnp.add, taps) * _weights(problem, wide)).astype(problem.dtype)


def gradient(problem: PoolProblem, dy: jax.Array, choice: jax.Array | None) -> jax.Array:
    x = lax.full_like(dy, 0, shape=problem.batch_shape("dy", dy) + problem.item_shape("x"))
    return jax.vjp(lambda x: linear(problem, x, choice), x)[1](dy)[0]
