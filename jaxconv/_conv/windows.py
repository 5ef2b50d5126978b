"""A shard's windows, of a convolution or a pooling whose positions are split.

A call exchanges halos of only one array: x going forward, and dy going backward. Both gradients
then come from the shard's own x, which is thus neither exchanged again nor saved with its halos.
A call for the kernel's gradient alone exchanges x's instead, as stock JAX does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxconv._conv.geometry import Axis
from jaxconv._sharding.halos import Stretch
from jaxconv._sharding.split import Role, Split


def refusal_of(axes: Sequence[Axis], split: Split) -> str:
    return next(filter(None, (a.refusal_of(split.shards(i)) for i, a in enumerate(axes))), "")


def evened(axes: Sequence[Axis], split: Split) -> tuple[Axis, ...]:
    return tuple(a.evened(split.shards(i)) if split.of(i) else a for i, a in enumerate(axes))


class Windows(NamedTuple):
    split: Split
    axes: tuple[Axis, ...]  # the shard's, with the halos
    stretches: dict[int, Stretch]  # of the axes that are split

    @classmethod
    def of(cls, axes: Sequence[Axis], split: Split, reads_inputs: bool) -> "Windows":
        cut = Axis.by_outputs if reads_inputs else Axis.by_inputs
        parts = {i: cut(a, split.shards(i)) for i, a in enumerate(axes) if split.shards(i) > 1}
        own = tuple(parts[i][0] if i in parts else a for i, a in enumerate(axes))
        return cls(split, own, {i: stretch for i, (_, stretch) in parts.items()})

    @property
    def are_its_own(self) -> bool:
        """Whether the shard reads just what it holds."""
        return all(s.start == 0 and s.step == s.size == s.held for s in self.stretches.values())

    def read(self, array: jax.Array, roles: Sequence[Role], fill: float = 0) -> jax.Array:
        """One axis after the other, so that the corners come along."""
        for role, stretch in self.stretches.items():
            array = stretch.read(array, roles.index(role), self.split.of(role), fill)
        return array
