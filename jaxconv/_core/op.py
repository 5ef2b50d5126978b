"""An op's primitives, tied together by their JVP and transpose rules."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxconv._arrays import Y_ALONE, Arrays, Results, accumulator
from jaxconv._core.contexts import with_own_settings
from jaxconv._core.lowering import Core, Lowering
from jaxconv._core.nan_checks import Probe, show_to_checkify
from jaxconv._core.primitives import bind, make_primitive
from jaxconv._core.problem import Problem
from jaxconv._core.shards import Total, on_each_shard
from jaxconv._sharding.types import broadcast_like

P = TypeVar("P", bound=Problem)

_DY: Results = (("dy", ()),)


def pick(arrays: Arrays, names: Collection[str]) -> dict[str, jax.Array]:
    return {name: arrays[name] for name in names}


def add(a: Arrays, b: Arrays) -> dict[str, jax.Array]:
    """A missing name stands for zeros."""
    return {**a, **b} | {name: a[name] + b[name] for name in a.keys() & b.keys()}


def gradients_of(problem: Problem, arrays: Mapping[str, Any]) -> Results:
    """The results that are the gradients of these arrays, or of these types."""

    def shared_axes(name: str) -> tuple[int, ...]:
        batch = problem.batch_shape(name, arrays[name]) if problem.is_parameter(name) else ()
        return tuple(i for i, size in enumerate(batch) if size == 1)

    return tuple(("d" + problem.primal(name), shared_axes(name)) for name in arrays)


def _passed_through(linear: Arrays) -> dict[str, jax.Array]:
    """What `backward` gives for `dskip` alone, or `tangent` as its `dskip`."""
    return {to: linear[of] for of, to in (("dskip", "dx"), ("dx", "dskip")) if of in linear}


def jvp_by_name(function: Callable[[Arrays], Arrays], arrays: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of `function`'s results, given those of some of its arrays."""
    live = pick(arrays, tangents)
    return jax.jvp(lambda live: dict(function({**arrays, **live})), (live,), (dict(tangents),))[1]


class Op(abc.ABC, Generic[P]):
    lowering = Lowering

    def __init__(self, name: str, nan_probe: Probe) -> None:
        self.nan_probe = nan_probe
        self.forward_p = make_primitive(f"jaxconv_{name}_forward")
        self.backward_p = make_primitive(f"jaxconv_{name}_backward")
        self.tangent_p = make_primitive(f"jaxconv_{name}_tangent")
        for platform in (None, "cpu", "cuda"):
            rule = with_own_settings(self.lowering(self, platform).rule)
            mlir.register_lowering(self.forward_p, rule, platform)
            mlir.register_lowering(self.backward_p, rule, platform)
        tangent_rule = mlir.lower_fun(self._lower_tangent)
        mlir.register_lowering(self.tangent_p, with_own_settings(tangent_rule))
        for primitive in (self.forward_p, self.backward_p, self.tangent_p):
            for rules, rule in (
                (ad.primitive_jvps, self._jvp),
                (ad.primitive_transposes, self._transpose),
            ):
                rules[primitive] = functools.partial(with_own_settings(rule), primitive)

    def forward(
        self, problem: P, inputs: Arrays, keep: Collection[str] = ()
    ) -> dict[str, jax.Array]:
        """The inputs, y, and those of `keep` that the forward pass makes."""
        extra = [name for name in keep if name not in inputs and name != "y"]
        batch = problem.batch_shape("x", inputs["x"])
        results = tuple((n, problem.shared_axes(n, batch)) for n in dict.fromkeys(("y", *extra)))
        return {
            **inputs,
            **bind(self.forward_p, problem, pick(inputs, problem.input_names), results),
        }

    def backward(
        self,
        problem: P,
        dy: jax.Array,
        arrays: Arrays,
        results: Results,
        dskip: jax.Array | None = None,
    ) -> dict[str, jax.Array]:
        if not results:
            return {}
        operands = {"dy": dy, **pick(arrays, problem.saved(dict(results)))}
        if dskip is not None and "dx" in dict(results):
            operands["dskip"] = dskip
        return bind(self.backward_p, problem, operands, results)

    def tangent(self, problem: P, tangents: Arrays, arrays: Arrays, y_type: Any) -> jax.Array:
        operands = {**tangents, **pick(arrays, problem.saved(tangents))}
        if problem.data_name(operands) is None:  # A bias alone does not tell the batch's shape.
            if problem.options.note:
                problem.options.note.summed = tuple(map(problem.primal, operands))
            # Rounding comes last, so that the transpose sums in the accumulator's dtype.
            wide = dataclasses.replace(problem, dtype=accumulator(problem.dtype))
            return broadcast_like(self.expand_tangent(wide, operands), y_type).astype(problem.dtype)
        return bind(self.tangent_p, problem, operands, _DY)["dy"]

    def call(self, problem: P, arrays: Arrays, results: Results) -> Arrays:
        """`forward` or `backward`, on exactly these operands."""
        return bind(self.backward_p if "dy" in arrays else self.forward_p, problem, arrays, results)

    def on_shards(self, problem: P, arrays: Arrays, results: Results) -> Arrays:
        """What that lowers to, where the types or the problem say how the arrays are split."""

        def on_shard(local: Arrays, total: Total) -> Arrays:
            if problem.split:
                return self.on_shard(problem, local, results, total)
            return total(self.call(problem, local, results), ())

        return on_each_shard(on_shard, problem, arrays, results)

    @abc.abstractmethod
    def on_shard(self, problem: P, arrays: Arrays, results: Results, total: Total) -> Arrays:
        """One shard's part of a call that has a split, with all that it exchanges."""

    @abc.abstractmethod
    def plain_form(
        self, problem: P, arrays: Arrays, results: Results, platform: str | None
    ) -> Arrays:
        """What `forward` and `backward` lower to where no kernel runs."""

    def around_core(self, problem: P, arrays: Arrays, results: Results, core: Core) -> Arrays:
        """The same, but `core` computes the bare op. Only for an op whose stages may add a pass."""
        raise NotImplementedError

    def backwards_inputs(self, problem: P, arrays: Arrays) -> Arrays:
        """Those of `problem.backwards`, from the operands of `backward`."""
        raise NotImplementedError

    @abc.abstractmethod
    def expand_tangent(self, problem: P, arrays: Arrays) -> jax.Array:
        """What `tangent` lowers to. Given only a bias's tangent, it broadcasts to dy."""

    @abc.abstractmethod
    def linear_inputs(self, problem: P) -> Collection[str]:
        """The inputs that y is linear in, each on its own."""

    @abc.abstractmethod
    def forward_jvp(
        self, problem: P, arrays: Arrays, tangents: Arrays, names: Collection[str]
    ) -> Arrays:
        """The tangents of the forward results `names`, which `arrays` holds with what is saved."""

    def side_tangents(self, problem: P, arrays: Arrays, tangents: Arrays) -> Arrays:
        """Of the problem's outputs besides y, in plain JAX. One that is zero is left out."""
        return {}

    @abc.abstractmethod
    def saved_jvp(
        self, problem: P, arrays: Arrays, tangents: Arrays, results: Results, y_type: Any
    ) -> Arrays:
        """How the results of `backward` or `tangent` move with the saved arrays."""

    def transpose_saved(self, problem: P, arrays: Arrays, types: Mapping[str, Any]) -> Arrays:
        """The cotangents of the saved arrays `types`, from dy and the inputs' tangents."""
        raise NotImplementedError(f"{problem.op}'s derivative is not linear in {', '.join(types)}")

    def _in_parts(self, problem: P, arrays: Arrays, others: Arrays) -> Arrays:
        return self.around_core(problem, {**arrays, **others}, Y_ALONE, self.call)

    def _lower_tangent(
        self, *args: jax.Array, problem: P, operands: tuple[str, ...], results: Results
    ) -> list[jax.Array]:
        arrays = dict(zip(operands, args, strict=True))
        return [
            self.expand_tangent(problem, arrays) if name == "dy" else arrays["dx"]
            for name, _ in results
        ]

    def _jvp(
        self,
        primitive: Primitive,
        args: Sequence[jax.Array],
        arg_tangents: Sequence[Any],
        *,
        problem: P,
        operands: tuple[str, ...],
        results: Results,
    ) -> tuple[list[jax.Array], list[Any]]:
        arrays = dict(zip(operands, args, strict=True))
        live = {
            name: t
            for name, t in zip(operands, arg_tangents, strict=True)
            if type(t) is not ad.Zero
        }
        names = [name for name, _ in results]
        if problem.is_forward_only:
            parts = functools.partial(self._in_parts, problem, arrays)
            outputs, moved = jax.jvp(parts, (pick(arrays, live),), (live,))
        elif primitive is self.forward_p:
            tangents = {"d" + name: tangent for name, tangent in live.items()}
            outputs = self.forward(problem, arrays, [*names, *problem.saved(tangents)])
            moved = self.forward_jvp(problem, outputs, tangents, names) if live else {}
        else:
            outputs = bind(primitive, problem, arrays, results)
            y_type = jax.typeof({**arrays, **outputs}["dy"])
            linear = {name: live.pop(name) for name in list(live) if problem.primal(name) != name}
            moved = self.saved_jvp(problem, arrays, live, results, y_type) if live else {}
            if "dy" in linear:
                moved = add(moved, self.backward(problem, linear["dy"], arrays, results))
            elif linear and primitive is self.tangent_p:
                moved = add(moved, {"dy": self.tangent(problem, linear, arrays, y_type)})
            moved = add(moved, _passed_through(linear))
        return [outputs[name] for name in names], [
            moved.get(name, ad.Zero(jax.typeof(outputs[name]).to_tangent_aval())) for name in names
        ]

    def _transpose(
        self,
        primitive: Primitive,
        cotangents: Sequence[Any],
        *args: Any,
        problem: P,
        operands: tuple[str, ...],
        results: Results,
    ) -> list[jax.Array | None]:
        given = dict(zip(operands, args, strict=True))
        unknown = {name: arg.aval for name, arg in given.items() if ad.is_undefined_primal(arg)}
        known = {name: arg for name, arg in given.items() if name not in unknown}
        live = {
            name: ct
            for (name, _), ct in zip(results, cotangents, strict=True)
            if type(ct) is not ad.Zero
        }
        found: Arrays = {}
        if live and primitive is self.forward_p:
            found = self._transpose_forward(problem, live["y"], known, unknown)
        elif list(live) == ["dskip"]:
            found = pick(_passed_through(live), unknown.keys() & {"dx"})
        elif live:
            arrays = known | live
            if saved := {
                name: aval for name, aval in unknown.items() if problem.primal(name) == name
            }:
                found = self.transpose_saved(problem, arrays, saved)
            linear = {name: aval for name, aval in unknown.items() if name not in saved}
            if primitive is self.backward_p:
                found = {**found, **self._transpose_backward(problem, live, arrays, linear)}
            elif linear:
                wanted = gradients_of(problem, linear)
                gradients = self.backward(problem, live["dy"], arrays, wanted, live.get("dskip"))
                show_to_checkify(gradients.values(), self.nan_probe)
                found = {**found, **gradients}
        return [found.get(name) for name in operands]

    def _transpose_backward(
        self, problem: P, tangents: Arrays, arrays: Arrays, unknown: Mapping[str, Any]
    ) -> Arrays:
        passed = _passed_through(tangents) if "dskip" in unknown else {}
        if "dy" not in unknown:
            return passed
        if not passed:
            return {"dy": self.tangent(problem, tangents, arrays, unknown["dy"])}
        # Both come from one primitive, whose transpose is thus one call again.
        operands = {**tangents, **pick(arrays, problem.saved(tangents))}
        return bind(self.tangent_p, problem, operands, (*_DY, ("dskip", ())))

    def _transpose_forward(
        self, problem: P, dy: jax.Array, known: Arrays, unknown: Mapping[str, Any]
    ) -> Arrays:
        if problem.is_forward_only:
            parts = functools.partial(self._in_parts, problem, known)
            return jax.linear_transpose(parts, unknown)({"y": dy})[0]
        results = gradients_of(problem, unknown)
        saved = problem.saved([name for name, _ in results])
        if not unknown.keys() <= set(self.linear_inputs(problem)) or unknown.keys() & saved:
            raise NotImplementedError(f"this {problem.op} is not linear in {', '.join(unknown)}")
        if not known.keys() >= set(saved):
            zeros = {name: ad.instantiate_zeros(ad.Zero(aval)) for name, aval in unknown.items()}
            known = self.forward(problem, {**known, **zeros}, saved)
        gradients = self.backward(problem, dy, known, results)
        return {name: gradients["d" + name] for name in unknown}
