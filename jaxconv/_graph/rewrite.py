"""Puts jaxconv's fused ops into a function's jaxpr, at every depth."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxconv import checkpoint_policies
from jaxconv._core.contexts import has_remat3
from jaxconv._core.options import resumed
from jaxconv._graph import internals
from jaxconv._graph.compiler import compile_jaxpr
from jaxconv._graph.internals import name_of, params_of, with_params, with_rules, without_objects
from jaxconv._graph.match.jaxprs import (
    Equation,
    is_entered,
    with_bodies,
    within,
)
from jaxconv._graph.match.placement import mesh_of_samples
from jaxconv._graph.recording import run_recorded
from jaxconv._graph.scopes import Scope
from jaxconv._graph.splitting import split_calls
from jaxconv._graph.vmaps import outside_vmap

_SAVING_CONVS = (
    jax.checkpoint_policies.dots_saveable,
    checkpoint_policies.dots_saveable,
    checkpoint_policies.convs_saveable,
)
# A jitted function gets the same rewritten jaxpr each time, so JAX's own caches hit.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Scope, Any]] = weakref.WeakKeyDictionary()


def run_rewritten(
    function: Callable[[], Any],
    scope: Scope | None = None,
    on_traced: Callable[[Any], None] = lambda jaxpr: None,
    is_model: bool = False,
) -> Any:
    """Whatever `function` closes over is a constant of the trace, and may itself be a tracer.

    A model is rewritten from as far out as it can be, as if its caller had been wrapped.
    """
    scope = scope or Scope.current()
    if scope.options.implementation == "xla" or (is_model and internals.is_recording()):
        return function()
    eagerly, leaves_vmap = internals.is_eager(), is_model and internals.is_under_vmap()

    def rewrite(jaxpr: Any, is_contained: bool) -> Any:
        on_traced(jaxpr)
        # Otherwise a derivative rule may close over a value, which it needs as soon as it is known.
        if leaves_vmap and is_contained:
            return outside_vmap(jaxpr, functools.partial(run_rewritten, scope=scope, is_model=True))
        if (mesh := mesh_of_samples(jaxpr)) is None:
            return _rewrite(jaxpr, scope, eagerly)
        split = scope._replace(options=scope.options._replace(may_be_split=True))
        return split_calls(_rewrite(jaxpr, split, eagerly), mesh)

    return run_recorded(functools.partial(_traced_for, scope, function), rewrite)


def _traced_for(scope: Scope, function: Callable[[], Any]) -> Any:
    with resumed(scope.options):
        return function()


def _rewrite(jaxpr: Any, scope: Scope, eagerly: bool = False) -> Any:
    return compile_jaxpr(jaxpr, scope, eagerly, lambda eqn: _enter(eqn, scope))


def _rewrite_once(jaxpr: Any, scope: Scope, call: Equation | None = None) -> Any:
    known = _rewritten.setdefault(jaxpr, {})
    if scope not in known:
        action = functools.partial(_rewrite, jaxpr, scope)
        new = within(call, action) if call else action()
        known[scope] = None if new is jaxpr else new  # A value must not keep its key alive.
    return known[scope] or jaxpr


def _enter(eqn: Equation, scope: Scope) -> Equation:
    if not is_entered(eqn):
        return eqn
    scope, policy = scope.of(eqn), params_of(eqn).get("policy")
    if name_of(eqn) in ("checkpoint", "remat2"):
        scope = scope._replace(is_rematerialised=True)
    if has_remat3() and any(policy is one for one in _SAVING_CONVS):
        scope = scope._replace(options=scope.options._replace(is_named=True))
    new = with_bodies(eqn, lambda body: _rewrite_once(body, scope, eqn))
    if new is not eqn and policy is jax.checkpoint_policies.dots_saveable:
        new = with_params(new, params_of(new) | {"policy": checkpoint_policies.dots_saveable})
    if name_of(eqn) == "custom_linear_solve":  # JAX expands no objects in there.
        return with_bodies(new, without_objects)
    if name_of(eqn) not in ("custom_jvp_call", "custom_vjp_call"):
        return new
    # A rule may hold convolutions that the function does not, as in quantised training.
    of_rules, is_changed = scope._replace(is_differentiated=True), new is not eqn

    def rewrite_made(make: Callable[[], Any]) -> Any:
        jaxpr, *rest = _traced_for(of_rules, make)
        return _rewrite_once(jaxpr, of_rules), *rest

    def run(rule: Callable[[], Any]) -> Any:
        # Outside `jit`, a backward rule is free to look at values.
        return run_rewritten(rule, of_rules) if is_changed or not internals.is_eager() else rule()

    return with_rules(new, rewrite_made, run)
