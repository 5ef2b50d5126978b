"""Nearest-neighbour upsampling by whole factors before a convolution:

    y = conv(jax.image.resize(x, (n, 2 * h, 2 * w, c), "nearest"), kernel)

becomes a transposed convolution of x itself. Taps that would read copies of one element are summed,
so 3×3 taps for each output become 2×2, and the upsampled tensor never exists. They are summed
before any cast to 16 bits. A kernel that is stored in 16 bits is left alone: its sums need more.

Where that is not done, a sample that may be split over devices is upsampled by a broadcast.
XLA cannot split `jax.image.resize`, so every device would hold all of its result.
"""

import dataclasses
import math

from jaxconv._conv.geometry import modes_of
from jaxconv._graph import costs
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.repeats import repeats_in
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.conv_stages import Upsampling
from jaxconv._sharding.types import spec_of


def _pays(found: Upsampling, conv: Conv) -> bool:
    """The one way moves the large input, and the other the summed kernel."""
    (large, kernel), params = (atom.aval for atom in conv.eqn.invars), conv.params
    small, summed, rewritten = found.folded_types(large.shape, kernel, params)
    folded = costs.of_conv(small, summed, rewritten) + costs.of_moving(kernel, summed)
    return folded < costs.of_conv(large.shape, kernel, params) + costs.of_moving(
        found.source.var.aval, large
    )


def fold(graph: Graph, conv: Conv) -> Conv:
    lhs, params, options = conv.eqn.invars[0], conv.params, conv.scope.options
    chain = conv.source.past_casts(lhs.aval.dtype)
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    unrounded = conv.kernel.in_full_precision() if max(steps) == 1 else None
    if (
        not (unrounded or options.may_be_split)
        or params["batch_group_count"] > 1
        or any(modes_of(params))
    ):
        return conv
    source, shape, factors = repeats_in(chain)
    along = dict(zip(chain.view.axes, factors, strict=True))
    spatial = tuple(along.get(axis, 1) for axis in params["dimension_numbers"].lhs_spec[2:])
    is_split = any(f > 1 and s for f, s in zip(factors, spec_of(chain.var.aval), strict=True))
    if not 1 < math.prod(spatial) == math.prod(factors) or is_split:
        return conv
    found = Upsampling(source, shape, spatial)
    if unrounded and (options.implementation == "native" or _pays(found, conv)):
        return dataclasses.replace(conv, source=source, kernel=unrounded, upsampled=found)
    if options.may_be_split:
        return dataclasses.replace(conv, source=source, upsampled=found._replace(is_folded=False))
    return conv
