"""What a convolution does for the layers beside it, and how that reaches the op."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxconv._arrays import Arrays, accumulator
from jaxconv._graph.match.chains import Operand
from jaxconv._graph.match.jaxprs import Atom
from jaxconv._graph.nodes.norm import Norm
from jaxconv._neighbours.problem import PRIOR, Prior, Span
from jaxconv._stages.activations import AnyActivation


class Moments(NamedTuple):
    """Those of the result's channels, for a norm."""

    var: Var
    span: Span
    axis_name: Hashable  # of the devices that they span too


class PriorActivation(NamedTuple):
    """The convolution's source chain reaches across it."""

    activation: AnyActivation
    steps: Sequence[tuple[str, Operand]]  # each names the input that an operand goes into

    @property
    def atoms(self) -> list[Atom]:
        return [operand.atom for _, operand in self.steps]

    def applied(self, x: jax.Array, arrays: Sequence[jax.Array], channels: int) -> "Applied":
        own = {
            PRIOR + name: jnp.broadcast_to(
                operand.given(array).reshape(1, -1), (1, channels)
            ).astype(accumulator(x.dtype))
            for (name, operand), array in zip(self.steps, arrays, strict=True)
        }
        return Applied(x, Prior(self.activation), own)


class PriorNorm(NamedTuple):
    """The convolution's source chain ends at its result, and the call reads its x instead."""

    norm: Norm
    in_training: bool  # If not, differentiation gives the norm its own kernels back.

    @property
    def atoms(self) -> list[Atom]:
        return self.norm.inputs[1:]

    def applied(self, x: jax.Array, arrays: Sequence[jax.Array], channels: int) -> "Applied":
        problem, inputs = self.norm.operands(x, *arrays)
        x = self.norm.as_result(inputs.pop("x"))
        own = {
            PRIOR + name: array.reshape(-1, *problem.item_shape(name))
            for name, array in inputs.items()
        }
        bare = dataclasses.replace(problem, inputs=(), gives_moments=False, channels_last=True)
        return Applied(x, Prior(problem.activation, bare), own)

    def apart(self, x: jax.Array, arrays: Sequence[jax.Array], forks: bool) -> list[jax.Array]:
        """The norm's result, and if it forks `skip`. Nothing reads the known moments then."""
        own = arrays[: len(arrays) - bool(self.norm.known)]
        return dataclasses.replace(self.norm, forks=forks).whole(x, *own)

    def as_source(self, x: jax.Array) -> jax.Array:
        """Back from the layout that `applied` gives it."""
        x = self.norm.result.view.to_op(x) if self.norm.result.eqns else x
        return self.norm.source.view.from_op(x)


class Applied(NamedTuple):
    x: jax.Array  # laid out as the convolution's source
    prior: Prior
    arrays: Arrays
