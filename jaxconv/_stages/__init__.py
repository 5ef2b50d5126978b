"""What a call does around its core, in plain JAX. csrc/device/stages.h describes the same.

    y = activation((core(h) + offset) * scale + bias + residual, *coefficients)
    h = prologue(x + input_bias, *input_coefficients)

A call has a stage if it has that operand. The functions here take operands and their tangents by
name, in the accumulator's dtype and ready to broadcast against the data.
"""

from jaxconv._stages.expression import COEFFICIENTS
from jaxconv._stages.prologue import INPUT

# These have one value per channel. The residual has y's shape.
PARAMETERS = frozenset(
    {"input_bias", "offset", "scale", "bias", *COEFFICIENTS, *(INPUT + c for c in COEFFICIENTS)}
)
