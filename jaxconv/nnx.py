"""Drop-in layers for `flax.nnx`, with Flax's arguments, initial values and state.

Each also takes `activation`, which is applied last. An option that the kernels lack takes Flax's
own path.
"""

import functools as _functools
import typing as _typing

import jax as _jax
from flax import nnx as _nnx

from jaxconv._layers import convs as _convs
from jaxconv._layers import norms as _norms
from jaxconv._layers.construction import init_with_activation as _init
from jaxconv._stages.activations import Activation as _Activation
from jaxconv._stages.activations import activate as _activate

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "convert",
]

_Model = _typing.TypeVar("_Model")


def _operands(layer: "Conv | ConvTranspose", x: _jax.Array) -> _typing.Any:
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype(
        (x, _convs.masked(layer, layer.kernel[...]), bias), dtype=layer.dtype
    )


class Conv(_nnx.Conv):
    """`flax.nnx.Conv`, with its bias, causal padding and `activation` fused."""

    activation: _Activation
    __init__ = _init(_nnx.Conv)

    def __call__(self, inputs: _jax.Array, out_sharding: _typing.Any = None) -> _jax.Array:
        if not _convs.is_supported(self, inputs, self.kernel_shape, transposed=False):
            return _activate(self.activation, super().__call__(inputs, out_sharding))
        x, kernel, bias = _operands(self, inputs)
        return _convs.convolve(self, x, kernel, bias, out_sharding)


class ConvTranspose(_nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, with its bias and `activation` fused."""

    activation: _Activation
    __init__ = _init(_nnx.ConvTranspose)

    def __call__(self, inputs: _jax.Array) -> _jax.Array:
        if not _convs.is_supported(self, inputs, self.kernel_shape, transposed=True):
            return _activate(self.activation, super().__call__(inputs))
        return _convs.convolve_transposed(self, *_operands(self, inputs))


class GroupNorm(_nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with `activation` fused. On several batch axes it agrees with linen."""

    activation: _Activation
    __init__ = _init(_nnx.GroupNorm)

    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.nnx_norm("group norm", self, x, mask, stock)


class InstanceNorm(_nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with `activation` fused."""

    activation: _Activation
    __init__ = _init(_nnx.InstanceNorm)

    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.nnx_norm("group norm", self, x, mask, stock)


class LayerNorm(_nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with `activation` fused."""

    activation: _Activation
    __init__ = _init(_nnx.LayerNorm)

    def __call__(self, x: _jax.Array, *, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.nnx_norm("layer norm", self, x, mask, stock)


class RMSNorm(_nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with `activation` fused."""

    activation: _Activation
    __init__ = _init(_nnx.RMSNorm)

    def __call__(self, x: _jax.Array, mask: _jax.Array | None = None) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, mask=mask)
        return _norms.nnx_norm("RMS norm", self, x, mask, stock)


class BatchNorm(_nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with `activation` fused. Running averages are applied by Flax."""

    activation: _Activation
    __init__ = _init(_nnx.BatchNorm)

    def __call__(
        self,
        x: _jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: _jax.Array | None = None,
    ) -> _jax.Array:
        stock = _functools.partial(super().__call__, x, use_running_average, mask=mask)
        mode = self.use_running_average if use_running_average is None else use_running_average
        if mode or mode is None:  # Flax says that one is needed.
            return _activate(self.activation, stock())
        return _norms.nnx_norm("batch norm", self, x, mask, stock)


_OURS = {getattr(_nnx, name): globals()[name] for name in __all__ if name != "convert"}


def convert(model: _Model) -> _Model:
    """Returns a copy of `model` with jaxconv's layers in place of Flax's, and the same state.

    Subclasses of Flax's layers may compute anything, so they stay as they are.
    """
    if not any(isinstance(node, _nnx.Module) for _, node in _nnx.iter_graph(model)):
        raise TypeError(f"model must be an nnx.Module, or hold one, got {type(model).__name__}")
    model = _nnx.clone(model)
    for _, node in list(_nnx.iter_graph(model)):
        if ours := _OURS.get(type(node)):
            object.__setattr__(node, "__class__", ours)
            node.activation = None
    return model
