"""Recognises a `custom_vjp` that changes nothing either way, as one that only checks dtypes."""

from typing import Any

import jax

from jaxconv._graph.internals import has_inert_rules, name_of, params_of
from jaxconv._graph.match.jaxprs import Equation, as_function, opened, trace


def _passes_on(eqn: Equation) -> Any:
    """If it is a `custom_vjp` that returns its one operand, where that function was written."""
    if name_of(eqn) != "custom_vjp_call":
        return None
    body = opened(params_of(eqn)["call_jaxpr"])
    is_empty = not body.eqns and len(body.invars) == 1 and list(body.outvars) == list(body.invars)
    return is_empty and body.debug_info.func_src_info


def is_identity(eqn: Equation) -> bool:
    if not (function := _passes_on(eqn)) or not has_inert_rules(eqn):
        return False

    def both_ways(x: jax.Array, dy: jax.Array) -> list[jax.Array]:
        (y,), pullback = jax.vjp(as_function(eqn), x)
        return [y, *pullback([dy])]

    try:
        traced = opened(trace(both_ways, [*eqn.invars, *eqn.outvars], eqn))
    except Exception:  # The rule raises it again if the model is differentiated.
        return False
    results = list(traced.invars)
    for inner in traced.eqns:
        if _passes_on(inner) != function:
            return False
        results = [inner.outvars[0] if var is inner.invars[0] else var for var in results]
    return all(a is b for a, b in zip(results, traced.outvars, strict=True))
