"""A norm between convolutions:

    y = conv(silu(norm(conv(x, first))), second)

The first gives its result's moments, and the second normalises that as it reads it. So the norm's
result never exists. Either half works alone. A layer or RMS norm needs only the second, whose
threads must then hold all of a position's channels.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jax.extend.core import Var

from jaxconv._core.arguments import is_static
from jaxconv._graph import neighbour_costs
from jaxconv._graph.match.chains import View
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.fusion import Node
from jaxconv._graph.nodes.neighbours import Moments, PriorNorm
from jaxconv._graph.nodes.norm import Norm
from jaxconv._neighbours.problem import span_of
from jaxconv._norm.problem import CHANNEL_MOMENTS
from jaxconv._sharding.types import derived_type, not_varying, spec_of


def _is_alike_everywhere(norm: Norm) -> bool:
    """Whether its parameters vary only along the channels, and nothing reads its statistics."""
    steps = [operand for _, operand in norm.before.steps + norm.after.steps]
    sizes = {atom.aval.size for atom in norm.inputs[1:]}
    is_alike = all(operand.op_axes <= {norm.x.aval.ndim - 1} for operand in steps)
    return is_alike and sizes <= {1, norm.problem.channels} and not norm.moments


def _may_move(norm: Norm) -> bool:
    problem, x = norm.problem, norm.x.aval
    is_whole = not problem.split and not (
        problem.axis_names and "input_bias" in problem.input_names
    )
    is_typed_apart = problem.kind == "batch norm" and any(spec_of(x))
    is_known = CHANNEL_MOMENTS in problem.input_names
    is_local = problem.spans_a_position and _is_alike_everywhere(norm)
    is_kind = is_static(x.shape) and (is_local or problem.kind in ("group norm", "batch norm"))
    has_names = norm.source.has_names or norm.result.has_names
    return is_kind and is_whole and not (is_typed_apart or is_known or has_names or norm.prologue)


def _axes_agree(norm: Norm, of_norm: View, of_conv: View, spec: tuple[int, ...]) -> bool:
    """The views are of one variable, and `spec` names the convolution's batch and channels."""
    batch = len(norm.problem.batch_shape("x", norm.x.aval))
    own = dict.fromkeys(range(batch), "batch") | {norm.parameter_axes[-1]: "channels"}
    if norm.problem.spans_a_position:
        own = {norm.parameter_axes[-1]: "channels"}
    theirs = {spec[1]: "channels"} | (
        {spec[0]: "batch"} if norm.problem.kind == "group norm" else {}
    )
    pairs = zip(of_norm.axes, of_conv.axes, strict=True)
    return all(own.get(a) == theirs.get(b) for a, b in pairs if a is not None and b is not None)


def _writer(norm: Norm, by_result: Mapping[Var, Conv]) -> Conv | None:
    for chain in () if norm.problem.spans_a_position else norm.source.upstream():
        if conv := by_result.get(chain.var):
            spec = conv.params["dimension_numbers"].out_spec
            is_free = not conv.moments or conv.moments[1:] == (
                span_of(norm.problem),
                norm.problem.axis_name,
            )
            fits = is_free and conv.may_have_neighbours(chain.graph, is_reader=False)
            return conv if fits and _axes_agree(norm, chain.view, conv.result.view, spec) else None
    return None


def _reader(norm: Norm, by_source: Mapping[Var, Conv]) -> Conv | None:
    """With a source chain that ends at the norm's result."""
    conv, graph = by_source.get(norm.result.var), norm.result.graph
    if not conv or norm.has_residual or norm.gating:
        return None
    source, spec = conv.source.past_idle(onward=False), conv.params["dimension_numbers"].lhs_spec
    if (
        not set(graph.users(norm.result.var)) <= {*source.eqns, conv.eqn}
        or source.var in conv.inputs[1:]
    ):
        return None
    is_exact = norm.source.dtype == norm.result.dtype == conv.dtype and not source.has_names
    fits = is_exact and not conv.prior and conv.may_have_neighbours(graph, is_reader=True)
    if not fits or not _axes_agree(norm, norm.result.view, source.view, spec):
        return None
    return dataclasses.replace(conv, source=source)


def _moments_of(norm: Norm) -> Var:
    problem, x = norm.problem, norm.x.aval
    batch = problem.batch_shape("x", x)
    leading = [names for size, names in zip(batch, spec_of(x), strict=False) if size > 1]
    shape = int(np.prod(batch)), problem.channels, 3
    return Var(
        not_varying(derived_type(x, shape, np.dtype(np.float32), leading), problem.axis_names)
    )


def link(graph: Graph, nodes: Mapping[Equation, Node]) -> dict[Equation, Node]:
    """Norms are visited in the jaxpr's order, which decides if two need different moments."""
    convs = {eqn: node for eqn, node in nodes.items() if isinstance(node, Conv)}
    norms = [node for node in nodes.values() if isinstance(node, Norm) and _may_move(node)]
    by_result = {conv.result.var: conv for conv in convs.values()}
    sources = ((conv.source.past_idle(onward=False).var, conv) for conv in convs.values())
    by_source = {var: conv for var, conv in sources if isinstance(var, Var)}
    moments: dict[Equation, Moments] = {}
    priors: dict[Equation, Conv] = {}
    linked: dict[Equation, Node] = {}
    for norm in sorted(norms, key=lambda norm: graph.position[norm.eqn]):
        writer, reader, in_training = neighbour_costs.cheapest(
            norm, _writer(norm, by_result), _reader(norm, by_source)
        )
        if not writer and not reader:
            continue
        if not norm.problem.spans_a_position:
            own = Moments(_moments_of(norm), span_of(norm.problem), norm.problem.axis_name)
            if writer:
                own = moments.setdefault(writer.eqn, own)
                by_result[writer.result.var] = dataclasses.replace(writer, moments=own)
            norm = dataclasses.replace(norm, known=own.var, measures=not writer)
        linked[norm.eqn] = norm = dataclasses.replace(norm, is_prior=bool(reader))
        if reader:
            priors[reader.eqn] = dataclasses.replace(reader, prior=PriorNorm(norm, in_training))
    for eqn in (*moments, *priors):
        linked[eqn] = dataclasses.replace(priors.get(eqn, convs[eqn]), moments=moments.get(eqn))
    return linked
