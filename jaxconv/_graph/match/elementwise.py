"""Finds the activation behind an op: one with a name, or any other chain of elementwise steps.

    y = z + jnp.sin(a * z) ** 2 / a  # `a` has one value for each channel

becomes an `Expression` of z, with `a` as its coefficient.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from jaxconv._graph.match import readers
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.expressions import activation_of, constant
from jaxconv._graph.match.formulas import MOST_STEPS, Translator, Untranslatable, expression_of
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._stages.activations import AnyActivation
from jaxconv._stages.expression import COEFFICIENTS, CONSTANT, Formula


class Activated(NamedTuple):
    chain: Chain  # behind the activation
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
    chain: Chain, axes: Collection[int]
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
    waiting = set(graph.users(chain.var))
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
    *_, longest = None, *_closed_chains(chain, coefficient_axes)
    if longest is None:
        return found
    end, formula, coefficients = longest
    # Where XLA runs a kernel behind it anyway, the steps cost nothing there.
    is_stored = not readers.xla_absorbs(chain.graph, end.in_16_bits(onward=True).var)
    is_new = len(end.eqns) > len(found.chain.past_idle(onward=True).eqns) and not _is_affine(
        formula
    )
    expression = expression_of(formula) if is_stored and is_new else None
    return Activated(end, expression, coefficients) if expression else found
