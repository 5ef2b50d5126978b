"""Takes jaxprs apart and puts them together, alike in every supported version of JAX."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, Literal, Var

from jaxconv._conv import api as conv_api
from jaxconv._norm import api as norm_api
from jaxconv._norm.rules import GROUP_NORM

# JAX annotates their types as abstract values, which have no shape.
Atom = Any  # a Var or a Literal
Equation = Any

# Functions up to this size, as `jnp.pad` and `jax.nn.silu` are, may hold part of a pattern.
_MOST_INLINED_EQUATIONS = 16


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def opened(jaxpr: Any) -> Any:
    """Before JAX 0.11, a closed jaxpr wraps an open one."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_equations(jaxpr: Any, eqns: Sequence[Equation], outvars: Sequence[Atom]) -> Any:
    new = opened(jaxpr).replace(eqns=list(eqns), outvars=list(outvars))
    return new if isinstance(jaxpr, Jaxpr) else jaxpr.replace(jaxpr=new)


def evaluate(closed: Any, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(opened(closed), closed.consts, *args)


def as_function(eqn: Equation) -> Callable[..., Any]:
    return lambda *args: eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))


def trace(function: Callable[..., Any], atoms: Iterable[Atom], like: Equation) -> Any:
    """On the types of `atoms`, under the mesh that `like` was traced under."""
    with like.ctx.manager:
        return jax.make_jaxpr(function)(*(atom.aval for atom in atoms))


def within(eqn: Equation, action: Callable[[], Any]) -> Any:
    """Runs `action` where it can trace as the body of `eqn` was traced."""
    if eqn.primitive.name != "shard_map":
        return action()
    p, results = eqn.params, []
    mapped = jax.shard_map(
        lambda: results.append(action()),
        mesh=p["mesh"],
        in_specs=(),
        out_specs=jax.P(),
        axis_names=p["newly_manual_axes"],
        check_vma=p["check_vma"],
    )
    trace(mapped, (), eqn)
    return results[0]


def _is_jit_from(eqn: Equation, module: Any) -> bool:
    return eqn.primitive.name == "jit" and module.__file__ in (
        opened(eqn.params["jaxpr"]).debug_info.func_src_info or ""
    )


def is_our_conv(eqn: Equation) -> bool:
    return _is_jit_from(eqn, conv_api)


def _body_to_inline(eqn: Equation) -> Any:
    if eqn.primitive.name == "custom_jvp_call":  # Fusing a group norm wraps it again.
        body = eqn.params["call_jaxpr"]
        return body if any(e.primitive is GROUP_NORM.forward_p for e in body.eqns) else None
    if eqn.primitive.name != "jit" or is_our_conv(eqn):
        return None
    p, body = eqn.params, eqn.params["jaxpr"]
    placed = any(
        isinstance(s, jax.sharding.Sharding) for s in p["in_shardings"] + p["out_shardings"]
    )
    asks = (
        any(p["in_layouts"] + p["out_layouts"] + p["donated_invars"]) or p["compiler_options_kvs"]
    )
    if placed or asks or body.consts or body.effects:
        return None
    return (
        body if len(body.eqns) <= _MOST_INLINED_EQUATIONS or _is_jit_from(eqn, norm_api) else None
    )


class Builder:
    """Copies equations to a list, with new variables."""

    def __init__(self, inline_calls: bool, eqns: list[Equation] | None = None) -> None:
        self.eqns = [] if eqns is None else eqns
        self._inline_calls = inline_calls
        self._atoms: dict[Var, Atom] = {}

    def read(self, atoms: Iterable[Atom]) -> list[Atom]:
        return [a if isinstance(a, Literal) else self._atoms.get(a, a) for a in atoms]

    def add(self, eqn: Equation) -> None:
        if self._inline_calls and (body := _body_to_inline(eqn)):
            return self.inline(body, eqn.invars, eqn.outvars, eqn)
        outvars = [v if isinstance(v, DropVar) else Var(v.aval) for v in eqn.outvars]
        self.eqns.append(eqn.replace(invars=self.read(eqn.invars), outvars=outvars))
        self._atoms.update(zip(eqn.outvars, outvars, strict=True))

    def inline(
        self, body: Any, inputs: Sequence[Atom], outputs: Sequence[Var], caller: Equation
    ) -> None:
        """`body` has no constants."""
        inner = Builder(self._inline_calls, self.eqns)
        inner._atoms.update(zip(opened(body).invars, self.read(inputs), strict=True))
        for eqn in body.eqns:
            names = caller.source_info.name_stack + eqn.source_info.name_stack
            inner.add(eqn.replace(source_info=caller.source_info.replace(name_stack=names)))
        self._atoms.update(zip(outputs, inner.read(opened(body).outvars), strict=True))


class Graph:
    """A jaxpr with its small calls inlined, and with each variable's producer and users."""

    def __init__(self, jaxpr: Any) -> None:
        builder = Builder(inline_calls=True)
        for eqn in jaxpr.eqns:
            builder.add(eqn)
        self.eqns, self.outvars = builder.eqns, builder.read(opened(jaxpr).outvars)
        self.position = {eqn: index for index, eqn in enumerate(self.eqns)}
        self.taken: set[Equation] = set()  # by a fusion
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
