"""The public norms."""

from collections.abc import Hashable

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxconv._core.arguments import hashable
from jaxconv._norm.canonical import normalise
from jaxconv._norm.request import Request
from jaxconv._stages.activations import Activation


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    input_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes `activation(normalise(x + input_bias) * scale + bias + residual)`.

    `normalise` gives each sample's group of channels mean 0 and variance 1 over all positions. All
    arithmetic is float32 (float64 for float64 data), and the result is rounded once.

    Args:
      x: floats with the batch of N on axis 0 and C channels on `channel_axis`.
      scale, bias, input_bias: each `(C,)` or per sample `(N, C)`, in `x`'s dtype or float32.
      num_groups: a divisor of C. With C itself, this is instance norm.
      epsilon: added to the variance.
      channel_axis: any axis but 0.
      residual: of `x`'s shape, in its dtype or float32.
      activation: as for `conv_general_dilated`.
      dtype: of the result; `x`'s by default.
    """
    request = Request.of("group norm", epsilon, activation, dtype, channel_axis, num_groups)
    return normalise(request, x, scale, bias, input_bias, residual)


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    channel_axis: int = -1,
    input_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    axis_name: Hashable = None,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """As `group_norm`, but each channel is normalised over all other axes.

    Args:
      scale, bias, input_bias: each `(C,)`.
      channel_axis: any axis.
      axis_name: of `vmap`, `shard_map` or `pmap`, or several. The statistics span it too.

    Returns:
      The result, and the mean and the biased variance of `x + input_bias`. Those are `(C,)` in
      float32 (float64 for float64 data), and differentiable.
    """
    request = Request.of("batch norm", epsilon, activation, dtype, channel_axis)
    request = request._replace(axis_name=hashable(axis_name))
    return normalise(request, x, scale, bias, input_bias, residual)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    input_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """As `group_norm`, but over the last axis alone, which has the C channels."""
    request = Request.of("layer norm", epsilon, activation, dtype)
    return normalise(request, x, scale, bias, input_bias, residual)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    input_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """As `layer_norm`, but it only divides by the root of the mean square plus `epsilon`."""
    request = Request.of("RMS norm", epsilon, activation, dtype)
    return normalise(request, x, scale, None, input_bias, residual)
