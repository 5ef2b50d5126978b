"""An activation before a convolution, whoever else reads its input:

    y = x + conv(x + jnp.sin(a * x) ** 2 / a, kernel)

becomes the convolution's prior. The activated tensor never exists, and its gradient needs no pass.
"""

import dataclasses

import jax

from jaxconv._graph import neighbour_costs
from jaxconv._graph.match import elementwise, readers
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.fusion import compiles_expressions
from jaxconv._graph.nodes.neighbours import PriorActivation


def _found(graph: Graph, conv: Conv) -> tuple[Chain, PriorActivation] | None:
    """The chain leads to the activation's input, or past a bias that only it reads."""
    if conv.prior or not conv.may_have_neighbours(graph, is_reader=True):
        return None
    dtype, channels = conv.dtype, conv.params["dimension_numbers"].lhs_spec[1:2]
    source, steps, activation = elementwise.before(
        conv.source.past_casts(dtype), channels, compiles_expressions(conv.scope.options)
    )
    is_exact = source.dtype == dtype and not source.has_names
    return (source, PriorActivation(activation, steps)) if activation and is_exact else None


def before_an_epilogue(graph: Graph, conv: Conv) -> Conv:
    """One that the convolution before could take too, with a pass for its gradient."""
    source, prior = _found(graph, conv) or (None, None)
    if not source or not prior:
        return conv
    made = source.past_idle(onward=False)
    maker = graph.producer(made.var)
    is_next = maker and maker.primitive is jax.lax.conv_general_dilated_p
    if not is_next or not neighbour_costs.activation_pays(conv, prior, has_epilogue=True):
        return conv
    return dataclasses.replace(conv, source=source, prior=prior)


def absorb(graph: Graph, conv: Conv) -> Conv:
    """Where XLA makes the input anyway, it also activates that for little."""
    source, prior = _found(graph, conv) or (None, None)
    if not source or not prior or not readers.is_stored(graph, source.var):
        return conv
    pays = neighbour_costs.activation_pays(conv, prior, has_epilogue=False)
    return dataclasses.replace(conv, source=source, prior=prior) if pays else conv
