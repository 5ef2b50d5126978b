"""Calls whose batch is split over devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxconv._arrays import Arrays, Results
from jaxconv._sharding.types import leading_sharding, resharded, spec_of


def split_by_batch(array: jax.Array, data: jax.Array, axis: int | None) -> jax.Array:
    """Leaves `array` whole but for `axis`, which is split like that axis of `data`."""
    aval = jax.typeof(data)
    mesh = jax.typeof(array).sharding.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    leading = [] if axis is None else [None] * axis + [spec_of(aval)[axis]]
    return resharded(array, leading_sharding(mesh, array.ndim, leading))


def split_like(array: jax.Array, data: jax.Array, rank: int) -> jax.Array:
    """Splits the first `rank` axes like `data`'s, unless they are shared, and no others."""
    aval = jax.typeof(data)
    mesh = jax.typeof(array).sharding.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    sizes = zip(array.shape[:rank], aval.shape, spec_of(aval), strict=False)
    leading = [axes if own == size else None for own, size, axes in sizes]
    return resharded(array, leading_sharding(mesh, array.ndim, leading))


def automatic_devices(axis_context: Any, mesh: Any) -> int:
    """Over how many devices XLA's partitioner, and not the types, may spread a call."""
    if hasattr(axis_context, "num_devices"):
        devices = axis_context.num_devices
    else:
        sizes = axis_context.mesh.shape
        devices = math.prod(n for axis, n in sizes.items() if axis not in axis_context.manual_axes)
    return max(devices // math.prod(mesh.shape[axis] for axis in mesh.explicit_axes), 1)


def on_each_shard(
    function: Callable[[Arrays], Arrays], arrays: Arrays, data: Any, rank: int, results: Results
) -> Arrays:
    """Runs `function` on the local part of the batch wherever the types say how it is split.

    `data` is the type of an array that has all `rank` batch axes.
    """
    mesh = data.sharding.mesh
    if not mesh.explicit_axes:
        return function(arrays)
    batch = spec_of(data)[:rank]

    def local(arrays: Arrays) -> Arrays:
        outputs = function(arrays)
        across = {
            name: tuple(jax.tree.leaves([batch[i] for i in summed])) for name, summed in results
        }
        return {
            name: jax.lax.psum(outputs[name], axes) if axes else outputs[name]
            for name, axes in across.items()
        }

    out_specs = {
        name: PartitionSpec(*(None if i in summed else axes for i, axes in enumerate(batch)))
        for name, summed in results
    }
    in_specs = {name: jax.typeof(array).sharding.spec for name, array in arrays.items()}
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=out_specs,
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )(dict(arrays))
