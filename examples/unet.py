"""A small Flax U-Net that predicts a picture's noise, on jaxconv or on stock layers.

Both versions have the same parameters and the same initial values.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxconv

GROUPS = 4
LEVELS = 2  # Each halves the picture, so its sides must be multiples of 2**LEVELS.


class Conv(nn.Module):
    """A convolution with a bias."""

    features: int
    size: int
    stride: int
    transposed: bool
    stock: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        w = self.param("kernel", nn.initializers.lecun_normal(), shape).astype(x.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        module = jax.lax if self.stock else jaxconv
        conv = module.conv_transpose if self.transposed else module.conv_general_dilated
        arguments = (x, w, (self.stride, self.stride), "SAME")
        numbers = ("NHWC", "HWIO", "NHWC")
        if self.stock:
            return conv(*arguments, dimension_numbers=numbers) + bias.astype(x.dtype)
        return conv(*arguments, dimension_numbers=numbers, bias=bias)


class NormSilu(nn.Module):
    stock: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        if self.stock:
            norm = nn.GroupNorm(GROUPS, epsilon=1e-5, dtype=x.dtype, parent=None)
            return nn.silu(norm.apply({"params": {"scale": scale, "bias": bias}}, x))
        return jaxconv.group_norm(x, scale, bias, num_groups=GROUPS, activation="silu")


class UNet(nn.Module):
    width: int
    dtype: DTypeLike
    stock: bool = False

    @nn.compact
    def __call__(self, noisy: jax.Array) -> jax.Array:
        def conv(
            x: jax.Array, features: int, size: int = 3, stride: int = 1, up: bool = False
        ) -> jax.Array:
            return Conv(features, size, stride, up, self.stock)(x)

        def block(x: jax.Array) -> jax.Array:
            return x + conv(NormSilu(self.stock)(x), x.shape[-1])

        x = conv((noisy - 0.5).astype(self.dtype), self.width)
        skips = []
        for _ in range(LEVELS):
            skips.append(block(x))
            x = conv(skips[-1], 2 * x.shape[-1], stride=2)
        x = block(x)
        for skip in reversed(skips):
            x = block(skip + conv(NormSilu(self.stock)(x), skip.shape[-1], 4, 2, up=True))
        return noisy - 0.1 * conv(x, 3).astype(jnp.float32)
