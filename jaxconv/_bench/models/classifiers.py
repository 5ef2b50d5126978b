"""Image classifiers.

ResNet-50 (He et al., 2016), EfficientNet-B0 (Tan and Le, 2019), ConvNeXt-T (Liu et al., 2022) and a
wide ResNet.
"""

from collections.abc import Callable

import flax.linen as nn
import jax

from jaxconv._bench.models.layers import BatchNorm, Conv, Dense, GroupNorm, LayerNorm

CLASSES = 1000


class ResNet50(nn.Module):
    norm: Callable[..., Callable[[jax.Array], jax.Array]]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def normed(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            conv = Conv(features, (size, size), stride, use_bias=False, dtype=x.dtype)
            return self.norm(dtype=x.dtype)(conv(x))

        x = nn.max_pool(nn.relu(normed(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                h = nn.relu(normed(x, width, 1))
                h = normed(nn.relu(normed(h, width, 3, stride)), 4 * width, 1)
                x = nn.relu(h + (x if block else normed(x, 4 * width, 1, stride)))
        return Dense(CLASSES, dtype=x.dtype)(x.mean((1, 2)))


class EfficientNetB0(nn.Module):
    # Each stage's expansion, kernel, stride, width and blocks.
    stages = (
        *((1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 5, 2, 40, 2), (6, 3, 2, 80, 3)),
        *((6, 5, 1, 112, 3), (6, 5, 2, 192, 4), (6, 3, 1, 320, 1)),
    )

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def normed(
            x: jax.Array, features: int, size: int = 1, stride: int = 1, groups: int = 1
        ) -> jax.Array:
            conv = Conv(features, (size, size), stride, feature_group_count=groups, use_bias=False)
            return BatchNorm()(conv(x))

        x = nn.silu(normed(x, 32, 3, 2))
        for expansion, size, stride, width, blocks in self.stages:
            for block in range(blocks):
                inner = expansion * x.shape[-1]
                h = nn.silu(normed(x, inner)) if expansion > 1 else x
                h = nn.silu(normed(h, inner, size, 1 if block else stride, inner))
                squeezed = nn.silu(Dense(x.shape[-1] // 4)(h.mean((1, 2), keepdims=True)))
                h = normed(h * nn.sigmoid(Dense(inner)(squeezed)), width)
                x = x + h if block else h
        return Dense(CLASSES)(nn.silu(normed(x, 1280)).mean((1, 2)))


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
