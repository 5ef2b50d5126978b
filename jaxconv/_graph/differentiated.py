"""Finds the layers whose backward pass is written out already, which nothing can fuse."""

from typing import Any

import jax

from jaxconv._core.options import options_in
from jaxconv._graph.match import norms
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import is_backward, is_entered, jaxprs_of


def _has_backward(jaxpr: Any) -> bool:
    return any(
        is_backward(str(eqn.source_info.name_stack)) or any(map(_has_backward, jaxprs_of(eqn)))
        for eqn in jaxpr.eqns
    )


def _count(jaxpr: Any, outer: str) -> int:
    graph, count = Graph(jaxpr), 0
    roots = {found.root for found in norms.find(graph)}
    for eqn in graph.eqns:
        names = f"{outer}/{eqn.source_info.name_stack}"
        if is_backward(names) or options_in(names).get("implementation") == "xla":
            continue
        is_layer = eqn in roots or eqn.primitive is jax.lax.conv_general_dilated_p
        count += is_layer and "jvp(" in names and "jaxconv_" not in names
        count += sum(_count(body, names) for body in jaxprs_of(eqn) if is_entered(eqn))
    return count


def count_differentiated(jaxpr: Any) -> int:
    """Of lax's convolutions and the written-out norms."""
    return _count(jaxpr, "") if _has_backward(jaxpr) else 0
