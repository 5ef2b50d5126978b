"""Flax's layers with bfloat16 activations. Parameters stay float32."""

import functools

import flax.linen as nn
import jax.numpy as jnp

DTYPE = jnp.bfloat16

Attention = functools.partial(nn.MultiHeadDotProductAttention, dtype=DTYPE)
BatchNorm = functools.partial(nn.BatchNorm, use_running_average=False, dtype=DTYPE)
Conv = functools.partial(nn.Conv, dtype=DTYPE)
ConvTranspose = functools.partial(nn.ConvTranspose, dtype=DTYPE)
Dense = functools.partial(nn.Dense, dtype=DTYPE)
GroupNorm = functools.partial(nn.GroupNorm, dtype=DTYPE)
LayerNorm = functools.partial(nn.LayerNorm, dtype=DTYPE)
