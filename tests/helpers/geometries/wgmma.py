import dataclasses
import os

import jax
import numpy as np

from helpers.cases import Conv
from helpers.support import ON_GPU

ON_HOPPER = (
    ON_GPU
    and jax.devices()[0].compute_capability == "9.0"
    and "JAXCONV_GPU_CAPABILITY" not in os.environ
)
CASES = {
    "three-bands": Conv((16, 40, 40, 72), (2, 2, 72, 184)),
    "3x3": Conv((3, 19, 21, 64), (3, 3, 64, 128)),
    "many-tiles": Conv((24, 40, 48, 64), (3, 3, 64, 64)),
    "small-maps": Conv((11, 7, 7, 160), (3, 3, 160, 96), padding=((0, 2), (2, 0))),
    "pointwise": Conv((1, 9, 9, 320), (1, 1, 320, 200)),
    "stride-2": Conv((2, 17, 22, 96), (3, 3, 96, 40), stride=2),
    "stride-past-the-kernel": Conv((2, 11, 12, 64), (1, 2, 64, 72), stride=(2, 3)),
    "stride-and-dilation": Conv(
        (2, 20, 23, 40), (3, 2, 40, 64), stride=(2, 3), rhs_dilation=(3, 2)
    ),
    "transposed": Conv((2, 7, 9, 128), (4, 4, 128, 48), lhs_dilation=2, padding=((2, 2), (1, 3))),
    "dilated-causal": Conv((2, 333, 96), (7, 96, 96), rhs_dilation=5, padding=((30, 0),)),
    "far-dilated": Conv((2, 30, 34, 72), (3, 3, 72, 136), rhs_dilation=(13, 11)),
    "3d": Conv((2, 5, 9, 10, 32), (3, 3, 3, 32, 64), stride=(2, 1, 1)),
    "first-frame": Conv((2, 1, 9, 2, 32), (3, 3, 7, 32, 48), padding=((2, 0), (1, 1), (3, 3))),
    "groups": Conv((2, 9, 11, 160), (2, 3, 80, 144)),
    "groups-of-48-long": Conv((2, 150, 96), (64, 48, 96)),
}
# Few positions and long sums. Each is in parts, and in float32 its weights are surveyed.
DEEP_CASES = {
    "deep-line": Conv((1, 500, 1000), (9, 1000, 56)),
    "deep-strided": Conv((12, 18, 17, 200), (6, 5, 200, 120), stride=(3, 2)),
    "deep-transposed": Conv(
        (1, 5, 6, 1024), (6, 6, 1024, 24), lhs_dilation=2, padding=((3, 3),) * 2
    ),
}
# Wide enough for FP8, in both directions.
FP8_CASES = {
    "3x3": Conv((3, 7, 9, 128), (3, 3, 128, 128)),
    "ragged-channels": Conv((2, 6, 7, 328), (3, 3, 328, 136), padding=((0, 2), (2, 0))),
    "stride-2": Conv((2, 9, 10, 320), (4, 4, 320, 192), stride=2),
    "transposed": Conv((2, 4, 5, 256), (4, 4, 256, 192), lhs_dilation=2, padding=((2, 2), (1, 3))),
    "dilated-causal": Conv((5, 45, 96), (13, 96, 96), rhs_dilation=3, padding=((36, 0),)),
    "3d": Conv((2, 3, 5, 6, 64), (3, 3, 3, 64, 64)),
    "groups": Conv((2, 5, 6, 256), (3, 3, 128, 224)),
    "pointwise": Conv((3, 4, 5, 1280), (1, 1, 1280, 768)),
}
HOSTILE = ["samples", "regions", "channels", "weights make up for x", "weights make up for dy"]
HOSTILE += ["spikes", "dips", "tiny", "huge"]


def case_of(name, dtype="bfloat16", **changes):
    return dataclasses.replace((DEEP_CASES | CASES)[name], dtype=dtype, precision=None, **changes)


def fp8_case_of(name, dtype="bfloat16", **changes):
    return dataclasses.replace(FP8_CASES[name], dtype=dtype, precision=None, **changes)


def hostile(kind, x, w, dy):
    """Float32 data of a dense layer that float16 cannot hold under one scale."""
    shapes = x.shape, w.shape, dy.shape
    x, dy = (array.reshape(*array.shape[:2], -1, array.shape[-1]) for array in (x, dy))
    rng = np.random.default_rng(0)
    factors = lambda *shape: 10 ** rng.uniform(-14, 14, shape)
    spikes = lambda a, size: a * np.where(rng.random(a.shape) < 1e-4, size, 1)
    inputs, outputs = factors(x.shape[-1]), factors(dy.shape[-1])
    arrays = {
        "samples": lambda: (x * factors(len(x), 1, 1, 1), w, dy * factors(len(x), 1, 1, 1)),
        "regions": lambda: (x * factors(*x.shape[:2], 1, 1), w, dy * factors(*dy.shape[1:3], 1)),
        "channels": lambda: (x * inputs, w, dy * outputs),
        "weights make up for x": lambda: (x * inputs, w / inputs[:, None], dy),
        "weights make up for dy": lambda: (x, w / outputs, dy * outputs),
        "spikes": lambda: (spikes(x, 1e14), spikes(w, 1e10), spikes(dy, 1e14)),
        "dips": lambda: (
            spikes(x, 1e-14) * (x > 1),
            spikes(w, 1e-14),
            spikes(dy, 1e-14) * (dy > 2),
        ),
        "tiny": lambda: (x * 1e-15, w * 1e-15, dy * 1e-15),
        "huge": lambda: (x * 1e16, w * 1e16, dy * 1e16),
    }[kind]()
    return [a.astype("float32").reshape(shape) for a, shape in zip(arrays, shapes, strict=True)]
