"""What a shard reads of its neighbours, inside `shard_map`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._sharding.split import MeshAxes


class Stretch(NamedTuple):
    """On one axis, shard i holds `held` positions, and reads `size` from `start + i * step`."""

    start: int
    step: int
    size: int
    held: int
    shards: int
    wraps: bool = False  # whether the first shard follows the last

    @property
    def halos(self) -> tuple[int, int]:
        """The most that a shard reads before its own positions, and behind them."""
        drift = (self.shards - 1) * (self.step - self.held)
        before = -self.start - min(drift, 0)
        behind = self.start + self.size - self.held + max(drift, 0)
        return max(before, 0), max(behind, 0)

    @property
    def refusal(self) -> str:
        widest = max(self.halos)
        return f"a halo of {widest} is wider than a shard of {self.held}" * (widest > self.held)

    def read(self, array: jax.Array, axis: int, names: MeshAxes, fill: float = 0) -> jax.Array:
        """Beyond the whole array's ends, that is `fill`, unless it wraps."""
        (before, behind), parts = self.halos, [array]
        for distance, missing in enumerate(range(before, 0, -self.held), 1):
            edge = lax.slice_in_dim(array, max(self.held - missing, 0), None, axis=axis)
            parts.insert(0, _shifted(edge, names, distance, fill, self.wraps))
        for distance, missing in enumerate(range(behind, 0, -self.held), 1):
            edge = lax.slice_in_dim(array, 0, min(missing, self.held), axis=axis)
            parts.append(_shifted(edge, names, -distance, fill, self.wraps))
        array, first = jnp.concatenate(parts, axis), self.start + before
        if self.step == self.held:
            return lax.slice_in_dim(array, first, first + self.size, axis=axis)
        drift = lax.axis_index(names) * (self.step - self.held)
        return lax.dynamic_slice_in_dim(array, first + drift, self.size, axis)


def _shifted(edge: jax.Array, names: MeshAxes, by: int, fill: float, wraps: bool) -> jax.Array:
    """Each shard's, on the shard so much further. Those that are left without get `fill`."""
    # `ppermute` numbers devices in the mesh's order, whatever that of the names.
    mesh = jax.sharding.get_abstract_mesh()
    ordered = tuple(name for name in mesh.axis_names if name in names)
    devices = np.arange(lax.axis_size(names)).reshape([mesh.shape[name] for name in ordered])
    line = devices.transpose([ordered.index(name) for name in names]).ravel().tolist()
    count = len(line)
    pairs = [
        (line[i], line[(i + by) % count]) for i in range(count) if wraps or 0 <= i + by < count
    ]
    received = lax.ppermute(edge, ordered, pairs)
    if not fill:
        return received
    source = lax.axis_index(names) - by
    return jnp.where((source < 0) | (source >= count), fill, received)
