"""The forward call's norm of its kernel."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fp8
from helpers.cases import TF32_ROUNDING, Conv
from helpers.emulated import compiled, fenced
from helpers.geometries import depthwise
from helpers.geometries.wgmma import CASES, ON_HOPPER, case_of
from helpers.neighbours import Standardised
from helpers.support import ON_GPU, assert_accurate, forced

from jaxconv._core import native

SMALL = {"x": (4, 13, 11, 72), "w": (3, 3, 72, 80), "precision": None}
BARE = {"activation": None, "is_affine": False}
DTYPES = [("bfloat16", "float32"), ("float16", "float16"), ("float32", "float32")]


def check(case, arrays, ours):
    case.assert_moments(ours)
    rounding = 2 * max(float(jnp.finfo(case.conv.dtype).eps), TF32_ROUNDING)
    assert_accurate({"y": ours["y"]}, case.exact(arrays, ours), rounding=rounding)


@pytest.mark.parametrize(("dtype", "kernel_dtype"), DTYPES)
@pytest.mark.parametrize("kind", [BARE | {"is_scaled": False}, {"runs": 4}], ids=["bare", "full"])
@pytest.mark.parametrize(
    "plans", ["reference", *["implicit-gemm"] * ON_GPU, *["wgmma"] * ON_HOPPER]
)
def test_plans(plans, kind, dtype, kernel_dtype):
    """Only wgmma does it in its packing. A plain kernel does it for the others."""
    case = Standardised(
        Conv(**SMALL, dtype=dtype, bias="float32"), **kind, kernel_dtype=kernel_dtype
    )
    native.module.launched_kernels()
    with forced(plans):
        check(case, arrays := case.arrays(), case.ours(arrays))
    is_apart = "plain_neighbours" in " ".join(native.module.launched_kernels())
    assert is_apart == (ON_GPU and plans != "wgmma")


def test_a_depthwise_kernel():
    case = Standardised(depthwise.depthwise((2, 9, 9, 16), (3, 3)), **BARE)
    check(case, arrays := case.arrays(), case.ours(arrays))


@pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.lhs_dilation == 1])
def test_geometries(name):
    case = Standardised(case_of(name), **BARE)
    with forced("wgmma"):
        check(case, arrays := case.arrays(), case.ours(arrays))


def test_fp8_rounds_the_standardised_kernel():
    conv = Conv((2, 9, 7, 128), (3, 3, 128, 128), dtype="bfloat16", precision=None)
    case = Standardised(conv, **BARE, fp8=True)
    y = case.ours(arrays := case.arrays())["y"]
    inputs, summing = {"x": arrays["x"], "w": case.kernel(arrays)}, fp8.HOPPERS_SUMS["mixed signs"]
    fp8.assert_as_rounded(conv, inputs, arrays["dy"], {"y": y}, summing)


def with_values_that_float16_cannot_hold(case):
    arrays = case.arrays()
    arrays["x"][0, ::2, :, 0] *= 1e12
    return arrays


@pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")
def test_tf32_products_read_the_standardised_kernel():
    case = Standardised(Conv(**SMALL), **BARE)
    with forced("wgmma"):
        check(case, arrays := with_values_that_float16_cannot_hold(case), case.ours(arrays))


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.skipif(sys.platform != "linux", reason="its fibers need glibc")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("first-frame", "bfloat16"),  # Most of its taps meet only padding.
        pytest.param("groups", "float32", marks=pytest.mark.slow),
        pytest.param("groups-of-48-long", "float16", marks=pytest.mark.slow),
    ],
)
def test_wgmma_on_the_cpu(name, dtype):
    case, rng = Standardised(case_of(name, dtype), **BARE), np.random.default_rng(0)
    arrays = with_values_that_float16_cannot_hold(case) if dtype == "float32" else case.arrays()
    ((call, _),) = case.calls("cuda", arrays)
    x, w, scale = (fenced(arrays[name], rng) for name in ("x", "w", "kernel_scale"))
    y = fenced(np.full_like(arrays["dy"], np.nan), rng)
    moments = np.zeros((1, y.shape[-1], 3), np.float32)
    assert "wgmma" in call.plan.kernels[0][0]
    compiled(call.plan.kernels[0])(x, y, w, kernel_scale=scale, totals=moments)
    check(case, arrays, {"y": y, "moments": moments})
