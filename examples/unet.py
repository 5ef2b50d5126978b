"""A small Flax U-Net that predicts a picture's noise, on jaxconv's layers or on Flax's.

Both versions have the same parameters and the same initial values.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxconv

GROUPS = 4
LEVELS = 2  # Each halves the picture, so its sides must be multiples of 2**LEVELS.


class UNet(nn.Module):
    width: int
    dtype: DTypeLike
    stock: bool = False

    @nn.compact
    def __call__(self, noisy: jax.Array) -> jax.Array:
        layers = nn if self.stock else jaxconv.linen
        conv = functools.partial(layers.Conv, kernel_size=(3, 3), dtype=self.dtype)
        up = functools.partial(layers.ConvTranspose, kernel_size=(4, 4), dtype=self.dtype)
        norm = functools.partial(layers.GroupNorm, GROUPS, dtype=self.dtype)

        def norm_silu(x: jax.Array) -> jax.Array:
            return nn.silu(norm()(x)) if self.stock else norm(activation="silu")(x)

        def block(x: jax.Array) -> jax.Array:
            return x + conv(x.shape[-1])(norm_silu(x))

        x = conv(self.width)(noisy - 0.5)
        skips = []
        for _ in range(LEVELS):
            skips.append(block(x))
            x = conv(2 * x.shape[-1], strides=2)(skips[-1])
        x = block(x)
        for skip in reversed(skips):
            x = block(skip + up(skip.shape[-1], strides=(2, 2))(norm_silu(x)))
        return noisy - 0.1 * conv(3)(x).astype(jnp.float32)
