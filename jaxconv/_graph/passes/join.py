"""Two arrays that are joined along an axis of positions, as a causal layer's cached frames are:

    y = conv(concatenate([cache, x], axis=1), kernel)

The convolution reads both where they lie. Under differentiation they are still copied.
"""

import dataclasses

from jax import lax

from jaxconv._arrays import Y_ALONE
from jaxconv._conv import canonical
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._graph import costs
from jaxconv._graph.match import readers
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.conv import Conv


def _pays(graph: Graph, conv: Conv, eqn: Equation, axis: int) -> bool:
    """A part that XLA makes is written once either way. One that is stored would be copied."""
    stored = [atom.aval for atom in eqn.invars if readers.is_stored(graph, atom)]
    length = eqn.invars[0].aval.shape[eqn.params["dimension"]]
    problem = dataclasses.replace(canonical.described(*conv.operand_types), join=(axis, length))
    batches = {"x": conv.batch, "head": conv.batch, "w": 1}
    types = {name: costs.type_of(problem, name, batch) for name, batch in batches.items()}
    joined = costs.of_call(CONVOLUTION.forward_p.name, problem, types, Y_ALONE)
    return bool(stored) and joined < costs.of_conv(*conv.operand_types) + costs.of_moving(
        *stored, *stored
    )


def absorb(graph: Graph, conv: Conv) -> Conv:
    source, options = conv.source.past_idle(onward=False), conv.scope.options
    eqn = source.neighbour(onward=False)
    if eqn is None or eqn.primitive is not lax.concatenate_p or len(eqn.invars) != 2:
        return conv
    shape, rhs, params = conv.operand_types
    axis, spatial = (
        source.view.axes[eqn.params["dimension"]],
        params["dimension_numbers"].lhs_spec[2:],
    )
    is_taken = (
        conv.upsampled or conv.gate or conv.prior or conv.forks or conv.scope.is_differentiated
    )
    if (
        is_taken
        or source.has_names
        or axis not in spatial
        or any(0 in a.aval.shape for a in eqn.invars)
    ):
        return conv
    lhs, out = conv.eqn.invars[0].aval.update(shape=shape), conv.eqn.outvars[0].aval
    if (
        not canonical.may_gather(lhs, rhs, params, out, options)
        or canonical.form_of(shape, rhs, params).rewrite
    ):
        return conv
    gains = options.implementation == "native" or _pays(graph, conv, eqn, spatial.index(axis))
    return dataclasses.replace(conv, source=source, join=eqn) if gains else conv
