"""Drop-in layers for `equinox.nn`, with Equinox's arguments, initial values and leaves.

Each also takes `activation`, which is applied last.
"""

import functools as _functools
import typing as _typing

import equinox as _eqx
import jax as _jax

from jaxconv._graph.rewrite import run_rewritten as _run_rewritten
from jaxconv._layers import norms as _norms
from jaxconv._layers.construction import init_with_activation as _init
from jaxconv._stages.activations import Activation as _Activation
from jaxconv._stages.activations import activate as _activate

__all__ = [
    "BatchNorm",
    "Conv",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "GroupNorm",
    "LayerNorm",
    "RMSNorm",
    "convert",
]

_Model = _typing.TypeVar("_Model")


@_eqx.filter_jit
def _convolve(stock: _typing.Any, layer: "Conv | ConvTranspose", x: _jax.Array) -> _jax.Array:
    """Equinox's own code, with its convolution, bias and activation fused as by `accelerate`."""
    return _run_rewritten(lambda: _activate(layer.activation, stock.__call__(layer, x)))


class Conv(_eqx.nn.Conv):
    """`equinox.nn.Conv`, with its bias and `activation` fused."""

    activation: _Activation = _eqx.field(static=True, default=None)
    __init__ = _init(_eqx.nn.Conv)

    def __call__(self, x: _jax.Array, *, key: _jax.Array | None = None) -> _jax.Array:
        return _convolve(_eqx.nn.Conv, self, x)


class ConvTranspose(_eqx.nn.ConvTranspose):
    """`equinox.nn.ConvTranspose`, with its bias and `activation` fused."""

    activation: _Activation = _eqx.field(static=True, default=None)
    __init__ = _init(_eqx.nn.ConvTranspose)

    def __call__(self, x: _jax.Array, *, key: _jax.Array | None = None) -> _jax.Array:
        return _convolve(_eqx.nn.ConvTranspose, self, x)


class Conv1d(Conv, _eqx.nn.Conv1d):
    """`Conv` in 1 dimension."""

    __init__ = _init(_eqx.nn.Conv1d)


class Conv2d(Conv, _eqx.nn.Conv2d):
    """`Conv` in 2 dimensions."""

    __init__ = _init(_eqx.nn.Conv2d)


class Conv3d(Conv, _eqx.nn.Conv3d):
    """`Conv` in 3 dimensions."""

    __init__ = _init(_eqx.nn.Conv3d)


class ConvTranspose1d(ConvTranspose, _eqx.nn.ConvTranspose1d):
    """`ConvTranspose` in 1 dimension."""

    __init__ = _init(_eqx.nn.ConvTranspose1d)


class ConvTranspose2d(ConvTranspose, _eqx.nn.ConvTranspose2d):
    """`ConvTranspose` in 2 dimensions."""

    __init__ = _init(_eqx.nn.ConvTranspose2d)


class ConvTranspose3d(ConvTranspose, _eqx.nn.ConvTranspose3d):
    """`ConvTranspose` in 3 dimensions."""

    __init__ = _init(_eqx.nn.ConvTranspose3d)


class GroupNorm(_eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`, with `activation` fused."""

    activation: _Activation = _eqx.field(static=True, default=None)
    __init__ = _init(_eqx.nn.GroupNorm)

    def __call__(
        self, x: _jax.Array, state: _typing.Any = ..., *, key: _jax.Array | None = None
    ) -> _typing.Any:
        stock = _functools.partial(super().__call__, x)
        y = _norms.equinox_group_norm(self, x, stock)
        return y if state is ... else (y, state)


class LayerNorm(_eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, with `activation` fused."""

    activation: _Activation = _eqx.field(static=True, default=None)
    __init__ = _init(_eqx.nn.LayerNorm)

    def __call__(
        self, x: _jax.Array, state: _typing.Any = ..., *, key: _jax.Array | None = None
    ) -> _typing.Any:
        stock = _functools.partial(super().__call__, x)
        y = _norms.equinox_layer_norm("layer norm", self, x, stock)
        return y if state is ... else (y, state)


class RMSNorm(_eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, with `activation` fused."""

    activation: _Activation = _eqx.field(static=True, default=None)
    __init__ = _init(_eqx.nn.RMSNorm)

    def __call__(
        self, x: _jax.Array, state: _typing.Any = ..., *, key: _jax.Array | None = None
    ) -> _typing.Any:
        stock = _functools.partial(super().__call__, x)
        y = _norms.equinox_layer_norm("RMS norm", self, x, stock)
        return y if state is ... else (y, state)


class BatchNorm(_eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, with `activation`.

    It sees one sample of the batch, so it reaches the kernels only under an `accelerate` that
    surrounds the `vmap`.
    """

    activation: _Activation = _eqx.field(static=True, default=None)
    __init__ = _init(_eqx.nn.BatchNorm)

    def __call__(
        self,
        x: _jax.Array,
        state: _eqx.nn.State,
        *,
        key: _jax.Array | None = None,
        inference: bool | None = None,
    ) -> tuple[_jax.Array, _eqx.nn.State]:
        y, state = super().__call__(x, state, inference=inference)
        return _activate(self.activation, y), state


_OURS = {getattr(_eqx.nn, name): globals()[name] for name in __all__ if name != "convert"}


def convert(model: _Model) -> _Model:
    """Returns `model` with jaxconv's layers in place of Equinox's, and the same leaves.

    Subclasses of Equinox's layers may compute anything, so they stay as they are.
    """

    def is_module(node: _typing.Any) -> bool:
        return isinstance(node, _eqx.Module)

    def swap(node: _typing.Any) -> _typing.Any:
        if type(node) not in _OURS:
            return node
        layer = object.__new__(_OURS[type(node)])
        vars(layer).update(vars(node), activation=None)
        return layer

    if not any(map(is_module, _jax.tree.leaves(model, is_module))):
        raise TypeError(f"model must be an eqx.Module, or hold one, got {type(model).__name__}")
    return _jax.tree.map(swap, model, is_leaf=lambda node: type(node) in _OURS)
