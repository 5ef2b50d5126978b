"""What the passes ask the planner, in microseconds. Only a GPU has costs that are finite."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxconv._arrays import Results, Shape
from jaxconv._conv import canonical
from jaxconv._conv.problem import assumed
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


def of_moving(*arrays: Any) -> float:
    """Of a kernel of XLA's that reads or writes arrays of these types."""
    size = sum(math.prod(map(assumed, a.shape)) * a.dtype.itemsize for a in arrays)
    return native.module.cost_of_moving(size) if are_known() else math.inf
