"""Padding before a convolution, through any casts that end in its own dtype:

    y = lax.conv_general_dilated(jnp.pad(x, edges, mode), w, ...)

becomes part of the convolution's own padding. One that wraps, reflects or repeats the edge is
gathered from x.
"""

import dataclasses

from jaxconv._conv import canonical
from jaxconv._conv.geometry import Mode
from jaxconv._core.arguments import is_static
from jaxconv._graph.match.borders import borders_of
from jaxconv._graph.match.expressions import constant
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.nodes.conv import Conv


def absorb(graph: Graph, conv: Conv) -> Conv:
    chain, params = conv.source.past_casts(conv.source.dtype), conv.params
    eqn = chain.neighbour(onward=False)
    if eqn is None or eqn.primitive.name != "pad" or set(params["lhs_dilation"]) != {1}:
        return conv
    spatial = params["dimension_numbers"].lhs_spec[2:]
    pads = dict.fromkeys(spatial, (0, 0, 0))
    for axis, config in zip(chain.view.axes, eqn.params["padding_config"], strict=True):
        if any(config):
            pads[axis] = config
    is_plain = len(pads) == len(spatial) and all(min(c) == c[2] == 0 for c in pads.values())
    if not is_plain or constant(graph, eqn.invars[1]) != 0:
        return conv
    pairs = zip(params["padding"], pads.values(), strict=True)
    padding = tuple((int(low + more[0]), int(high + more[1])) for (low, high), more in pairs)
    source = chain.across(eqn, eqn.invars[0], chain.view.resized(eqn.invars[0].aval.shape))
    return dataclasses.replace(
        conv, source=source, params={**params, "padding": padding}, has_pad=True
    )


def gather(graph: Graph, conv: Conv) -> Conv:
    start, params = conv.source.past_casts(conv.source.dtype), conv.params
    spatial, (lhs, rhs) = (
        params["dimension_numbers"].lhs_spec[2:],
        (a.aval for a in conv.eqn.invars),
    )
    if not is_static(start.var.aval.shape):
        return conv
    for source, borders in reversed(list(borders_of(start))):
        own = {
            axis: (*pair, Mode.zeros) for axis, pair in zip(spatial, params["padding"], strict=True)
        }
        more = {start.view.axes[axis]: border for axis, border in borders.items()}
        if not more or any(own.get(axis) != (0, 0, Mode.zeros) for axis in more):
            continue
        edges = [more.get(axis, border) for axis, border in own.items()]
        changes = {
            "padding": tuple(edge[:2] for edge in edges),
            "padding_modes": tuple(edge[2] for edge in edges),
        }
        found = dataclasses.replace(conv, source=source, params={**params, **changes})
        types = (
            lhs.update(shape=found.operand_types[0]),
            rhs,
            found.params,
            conv.eqn.outvars[0].aval,
        )
        if canonical.gathers_padding(*types, conv.scope.options):
            return found
    return conv
