"""A jaxpr as a graph, in which a pattern may reach into small calls."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import DropVar, Literal, Var
from jax.interpreters import partial_eval

from jaxconv._graph.internals import name_of, params_of
from jaxconv._graph.match.identities import is_identity
from jaxconv._graph.match.jaxprs import Atom, Equation, equations_in, opened
from jaxconv._norm.rules import NORM

# Functions up to this size, as `jnp.pad` and `jax.nn.silu` are, may hold part of a pattern.
_MOST_INLINED_EQUATIONS = 16
# With one of these, as norms and some pads have, they may be three times as large.
_OF_LONG_PATTERNS = ("rsqrt", "sqrt", "reduce_sum", "concatenate")


def _is_norm(eqn: Equation) -> bool:
    """Whether it is jaxconv's norm with its derivative rule."""
    return name_of(eqn) == "custom_jvp_call" and any(
        inner.primitive is NORM.forward_p for inner in equations_in(eqn)
    )


def _gains_by_compiling(eqn: Equation) -> bool:
    inner = list(equations_in(eqn))
    is_light = name_of(eqn) in ("jit", "custom_jvp_call") or not inner
    is_conv = eqn.primitive is jax.lax.conv_general_dilated_p
    return is_conv or not is_light or any(map(_gains_by_compiling, inner))


def _body_to_inline(eqn: Equation, is_eager: bool) -> Any:
    if _is_norm(eqn):  # Fusing it adds the rule and the check for NaN again.
        body = opened(params_of(eqn)["call_jaxpr"])
        return partial_eval.dce_jaxpr(body, [True] * len(eqn.outvars), True)[0]
    if is_identity(eqn):
        return params_of(eqn)["call_jaxpr"]
    if eqn.primitive.name != "jit":
        return None
    p, body = eqn.params, eqn.params["jaxpr"]
    placed = any(
        isinstance(s, jax.sharding.Sharding) for s in p["in_shardings"] + p["out_shardings"]
    )
    asks = (
        any(p["in_layouts"] + p["out_layouts"] + p["donated_invars"]) or p["compiler_options_kvs"]
    )
    if placed or asks or body.consts or body.effects or not eqn.outvars:
        return None
    if any(map(_is_norm, body.eqns)):
        return body
    may_be_long = not is_eager and any(e.primitive.name in _OF_LONG_PATTERNS for e in body.eqns)
    is_small = len(body.eqns) <= _MOST_INLINED_EQUATIONS * (3 if may_be_long else 1)
    return body if is_small and not (is_eager and _gains_by_compiling(eqn)) else None


class Builder:
    """Copies equations to a list, with new variables."""

    def __init__(self, eqns: list[Equation] | None = None) -> None:
        self.eqns = [] if eqns is None else eqns
        self._atoms: dict[Var, Atom] = {}

    def read(self, atoms: Iterable[Atom]) -> list[Atom]:
        return [a if isinstance(a, Literal) else self._atoms.get(a, a) for a in atoms]

    def add(self, eqn: Equation, body_of: Any = lambda eqn: None) -> None:
        """In its place, the equations of `body_of(eqn)` if there is one, and so on within them."""
        if body := body_of(eqn):
            return self.inline(body, eqn.invars, eqn.outvars, eqn, body_of)
        outvars = [v if isinstance(v, DropVar) else Var(v.aval) for v in eqn.outvars]
        self.eqns.append(eqn.replace(invars=self.read(eqn.invars), outvars=outvars))
        self._atoms.update(zip(eqn.outvars, outvars, strict=True))

    def inline(
        self,
        body: Any,
        inputs: Sequence[Atom],
        outputs: Sequence[Var],
        caller: Equation,
        body_of: Any = lambda eqn: None,
    ) -> None:
        """`body` has no constants."""
        inner = Builder(self.eqns)
        inner._atoms.update(zip(opened(body).invars, self.read(inputs), strict=True))
        for eqn in body.eqns:
            names = caller.source_info.name_stack + eqn.source_info.name_stack
            inner.add(
                eqn.replace(source_info=caller.source_info.replace(name_stack=names)), body_of
            )
        self._atoms.update(zip(outputs, inner.read(opened(body).outvars), strict=True))


class Graph:
    """A jaxpr with its small calls inlined, and with each variable's producer and users."""

    def __init__(self, jaxpr: Any, is_eager: bool = False) -> None:
        """`is_eager` says that nothing will compile the jaxpr as a whole."""
        builder = Builder()
        for eqn in jaxpr.eqns:
            builder.add(eqn, lambda eqn: _body_to_inline(eqn, is_eager))
        self.eqns, self.outvars = builder.eqns, builder.read(opened(jaxpr).outvars)
        self.is_eager = is_eager
        self.position = {eqn: index for index, eqn in enumerate(self.eqns)}
        self.taken: set[Equation] = set()  # by a node; only program.py adds to it
        self.read: set[Var] = set()  # by such calls, perhaps in place of a cast that others read
        self._producers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self._users: dict[Var, list[Equation | None]] = collections.defaultdict(list)
        for user, atoms in [*((eqn, eqn.invars) for eqn in self.eqns), (None, self.outvars)]:
            for atom in atoms:
                if isinstance(atom, Var):
                    self._users[atom].append(user)

    def producer(self, atom: Atom) -> Equation | None:
        return self._producers.get(atom) if isinstance(atom, Var) else None

    def users(self, var: Var) -> list[Equation | None]:
        """One for each use. None stands for a use as the jaxpr's result."""
        return self._users[var]
