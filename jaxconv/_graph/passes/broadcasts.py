"""A float16 array that is broadcast in what is left to XLA, as a gate is:

    y = x * gate[:, None, None]

is broadcast in float32, so that its gradient is summed in float32. XLA would sum it in float16, in
an order that depends on the layouts, and beside jaxconv's calls that can be a worse one.
"""

import jax
import numpy as np

from jaxconv._graph.match.expressions import constant
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation, as_function
from jaxconv._graph.nodes.fusion import Fusion
from jaxconv._graph.scopes import Scope
from jaxconv._sharding.types import broadcast_like


def widen(graph: Graph, eqn: Equation, scope: Scope) -> Fusion | None:
    name = eqn.primitive.name
    if name not in ("add", "sub", "mul", "div", "broadcast_in_dim") or not graph.taken:
        return None
    out = eqn.outvars[0].aval
    is_spread = [
        atom.aval.size != out.size and constant(graph, atom) is None for atom in eqn.invars
    ]
    is_half = all(atom.aval.dtype == np.float16 and not atom.aval.weak_type for atom in eqn.invars)
    if not (is_half and any(is_spread)):
        return None
    if (scope := scope.of(eqn)).is_differentiated or scope.options.implementation == "xla":
        return None

    def widened(*arrays: jax.Array) -> list[jax.Array]:
        if name == "broadcast_in_dim":
            return [as_function(eqn)(arrays[0].astype(np.float32)).astype(np.float16)]
        operands = (
            broadcast_like(array.astype(np.float32), out).astype(np.float16) if spreads else array
            for array, spreads in zip(arrays, is_spread, strict=True)
        )
        return [as_function(eqn)(*operands)]

    return Fusion(eqn, [eqn], eqn.invars, eqn.outvars, widened)
