"""ResNet-50 (He et al., 2016), ConvNeXt-T (Liu et al., 2022) and a wide ResNet."""

from collections.abc import Callable

import flax.linen as nn
import jax

from jaxconv._bench.models.layers import Conv, Dense, GroupNorm, LayerNorm

CLASSES = 1000


class ResNet50(nn.Module):
    norm: Callable[[], Callable[[jax.Array], jax.Array]]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def normed(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            return self.norm()(Conv(features, (size, size), stride, use_bias=False)(x))

        x = nn.max_pool(nn.relu(normed(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                h = nn.relu(normed(x, width, 1))
                h = normed(nn.relu(normed(h, width, 3, stride)), 4 * width, 1)
                x = nn.relu(h + (x if block else normed(x, 4 * width, 1, stride)))
        return Dense(CLASSES)(x.mean((1, 2)))


class ConvNeXtTiny(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = LayerNorm()(Conv(96, (4, 4), 4)(x))
        for stage, blocks in enumerate((3, 3, 9, 3)):
            width = 96 << stage
            if stage:
                x = Conv(width, (2, 2), 2)(LayerNorm()(x))
            for block in range(blocks):
                h = LayerNorm()(Conv(width, (7, 7), feature_group_count=width)(x))
                h = Dense(width)(nn.gelu(Dense(4 * width)(h)))
                gain = self.param(f"gain_{stage}_{block}", nn.initializers.constant(0.1), (width,))
                x += gain.astype(h.dtype) * h
        return Dense(CLASSES)(LayerNorm()(x.mean((1, 2))))


class WideResNet16(nn.Module):
    """Four times as wide, with group norm, as for private training (De et al., 2022)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def normed(x: jax.Array) -> jax.Array:
            return nn.relu(GroupNorm(16)(x))

        x = Conv(16, (3, 3))(x)
        for stage, width in enumerate((64, 128, 256)):
            for block in range(2):
                h, stride = normed(x), 2 if stage and not block else 1
                shortcut = x if block else Conv(width, (1, 1), stride)(h)
                x = shortcut + Conv(width, (3, 3))(normed(Conv(width, (3, 3), stride)(h)))
        return Dense(10)(normed(x).mean((1, 2)))
