"""What becomes of a value in the code that is left to XLA."""

import numpy as np
from jax.extend.core import Var, jaxprs_in_params

from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation

# These need no kernel, or one that only moves data.
_MOVES = frozenset(("reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "name"))
# XLA runs these in kernels that it generates, which take in any elementwise step before them.
_GENERATED = frozenset(
    """
    abs add add_any and atan2 ceil clamp convert_element_type cos div eq erf erfc exp exp2 expm1
    floor ge gt integer_pow le log log1p logistic lt max min mul ne neg not or pow round rsqrt
    select_n sign sin sqrt square sub tanh
    concatenate gather pad rev slice split stop_gradient
    reduce_max reduce_min reduce_sum reduce_window_max reduce_window_min reduce_window_sum
    """.split()  # noqa: SIM905
)
_MOST_FOLLOWED = 64  # values, which keeps tracing linear


def _is_generated(eqn: Equation) -> bool:
    if eqn.primitive.name in ("jit", "custom_jvp_call"):
        inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
        return all(e.primitive.name in _MOVES or _is_generated(e) for e in inner)
    return eqn.primitive.name in _GENERATED


def _readers(graph: Graph, var: Var, through: frozenset[str] = _MOVES) -> list[Equation]:
    """None stands for a reader that needs the value in memory: a fused call, or the caller."""
    found: list[Equation] = []
    for user in graph.users(var):
        if user is None or user in graph.taken:
            found.append(None)
        elif user.primitive.name in through:
            found += _readers(graph, user.outvars[0], through)
        else:
            found.append(user)
    return found


def xla_absorbs(graph: Graph, var: Var) -> bool:
    """Whether an elementwise step that makes `var` would cost XLA no pass over memory."""
    return all(reader and _is_generated(reader) for reader in _readers(graph, var))


def is_summed(graph: Graph, var: Var) -> bool:
    readers = _readers(graph, var, _MOVES | {"convert_element_type"})
    return any(reader and reader.primitive.name == "reduce_sum" for reader in readers)


def ends_as(graph: Graph, var: Var, dtype: np.dtype) -> bool:
    """Whether all that XLA makes of `var` is cast to `dtype` before it reaches memory.

    Arithmetic on the way could matter to float16, whose range is small.
    """
    waiting, seen = [var], {var}
    while waiting and len(seen) <= _MOST_FOLLOWED:
        for reader in _readers(graph, waiting.pop()):
            if reader and reader.params.get("new_dtype", object) == dtype:
                continue
            if not reader or dtype == np.float16 or not _is_generated(reader):
                return False
            waiting += (result for result in reader.outvars if result not in seen)
            seen.update(reader.outvars)
    return not waiting
