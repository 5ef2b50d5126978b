"""A norm with what surrounds it, through any casts:

    h = group_norm(x + conv_bias + embedding)  # jaxconv's, or one that was written out
    y = silu(h * (1 + gain) + shift + skip).astype(bfloat16)

becomes

    group_norm(x, scale, bias, input_bias=..., residual=skip, activation="silu", dtype=bfloat16)

An activation before it, as in `batch_norm(gelu(x + conv_bias))`, becomes its prologue.
"""

import dataclasses

from jaxconv._graph import neighbour_costs
from jaxconv._graph.match import elementwise, norm_stages, readers
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.nodes.fusion import compiles_expressions
from jaxconv._graph.nodes.norm import Norm
from jaxconv._norm.problem import CHANNEL_MOMENTS


def _with_activation(graph: Graph, norm: Norm) -> Norm | None:
    """Where XLA makes the input anyway, it also activates that for little."""
    is_bare = not {"input_bias", CHANNEL_MOMENTS} & {*norm.problem.input_names}
    if not is_bare or not compiles_expressions(norm.problem.options):
        return None
    before = elementwise.before(norm.source.past_idle(onward=False), norm.parameter_axes, True)
    source = before.chain
    if not before.activation or source.has_names or source.dtype.itemsize > 4:
        return None
    grown = dataclasses.replace(norm, before=before)
    pays = readers.is_stored(graph, source.var, source.eqns) and neighbour_costs.prologue_pays(
        grown
    )
    return grown if pays else None


def prologue(graph: Graph, norm: Norm) -> Norm:
    if norm.prologue:
        return norm
    if grown := _with_activation(graph, norm):
        return grown
    if norm.problem.axis_names:  # Each device might add its own, which the moments would lack.
        return norm
    return dataclasses.replace(norm, before=norm_stages.before(norm.source, norm.parameter_axes))


def epilogue(graph: Graph, norm: Norm) -> Norm:
    def find(chain: Chain) -> elementwise.Side:
        takes_expression = compiles_expressions(norm.problem.options)
        return norm_stages.after(chain, norm.parameter_axes, norm.problem, takes_expression)

    after = find(norm.result)
    if after.chain.skips_a_rounding:
        after = find(dataclasses.replace(norm.result, may_cast=False))
        after = after._replace(
            chain=dataclasses.replace(after.chain, may_cast=True).in_16_bits(True)
        )
    operands = [operand.atom for _, operand in after.steps]
    held = readers.held_back(graph, norm.moments, [norm.eqn, *after.chain.eqns], operands)
    return norm if held is None else dataclasses.replace(norm, after=after, held=held)
