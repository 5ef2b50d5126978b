"""A public norm's arguments besides its arrays, and the checks of all of them."""

import math
import numbers
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxconv._arrays import Shape
from jaxconv._core.options import Options, current_options
from jaxconv._norm.problem import Kind
from jaxconv._stages.activations import Activation, check_activation


def _as_int(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer that is not traced, got {value!r}") from None


def _as_float(epsilon: Any) -> float:
    if type(epsilon) is float:
        return epsilon
    is_scalar_array = isinstance(epsilon, np.ndarray | jax.Array) and epsilon.shape == ()
    if isinstance(epsilon, jax.core.Tracer) or not (
        is_scalar_array or isinstance(epsilon, numbers.Real)
    ):
        raise TypeError(f"epsilon must be a number that is not traced, got {epsilon!r}")
    return float(epsilon)


class Request(NamedTuple):
    kind: Kind
    epsilon: float
    activation: Activation
    dtype: DTypeLike | None
    axis: int  # of the channels
    groups: int  # but a batch norm has one for each channel
    options: Options
    axis_name: Hashable = None

    @classmethod
    def of(
        cls, kind: Kind, epsilon: Any, activation: Any, dtype: Any, axis: Any = -1, groups: Any = 1
    ) -> "Request":
        check_activation(activation)
        axis, groups = _as_int("channel_axis", axis), _as_int("num_groups", groups)
        return cls(kind, _as_float(epsilon), activation, dtype, axis, groups, current_options())

    def check(self, x: jax.Array) -> None:
        is_group, axis = self.kind == "group norm", self.axis
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"x must have a floating-point dtype, got {x.dtype}")
        if x.ndim < 1 + is_group:
            needed = "a batch axis and " * is_group
            raise ValueError(f"x needs {needed}a channel axis, got shape {x.shape}")
        if not -x.ndim <= axis < x.ndim or (is_group and axis % x.ndim == 0):
            other = " other than 0" * is_group
            raise ValueError(f"channel_axis must be an axis of x {x.shape}{other}, got {axis}")
        if self.groups < 1 or x.shape[axis] % self.groups:
            raise ValueError(
                f"num_groups must divide the {x.shape[axis]} channels, got {self.groups}"
            )
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon must be finite and not negative, got {self.epsilon}")
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating-point dtype, got {self.dtype}")

    def parameter_shapes(self, x: jax.Array) -> list[Shape]:
        channels = x.shape[self.axis]
        has_samples = self.kind != "batch norm" and x.ndim > 1
        return [(channels,), (x.shape[0], channels)][: 1 + has_samples]
