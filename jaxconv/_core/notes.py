"""What `explain` cannot read from a jaxpr. While it traces, every call of an op gets a note."""

import dataclasses
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxconv._core import native

explaining = jax.make_user_context(None)  # an Inquiry, while `explain` traces


@dataclasses.dataclass(frozen=True, eq=False)
class Inquiry:
    """Each trace of `explain` has its own, so that it meets no cached trace."""

    platform: str


def expected_platform() -> str:
    """Where what is traced now is likely to run. Only speed may depend on it."""
    if explaining.value:
        return explaining.value.platform
    return "cuda" if native.gpus() else jax.default_backend()


@dataclasses.dataclass(eq=False)
class Note:
    """It is part of the call's problem, which ties a backward pass to its forward pass."""

    shapes: tuple[tuple[Any, ...], ...] = ()  # as the caller gave them
    fused: tuple[str, ...] = ()  # besides what the problem shows
    summed: tuple[str, ...] = ()  # gradients that are plain sums of dy, with no backward call
    is_differentiated: bool = False  # before `accelerate` saw it, or by a rule of the user's
    reason: str = ""  # why a group norm is plain JAX


def new_note() -> Note | None:
    return None if explaining.value is None else Note()


def mark_plain_norm(y: Any, reason: str) -> Any:
    """A plain group norm is dozens of equations. This adds one that `explain` can find."""
    if explaining.value is None:
        return y
    return checkpoint_name(y, Note((y.shape,), reason=reason))
