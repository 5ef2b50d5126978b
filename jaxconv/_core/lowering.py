"""Lowers a forward or backward primitive to a custom call, or to plain JAX."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxconv._core import native, sharding
from jaxconv._core.custom_call import custom_call
from jaxconv._core.instances import Folding
from jaxconv._core.problem import Arrays, Problem, Results, Shape

PlainForm = Callable[[Any, Arrays, Results], Arrays]


def refuse(problem_name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"implementation='native' cannot run this {problem_name}: {reason}")


def own_batch(batch: Shape, summed: tuple[int, ...]) -> Shape:
    return tuple(1 if i in summed else size for i, size in enumerate(batch))


def _select(
    target: str,
    platform: str,
    folding: Folding,
    operands: Mapping[str, Shape],
    results: Mapping[str, Shape],
) -> native.Selection:
    """What would run a call on arrays with these batch axes."""
    problem = folding.problem
    symbolic = not isinstance(math.prod(folding.batch), int)

    def buffer(name: str, own: Shape) -> tuple[str, str, Shape]:
        count, *item = folding.shape(name, own)[len(folding.shard_axis) :]
        return name, problem.item_dtype(name).name, (1 if symbolic else count, *item)

    buffers = [[buffer(*entry) for entry in side.items()] for side in (operands, results)]
    return native.select(target, platform, buffers[0], buffers[1], problem.attributes())


def _for_kernels(problem: Problem, operands: Collection[str], results: Results) -> Results:
    names = [name for name, _ in results]
    wanted = problem.kernel_gradients(names) if "dy" in operands else names
    return tuple(result for result in results if result[0] in wanted)


def selection_for(
    target: str, platform: str, problem: Problem, types: Mapping[str, Any], results: Results
) -> native.Selection | None:
    """What would run a primitive on one device; None if it needs no kernel."""
    operands = {name: problem.batch_shape(name, aval) for name, aval in types.items()}
    batch = next(iter(operands.values()))
    wanted = {
        name: own_batch(batch, summed) for name, summed in _for_kernels(problem, types, results)
    }
    if not wanted or 0 in batch:
        return None
    return _select(
        target, platform, Folding(problem.lowered_for(platform), batch, 1), operands, wanted
    )


def _call_kernels(
    target: str, platform: str, folding: Folding, arrays: Arrays, results: Results
) -> Arrays:
    """The results from one custom call; none if XLA is to compute them."""
    problem = folding.problem
    operands = {name: problem.batch_shape(name, array) for name, array in arrays.items()}
    wanted = {name: own_batch(folding.batch, summed) for name, summed in results}
    selection = _select(target, platform, folding, operands, wanted)
    if selection.reason and problem.options.implementation != "native":
        return {}
    if not selection.engines:
        raise refuse(f"{problem.op} on {platform}", selection.reason)

    types = {
        name: (folding.shape(name, own), problem.item_dtype(name)) for name, own in wanted.items()
    }
    samples = math.prod(folding.batch) // folding.shards
    if platform == "cuda" and isinstance(samples, int) and problem.stays_out_of_graphs(samples):
        target += "_uncaptured"
    if selection.fixed_bytes or selection.bytes_per_sample:
        size = selection.fixed_bytes + selection.bytes_per_sample * samples
        types["workspace"] = (*folding.shard_axis, size), np.dtype(np.uint8)
    buffers = {name: folding.fold(name, array) for name, array in arrays.items()}
    attributes = problem.attributes() | {"shard_axis": len(folding.shard_axis)}
    outputs = custom_call(target, buffers, types, attributes)
    return {name: folding.unfold(name, outputs[name], own) for name, own in wanted.items()}


def lowering_rule(target: str, plain: PlainForm, platform: str) -> Callable[..., Any]:
    def rule(
        ctx: Any, *args: Any, problem: Problem, operands: tuple[str, ...], results: Results
    ) -> Any:
        mesh = ctx.avals_in[0].sharding.mesh
        devices = sharding.automatic_devices(ctx.module_context.axis_context, mesh)
        names = [name for name, _ in results]

        def compute(arrays: Arrays) -> Arrays:
            first = arrays[operands[0]]
            batch = problem.batch_shape(operands[0], first)
            if 0 in batch:
                return {
                    name: jax.lax.full_like(
                        first,
                        0,
                        problem.item_dtype(name),
                        own_batch(batch, summed) + problem.item_shape(name),
                    )
                    for name, summed in results
                }
            outputs: Arrays = {}
            if wanted := _for_kernels(problem, operands, results):
                instanced = [
                    name for name, summed in wanted if math.prod(own_batch(batch, summed)) != 1
                ]
                lowered = problem.lowered_for(platform, instanced)
                ordered = problem.converted({name: arrays[name] for name in operands}, lowered)
                folding = Folding.over(lowered, batch, devices)
                outputs = _call_kernels(target, platform, folding, ordered, wanted)
                if platform == "cuda" and devices == 1:
                    outputs = lowered.shielded(outputs)
                outputs = lowered.converted(outputs, problem)
            if rest := tuple(result for result in results if result[0] not in outputs):
                lowered = problem.lowered_for(None)
                computed = plain(lowered, problem.converted(arrays, lowered), rest)
                outputs = {**outputs, **lowered.converted(computed, problem)}
            return outputs

        def flat(*args: jax.Array) -> list[jax.Array]:
            arrays = dict(zip(operands, args, strict=True))
            outputs = sharding.on_each_shard(compute, problem, arrays, results)
            return [outputs[name] for name in names]

        return mlir.lower_fun(flat)(ctx, *args)

    return rule
