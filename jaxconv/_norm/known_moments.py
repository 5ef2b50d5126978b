"""What is left of a norm that a convolution has taken in: its sums, and its moments' derivative."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxconv._arrays import Arrays, Results
from jaxconv._core.contexts import own_settings
from jaxconv._norm import by_channel
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.rules import NORM

MEASURED: Results = (("moments", ()), ("statistics", ()))


def measuring(problem: NormProblem) -> NormProblem:
    """The problem that gives `MEASURED` for each channel of x."""
    dtype = problem.item_dtype("x")
    bare = dataclasses.replace(problem, dtype=dtype, inputs=(("x", dtype),), activation=None)
    return dataclasses.replace(bare, groups=problem.channels, options=problem.options.lenient())


def measured(problem: NormProblem, x: jax.Array) -> jax.Array:
    """`channel_moments`, from a pass over x."""
    found = NORM.call(measuring(problem), {"x": jax.lax.stop_gradient(x)}, MEASURED)
    statistics, moments = found["statistics"], found["moments"]
    return jnp.stack([statistics[..., 0], moments[..., 1], statistics[..., 2]], -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def moments(problem: NormProblem, inputs: Arrays) -> jax.Array:
    """The op's own, without its y."""
    return by_channel.Line(problem, inputs).moments


@functools.partial(moments.defjvp, symbolic_zeros=True)
def _jvp(problem: NormProblem, primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
    live = {"d" + name: t for name, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
    with own_settings():
        value = moments(problem, *primals)
        moved = NORM.side_tangents(problem, {**primals[0], "moments": value}, live)
    return value, moved.get("moments", SymbolicZero(jax.typeof(value).to_tangent_aval()))
