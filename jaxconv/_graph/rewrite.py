"""Puts jaxconv's fused ops into a function's jaxpr, at every depth."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxconv import checkpoint_policies
from jaxconv._core.notes import explaining
from jaxconv._core.options import current_options, options
from jaxconv._graph import custom_rules, fusions
from jaxconv._graph.fusions import Fusion
from jaxconv._graph.jaxprs import (
    Builder,
    Equation,
    Graph,
    evaluate,
    is_jaxpr,
    is_our_conv,
    trace,
    with_equations,
    within,
)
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
_rewritten: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run_rewritten(function: Callable[[], Any]) -> Any:
    """Whatever `function` closes over is a constant of the trace, and may itself be a tracer."""
    if current_options().implementation == "xla":
        return function()
    tree: Any = None
    others: list[Any] = []

    def traced_leaves() -> list[Any]:
        nonlocal tree
        with swapping_norms():
            leaves, tree = jax.tree.flatten(function())
        others.extend(None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves)
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    arrays = iter(evaluate(_rewrite(jax.make_jaxpr(traced_leaves)())))
    return jax.tree.unflatten(tree, [next(arrays) if leaf is None else leaf for leaf in others])


def _rewrite(jaxpr: Any) -> Any:
    """The same object if there is nothing to change."""
    graph = Graph(jaxpr)
    last: dict[Equation, Fusion] = {}  # A fusion runs where its last equation did.

    def keep(fusion: Fusion | None) -> None:
        if fusion:
            graph.taken.update(fusion.eqns)
            last[max(fusion.eqns, key=graph.position.__getitem__)] = fusion

    # Norms choose first: a bias between a convolution and a norm is free in the norm.
    for eqn in graph.eqns:
        if eqn.primitive is GROUP_NORM.forward_p and len(eqn.outvars) == 1:
            keep(fusions.fuse_norm(graph, eqn))
    for eqn in graph.eqns:
        if eqn.primitive is jax.lax.conv_general_dilated_p:
            keep(fusions.fuse_conv(graph, eqn))

    builder, changed = Builder(inline_calls=False), bool(last)
    for eqn in graph.eqns:
        if fusion := last.get(eqn):
            body = trace(fusion.function, fusion.inputs, fusion.op)
            builder.inline(body, fusion.inputs, [fusion.output], fusion.op)
        elif eqn not in graph.taken:
            new = _enter(eqn)
            changed |= new is not eqn
            if new is not eqn and (rebuild := custom_rules.REBUILDERS.get(eqn.primitive.name)):
                function = rebuild(eqn, new.params["call_jaxpr"], _deferred)
                builder.inline(trace(function, eqn.invars, eqn), eqn.invars, eqn.outvars, eqn)
            else:
                builder.add(new)
    return with_equations(jaxpr, builder.eqns, builder.read(graph.outvars)) if changed else jaxpr


def _enter(eqn: Equation) -> Equation:
    if eqn.primitive.name not in _ENTERED or is_our_conv(eqn):
        return eqn
    key = current_options()._replace(note=None), explaining.value
    changed = False

    def visit(value: Any) -> Any:
        nonlocal changed
        if type(value) is tuple and any(map(is_jaxpr, value)):
            return tuple(map(visit, value))
        if not is_jaxpr(value):
            return value
        known = _rewritten.setdefault(value, {})
        if key not in known:
            new = within(eqn, functools.partial(_rewrite, value))
            known[key] = None if new is value else new  # A value must not keep its key alive.
        changed |= known[key] is not None
        return known[key] or value

    params = {name: visit(value) for name, value in eqn.params.items()}
    if params.get("policy") is jax.checkpoint_policies.dots_saveable:
        params["policy"] = checkpoint_policies.dots_saveable
    return eqn.replace(params=params) if changed else eqn


def _deferred(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule is traced when it is needed, by when the caller's options may have ended."""
    kept = current_options()

    def rewritten(*args: Any) -> Any:
        with options(kept.implementation, kept.deterministic, kept.autotune):
            return run_rewritten(functools.partial(rule, *args))

    return rewritten
