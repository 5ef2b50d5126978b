"""The custom calls' prologue, its gradient, and the moments of y."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers.cases import TF32_ROUNDING, Conv
from helpers.emulated import emulated_with_neighbours
from helpers.geometries.wgmma import CASES, ON_HOPPER, case_of
from helpers.neighbours import Served
from helpers.support import DTYPES, ON_GPU, assert_accurate, forced

SMALL = {"x": (4, 13, 11, 72), "w": (3, 3, 72, 80), "precision": None}
KINDS = {
    "each-sample": {"runs": 4, "writes_input": True},
    "batch": {"activation": "relu"},
    "affine": {"activation": None, "runs": 2},
    "snake": {"activation": "snake", "is_affine": False, "skips": True, "writes_input": True},
    "affine-snake": {"activation": "snake", "runs": 4},
    "no-table": {"activation": "gelu", "is_affine": False, "skips": True},
}


def check(case, arrays, ours):
    exact, eps = case.exact(arrays, ours), float(jnp.finfo(case.conv.dtype).eps)
    case.assert_moments(ours)
    assert set(ours) == {*exact, "moments"}
    sums = {name: ours.pop(name) for name in ["dprologue"] if name in ours}
    assert_accurate(sums, exact, rounding=max(eps, TF32_ROUNDING) * (case.activation == "snake"))
    del ours["moments"]
    assert_accurate(ours, exact, rounding=2 * max(eps, TF32_ROUNDING))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "plans", ["implicit-gemm" if ON_GPU else "reference", *["wgmma"] * ON_HOPPER]
)
def test_kinds(plans, kind, dtype):
    """Around a plan that knows no neighbours, plain kernels do their work."""
    case = Served(Conv(**SMALL, dtype=dtype, bias="float32", residual=True), **KINDS[kind])
    with forced(plans, passes=3):
        check(case, arrays := case.arrays(), case.ours(arrays))


@pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")
@pytest.mark.parametrize(("rank", "dtype"), [(0, "bfloat16"), (0, "float32"), (1, "float16")])
@pytest.mark.parametrize(
    "name", [name for name in CASES if case_of(name, "float32").lhs_dilation == 1]
)
def test_geometries(name, rank, dtype):
    conv = case_of(name, dtype)
    case = Served(conv, runs=1 if dtype == "float16" else conv.x[0])
    with forced("wgmma", rank, passes=3):
        check(case, arrays := case.arrays(), case.ours(arrays))


def test_moments_beside_a_large_mean():
    case = Served(Conv(**SMALL, bias="float32"), runs=2)
    arrays = case.arrays()
    arrays["bias"] = np.float32(1e4) * arrays["bias"]
    arrays["w"][..., :8] = 0
    case.assert_moments(case.ours(arrays))


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.skipif(sys.platform != "linux", reason="its fibers need glibc")
@pytest.mark.parametrize(
    ("kind", "dtype", "window"),
    [
        ("each-sample", "bfloat16", {}),
        pytest.param("each-sample", "float32", {"stride": 2}, marks=pytest.mark.slow),
        pytest.param("snake", "float32", {}, marks=pytest.mark.slow),
        pytest.param("no-table", "float16", {"w": (1, 1, 72, 80)}, marks=pytest.mark.slow),
    ],
)
def test_wgmma_on_the_cpu(kind, dtype, window):
    case = Served(Conv(**SMALL | window, dtype=dtype, bias="float32", residual=True), **KINDS[kind])
    arrays = case.arrays()
    check(case, arrays, emulated_with_neighbours(case, arrays, np.random.default_rng(0)))
