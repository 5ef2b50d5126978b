"""Reroutes the frameworks' stock group norms while a function is traced.

Their equations vary too much with their options to be found in a jaxpr. linen has a hook. For nnx
and Equinox, `__call__` is replaced for as long as any thread traces, by one that asks the calling
thread's mode. The mode is part of jit's cache key, so stock and swapped traces never mix.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxconv._core.notes import mark_plain_norm
from jaxconv._layers import norms

_mode = jax.make_user_context("stock")
_lock = threading.Lock()
_tracing = 0
_stock_calls: dict[type, Any] = {}


def _route(ours: Callable[[norms.Stock], jax.Array], stock: norms.Stock) -> jax.Array:
    if _mode.value == "stock":
        return stock()
    if _mode.value == "mark":
        return mark_plain_norm(unswapped(stock)(), "it is a stock layer, and not under accelerate")
    return ours(unswapped(stock))


def unswapped(stock: norms.Stock) -> norms.Stock:
    """Once the stock code is decided on, no other hook must swap or mark it."""

    def call() -> jax.Array:
        with _mode("stock"):
            return stock()

    return call


def _intercept_linen(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    linen: Any = sys.modules["flax.linen"]
    stock = [layer.__call__.__wrapped__ for layer in (linen.GroupNorm, linen.InstanceNorm)]
    # The user's interceptors that come after this one must see the call.
    is_last = call is context.orig_method
    if context.orig_method.func not in stock or not is_last:
        return call(*args, **kwargs)

    def swapped(x: Any, *, mask: Any = None) -> jax.Array:
        ours = functools.partial(norms.linen_norm, context.module, x, mask)
        return _route(ours, lambda: call(x, mask=mask))

    return swapped(*args, **kwargs)


def _nnx_call(stock: Any) -> Any:
    def call(self: Any, x: Any, *, mask: Any = None) -> jax.Array:
        # nnx mixes up several batch axes, or none. Its own result is kept, right or wrong.
        axes = getattr(self, "reduction_axes", None)
        if axes is not None and np.size(axes) != x.ndim - 1:
            return stock(self, x, mask=mask)
        ours = functools.partial(norms.nnx_norm, self, x, mask)
        return _route(ours, lambda: stock(self, x, mask=mask))

    return call


def _equinox_call(stock: Any) -> Any:
    def call(self: Any, x: Any, *state: Any, key: Any = None, **named_state: Any) -> Any:
        y = _route(functools.partial(norms.equinox_norm, self, x), lambda: stock(self, x))
        return (y, *state, *named_state.values()) if state or named_state else y

    return call


_REPLACEMENTS = (
    ("flax.nnx", "GroupNorm", _nnx_call),
    ("flax.nnx", "InstanceNorm", _nnx_call),
    ("equinox.nn", "GroupNorm", _equinox_call),
)


@contextlib.contextmanager
def _replacing_calls() -> Iterator[None]:
    global _tracing
    with _lock:
        _tracing += 1
        for module, name, replacement in _REPLACEMENTS:
            layer = getattr(sys.modules.get(module), name, None)
            if layer is not None and layer not in _stock_calls:
                _stock_calls[layer] = vars(layer)["__call__"]
                type.__setattr__(layer, "__call__", replacement(layer.__call__))
    try:
        yield
    finally:
        with _lock:
            _tracing -= 1
            while _stock_calls and not _tracing:
                layer, stock = _stock_calls.popitem()
                type.__setattr__(layer, "__call__", stock)


@contextlib.contextmanager
def _in_mode(mode: str) -> Iterator[None]:
    linen: Any = sys.modules.get("flax.linen")
    hook = linen.intercept_methods(_intercept_linen) if linen else contextlib.nullcontext()
    with _mode(mode), _replacing_calls(), hook:
        yield


def swapping_norms() -> contextlib.AbstractContextManager[None]:
    return _in_mode("swap")


def marking_norms() -> contextlib.AbstractContextManager[None]:
    """Leaves them stock, with a mark for `explain`."""
    return _in_mode("mark")
