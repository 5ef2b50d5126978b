"""Recognises constants and activations by what they compute, whatever their names."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxconv._arrays import KERNEL_DTYPES
from jaxconv._core.contexts import own_settings
from jaxconv._graph.internals import jvp_jaxpr_of, name_of, params_of
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation, as_traced, opened
from jaxconv._sharding.types import spec_of
from jaxconv._stages.activations import ACTIVATIONS, Activation, activate

# A tree of operations on named leaves and scalars; None if it depends on anything else.
Expression = Hashable

_SPREADING = ("broadcast_in_dim", "convert_element_type", "pvary", "reshard")
_COMMUTATIVE = ("add", "mul", "max", "min", "and")
_OTHERS = frozenset(
    """
    abs div eq erfc exp expm1 ge gt integer_pow log1p logistic lt ne neg select_n sub tanh
    """.split()  # noqa: SIM905
)
_MOST_EQUATIONS = 10  # GELU has eight.
_MOST_IN_A_RULE = 64  # Softplus has the longest.
_MOST_NODES = 256  # of its tree, which doubles with each value that is used twice


def constant(graph: Graph, atom: Atom) -> float | None:
    """The value of all of an array's elements, if the jaxpr fixes one."""
    dtypes = []  # that it is cast to, the last first
    for _ in range(_MOST_EQUATIONS):
        eqn = graph.producer(atom)
        if eqn is None or eqn.primitive.name not in _SPREADING:
            break
        dtypes += [atom.aval.dtype] * (eqn.primitive.name == "convert_element_type")
        atom = eqn.invars[0]
    if not isinstance(atom, Literal) or np.ndim(atom.val) or np.iscomplexobj(atom.val):
        return None
    value = float(atom.val)
    for dtype in reversed(dtypes):
        if value and not jax.numpy.issubdtype(dtype, np.floating):
            return None
        with np.errstate(over="ignore"):
            value = value and float(np.asarray(value).astype(dtype))
    return value


def _keeps_its_split(eqn: Equation) -> bool:
    return spec_of(eqn.invars[0].aval) == spec_of(eqn.outvars[0].aval)


def _apply(eqn: Equation, operands: list[Expression]) -> Expression:
    name = name_of(eqn)
    if None in operands or len(eqn.outvars) != 1:
        return None
    if name == "copy" or (name == "reshard" and _keeps_its_split(eqn)):
        return operands[0]
    if name == "custom_jvp_call":
        first, *constants = operands
        if not all(isinstance(operand, float) for operand in constants):
            return None
        if first == "z":
            return _result(params_of(eqn)["call_jaxpr"], *operands)
        rule = _custom_rule(eqn, constants)
        return rule and (rule, first)
    if name not in _COMMUTATIVE and name not in _OTHERS:
        return None
    params = [(key, value) for key, value in eqn.params.items() if value is not None]
    return (name, *params, *(sorted(operands, key=repr) if name in _COMMUTATIVE else operands))


def _result(jaxpr: Any, *leaves: Expression) -> Expression:
    graph, nodes = Graph(jaxpr), itertools.count()

    def of(atom: Atom) -> Expression:
        if next(nodes) > _MOST_NODES:
            return None
        eqn = graph.producer(atom)
        if (value := constant(graph, atom)) is not None or isinstance(atom, Literal):
            return value
        if eqn is None:
            return dict(zip(opened(jaxpr).invars, leaves, strict=True)).get(atom)
        return _apply(eqn, list(map(of, eqn.invars)))

    if len(graph.eqns) > _MOST_IN_A_RULE or jaxpr.effects:
        return None
    first, *others = map(of, graph.outvars)
    return (first, *others) if others else first


def _custom_rule(eqn: Equation, constants: list[Any]) -> Expression:
    """ReLU is `maximum(x, 0)` with another derivative at 0, so the rule is compared too."""
    value = _result(params_of(eqn)["call_jaxpr"], "x", *constants)
    if not isinstance(value, tuple) or value[0] not in ("max", "min", "select_n"):
        return None  # Only a clamp's rule or softplus's is worth tracing.

    with as_traced(eqn), own_settings():
        jvp = jvp_jaxpr_of(eqn)
    tangents = [f"d{index}" for index in range(len(eqn.invars))]
    # Under other names, a rule's call of its own function counts by its value alone.
    rule = None if jvp is None else _result(jvp, "z", *constants, *tangents)
    return ("custom", value, rule) if isinstance(rule, tuple) and None not in rule else None


@functools.cache
def _expression(activation: Activation, dtype: np.dtype) -> Expression:
    x = jax.ShapeDtypeStruct((2,), dtype)
    return _result(jax.make_jaxpr(functools.partial(activate, activation))(x), "x")


def _named(expression: Any, dtype: np.dtype, constants: set[float]) -> Activation:
    slopes = (c for c in constants if math.isfinite(c) and expression[0] == "select_n")
    candidates: list[Any] = [*ACTIVATIONS, *(("leaky_relu", slope) for slope in slopes)]
    return next((one for one in candidates if _expression(one, dtype) == expression), None)


def activation_of(
    graph: Graph, x: Atom, users: Iterable[Equation]
) -> tuple[Activation, list[Equation]]:
    """The activation that these uses of `x` are all part of, if any, and its equations in order."""
    if x.aval.dtype not in KERNEL_DTYPES:
        return None, []
    known: dict[Var, Expression] = {x: "x"}
    eqns: list[Equation] = []
    constants: set[float] = set()
    waiting = set(users)
    while waiting and None not in waiting and len(eqns) < _MOST_EQUATIONS:
        eqn = min(filter(None, waiting), key=graph.position.__getitem__)
        operands = [
            known[a] if isinstance(a, Var) and a in known else constant(graph, a)
            for a in eqn.invars
        ]
        expression = None if eqn in graph.taken else _apply(eqn, operands)
        if expression is None or eqn.outvars[0].aval.shape != x.aval.shape:
            break
        eqns.append(eqn)
        waiting.remove(eqn)
        constants.update(operand for operand in operands if isinstance(operand, float))
        if not waiting and (name := _named(expression, x.aval.dtype, constants)):
            return name, eqns
        known[eqn.outvars[0]] = expression
        waiting.update(graph.users(eqn.outvars[0]))
    return None, []


def is_maximum_with_zero(graph: Graph, eqn: Equation, x: Atom) -> bool:
    """It has ReLU's values, and half its derivative at 0."""
    is_maximum = eqn.primitive.name == "max" and eqn.outvars[0].aval == x.aval
    return is_maximum and 0 in (constant(graph, atom) for atom in eqn.invars)
