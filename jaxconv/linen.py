"""Drop-in layers for `flax.linen`, with Flax's arguments, initial values and parameter trees.

Each also takes `activation`, which is applied last. An option that the kernels lack takes Flax's
own path.
"""

import functools as _functools

import flax.linen as _nn
import jax as _jax

from jaxconv._layers import convs as _convs
from jaxconv._layers import norms as _norms
from jaxconv._layers import swap as _swap
from jaxconv._stages import activations as _activations
from jaxconv._stages.activations import Activation as _Activation

__all__ = ["Conv", "ConvTranspose", "GroupNorm", "InstanceNorm"]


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
        _activations.check_activation(self.activation)
        stock = _swap.unswapped(_functools.partial(super().__call__, x, mask=mask))
        return _norms.linen_norm(self, x, mask, stock, self.activation)


class InstanceNorm(_nn.InstanceNorm):
    """`flax.linen.InstanceNorm`, with `activation` fused."""

    activation: _Activation = None

    @_nn.compact
    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        _activations.check_activation(self.activation)
        stock = _swap.unswapped(_functools.partial(super().__call__, x, mask=mask))
        return _norms.linen_norm(self, x, mask, stock, self.activation)
