"""What becomes of a value in the code that is left to XLA."""

from collections.abc import Collection, Iterable

from jax import lax
from jax.extend.core import Var

from jaxconv._conv.rules import CONVOLUTION
from jaxconv._graph.internals import name_of
from jaxconv._graph.match.algebra import devices_of
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation, equations_in
from jaxconv._neighbours.rules import FUSED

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
_BOOKKEEPING = _MOVES.union(
    ("pvary", "reshard", "sharding_constraint", "scatter", "psum", "psum_invariant")
)
_MOST_FOLLOWED = 64  # values, which keeps tracing linear
_MOST_STEPS_TO_A_CONV = 16  # for an activation, a residual and some casts


def _is_generated(eqn: Equation) -> bool:
    if name_of(eqn) in ("jit", "custom_jvp_call"):
        return all(name_of(e) in _MOVES or _is_generated(e) for e in equations_in(eqn))
    return eqn.primitive.name in _GENERATED


def _readers(graph: Graph, var: Var, through: frozenset[str] = _MOVES) -> list[Equation]:
    """None stands for a reader that needs the value in memory: a fused call, or the caller."""
    found: list[Equation] = []
    waiting = [var]
    for moved, _ in zip(waiting, range(_MOST_FOLLOWED), strict=False):
        for user in graph.users(moved):
            if user is None or user in graph.taken:
                found.append(None)
            elif name_of(user) in through:
                waiting.append(user.outvars[0])
            else:
                found.append(user)
    return found + [None] * (len(waiting) > _MOST_FOLLOWED)


def xla_absorbs(graph: Graph, var: Var) -> bool:
    """Whether an elementwise step that makes `var` would cost XLA no pass over memory."""
    return all(reader and _is_generated(reader) for reader in _readers(graph, var))


def is_stored(graph: Graph, atom: Atom, kernel: Collection[Equation] = ()) -> bool:
    """Whether XLA would not make `atom` inside the kernel that reads it, which has those steps."""
    for _ in range(_MOST_FOLLOWED):
        eqn = graph.producer(atom)
        users = graph.users(atom) if eqn else []
        is_shared = len(users) > 1 and not set(users) <= set(kernel)
        if eqn is None or eqn in graph.taken or is_shared:
            return True
        if name_of(eqn) not in _MOVES or is_repeated(graph, atom):
            return name_of(eqn) not in _MOVES and not _is_generated(eqn)
        atom = eqn.invars[0]
    return True


def is_transposed(graph: Graph, atom: Atom) -> bool:
    eqn = graph.producer(atom)
    return eqn is not None and eqn.primitive is lax.transpose_p


def stores_gradient(graph: Graph, reader: Equation) -> bool:
    """Whether its input's gradient lies in memory: a call writes it, or an add passes it on."""
    is_move = reader and reader not in graph.taken and name_of(reader) in _MOVES

    def stores(eqn: Equation) -> bool:
        if eqn is None or eqn in graph.taken:
            return True
        is_add = eqn.primitive.name == "add" and eqn.invars[0].aval == eqn.invars[1].aval
        return is_add or not _is_generated(eqn)

    return all(map(stores, _readers(graph, reader.outvars[0]) if is_move else [reader]))


def is_summed(graph: Graph, var: Var) -> bool:
    found = _readers(graph, var, _MOVES | {"convert_element_type"})
    return any(eqn and eqn.primitive.name == "reduce_sum" for eqn in found)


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
            is_plain = name_of(user) in _BOOKKEEPING or _is_generated(user)
            has_effect = user.effects and not devices_of(user)
            if user in graph.taken or has_effect or not is_plain:
                return None
            held.add(user)
            waiting += user.outvars
    return None if waiting else sorted(held, key=graph.position.__getitem__)


def _is_conv(eqn: Equation) -> bool:
    if eqn.primitive in (lax.conv_general_dilated_p, CONVOLUTION.forward_p, FUSED.forward_p):
        return True
    return name_of(eqn) in ("jit", "custom_jvp_call") and any(map(_is_conv, equations_in(eqn)))


def is_repeated(graph: Graph, atom: Atom) -> bool:
    eqn = graph.producer(atom)
    if eqn and eqn.primitive.name == "broadcast_in_dim":
        return eqn.invars[0].aval.size != atom.aval.size
    return not isinstance(atom, Var)


def _data_across(graph: Graph, eqn: Equation, size: int, onward: bool) -> list[Var]:
    """A residual add ends the way back: it would lead through a whole transformer."""
    if onward and name_of(eqn) in ("concatenate", "pad", "sharding_constraint"):
        return eqn.outvars
    if name_of(eqn) not in _MOVES and not _is_generated(eqn):
        return []
    ends = eqn.outvars if onward else eqn.invars
    data = [end for end in ends if end.aval.size == size and not is_repeated(graph, end)]
    return [] if eqn.primitive.name == "add" and len(data) > 1 else data


def _reaches_conv(graph: Graph, start: Atom, onward: bool) -> bool:
    reached = [start]
    for var, _ in zip(reached, range(_MOST_STEPS_TO_A_CONV), strict=False):
        for eqn in filter(None, graph.users(var) if onward else [graph.producer(var)]):
            if _is_conv(eqn) and (not onward or eqn.invars[0] is var):
                return True
            data = _data_across(graph, eqn, var.aval.size, onward)
            reached += [end for end in data if end not in reached]
    return False


def is_beside_conv(graph: Graph, source: Atom, result: Atom) -> bool:
    """Whether a convolution makes `source` or reads `result`, but for elementwise steps."""
    return _reaches_conv(graph, source, onward=False) or _reaches_conv(graph, result, onward=True)


def is_kernel(graph: Graph, var: Var) -> bool:
    """For an array that is not beside a convolution: whether only those read it, but for casts."""
    found = _readers(graph, var, _MOVES | {"convert_element_type"})
    return bool(found) and all(eqn and _is_conv(eqn) for eqn in found)


def is_copied(graph: Graph, part: Atom) -> bool:
    """Whether a concatenation costs it a pass: it is stored, or an epilogue could store it."""
    return is_stored(graph, part) or _reaches_conv(graph, part, onward=False)
