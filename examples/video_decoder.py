"""The decoder of a video VAE, in stock Flax. It makes each side 8 times as long."""

import functools

import flax.linen as nn
import jax
from jax.typing import DTypeLike

LATENT_CHANNELS = 16
SCALE = 8
GROUPS = 8


class Decoder(nn.Module):
    width: int  # of the last level; a multiple of GROUPS
    dtype: DTypeLike

    @nn.compact
    def __call__(self, latent: jax.Array) -> jax.Array:
        """From `(batch, frames, height, width, channels)`. Its convolutions are causal."""
        causal = ((2, 0), (1, 1), (1, 1))
        conv = functools.partial(nn.Conv, kernel_size=(3, 3, 3), padding=causal, dtype=self.dtype)

        def norm_silu(x: jax.Array) -> jax.Array:
            return nn.silu(nn.GroupNorm(GROUPS, dtype=self.dtype)(x))

        def block(x: jax.Array) -> jax.Array:
            return x + conv(x.shape[-1])(norm_silu(conv(x.shape[-1])(norm_silu(x))))

        x = block(conv(4 * self.width)(latent))
        for channels in (4 * self.width, 2 * self.width, self.width):
            batch, frames, height, width, before = x.shape
            x = jax.image.resize(x, (batch, frames, 2 * height, 2 * width, before), "nearest")
            x = block(nn.Conv(channels, (1, 3, 3), dtype=self.dtype)(x))
        return conv(3)(norm_silu(x))
