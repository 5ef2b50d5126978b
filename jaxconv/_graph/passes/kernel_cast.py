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
    rhs, out = conv.eqn.invars[1].aval, conv.eqn.outvars[0].aval
    stored = conv.kernel.in_full_precision()
    if stored is None or len(stored.eqns) != 1 or out.dtype != rhs.dtype or refusal(conv.eqn):
        return conv
    if conv.upsampled:
        return conv
    # XLA would copy a kernel that is not read in place, and casts it for free meanwhile.
    layout, form = (
        canonical.described(*conv.operand_types).stored_layout,
        canonical.form_of(*conv.operand_types),
    )
    gains = form.kernel_layout == layout and form.rounding_passes
    return dataclasses.replace(conv, kernel=stored) if gains else conv
