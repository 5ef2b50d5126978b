"""An array that a call reads, and others read later, as a residual block's input is:

    y = x + f(conv(x, kernel))  # backward: dx = conv_backward(...) + dy

The call *forks*: the later readers take its `skip`, which is x again. Their gradient thus reaches
the call's backward pass, which adds it to dx before storing that.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from jaxconv._graph.match import readers
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.match.trails import Trail
from jaxconv._graph.patterns.fusion import Fusion


def suits(conv: Equation, source: Trail) -> bool:
    """Whether the op would get lax's input as it is, but for its layout and padding."""
    params, dtypes = conv.params, {atom.aval.dtype for atom in (conv.invars[0], *conv.outvars)}
    steps = (*params["window_strides"], *params["lhs_dilation"], params["batch_group_count"])
    return dtypes == {source.dtype} and set(steps) == {1}


def pays(graph: Graph, x: Atom, fused: Iterable[Equation]) -> bool:
    """Whether x has readers behind the call `fused`, and XLA would add theirs in a pass."""
    if not isinstance(x, Var):
        return False
    last = max(map(graph.position.__getitem__, fused))
    later = [user for user in graph.users(x) if user and graph.position[user] > last]
    return bool(later) and all(readers.stores_gradient(graph, user) for user in later)


@jax.custom_jvp
def _rerouted(x: jax.Array, skip: jax.Array) -> jax.Array:
    """x with the derivative of `skip`, so that a backward pass saves x only once."""
    return x


@functools.partial(_rerouted.defjvp, symbolic_zeros=True)
def _rerouted_jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], tangents[0 if isinstance(tangents[0], SymbolicZero) else 1]


def forking(fusion: Fusion) -> Fusion:
    """Its first input is x, and its function gives `skip` behind its outputs."""

    def function(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        *outputs, skip = fusion.function(x, *arrays)
        is_alike = skip is not x and jax.typeof(skip) == jax.typeof(x)
        return [*outputs, _rerouted(x, skip) if is_alike else x]

    return fusion._replace(outputs=[*fusion.outputs, fusion.inputs[0]], function=function)
