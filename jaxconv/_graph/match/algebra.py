"""Reads a graph's values as polynomials in one array x, its means, and its deviations.

Multiplying out makes every spelling of a formula the same: the mean of (x - mean)², for one,
becomes the mean square less mean². Whatever is not understood is a *leaf*, an array of which
nothing is assumed. So a wrong guess about x can only fail to match.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxconv._graph.internals import name_of
from jaxconv._graph.match import strides
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.match.strides import Strides

# These bounds keep tracing linear. A norm has about 40 equations and 4 terms.
_MOST_EQUATIONS, _MOST_TERMS = 128, 8
# Of a coefficient, which may be a count times its rounded inverse, in float32 and in float64.
_ROUNDING, _ROUNDING_IN_64_BITS = 2e-7, 1e-15
_LEAST_FLOOR = 1e-30  # The kernels square 1 / deviation in float32.


@dataclasses.dataclass(frozen=True)
class Mean:
    """Of x to that power, over the elements that the symbol's strides do not tell apart."""

    power: int


@dataclasses.dataclass(frozen=True)
class Deviation:
    """The root of max(variance + epsilon, floor). Unless it is centred, the mean counts as 0."""

    is_centred: bool
    epsilon: float
    floor: float = 0.0


@dataclasses.dataclass(frozen=True, order=True)
class Leaf:
    index: int  # in the order of reading


Meaning = Mean | Deviation | Leaf


class Symbol(NamedTuple):
    meaning: Meaning
    strides: Strides  # in x, or in the leaf


Term = frozenset[tuple[Symbol, int]]  # a product of powers
Polynomial = dict[Term, float]
ONE: Term = frozenset()


def term(*symbols: Symbol) -> Term:
    return frozenset(collections.Counter(symbols).items())


def depends_on_x(product: Term) -> bool:
    return any(not isinstance(symbol.meaning, Leaf) for symbol, _ in product)


def is_sum(eqn: Equation) -> bool:
    """`vmap` leaves a `psum` of numbered axes."""
    name, axes = eqn.primitive.name, eqn.params.get("axes", ())
    is_local = name == "psum" and len(eqn.invars) == 1 and all(type(a) is int for a in axes)
    return name == "reduce_sum" or is_local


def devices_of(eqn: Equation) -> int:
    """Over which a `psum` sums, if its axes are all a mesh's; otherwise 0."""
    if eqn.primitive.name not in ("psum", "psum_invariant") or len(eqn.invars) != 1:
        return 0
    sizes = eqn.invars[0].aval.sharding.mesh.shape
    is_whole = eqn.params.get("axis_index_groups") is None
    return is_whole * math.prod(sizes.get(name, 0) for name in eqn.params["axes"])


def _total(terms: Sequence[tuple[Term, float]]) -> Polynomial:
    sums: Polynomial = collections.defaultdict(float)
    for product, weight in terms:
        sums[product] += weight
    return {product: weight for product, weight in sums.items() if weight != 0}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    def times(s: Term, t: Term) -> Term:
        powers = collections.Counter(dict(s))
        powers.update(dict(t))
        return frozenset(item for item in powers.items() if item[1])

    return _total([(times(s, t), u * v) for s, u in a.items() for t, v in b.items()])


def _constant(value: Polynomial) -> float | None:
    return value.get(ONE, 0.0) if value.keys() <= {ONE} else None


def _exchanged(value: Polynomial, eqn: Equation) -> Polynomial | None:
    """The means then stand for those over all devices, which exchanges.py checks."""
    has_leaves = any(isinstance(s.meaning, Leaf) for product in value for s, _ in product)
    return None if has_leaves and devices_of(eqn) > 1 else _product(value, {ONE: devices_of(eqn)})


def _mapped(value: Polynomial, move: Callable[[Strides], Strides | None]) -> Polynomial | None:
    new = {symbol: move(symbol.strides) for product in value for symbol, _ in product}
    symbols = {old: Symbol(old.meaning, to) for old, to in new.items() if to is not None}
    if len(symbols) < len(new):
        return None
    return {frozenset((symbols[s], n) for s, n in product): w for product, w in value.items()}


class Formula:
    def __init__(self, graph: Graph, x: Atom) -> None:
        self.graph, self.x = graph, x
        self.whole = strides.of_source(x.aval.shape)
        self.values: dict[Atom, Polynomial] = {x: {term(Symbol(Mean(1), self.whole)): 1.0}}
        self.eqns: set[Equation] = set()  # that it has understood
        self.obstacles: set[str] = set()  # the primitives of the others that come after x
        self.leaves: dict[Meaning, Atom] = {}
        self._start, self._visits = graph.position.get(graph.producer(x), -1), 0

    def of(self, atom: Atom) -> Polynomial:
        if isinstance(atom, Literal):
            is_number = np.ndim(atom.val) == 0 and not np.iscomplexobj(atom.val)
            return _total([(ONE, float(atom.val))]) if is_number else self._leaf(atom)
        if atom not in self.values:
            eqn, self._visits = self.graph.producer(atom), self._visits + 1
            may_read = eqn and len(eqn.outvars) == 1 and self._visits <= _MOST_EQUATIONS
            value = self._read(eqn) if may_read and 0 not in atom.aval.shape else None
            if value is None or len(value) > _MOST_TERMS:
                if eqn and self.graph.position[eqn] > self._start:
                    self.obstacles.add(name_of(eqn))
                value = self._leaf(atom)
            else:
                self.eqns.add(eqn)
            self.values[atom] = value
        return self.values[atom]

    def _leaf(self, atom: Atom) -> Polynomial:
        leaf = Leaf(len(self.leaves))
        self.leaves[leaf] = atom
        return {term(Symbol(leaf, strides.of_source(atom.aval.shape))): 1.0}

    def _read(self, eqn: Equation) -> Polynomial | None:
        name, result = eqn.primitive.name, eqn.outvars[0].aval
        if name in strides.MOVES:
            return _mapped(self.of(eqn.invars[0]), lambda old: strides.moved(old, eqn))
        if name == "convert_element_type":
            return self._cast(self.of(eqn.invars[0]), eqn.invars[0].aval.dtype, result.dtype)
        # A policy that saves a statistic saves little, and one pass recomputes it with the norm.
        if name_of(eqn) == "name" and result.size != self.x.aval.size:
            return self.of(eqn.invars[0])
        if devices_of(eqn):
            return _exchanged(self.of(eqn.invars[0]), eqn)
        if name == "slice" and result.shape == (1, *eqn.invars[0].aval.shape[1:]):
            return self._row(eqn.invars[0], eqn.params["start_indices"][0])
        if self.graph.position[eqn] < self._start or not (is_sum(eqn) or name in _ARITHMETIC):
            return None
        if is_sum(eqn):
            return self._sum(self.of(eqn.invars[0]), eqn.invars[0].aval.shape, eqn.params["axes"])
        if name != "gt" and not jnp.issubdtype(result.dtype, jnp.floating):
            return None
        operands = [self._spread(atom, result.shape) for atom in eqn.invars]
        known = [operand for operand in operands if operand is not None]
        products = [product for operand in known for product in operand if product]
        # What is made of leaves alone is one leaf.
        if len(known) < len(operands) or (products and not any(map(depends_on_x, products))):
            return None
        return _ARITHMETIC[name](_Step(self, eqn.params), *known)

    def _row(self, atom: Atom, index: int) -> Polynomial | None:
        """Of statistics that are stacked, so that one exchange serves them all."""
        eqn, self._visits = self.graph.producer(atom), self._visits + 1
        if not eqn or self.graph.position[eqn] <= self._start or self._visits > _MOST_EQUATIONS:
            return None
        name, value = eqn.primitive.name, None
        if name in ("stack", "concatenate") and len(eqn.invars) == atom.aval.shape[0]:
            is_first = eqn.params.get("axis", eqn.params.get("dimension")) == 0
            are_rows = len({part.aval.shape for part in eqn.invars}) == 1
            value = self.of(eqn.invars[index]) if is_first and are_rows else None
        elif eqn.invars and eqn.invars[0].aval.shape == atom.aval.shape:
            divisor = _constant(self.of(eqn.invars[1])) if name == "div" else None
            if (divisor or devices_of(eqn)) and (
                row := self._row(eqn.invars[0], index)
            ) is not None:
                value = _product(row, {ONE: 1 / divisor}) if divisor else _exchanged(row, eqn)
        if value is not None:
            self.eqns.add(eqn)
        return value

    def _spread(self, atom: Atom, to: tuple[int, ...]) -> Polynomial | None:
        value, shape = self.of(atom), atom.aval.shape
        if shape == to:
            return value
        return _mapped(value, lambda old: strides.broadcast(old, shape, to, range(len(shape))))

    def _cast(self, value: Polynomial, before: Any, after: Any) -> Polynomial | None:
        """A rounding is ignored only if it leaves as much as x has."""
        if not jnp.issubdtype(after, jnp.floating):
            return None
        if (number := _constant(value)) is not None:
            with np.errstate(all="ignore"):
                return _total([(ONE, float(np.asarray(number).astype(after)))])
        least = self.x.aval.dtype if any(map(depends_on_x, value)) else before
        holds = after == least or after.itemsize > least.itemsize
        return value if holds and jnp.issubdtype(before, jnp.floating) else None

    def _sum(self, value: Polynomial, shape: Any, axes: Sequence[int]) -> Polynomial | None:
        count = math.prod(shape[axis] for axis in axes)
        terms: list[tuple[Term, float]] = []
        if not isinstance(count, int):
            return None
        for product, weight in value.items():
            result, summed = {ONE: weight * count}, 0
            for symbol, power in product:
                if (found := strides.reduced(symbol.strides, shape, axes)) is None:
                    return None
                meaning, (left, varies) = symbol.meaning, found
                if varies:
                    is_square = power == 2 and meaning == Mean(1) and self.is_x(symbol)
                    summed += 1
                    if summed > 1 or not isinstance(meaning, Mean) or not (power == 1 or is_square):
                        return None
                    meaning, power = Mean(meaning.power * power), 1
                result = _product(result, {frozenset([(Symbol(meaning, left), power)]): 1.0})
            terms += result.items()
        return _total(terms)

    def is_near(self, a: float, b: float) -> bool:
        is_double = self.x.aval.dtype.itemsize == 8
        return math.isclose(a, b, rel_tol=_ROUNDING_IN_64_BITS if is_double else _ROUNDING)

    def as_deviation(self, value: Polynomial) -> tuple[Symbol, float] | None:
        """The deviation whose square it is, times a positive weight."""
        terms = dict(value)
        constant = terms.pop(ONE, 0.0)
        powers = (item for product in terms for item in product)
        symbol, power = next((item for item in powers if item[0].meaning != Mean(1)), (None, 0))
        if symbol is None or not 0 < (weight := terms.pop(term(*[symbol] * power), 0)) < math.inf:
            return None
        mean, meaning = Symbol(Mean(1), symbol.strides), symbol.meaning
        if (meaning, power) == (Mean(2), 1):
            is_centred = self.is_near(terms.get(term(mean, mean), 0), -weight)
            terms = {} if is_centred and len(terms) == 1 else terms
            meaning, power = Deviation(is_centred, 0), 2
        weight = 1.0 if self.is_near(weight, 1) else weight
        if terms or power != 2 or not isinstance(meaning, Deviation):
            return None
        if not 0 <= (more := constant / weight) < math.inf:
            return None
        floor = meaning.floor and meaning.floor + more
        return Symbol(
            Deviation(meaning.is_centred, meaning.epsilon + more, floor), symbol.strides
        ), weight

    def is_x(self, symbol: Symbol) -> bool:
        """Whether it is x itself, which is its mean over nothing."""
        told_apart = math.prod(run.size for run in symbol.strides if run.stride)
        return symbol.meaning == Mean(1) and told_apart == self.x.aval.size


class _Step(NamedTuple):
    formula: Formula
    params: dict[str, Any]


def _power(step: _Step, value: Polynomial, exponent: float | None) -> Polynomial | None:
    if exponent in (0.5, -0.5):
        root = step.formula.as_deviation(value)
        return root and {frozenset([(root[0], int(2 * exponent))]): root[1] ** exponent}
    if exponent == -1 and len(value) == 1:
        ((product, weight),) = value.items()
        return {frozenset((symbol, -n) for symbol, n in product): 1 / weight}
    return _product(value, value) if exponent == 2 else None


def _quotient(step: _Step, a: Polynomial, b: Polynomial) -> Polynomial | None:
    inverse = _power(step, b, -1)
    return None if inverse is None else _product(a, inverse)


def _maximum(step: _Step, a: Polynomial, b: Polynomial) -> Polynomial | None:
    """A floor under a deviation, or under its square. Only rounding could make those negative."""
    value, least = (b, _constant(a)) if _constant(b) is None else (a, _constant(b))
    power = 2 if step.formula.as_deviation(value) else 1
    found = step.formula.as_deviation(value if power == 2 else _product(value, value))
    if found is None or least is None or (power == 1 and min(value.values()) < 0):
        return None
    if least <= 0:
        return value
    (meaning, where), weight = found
    assert isinstance(meaning, Deviation)
    floor = max(meaning.floor, (least if power == 2 else least * least) / weight)
    if not _LEAST_FLOOR < floor < 1 / _LEAST_FLOOR:
        return None
    floored = Symbol(dataclasses.replace(meaning, floor=floor), where)
    return {term(*[floored] * power): weight ** (power / 2)}


def _greater(_: Any, a: Polynomial, b: Polynomial) -> Polynomial | None:
    u, v = _constant(a), _constant(b)
    return None if u is None or v is None else _total([(ONE, float(u > v))])


def _selected(_: Any, which: Polynomial, *cases: Polynomial) -> Polynomial | None:
    """`jnp.var` asks whether its divisor is positive."""
    index = _constant(which)
    return cases[int(index)] if index is not None and index in range(len(cases)) else None


_MINUS = {ONE: -1.0}
_ARITHMETIC: dict[str, Callable[..., Polynomial | None]] = {
    "add": lambda _, a, b: _total([*a.items(), *b.items()]),
    "sub": lambda _, a, b: _total([*a.items(), *_product(_MINUS, b).items()]),
    "neg": lambda _, a: _product(_MINUS, a),
    "mul": lambda _, a, b: _product(a, b),
    "div": _quotient,
    "square": lambda step, a: _power(step, a, 2),
    "sqrt": lambda step, a: _power(step, a, 0.5),
    "rsqrt": lambda step, a: _power(step, a, -0.5),
    "integer_pow": lambda step, a: _power(step, a, step.params["y"]),
    "pow": lambda step, a, b: _power(step, a, _constant(b)),
    "max": _maximum,
    "gt": _greater,
    "select_n": _selected,
}
