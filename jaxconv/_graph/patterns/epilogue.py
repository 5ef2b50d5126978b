"""What follows a convolution, through any casts that end in its own dtype:

    relu(y + bias + skip)

becomes the call's bias, residual and activation. scaling.py adds what multiplies y first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._arrays import accumulator
from jaxconv._graph.match import readers
from jaxconv._graph.match.expressions import is_maximum_with_zero
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.match.trails import Operand, Trail
from jaxconv._graph.patterns import scaling
from jaxconv._stages import epilogue
from jaxconv._stages.activations import Activation

Optional = jax.Array | None


def _channels(eqn: Equation) -> tuple[int, int]:
    """The result's axis, and its size."""
    axis = eqn.params["dimension_numbers"].out_spec[1]
    return axis, eqn.outvars[0].aval.shape[axis]


def is_depthwise(eqn: Equation) -> bool:
    return eqn.params["feature_group_count"] == _channels(eqn)[1] > 1


class Ending(NamedTuple):
    trail: Trail
    # Each is "bias", "residual", or one of scaling.py's operations.
    steps: Sequence[tuple[str, Operand]] = ()
    activation: Activation = None
    is_maximum: bool = False  # ReLU, written with another derivative at 0

    @property
    def multipliers(self) -> list[int]:
        return [i for i, (name, _) in enumerate(self.steps) if name in scaling.MULTIPLYING]

    def operands(self, eqn: Equation, arrays: Sequence[jax.Array]) -> tuple[Optional, ...]:
        """The scale, the bias and the residual, from an array for each step."""
        per_channel, residual = [], None
        for (name, operand), array in zip(self.steps, arrays, strict=True):
            if name == "residual":
                residual = operand.to_op(array)
            else:
                per_channel.append((name, jnp.broadcast_to(array.reshape(-1), _channels(eqn)[1:])))
        if self.multipliers:
            return *scaling.combined(per_channel, self.trail.dtype), residual
        return None, dict(per_channel).get("bias"), residual


def applied(y: jax.Array, axis: int, scale: Any, bias: Optional, residual: Optional) -> jax.Array:
    """In plain JAX, up to the activation. `axis` is that of y's channels."""
    others, wide = [i for i in range(y.ndim) if i != axis], accumulator(y.dtype)
    named = {"scale": scale, "bias": bias, "residual": residual}
    operands = {
        name: (jnp.expand_dims(array, others) if array.ndim == 1 else array).astype(wide)
        for name, array in named.items()
        if array is not None
    }
    return epilogue.preactivation(operands, y.astype(wide)).astype(y.dtype)


def _endings(first: Ending, eqn: Equation) -> list[Ending]:
    """Ever longer ones."""
    dtype, wanted = eqn.invars[0].aval.dtype, dict[str, Any]()
    if eqn.outvars[0].aval.dtype in (dtype, np.float32) and not first.steps:
        wanted["bias"] = _channels(eqn)[:1], (dtype, np.float32)
    # No engine adds a residual to a depthwise or a transposed convolution.
    if not is_depthwise(eqn) and set(eqn.params["lhs_dilation"]) == {1}:
        wanted["residual"] = None, (eqn.outvars[0].aval.dtype,)

    endings = [first]
    for name in (*wanted, *wanted):  # in either order
        trail, steps = endings[-1][:2]
        axes, dtypes = wanted[name]
        found = name not in dict(steps) and trail.past("add", True, axes)
        if found and found[1].atom.aval.dtype in dtypes:
            endings.append(Ending(found[0], [*steps, (name, found[1])]))
    trail, steps = endings[-1][:2]
    activated, activation = trail.past_activation()
    idle = trail.past_idle(onward=True)
    if activation:
        endings.append(Ending(activated, steps, activation))
    elif (last := idle.neighbour(onward=True)) and is_maximum_with_zero(idle.graph, last, idle.var):
        endings.append(Ending(idle.across(last, last.outvars[0]), steps, "relu", True))
    return endings


def _is_better_left(ending: Ending, eqn: Equation, always: bool) -> bool:
    """Whether XLA would do what is only per channel inside a kernel that it runs anyway."""
    if ending.activation or not ending.steps or "residual" in dict(ending.steps):
        return False
    graph, var = ending.trail.graph, ending.trail.var
    if ending.multipliers:
        return not always and readers.xla_absorbs(graph, var)
    # The depthwise kernels also give the bias's gradient for free. Only a layer or batch norm
    # misses it, since XLA then fuses that norm's backward pass worse.
    return (readers.is_summed if is_depthwise(eqn) else readers.xla_absorbs)(graph, var)


def behind(graph: Graph, eqn: Equation, always: bool) -> Ending:
    """The longest that gains. `always` even takes a scale that may not."""
    bare = Trail.start(graph, eqn.outvars[0])
    endings = _endings(Ending(bare), eqn)
    if scaled := scaling.behind(bare, eqn, always):
        endings += _endings(Ending(*scaled), eqn)
    for ending in reversed(endings):
        trail = ending.trail if ending.trail.dtype == bare.dtype else ending.trail.in_16_bits(True)
        ending = ending._replace(trail=trail)
        is_exact = trail.dtype == bare.dtype and not trail.skips_a_rounding
        if is_exact and not _is_better_left(ending, eqn, always):
            return ending
    raise AssertionError("the bare convolution always qualifies")
