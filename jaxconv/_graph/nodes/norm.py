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
from jaxconv._graph.match import readers
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.elementwise import Side
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.nodes.forks import forking
from jaxconv._graph.nodes.fusion import Fusion
from jaxconv._graph.nodes.gating import gating
from jaxconv._graph.scopes import Scope
from jaxconv._norm import known_moments, plain
from jaxconv._norm.problem import CHANNEL_MOMENTS, NormProblem
from jaxconv._norm.rules import NORM
from jaxconv._sharding.types import varying_together
from jaxconv._stages.activations import AnyActivation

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
    known: Var | None = None  # its channels' moments
    measures: bool = False  # whether it makes those itself
    is_prior: bool = False  # If so, a convolution makes its result.

    @property
    def x(self) -> Atom:
        """The op's."""
        return _operands(self.eqn)["x"]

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
    def prologue(self) -> AnyActivation:
        return self.before.activation or self.problem.prologue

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
        problem, x = self.problem, self.x.aval
        batch = len(problem.batch_shape("x", x))
        # Without positions, a parameter of each sample's own would be as large as x.
        varying = range(batch if problem.spatial else batch - 1)
        return [*varying, x.ndim - 1 if problem.channels_last else batch]

    @property
    def _stored_axis(self) -> int | None:
        """Convolutions run channels last, whatever the model says."""
        axis, ends = self.problem.stored_axis, (self.source.var, self.result.var)
        return None if axis is None or readers.is_beside_conv(self.source.graph, *ends) else axis

    def _as_parameter(self, array: jax.Array) -> jax.Array:
        channels, axes = self.problem.channels, self.parameter_axes
        batch = len(self.problem.batch_shape("x", array))
        array = jax.lax.squeeze(array, [i for i in range(batch, array.ndim) if i not in axes])
        if array.dtype == self.source.dtype and array.shape[-1] == channels:
            return array  # Widening would double its per-example gradients.
        wide = array.astype(accumulator(self.result.dtype))
        return jnp.broadcast_to(wide, (*wide.shape[:-1], channels))

    @property
    def inputs(self) -> list[Atom]:
        others = (atom for name, atom in _operands(self.eqn).items() if name != "x")
        steps = (operand.atom for _, operand in self.before.steps + self.after.steps)
        return [self.source.var, *others, *steps, *filter(None, [self.known])]

    def operands(self, x: jax.Array, *rest: jax.Array) -> tuple[NormProblem, dict[str, jax.Array]]:
        """The op's problem and inputs, from arrays for the node's. `known` may be left out."""
        names = [name for name in self.eqn.params["operands"] if name != "x"]
        steps = self.before.steps + self.after.steps
        x, inputs = (
            self.source.view.to_op(self.source.named(x)),
            dict(zip(names, rest, strict=False)),
        )
        for (name, operand), array in zip(steps, rest[len(names) :], strict=False):
            array = operand.to_op(array)
            inputs |= _merged(
                inputs, name, array if name == "residual" else self._as_parameter(array)
            )
        for known in rest[len(names) + len(steps) :]:
            shape = self.problem.batch_shape("x", x) + known.shape[1:]
            inputs[CHANNEL_MOMENTS] = jax.lax.stop_gradient(known).reshape(shape)
        problem = dataclasses.replace(
            self.problem,
            dtype=self.result.dtype,
            activation=self.after.activation,
            prologue=self.prologue,
            gives_moments=bool(self.moments or self.gating),
            forks=self.forks,
            stored_axis=self._stored_axis,
        )
        return problem.on({"x": x} | inputs)

    def as_result(self, y: jax.Array) -> jax.Array:
        y = y.astype(self.result.dtype)
        return self.result.view.from_op(y) if self.result.eqns else y

    def whole(self, *arrays: jax.Array) -> list[jax.Array]:
        problem, inputs = self.operands(*arrays)
        outputs = _apply(problem, inputs)
        results = [self.result.named(self.as_result(outputs["y"]))]
        if self.gating:
            own = {name: array for name, array in inputs.items() if name != CHANNEL_MOMENTS}
            results += [
                self.as_result(
                    plain.from_moments(problem, placed(problem, own), outputs["moments"])
                )
            ]
        results += [outputs["moments"].astype(var.aval.dtype) for var in self.moments]
        return results + [self.source.view.from_op(outputs["skip"]) for _ in range(self.forks)]

    def _statistics(self, *arrays: jax.Array) -> list[jax.Array]:
        """All that is left to do for a prior."""
        problem, inputs = self.operands(*arrays)
        made = []
        if self.measures:
            inputs[CHANNEL_MOMENTS] = known_moments.measured(problem, inputs["x"])
            made = [inputs[CHANNEL_MOMENTS].reshape(-1, problem.channels, 3)]
        own = varying_together(placed(problem, inputs)) if self.moments else {}
        if problem.axis_names:  # The moments do not vary along those.
            own[CHANNEL_MOMENTS] = inputs[CHANNEL_MOMENTS]
        return made + [
            known_moments.moments(problem, own).astype(v.aval.dtype) for v in self.moments
        ]

    def fusions(self) -> Sequence[Fusion]:
        twins = [Var(self.result.var.aval)] if self.gating else []
        if note := self.problem.options.note:
            has_film = bool({"scale", "bias"} & dict(self.after.steps).keys())
            note.fused += ("film",) * has_film + ("recomputation",) * len(twins)
        eqns = [*self.source.eqns, self.eqn, *self.result.eqns]
        if self.is_prior:
            atoms, own = (
                (self.inputs[:-1], self.inputs[-1:]) if self.measures else (self.inputs, [])
            )
            return [
                Fusion(self.eqn, eqns, atoms, [*own, *self.moments], self._statistics, self.held)
            ]
        made = [self.result.var, *twins, *self.moments]
        fusion = Fusion(self.eqn, eqns, self.inputs, made, self.whole, self.held)
        products = (gating(self.gating, self.result.var, twin) for twin in twins)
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
