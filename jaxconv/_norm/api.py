"""The public group norm."""

import functools
import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxconv._arrays import KERNEL_DTYPES
from jaxconv._core import derivatives
from jaxconv._core.arguments import as_array, check_parameter, is_static
from jaxconv._core.contexts import own_settings
from jaxconv._core.lowering import refuse
from jaxconv._core.notes import mark_plain_norm
from jaxconv._core.options import Options, current_options
from jaxconv._norm import plain
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.rules import GROUP_NORM
from jaxconv._sharding.batch import split_by_batch
from jaxconv._sharding.types import resharded
from jaxconv._stages.activations import Activation, check_activation


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    input_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes `activation(normalise(x + input_bias) * scale + bias + residual)`.

    `normalise` gives each sample's group of channels mean 0 and variance 1 over all positions. All
    arithmetic is float32 (float64 for float64 data), and the result is rounded once.

    Args:
      x: floats with the batch of N on axis 0 and C channels on `channel_axis`.
      scale, bias, input_bias: each `(C,)` or per sample `(N, C)`, in `x`'s dtype or float32.
      num_groups: a divisor of C. With C itself, this is instance norm.
      epsilon: added to the variance.
      channel_axis: any axis but 0.
      residual: of `x`'s shape, in its dtype or float32.
      activation: as for `conv_general_dilated`.
      dtype: of the result; `x`'s by default.
    """
    check_activation(activation)
    if type(epsilon) is not float:
        epsilon = _as_float(epsilon)
    return _group_norm(
        x,
        scale,
        bias,
        input_bias,
        residual,
        _as_int("num_groups", num_groups),
        epsilon,
        _as_int("channel_axis", channel_axis),
        activation,
        dtype,
        current_options(),
    )


def _as_int(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer that is not traced, got {value!r}") from None


def _as_float(epsilon: Any) -> float:
    is_scalar_array = isinstance(epsilon, np.ndarray | jax.Array) and epsilon.shape == ()
    if isinstance(epsilon, jax.core.Tracer) or not (
        is_scalar_array or isinstance(epsilon, numbers.Real)
    ):
        raise TypeError(f"epsilon must be a number that is not traced, got {epsilon!r}")
    return float(epsilon)


def _check(x: jax.Array, groups: int, epsilon: float, axis: int, dtype: DTypeLike | None) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must have a floating-point dtype, got {x.dtype}")
    if x.ndim < 2:
        raise ValueError(f"x needs a batch axis and a channel axis, got shape {x.shape}")
    if not -x.ndim < axis < x.ndim or axis == 0:
        raise ValueError(f"channel_axis must be an axis of x {x.shape} other than 0, got {axis}")
    if groups < 1 or x.shape[axis] % groups:
        raise ValueError(f"num_groups must divide the {x.shape[axis]} channels, got {groups}")
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and not negative, got {epsilon}")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")


def _refusal(x: jax.Array) -> str:
    if x.dtype not in KERNEL_DTYPES:
        return f"x has dtype {x.dtype}"
    return "" if is_static(x.shape[1:]) else f"only the batch may be symbolic, got shape {x.shape}"


@functools.partial(jax.jit, static_argnums=range(5, 11))
def _group_norm(
    x: Any,
    scale: Any,
    bias: Any,
    input_bias: Any,
    residual: Any,
    groups: int,
    epsilon: float,
    axis: int,
    activation: Activation,
    dtype: DTypeLike | None,
    options: Options,
) -> jax.Array:
    x = as_array("x", x)
    _check(x, groups, epsilon, axis, dtype)
    if options.note:
        options.note.shapes = (x.shape,)
    axis %= x.ndim
    channels, x_sharding = x.shape[axis], jax.typeof(x).sharding
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype)

    parameters = {}
    for name, value in (("scale", scale), ("bias", bias), ("input_bias", input_bias)):
        if value is not None:
            value = check_parameter(name, value, [(channels,), (x.shape[0], channels)], x.dtype)
            value = split_by_batch(value, x, 0 if value.ndim == 2 else None)
            parameters[name] = jnp.atleast_2d(value)
    data = {"x": x}
    if residual is not None:
        data["residual"] = check_parameter("residual", residual, [x.shape], x.dtype)

    kernel_axis = 1 if axis == 1 and x.ndim > 2 else x.ndim - 1
    data = {
        name: jnp.moveaxis(split_by_batch(array, x, 0), axis, kernel_axis)
        for name, array in data.items()
    }
    problem, inputs = NormProblem(
        dtype=dtype,
        inputs=(),
        activation=activation,
        options=options,
        spatial=tuple(size for i, size in enumerate(x.shape) if i not in (0, axis)),
        channels=channels,
        groups=groups,
        channels_last=kernel_axis == x.ndim - 1,
        epsilon=epsilon,
    ).on(data | parameters)
    refusal = _refusal(inputs["x"])
    if refusal and options.implementation == "native":
        raise refuse(problem.op, refusal)
    if 0 in x.shape:
        y = data["x"]
    elif refusal or options.implementation == "xla":
        with own_settings():
            y = plain.forward(problem, inputs, ())["y"]
        y = mark_plain_norm(y, refusal or "implementation='xla'")
    else:
        y = derivatives.apply(GROUP_NORM, problem, inputs)
    return resharded(jnp.moveaxis(y, kernel_axis, axis).astype(dtype), x_sharding)
