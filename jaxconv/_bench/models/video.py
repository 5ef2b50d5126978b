"""The decoder of a causal video VAE, with the widths of Wan's (Wan Team, 2025), in float32."""

import flax.linen as nn
import jax


def _causal(x: jax.Array, features: int) -> jax.Array:
    return nn.Conv(features, (3, 3, 3), padding=((2, 0), (1, 1), (1, 1)))(x)


def _activated(x: jax.Array, features: int) -> jax.Array:
    return _causal(nn.silu(nn.RMSNorm()(x)), features)


class VaeDecoder(nn.Module):
    """The first frame of the latents stands for one of the clip, and each later one for four."""

    @nn.compact
    def __call__(self, latents: jax.Array) -> jax.Array:
        x = _causal(latents, 384)
        for level, width in enumerate((384, 384, 192, 96)):
            if level in (1, 2):
                x = x.repeat(2, 1)[:, 1:]
            if level:
                x = nn.Conv(width, (1, 3, 3))(x.repeat(2, 2).repeat(2, 3))
            for _ in range(2):
                x += _activated(_activated(x, width), width)
        return _activated(x, 3)
