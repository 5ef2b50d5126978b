"""Audio models.

Conformer without attention (Gulati et al., 2020), HiFi-GAN (Kong et al., 2020), and a codec
without its quantiser (Kumar et al., 2023).
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxconv._bench.models.layers import BatchNorm, Conv, ConvTranspose, Dense, LayerNorm


class Conformer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]

        def feed_forward(x: jax.Array) -> jax.Array:
            return x + 0.5 * Dense(width)(nn.silu(Dense(4 * width)(LayerNorm()(x))))

        for _ in range(4):
            x = feed_forward(x)
            h = nn.glu(Dense(2 * width)(LayerNorm()(x)))
            h = Conv(width, (31,), feature_group_count=width)(h)
            x = LayerNorm()(feed_forward(x + Dense(width)(nn.silu(BatchNorm()(h)))))
        return x


class HifiGan(nn.Module):
    @nn.compact
    def __call__(self, mel: jax.Array) -> jax.Array:
        def residual_stack(x: jax.Array, taps: int) -> jax.Array:
            for dilation in (1, 3, 5):
                h = Conv(x.shape[-1], (taps,), kernel_dilation=dilation)(nn.leaky_relu(x, 0.1))
                x += Conv(x.shape[-1], (taps,))(nn.leaky_relu(h, 0.1))
            return x

        x = Conv(512, (7,))(mel)
        for stride in (8, 8, 2, 2):
            x = ConvTranspose(x.shape[-1] // 2, (2 * stride,), (stride,))(nn.leaky_relu(x, 0.1))
            x = (residual_stack(x, 3) + residual_stack(x, 7) + residual_stack(x, 11)) / 3
        return jnp.tanh(Conv(1, (7,))(nn.leaky_relu(x)))


class Snake(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        alpha = self.param("alpha", nn.initializers.ones, x.shape[-1:])
        return x + jnp.sin(alpha * x) ** 2 / (alpha + 1e-9)


class Codec(nn.Module):
    """In float32. It shortens a clip 512 times, and makes it long again."""

    strides = (2, 4, 8, 8)

    @nn.compact
    def __call__(self, clip: jax.Array) -> jax.Array:
        def residual_units(x: jax.Array) -> jax.Array:
            for dilation in (1, 3, 9):
                h = nn.Conv(x.shape[-1], (7,), kernel_dilation=dilation)(Snake()(x))
                x += nn.Conv(x.shape[-1], (1,))(Snake()(h))
            return x

        x = nn.Conv(64, (7,))(clip)
        for stride in self.strides:
            x = nn.Conv(2 * x.shape[-1], (2 * stride,), stride)(Snake()(residual_units(x)))
        x = nn.Conv(1536, (7,))(nn.Conv(1024, (3,))(Snake()(x)))
        for stride in reversed(self.strides):
            x = residual_units(
                nn.ConvTranspose(x.shape[-1] // 2, (2 * stride,), (stride,))(Snake()(x))
            )
        return jnp.tanh(nn.Conv(1, (7,))(Snake()(x)))
