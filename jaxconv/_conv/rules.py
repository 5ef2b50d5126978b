"""A convolution's higher derivatives, which all run on the convolution's own kernels.

An activation is peeled off as a product with its derivative. What is left is bilinear in x and w,
so each term of the product rule is one more `backward` or `tangent` with operands exchanged.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._arrays import Y_ALONE, Arrays, Results, accumulator
from jaxconv._conv import gathers, kernels, plain, shards
from jaxconv._conv.lowering import GatherLowering
from jaxconv._conv.problem import ConvProblem
from jaxconv._core import nan_checks
from jaxconv._core.lowering import Core
from jaxconv._core.op import Op, gradients_of, jvp_by_name, pick
from jaxconv._core.shards import Total
from jaxconv._sharding.split import INPUTS
from jaxconv._stages import epilogue
from jaxconv._stages.activations import activate

_BILINEAR = (*gathers.SOURCES, "w")


def _meets(name: str, others: Collection[str]) -> bool:
    """Whether one of the `others` is on the other side of the product."""
    return name in _BILINEAR and any(o in _BILINEAR and (o == "w") != (name == "w") for o in others)


def _whole(problem: ConvProblem, arrays: Arrays) -> Arrays:
    """With zeros for one part of a join, if the other is there."""
    given = [name for name in gathers.SOURCES if name in arrays]
    if not problem.join or len(given) != 1:
        return arrays
    (name,), like = set(gathers.SOURCES).difference(given), arrays[given[0]]
    shape = problem.batch_shape(given[0], like) + problem.item_shape(name)
    return {**arrays, name: jax.lax.full_like(like, 0, shape=shape)}


def _widened(problem: ConvProblem, arrays: Arrays) -> Arrays:
    """The epilogue's operands, as it takes them."""
    spatial = tuple(range(-1 - len(problem.geometry.axes), -1))
    return {
        name: (jnp.expand_dims(array, spatial) if problem.is_parameter(name) else array).astype(
            accumulator(problem.dtype)
        )
        for name, array in arrays.items()
        if problem.primal(name) not in (*_BILINEAR, "y") or name == "y"
    }


class _Convolution(Op[ConvProblem]):
    lowering = GatherLowering

    def _output_tangent(
        self, problem: ConvProblem, arrays: Arrays, dz: jax.Array | None
    ) -> jax.Array:
        """From that of the activation's input, and those of the coefficients among `arrays`."""
        if dz is not None and not problem.activation:
            return dz
        wide = accumulator(problem.dtype)
        read = [
            name
            for name in arrays
            if name in ("y", "preactivation") or problem.primal(name) in problem.coefficients
        ]
        return epilogue.output_tangent(
            problem.activation,
            _widened(problem, pick(arrays, read)),
            None if dz is None else dz.astype(wide),
            lambda: self.forward(problem.linear, arrays)["y"].astype(wide),
        ).astype(problem.dtype)

    def _preactivation_tangent(
        self, problem: ConvProblem, tangents: Arrays, arrays: Arrays, y_type: Any
    ) -> jax.Array | None:
        linear = {
            name: t
            for name, t in tangents.items()
            if problem.primal(name) not in problem.coefficients
        }
        return self.tangent(problem.linear, linear, arrays, y_type) if linear else None

    def plain_form(
        self, problem: ConvProblem, arrays: Arrays, results: Results, platform: str | None
    ) -> Arrays:
        bare = functools.partial(plain.bare, platform=platform)
        core = functools.partial(
            gathers.on_a_copy, functools.partial(shards.on_padded_shards, bare)
        )
        return self.around_core(problem, arrays, results, core)

    def around_core(
        self, problem: ConvProblem, arrays: Arrays, results: Results, core: Core
    ) -> Arrays:
        operands, wide = _widened(problem, arrays), accumulator(problem.dtype)

        @functools.cache
        def preactivation() -> jax.Array:
            y = core(problem.bare, pick(arrays, problem.bare.input_names), Y_ALONE)["y"]
            return epilogue.preactivation(operands, y.astype(wide))

        if "dy" not in arrays:
            z = preactivation()
            outputs = {"y": activate(problem.activation, z, operands), "preactivation": z}
            return {name: outputs[name].astype(problem.dtype) for name, _ in results}

        dy = arrays["dy"]
        through = functools.partial(
            epilogue.through_activation,
            problem.activation,
            operands,
            dy.astype(wide),
            preactivation,
        )
        dz = through()
        outputs = {"dresidual": dz.astype(problem.dtype) if problem.activation else dy}
        for name, summed in results:
            if name != "dw" and problem.is_parameter(name):
                terms = dz if name == "dbias" else through(problem.primal(name))
                total = terms.sum(range(-1 - len(problem.geometry.axes), -1)).sum(
                    summed, keepdims=True
                )
                outputs[name] = total.astype(problem.item_dtype(name))
        if of_core := tuple(result for result in results if result[0] not in outputs):
            saved = pick(arrays, problem.bare.saved(dict(of_core)))
            outputs |= core(problem.bare, {"dy": outputs["dresidual"], **saved}, of_core)
        return {name: outputs[name] for name, _ in results}

    def on_shard(
        self, problem: ConvProblem, arrays: Arrays, results: Results, total: Total
    ) -> Arrays:
        split = problem.split
        assert split
        core = functools.partial(shards.exchanging, self.call)
        if "dy" in arrays:  # With halos, dy is not only the shard's own, and XLA copies it anyway.
            is_whole = all(shards.windows_for(problem, name).are_its_own for name in ("dy", "x"))
            # A depthwise layer's single channel would need other saved arrays, as a dense layer.
            own, wanted = problem.on_shard(problem.geometry.axes), dict(results)
            is_whole &= own.saved(wanted) == problem.saved(wanted)
        else:
            is_whole = not split.of(INPUTS)
        operands = {name: array for name, array in arrays.items() if name != "dskip"}
        if is_whole or not problem.stages:
            outputs = dict(core(problem, operands, results))
        else:
            outputs = dict(self.around_core(problem, operands, results, core))
        if "dskip" in arrays and "dx" in outputs:
            outputs["dx"] += arrays["dskip"]
        return total(outputs, split.positions)

    def backwards_inputs(self, problem: ConvProblem, arrays: Arrays) -> Arrays:
        w, groups = arrays["w"], problem.geometry.groups
        if not problem.swapped_layout:
            w = problem.rearranged(w, problem.kernel_layout, "kio")
            w = kernels.swap_channels(w, groups, len(problem.batch_shape("w", w)))
        return {"x": arrays["dy"], "w": w, "residual": arrays["dskip"]}

    def expand_tangent(self, problem: ConvProblem, arrays: Arrays) -> jax.Array:
        moving = _whole(problem, _as_inputs(arrays))
        sides = (pick(moving, moving.keys() & side) for side in (gathers.SOURCES, ("w",)))
        terms = [self.forward(problem.bare, {**arrays, **side})["y"] for side in sides if side]
        dcore = functools.reduce(jnp.add, terms) if terms else None
        dz = epilogue.preactivation_tangent(_widened(problem, arrays), dcore)
        return self._output_tangent(
            problem, arrays, None if dz is None else dz.astype(problem.dtype)
        )

    def linear_inputs(self, problem: ConvProblem) -> Collection[str]:
        return () if problem.activation else problem.input_names

    def forward_jvp(
        self, problem: ConvProblem, arrays: Arrays, tangents: Arrays, names: Collection[str]
    ) -> Arrays:
        y_type = jax.typeof(arrays["y"])
        if "preactivation" not in names:
            return {"y": self.tangent(problem, tangents, arrays, y_type)}
        dz = self._preactivation_tangent(problem, tangents, arrays, y_type)
        dy = self._output_tangent(problem, {**arrays, **tangents}, dz)
        return {"y": dy} if dz is None else {"y": dy, "preactivation": dz}

    def saved_jvp(
        self, problem: ConvProblem, arrays: Arrays, tangents: Arrays, results: Results, y_type: Any
    ) -> Arrays:
        is_backward = "dy" in arrays

        def peeled(arrays: Arrays) -> Arrays:
            if is_backward:
                return self.around_core(problem, arrays, results, self.call)
            linear = {name: value for name, value in arrays.items() if problem.primal(name) != name}
            dz = self._preactivation_tangent(problem, linear, arrays, y_type)
            return {"dy": self._output_tangent(problem, arrays, dz)}

        if problem.activation:
            return jvp_by_name(peeled, arrays, tangents)
        if is_backward:
            moved = tuple(r for r in results if _meets(problem.primal(r[0]), tangents))
            return self.backward(problem, arrays["dy"], _whole(problem, tangents), moved)
        # The new tangents take the linear operands' places, so that the result can be transposed.
        linear = {"d" + name: tangent for name, tangent in tangents.items()}
        return {"dy": self.tangent(problem, linear, _whole(problem, _as_inputs(arrays)), y_type)}

    def transpose_saved(
        self, problem: ConvProblem, arrays: Arrays, types: Mapping[str, Any]
    ) -> Arrays:
        if problem.activation or "dy" not in arrays:
            return super().transpose_saved(problem, arrays, types)
        inputs = _whole(problem, _as_inputs(arrays))
        reached = {name: aval for name, aval in types.items() if _meets(name, inputs)}
        gradients = self.backward(problem, arrays["dy"], inputs, gradients_of(problem, reached))
        return {name: gradients["d" + name] for name in reached}


def _as_inputs(arrays: Arrays) -> Arrays:
    """dx as x, and dw as w."""
    return {name: arrays["d" + name] for name in _BILINEAR if "d" + name in arrays}


CONVOLUTION = _Convolution("conv", nan_checks.through_convolution)
