"""An inference or frozen batch norm behind a convolution, or any other scale per channel:

    y = (conv(x, kernel) + b - mean) * rsqrt(variance + epsilon) * gamma + beta

becomes `conv(x, kernel * scale) + bias`. That leaves the epilogue free for the residual and the
activation, on every engine. Both are formed in float32, and rounded once.
"""

from collections.abc import Sequence
from operator import add, mul, sub, truediv

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._arrays import accumulator
from jaxconv._conv import canonical
from jaxconv._graph.match import readers
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.match.trails import Operand, Trail
from jaxconv._sharding.types import spec_of

MULTIPLYING = ("mul", "div")
_OPERATIONS = {"add": add, "sub": sub, "mul": mul, "div": truediv}

Steps = list[tuple[str, Operand]]


def _next_step(trail: Trail, channel: int) -> tuple[Trail, tuple[str, Operand]] | None:
    for name in _OPERATIONS:
        if found := trail.past(name, True, [channel]):
            return found[0], (name, found[1])
    return None


def behind(trail: Trail, eqn: Equation, always: bool) -> tuple[Trail, Steps] | None:
    """`trail` starts at the result of lax's convolution. `always` takes one that may not pay."""
    (lhs, rhs), out = (atom.aval for atom in eqn.invars), trail.var.aval
    _, rhs_spec, out_spec = eqn.params["dimension_numbers"]
    steps: Steps = []
    while found := _next_step(trail, out_spec[1]):
        trail = found[0]
        steps.append(found[1])
    multipliers = [operand.atom for name, operand in steps if name in MULTIPLYING]
    if not multipliers or canonical.refusal(lhs, rhs, eqn.params, out):
        return None
    # A scaled kernel could leave float16's range.
    is_safe = lhs.dtype != np.float16 and out.dtype in (lhs.dtype, accumulator(lhs.dtype))
    if not is_safe or spec_of(rhs)[rhs_spec[0]] or spec_of(out)[out_spec[1]]:
        return None
    pays = always or (
        all(readers.is_like_a_parameter(trail.graph, atom) for atom in multipliers)
        and canonical.form_of(lhs.shape, rhs, eqn.params).beats_scaling
    )
    return (trail, steps) if pays else None


def combined(
    steps: Sequence[tuple[str, jax.Array]], dtype: np.dtype
) -> tuple[jax.Array, jax.Array | None]:
    """The scale and the bias that do the same. cuDNN adds only a bias of the result's `dtype`."""
    wide = accumulator(dtype)
    scale, bias = jnp.ones((), wide), jnp.zeros((), wide)
    for name, value in steps:
        operation, value = _OPERATIONS[name], value.astype(wide)
        bias = operation(bias, value)
        scale = operation(scale, value) if name in MULTIPLYING else scale
    return scale, None if all(name in MULTIPLYING for name, _ in steps) else bias.astype(dtype)


def scaled(kernel: jax.Array, scale: jax.Array, axis: int) -> jax.Array:
    """Not rounded yet, since taps may still be summed."""
    others = [i for i in range(kernel.ndim) if i != axis]
    return kernel.astype(scale.dtype) * jnp.expand_dims(scale, others)
