"""The calls that a convolution with its neighbours is made of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._arrays import Results
from jaxconv._conv.problem import ConvProblem
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core.lowering import KernelCall, cost_of_call, plan_call
from jaxconv._neighbours.call import CallProblem
from jaxconv._neighbours.problem import KERNEL_SCALE, FusedProblem, is_prior


class Step(NamedTuple):
    """Unless its problem is a `CallProblem`, it is a bare pass whose x is `activated`."""

    target: str
    problem: ConvProblem
    types: Mapping[str, Any]
    results: Results


def cost_of(steps: list[Step]) -> float:
    return sum(cost_of_call(*step) for step in steps)


def steps_of(problem: FusedProblem, types: Mapping[str, Any], results: Results) -> list[Step]:
    """For a primitive's operands and results."""
    own = CallProblem.of(problem, "dy" in types)
    batch = own.batch_shape(*next(iter(types.items())))
    shapes = [own.batch_shape(name, types[name]) for name in types if is_prior(name)]
    operands = {name: types[name] for name in types if not is_prior(name)}
    if own.rows:
        shape = jnp.broadcast_shapes((1,) * len(batch), *shapes) + own.item_shape("prologue")
        operands["prologue"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    if "dy" not in types:
        if own.is_bounded:
            operands["largest"] = jax.ShapeDtypeStruct(batch, jnp.float32)
        return [Step(CONVOLUTION.forward_p.name, own, operands, results)]

    def backward(problem: ConvProblem, results: Results) -> Step:
        names = problem.backward_operands(dict(results))
        read = {name: operands[name] for name in names if name in operands}
        return Step(CONVOLUTION.backward_p.name, problem, read, results)

    results = own.backward_results(batch, results)
    dw = tuple(result for result in results if result[0] == "dw")
    rest = tuple(result for result in results if result not in dw)
    if not (dw and rest):
        return [backward(own, results)]
    is_apart = own.worth_a_call(batch, results)
    again = [backward(own, some) for some in ((rest, dw) if is_apart else (results,))]
    written = [backward(own, (*rest, ("activated", ()))), backward(own.conv, dw)]
    return min(again, written, key=cost_of)


def planned(
    platform: str, problem: FusedProblem, types: Mapping[str, Any], results: Results, devices: int
) -> list[tuple[Step, KernelCall | None]]:
    """Each step with its call, if that has the neighbours' work. No steps unless all can do it."""
    if not (problem.prior or problem.kernel_norm or "moments" in dict(results)):
        return []
    if KERNEL_SCALE in types:  # An instance of the kernel is packed once.
        of_w, of_scale = (problem.batch_shape(name, types[name]) for name in ("w", KERNEL_SCALE))
        if jnp.broadcast_shapes(of_w, of_scale) != of_w:
            return []
    found: list[tuple[Step, KernelCall | None]] = []
    for step in steps_of(problem, types, results):
        call = None
        if isinstance(step.problem, CallProblem):
            call = plan_call(step.target, platform, *step[1:], devices)
            insists = problem.options.implementation == "native" and call and call.plan.engines
            if not call or not (insists or (call.plan.absorbs_stages and not call.falls_back)):
                return []
        found.append((step, call))
    return found
