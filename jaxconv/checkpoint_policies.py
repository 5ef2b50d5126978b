"""Policies for `jax.checkpoint` that know jaxconv's convolutions.

JAX's own `dots_saveable` saves lax's convolutions but not these, which would then be recomputed.
"""

from typing import Any

import jax

from jaxconv._conv.rules import CONVOLUTION as _CONVOLUTION
from jaxconv._neighbours.rules import FUSED as _FUSED

__all__ = ["checkpoint_dots", "convs_saveable", "dots_saveable"]


def convs_saveable(primitive: Any, *_: Any, **params: Any) -> bool:
    """Saves the results of convolutions, jaxconv's and lax's, and nothing else."""
    is_named = primitive.name == "name" and params["name"] == _CONVOLUTION.forward_p.name
    ours = _CONVOLUTION.forward_p, _FUSED.forward_p
    return is_named or primitive in (*ours, jax.lax.conv_general_dilated_p)


def dots_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves what `jax.checkpoint_policies.dots_saveable` does, and jaxconv's convolutions."""
    theirs = jax.checkpoint_policies.dots_saveable
    return convs_saveable(primitive, **params) or theirs(primitive, *avals, **params)


checkpoint_dots = dots_saveable
