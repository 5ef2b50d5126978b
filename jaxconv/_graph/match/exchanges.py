"""Finds the axes of a mesh along which a written-out norm exchanges its sums."""

from collections.abc import Hashable

from jaxconv._graph.match import algebra, strides
from jaxconv._graph.match.algebra import Formula
from jaxconv._graph.match.jaxprs import Equation

_REARRANGING = strides.MOVES | {"convert_element_type", "stack", "concatenate"}


def _is_linear(formula: Formula, eqn: Equation) -> bool:
    if eqn not in formula.eqns:
        return False
    name = eqn.primitive.name
    factors = {"mul": eqn.invars, "div": eqn.invars[1:]}.get(name, ())
    is_scaling = any(formula.of(atom).keys() == {algebra.ONE} for atom in factors)
    return is_scaling or name in _REARRANGING or algebra.is_sum(eqn)


def axis_names(formula: Formula) -> tuple[Hashable, ...] | None:
    """None unless it uses no sum before the exchange, and exchanges only sums, all alike."""
    exchanges = {eqn for eqn in formula.eqns if algebra.devices_of(eqn) > 1}
    if not exchanges:
        return ()
    local = [eqn for eqn in formula.eqns if algebra.is_sum(eqn)]
    reached = set()
    for eqn in local:
        for user in formula.graph.users(eqn.outvars[0]):
            if user in exchanges:
                reached.add(user)
            elif not _is_linear(formula, user):
                return None
            elif user not in local:
                local.append(user)
    first, *others = {tuple(eqn.params["axes"]) for eqn in exchanges}
    return first if reached == exchanges and not others else None
