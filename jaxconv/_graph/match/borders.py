"""Finds padding that is copied from the array itself, as `jnp.pad` or a model writes that out."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxconv._conv.geometry import Mode
from jaxconv._graph.internals import name_of
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation

Border = tuple[int, int, Mode]  # the positions before and behind
# In a row, and to make one part of each. That keeps tracing linear.
_MOST_JOINS, _MOST_STEPS = 8, 4


def _is_only_along(eqn: Equation, axis: int) -> bool:
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    return before[:axis] + before[axis + 1 :] == after[:axis] + after[axis + 1 :]


def _copied(
    graph: Graph, atom: Atom, core: Atom, axis: int, steps: int = _MOST_STEPS
) -> tuple[np.ndarray, list[Equation]] | None:
    """Which positions of `core` it holds, and the equations that only make it."""
    if atom is core:
        return np.arange(core.aval.shape[axis]), []
    eqn: Equation = graph.producer(atom)
    if not steps or eqn is None or eqn in graph.taken or len(graph.users(atom)) > 1:
        return None
    name, p, eqns = name_of(eqn), eqn.params, [eqn]
    if name == "reshape":  # of a broadcast, as `jnp.repeat` has it
        spread: Equation = graph.producer(eqn.invars[0])
        kept = tuple(i for i in range(atom.aval.ndim + 1) if i != axis + 1)
        if spread is None or spread.params.get("broadcast_dimensions") != kept or p["dimensions"]:
            return None
        shape, own = spread.outvars[0].aval.shape, spread.invars[0].aval.shape
        merged = (*own[:axis], own[axis] * shape[axis + 1], *own[axis + 1 :])
        if atom.aval.shape != merged or len(graph.users(eqn.invars[0])) > 1:
            return None
        eqns.append(spread)
        step = functools.partial(np.repeat, repeats=shape[axis + 1])
    elif name == "rev" and tuple(p["dimensions"]) == (axis,):
        step = functools.partial(np.flip)
    elif name == "slice" and _is_only_along(eqn, axis):
        stride = p["strides"][axis] if p["strides"] else 1
        step = functools.partial(
            np.take, indices=np.arange(p["start_indices"][axis], p["limit_indices"][axis], stride)
        )
    else:
        return None
    found = _copied(graph, eqns[-1].invars[0], core, axis, steps - 1)
    return found and (step(found[0]), eqns + found[1])


def _unused_slices(graph: Graph, atom: Atom) -> list[Equation]:
    """`jnp.pad` leaves some, which would count as other readers."""
    slices = (user for user in graph.users(atom) if user and name_of(user) == "slice")
    return [eqn for eqn in slices if eqn not in graph.taken and not graph.users(eqn.outvars[0])]


def _peeled(chain: Chain) -> tuple[Chain, int, np.ndarray] | None:
    """Past a concatenation of one array with copies of its parts: the axis, and its positions."""
    graph, eqn = chain.graph, chain.graph.producer(chain.var)
    if eqn is None or eqn in graph.taken or name_of(eqn) != "concatenate":
        return None
    unused = _unused_slices(graph, chain.var)
    users = [user for user in graph.users(chain.var) if user not in unused]
    if len(users) > 1 and not set(users) <= set(chain.eqns):
        return None
    axis = eqn.params["dimension"]
    for core in sorted(eqn.invars, key=lambda atom: -atom.aval.shape[axis]):
        parts = [part for atom in eqn.invars if (part := _copied(graph, atom, core, axis))]
        if len(parts) == len(eqn.invars):
            unused += _unused_slices(graph, core)
            for step in (eqn, *unused, *(step for _, steps in parts for step in steps)):
                chain = chain.across(step, core, chain.view.resized(core.aval.shape))
            return chain, axis, np.concatenate([positions for positions, _ in parts])
    return None


def _border(positions: np.ndarray, size: int) -> Border | None:
    """If they are those of a padded axis of that size."""
    for low in np.flatnonzero(positions[: max(len(positions) - size + 1, 0)] == 0).tolist():
        widths = low, len(positions) - size - low
        for mode in (Mode.wrap, Mode.reflect, Mode.edge):
            if np.array_equal(positions, np.pad(np.arange(size), widths, mode.name)):  # type: ignore[call-overload]
                return *widths, mode
    return None


def borders_of(chain: Chain) -> Iterator[tuple[Chain, dict[int, Border]]]:
    """Ever longer chains, each with the borders that it has passed along each axis."""
    passed: dict[int, np.ndarray] = {}
    for _ in range(_MOST_JOINS):
        if not (peeled := _peeled(chain)):
            return
        chain, axis, positions = peeled
        passed[axis] = positions[passed[axis]] if axis in passed else positions
        found = {axis: _border(own, chain.var.aval.shape[axis]) for axis, own in passed.items()}
        if all(found.values()):
            yield (
                chain,
                {axis: border for axis, border in found.items() if border and sum(border[:2])},
            )
