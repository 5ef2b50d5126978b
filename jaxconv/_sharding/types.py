"""Types under meshes: explicit shardings, and `shard_map`'s varying axes."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxconv._arrays import Arrays, Shape


def spec_of(aval: Any) -> tuple[Any, ...]:
    """The mesh axes that the type names for each array axis."""
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def leading_sharding(mesh: Any, ndim: int, leading: Sequence[Any]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*leading, *[None] * (ndim - len(leading))))


def derived_type(like: Any, shape: Shape, dtype: np.dtype, leading: Sequence[Any] = ()) -> Any:
    """A type on the mesh of `like`, varying as it does, with only its leading axes sharded."""
    sharding = leading_sharding(like.sharding.mesh, len(shape), leading)
    return like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def resharded(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    if not sharding.mesh.explicit_axes or jax.typeof(array).sharding == sharding:
        return array
    return jax.sharding.reshard(array, sharding)


def untyped(function: Callable[..., Any], mesh: Any, specs: Any) -> Callable[..., Any]:
    """The same with explicit axes left to XLA, but for the results, which get `specs`."""

    def run(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(
                *args
            )

    return run


def broadcast_like(array: jax.Array, aval: Any) -> jax.Array:
    explicit = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.numpy.broadcast_to(array, aval.shape, out_sharding=explicit)


def varying_together(arrays: Arrays) -> dict[str, jax.Array]:
    """Makes all vary along the same manual axes, so that gradients are summed by the transpose."""
    varying = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    everything = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(array, tuple(sorted(everything - varying[name], key=str)), to="varying")
        for name, array in arrays.items()
    }


def not_varying(aval: Any, names: Collection[Hashable]) -> Any:
    """The type, but alike along these manual axes."""
    own = aval.manual_axis_type
    return (
        aval.update(manual_axis_type=own.update(varying=own.varying - set(names)))
        if names
        else aval
    )


def splits_only(aval: Any, axis: int | None = None) -> bool:
    """Whether the type has every other axis whole."""
    return not any(names for i, names in enumerate(spec_of(aval)) if i != axis)
