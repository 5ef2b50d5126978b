"""Rewrites the rules of a `custom_jvp` or a `custom_vjp`, and changes nothing else about them.

JAX traces a rule only when it needs it, and for those inputs that are then perturbed. An equation
holds the functions that do so, and they are wrapped.
"""

from collections.abc import Callable
from typing import Any

from jax.extend import linear_util

Function = Callable[..., Any]


def with_rewritten_rules(
    params: dict[str, Any], rewrite_made: Function, run_rewritten: Function
) -> dict[str, Any]:
    """Both take a function of no arguments. The first one's gives a jaxpr and more, in a tuple."""
    wrappers = {
        "jvp_jaxpr_fun": rewrite_made,
        "fwd_jaxpr_thunk": rewrite_made,
        "bwd": run_rewritten,
    }

    def wrapped(rule: Any, wrapper: Function) -> Any:
        return linear_util.wrap_init(
            lambda *args: wrapper(lambda: rule.call_wrapped(*args)), debug_info=rule.debug_info
        )

    return params | {
        name: wrapped(params[name], wrappers[name]) for name in wrappers.keys() & params
    }
