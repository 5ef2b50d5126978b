"""Lowers a forward or backward primitive to a custom call, or to plain JAX, as the planner says."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax.interpreters import mlir

from jaxconv._arrays import Y_ALONE, Arrays, Results, Shape, own_batch
from jaxconv._core import native
from jaxconv._core.custom_call import custom_call
from jaxconv._core.instances import Folding
from jaxconv._core.problem import Problem
from jaxconv._core.shards import is_taken_apart
from jaxconv._sharding.devices import automatic_devices, program_devices

# Computes the results of a problem's forward or backward pass.
Core = Callable[[Any, Arrays, Results], Arrays]
# If a loop both stacks a call's result and reads it, as a differentiated scan does, this release
# of XLA runs the call once for each on a GPU. Behind a barrier it copies the result instead.
_REPEATS_STACKED_CALLS = jaxlib.__version__ == "0.11.2"


def refuse(problem_name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"implementation='native' cannot run this {problem_name}: {reason}")


class KernelCall(NamedTuple):
    target: str
    folding: Folding  # Its problem has the planner's layouts.
    results: dict[str, Shape]  # with their own batch axes
    plan: native.CallPlan

    @property
    def falls_back(self) -> bool:
        problem = self.folding.problem
        insists = problem.options.implementation == "native"
        return bool(self.plan.reason) and not (insists and (self.plan.engines or problem.is_public))

    @property
    def leaves_stages(self) -> bool:
        """In a model, XLA can fuse them with the neighbouring layers, and a pass of ours cannot."""
        problem = self.folding.problem
        # "native" insists on those stages that the public function has.
        may = problem.options.implementation != "native" or "residual" in problem.input_names
        may &= problem.options.in_model and problem.may_leave_stages
        return may and not self.plan.absorbs_stages

    def emit(self, arrays: Arrays) -> Arrays:
        folding, problem, plan = self.folding, self.folding.problem, self.plan
        native.start_compiling(plan)
        types = {
            name: (folding.shape(name, own), problem.item_dtype(name))
            for name, own in self.results.items()
        }
        if plan.fixed_bytes or plan.bytes_per_sample:
            samples = math.prod(folding.batch) // folding.shards
            size = plan.fixed_bytes + plan.bytes_per_sample * samples
            types["workspace"] = (*folding.shard_axis, size), np.dtype(np.uint8)
        outputs = custom_call(
            self.target + ("" if plan.is_captured else "_uncaptured"),
            {name: folding.fold(name, array) for name, array in arrays.items()},
            types,
            problem.attributes("dy" in arrays) | {"shard_axis": len(folding.shard_axis)},
        )
        return {
            name: folding.unfold(name, outputs[name], own) for name, own in self.results.items()
        }


def _described(
    platform: str, problem: Problem, types: Mapping[str, Any], results: Results, devices: int
) -> tuple[Folding, dict[str, Shape], tuple[Any, ...]]:
    """Also gives each result's batch axes, and the call as the planner takes it."""
    batch = problem.batch_shape(*next(iter(types.items())))
    folding = Folding.over(problem.lowered_for(platform, batch, results), batch, devices)
    is_symbolic = not isinstance(math.prod(batch), int)

    def buffer(name: str, own: Shape) -> tuple[str, str, Shape]:
        count, *item = folding.shape(name, own)[len(folding.shard_axis) :]
        return name, folding.problem.item_dtype(name).name, (1 if is_symbolic else count, *item)

    owns = {name: own_batch(batch, summed) for name, summed in results}
    operands = [buffer(name, problem.batch_shape(name, array)) for name, array in types.items()]
    attributes = folding.problem.attributes("dy" in types)
    return folding, owns, (operands, [buffer(*result) for result in owns.items()], attributes)


def plan_call(
    target: str,
    platform: str,
    problem: Problem,
    types: Mapping[str, Any],
    results: Results,
    devices: int = 1,
) -> KernelCall | None:
    """What would run a primitive on operands of these types; None if it needs no kernel."""
    if "dy" in types:
        wanted = problem.kernel_gradients(dict(results))
        results = tuple(result for result in results if result[0] in wanted)
    is_empty = not results or 0 in problem.batch_shape(*next(iter(types.items())))
    if is_empty or not ("dy" in types or problem.has_forward_kernel):
        return None
    folding, owns, call = _described(platform, problem, types, results, devices)
    if reason := problem.refusal_on(devices):
        return KernelCall(target, folding, owns, native.CallPlan([], reason))
    plan = native.plan(target, platform, problem.options.in_model, *call)
    return KernelCall(target, folding, owns, plan)


def cost_of_call(
    target: str, problem: Problem, types: Mapping[str, Any], results: Results
) -> float:
    """A GPU's microseconds."""
    return native.module.cost(target, *_described("cuda", problem, types, results, 1)[2])


def fast_gradients(
    call: KernelCall,
    platform: str,
    problem: Problem,
    types: Mapping[str, Any],
    results: Results,
    devices: int = 1,
) -> Results:
    """Of a backward call that falls back, the results that need not, in a call of their own."""
    if not call.falls_back or "dy" not in types or problem.activation:
        return ()
    alone = {r: plan_call(call.target, platform, problem, types, (r,), devices) for r in results}
    fast = tuple(result for result, one in alone.items() if one and not one.falls_back)
    return fast if len(fast) < len(results) else ()


@dataclasses.dataclass(frozen=True)
class Lowering:
    op: Any
    platform: str | None

    def rule(
        self, ctx: Any, *args: Any, problem: Problem, operands: tuple[str, ...], results: Results
    ) -> Any:
        data, context = ctx.avals_in[0], ctx.module_context.axis_context
        devices = automatic_devices(context, data.sharding.mesh)
        if problem.split and problem.split.mesh.size != program_devices(context):
            problem = dataclasses.replace(problem, split=None)  # What showed it has been pruned.

        def flat(*args: jax.Array) -> list[jax.Array]:
            arrays = dict(zip(operands, args, strict=True))
            if is_taken_apart(problem, data):
                outputs = self._on_shards(problem, arrays, results)
            else:
                outputs = self.compute(devices, problem, arrays, results)
            return [outputs[name] for name, _ in results]

        return mlir.lower_fun(flat)(ctx, *args)

    def _plan(
        self, devices: int, problem: Problem, arrays: Arrays, results: Results
    ) -> KernelCall | None:
        target = (self.op.backward_p if "dy" in arrays else self.op.forward_p).name
        return plan_call(
            target, self.platform or "this platform", problem, arrays, results, devices
        )

    def _on_shards(self, problem: Problem, arrays: Arrays, results: Results) -> Arrays:
        """Where XLA computes dw, that gets a call of its own: it would copy dy with its halos."""
        run = functools.partial(self.op.on_shards, problem, arrays)
        dw = tuple(result for result in results if result[0] == "dw")
        if problem.split and dw and dw != results:
            call = self._plan(1, dataclasses.replace(problem, split=None), arrays, dw)
            if call and call.falls_back:
                return {**run(dw), **run(tuple(result for result in results if result not in dw))}
        return run(results)

    def emit(self, call: KernelCall, problem: Problem, arrays: Arrays, devices: int) -> Arrays:
        lowered = call.folding.problem
        outputs = call.emit(problem.converted(arrays, lowered))
        if self.platform == "cuda" and _REPEATS_STACKED_CALLS and "y" in outputs:
            outputs = {**outputs, "y": jax.lax.optimization_barrier(outputs["y"])}
        if self.platform == "cuda" and devices == 1:
            outputs = lowered.shielded(outputs)
        return lowered.converted(outputs, problem)

    def compute(self, devices: int, problem: Problem, arrays: Arrays, results: Results) -> Arrays:
        compute, is_backward = functools.partial(self.compute, devices), "dy" in arrays
        names = problem.backward_operands(dict(results)) if is_backward else problem.input_names
        arrays = {name: arrays[name] for name in names if name in arrays}
        batch = problem.batch_shape(names[0], data := arrays[names[0]])
        if 0 in batch:
            return {
                name: jax.lax.full_like(
                    data,
                    0,
                    problem.item_dtype(name),
                    own_batch(batch, summed) + problem.item_shape(name),
                )
                for name, summed in results
            }
        if "dskip" in arrays and (backwards := problem.backwards):
            dx = compute(backwards, self.op.backwards_inputs(problem, arrays), Y_ALONE)["y"]
            rest = tuple(result for result in results if result[0] != "dx")
            return {"dx": dx, **(compute(problem, arrays, rest) if rest else {})}
        if apart := problem.worth_a_call(batch, results):
            rest = tuple(result for result in results if result not in apart)
            return {**compute(problem, arrays, rest), **compute(problem, arrays, apart)}

        target = (self.op.backward_p if is_backward else self.op.forward_p).name
        platform = self.platform or "this platform"
        call = plan_call(target, platform, problem, arrays, results, devices)
        if call and (ours := fast_gradients(call, platform, problem, arrays, results, devices)):
            rest = tuple(result for result in results if result not in ours)
            return {**compute(problem, arrays, ours), **compute(problem, arrays, rest)}
        if call and call.leaves_stages:
            return self.op.around_core(problem, arrays, results, compute)
        outputs: Arrays = {}
        if call and not call.falls_back:
            if not call.plan.engines:
                raise refuse(f"{problem.op} on {platform}", call.plan.reason)
            outputs = self.emit(call, problem, arrays, devices)
        if rest := tuple(result for result in results if result[0] not in outputs):
            plain = problem.lowered_for(None, batch, rest)
            computed = self.op.plain_form(
                plain, problem.converted(arrays, plain), rest, self.platform
            )
            outputs = {**outputs, **plain.converted(computed, problem)}
            if "dskip" in arrays and "dx" in computed:
                outputs["dx"] += arrays["dskip"]
        return outputs
