"""Finds the activation beside an op: one with a name, or any other chain of elementwise steps.

    y = z + jnp.sin(a * z) ** 2 / a  # `a` has one value for each channel

becomes an `Expression` of z, with `a` as its coefficient.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from jaxconv._arrays import KERNEL_DTYPES
from jaxconv._graph.match import readers
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.expressions import activation_of, constant
from jaxconv._graph.match.formulas import MOST_STEPS, Translator, Untranslatable, expression_of
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._stages import prologue
from jaxconv._stages.activations import AnyActivation
from jaxconv._stages.expression import COEFFICIENTS, CONSTANT, Formula


class Side(NamedTuple):
    """What is fused before an op, or after it."""

    chain: Chain
    steps: list[tuple[str, Operand]]  # each names the input that an operand goes into
    activation: AnyActivation = None


class Activated(NamedTuple):
    chain: Chain  # on the activation's far side
    activation: AnyActivation = None
    coefficients: tuple[Operand, ...] = ()


def _is_affine(formula: Formula) -> bool:
    varying = {0}
    for value, (operation, operands) in enumerate(formula.steps, formula.inputs):
        reads = [operation != CONSTANT and i in varying for i in operands]
        scales = (operation == "mul" and not all(reads)) or (operation == "div" and not reads[1])
        if any(reads) and not scales and operation not in ("add", "sub", "neg"):
            return False
        varying.update([value] * any(reads))
    return True


def _closed_chains(
    chain: Chain, axes: Collection[int], users: Collection[Equation]
) -> Iterator[tuple[Chain, Formula, tuple[Operand, ...]]]:
    """Ever longer ones, each with one result. Nothing else reads a value before that."""
    graph, shape = chain.graph, chain.var.aval.shape
    translator, values = Translator(1 + len(COEFFICIENTS)), {chain.var: 0}
    coefficients: dict[Operand, int] = {}

    def read(atom: Atom) -> int:
        if isinstance(atom, Var) and atom in values:
            return values[atom]
        if (known := constant(graph, atom)) is not None:
            return translator.constant(known)
        operand = chain.operand(atom, axes)
        if (
            operand is None
            or not isinstance(operand.atom, Var)
            or not jnp.issubdtype(atom.aval.dtype, jnp.floating)
        ):
            raise Untranslatable
        if coefficients.setdefault(operand, 1 + len(coefficients)) > len(COEFFICIENTS):
            raise Untranslatable
        return coefficients[operand]

    eqns: list[Equation] = []
    waiting = set(users)
    while waiting and None not in waiting and len(eqns) < MOST_STEPS:
        eqn = min(filter(None, waiting), key=graph.position.__getitem__)
        if eqn in graph.taken or [getattr(var.aval, "shape", None) for var in eqn.outvars] != [
            shape
        ]:
            return
        try:
            (values[result := eqn.outvars[0]],) = translator.equation(
                eqn, list(map(read, eqn.invars))
            )
        except Untranslatable:
            return
        eqns.append(eqn)
        waiting.remove(eqn)
        if not waiting and jnp.issubdtype(result.aval.dtype, jnp.floating):
            formula = translator.formula([values[result]], 1 + len(coefficients))
            yield (
                dataclasses.replace(chain, var=result, eqns=(*chain.eqns, *eqns)),
                formula,
                tuple(coefficients),
            )
        waiting.update(graph.users(result))


def _as_expression(
    chain: Chain, formula: Formula, coefficients: tuple[Operand, ...]
) -> Activated | None:
    if _is_affine(formula) or not (expression := expression_of(formula)):
        return None
    pairs = zip(coefficients, expression.has_gradient, strict=True)
    return Activated(chain, expression, tuple(c._replace(has_gradient=has) for c, has in pairs))


def behind(start: Chain, coefficient_axes: Collection[int] | None) -> Activated:
    """With None for the axes along which a coefficient may vary, it finds only named ones."""
    chain = start.past_idle(onward=True)
    name, eqns = activation_of(chain.graph, chain.var, chain.graph.users(chain.var))
    found = Activated(start)
    if name:
        found = Activated(
            dataclasses.replace(chain, var=eqns[-1].outvars[0], eqns=(*chain.eqns, *eqns)), name
        )
    if coefficient_axes is None or chain.has_names or chain.dtype.itemsize > 4:
        return found
    *_, longest = None, *_closed_chains(chain, coefficient_axes, chain.graph.users(chain.var))
    if longest is None:
        return found
    end = longest[0]
    # Where XLA runs a kernel behind it anyway, the steps cost nothing there.
    is_stored = not readers.xla_absorbs(chain.graph, end.in_16_bits(onward=True).var)
    is_new = len(end.eqns) > len(found.chain.past_idle(onward=True).eqns)
    return (_as_expression(*longest) if is_stored and is_new else None) or found


def _cones(end: Chain) -> Iterator[tuple[Var, list[Equation]]]:
    """Ever earlier floats that `end` follows from alone, by steps that nothing else reads."""
    graph, shape = end.graph, end.var.aval.shape
    eqns: list[Equation] = []
    waiting = {end.var}
    while waiting and len(eqns) < MOST_STEPS:
        var = max(waiting, key=lambda var: graph.position.get(graph.producer(var), -1))
        eqn, users = graph.producer(var), graph.users(var)
        is_own = set(users) <= set(eqns) if eqns else len(users) == 1
        if eqn is None or eqn in graph.taken or not is_own or len(eqn.outvars) > 1:
            return
        eqns.append(eqn)
        waiting.remove(var)
        data = (atom for atom in eqn.invars if getattr(atom.aval, "shape", None) == shape)
        waiting.update(
            a for a in data if not readers.is_repeated(graph, a) and constant(graph, a) is None
        )
        if len(waiting) == 1 and (root := next(iter(waiting))).aval.dtype in KERNEL_DTYPES:
            yield root, list(eqns)


def _between(
    start: Chain, end: Var, eqns: list[Equation], axes: Collection[int] | None
) -> Activated:
    """`eqns` lead from the chain's variable to `end`."""
    users = [user for user in start.graph.users(start.var) if user in eqns]
    name, named = activation_of(start.graph, start.var, users)
    if name and named[-1].outvars[0] is end:
        return Activated(start, name)
    for chain, formula, coefficients in _closed_chains(start, axes, users) if axes else ():
        if chain.var is end and (found := _as_expression(start, formula, coefficients)):
            return found
    return Activated(start)


def _longest_before(end: Chain, coefficient_axes: Collection[int] | None) -> Activated:
    """The longest, but for a first step that only adds or casts. Others may read its input too."""
    found = Activated(end)
    for root, eqns in _cones(end) if isinstance(end.var, Var) else ():
        only_adds = eqns[-1].primitive.name in ("add", "convert_element_type")
        if found.activation and only_adds and eqns[-1].outvars[0] is found.chain.var:
            continue
        start = dataclasses.replace(end, var=root, eqns=(*end.eqns, *eqns))
        longer = _between(start, end.var, eqns, coefficient_axes)
        if not longer.activation and found.activation:
            break
        found = longer if longer.activation else found
    return found


def before(end: Chain, axes: Collection[int], takes_expression: bool) -> Side:
    """A prologue, whose parameters vary along `axes` at most. Its chain goes past any bias."""
    chain, activation, coefficients = _longest_before(end, axes if takes_expression else None)
    steps = list(zip(prologue.parameters_of(activation), coefficients, strict=True))
    if activation and (biased := chain.past("add", False, axes)):
        chain = biased[0]
        steps.append(("input_bias", biased[1]))
    return Side(chain.in_16_bits(onward=False), steps, activation)
