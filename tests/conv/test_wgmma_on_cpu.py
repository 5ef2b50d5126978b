"""The wgmma kernels' own source, on an emulated block whose warps drift apart."""

import sys

import numpy as np
import pytest
from helpers import fp8
from helpers.cases import TF32_ROUNDING, Conv
from helpers.emulated import emulated
from helpers.geometries.wgmma import case_of, fp8_case_of
from helpers.support import assert_accurate, normal

import jaxconv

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


@pytest.mark.parametrize("name", ["deep-line", "deep-strided"])
def test_blocks_share_a_long_sum_and_long_rows_of_weights(name):
    case = case_of(name, "float32", bias="float32", residual=name == "deep-strided")
    inputs = case.inputs()
    inputs["w"][-1, ..., -1, :] *= 1e-12  # which float16 cannot hold beside the rest of a row
    inputs["x"][..., -1] *= 1e12
    y, _ = case.exact(**inputs)
    ours = emulated(case, inputs, y.astype(case.dtype), np.random.default_rng(0), "y")
    assert_accurate({"y": ours["y"]}, {"y": y}, rounding=TF32_ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Conv((16, 22, 23, 96), (3, 3, 96, 128), stride=2, precision=None),
        Conv((8, 24, 25, 128), (3, 3, 128, 64), dtype="bfloat16"),
        Conv((8, 24, 25, 108), (3, 2, 108, 124), precision=None),
    ],
    ids=["strided-oki", "16-bit-kio", "multiples-of-4"],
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


@pytest.mark.parametrize(
    "case",
    [
        fp8_case_of("ragged-channels", bias="float32", residual=True),
        pytest.param(fp8_case_of("stride-2", "float32"), marks=pytest.mark.slow),
    ],
    ids=["16-bit", "float32"],
)
def test_fp8_with_samples_of_any_size_in_one_tile(case):
    inputs = case.inputs()
    dy = normal(5, case.exact(**inputs)[0].shape, case.dtype)
    for array in (inputs["x"], dy):
        array[0] *= array.dtype.type(1e20)
        array[1, 1, 2, 3] = np.inf
    ours = emulated(case, inputs, dy, np.random.default_rng(0), "yx", fp8=True)
    assert set(ours) == set("yx")
    fp8.assert_as_rounded(case, inputs, dy, ours, fp8.HOPPERS_SUMS["mixed signs"])


class CastingItsKernel(Conv):
    def inputs(self):
        return super().inputs() | {"w": normal(1, self.w)}

    def ours(self, x, w):
        return jaxconv.accelerate(lambda x, w: self.plain(x, w.astype(x.dtype)))(x, w)


@pytest.mark.slow
@pytest.mark.parametrize("in_fp8", [False, True])
def test_a_float32_kernel_beside_16_bit_data(in_fp8):
    case = CastingItsKernel((8, 24, 25, 136), (3, 3, 136, 96), dtype="bfloat16", precision=None)
    inputs, dy = case.inputs(), normal(5, (*case.x[:-1], 96), case.dtype)
    ours = emulated(case, inputs, dy, np.random.default_rng(0), "y", in_fp8)["y"]
    inputs["w"] = inputs["w"].astype(case.dtype)
    if in_fp8:
        fp8.assert_as_rounded(case, inputs, dy, {"y": ours}, fp8.HOPPERS_SUMS["mixed signs"])
    else:
        assert_accurate({"y": ours}, {"y": case.exact(**inputs)[0]})


@pytest.mark.slow
def test_fp8_carries_a_long_sum():
    case = fp8_case_of("3x3", "float32", x=(1, 3, 4, 4, 512), w=(3, 3, 3, 512, 64))
    inputs = {name: np.abs(array) for name, array in case.inputs().items()}
    dy = np.zeros((*case.x[:-1], 64), case.dtype)
    ours = emulated(case, inputs, dy, np.random.default_rng(0), "y", fp8=True)
    fp8.assert_as_rounded(case, inputs, dy, {"y": ours["y"]}, fp8.HOPPERS_SUMS["one sign"])
