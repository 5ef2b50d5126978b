"""Flax's convolution layers once their parameters are known. linen and nnx name options alike."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._conv.api import conv_general_dilated, conv_transpose
from jaxconv._core.options import in_layer

_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def window_of(layer: Any) -> tuple[int, ...]:
    size = layer.kernel_size
    return (size,) if isinstance(size, int) else tuple(size)


def _each(layer: Any, value: Any) -> tuple[int, ...]:
    value = 1 if value is None else value
    return (value,) * len(window_of(layer)) if isinstance(value, int) else tuple(value)


def _padding(layer: Any) -> Any:
    from flax.linen.linear import canonicalize_padding

    return canonicalize_padding(layer.padding, len(window_of(layer)))


def is_supported(layer: Any, x: Any, kernel_shape: tuple[int, ...], transposed: bool) -> bool:
    """If not, Flax's own code runs, and raises its own errors for mistakes."""
    rank = len(window_of(layer))
    if x.ndim <= rank or (layer.mask is not None and layer.mask.shape != kernel_shape):
        return False
    if transposed:
        return _padding(layer) != "CIRCULAR"
    is_hooked = getattr(layer, "conv_general_dilated_cls", None) is not None or (
        layer.conv_general_dilated not in (None, jax.lax.conv_general_dilated)
    )
    is_mistake = x.shape[-1] % layer.feature_group_count or (
        _padding(layer) == "CAUSAL" and _each(layer, layer.input_dilation) != (1,)
    )
    return not is_hooked and not is_mistake


def masked(layer: Any, kernel: jax.Array) -> jax.Array:
    return kernel if layer.mask is None else kernel * layer.mask


def _with_one_batch_axis(layer: Any, function: Any, x: Any, bias: Any) -> jax.Array:
    batch = x.shape[: x.ndim - len(window_of(layer)) - 1]
    with in_layer():
        y = function(
            x.reshape(math.prod(batch), *x.shape[len(batch) :]),
            precision=layer.precision,
            preferred_element_type=getattr(layer, "preferred_element_type", None),
            bias=bias,
            activation=layer.activation,
        )
    y = y if bias is None else y.astype(jnp.promote_types(y.dtype, bias.dtype))
    return y.reshape(*batch, *y.shape[1:])


def convolve(layer: Any, x: Any, kernel: Any, bias: Any, out_sharding: Any = None) -> jax.Array:
    padding, dilation = _padding(layer), _each(layer, layer.kernel_dilation)
    reaches = [(k - 1) * d for k, d in zip(window_of(layer), dilation, strict=False)]
    input_dilation = _each(layer, layer.input_dilation)
    rank = len(window_of(layer))
    spatial = tuple(range(1, rank + 1))
    data = (0, rank + 1, *spatial)
    numbers = jax.lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data)

    def function(x: jax.Array, **keywords: Any) -> jax.Array:
        pads = padding
        if padding == "CAUSAL":
            pads = [(reaches[0], 0)]
        elif isinstance(padding, str) and padding in _PAD_MODES:
            pads = [(reach // 2, (reach + 1) // 2) for reach in reaches]
            if max(input_dilation) > 1:  # Flax dilates the padding too.
                x, pads = jnp.pad(x, [(0, 0), *pads, (0, 0)], _PAD_MODES[padding]), "VALID"
            else:
                keywords["padding_mode"] = _PAD_MODES[padding]
        window = (_each(layer, layer.strides), pads, input_dilation, dilation, numbers)
        return conv_general_dilated(
            x, kernel, *window, layer.feature_group_count, out_sharding=out_sharding, **keywords
        )

    return _with_one_batch_axis(layer, function, x, bias)


def convolve_transposed(layer: Any, x: Any, kernel: Any, bias: Any) -> jax.Array:
    window = (_each(layer, layer.strides), _padding(layer), _each(layer, layer.kernel_dilation))

    def function(x: jax.Array, **keywords: Any) -> jax.Array:
        return conv_transpose(x, kernel, *window, None, layer.transpose_kernel, **keywords)

    return _with_one_batch_axis(layer, function, x, bias)
