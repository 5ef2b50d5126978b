"""What the passes ask the planner, in microseconds. Only a GPU has costs that are finite."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxconv._arrays import Results, Shape
from jaxconv._conv import canonical, gathers
from jaxconv._conv.problem import ConvProblem, assumed
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core import native
from jaxconv._core.lowering import cost_of_call
from jaxconv._core.notes import expected_platform
from jaxconv._core.problem import Problem


def are_known() -> bool:
    return expected_platform() == "cuda" and native.module is not None


def of_conv(
    lhs: Shape, rhs: Any, params: Mapping[str, Any], adds: bool = False, kernels: int = 1
) -> float:
    """Of the forward pass with so many kernels of the type `rhs`. It `adds` a residual or not."""
    batch = lhs[params["dimension_numbers"].lhs_spec[0]]
    return (
        canonical.described(lhs, rhs, params).cost(batch, kernels, adds)
        if are_known()
        else math.inf
    )


def type_of(problem: Problem, name: str, batch: Any) -> Any:
    """Only its shape counts."""
    return jax.ShapeDtypeStruct((assumed(batch), *problem.item_shape(name)), problem.dtype)


def of_call(target: str, problem: Problem, types: Mapping[str, Any], results: Results) -> float:
    return cost_of_call(target, problem, types, results) if are_known() else math.inf


def of_gathering(problem: ConvProblem, batch: Any) -> list[float]:
    """What a joined or repeated x adds to the forward pass, and to the backward pass."""

    def of_pass(own: ConvProblem, operands: Sequence[str], name: str) -> float:
        names = (*operands, *["head"] * (bool(own.join) and "x" in operands))
        types = {n: type_of(own, n, 1 if n == "w" else batch) for n in names}
        op = CONVOLUTION.forward_p if name == "y" else CONVOLUTION.backward_p
        return of_call(op.name, own, types, ((name, (0,) * (name == "dw")),))

    def of_both(own: ConvProblem) -> tuple[float, float]:
        passes = gathers.dx_passes(own, (("dx", ()), ("dhead", ()))[: 1 + bool(own.join)])
        dx = sum(of_pass(part, ("dy", "w"), "dx") for _, part, _ in passes)
        return of_pass(own, ("x", "w"), "y"), dx + of_pass(own, ("dy", "x"), "dw")

    axes = tuple(a._replace(repeats=1) for a in problem.geometry.axes)
    whole = dataclasses.replace(problem, geometry=problem.geometry._replace(axes=axes), join=None)
    return [a - b for a, b in zip(of_both(problem), of_both(whole), strict=True)]


def of_moving(*arrays: Any) -> float:
    """Of a kernel of XLA's that reads or writes arrays of these types."""
    size = sum(math.prod(map(assumed, a.shape)) * a.dtype.itemsize for a in arrays)
    return native.module.cost_of_moving(size) if are_known() else math.inf
