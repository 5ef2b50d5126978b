"""A gate for each sample and channel before a convolution, as in squeeze and excite:

    y = conv(x * gate[:, None, None], kernel)

becomes a convolution of x itself, with a kernel `gate * kernel` for each sample. The gated tensor
never exists, and the gate's gradient comes from the kernels' instead of a pass over x. In 16
bits, those kernels and their gradients would be rounded once more, so it takes only wider ones.
"""

import dataclasses
from typing import Any

from jaxconv._core.arguments import is_static
from jaxconv._graph import costs
from jaxconv._graph.match import readers
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.nodes.conv import Conv, refusal
from jaxconv._sharding.types import splits_only

# The samples' kernels are made and packed, and their gradients stored and reduced twice.
_PASSES_OVER_KERNELS = 6


def _pays(conv: Conv, lhs: Any, rhs: Any) -> bool:
    samples = lhs.shape[conv.params["dimension_numbers"].lhs_spec[0]]
    kernels = rhs.update(shape=(samples * rhs.shape[0], *rhs.shape[1:]))
    folded = costs.of_conv(lhs.shape, rhs, conv.params, kernels=samples)
    folded += _PASSES_OVER_KERNELS * costs.of_moving(kernels, kernels)
    return folded < costs.of_conv(lhs.shape, rhs, conv.params) + costs.of_moving(lhs, lhs)


def fold(graph: Graph, conv: Conv) -> Conv:
    (lhs, rhs), params, options = (
        (atom.aval for atom in conv.eqn.invars),
        conv.params,
        conv.scope.options,
    )
    batch, channels = params["dimension_numbers"].lhs_spec[:2]
    found = conv.source.past("mul", False, (batch, channels))
    if not found or conv.upsampled or conv.repeated or refusal(conv.eqn):
        return conv
    (source, gate), kernel = found, Chain.start(graph, conv.eqn.invars[1])
    if batch not in gate.op_axes or source.has_names or params["out_sharding"] is not None:
        return conv
    is_wide = lhs.dtype.itemsize >= 4 and kernel.in_full_precision()
    is_safe = is_wide and source.dtype == lhs.dtype and is_static(lhs.shape)
    is_dense = params["feature_group_count"] == params["batch_group_count"] == 1
    is_whole = splits_only(lhs, batch) and splits_only(rhs) and not options.may_be_split
    if not (is_safe and is_dense and is_whole):
        return conv
    gains = options.implementation == "native" or (
        readers.is_stored(graph, source.var) and _pays(conv, lhs, rhs)
    )
    return dataclasses.replace(conv, source=source, gate=gate) if gains else conv
