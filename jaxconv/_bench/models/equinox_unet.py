"""The diffusion U-Net of `unets.py` in Equinox: channels first, and one example at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxconv._bench.models.unets import DIFFUSION_WIDTHS, TIME_FEATURES

Keys = Iterator[jax.Array]


def _conv(features: int, width: int, keys: Keys, size: int = 3, stride: int = 1) -> eqx.nn.Conv2d:
    return eqx.nn.Conv2d(features, width, size, stride, "SAME", key=next(keys))


class Block(eqx.Module):
    norms: list[eqx.nn.GroupNorm]
    convs: list[eqx.nn.Conv2d]
    time: eqx.nn.Linear
    shortcut: Any

    def __init__(self, features: int, width: int, keys: Keys) -> None:
        self.norms = [eqx.nn.GroupNorm(32, n) for n in (features, width)]
        self.convs = [_conv(n, width, keys) for n in (features, width)]
        self.time = eqx.nn.Linear(TIME_FEATURES, width, key=next(keys))
        self.shortcut = eqx.nn.Identity() if features == width else _conv(features, width, keys, 1)

    def __call__(self, x: jax.Array, embedding: jax.Array) -> jax.Array:
        h = self.convs[0](jax.nn.silu(self.norms[0](x))) + self.time(embedding)[:, None, None]
        return self.convs[1](jax.nn.silu(self.norms[1](h))) + self.shortcut(x)


class DiffusionUNet(eqx.Module):
    time: eqx.nn.Linear
    down: list[tuple[eqx.nn.Conv2d, list[Block]]]
    middle: tuple[eqx.nn.GroupNorm, eqx.nn.MultiheadAttention]
    up: list[tuple[list[Block], eqx.nn.Conv2d]]
    last_norm: eqx.nn.GroupNorm

    def __init__(self, colours: int, time_features: int, key: jax.Array) -> None:
        keys = (jax.random.fold_in(key, i) for i in itertools.count())
        self.time = eqx.nn.Linear(time_features, TIME_FEATURES, key=next(keys))
        self.down, self.up, features = [], [], DIFFUSION_WIDTHS[0]
        for level, width in enumerate(DIFFUSION_WIDTHS):
            conv = _conv(features if level else colours, features, keys, stride=2 if level else 1)
            self.down.append((conv, [Block(n, width, keys) for n in (features, width)]))
            features = width
        attention = eqx.nn.MultiheadAttention(6, features, key=next(keys))
        self.middle = eqx.nn.GroupNorm(32, features), attention
        for level, width in reversed(list(enumerate(DIFFUSION_WIDTHS))):
            blocks = [Block(n + width, width, keys) for n in (features, width)]
            self.up.append((blocks, _conv(width, width if level else colours, keys)))
            features = width
        self.last_norm = eqx.nn.GroupNorm(32, features)

    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        embedding, skips = jax.nn.silu(self.time(time)), []
        for conv, blocks in self.down:
            x = conv(x)
            for block in blocks:
                x = block(x, embedding)
                skips.append(x)
        norm, attention = self.middle
        tokens = norm(x).reshape(len(x), -1).T
        x += attention(tokens, tokens, tokens).T.reshape(x.shape)
        for blocks, conv in self.up:
            for block in blocks:
                x = block(jnp.concatenate([x, skips.pop()]), embedding)
            x = conv(x.repeat(2, 1).repeat(2, 2) if skips else jax.nn.silu(self.last_norm(x)))
        return x
