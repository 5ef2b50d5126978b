"""Draws plausible layers that nobody listed, to find speed cliffs.

A seed's rows never change, so that results stay comparable. That includes the order of the draws.
"""

import dataclasses
import math
import random
from typing import Any

from jaxconv._bench.rows import NORMS, Row

# A choice that is listed several times is that much likelier. The tables go by rank.
_RANKS = (1, 1, 2, 2, 2, 2, 3)
_SIDES = {
    1: (100, 500, 1500, 4096, 8000, 16384),
    2: (5, 8, 11, 14, 19, 21, 32, 42, 56, 64, 84, 128, 200, 256),
    3: (8, 16, 20, 32, 48, 64),
}
_KERNELS = {
    1: (1, 2, 3, 4, 5, 7, 9, 11, 15, 21, 41),
    2: (1, 2, 3, 3, 3, 3, 4, 5, 7, 9),
    3: (1, 3, 3, 3, 5),
}
_DTYPES = (*["bfloat16"] * 3, *["float32"] * 2, "float16")
_FAMILIES = (
    *["group_norm"] * 2,
    *["depthwise"] * 2,
    *["grouped"] * 2,
    *["dense"] * 4,
    *("transposed", "per_example"),
)
_WIDTHS = (
    *(8, 12, 16, 20, 24, 32, 40, 48, 58, 64, 80),
    *(96, 116, 128, 160, 192, 256, 320, 384, 512, 768, 1024),
)
_TRANSFORMER_WIDTHS = (1152, 1280, 2048, 3072, 4096, 5120, 8192)
_GROUP_WIDTHS = (2, 3, 4, 6, 8, 12, 16, 20, 32, 48, 64)
# The batch is the power of two that comes nearest to a time in this range, on an ideal H100.
_MICROSECONDS = (25, 150)
_MOST_SAMPLES, _MOST_BYTES = 4096, 1e9


def _norm(rng: random.Random) -> dict[str, Any]:
    channels = rng.choice(_WIDTHS)
    groups = rng.choice([n for n in (1, 2, 4, 8, 16, 32, channels) if channels % n == 0])
    features = {"features_in": channels, "features_out": channels, "groups": groups}
    return features | {"activation": rng.choice((None, "silu", "relu"))}


def _conv(rng: random.Random, family: str, rank: int) -> dict[str, Any]:
    kernel = rng.choice(_KERNELS[rank])
    stride = min(kernel, rng.choice((1, 1, 1, 2, 2, 4) if rank < 3 else (1, 1, 2)))
    dilation = rng.choice((*[1] * 5, 2, 3, 6)) if stride == 1 < kernel else 1
    inputs, outputs, groups = rng.choice(_WIDTHS), rng.choice(_WIDTHS), 1
    if family == "depthwise":
        outputs = groups = inputs
    elif family == "grouped":
        groups = rng.choice((2, 3, 4, 8, 16, 32))
        inputs = groups * rng.choice(_GROUP_WIDTHS)
        outputs = inputs * rng.choice((1, 1, 1, 2, 4))
    elif family == "transposed":
        stride, dilation = rng.choice((2, 2, 4) if rank < 3 else (2,)), 1
        kernel = stride * rng.choice((1, 2))
    elif rng.random() < 0.3:  # A network's first or last layer.
        first, last = rng.choice((1, 2, 3, 4, 6)), rng.choice((1, 2, 3, 4, 21))
        inputs, outputs = rng.choice(((first, outputs), (inputs, last)))
    window = {"kernel": kernel, "stride": stride, "dilation": dilation}
    return {
        **{"features_in": inputs, "features_out": outputs, "groups": groups},
        **{name: (size,) * rank for name, size in window.items()},
        **{flag: family == flag for flag in ("transposed", "per_example")},
    }


def _layer(rng: random.Random) -> Row:
    rank = rng.choice(_RANKS)
    spatial = (rng.choice(_SIDES[rank]),) * rank
    dtype, channels = rng.choice(_DTYPES), rng.choice((*["last"] * 4, "first"))
    family = rng.choice(_FAMILIES)
    fields = _norm(rng) if family == "group_norm" else _conv(rng, family, rank)
    return Row("", family, dtype, channels, 1, spatial, **fields)


def _other_norm(rng: random.Random) -> Row:
    rank, family = rng.choice(_RANKS), rng.choice(("batch_norm", *NORMS[1:]))
    spatial, features = (rng.choice(_SIDES[rank]),) * rank, rng.choice(_WIDTHS)
    channels = rng.choice((*["last"] * 4, "first")) if family == "batch_norm" else "last"
    if family != "batch_norm" and rng.random() < 0.3:
        features = rng.choice(_TRANSFORMER_WIDTHS)
    activation: Any = rng.choice((None, "silu", "relu"))
    return Row(
        "", family, rng.choice(_DTYPES), channels, 1, spatial, features, features, 1, activation
    )


def draw(seed: int, count: int, other_norms: bool = False) -> list[Row]:
    """Convolutions and group norms; or batch, layer and RMS norms."""
    rng = random.Random(seed)
    rows: list[Row] = []
    while len(rows) < count:
        row, wanted = (_other_norm if other_norms else _layer)(rng), rng.uniform(*_MICROSECONDS)
        batch = 2 ** round(math.log2(wanted / row.floor))
        row = dataclasses.replace(row, name=f"{row.family}-{seed}.{len(rows)}", batch=batch)
        if 1 <= batch <= _MOST_SAMPLES and row.bytes_moved < _MOST_BYTES:
            rows.append(row)
    return rows
