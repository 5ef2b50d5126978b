"""Weight standardisation:

    y = conv(x, (w - w.mean(inputs)) * rsqrt(w.var(inputs) + epsilon) * gain)

is done while the weights are packed. Differentiation gives the norm its own kernels back: dx packs
along the other axis, so it needs the standardised copy.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jax.extend.core import Var

from jaxconv._graph import neighbour_costs
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.conv_stages import is_depthwise
from jaxconv._graph.nodes.fusion import Node
from jaxconv._graph.nodes.kernel_norm import KernelNorm
from jaxconv._graph.nodes.norm import Norm


def _only_standardises(norm: Norm) -> bool:
    problem, steps = norm.problem, norm.before.steps + norm.after.steps
    names = {*problem.input_names, *dict(steps)}
    is_bare = names <= {"x", "scale"} and not (norm.prologue or norm.after.activation)
    is_alone = not (norm.moments or norm.forks or norm.gating or norm.known or norm.is_prior)
    is_whole = problem.batch_shape("x", norm.x.aval) == (1,) and not problem.split
    is_kind = problem.kind == "batch norm" and not problem.axis_names
    return is_kind and is_bare and is_alone and is_whole


def _makes_kernel(norm: Norm, conv: Conv, chain: Chain) -> bool:
    """Whether nothing else reads it, no more is rounded, and its channels are the outputs."""
    ends = (norm.source, norm.result, chain)
    dtypes = {v.aval.dtype for end in ends for eqn in end.eqns for v in eqn.outvars}
    is_exact = {*dtypes, *(end.dtype for end in ends)} <= {conv.dtype, np.dtype(np.float32)}
    own, theirs = norm.parameter_axes[-1], conv.params["dimension_numbers"].rhs_spec[0]
    pairs = zip(norm.result.view.axes, chain.view.axes, strict=True)
    is_aligned = all((a == own) == (b == theirs) for a, b in pairs)
    is_private = len(chain.graph.users(chain.var)) == 1 and not any(end.has_names for end in ends)
    return is_exact and is_aligned and is_private


def link(graph: Graph, nodes: Mapping[Equation, Node]) -> dict[Equation, Node]:
    norms = {n.result.var: n for n in nodes.values() if isinstance(n, Norm)}
    linked: dict[Equation, Node] = {}
    for conv in nodes.values() if norms else ():
        if not isinstance(conv, Conv) or conv.upsampled or is_depthwise(conv.eqn):
            continue
        chain = Chain.start(graph, conv.eqn.invars[1]).past_casts(conv.dtype)
        norm = norms.get(chain.var) if isinstance(chain.var, Var) else None
        if not (norm and _only_standardises(norm) and _makes_kernel(norm, conv, chain)):
            continue
        taking = dataclasses.replace(conv, kernel_norm=KernelNorm(norm, chain))
        if conv.may_have_neighbours(graph, is_reader=True) and neighbour_costs.packing_pays(taking):
            linked |= {conv.eqn: taking, norm.eqn: dataclasses.replace(norm, is_prior=True)}
    return linked
