"""A float32 kernel in a 16-bit model:

    y = conv(x, kernel.astype(bfloat16))

is read as the model holds it. The engines round it while they pack it, and write its gradient in
float32, so neither has a 16-bit copy. A call that cuDNN is likely to get casts it at lowering.
"""

import dataclasses

from jaxconv._conv import canonical
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.nodes.conv import Conv, refusal


def absorb(graph: Graph, conv: Conv) -> Conv:
    (lhs, rhs), out = (atom.aval for atom in conv.eqn.invars), conv.eqn.outvars[0].aval
    stored, params = conv.kernel.in_full_precision(), conv.params
    if stored is None or len(stored.eqns) != 1 or out.dtype != rhs.dtype or refusal(conv.eqn):
        return conv
    # XLA would copy any other kernel, and casts it for free meanwhile.
    is_in_place = canonical.kernel_layout(params["dimension_numbers"].rhs_spec) == "kio"
    if conv.upsampled or not is_in_place or max(params["lhs_dilation"]) > 1:
        return conv
    gains = canonical.form_of(lhs.shape, rhs, params).rounding_passes
    return dataclasses.replace(conv, kernel=stored) if gains else conv
