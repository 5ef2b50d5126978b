"""What becomes of a value in the code that is left to XLA."""

from collections.abc import Collection, Iterable

import numpy as np
from jax import lax
from jax.extend.core import Var, jaxprs_in_params

from jaxconv._conv.rules import CONVOLUTION
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation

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
# Besides arithmetic, these store a running average.
_BOOKKEEPING = _MOVES | {"pvary", "reshard", "sharding_constraint", "scatter", "psum_invariant"}
_MOST_FOLLOWED = 64  # values, which keeps tracing linear
_MOST_STEPS_TO_A_CONV = 16  # for an activation, a residual and some casts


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


def is_stored(graph: Graph, atom: Atom) -> bool:
    """Whether XLA would not make `atom` inside the kernel that reads it."""
    eqn = graph.producer(atom)
    if eqn is None or eqn in graph.taken or len(graph.users(atom)) > 1:
        return True
    if eqn.primitive.name in _MOVES:
        return not _is_repeated(graph, atom) and is_stored(graph, eqn.invars[0])
    return not _is_generated(eqn)


def is_transposed(graph: Graph, atom: Atom) -> bool:
    eqn = graph.producer(atom)
    return eqn is not None and eqn.primitive is lax.transpose_p


def stores_gradient(graph: Graph, reader: Equation) -> bool:
    """Whether its input's gradient lies in memory: a call writes it, or an add passes it on."""
    if reader is None or reader in graph.taken:
        return True
    if reader.primitive.name in _MOVES:
        return all(stores_gradient(graph, user) for user in graph.users(reader.outvars[0]))
    is_add = reader.primitive.name == "add" and reader.invars[0].aval == reader.invars[1].aval
    return is_add or not _is_generated(reader)


def is_like_a_parameter(graph: Graph, atom: Atom) -> bool:
    """Whether no layer's result goes into it, which would differ between samples under `vmap`."""
    reached = [atom]
    for var, _ in zip(reached, range(_MOST_FOLLOWED), strict=False):
        if eqn := graph.producer(var):
            name = eqn.primitive.name
            if name.startswith("reduce") or not (name in _BOOKKEEPING or _is_generated(eqn)):
                return False
            reached += eqn.invars
    return len(reached) <= _MOST_FOLLOWED


def past_casts(graph: Graph, var: Var) -> list[Equation]:
    return _readers(graph, var, _MOVES | {"convert_element_type"})


def is_summed(graph: Graph, var: Var) -> bool:
    return any(eqn and eqn.primitive.name == "reduce_sum" for eqn in past_casts(graph, var))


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


def held_back(
    graph: Graph, early: Iterable[Var], fused: Collection[Equation], inputs: Iterable[Atom]
) -> list[Equation] | None:
    """The equations that must wait, if `early` is made only where the last of `fused` stands.

    None if they cannot: one has an effect or may be fused itself, or the fusion's `inputs` need it.
    """
    last, waiting = max(map(graph.position.__getitem__, fused)), list(early)
    needed = {atom for atom in inputs if isinstance(atom, Var)}
    held: set[Equation] = set()
    while waiting and len(held) <= _MOST_FOLLOWED:
        if (var := waiting.pop()) in needed:
            return None
        for user in graph.users(var):
            if user is None or user in held or user in fused or graph.position[user] > last:
                continue
            is_plain = user.primitive.name in _BOOKKEEPING or _is_generated(user)
            if user in graph.taken or user.effects or not is_plain:
                return None
            held.add(user)
            waiting += user.outvars
    return None if waiting else sorted(held, key=graph.position.__getitem__)


def _is_conv(eqn: Equation) -> bool:
    if eqn.primitive in (lax.conv_general_dilated_p, CONVOLUTION.forward_p):
        return True
    is_call = eqn.primitive.name in ("jit", "custom_jvp_call")
    return is_call and any(
        _is_conv(e) for inner in jaxprs_in_params(eqn.params) for e in inner.eqns
    )


def _is_repeated(graph: Graph, atom: Atom) -> bool:
    eqn = graph.producer(atom)
    if eqn and eqn.primitive.name == "broadcast_in_dim":
        return eqn.invars[0].aval.size != atom.aval.size
    return not isinstance(atom, Var)


def _data_across(graph: Graph, eqn: Equation, size: int, onward: bool) -> list[Var]:
    """A residual add ends the way back: it would lead through a whole transformer."""
    if eqn.primitive.name not in _MOVES and not _is_generated(eqn):
        return []
    ends = eqn.outvars if onward else eqn.invars
    data = [end for end in ends if end.aval.size == size and not _is_repeated(graph, end)]
    return [] if eqn.primitive.name == "add" and len(data) > 1 else data


def is_beside_conv(graph: Graph, source: Atom, result: Atom) -> bool:
    """Whether a convolution makes `source` or reads `result`, but for elementwise steps."""
    for start, onward in ((source, False), (result, True)):
        reached = [start]
        for var, _ in zip(reached, range(_MOST_STEPS_TO_A_CONV), strict=False):
            for eqn in filter(None, graph.users(var) if onward else [graph.producer(var)]):
                if _is_conv(eqn) and (not onward or eqn.invars[0] is var):
                    return True
                data = _data_across(graph, eqn, var.aval.size, onward)
                reached += [end for end in data if end not in reached]
    return False
