"""Follows an op's input or output through a graph, as long as nothing else uses it.

On the way it may be transposed, or gain and lose axes of size 1, as it does under `vmap`.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxconv._core.problem import Activation, Shape
from jaxconv._core.sharding import spec_of
from jaxconv._graph.expressions import activation_of
from jaxconv._graph.jaxprs import Atom, Equation, Graph


class View(NamedTuple):
    """How a variable's axes lie to the op's."""

    axes: tuple[int | None, ...]  # the op's axis for each of its own; None for a size of 1
    op_rank: int

    @classmethod
    def of(cls, shape: Shape, order: Sequence[int], op_rank: int) -> "View":
        """`order` has the op's axes that are longer than 1."""
        remaining = iter(order)
        return cls(tuple(None if size == 1 else next(remaining) for size in shape), op_rank)

    @property
    def order(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def _units(self) -> tuple[list[int], list[int]]:
        own = [i for i, axis in enumerate(self.axes) if axis is None]
        return own, [axis for axis in range(self.op_rank) if axis not in self.axes]

    def to_op(self, array: jax.Array) -> jax.Array:
        own, ops = self._units()
        if list(self.axes) == [None if i in ops else i for i in range(self.op_rank)]:
            return array
        return lax.expand_dims(lax.squeeze(array, own).transpose(np.argsort(self.order)), ops)

    def from_op(self, array: jax.Array) -> jax.Array:
        own, ops = self._units()
        ranks = [sorted(self.order).index(axis) for axis in self.order]
        return lax.expand_dims(lax.transpose(lax.squeeze(array, ops), ranks), own)


class Operand(NamedTuple):
    """What a trail is added to or multiplied by, from before any broadcast."""

    atom: Atom
    positions: tuple[int, ...]  # of its axes, among the trail's
    view: View

    @property
    def op_axes(self) -> set[int | None]:
        """Those along which it varies."""
        sizes = zip(self.positions, self.atom.aval.shape, strict=True)
        return {self.view.axes[position] for position, size in sizes if size != 1}

    def to_op(self, array: jax.Array) -> jax.Array:
        missing = [i for i in range(len(self.view.axes)) if i not in self.positions]
        return self.view.to_op(lax.expand_dims(array, missing))


def _permutation(eqn: Equation) -> Sequence[int] | None:
    """Of a transpose. It is empty for other equations that move no data, and None for the rest."""
    name = eqn.primitive.name
    if name == "transpose":
        return eqn.params["permutation"]
    if name not in ("squeeze", "reshape", "broadcast_in_dim", "copy"):
        return None
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    if axes != sorted(axes) or (name == "reshape" and eqn.params["dimensions"] is not None):
        return None
    before, after = (
        [axis for axis in zip(v.aval.shape, spec_of(v.aval), strict=True) if axis[0] != 1]
        for v in (eqn.invars[0], eqn.outvars[0])
    )
    return () if before == after else None


@dataclasses.dataclass(frozen=True)
class Trail:
    graph: Graph
    var: Any
    view: View
    eqns: tuple[Equation, ...] = ()  # between the op and `var`

    @classmethod
    def start(cls, graph: Graph, atom: Atom) -> "Trail":
        shape = atom.aval.shape
        order = [axis for axis, size in enumerate(shape) if size != 1]
        return cls(graph, atom, View.of(shape, order, len(shape)))

    def across(self, eqn: Equation, to: Atom, view: View | None = None) -> "Trail":
        return Trail(self.graph, to, view or self.view, (*self.eqns, eqn))

    def neighbour(self, onward: bool) -> Equation | None:
        """The variable's user or its producer, if it has only one use and that one is free."""
        if not isinstance(self.var, Var) or len(users := self.graph.users(self.var)) != 1:
            return None
        eqn = users[0] if onward else self.graph.producer(self.var)
        return None if eqn in self.graph.taken else eqn

    def past_layout(self, onward: bool) -> "Trail":
        eqn = self.neighbour(onward)
        if eqn is None or (permutation := _permutation(eqn)) is None:
            return self
        axes, to = self.view.axes, eqn.outvars[0] if onward else eqn.invars[0]
        if permutation:
            axes = tuple(axes[i] for i in (permutation if onward else np.argsort(permutation)))
        view = View.of(to.aval.shape, View(axes, 0).order, self.view.op_rank)
        return self.across(eqn, to, view).past_layout(onward)

    def past(
        self, name: str, onward: bool, axes: Collection[int] | None
    ) -> tuple["Trail", Operand] | None:
        """Past an `add` or `mul` whose operand varies along `axes` at most; if None, along all."""
        trail = self.past_layout(onward)
        eqn = trail.neighbour(onward)
        if eqn is None or eqn.primitive.name != name:
            return None
        result = eqn.outvars[0]
        for main, other in (eqn.invars, eqn.invars[::-1]):
            if main.aval != result.aval or (onward and main is not trail.var):
                continue
            operand = trail._operand(other)
            varies = operand.op_axes
            fits = varies == set(trail.view.order) if axes is None else varies <= set(axes)
            if fits and other.aval.dtype == result.aval.dtype and trail._is_split_like(operand):
                return trail.across(eqn, result if onward else main), operand
        return None

    def past_activation(self) -> tuple["Trail", Activation]:
        trail = self.past_layout(onward=True)
        name, eqns = activation_of(self.graph, trail.var)
        if name is None:
            return self, None
        return Trail(self.graph, eqns[-1].outvars[0], trail.view, (*trail.eqns, *eqns)), name

    def _operand(self, atom: Atom) -> Operand:
        positions = tuple(range(atom.aval.ndim))
        while (eqn := self.graph.producer(atom)) and eqn.primitive.name == "broadcast_in_dim":
            inner = tuple(positions[i] for i in eqn.params["broadcast_dimensions"])
            if list(inner) != sorted(inner) or eqn in self.graph.taken:
                break
            atom, positions = eqn.invars[0], inner
        return Operand(atom, positions, self.view)

    def _is_split_like(self, operand: Operand) -> bool:
        aval, spec = operand.atom.aval, spec_of(self.var.aval)
        axes = zip(operand.positions, aval.shape, spec_of(aval), strict=True)
        return all(size == 1 or split == spec[position] for position, size, split in axes)
