"""Gives a call with a custom derivative a new body, and passes its rule through a wrapper.

A rule is a Python function that JAX traces later. The new rule differentiates the old equation,
which runs the old rule. An equation's first operands are values that its function closed over.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from jaxconv._graph.jaxprs import Equation, as_function, evaluate

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


def _of_some(eqn: Equation, primals: Any) -> Function:
    return lambda some: as_function(eqn)(*(some.get(i, value) for i, value in enumerate(primals)))


def _with_jvp(eqn: Equation, body: Any, wrap: Wrap) -> Function:
    def rule(primals: Any, tangents: Any) -> Any:
        live = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        return jax.jvp(_of_some(eqn, primals), ({i: primals[i] for i in live},), (live,))

    function = jax.custom_jvp(lambda *args: evaluate(body, *args))
    function.defjvp(wrap(rule), symbolic_zeros=True)
    return function


def _with_vjp(eqn: Equation, body: Any, wrap: Wrap) -> Function:
    def forward(*inputs: Any) -> Any:
        # Residuals must not depend on which inputs are perturbed. If a closed-over one is, that is
        # a mistake, which the old rule reports.
        live = {
            i: primal.value
            for i, primal in enumerate(inputs)
            if i >= eqn.params["num_consts"] or primal.perturbed
        }
        return jax.vjp(_of_some(eqn, custom_vjp_primal_tree_values(inputs)), live)

    def backward(pullback: Any, cotangents: Any) -> Any:
        dense = [
            ad.instantiate_zeros(ad.Zero(ct.aval)) if isinstance(ct, SymbolicZero) else ct
            for ct in cotangents
        ]
        (gradients,) = pullback(dense)
        return tuple(gradients.get(i) for i in range(len(eqn.invars)))

    function = jax.custom_vjp(lambda *args: evaluate(body, *args))
    function.defvjp(wrap(forward), wrap(backward), symbolic_zeros=True)
    return function


REBUILDERS = {"custom_jvp_call": _with_jvp, "custom_vjp_call": _with_vjp}
