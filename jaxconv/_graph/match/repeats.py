"""Recognises that an array repeats each element of a smaller one, however that is spelt."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from jaxconv._arrays import Shape
from jaxconv._core.arguments import is_static
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation, opened

# What indices are computed with.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type", "reshape"), np.ravel),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"floor": np.floor, "lt": np.less, "select_n": lambda which, *cases: np.choose(which, cases)},
}
_MOST_INDEX_DEPTH = 12


class Repeats(NamedTuple):
    """The chain's variable, reshaped to `shape`, is what is repeated along each axis."""

    chain: Chain
    shape: Shape
    factors: Shape


def _vector(graph: Graph, atom: Atom, depth: int = _MOST_INDEX_DEPTH) -> Any:
    """The elements of a constant with one long axis at most, flat; None for anything else."""
    aval = atom.aval
    if not depth or not is_static(aval.shape) or sum(size != 1 for size in aval.shape) > 1:
        return None
    if isinstance(atom, Literal):
        return np.ravel(np.asarray(atom.val, aval.dtype))
    eqn = graph.producer(atom)
    if eqn and eqn.primitive.name == "iota" and aval.ndim == 1:
        return np.arange(aval.size, dtype=aval.dtype)
    if eqn is None or eqn.primitive.name not in _IN_NUMPY:
        return None
    operands = [_vector(graph, operand, depth - 1) for operand in eqn.invars]
    if any(operand is None for operand in operands):
        return None
    with np.errstate(all="ignore"):
        return np.broadcast_to(_IN_NUMPY[eqn.primitive.name](*operands), aval.size).astype(
            aval.dtype
        )


def _by_gather(chain: Chain, eqn: Equation) -> tuple[Chain, Shape] | None:
    """`x[:, indices]`, as in `jax.image.resize`."""
    (small, indices), large = eqn.invars, chain.var.aval.shape
    numbers, sizes = eqn.params["dimension_numbers"], small.aval.shape
    if len(sizes) != len(large) or len(numbers.start_index_map) != 1:
        return None
    (axis,) = numbers.start_index_map
    others = tuple(i for i in range(len(sizes)) if i != axis)
    is_whole = all(sizes[i] == large[i] for i in others)
    if not is_whole or numbers.offset_dims != others or numbers.collapsed_slice_dims != (axis,):
        return None
    taken = _vector(chain.graph, indices)
    factor = 0 if taken is None or not is_static(sizes[axis:][:1]) else len(taken) // sizes[axis]
    if not factor or not np.array_equal(taken, np.arange(sizes[axis]).repeat(factor)):
        return None
    return chain.across(eqn, small), tuple(1 if i in others else factor for i in range(len(sizes)))


def _by_reshape(chain: Chain, eqn: Equation) -> tuple[Chain, Shape] | None:
    """New axes that hold copies, each merged into the axis before it, as in `jnp.repeat`."""
    source = chain.across(eqn, eqn.invars[0])
    spread, parts = source.neighbour(onward=False), source.var.aval.shape
    if not spread or spread.primitive.name not in ("broadcast_in_dim", "tile"):
        return None
    kept = spread.params.get("broadcast_dimensions", range(len(parts)))
    own = dict(zip(kept, spread.invars[0].aval.shape, strict=True))
    if eqn.params["dimensions"] is not None or list(kept) != sorted(kept):
        return None
    # From the innermost part outwards. Copies of more than one element are no repeats.
    waiting = [(size, own.get(i, 1)) for i, size in enumerate(parts) if size != 1]
    factors = []
    for size in reversed(chain.var.aval.shape):
        merged = factor = 1
        while merged != size and waiting:
            part, before = waiting.pop()
            if part != before and (before != 1 or merged != factor):
                return None
            merged, factor = merged * part, factor * (part if before == 1 else 1)
        if merged != size:
            return None
        factors.append(factor)
    return source.across(spread, spread.invars[0]), tuple(reversed(factors))


def _by_call(chain: Chain, eqn: Equation) -> tuple[Chain, Shape] | None:
    """A `jit` that does nothing else."""
    body = eqn.params["jaxpr"]
    if len(eqn.invars) != 1 or len(eqn.outvars) != 1 or body.effects:
        return None
    graph = Graph(body)
    inner = repeats_in(Chain.start(graph, graph.outvars[0]))
    is_all = inner.chain.var is opened(body).invars[0] and math.prod(inner.factors) != 1
    return (chain.across(eqn, eqn.invars[0]), inner.factors) if is_all else None


_STEPS = {"gather": _by_gather, "reshape": _by_reshape, "jit": _by_call}


def repeats_by(chain: Chain, eqn: Equation) -> Shape | None:
    """The factors, if the gather or `jit` that makes the chain's variable repeats its operand."""
    step = _STEPS[eqn.primitive.name](chain, eqn)
    if not step or not is_static(step[1]):
        return None
    small, large = eqn.invars[0].aval.shape, chain.var.aval.shape
    return (
        step[1]
        if len(small) == len(large) and tuple(map(operator.mul, small, step[1])) == large
        else None
    )


def repeats_in(chain: Chain) -> Repeats:
    """Back along `chain` for as long as it repeats elements. Without any, all factors are 1."""
    found = Repeats(chain, chain.var.aval.shape, (1,) * chain.var.aval.ndim)
    while found.chain.var.aval.shape == found.shape and 0 not in found.shape:
        eqn = found.chain.neighbour(onward=False)
        step = eqn and eqn.primitive.name in _STEPS and _STEPS[eqn.primitive.name](found.chain, eqn)
        if not step or not is_static(step[1]):
            break
        shape = tuple(size // factor for size, factor in zip(found.shape, step[1], strict=True))
        found = Repeats(
            step[0], shape, tuple(map(math.prod, zip(found.factors, step[1], strict=True)))
        )
    return found
