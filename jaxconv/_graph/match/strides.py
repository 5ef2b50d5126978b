"""Which element of a source each element of an array is, through reshapes, transposes and copies.

As in NumPy, that takes sizes and strides, and a stride of 0 repeats an element. Here they are not
tied to the array's axes, so a reshape changes nothing, and equal arrangements compare equal.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxconv._arrays import Shape
from jaxconv._graph.match.jaxprs import Equation

MOVES = frozenset(
    ("reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "pvary", "reshard")
)


class Run(NamedTuple):
    size: int
    stride: int


Strides = tuple[Run, ...]  # outermost first


def joined(parts: Iterable[Iterable[Run]]) -> Strides:
    runs: list[Run] = []
    for run in (run for part in parts for run in part if run.size != 1):
        if runs and runs[-1].stride == run.size * run.stride:
            run = Run(runs.pop().size * run.size, run.stride)
        runs.append(run)
    return tuple(runs)


def of_source(shape: Shape) -> Strides:
    return joined([[Run(math.prod(shape), 1)]])


def varies(strides: Strides) -> bool:
    return any(run.stride for run in strides)


def by_axis(strides: Strides, shape: Shape) -> list[Strides] | None:
    """None if an axis ends in the middle of a run."""
    runs, axes = list(strides), []
    for size in reversed(shape):
        own = []
        while size != 1:
            run = runs.pop()
            if size % run.size != 0:
                if run.size % size != 0:
                    return None
                runs.append(Run(run.size // size, run.stride * size))
                run = Run(size, run.stride)
            own.append(run)
            size //= run.size
        axes.append(tuple(reversed(own)))
    return axes[::-1]


def broadcast(strides: Strides, shape: Shape, to: Shape, axes: Sequence[int]) -> Strides | None:
    if (parts := by_axis(strides, shape)) is None:
        return None
    own = dict(zip(axes, parts, strict=True))
    return joined(own.get(axis) or [Run(size, 0)] for axis, size in enumerate(to))


def moved(strides: Strides, eqn: Equation) -> Strides | None:
    """After one of the `MOVES`."""
    shape, params = eqn.invars[0].aval.shape, eqn.params
    if eqn.primitive.name == "broadcast_in_dim":
        return broadcast(strides, shape, eqn.outvars[0].aval.shape, params["broadcast_dimensions"])
    order = params.get("permutation", eqn.primitive.name == "reshape" and params["dimensions"])
    if not order:
        return strides
    parts = by_axis(strides, shape)
    return None if parts is None else joined(parts[axis] for axis in order)


def reduced(strides: Strides, shape: Shape, axes: Collection[int]) -> tuple[Strides, bool] | None:
    """What is left without those axes, and whether the elements differ along them."""
    if (parts := by_axis(strides, shape)) is None:
        return None
    left = joined(part for axis, part in enumerate(parts) if axis not in axes)
    return left, any(varies(parts[axis]) for axis in axes)


def arranged(source: jax.Array, axes: Sequence[Strides]) -> jax.Array:
    """The array that has these axes, but with size 1 along those that only repeat."""
    axes = [axis if varies(axis) else () for axis in axes]
    runs = joined(axes)
    real = [run for run in runs if run.stride]
    stored = sorted(real, key=lambda run: -run.stride)
    if stored != real:
        source = source.reshape([run.size for run in stored])
        source = source.transpose([stored.index(run) for run in real])
    if len(real) < len(runs):
        kept = np.flatnonzero([run.stride for run in runs]).tolist()
        source = source.reshape([run.size for run in real])
        source = lax.broadcast_in_dim(source, [run.size for run in runs], kept)
    return source.reshape([math.prod(run.size for run in axis) for axis in axes])
