"""Follows an op's input or output through a graph, as long as nothing else uses it.

On the way it may be transposed, gain and lose axes of size 1 as it does under `vmap`, be cast
between 16 and 32 bits, and be named for a remat policy.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var

from jaxconv._arrays import KERNEL_DTYPES, Shape
from jaxconv._graph.internals import name_of, params_of
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._sharding.types import spec_of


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

    def resized(self, shape: Shape) -> "View":
        """Of a part of the variable, in which more axes may have size 1."""
        return View(
            tuple(None if n == 1 else a for a, n in zip(self.axes, shape, strict=True)),
            self.op_rank,
        )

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
    """What a chain is added to or multiplied by, from before any broadcast or widening."""

    atom: Atom
    positions: tuple[int, ...]  # of its axes, among the chain's
    view: View
    has_gradient: bool = True  # A threshold has none, for example.

    def given(self, array: jax.Array) -> jax.Array:
        """What the call gets, from the atom's array."""
        return array if self.has_gradient else lax.stop_gradient(array)

    @property
    def op_axes(self) -> set[int | None]:
        """Those along which it varies."""
        sizes = zip(self.positions, self.atom.aval.shape, strict=True)
        return {self.view.axes[position] for position, size in sizes if size != 1}

    def to_op(self, array: jax.Array) -> jax.Array:
        missing = [i for i in range(len(self.view.axes)) if i not in self.positions]
        return self.view.to_op(lax.expand_dims(self.given(array), missing))


def _cast(eqn: Equation) -> tuple[int, int] | None:
    """The bytes of an element before and after, if `eqn` casts between the kernels' dtypes."""
    if eqn is None or eqn.primitive.name != "convert_element_type":
        return None
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    is_plain = not after.weak_type and spec_of(before) == spec_of(after)
    if not is_plain or not {before.dtype, after.dtype} <= KERNEL_DTYPES:
        return None
    return before.dtype.itemsize, after.dtype.itemsize


_WIDENING, _NARROWING = (2, 4), (4, 2)
_MOST_IDLE_STEPS = 32  # in a row, which keeps tracing linear


def permutation_of(eqn: Equation) -> Sequence[int] | None:
    """Of a transpose. It is empty for other equations that move no data, and None for the rest."""
    name = name_of(eqn)
    if name == "transpose":
        return eqn.params["permutation"]
    if name == "name":
        return ()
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
class Chain:
    graph: Graph
    var: Any
    view: View
    eqns: tuple[Equation, ...] = ()  # between the op and `var`
    may_cast: bool = True

    @classmethod
    def start(cls, graph: Graph, atom: Atom, may_cast: bool = True) -> "Chain":
        shape = atom.aval.shape
        order = [axis for axis, size in enumerate(shape) if size != 1]
        return cls(graph, atom, View.of(shape, order, len(shape)), (), may_cast)

    def across(self, eqn: Equation, to: Atom, view: View | None = None) -> "Chain":
        return Chain(self.graph, to, view or self.view, (*self.eqns, eqn), self.may_cast)

    @property
    def dtype(self) -> np.dtype:
        return self.var.aval.dtype

    @property
    def has_names(self) -> bool:
        return any(name_of(eqn) == "name" for eqn in self.eqns)

    def named(self, array: jax.Array) -> jax.Array:
        """Moves the chain's names to an end of the fused call, so that a policy saves that."""
        for eqn in self.eqns:
            if name_of(eqn) == "name":
                array = checkpoint_name(array, params_of(eqn)["name"])
        return array

    @property
    def skips_a_rounding(self) -> bool:
        """Whether a result of 32 bits would lose a cast to 16, which the user asked for."""
        casts = [eqn.outvars[0].aval.dtype for eqn in self.eqns if _cast(eqn) == _NARROWING]
        return any(dtype != self.dtype for dtype in casts)

    def neighbour(self, onward: bool) -> Equation:
        """The variable's user or its producer, if that is free and it has no other use; or None."""
        users = self.graph.users(self.var) if isinstance(self.var, Var) else []
        if len(users) != 1 and (onward or not users or not set(users) <= set(self.eqns)):
            return None
        if onward and self.var in self.graph.read:
            return None
        eqn = users[0] if onward else self.graph.producer(self.var)
        return None if eqn in self.graph.taken else eqn

    def past_idle(self, onward: bool) -> "Chain":
        """Past what computes nothing. A cast to 16 bits before the op is part of its input."""
        casts = ((_WIDENING, _NARROWING) if onward else (_WIDENING,)) if self.may_cast else ()
        chain = self
        for _ in range(_MOST_IDLE_STEPS):
            eqn = chain.neighbour(onward)
            if eqn is None or (order := () if _cast(eqn) in casts else permutation_of(eqn)) is None:
                break
            chain = chain._moved(eqn, order, onward)
        return chain

    def _moved(self, eqn: Equation, permutation: Sequence[int], onward: bool) -> "Chain":
        axes, to = self.view.axes, eqn.outvars[0] if onward else eqn.invars[0]
        if permutation:
            axes = tuple(axes[i] for i in (permutation if onward else np.argsort(permutation)))
        return self.across(eqn, to, View.of(to.aval.shape, View(axes, 0).order, self.view.op_rank))

    def upstream(self) -> Iterator["Chain"]:
        """Itself, and ever further back past what changes no value, whoever else reads that."""
        chain = self
        for _ in range(_MOST_IDLE_STEPS):
            yield chain
            eqn: Equation = self.graph.producer(chain.var)
            if (
                eqn is None
                or (order := () if _cast(eqn) == _WIDENING else permutation_of(eqn)) is None
            ):
                break
            chain = chain._moved(eqn, order, onward=False)

    def past_casts(self, dtype: np.dtype) -> "Chain":
        """Back past what commutes with padding and repeating, and ends in the op's `dtype`."""
        chain = self.past_idle(onward=False)
        eqn = chain.neighbour(onward=False)
        if eqn and name_of(eqn) == "convert_element_type" and chain.dtype == self.dtype == dtype:
            return chain.across(eqn, eqn.invars[0]).past_idle(onward=False)
        return chain

    def in_16_bits(self, onward: bool) -> "Chain":
        """Up to where the value has 16 bits, if that takes no arithmetic."""
        if self.dtype.itemsize != 4 or not self.may_cast:
            return self
        chain = dataclasses.replace(self, may_cast=False).past_idle(onward)
        if _cast(eqn := chain.neighbour(onward)) != (_NARROWING if onward else _WIDENING):
            return self
        return chain.across(eqn, eqn.outvars[0] if onward else eqn.invars[0])

    def in_full_precision(self) -> "Chain | None":
        """Back to before a cast to 16 bits, whoever else reads it. None if it is stored in 16."""
        chain, found = self, self if self.dtype.itemsize >= 4 else None
        for _ in range(_MOST_IDLE_STEPS):
            eqn: Equation = self.graph.producer(chain.var)
            if eqn is None or (order := () if _cast(eqn) else permutation_of(eqn)) is None:
                break
            if _cast(eqn) == _WIDENING:
                return None
            if eqn in self.graph.taken:  # Its input will not exist.
                break
            chain = chain._moved(eqn, order, onward=False)
            found = found or (chain if _cast(eqn) == _NARROWING else None)
        return None if found is None or found.has_names else found

    def past(
        self, name: str, onward: bool, axes: Collection[int] | None
    ) -> tuple["Chain", Operand] | None:
        """Past arithmetic whose other operand varies along `axes` at most; if None, along all."""
        chain = self.past_idle(onward)
        eqn = chain.neighbour(onward)
        if eqn is None or eqn.primitive.name.removesuffix("_any") != name:  # as gradients are added
            return None
        result, orders = eqn.outvars[0], (eqn.invars, eqn.invars[::-1])
        for main, other in orders[: 2 if name in ("add", "mul") else 1]:
            if main.aval != result.aval or (onward and main is not chain.var):
                continue
            if other.aval.dtype == result.aval.dtype and (operand := chain.operand(other, axes)):
                return chain.across(eqn, result if onward else main), operand
        return None

    def operand(self, atom: Atom, axes: Collection[int] | None) -> Operand | None:
        """If it varies along `axes` at most; for None, along all."""
        if atom.aval.ndim not in (0, len(self.view.axes)):
            return None
        positions = tuple(range(atom.aval.ndim))
        while eqn := self.graph.producer(atom):
            if eqn.primitive.name == "broadcast_in_dim":
                inner = tuple(positions[i] for i in eqn.params["broadcast_dimensions"])
            elif _cast(eqn) == _WIDENING:
                inner = positions
            else:
                break
            if list(inner) != sorted(inner) or eqn in self.graph.taken:
                break
            atom, positions = eqn.invars[0], inner
        found = Operand(atom, positions, self.view)
        fits = found.op_axes == set(self.view.order) if axes is None else found.op_axes <= set(axes)
        return found if fits and self._is_split_like(found) else None

    def _is_split_like(self, operand: Operand) -> bool:
        aval, spec = operand.atom.aval, spec_of(self.var.aval)
        axes = zip(operand.positions, aval.shape, spec_of(aval), strict=True)
        return all(size == 1 or split == spec[position] for position, size, split in axes)
