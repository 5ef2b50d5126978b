"""What the passes ask the planner, in microseconds. Only a GPU has costs that are finite."""

import math
from collections.abc import Mapping
from typing import Any

from jaxconv._arrays import Shape
from jaxconv._conv import canonical
from jaxconv._conv.problem import assumed
from jaxconv._core import native
from jaxconv._core.notes import expected_platform


def _has_costs() -> bool:
    return expected_platform() == "cuda" and native.module is not None


def of_conv(
    lhs: Shape, rhs: Any, params: Mapping[str, Any], adds: bool = False, kernels: int = 1
) -> float:
    """Of the forward pass with so many kernels of the type `rhs`. It `adds` a residual or not."""
    batch = lhs[params["dimension_numbers"].lhs_spec[0]]
    return (
        canonical.described(lhs, rhs, params).cost(batch, kernels, adds)
        if _has_costs()
        else math.inf
    )


def of_moving(*arrays: Any) -> float:
    """Of a kernel of XLA's that reads or writes arrays of these types."""
    size = sum(math.prod(map(assumed, a.shape)) * a.dtype.itemsize for a in arrays)
    return native.module.cost_of_moving(size) if _has_costs() else math.inf
