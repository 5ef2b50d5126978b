"""A concatenation along the channels, on its way to convolutions:

    h = concatenate([a, b], -1)
    y = conv(silu(group_norm(h)), w)

is taken apart, up to and including each convolution:

    y = conv(silu(group_norm(a)), w[..., :n, :]) + conv(silu(group_norm(b)), w[..., n:, :])

Each part is then fused on its own, and the add becomes a residual. So the wide tensor never
exists, forward or backward. All of its readers must allow this. A norm does if none of its groups
spans two parts. In 16 bits the parts' sums would be rounded, so there one convolution reads two
parts, as in join.py.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxconv._arrays import KERNEL_DTYPES, Arrays
from jaxconv._core.arguments import is_static
from jaxconv._core.notes import OF_A_PART
from jaxconv._graph import costs
from jaxconv._graph.internals import name_of
from jaxconv._graph.match import readers
from jaxconv._graph.match.chains import Chain, View, permutation_of
from jaxconv._graph.match.expressions import activation_of
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation, as_function
from jaxconv._graph.nodes import conv, norm
from jaxconv._graph.nodes.fusion import Function, Fusion
from jaxconv._graph.passes.join import time_lost
from jaxconv._graph.scopes import Scope
from jaxconv._norm.rules import NORM
from jaxconv._sharding.types import spec_of
from jaxconv._stages.activations import activate

_ELEMENTWISE = frozenset(
    ("add", "sub", "mul", "div", "max", "logistic", "tanh", "convert_element_type", "name")
)
_MOST_STEPS = 64  # behind one concatenation, which keeps tracing linear


def _sliced(eqn: Equation, axis: int, part: jax.Array) -> jax.Array:
    """As `eqn` does, but with all of the part's channels."""
    limits = list(eqn.params["limit_indices"])
    limits[axis] = part.shape[axis]
    return lax.slice(part, eqn.params["start_indices"], limits, eqn.params["strides"])


def _rounds(eqn: Equation) -> bool:
    return eqn.outvars[0].aval.dtype.itemsize < 4


class _Split:
    """Each equation that reads a wide array becomes a fusion that reads its parts."""

    def __init__(self, graph: Graph, eqn: Equation) -> None:
        self.graph, axis = graph, eqn.params["dimension"]
        self.widths = [atom.aval.shape[axis] for atom in eqn.invars]
        self.axes: dict[Var, int] = {eqn.outvars[0]: axis}  # of each wide array's channels
        self.parts: dict[Var, Sequence[Atom]] = {eqn.outvars[0]: eqn.invars}
        self.steps = [Fusion(eqn, [eqn], [], [], lambda: [])]
        self.convs: list[Equation] = []

    @property
    def claims(self) -> Sequence[Equation]:
        return [eqn for step in self.steps for eqn in step.eqns]

    @property
    def inputs(self) -> Sequence[Atom]:
        return [atom for step in self.steps for atom in step.inputs]

    def fusions(self) -> Sequence[Fusion]:
        return self.steps

    def follow(self) -> bool:
        """Whether all readers can be split, and lead to convolutions."""
        graph = self.graph
        waiting = set(graph.users(next(iter(self.axes))))
        while waiting and None not in waiting and len(self.steps) <= _MOST_STEPS:
            eqn = min(waiting, key=graph.position.__getitem__)
            if eqn in graph.taken or (fusion := self._step(eqn)) is None:
                return False
            self.steps.append(fusion)
            waiting.difference_update(fusion.eqns)
            if (result := fusion.eqns[-1].outvars[0]) in self.axes:
                waiting.update(graph.users(result))
        return not waiting and bool(self.convs)

    def _is_wide(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.axes

    def _step(self, eqn: Equation) -> Fusion | None:
        x, *others = filter(self._is_wide, eqn.invars)
        axis, name = self.axes[x], name_of(eqn)
        for users in (self.graph.users(x), [eqn]):
            activation, eqns = activation_of(self.graph, x, users)
            if activation:
                return self._by_part(eqns, [(x, None)], partial(activate, activation), axis)
        if name in _ELEMENTWISE and all(self.axes[other] == axis for other in others):
            return self._elementwise(eqn, axis)
        if name == "concatenate" and eqn.params["dimension"] != axis:
            is_alike = all(self._is_wide(atom) and self.axes[atom] == axis for atom in eqn.invars)
            return (
                self._by_part([eqn], [(a, None) for a in eqn.invars], as_function(eqn), axis)
                if is_alike
                else None
            )
        if others or x is not eqn.invars[0]:
            return None
        if name == "rev" and axis not in eqn.params["dimensions"]:
            return self._by_part([eqn], [(x, None)], as_function(eqn), axis)
        if name == "slice" and eqn.outvars[0].aval.shape[axis] == x.aval.shape[axis]:
            return self._by_part([eqn], [(x, None)], partial(_sliced, eqn, axis), axis)
        if name == "pad" and not any(eqn.params["padding_config"][axis]):
            operands = [(atom, None) for atom in eqn.invars]
            return self._by_part([eqn], operands, as_function(eqn), axis)
        if eqn.primitive is lax.conv_general_dilated_p:
            return self._conv(eqn, axis)
        return self._norm(eqn, axis) if norm.is_call(eqn) else self._move(eqn, axis)

    def _by_part(
        self,
        eqns: Sequence[Equation],
        operands: Sequence[tuple[Atom, int | None]],
        function: Function,
        axis: int | None,
        join: Function = list,
    ) -> Fusion:
        """Calls `function` for each part, and `join` on its results.

        An operand that is not wide comes with the axis to cut it along, if any. `axis` is that of
        the first result, if it is wide.
        """
        inputs = [self.parts[atom] if self._is_wide(atom) else [atom] for atom, _ in operands]
        outputs = list(eqns[-1].outvars)
        if axis is not None:
            wide, shape = outputs[0], outputs[0].aval.shape
            shapes = [(*shape[:axis], width, *shape[axis + 1 :]) for width in self.widths]
            outputs[:1] = self.parts[wide] = [Var(wide.aval.update(shape=s)) for s in shapes]
            self.axes[wide] = axis

        def whole(*arrays: jax.Array) -> Any:
            remaining, columns = iter(arrays), []
            for atoms, (_, cut) in zip(inputs, operands, strict=True):
                column = [next(remaining) for _ in atoms]
                if len(atoms) == 1 and cut is not None:
                    column = list(lax.split(column[0], self.widths, cut))
                columns.append(column * (len(self.widths) // len(column)))
            with jax.named_scope(OF_A_PART):
                return join([function(*row) for row in zip(*columns, strict=True)])

        return Fusion(eqns[0], eqns, [atom for atoms in inputs for atom in atoms], outputs, whole)

    def _elementwise(self, eqn: Equation, axis: int) -> Fusion | None:
        result, operands = eqn.outvars[0].aval, []
        for atom in eqn.invars:
            shape = atom.aval.shape
            if shape == result.shape and not self._is_wide(atom):  # Its parts would be copied.
                return None
            operands.append((atom, axis if shape and shape[axis] != 1 else None))
        return (
            None
            if spec_of(result)[axis]
            else self._by_part([eqn], operands, as_function(eqn), axis)
        )

    def _move(self, eqn: Equation, axis: int) -> Fusion | None:
        if (order := permutation_of(eqn)) is None:
            return None
        x, y = eqn.invars[0], eqn.outvars[0]
        if order:
            return self._by_part([eqn], [(x, None)], as_function(eqn), order.index(axis))
        before = Chain.start(self.graph, x).view
        after = View.of(y.aval.shape, before.order, before.op_rank)
        return self._by_part([eqn], [(x, None)], after.from_op, after.axes.index(axis))

    def _norm(self, eqn: Equation, axis: int) -> Fusion | None:
        problem, names, x = eqn.params["problem"], eqn.params["operands"], eqn.invars[0].aval
        size = problem.channels // problem.groups
        own_axis = x.ndim - 1 - (0 if problem.channels_last else len(problem.spatial))
        if axis != own_axis or "residual" in names or any(width % size for width in self.widths):
            return None

        def normalise(*arrays: jax.Array) -> Arrays:
            channels, options = arrays[0].shape[axis], problem.options.copied()
            if options.note:
                options.note.shapes = (arrays[0].shape,)
            own = dataclasses.replace(
                problem, channels=channels, groups=channels // size, options=options
            )
            return NORM.forward(own, dict(zip(names, arrays, strict=True)), problem.outputs)

        def join(parts: list[Arrays]) -> list[jax.Array]:
            others = [name for name, _ in eqn.params["results"][1:]]
            per_group = (jnp.concatenate([part[name] for part in parts], -2) for name in others)
            return [*(part["y"] for part in parts), *per_group]

        operands = [(atom, atom.aval.ndim - 1) for atom in eqn.invars]
        return self._by_part([eqn], operands, normalise, axis, join)

    def _conv(self, eqn: Equation, axis: int) -> Fusion | None:
        (x, w), (lhs_spec, rhs_spec, _) = eqn.invars, eqn.params["dimension_numbers"]
        is_dense = eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1
        if conv.refusal(eqn) or not is_dense or axis != lhs_spec[1] or spec_of(w.aval)[rhs_spec[1]]:
            return None
        self.convs.append(eqn)
        if _rounds(eqn):
            return self._joined(eqn, axis)
        operands = [(x, None), (w, rhs_spec[1])]
        return self._by_part([eqn], operands, as_function(eqn), None, partial(reduce, lax.add))

    def _joined(self, eqn: Equation, axis: int) -> Fusion | None:
        """A pad of the parts could no longer become the convolution's own."""
        x, w = eqn.invars
        is_padded = any(name_of(e) in ("pad", "concatenate") for e in self.claims[1:])
        if len(self.widths) != 2 or is_padded or max(eqn.params["lhs_dilation"]) > 1:
            return None

        def whole(head: jax.Array, rest: jax.Array, w: jax.Array) -> Any:
            return [as_function(eqn)(lax.concatenate([head, rest], axis), w)]

        return Fusion(eqn, [eqn], [*self.parts[x], w], eqn.outvars, whole)

    def time_lost(self, eqn: Equation) -> float:
        """By a convolution's being several, or reading a join."""
        (x, w), (lhs_spec, (_, axis, *_), _) = eqn.invars, eqn.params["dimension_numbers"]
        if _rounds(eqn):
            types = x.aval.shape, w.aval, eqn.params
            return sum(time_lost(types, lhs_spec[1], self.widths[0])) / 2
        shape, lost = w.aval.shape, -costs.of_conv(x.aval.shape, w.aval, eqn.params)
        for index, (part, width) in enumerate(zip(self.parts[x], self.widths, strict=True)):
            kernel = w.aval.update(shape=(*shape[:axis], width, *shape[axis + 1 :]))
            lost += costs.of_conv(part.aval.shape, kernel, eqn.params, adds=index > 0)
            lost += costs.of_moving(kernel, kernel)
        return lost


def _pays(split: _Split, eqn: Equation) -> bool:
    """A part that XLA makes is written once either way. One that is stored would be copied."""
    stored = [atom.aval for atom in eqn.invars if readers.is_copied(split.graph, atom)]
    return bool(stored) and costs.of_moving(*stored, *stored) > sum(
        map(split.time_lost, split.convs)
    )


def take_apart(graph: Graph, eqn: Equation, scope: Scope) -> _Split | None:
    if eqn.primitive is not lax.concatenate_p:
        return None
    (options, _, is_differentiated, _), axis = scope.of(eqn), eqn.params["dimension"]
    parts = [atom.aval for atom in eqn.invars]
    if options.implementation == "xla" or is_differentiated or len(parts) < 2:
        return None
    if (
        not is_static(tuple(part.shape[axis] for part in parts))
        or spec_of(eqn.outvars[0].aval)[axis]
    ):
        return None
    if any(part.dtype not in KERNEL_DTYPES or part.weak_type or 0 in part.shape for part in parts):
        return None
    split = _Split(graph, eqn)
    is_better = split.follow() and (options.implementation == "native" or _pays(split, eqn))
    return split if is_better else None
