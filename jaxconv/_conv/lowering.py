"""Lowers the gradients of a gathered x, which take several calls."""

import dataclasses
import functools
from typing import Any

import jax

from jaxconv._arrays import Arrays, Results
from jaxconv._conv import gathers, repeats
from jaxconv._core.lowering import Lowering
from jaxconv._core.op import pick
from jaxconv._sharding.split import INPUTS


@dataclasses.dataclass(frozen=True)
class GatherLowering(Lowering):
    def compute(self, devices: int, problem: Any, arrays: Arrays, results: Results) -> Arrays:
        if gathers.is_direct(problem, results):
            return super().compute(devices, problem, arrays, results)
        compute = functools.partial(self.compute, devices)
        if problem.stages:
            return self.op.around_core(problem, arrays, results, compute)
        where = self.op.backward_p.name, self.platform or "this platform"
        outputs: dict[str, jax.Array] = {}
        for shortcut in repeats.shortcuts(*where, problem, arrays, results, devices):
            outputs |= shortcut.compute(compute, arrays)
        results = tuple(result for result in results if result[0] not in outputs)
        if dw := tuple(result for result in results if result[0] == "dw"):
            outputs |= compute(problem, arrays, dw)
        for name, own, inputs in gathers.dx_passes(problem, results):
            operands = pick(arrays, ("dy", "w"))
            if not name:
                rest = tuple(result for result in results if result not in dw)
                return outputs | dict(gathers.on_a_copy(compute, problem, operands, rest))
            if inputs != slice(None):
                roles = problem.item_roles("w")
                operands["w"] = arrays["w"][..., inputs, *[slice(None)] * roles[::-1].index(INPUTS)]
            outputs[name] = compute(own, operands, gathers.DX)["dx"]
        return outputs
