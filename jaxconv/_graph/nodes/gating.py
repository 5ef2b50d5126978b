"""A product whose derivative reads a twin of one factor: the same values, made another way."""

import functools
import operator
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from jaxconv._arrays import accumulator
from jaxconv._core.contexts import own_settings
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.fusion import Fusion
from jaxconv._sharding.types import broadcast_like


@jax.custom_jvp
def _product(h: jax.Array, twin: jax.Array, gate: jax.Array) -> jax.Array:
    return jax.lax.mul(h, gate)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _jvp(primals: Any, tangents: Any) -> Any:
    (h, twin, gate), (dh, _, dgate) = primals, tangents
    terms = []
    with own_settings(h.dtype.itemsize == 8):
        if not isinstance(dh, SymbolicZero):
            terms.append(jax.lax.mul(dh, gate))
        if not isinstance(dgate, SymbolicZero):
            # So the gradient is summed in float32, and a scan does not save the twin widened.
            spread = broadcast_like(dgate.astype(accumulator(h.dtype)), jax.typeof(h))
            terms.append(jax.lax.mul(twin, spread.astype(h.dtype)))
        return jax.lax.mul(h, gate), functools.reduce(operator.add, terms)


def gating(product: Equation, h: Var, twin: Var) -> Fusion:
    gate = product.invars[product.invars[0] is h]
    return Fusion(product, [product], [h, twin, gate], product.outvars, _product)
