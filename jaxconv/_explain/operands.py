"""Follows the layers' operands back, to the copies of their inputs and to their kernels' makers."""

from typing import Any

import jax
from jax.extend.core import Var

from jaxconv._conv.rules import CONVOLUTION
from jaxconv._explain.calls import BACKWARD, FORWARD
from jaxconv._explain.nest import Nest
from jaxconv._graph.internals import name_of
from jaxconv._graph.match.jaxprs import Atom, Equation, is_backward
from jaxconv._neighbours.rules import FUSED

_VIEWS = {"reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type", "name"}
_PRODUCTS = {
    jax.lax.conv_general_dilated_p,
    jax.lax.dot_general_p,
    CONVOLUTION.forward_p,
    FUSED.forward_p,
}


def _cut_from(graph: Nest, atom: Atom) -> Atom:
    """What it is an edge of, as `jnp.pad` cuts one."""
    eqn: Equation = graph.producer(atom)
    if eqn is None or name_of(eqn) not in {*_VIEWS, "slice", "rev", "tile"}:
        return None
    return eqn.invars[0] if name_of(eqn) == "slice" else _cut_from(graph, eqn.invars[0])


def _copy_of(graph: Nest, eqn: Equation) -> str | None:
    name = name_of(eqn)
    if name == "broadcast_in_dim":
        before, after = eqn.invars[0].aval, eqn.outvars[0].aval
        return "upsampling" if before.ndim > 1 and before.size != after.size else None
    if name == "concatenate":
        sources = {id(_cut_from(graph, atom)) for atom in eqn.invars}
        return "concatenation" if sources.isdisjoint(map(id, eqn.invars)) else "pad"
    if name == "pad":
        return name if any(map(any, eqn.params["padding_config"])) else None
    return name if name == "gather" else None


def _variables(atoms: list[Any]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def _matching(these: list[Any], those: list[Any], among: set[Var]) -> set[Var]:
    """A call's operands and its body's line up at their ends."""
    pairs = zip(reversed(these), reversed(those), strict=False)
    return _variables([that for this, that in pairs if isinstance(this, Var) and this in among])


class Operands:
    def __init__(self, graph: Nest) -> None:
        self.copies: dict[Equation, str] = {}  # with what to call each
        self.kernel_makers: set[Equation] = set()
        self._visit(graph, set(), set())

    def _visit(self, graph: Nest, inputs: set[Var], kernels: set[Var]) -> None:
        """The sets gain the variables that become a layer's input, and a convolution's kernel."""
        for eqn in reversed(graph.eqns):
            if is_backward(str(eqn.source_info.name_stack)) or eqn.primitive in BACKWARD:
                continue
            for body in graph.bodies[eqn]:
                inner = [_matching(eqn.outvars, body.outvars, outer) for outer in (inputs, kernels)]
                self._visit(body, *inner)
                for outer, own in zip((inputs, kernels), inner, strict=True):
                    outer |= _matching(body.invars, eqn.invars, own)
            is_step = eqn.primitive not in _PRODUCTS and not graph.bodies[eqn]
            if is_step and not kernels.isdisjoint(eqn.outvars):
                self.kernel_makers.add(eqn)
                kernels |= _variables(eqn.invars)
            if eqn.primitive in FORWARD or eqn.primitive is jax.lax.conv_general_dilated_p:
                inputs |= _variables(eqn.invars[:1])
                kernels |= _variables(eqn.invars[1 : 1 + (eqn.primitive in _PRODUCTS)])
            elif not inputs.isdisjoint(eqn.outvars):
                if copy := _copy_of(graph, eqn):
                    self.copies[eqn] = copy
                elif name_of(eqn) in (*_VIEWS, "pad"):
                    inputs |= _variables(eqn.invars[:1])
