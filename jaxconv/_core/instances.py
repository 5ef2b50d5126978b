"""Folds batch axes into what the handlers take: shards, samples and parameter instances.

Of a shard's N samples, a parameter comes in P instances, and sample n uses instance n // (N / P).
That describes any parameter whose own batch axes come first, at no cost. Others are broadcast.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxconv._arrays import Shape
from jaxconv._core.problem import Problem


@dataclasses.dataclass(frozen=True)
class Folding:
    problem: Problem
    batch: Shape
    shards: int

    @classmethod
    def over(cls, problem: Problem, batch: Shape, devices: int) -> "Folding":
        samples = math.prod(batch)
        return cls(problem, batch, math.gcd(devices, samples) if isinstance(samples, int) else 1)

    @property
    def shard_axis(self) -> Shape:
        """None for one shard: XLA would fuse the reshape into a producer, and run that twice."""
        return (self.shards,) if self.shards > 1 else ()

    def _instances(self, own: Shape) -> tuple[Shape, int]:
        """The instances' batch axes, and how many copies of each divide evenly among shards."""
        last = max((i for i, size in enumerate(own) if size != 1), default=-1)
        prefix = self.batch[: last + 1] + (1,) * (len(own) - last - 1)
        copies = 1 if self.shards == 1 else self.shards // math.gcd(self.shards, math.prod(prefix))
        return prefix, copies

    def shape(self, name: str, own: Shape) -> Shape:
        """The buffer of an array whose own batch axes are `own`."""
        prefix, copies = self._instances(own)
        count = math.prod(prefix) * copies // self.shards
        return (*self.shard_axis, count, *self.problem.item_shape(name))

    def fold(self, name: str, array: jax.Array) -> jax.Array:
        own, item = self.problem.batch_shape(name, array), self.problem.item_shape(name)
        prefix, copies = self._instances(own)
        if prefix != own or copies > 1:
            array = jnp.broadcast_to(jnp.expand_dims(array, len(own)), (*prefix, copies, *item))
        return jax.lax.reshape(array, self.shape(name, own))

    def unfold(self, name: str, buffer: jax.Array, own: Shape) -> jax.Array:
        """The transpose of `fold`."""
        item = self.problem.item_shape(name)
        prefix, copies = self._instances(own)
        if prefix != own or copies > 1:
            summed = [i for i, size in enumerate(own) if size == 1] + [len(own)]
            buffer = self.problem.total(name, buffer.reshape(*prefix, copies, *item), tuple(summed))
        return jax.lax.reshape(buffer, (*own, *item))
