"""Group norm's higher derivatives, which differentiate its plain-JAX form."""

from collections.abc import Collection
from typing import Any

import jax

from jaxconv._arrays import Arrays, Results
from jaxconv._core import nan_checks
from jaxconv._core.op import Op, jvp_by_name
from jaxconv._norm import plain
from jaxconv._norm.problem import NormProblem


class _GroupNorm(Op[NormProblem]):
    def plain_form(
        self, problem: NormProblem, arrays: Arrays, results: Results, platform: str | None
    ) -> Arrays:
        return (plain.backward if "dy" in arrays else plain.forward)(problem, arrays, results)

    def expand_tangent(self, problem: NormProblem, arrays: Arrays) -> jax.Array:
        return plain.tangent(problem, arrays)

    def linear_inputs(self, problem: NormProblem) -> Collection[str]:
        return () if problem.activation else ("scale", "bias", "residual")

    def forward_jvp(
        self, problem: NormProblem, arrays: Arrays, tangents: Arrays, names: Collection[str]
    ) -> Arrays:
        # The statistics need no tangent: they are a cache for the kernels, which no rule reads.
        return {"y": self.tangent(problem, tangents, arrays, jax.typeof(arrays["y"]))}

    def saved_jvp(
        self, problem: NormProblem, arrays: Arrays, tangents: Arrays, results: Results, y_type: Any
    ) -> Arrays:
        if "dy" in arrays:
            return jvp_by_name(lambda a: plain.backward(problem, a, results), arrays, tangents)
        return jvp_by_name(lambda a: {"dy": plain.tangent(problem, a)}, arrays, tangents)


GROUP_NORM = _GroupNorm("group_norm", nan_checks.through_sum)
