"""Drop-in layers for `flax.linen`, with Flax's arguments, initial values and parameter trees.

Each also takes `activation`, which is applied last. An option that the kernels lack takes Flax's
own path.
"""

import functools as _functools

import flax.linen as _nn
import jax as _jax

from jaxconv._layers import convs as _convs
from jaxconv._layers import norms as _norms
from jaxconv._stages import activations as _activations
from jaxconv._stages.activations import Activation as _Activation

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
]


def _operands(layer: "Conv | ConvTranspose", x: _jax.Array, shape: tuple[int, ...]) -> list:
    kernel = _convs.masked(
        layer, layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    )
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)
    return layer.promote_dtype(x, kernel, bias, dtype=layer.dtype)


class Conv(_nn.Conv):
    """`flax.linen.Conv`, with its bias, causal padding and `activation` fused."""

    activation: _Activation = None

    @_nn.compact
    def __call__(self, inputs: _jax.Array) -> _jax.Array:
        _activations.check_activation(self.activation)
        channels = inputs.shape[-1] // self.feature_group_count
        shape = (*_convs.window_of(self), channels, self.features)
        if not _convs.is_supported(self, inputs, shape, transposed=False):
            return _activations.activate(self.activation, super().__call__(inputs))
        return _convs.convolve(self, *_operands(self, inputs, shape))


class ConvTranspose(_nn.ConvTranspose):
    """`flax.linen.ConvTranspose`, with its bias and `activation` fused."""

    activation: _Activation = None

    @_nn.compact
    def __call__(self, inputs: _jax.Array) -> _jax.Array:
        _activations.check_activation(self.activation)
        channels = (inputs.shape[-1], self.features)[:: -1 if self.transpose_kernel else 1]
        shape = (*_convs.window_of(self), *channels)
        if not _convs.is_supported(self, inputs, shape, transposed=True):
            return _activations.activate(self.activation, super().__call__(inputs))
        return _convs.convolve_transposed(self, *_operands(self, inputs, shape))


class GroupNorm(_nn.GroupNorm):
    """`flax.linen.GroupNorm`, with `activation` fused."""

    activation: _Activation = None

    @_nn.compact
    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.linen_norm("group norm", self, x, mask, stock)


class InstanceNorm(_nn.InstanceNorm):
    """`flax.linen.InstanceNorm`, with `activation` fused."""

    activation: _Activation = None

    @_nn.compact
    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.linen_norm("group norm", self, x, mask, stock)


class LayerNorm(_nn.LayerNorm):
    """`flax.linen.LayerNorm`, with `activation` fused."""

    activation: _Activation = None

    @_nn.compact
    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.linen_norm("layer norm", self, x, mask, stock)


class RMSNorm(_nn.RMSNorm):
    """`flax.linen.RMSNorm`, with `activation` fused."""

    activation: _Activation = None

    @_nn.compact
    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.linen_norm("RMS norm", self, x, mask, stock)


class BatchNorm(_nn.BatchNorm):
    """`flax.linen.BatchNorm`, with `activation` fused. Running averages are applied by Flax."""

    activation: _Activation = None

    @_nn.compact
    def __call__(
        self,
        x: _jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: _jax.Array | None = None,
    ) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, use_running_average, mask=mask)
        if _nn.merge_param("use_running_average", self.use_running_average, use_running_average):
            _activations.check_activation(self.activation)
            return _activations.activate(self.activation, stock())
        return _norms.linen_norm("batch norm", self, x, mask, stock)
