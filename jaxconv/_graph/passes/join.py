"""Two arrays that are joined, as a causal layer's cached frames or a U-Net's skipped channels are:

    y = conv(concatenate([cache, x], axis=1), kernel)

The convolution reads both where they lie, and each gets its gradient from a pass of its own.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import lax

from jaxconv._arrays import Shape
from jaxconv._conv import canonical
from jaxconv._graph import costs
from jaxconv._graph.match import readers
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.conv_stages import Join


def time_lost(types: tuple[Shape, Any, Mapping[str, Any]], axis: int, length: int) -> list[float]:
    """By reading two parts along an axis of lax's input: going forward, and going backward."""
    batch, *spatial, channels = canonical.channels_last(types[2]["dimension_numbers"].lhs_spec)
    whole = canonical.described(*types)
    joined = dataclasses.replace(whole, join=([*spatial, channels].index(axis), length))
    return costs.of_gathering(joined, types[0][batch])


def absorb(graph: Graph, conv: Conv) -> Conv:
    """A part that XLA makes is written once either way. One that is stored would be copied."""
    source, params = conv.source.past_idle(onward=False), conv.params
    eqn = source.neighbour(onward=False)
    if eqn is None or eqn.primitive is not lax.concatenate_p or len(eqn.invars) != 2:
        return conv
    _, channels, *axes = params["dimension_numbers"].lhs_spec
    axis, parts = source.view.axes[eqn.params["dimension"]], [atom.aval for atom in eqn.invars]
    if axis not in axes + [channels] * (params["feature_group_count"] == 1):
        return conv
    is_empty = any(0 in part.shape for part in parts)
    if is_empty or source.has_names or conv.scope.is_differentiated or not conv.may_gather():
        return conv
    if conv.scope.options.implementation == "native":
        return dataclasses.replace(conv, source=source, join=Join(eqn, True))
    stored = [atom.aval for atom in eqn.invars if readers.is_stored(graph, atom)]
    if not stored or not costs.are_known():
        return conv
    forward, backward = time_lost(conv.operand_types, axis, parts[0].shape[eqn.params["dimension"]])
    copy = costs.of_moving(*stored, *stored)
    join = Join(eqn, in_training=forward + backward < 2 * copy)
    return dataclasses.replace(conv, source=source, join=join) if forward < copy else conv
