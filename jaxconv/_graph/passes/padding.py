"""Padding with zeros before a convolution, through any casts that end in its own dtype:

    y = lax.conv_general_dilated(jnp.pad(x, edges), w, ...)

becomes part of the convolution's own padding.
"""

import dataclasses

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
    source = chain.across(eqn, eqn.invars[0])
    return dataclasses.replace(
        conv, source=source, params={**params, "padding": padding}, has_pad=True
    )
