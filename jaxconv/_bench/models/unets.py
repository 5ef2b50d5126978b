"""A diffusion U-Net (Ho et al., 2020) and a 3-D U-Net (Çiçek et al., 2016)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxconv._bench.models.layers import Attention, Conv, ConvTranspose, Dense, GroupNorm

DIFFUSION_WIDTHS = (128, 256, 384)
TIME_FEATURES = 512


class DiffusionUNet(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array, time: jax.Array) -> jax.Array:
        embedding = nn.silu(Dense(TIME_FEATURES)(time))

        def block(x: jax.Array, width: int) -> jax.Array:
            h = Conv(width, (3, 3))(nn.silu(GroupNorm()(x)))
            h += Dense(width)(embedding)[:, None, None]
            h = Conv(width, (3, 3))(nn.silu(GroupNorm()(h)))
            return h + (x if x.shape == h.shape else Conv(width, (1, 1))(x))

        x, skips = Conv(DIFFUSION_WIDTHS[0], (3, 3))(image), []
        for level, width in enumerate(DIFFUSION_WIDTHS):
            if level:
                x = Conv(x.shape[-1], (3, 3), 2)(x)
            for _ in range(2):
                x = block(x, width)
                skips.append(x)
        x += Attention(6)(GroupNorm()(x).reshape(len(x), -1, x.shape[-1])).reshape(x.shape)
        for level, width in reversed(list(enumerate(DIFFUSION_WIDTHS))):
            for _ in range(2):
                x = block(jnp.concatenate([x, skips.pop()], -1), width)
            if level:
                x = Conv(width, (3, 3))(x.repeat(2, 1).repeat(2, 2))
        return Conv(image.shape[-1], (3, 3))(nn.silu(GroupNorm()(x)))


class UNet3d(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            x = nn.relu(GroupNorm(8)(Conv(width, (3, 3, 3), stride)(x)))
            return nn.relu(GroupNorm(8)(Conv(width, (3, 3, 3))(x)))

        x, skips = block(x, 32), []
        for width in (64, 128, 256):
            skips.append(x)
            x = block(x, width, 2)
        for skip in reversed(skips):
            x = ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return Conv(4, (1, 1, 1))(x)
