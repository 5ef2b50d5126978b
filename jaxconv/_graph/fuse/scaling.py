"""An inference or frozen batch norm behind a convolution, or any other scale per channel:

    y = (conv(x, kernel) + b - mean) * rsqrt(variance + epsilon) * gamma + beta

becomes the epilogue `(conv(x, kernel) + offset) * scale + bias`, on the float32 sums. Nothing goes
into the kernel, which would be rounded again, and the offset is not multiplied out.
"""

from jax.extend.core import Var

from jaxconv._conv import canonical
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.conv_stages import Step
from jaxconv._sharding.types import spec_of

# The epilogue's operands in their order, each with the primitives that may go into it.
_STAGES = {"offset": ("add", "sub"), "scale": ("mul", "div"), "bias": ("add", "sub")}


def _before_its_cast(chain: Chain, operand: Operand) -> Operand:
    """The epilogue takes float32, so casting a bias down and up again only costs a launch.

    But if anything else reads it, that may rely on cancelling the rounded value.
    """
    stored = Chain.start(chain.graph, operand.atom).in_full_precision()
    if stored is None or not isinstance(stored.var, Var):
        return operand
    on_the_way = stored.var, *(eqn.outvars[0] for eqn in stored.eqns)
    is_own = all(len(chain.graph.users(var)) == 1 for var in on_the_way)
    return operand._replace(atom=stored.var) if is_own else operand


def behind(chain: Chain, eqn: Equation) -> tuple[Chain, list[Step]] | None:
    """`chain` starts at the result of lax's convolution."""
    (lhs, rhs), out = (atom.aval for atom in eqn.invars), chain.var.aval
    channel, steps = eqn.params["dimension_numbers"].out_spec[1], list[Step]()
    for stage, primitives in _STAGES.items():
        while found := next(
            ((p, past) for p in primitives if (past := chain.past(p, True, [channel]))), None
        ):
            primitive, (chain, operand) = found
            if stage == "offset" and chain.dtype.itemsize == 2:
                operand = _before_its_cast(chain, operand)
            steps.append((stage, primitive, operand))
    if canonical.refusal(lhs, rhs, eqn.params, out) or spec_of(out)[channel]:
        return None
    return (chain, steps) if any(stage == "scale" for stage, *_ in steps) else None
