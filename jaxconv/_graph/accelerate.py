"""The public `accelerate`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jaxconv._graph.rewrite import run_rewritten

P = ParamSpec("P")
R = TypeVar("R")


def accelerate(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns the same function, with its convolutions and norms on jaxconv's kernels.

    It replaces lax's convolutions, and norms however they are written, and fuses the pads, biases,
    residuals and activations around them. `fn` is traced at each call, so use
    the result under `jax.jit`. The fast order is `jit(grad(accelerate(loss)))`.

    Arguments and results may be anything, and `fn` may change them or store arrays elsewhere. As
    under `jax.jit`, it cannot look at the values of the arrays that it computes.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        return run_rewritten(functools.partial(fn, *args, **kwargs))

    return accelerated
