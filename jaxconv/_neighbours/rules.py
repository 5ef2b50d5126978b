"""The op. Only its forward and backward passes are fused; all else is derived from its parts."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from jaxconv._arrays import Arrays, Results
from jaxconv._conv import rewrites
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core import nan_checks
from jaxconv._core.op import Op, jvp_by_name
from jaxconv._core.shards import Total
from jaxconv._neighbours import parts
from jaxconv._neighbours.lowering import FusedLowering
from jaxconv._neighbours.problem import FusedProblem, Prior, Span, recast
from jaxconv._norm.problem import NormProblem


class _Fused(Op[FusedProblem]):
    lowering = FusedLowering

    def plain_form(
        self, problem: FusedProblem, arrays: Arrays, results: Results, platform: str | None
    ) -> Arrays:
        return (parts.backward if "dy" in arrays else parts.forward)(problem, arrays, results)

    def on_shard(
        self, problem: FusedProblem, arrays: Arrays, results: Results, total: Total
    ) -> Arrays:
        raise AssertionError("only its batch is ever split")

    def expand_tangent(self, problem: FusedProblem, arrays: Arrays) -> jax.Array:
        return CONVOLUTION.expand_tangent(problem.conv, parts.behind_prior(problem, arrays))

    def linear_inputs(self, problem: FusedProblem) -> Collection[str]:
        linear = CONVOLUTION.linear_inputs(problem.conv)
        return [name for name in linear if name != "x" or not problem.prior]

    def forward_jvp(
        self, problem: FusedProblem, arrays: Arrays, tangents: Arrays, names: Collection[str]
    ) -> Arrays:
        if "preactivation" not in names:
            return {"y": self.tangent(problem, tangents, arrays, jax.typeof(arrays["y"]))}
        own = dict(parts.behind_prior(problem, {**arrays, **tangents}))
        moved = {name: own.pop(name) for name in list(own) if problem.primal(name) != name}
        return CONVOLUTION.forward_jvp(problem.conv, own, moved, names)

    def saved_jvp(
        self, problem: FusedProblem, arrays: Arrays, tangents: Arrays, results: Results, y_type: Any
    ) -> Arrays:
        if "dy" in arrays:
            return jvp_by_name(lambda a: parts.backward(problem, a, results), arrays, tangents)
        return jvp_by_name(lambda a: {"dy": self.expand_tangent(problem, a)}, arrays, tangents)


FUSED = _Fused("conv_with_neighbours", nan_checks.through_convolution)


class Neighbours(NamedTuple):
    """Applies the op in place of a convolution's that needs no rewrite."""

    prior: Prior | None
    moments: Span | None
    kernel_norm: NormProblem | None = None

    @property
    def adds_to_dx(self) -> bool:
        return bool(self.prior)

    def apply(self, conv: rewrites.Conv, arrays: Arrays) -> Arrays:
        """`arrays` are the neighbours', with a batch axis, or a `head`."""
        problem = recast(conv.problem, FusedProblem, **self._asdict())
        return rewrites.outputs_of(conv._replace(problem=problem), FUSED, arrays)
