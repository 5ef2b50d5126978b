"""The wgmma kernels' own source, on an emulated block whose warps drift apart."""

import sys

import numpy as np
import pytest
from helpers.cases import TF32_ROUNDING, Conv
from helpers.emulated import emulated
from helpers.support import assert_accurate, normal

pytestmark = [
    pytest.mark.host,
    pytest.mark.cuda_build,
    pytest.mark.skipif(sys.platform != "linux", reason="its fibers need glibc"),
]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_consumers_that_take_turns_at_items_of_one_chunk(dtype):
    """One warp may hand the ring on before its neighbours have learnt where their own item is."""
    case = Conv(
        (4, 700, 64), (3, 64, 64), dtype=dtype, precision=None, bias="float32", residual=True
    )
    inputs = case.inputs()
    y, _ = case.exact(**inputs)
    ours = emulated(case, inputs, y.astype(case.dtype), np.random.default_rng(0), "y")
    assert_accurate({"y": ours["y"]}, {"y": y}, rounding=TF32_ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Conv((16, 22, 23, 96), (3, 3, 96, 128), stride=2, precision=None),
        Conv((8, 24, 25, 128), (3, 3, 128, 64), dtype="bfloat16"),
    ],
    ids=["strided-oki", "16-bit-kio"],
)
def test_all_passes(case):
    inputs = case.inputs()
    x = inputs["x"]
    x[0, 3:5] *= x.dtype.type(1e-12)  # which float16 cannot hold beside the rest
    y, pullback = case.exact(**inputs)
    dy = normal(5, y.shape, case.dtype)
    ours = emulated(case, inputs, dy, np.random.default_rng(0))
    assert set(ours) == set("yxw")
    assert_accurate(ours, {"y": y, **pullback(dy)}, rounding=TF32_ROUNDING)
