"""Lowers a forward or backward primitive to a custom call, or to plain JAX."""

import dataclasses
import functools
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

# Computes the results of a problem's forward or backward pass.
Form = Callable[[Any, Arrays, Results], Arrays]


def refuse(problem_name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"implementation='native' cannot run this {problem_name}: {reason}")


def own_batch(batch: Shape, summed: tuple[int, ...]) -> Shape:
    return tuple(1 if i in summed else size for i, size in enumerate(batch))


def _select(
    target: str, platform: str, folding: Folding, arrays: Mapping[str, Any], results: Results
) -> native.Selection:
    """What would run a call on these arrays, or on arrays of these types."""
    problem = folding.problem
    symbolic = not isinstance(math.prod(folding.batch), int)

    def buffer(name: str, own: Shape) -> tuple[str, str, Shape]:
        count, *item = folding.shape(name, own)[len(folding.shard_axis) :]
        return name, problem.item_dtype(name).name, (1 if symbolic else count, *item)

    return native.select(
        target,
        platform,
        [buffer(name, problem.batch_shape(name, array)) for name, array in arrays.items()],
        [buffer(name, own_batch(folding.batch, summed)) for name, summed in results],
        problem.attributes(),
    )


def leaves_stages_to_xla(problem: Problem, selection: native.Selection) -> bool:
    """In a model, XLA can fuse them with the neighbouring layers, which a pass of ours cannot."""
    # "native" insists on those stages that the public function has.
    may = problem.options.implementation != "native" or "residual" in problem.input_names
    return problem.options.in_model and may and selection.adds_pass


def _for_kernels(problem: Problem, operands: Collection[str], results: Results) -> Results:
    names = [name for name, _ in results]
    wanted = problem.kernel_gradients(names) if "dy" in operands else names
    return tuple(result for result in results if result[0] in wanted)


def selection_for(
    target: str, platform: str, problem: Problem, types: Mapping[str, Any], results: Results
) -> native.Selection | None:
    """What would run a primitive on one device; None if it needs no kernel."""
    batch = problem.batch_shape(*next(iter(types.items())))
    wanted = _for_kernels(problem, types, results)
    if not wanted or 0 in batch:
        return None
    folding = Folding(problem.lowered_for(platform), batch, 1)
    return _select(target, platform, folding, types, wanted)


def _call_kernels(
    target: str,
    platform: str,
    folding: Folding,
    selection: native.Selection,
    arrays: Arrays,
    results: Results,
) -> Arrays:
    """The results from one custom call; none if XLA is to compute them."""
    problem = folding.problem
    wanted = {name: own_batch(folding.batch, summed) for name, summed in results}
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


@dataclasses.dataclass(frozen=True)
class Lowering:
    op: Any
    platform: str | None

    def rule(
        self, ctx: Any, *args: Any, problem: Problem, operands: tuple[str, ...], results: Results
    ) -> Any:
        mesh = ctx.avals_in[0].sharding.mesh
        devices = sharding.automatic_devices(ctx.module_context.axis_context, mesh)

        def flat(*args: jax.Array) -> list[jax.Array]:
            outputs = sharding.on_each_shard(
                lambda local: self._compute(devices, problem, local, results),
                problem,
                dict(zip(operands, args, strict=True)),
                results,
            )
            return [outputs[name] for name, _ in results]

        return mlir.lower_fun(flat)(ctx, *args)

    def _compute(self, devices: int, problem: Problem, arrays: Arrays, results: Results) -> Arrays:
        data = "dy" if "dy" in arrays else "x"
        if data == "dy":
            arrays = {name: arrays[name] for name in ("dy", *problem.saved(dict(results)))}
        batch = problem.batch_shape(data, arrays[data])
        if 0 in batch:
            return {
                name: jax.lax.full_like(
                    arrays[data],
                    0,
                    problem.item_dtype(name),
                    own_batch(batch, summed) + problem.item_shape(name),
                )
                for name, summed in results
            }
        outputs: Arrays = {}
        if wanted := _for_kernels(problem, arrays, results):
            platform = self.platform or "this platform"
            target = (self.op.backward_p if data == "dy" else self.op.forward_p).name
            instanced = [
                name for name, summed in wanted if math.prod(own_batch(batch, summed)) != 1
            ]
            if apart := problem.worth_delaying(batch, results):
                rest = tuple(result for result in results if result not in apart)
                compute = functools.partial(self._compute, devices, problem)
                return {**compute(arrays, rest), **compute(arrays, apart)}
            lowered = problem.lowered_for(platform, instanced)
            converted = problem.converted(arrays, lowered)
            folding = Folding.over(lowered, batch, devices)
            selection = _select(target, platform, folding, converted, wanted)
            if leaves_stages_to_xla(problem, selection):
                core = functools.partial(self._compute, devices)
                return self.op.around_core(problem, arrays, results, core)
            outputs = _call_kernels(target, platform, folding, selection, converted, wanted)
            if platform == "cuda" and devices == 1:
                outputs = lowered.shielded(outputs)
            outputs = lowered.converted(outputs, problem)
        if rest := tuple(result for result in results if result[0] not in outputs):
            lowered = problem.lowered_for(None)
            converted = problem.converted(arrays, lowered)
            computed = self.op.plain_form(lowered, converted, rest, self.platform)
            outputs = {**outputs, **lowered.converted(computed, problem)}
        return outputs
