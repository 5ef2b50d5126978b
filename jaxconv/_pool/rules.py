"""Pooling's derivatives. Once a maximum has made its choice, all of them are linear."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax

from jaxconv._arrays import Arrays, Results
from jaxconv._conv.windows import Windows
from jaxconv._core import nan_checks
from jaxconv._core.op import Op
from jaxconv._core.shards import Total, resized
from jaxconv._pool import plain
from jaxconv._pool.problem import PoolProblem
from jaxconv._sharding.split import GROUPS


def _beyond(problem: PoolProblem, arrays: Arrays) -> float:
    """What the arrays count as outside their bounds."""
    return -math.inf if "x" in arrays and problem.is_max else 0


class _Pooling(Op[PoolProblem]):
    def plain_form(
        self, problem: PoolProblem, arrays: Arrays, results: Results, platform: str | None
    ) -> Arrays:
        if "dy" in arrays:
            return {"dx": plain.gradient(problem, arrays["dy"], arrays.get("choice"))}
        if not problem.is_max:
            return {"y": plain.linear(problem, arrays["x"], None)}
        outputs = plain.maximum(problem, arrays["x"])
        return {name: outputs[name] for name, _ in results}

    def on_shards(self, problem: PoolProblem, arrays: Arrays, results: Results) -> Arrays:
        even = problem.padded_for(problem.split) if problem.split else problem
        if even is problem:
            return super().on_shards(problem, arrays, results)
        padded = resized(arrays, problem, even, _beyond(problem, arrays))
        return resized(super().on_shards(even, padded, results), even, problem)

    def on_shard(
        self, problem: PoolProblem, arrays: Arrays, results: Results, total: Total
    ) -> Arrays:
        assert problem.split
        windows = Windows.of(problem.axes, problem.split, reads_inputs="x" in arrays)
        fill = _beyond(problem, arrays)
        read = {name: windows.read(a, problem.roles(name, a), fill) for name, a in arrays.items()}
        local = dataclasses.replace(
            problem,
            axes=windows.axes,
            channels=problem.channels // problem.split.shards(GROUPS),
            split=None,
        )
        return self.call(local, read, results)

    def expand_tangent(self, problem: PoolProblem, arrays: Arrays) -> jax.Array:
        if problem.is_max:
            return plain.linear(problem, arrays["dx"], arrays["choice"])
        return self.forward(problem, {"x": arrays["dx"]})["y"]

    def linear_inputs(self, problem: PoolProblem) -> Collection[str]:
        return () if problem.is_max else ("x",)

    def forward_jvp(
        self, problem: PoolProblem, arrays: Arrays, tangents: Arrays, names: Collection[str]
    ) -> Arrays:
        return {"y": self.tangent(problem, tangents, arrays, jax.typeof(arrays["y"]))}

    def saved_jvp(
        self, problem: PoolProblem, arrays: Arrays, tangents: Arrays, results: Results, y_type: Any
    ) -> Arrays:
        return {}


POOLING = _Pooling("pool", nan_checks.through_sum)
