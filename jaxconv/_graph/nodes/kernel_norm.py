"""A norm that makes a convolution's kernel, and how that reaches the op."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.nodes.fusion import Function, Fusion, unless_differentiated
from jaxconv._graph.nodes.norm import Norm
from jaxconv._neighbours.problem import KERNEL_SCALE
from jaxconv._norm.problem import NormProblem


class KernelNorm(NamedTuple):
    norm: Norm
    chain: Chain  # from the convolution back to its result

    @property
    def problem(self) -> NormProblem:
        return dataclasses.replace(
            self.norm.problem, inputs=(), gives_moments=False, channels_last=True, stored_axis=None
        )

    def taken_into(self, fusion: Fusion, standardising: Callable[[Arrays], Function]) -> Fusion:
        """The convolution's `fusion`, on the norm's inputs.

        `standardising` gives its function for the raw kernel, from the op's further inputs.
        """
        (x, kernel, *others), norm, view = fusion.inputs, self.norm, self.chain.view

        def whole(x: jax.Array, w: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            _, inputs = norm.operands(w, *arrays[len(others) :])
            w = view.to_op(norm.result.view.from_op(inputs["x"]))
            own = {KERNEL_SCALE: inputs["scale"].astype(jnp.float32)} if "scale" in inputs else {}
            return standardising(own)(x, w, *arrays[: len(others)])

        def apart(x: jax.Array, w: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            (w,) = norm.whole(w, *arrays[len(others) :])
            w = view.to_op(w).astype(kernel.aval.dtype)
            return fusion.function(x, w, *arrays[: len(others)])

        return fusion._replace(
            inputs=[x, norm.inputs[0], *others, *norm.inputs[1:]],
            function=unless_differentiated(whole, apart),
        )
