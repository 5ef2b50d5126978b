"""Calls whose arrays are split over a mesh. Their primitives stand for the whole call.

So derivatives, batching and what is saved know nothing of shards. Only lowering takes a call apart,
with `shard_map`, into exchanges and a call on each shard.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxconv._arrays import Arrays, Results, own_batch
from jaxconv._core.problem import Problem
from jaxconv._sharding.split import MeshAxes, Spec, Split, typed_spec
from jaxconv._sharding.types import derived_type, not_varying, resharded

P = TypeVar("P", bound=Problem)
# Sums parameters' gradients over the batch that shares them, and over these mesh axes too.
Total = Callable[[Arrays, MeshAxes], Arrays]


def _partition(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def with_split(problem: P, mesh: Any, types: Mapping[str, Any], specs: Mapping[str, Spec]) -> P:
    """The problem for arrays that lie so. `types` need only have shapes."""
    by_role = {
        problem.primal(name): dict(zip(problem.roles(name, types[name]), spec, strict=True))
        for name, spec in specs.items()
    }
    split, data = Split.following(mesh, by_role), problem.data_name(types)
    assert data is not None
    batch = problem.batch_shape(data, types[data])
    if dict(split.roles).keys() <= {-len(batch)}:
        return dataclasses.replace(problem, split=None)
    reasons = [split.uneven(role, size) for role, size in enumerate(batch, -len(batch))]
    reason = next(filter(None, reasons), "") or problem.refusal_of(split)
    return dataclasses.replace(problem, split=split._replace(refusal=reason))


def split_as_typed(problem: P, x: Any) -> P:
    """For an op whose result lies as x does. `x` is a type."""
    if not x.sharding.mesh.explicit_axes:
        return problem
    return with_split(problem, x.sharding.mesh, {"x": x}, {"x": typed_spec(x)})


def _spec(problem: Problem, name: str, array: Any, batch: Spec, only: Any) -> list[MeshAxes]:
    """With `only` those mesh axes. `batch` is from the type of an array that has it in full."""
    roles = problem.roles(name, array)
    typed = [() if role is None else names for role, names in zip(roles, batch, strict=False)]
    typed += [()] * (len(roles) - len(typed))
    own = problem.split.spec(roles, only) if problem.split else [()] * len(roles)
    return [first + second for first, second in zip(typed, own, strict=True)]


def _batch_spec(problem: Problem, name: str, data: Any) -> Spec:
    return typed_spec(data)[: len(problem.batch_shape(name, data))]


def result_type(
    problem: Problem, source: str, data: Any, name: str, summed: tuple[int, ...]
) -> Any:
    """`data` is the type of the operand `source`, which has the batch axes in full."""
    shape = own_batch(problem.batch_shape(source, data), summed) + problem.item_shape(name)
    like = jax.ShapeDtypeStruct(shape, problem.item_dtype(name))
    explicit = data.sharding.mesh.explicit_axes
    spec = (
        _spec(problem, name, like, _batch_spec(problem, source, data), explicit) if explicit else ()
    )
    aval = derived_type(data, shape, like.dtype, [names or None for names in spec])
    return not_varying(aval, problem.alike_over(name))


def placed(problem: Problem, inputs: Arrays) -> Arrays:
    """With the types that the primitives need: the batch as x has it, and the rest as the split."""
    types = {name: jax.typeof(array) for name, array in inputs.items()}
    meshes = [aval.sharding.mesh for aval in types.values() if aval.sharding.mesh.explicit_axes]
    if not meshes:
        return inputs
    batch, mesh = _batch_spec(problem, "x", types["x"]), meshes[0]
    specs = {name: _spec(problem, name, types[name], batch, mesh.explicit_axes) for name in types}
    return {
        name: resharded(array, NamedSharding(mesh, _partition(specs[name])))
        for name, array in inputs.items()
    }


def resized(arrays: Arrays, old: Problem, new: Problem, fill: float = 0) -> Arrays:
    """With `fill` behind each axis, or without its end. XLA fails to split some negative pads."""

    def one(name: str, array: jax.Array) -> jax.Array:
        shape = old.batch_shape(name, array) + new.item_shape(name)
        kept = array[tuple(map(slice, shape))]
        missing = [(0, n - size) for n, size in zip(shape, kept.shape, strict=True)]
        return jnp.pad(kept, missing, constant_values=fill)

    return {name: one(name, array) for name, array in arrays.items()}


def is_taken_apart(problem: Problem, data: Any) -> bool:
    return not problem.split.refusal if problem.split else bool(data.sharding.mesh.explicit_axes)


def on_each_shard(
    function: Callable[[Arrays, Total], Arrays], problem: Problem, arrays: Arrays, results: Results
) -> Arrays:
    source, data = next((name, jax.typeof(array)) for name, array in arrays.items())
    split = problem.split or Split(data.sharding.mesh)
    mesh = split.mesh if data.sharding.mesh.empty else data.sharding.mesh
    # XLA cannot exchange halos beside axes that are left to it.
    manual = frozenset(mesh.explicit_axes + (mesh.auto_axes if problem.split else ()))
    typed = _batch_spec(problem, source, data)
    batch = _spec(problem, source, data, typed, manual)[: len(typed)]

    def total(gradients: Arrays, others: MeshAxes) -> Arrays:
        across = {name: sum((batch[i] for i in summed), others) for name, summed in results}
        return {
            name: jax.lax.psum(array, across[name])
            if across[name] and problem.is_parameter(name)
            else array
            for name, array in gradients.items()
        }

    def specs(types: Mapping[str, Any]) -> dict[str, PartitionSpec]:
        return {
            name: _partition(_spec(problem, name, types[name], typed, manual)) for name in types
        }

    types = {name: result_type(problem, source, data, name, summed) for name, summed in results}
    return jax.shard_map(
        lambda local: dict(function(local, total)),
        mesh=mesh,
        in_specs=(specs(arrays),),
        out_specs=specs(types),
        axis_names=manual,
        check_vma=False,
    )(dict(arrays))
