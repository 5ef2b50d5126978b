"""A bare norm, with all that the passes have given it. Emitting it adds its derivative."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxconv._arrays import Arrays, accumulator
from jaxconv._core import derivatives
from jaxconv._core.shards import placed
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.match.norm_stages import Side
from jaxconv._graph.nodes.forks import forking
from jaxconv._graph.nodes.fusion import Fusion
from jaxconv._graph.nodes.gating import gating
from jaxconv._graph.scopes import Scope
from jaxconv._norm import plain
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.rules import NORM

_apply = jax.jit(functools.partial(derivatives.apply, NORM), static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Norm:
    eqn: Equation
    scope: Scope
    before: Side
    after: Side
    moments: Sequence[Atom]  # if anything reads them
    held: Sequence[Equation] = ()  # as a Fusion's
    forks: bool = False
    gating: Equation | None = None  # a product, whose derivative reads a twin of the result

    @property
    def problem(self) -> NormProblem:
        return self.eqn.params["problem"]

    @property
    def source(self) -> Chain:
        return self.before.chain

    @property
    def result(self) -> Chain:
        return self.after.chain

    @property
    def has_residual(self) -> bool:
        return "residual" in (*self.eqn.params["operands"], *dict(self.after.steps))

    @property
    def claims(self) -> Sequence[Equation]:
        others = (*self.held, *filter(None, [self.gating]))
        return (*self.source.eqns, self.eqn, *self.result.eqns, *others)

    @property
    def parameter_axes(self) -> list[int]:
        """Those of x along which a parameter may vary."""
        problem, x = self.problem, _operands(self.eqn)["x"].aval
        batch = len(problem.batch_shape("x", x))
        # Without positions, a parameter of each sample's own would be as large as x.
        varying = range(batch if problem.spatial else batch - 1)
        return [*varying, x.ndim - 1 if problem.channels_last else batch]

    def _as_parameter(self, array: jax.Array) -> jax.Array:
        channels, axes = self.problem.channels, self.parameter_axes
        batch = len(self.problem.batch_shape("x", array))
        array = jax.lax.squeeze(array, [i for i in range(batch, array.ndim) if i not in axes])
        if array.dtype == self.source.dtype and array.shape[-1] == channels:
            return array  # Widening would double its per-example gradients.
        wide = array.astype(accumulator(self.result.dtype))
        return jnp.broadcast_to(wide, (*wide.shape[:-1], channels))

    def fusions(self) -> Sequence[Fusion]:
        source, result, steps = self.source, self.result, self.before.steps + self.after.steps
        twins = [Var(result.var.aval)] if self.gating else []
        if note := self.problem.options.note:
            has_film = bool({"scale", "bias"} & dict(steps).keys())
            note.fused += ("film",) * has_film + ("recomputation",) * len(twins)
        problem = dataclasses.replace(
            self.problem,
            dtype=result.dtype,
            activation=self.after.activation,
            gives_moments=bool(self.moments or twins),
            forks=self.forks,
        )
        others = {name: atom for name, atom in _operands(self.eqn).items() if name != "x"}

        def as_result(y: jax.Array) -> jax.Array:
            y = y.astype(result.dtype)
            return result.view.from_op(y) if result.eqns else y

        def fused(x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
            inputs = dict(zip(others, rest, strict=False))
            for (name, operand), array in zip(steps, rest[len(others) :], strict=True):
                array = operand.to_op(array)
                inputs |= _merged(
                    inputs, name, array if name == "residual" else self._as_parameter(array)
                )
            own, inputs = problem.on({"x": source.view.to_op(source.named(x))} | inputs)
            outputs = _apply(own, inputs)
            again = (
                plain.from_moments(own, placed(own, inputs), outputs["moments"]) for _ in twins
            )
            y, *made_again = (as_result(array) for array in (outputs["y"], *again))
            moments = (outputs["moments"].astype(var.aval.dtype) for var in self.moments)
            skip = [source.view.from_op(outputs["skip"])] if self.forks else []
            return [result.named(y), *made_again, *moments, *skip]

        atoms = [source.var, *others.values(), *(operand.atom for _, operand in steps)]
        eqns = [*source.eqns, self.eqn, *result.eqns]
        made = [result.var, *twins, *self.moments]
        fusion = Fusion(self.eqn, eqns, atoms, made, fused, self.held)
        products = (gating(self.gating, result.var, twin) for twin in twins)
        return [forking(fusion) if self.forks else fusion, *products]


def _operands(eqn: Equation) -> dict[str, Atom]:
    return dict(zip(eqn.params["operands"], eqn.invars, strict=True))


def _merged(inputs: Arrays, name: str, value: jax.Array) -> Arrays:
    """The inputs that change when the norm's result is scaled, or something is added."""

    def old(name: str) -> jax.Array:
        return inputs[name].astype(accumulator(value.dtype))

    if name == "scale":
        return {name: value} | {key: old(key) * value for key in ("scale", "bias") if key in inputs}
    return {name: old(name) + value if name in inputs else value}


def is_call(eqn: Equation) -> bool:
    """Whether it is a norm that has not been differentiated."""
    return eqn.primitive is NORM.forward_p and "statistics" not in dict(eqn.params["results"])


def lift(graph: Graph, eqn: Equation, scope: Scope) -> Norm | None:
    if not is_call(eqn):
        return None
    before = Side(Chain.start(graph, _operands(eqn)["x"]), [])
    after = Side(Chain.start(graph, eqn.outvars[0]), [], eqn.params["problem"].activation)
    return Norm(
        eqn, scope.of(eqn), before, after, [var for var in eqn.outvars[1:] if graph.users(var)]
    )
