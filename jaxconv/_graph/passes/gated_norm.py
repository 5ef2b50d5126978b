"""A norm whose result XLA gates, as in squeeze and excite:

    h = silu(batch_norm(x))
    y = h * sigmoid(dense(h.mean((1, 2))))[:, None, None]

The gate's gradient needs h, which would be saved beside x. Instead, XLA makes it again from x and
the moments, inside the kernel that sums that gradient. The forward pass stays as it is: given h as
a formula there too, XLA stores some of it in float32.
"""

import dataclasses

import jax

from jaxconv._core.notes import expected_platform
from jaxconv._graph.match import readers
from jaxconv._graph.match.expressions import constant
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.nodes.norm import Norm


def _gates(graph: Graph, eqn: Equation, h: Atom) -> bool:
    if eqn.primitive is not jax.lax.mul_p or eqn.outvars[0].aval != h.aval:
        return False
    gate = eqn.invars[eqn.invars[0] is h]
    is_smaller = gate.aval.size != h.aval.size or readers.is_repeated(graph, gate)
    return is_smaller and constant(graph, gate) is None


def recompute(graph: Graph, norm: Norm) -> Norm:
    """Only if that kernel has no more to read than before, and no call saves h anyway."""
    options, result = norm.scope.options, dataclasses.replace(norm.result, may_cast=False)
    is_wanted = expected_platform() == "cuda" or options.implementation == "native"
    is_split = norm.problem.split or options.may_be_split
    saves_nothing = norm.scope.is_differentiated or norm.scope.is_rematerialised
    if not is_wanted or is_split or saves_nothing or graph.is_eager:
        return norm
    result = result.past_idle(onward=True)
    is_as_small = not norm.has_residual and norm.source.dtype.itemsize <= result.dtype.itemsize
    if not is_as_small or not readers.xla_absorbs(graph, h := result.var):
        return norm
    products = [user for user in graph.users(h) if _gates(graph, user, h)]
    if len(products) != 1:
        return norm
    return dataclasses.replace(norm, after=norm.after._replace(chain=result), gating=products[0])
