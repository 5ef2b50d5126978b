"""The norm's higher derivatives, which differentiate its plain-JAX form."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from jaxconv._arrays import Arrays, Results
from jaxconv._core import nan_checks
from jaxconv._core.contexts import has_remat3
from jaxconv._core.op import Op, jvp_by_name, pick
from jaxconv._core.shards import Total
from jaxconv._norm import by_channel, plain, two_steps
from jaxconv._norm.problem import CHANNEL_MOMENTS, NormProblem
from jaxconv._stages import prologue


class _Norm(Op[NormProblem]):
    lowering = two_steps.ExchangingLowering

    def plain_form(
        self, problem: NormProblem, arrays: Arrays, results: Results, platform: str | None
    ) -> Arrays:
        if CHANNEL_MOMENTS in arrays:
            return by_channel.forward(problem, arrays, results)
        return (plain.backward if "dy" in arrays else plain.forward)(problem, arrays, results)

    def on_shard(
        self, problem: NormProblem, arrays: Arrays, results: Results, total: Total
    ) -> Arrays:
        assert problem.split
        local, over = problem.on_shard, problem.split.positions
        if not over:
            return total(self.call(local, arrays, results), ())
        if "dy" in arrays:
            return two_steps.backward(local, arrays, results, over, self.call, total)
        return two_steps.forward(local, arrays, results, over, self.call)

    def expand_tangent(self, problem: NormProblem, arrays: Arrays) -> jax.Array:
        return plain.tangent(problem, arrays)

    def linear_inputs(self, problem: NormProblem) -> Collection[str]:
        return () if problem.activation else ("scale", "bias", "residual")

    def forward_jvp(
        self, problem: NormProblem, arrays: Arrays, tangents: Arrays, names: Collection[str]
    ) -> Arrays:
        # The statistics need no tangent: they are a cache, which no derivative rule reads.
        dy = self.tangent(problem, tangents, arrays, jax.typeof(arrays["y"]))
        return {"y": dy, **self.side_tangents(problem, arrays, tangents)}

    def side_tangents(self, problem: NormProblem, arrays: Arrays, tangents: Arrays) -> Arrays:
        live = [name for name in prologue.TANGENTS if name in tangents]
        if "moments" not in arrays or not live:
            return {}
        read = [name for name in (*prologue.INPUTS, "moments") if name in arrays]
        tangent: Callable[[Arrays], jax.Array] = functools.partial(plain.moments_tangent, problem)
        # Running averages need no gradient, so nothing of x's size may be saved just in case.
        if not has_remat3():
            tangent = jax.checkpoint(tangent, prevent_cse=False)
        return {"moments": tangent(pick(arrays, read) | pick(tangents, live))}

    def saved_jvp(
        self, problem: NormProblem, arrays: Arrays, tangents: Arrays, results: Results, y_type: Any
    ) -> Arrays:
        arrays = {name: array for name, array in arrays.items() if name != "statistics"}
        if "dy" in arrays:
            return jvp_by_name(lambda a: plain.backward(problem, a, results), arrays, tangents)
        return jvp_by_name(lambda a: {"dy": plain.tangent(problem, a)}, arrays, tangents)


# Exported programs store that name.
NORM = _Norm("group_norm", nan_checks.through_sum)
