"""The frameworks' group and instance norms, for jaxconv's layers and for swapped stock ones.

Each function takes the layer, its input, and `stock`, which calls the framework's own code. That
serves the options that the kernels lack, and raises the framework's errors for mistakes.
"""

import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._core.notes import mark_plain_norm
from jaxconv._norm.api import group_norm
from jaxconv._stages.activations import Activation, activate

Stock = Callable[[], jax.Array]


class _Grouping(NamedTuple):
    batch_axes: int
    channel_axis: int
    groups: int


def _through_stock(stock: Stock, reason: str, activation: Activation) -> jax.Array:
    return activate(activation, mark_plain_norm(stock(), reason))


def _refusal(epsilon: Any, *arrays: Any) -> str:
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        return f"the kernels take a constant epsilon from 0 up, got {epsilon}"
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in map(jnp.result_type, arrays)):
        return "the kernels take real floats"
    return ""


def _misfit(parameters: list[Any], channels: int) -> str:
    shapes = [jnp.shape(parameter) for parameter in parameters if parameter is not None]
    fits = all(shape == (channels,) for shape in shapes)
    return "" if fits else f"the kernels take parameters of shape ({channels},), got {shapes}"


def _flax_grouping(layer: Any, x: Any, mask: Any, dtypes: list[Any]) -> _Grouping | str:
    """Or the reason why the kernels cannot do it."""
    if mask is not None or layer.axis_name is not None:
        return "the kernels take no mask and no axis_name"
    if reason := _refusal(layer.epsilon, x, *(dtype for dtype in dtypes if dtype is not None)):
        return reason

    def canonical(axes: Any) -> list[int]:
        return [axis + x.ndim * (axis < 0) for axis in np.atleast_1d(axes).tolist()]

    if hasattr(layer, "feature_axes"):
        axes = canonical(layer.feature_axes)
        if len(axes) != 1 or not 0 < axes[0] < x.ndim:
            return f"the kernels take one feature axis, got {layer.feature_axes}"
        return _Grouping(1, axes[0], x.shape[axes[0]])
    given = layer.reduction_axes
    axes = canonical([*range(1, x.ndim - 1), -1] if given is None else given)
    if not 0 < len(axes) <= x.ndim or sorted(axes) != list(range(x.ndim - len(axes), x.ndim)):
        return f"the kernels reduce over the last axes, got reduction_axes={given}"
    groups = layer.num_groups or x.shape[-1] // (layer.group_size or 1)
    if groups < 1 or x.shape[-1] != groups * (layer.group_size or x.shape[-1] // groups):
        return "the groups do not divide the channels"
    return _Grouping(x.ndim - len(axes), -1, groups)


def _normalise(
    x: Any, parameters: list[Any], grouping: _Grouping, dtype: Any, **keywords: Any
) -> jax.Array:
    x = jnp.asarray(x)
    if any(p is not None and p.dtype == np.float64 for p in parameters):
        x = x.astype(jax.dtypes.canonicalize_dtype(np.float64))
    scale, bias = (
        p if p is None or p.dtype == x.dtype else p.astype("float32") for p in parameters
    )
    batch = math.prod(x.shape[: grouping.batch_axes])
    return group_norm(
        x.reshape(batch, *x.shape[grouping.batch_axes :]),
        scale,
        bias,
        num_groups=grouping.groups,
        channel_axis=grouping.channel_axis,
        dtype=dtype,
        **keywords,
    ).reshape(x.shape)


def _result_dtype(layer: Any, *arrays: Any) -> Any:
    return layer.dtype or jnp.result_type(*(array for array in arrays if array is not None))


def linen_norm(
    layer: Any, x: Any, mask: Any, stock: Stock, activation: Activation = None
) -> jax.Array:
    grouping = _flax_grouping(layer, x, mask, [layer.dtype, layer.param_dtype])
    if hasattr(layer, "num_groups") and (layer.num_groups is None) == (layer.group_size is None):
        grouping = "exactly one of num_groups and group_size is needed"
    if isinstance(grouping, str):
        return _through_stock(stock, grouping, activation)
    shape = [x.shape[grouping.channel_axis]]
    parameters = [
        layer.param(name, init, shape, layer.param_dtype) if is_used else None
        for name, init, is_used in (
            ("scale", layer.scale_init, layer.use_scale),
            ("bias", layer.bias_init, layer.use_bias),
        )
    ]
    dtype = _result_dtype(layer, x, *parameters)
    parameters = [None if p is None else p.reshape(shape) for p in parameters]
    return _normalise(x, parameters, grouping, dtype, epsilon=layer.epsilon, activation=activation)


def nnx_norm(
    layer: Any, x: Any, mask: Any, stock: Stock, activation: Activation = None
) -> jax.Array:
    parameters = [None if p is None else p[...] for p in (layer.scale, layer.bias)]
    grouping = _flax_grouping(layer, x, mask, [layer.dtype, *parameters])
    if getattr(layer, "feature_axis", -1) != -1:
        grouping = f"the kernels take features on the last axis, got {layer.feature_axis}"
    if not isinstance(grouping, str):
        grouping = _misfit(parameters, x.shape[grouping.channel_axis]) or grouping
    if isinstance(grouping, str):
        return _through_stock(stock, grouping, activation)
    promoted, *parameters = layer.promote_dtype((x, *parameters), dtype=layer.dtype)
    dtype = _result_dtype(layer, promoted, *parameters)
    # The kernels widen x themselves.
    is_cast = layer.promote_dtype is sys.modules["flax.nnx.nn.dtypes"].promote_dtype
    x = x if is_cast and promoted.dtype.itemsize > x.dtype.itemsize == 2 else promoted
    return _normalise(x, parameters, grouping, dtype, epsilon=layer.epsilon, activation=activation)


def equinox_norm(layer: Any, x: Any, stock: Stock, activation: Activation = None) -> jax.Array:
    """It runs channels last, like the convolutions around it, so XLA cancels the transposes."""
    parameters = [layer.weight, layer.bias] if layer.channelwise_affine else [None, None]
    reason = _refusal(layer.eps, x, *(p for p in parameters if p is not None))
    if x.ndim == 0 or x.shape[0] % layer.groups:
        reason = "the groups do not divide the channels"
    if reason := reason or _misfit(parameters, x.shape[0]):
        return _through_stock(stock, reason, activation)
    x = jnp.moveaxis(x, 0, -1)
    grouping = _Grouping(0, -1, layer.groups)
    y = _normalise(x, parameters, grouping, x.dtype, epsilon=layer.eps, activation=activation)
    return jnp.moveaxis(y, -1, 0)
