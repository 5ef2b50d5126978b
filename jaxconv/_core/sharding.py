"""Types under meshes: explicit shardings, and `shard_map`'s varying axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxconv._core.problem import Arrays, Problem, Results, Shape


def spec_of(aval: Any) -> tuple[Any, ...]:
    """The mesh axes that the type names for each array axis."""
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def _sharding(mesh: Any, ndim: int, leading: Sequence[Any]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*leading, *[None] * (ndim - len(leading))))


def derived_type(like: Any, shape: Shape, dtype: np.dtype, leading: Sequence[Any] = ()) -> Any:
    """A type on the mesh of `like`, varying as it does, with only its leading axes sharded."""
    sharding = _sharding(like.sharding.mesh, len(shape), leading)
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def resharded(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    if not sharding.mesh.explicit_axes or jax.typeof(array).sharding == sharding:
        return array
    return jax.sharding.reshard(array, sharding)


def broadcast_like(array: jax.Array, aval: Any) -> jax.Array:
    explicit = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.numpy.broadcast_to(array, aval.shape, out_sharding=explicit)


def split_by_batch(array: jax.Array, data: jax.Array, axis: int | None) -> jax.Array:
    """Leaves `array` whole but for `axis`, which is split like that axis of `data`."""
    aval = jax.typeof(data)
    mesh = jax.typeof(array).sharding.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    leading = [] if axis is None else [None] * axis + [spec_of(aval)[axis]]
    return resharded(array, _sharding(mesh, array.ndim, leading))


def varying_together(arrays: Arrays) -> dict[str, jax.Array]:
    """Makes all vary along the same manual axes, so that gradients are summed by the transpose."""
    varying = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    everything = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(array, tuple(sorted(everything - varying[name], key=str)), to="varying")
        for name, array in arrays.items()
    }


def automatic_devices(axis_context: Any, mesh: Any) -> int:
    """Over how many devices XLA's partitioner, and not the types, may spread a call."""
    if hasattr(axis_context, "num_devices"):
        devices = axis_context.num_devices
    else:
        sizes = axis_context.mesh.shape
        devices = math.prod(n for axis, n in sizes.items() if axis not in axis_context.manual_axes)
    return max(devices // math.prod(mesh.shape[axis] for axis in mesh.explicit_axes), 1)


def on_each_shard(
    function: Callable[[Arrays], Arrays], problem: Problem, arrays: Arrays, results: Results
) -> Arrays:
    """Runs `function` on the local part of the batch wherever the types say how it is split."""
    name = problem.data_name(arrays)
    assert name is not None
    data = jax.typeof(arrays[name])
    mesh = data.sharding.mesh
    if not mesh.explicit_axes:
        return function(arrays)
    batch = spec_of(data)[: len(problem.batch_shape(name, data))]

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
