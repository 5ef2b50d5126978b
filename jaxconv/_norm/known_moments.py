"""What is left of a norm that a convolution has taken in: its sums, and its moments' derivative."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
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
    return dataclasses.replace(
        bare, groups=problem.channels, options=problem.options.lenient(), axis_name=None
    )


def measured(problem: NormProblem, x: jax.Array) -> jax.Array:
    """`channel_moments`, from a pass over x."""
    found = NORM.call(measuring(problem), {"x": jax.lax.stop_gradient(x)}, MEASURED)
    return over_devices(by_channel.of_call(found), problem.axis_name)


def over_devices(own: jax.Array, axis_name: Hashable) -> jax.Array:
    """`channel_moments`, from each device's own."""
    return own if axis_name is None else by_channel.exchanged(jax.lax.stop_gradient(own), axis_name)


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
