"""The kernel gradient of lax's convolution, in a function that contains `grad` already.

JAX writes it as a convolution of x with dy, where the batch and the channels have changed places,
and so have the strides and the kernel's dilation. It becomes the backward pass of the convolution
that it belongs to.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._conv import api, canonical
from jaxconv._core.options import Options
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.fusion import Fusion
from jaxconv._graph.scopes import Scope
from jaxconv._sharding.types import broadcast_like, resharded, varying_together


def _is_one(eqn: Equation) -> bool:
    """Any convolution is the kernel gradient of another, so only speed depends on the answer."""
    x, dy, dw = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    if canonical.refusal_anywhere(x, dy, eqn.params, dw) or 0 in x.shape + dy.shape + dw.shape:
        return False
    lhs_spec, rhs_spec, out_spec = eqn.params["dimension_numbers"]
    pairs = zip(rhs_spec[2:], out_spec[2:], strict=True)
    return lhs_spec[1] == 0 and any(dy.shape[i] > dw.shape[j] for i, j in pairs)


def _forward_arguments(eqn: Equation) -> tuple[Any, ...]:
    """Those of `conv_general_dilated` that follow the arrays."""
    p, (x, dy, w) = eqn.params, (atom.aval.shape for atom in (*eqn.invars, *eqn.outvars))
    x_spec, y_spec, w_spec = ((spec[1], spec[0], *spec[2:]) for spec in p["dimension_numbers"])
    strides, dilations, padding = p["rhs_dilation"], p["window_strides"], []
    for i, (low, _) in enumerate(p["padding"]):
        reach = (dy[y_spec[2 + i]] - 1) * strides[i] + (w[w_spec[2 + i]] - 1) * dilations[i]
        least = reach - low - (x[x_spec[2 + i]] - 1) * p["lhs_dilation"][i]
        # Up to a stride more adds no window, and engines prefer the same padding at both ends.
        padding.append((int(low), int(min(max(least, low), least + strides[i] - 1))))
    numbers = lax.ConvDimensionNumbers(x_spec, w_spec, y_spec)
    window = strides, tuple(padding), p["lhs_dilation"], dilations
    return *window, numbers, p["batch_group_count"], p["feature_group_count"], p["precision"]


@functools.partial(jax.jit, static_argnums=(0, 1))  # which drops the forward pass
def _gradient(
    arguments: tuple[Any, ...], options: Options, x: jax.Array, w: jax.Array, dy: jax.Array
) -> jax.Array:
    placed = *arguments, None, None if (at := jax.typeof(dy).sharding).mesh.empty else at
    _, pullback = jax.vjp(lambda w: api.convolve(x, w, None, placed, None, options), w)
    return pullback(dy)[0]


def lift(graph: Graph, eqn: Equation, scope: Scope) -> Fusion | None:
    if eqn.primitive is not lax.conv_general_dilated_p or not _is_one(eqn):
        return None
    options = scope.of(eqn).for_call()
    if options.implementation == "xla" or eqn.outvars[0].aval.weak_type:
        return None
    out, arguments = eqn.outvars[0].aval, _forward_arguments(eqn)
    dtype = max(eqn.invars[0].aval.dtype, out.dtype, key=lambda dtype: dtype.itemsize)

    def fused(x: jax.Array, dy: jax.Array) -> jax.Array:
        w = broadcast_like(jnp.zeros((), dtype), out)
        arrays = varying_together({"x": x.astype(dtype), "w": w, "dy": dy.astype(dtype)})
        dw = _gradient(arguments, options, *arrays.values())
        return resharded(dw.astype(out.dtype), out.sharding)

    return Fusion(eqn, [eqn], eqn.invars, eqn.outvars, fused)
