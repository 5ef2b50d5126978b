import dataclasses
import os

import jax

from helpers.cases import Conv
from helpers.support import ON_GPU

ON_HOPPER = (
    ON_GPU
    and jax.devices()[0].compute_capability == "9.0"
    and "JAXCONV_GPU_CAPABILITY" not in os.environ
)
CASES = {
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
    "groups": Conv((2, 9, 11, 160), (2, 3, 80, 144)),
    "groups-of-48-long": Conv((2, 150, 96), (64, 48, 96)),
}


def case_of(name, dtype="bfloat16", **changes):
    return dataclasses.replace(CASES[name], dtype=dtype, precision=None, **changes)
