"""The frameworks' norms, for jaxconv's layers.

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

from jaxconv._core.arguments import hashable
from jaxconv._core.notes import plain_norm
from jaxconv._norm.canonical import normalise
from jaxconv._norm.problem import Kind
from jaxconv._norm.request import Request
from jaxconv._stages.activations import activate, check_activation

Stock = Callable[[], jax.Array]


class _Grouping(NamedTuple):
    channel_axis: int = -1
    # Of a group norm.
    groups: int = 1
    batch_axes: int = 1


def _through_stock(kind: Kind, layer: Any, stock: Stock, reason: str) -> jax.Array:
    return activate(layer.activation, plain_norm(stock, kind, reason))


def _refusal(epsilon: Any, *arrays: Any) -> str:
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        return f"the kernels take a constant epsilon from 0 up, got {epsilon}"
    dtypes = (jnp.result_type(array) for array in arrays if array is not None)
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return "the kernels take real floats"
    return ""


def _misfit(parameters: list[Any], shape: tuple[int, ...]) -> str:
    shapes = [jnp.shape(parameter) for parameter in parameters if parameter is not None]
    fits = all(own == shape for own in shapes)
    return "" if fits else f"the kernels take parameters of shape {shape}, got {shapes}"


def _canonical(axes: Any, x: Any) -> list[int]:
    return [axis + x.ndim * (axis < 0) for axis in np.atleast_1d(axes).tolist()]


def _flax_groups(layer: Any, x: Any) -> _Grouping | str:
    if hasattr(layer, "feature_axes"):  # an instance norm
        axes = _canonical(layer.feature_axes, x)
        if len(axes) != 1 or not 0 < axes[0] < x.ndim:
            return f"the kernels take one feature axis, got {layer.feature_axes}"
        return _Grouping(axes[0], x.shape[axes[0]])
    if getattr(layer, "feature_axis", -1) != -1:
        return f"the kernels take features on the last axis, got {layer.feature_axis}"
    given = layer.reduction_axes
    axes = _canonical([*range(1, x.ndim - 1), -1] if given is None else given, x)
    if not 0 < len(axes) <= x.ndim or sorted(axes) != list(range(x.ndim - len(axes), x.ndim)):
        return f"the kernels reduce over the last axes, got reduction_axes={given}"
    groups = layer.num_groups or x.shape[-1] // (layer.group_size or 1)
    if groups < 1 or x.shape[-1] != groups * (layer.group_size or x.shape[-1] // groups):
        return "the groups do not divide the channels"
    return _Grouping(-1, groups, x.ndim - len(axes))


def _flax_grouping(kind: Kind, layer: Any, x: Any, mask: Any, *dtypes: Any) -> _Grouping | str:
    """Or the reason why the kernels cannot do it."""
    if mask is not None:
        return "the kernels take no mask"
    if layer.axis_name is not None and (
        kind != "batch norm" or layer.axis_index_groups is not None
    ):
        return "only a batch norm takes an axis_name, and no axis_index_groups"
    if not getattr(layer, "force_float32_reductions", True):
        return "the kernels always reduce in float32"
    if reason := _refusal(layer.epsilon, x, layer.dtype, *dtypes):
        return reason
    if kind == "group norm":
        return _flax_groups(layer, x)
    names = ["axis"] if kind == "batch norm" else ["reduction_axes", "feature_axes"]
    for name in names:
        if not x.ndim or _canonical(getattr(layer, name), x) != [x.ndim - 1]:
            return f"the kernels take features on the last axis, got {name}={getattr(layer, name)}"
    return _Grouping()


def _normalise(
    kind: Kind, layer: Any, x: Any, parameters: list[Any], grouping: _Grouping, dtype: Any
) -> tuple[jax.Array, ...]:
    """y; for a batch norm, with its mean and variance."""
    x = jnp.asarray(x)
    if any(p is not None and p.dtype == np.float64 for p in parameters):
        x = x.astype(jax.dtypes.canonicalize_dtype(np.float64))
    scale, bias = (
        p if p is None or p.dtype == x.dtype else p.astype("float32") for p in parameters
    )
    epsilon = layer.eps if hasattr(layer, "eps") else layer.epsilon
    axis, groups, batch_axes = grouping
    request = Request.of(kind, epsilon, layer.activation, dtype, axis, groups)
    if kind != "group norm":  # `convert` brings these layers in with the others.
        request = request._replace(options=request.options.lenient())
    if kind == "batch norm":
        is_local = getattr(layer, "is_initializing", bool)()  # as in linen's own
        request = request._replace(axis_name=None if is_local else hashable(layer.axis_name))
        return normalise(request, x, scale, bias, None, None)
    samples = x
    if kind == "group norm":
        samples = x.reshape(math.prod(x.shape[:batch_axes]), *x.shape[batch_axes:])
    return (normalise(request, samples, scale, bias, None, None).reshape(x.shape),)


def _result_dtype(layer: Any, *arrays: Any) -> Any:
    return layer.dtype or jnp.result_type(*(array for array in arrays if array is not None))


def _averaged(layer: Any, old: Any, new: jax.Array) -> jax.Array:
    return layer.momentum * old + (1 - layer.momentum) * new


def linen_norm(kind: Kind, layer: Any, x: Any, mask: Any, stock: Stock) -> jax.Array:
    check_activation(layer.activation)
    grouping = _flax_grouping(kind, layer, x, mask, layer.param_dtype)
    if hasattr(layer, "num_groups") and (layer.num_groups is None) == (layer.group_size is None):
        grouping = "exactly one of num_groups and group_size is needed"
    if isinstance(grouping, str):
        return _through_stock(kind, layer, stock, grouping)
    shape = [x.shape[grouping.channel_axis]]
    starts = {"mean": jnp.zeros, "var": jnp.ones} if kind == "batch norm" else {}
    averages = [layer.variable("batch_stats", *start, shape, "float32") for start in starts.items()]
    parameters = [
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}", False)
        else None
        for name in ("scale", "bias")
    ]
    dtype = _result_dtype(layer, x, *parameters)
    parameters = [None if p is None else p.reshape(shape) for p in parameters]
    y, *moments = _normalise(kind, layer, x, parameters, grouping, dtype)
    if not layer.is_initializing():
        for average, moment in zip(averages, moments, strict=True):
            average.value = _averaged(layer, average.value, moment)
    return y


def nnx_norm(kind: Kind, layer: Any, x: Any, mask: Any, stock: Stock) -> jax.Array:
    averages = [layer.mean, layer.var] if kind == "batch norm" else []
    variables = [layer.scale, getattr(layer, "bias", None), *averages]
    arrays = [None if variable is None else variable[...] for variable in variables]
    grouping = _flax_grouping(kind, layer, x, mask, *arrays)
    if not isinstance(grouping, str):
        grouping = _misfit(arrays, (x.shape[grouping.channel_axis],)) or grouping
    if isinstance(grouping, str):
        return _through_stock(kind, layer, stock, grouping)
    if averages:  # The order is Flax's, for a hook of the user's.
        promoted, _, _, *parameters = layer.promote_dtype(
            (x, *arrays[2:], *arrays[:2]), dtype=layer.dtype
        )
    else:
        promoted, *parameters = layer.promote_dtype((x, *arrays), dtype=layer.dtype)
    dtype = _result_dtype(layer, promoted, *parameters)
    # The kernels widen x themselves.
    is_cast = layer.promote_dtype is sys.modules["flax.nnx.nn.dtypes"].promote_dtype
    x = x if is_cast and promoted.dtype.itemsize > x.dtype.itemsize == 2 else promoted
    y, *moments = _normalise(kind, layer, x, parameters, grouping, dtype)
    for average, moment in zip(averages, moments, strict=True):
        average[...] = jax.lax.stop_gradient(_averaged(layer, average[...], moment))
    return y


def equinox_group_norm(layer: Any, x: Any, stock: Stock) -> jax.Array:
    """It runs channels last, like the convolutions around it, so XLA cancels the transposes."""
    parameters = [layer.weight, layer.bias] if layer.channelwise_affine else [None, None]
    reason = _refusal(layer.eps, x, *parameters)
    if x.ndim == 0 or x.shape[0] % layer.groups:
        reason = "the groups do not divide the channels"
    if reason := reason or _misfit(parameters, x.shape[:1]):
        return _through_stock("group norm", layer, stock, reason)
    x, grouping = jnp.moveaxis(x, 0, -1), _Grouping(-1, layer.groups, 0)
    (y,) = _normalise("group norm", layer, x, parameters, grouping, x.dtype)
    return jnp.moveaxis(y, -1, 0)


def equinox_layer_norm(kind: Kind, layer: Any, x: Any, stock: Stock) -> jax.Array:
    parameters = [layer.weight, layer.bias]
    if reason := _refusal(layer.eps, x, *parameters) or _misfit([x, *parameters], layer.shape):
        return _through_stock(kind, layer, stock, reason)
    flat = [None if p is None else p.reshape(-1) for p in parameters]
    (y,) = _normalise(kind, layer, x.reshape(-1), flat, _Grouping(), x.dtype)
    return y.reshape(x.shape)
