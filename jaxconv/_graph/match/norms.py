"""Finds norms by what they compute: (x - mean) / deviation * scale + bias, in any spelling.

The search starts at each root. It goes back to what was squared and summed, which suggests x, and
then forward to the first value that has this form.
"""

import heapq
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from jaxconv._core.arguments import is_static
from jaxconv._core.notes import PLAIN_NORM
from jaxconv._graph.internals import name_of
from jaxconv._graph.match import algebra, exchanges, strides
from jaxconv._graph.match.algebra import Deviation, Formula, Leaf, Mean, Polynomial, Symbol
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation, is_backward
from jaxconv._graph.match.strides import Strides

_ROOTS = ("rsqrt", "sqrt", "pow")
_KEEP_THE_VALUE = (strides.MOVES - {"reshard"}) | {"convert_element_type"}
# What may stand between a sum and its root, in a norm or in a near miss.
_AROUND_SUMS = strides.MOVES | {
    *("add", "sub", "mul", "div", "convert_element_type", "max", "min", "clamp", "select_n"),
    *(
        "stop_gradient",
        "psum",
        "psum_invariant",
        "concatenate",
        "stack",
        "unstack",
        "slice",
        "name",
    ),
}
_MOST_SEARCHED = 40  # equations in each direction, which keeps tracing linear
_MOST_SUMS = 6  # in a variance, with a mask's counts
_OBSTACLES = {
    "it has a stop_gradient inside": {"stop_gradient"},
    "a value of its input's size is named for a remat policy": {"name"},
    "it has a mask": {"select_n"},
    "its statistics are clipped": {"min", "max", "clamp"},
}


class Miss(NamedTuple):
    root: Equation
    x: Atom
    reason: str


class Norm(NamedTuple):
    """Its strides are split along the axes of `result`."""

    root: Equation
    formula: Formula
    result: Atom
    deviation: Deviation
    data: list[Strides]
    statistics: list[Strides]
    scale: Polynomial
    bias: Polynomial
    axis_names: tuple[Hashable, ...] = ()  # along which its sums are exchanged

    @property
    def x(self) -> Atom:
        return self.formula.x

    def axes_of(self, leaf: Symbol) -> list[Strides]:
        return strides.by_axis(leaf.strides, self.result.aval.shape) or []

    @property
    def parameters(self) -> list[Symbol]:
        return sorted({symbol for product in (*self.scale, *self.bias) for symbol, _ in product})

    @property
    def parameter_axes(self) -> set[int]:
        each = (enumerate(self.axes_of(leaf)) for leaf in self.parameters)
        return {axis for axes in each for axis, runs in axes if strides.varies(runs)}

    @property
    def reduced_axes(self) -> set[int]:
        """Wholly or in part."""
        return {i for i, runs in enumerate(self.statistics) if any(not r.stride for r in runs)}

    @property
    def kept_axes(self) -> set[int]:
        """Wholly or in part."""
        return {axis for axis, runs in enumerate(self.statistics) if strides.varies(runs)}


def _is_square(eqn: Equation) -> bool:
    is_product = eqn.primitive.name == "mul" and len({a.aval.shape for a in eqn.invars}) == 1
    return is_product or eqn.primitive.name in ("square", "integer_pow", "pow")


def _upstream(graph: Graph, atom: Atom) -> Iterator[tuple[Equation, bool]]:
    """Nearest first, each with whether a sum lies between it and `atom`."""
    waiting = [(graph.producer(atom), False)]
    for (eqn, is_summed), _ in zip(waiting, range(_MOST_SEARCHED), strict=False):
        if eqn is None:
            continue
        yield eqn, is_summed
        if name_of(eqn) in _AROUND_SUMS or algebra.is_sum(eqn):
            below = is_summed or eqn.primitive.name == "reduce_sum"
            producers = filter(None, map(graph.producer, eqn.invars))
            waiting += [(e, below) for e in producers if (e, below) not in waiting]


def _is_backward(eqn: Equation) -> bool:
    return is_backward(str(eqn.source_info.name_stack))


def _downstream(graph: Graph, root: Equation) -> Iterator[Equation]:
    """In the graph's order, and short of the backward pass, where any root meets x again."""
    waiting, seen = [graph.position[root]], {root}
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            return
        yield (eqn := graph.eqns[heapq.heappop(waiting)])
        for user in (user for var in eqn.outvars for user in graph.users(var)):
            if user and user not in seen and name_of(user) in {*_AROUND_SUMS, "integer_pow"}:
                seen.add(user)
                if _is_backward(user) == _is_backward(root):
                    heapq.heappush(waiting, graph.position[user])


def _keeps_the_value(eqn: Equation) -> bool:
    if eqn is None or eqn.primitive.name not in _KEEP_THE_VALUE:
        return False
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    holds = before.dtype == after.dtype or before.dtype.itemsize < after.dtype.itemsize
    is_float = jnp.issubdtype(before.dtype, jnp.floating)
    return is_float and holds and before.size == after.size and isinstance(eqn.invars[0], Var)


def _origin(graph: Graph, atom: Atom) -> Atom:
    for _ in range(_MOST_SEARCHED):
        eqn: Equation = graph.producer(atom)
        if not _keeps_the_value(eqn):
            break
        atom = eqn.invars[0]
    return atom


def _before_centring(graph: Graph, atom: Atom) -> Atom:
    """x, if `atom` is x less something that comes from a sum; otherwise None."""
    eqn = graph.producer(atom)
    if not eqn or eqn.primitive.name != "sub" or eqn.invars[0].aval.shape != atom.aval.shape:
        return None
    is_summed = any(algebra.is_sum(e) for e, _ in _upstream(graph, eqn.invars[1]))
    return eqn.invars[0] if is_summed else None


def _guesses(graph: Graph, root: Equation) -> list[Atom]:
    """At x, the likeliest first."""
    squares = (
        e for e, is_summed in _upstream(graph, root.invars[0]) if is_summed and _is_square(e)
    )
    atom: Atom = next((eqn.invars[0] for eqn in squares), None)
    guesses: list[Atom] = []
    while isinstance(atom, Var) and len(guesses) < 3:
        guesses.append(atom := _origin(graph, atom))
        atom = _before_centring(graph, atom)
    return [
        x
        for x in reversed(guesses)
        if jnp.issubdtype(x.aval.dtype, jnp.floating)
        and 0 not in x.aval.shape
        and is_static(x.aval.shape[1:])
    ]


def _is_part_of(statistics: Strides, data: Strides) -> bool:
    """Whether each element has the statistics of the group that it is in."""
    sizes = tuple(run.size for run in statistics)
    parts = strides.by_axis(data, sizes)
    return parts is not None and all(
        not run.stride or part == (run,) for run, part in zip(statistics, parts, strict=True)
    )


def _as_norm(formula: Formula, root: Equation, var: Any) -> Norm | None:
    shape = var.aval.shape
    if var.aval.size != formula.x.aval.size:
        return None
    terms = formula.of(var)
    bias = {product: w for product, w in terms.items() if not algebra.depends_on_x(product)}
    main = [product for product in terms if any(formula.is_x(s) for s, _ in product)]
    if len(main) != 1:
        return None
    scale = frozenset(item for item in main[0] if isinstance(item[0].meaning, Leaf))
    powers = {power: symbol for symbol, power in main[0] - scale}
    if len(main[0] - scale) != 2 or powers.keys() != {1, -1} or not formula.is_x(powers[1]):
        return None
    data, (deviation, statistics) = powers[1].strides, powers[-1]
    if not isinstance(deviation, Deviation) or not _is_part_of(statistics, data):
        return None
    weight, centring = terms[main[0]], scale | {(Symbol(Mean(1), statistics), 1), (powers[-1], -1)}
    if len(terms) != 1 + deviation.is_centred + len(bias) or not math.isfinite(weight):
        return None
    if deviation.is_centred and not formula.is_near(terms.get(centring, 0), -weight):
        return None
    axes, groups = strides.by_axis(data, shape), strides.by_axis(statistics, shape)
    if axes is None or groups is None:
        return None
    norm = Norm(root, formula, var, deviation, axes, groups, {scale: weight}, bias)
    return norm if all(map(norm.axes_of, norm.parameters)) else None


def _is_own_step(norm: Norm, longer: Norm) -> bool:
    """Whether it adds the layer's own scale or bias. What varies otherwise is fused later."""
    added = [leaf for leaf in longer.parameters if leaf not in norm.parameters]
    is_bias = not norm.bias and longer.scale == norm.scale
    is_scale = not norm.bias and not longer.bias and not norm.parameters
    axes = longer._replace(scale={algebra.term(*added): 1}, bias={}).parameter_axes
    channels = norm.parameter_axes | (norm.kept_axes & norm.reduced_axes)
    fits = axes == channels if channels else len(axes) == 1 or axes <= norm.reduced_axes
    return (is_bias or is_scale) and fits


def _completed(graph: Graph, norm: Norm) -> Norm:
    """With the scale and bias that follow, and with x's shape if it is given that again."""
    best, shapes = norm, {var.aval.shape for var in norm.formula.values if is_x(norm.formula, var)}
    while len(users := graph.users(norm.result)) == 1 and users[0] and len(users[0].outvars) == 1:
        name, var = users[0].primitive.name, users[0].outvars[0]
        longer = name in ("reshape", "add", "mul") and _as_norm(norm.formula, norm.root, var)
        if not longer or not (name == "reshape" or _is_own_step(norm, longer)):
            break
        norm = longer
        if name != "reshape" or (
            var.aval.shape in shapes and var.aval.ndim < best.result.aval.ndim
        ):
            best = norm
    return best


def is_x(formula: Formula, var: Atom) -> bool:
    products = list(formula.values.get(var, ()))
    return len(products) == 1 and len(products[0]) == 1 and formula.is_x(next(iter(products[0]))[0])


def _reason(formula: Formula, root: Equation, applied: Atom) -> str:
    """`applied` is the first array of x's size that the root scales."""
    formula.of(root.invars[0]), formula.of(applied)  # Reading them finds the obstacles.
    before = _upstream(formula.graph, root.invars[0])
    sums = (eqn for eqn, _ in before if "psum" in eqn.primitive.name)
    if not all(algebra.is_sum(eqn) or algebra.devices_of(eqn) for eqn in sums):
        return "its statistics are exchanged along an axis_name that is not a whole axis of devices"
    for reason, names in _OBSTACLES.items():
        if names & formula.obstacles:
            return reason
    if not formula.as_deviation(formula.of(root.invars[0])):
        return "its root is not of the variance, or the mean square, plus a constant"
    return "it does more than divide by the root, as when epsilon is outside it"


def _at(graph: Graph, root: Equation) -> Norm | Miss | None:
    formulas = [Formula(graph, x) for x in _guesses(graph, root)]
    for formula in formulas:
        found = formula.as_deviation(formula.of(root.invars[0]))
        # One length for a whole array is no layer's, as when gradients are clipped.
        if found and (found[1] == 1 or root.outvars[0].aval.size != 1):
            results = (eqn.outvars[0] for eqn in _downstream(graph, root))
            if norm := next(filter(None, (_as_norm(formula, root, v) for v in results)), None):
                norm = _completed(graph, norm)
                if (names := exchanges.axis_names(formula)) is None:
                    return Miss(root, formula.x, "only some of its sums are exchanged")
                return norm._replace(axis_names=names)
    sums = sum(e.primitive.name == "reduce_sum" for e, _ in _upstream(graph, root.invars[0]))
    if not formulas or root.outvars[0].aval.size == 1 or sums > _MOST_SUMS:
        return None
    x = formulas[0].x
    products = (e for e in _downstream(graph, root) if e.primitive.name in ("mul", "div"))
    applied = next((e.outvars[0] for e in products if e.outvars[0].aval.size == x.aval.size), None)
    return None if applied is None else Miss(root, x, _reason(Formula(graph, x), root, applied))


def at(graph: Graph, eqn: Equation) -> Norm | Miss | None:
    is_root = eqn.primitive.name in _ROOTS and PLAIN_NORM not in str(eqn.source_info.name_stack)
    return _at(graph, eqn) if is_root else None


def find(graph: Graph) -> Iterator[Norm | Miss]:
    return filter(None, (at(graph, eqn) for eqn in graph.eqns))
