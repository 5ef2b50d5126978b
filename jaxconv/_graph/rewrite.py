"""Puts jaxconv's fused ops into a function's jaxpr, at every depth."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxconv import checkpoint_policies
from jaxconv._core.notes import Note
from jaxconv._core.options import resumed
from jaxconv._graph.custom_rules import with_rewritten_rules
from jaxconv._graph.match.graph import Builder, Graph
from jaxconv._graph.match.jaxprs import Equation, is_jaxpr, trace, with_equations, within
from jaxconv._graph.patterns import conv, norm
from jaxconv._graph.patterns.fusion import Fusion
from jaxconv._graph.recording import run_recorded
from jaxconv._graph.scopes import Scope
from jaxconv._layers.swap import swapping_norms
from jaxconv._norm.rules import GROUP_NORM

# Others' jaxprs, such as a Pallas kernel's, are not ordinary JAX programs.
_ENTERED = frozenset(
    (
        *("jit", "closed_call", "eval_jaxpr", "remat2", "checkpoint", "shard_map"),
        *("scan", "while", "cond", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
    )
)

# A jitted function gets the same rewritten jaxpr each time, so JAX's own caches hit.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Scope, Any]] = weakref.WeakKeyDictionary()


def run_rewritten(function: Callable[[], Any], scope: Scope | None = None) -> Any:
    """Whatever `function` closes over is a constant of the trace, and may itself be a tracer."""
    scope = scope or Scope.current()
    if scope.options.implementation == "xla":
        return function()
    is_eager = not isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
    return run_recorded(
        functools.partial(_traced_for, scope, function),
        lambda jaxpr: _rewrite(jaxpr, scope, is_eager),
    )


def _traced_for(scope: Scope, function: Callable[[], Any]) -> Any:
    with resumed(scope.options), swapping_norms():
        return function()


def _fusions(graph: Graph, scope: Scope) -> dict[Equation, Fusion]:
    """Each by its last equation, which is where it runs."""
    fusions = {}

    def keep(fusion: Fusion | None) -> None:
        if fusion:
            graph.taken.update(fusion.eqns)
            fusions[max(fusion.eqns, key=graph.position.__getitem__)] = fusion

    # Norms choose first: a bias between a convolution and a norm is free in the norm.
    for eqn in graph.eqns:
        if eqn.primitive is GROUP_NORM.forward_p and len(eqn.outvars) == 1:
            keep(norm.fuse(graph, eqn))
    # Last to first, so that each sees which of its readers have been fused.
    for eqn in reversed(graph.eqns):
        if eqn.primitive is jax.lax.conv_general_dilated_p:
            options, explanation, is_differentiated = scope.of(eqn)
            note = Note(is_differentiated=is_differentiated) if explanation else None
            keep(conv.fuse(graph, eqn, options._replace(note=note)))
    return fusions


def _rewrite(jaxpr: Any, scope: Scope, is_eager: bool = False) -> Any:
    """The same object if there is nothing to change."""
    graph = Graph(jaxpr, is_eager)
    fusions = _fusions(graph, scope)
    builder, changed = Builder(), bool(fusions)
    for eqn in graph.eqns:
        if fusion := fusions.get(eqn):
            body = trace(fusion.function, fusion.inputs, fusion.op)
            builder.inline(body, fusion.inputs, [fusion.output], fusion.op)
        elif eqn not in graph.taken:
            new = _enter(eqn, scope)
            changed |= new is not eqn
            builder.add(new)
    return with_equations(jaxpr, builder.eqns, builder.read(graph.outvars)) if changed else jaxpr


def _rewrite_once(jaxpr: Any, scope: Scope, call: Equation | None = None) -> Any:
    known = _rewritten.setdefault(jaxpr, {})
    if scope not in known:
        action = functools.partial(_rewrite, jaxpr, scope)
        new = within(call, action) if call else action()
        known[scope] = None if new is jaxpr else new  # A value must not keep its key alive.
    return known[scope] or jaxpr


def _enter(eqn: Equation, scope: Scope) -> Equation:
    if eqn.primitive.name not in _ENTERED or not (eqn.outvars or eqn.effects):
        return eqn
    scope, changed = scope.of(eqn), False

    def visit(value: Any) -> Any:
        nonlocal changed
        if type(value) is tuple and any(map(is_jaxpr, value)):
            return tuple(map(visit, value))
        new = _rewrite_once(value, scope, eqn) if is_jaxpr(value) else value
        changed |= new is not value
        return new

    params = {name: visit(value) for name, value in eqn.params.items()}
    if not changed:
        return eqn
    if params.get("policy") is jax.checkpoint_policies.dots_saveable:
        params["policy"] = checkpoint_policies.dots_saveable
    of_rules = scope._replace(is_differentiated=True)

    def rewrite_made(make: Callable[[], Any]) -> Any:
        jaxpr, *rest = _traced_for(of_rules, make)
        return _rewrite_once(jaxpr, of_rules), *rest

    run = functools.partial(run_rewritten, scope=of_rules)
    return eqn.replace(params=with_rewritten_rules(params, rewrite_made, run))
