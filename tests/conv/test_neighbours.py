"""The custom calls' prologue, its gradient, and the moments of y."""

import dataclasses
import math
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fp8, problems
from helpers.cases import TF32_ROUNDING, Conv
from helpers.emulated import emulated_with_neighbours
from helpers.geometries import depthwise, implicit_gemm, padded
from helpers.geometries.wgmma import CASES, ON_HOPPER, case_of
from helpers.neighbours import Served
from helpers.oracle import wide
from helpers.support import DTYPES, ON_GPU, assert_accurate, forced

from jaxconv._core import native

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
    is_of_dh = case.activation == "snake" or bool(case.norm)
    assert_accurate(sums, exact, rounding=max(eps, TF32_ROUNDING) * is_of_dh)
    del ours["moments"]
    assert_accurate(ours, exact, rounding=2 * max(eps, TF32_ROUNDING))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "plans", ["reference", *["implicit-gemm"] * ON_GPU, *["wgmma"] * ON_HOPPER]
)
def test_kinds(plans, kind, dtype):
    """Around a plan that knows no neighbours, plain kernels do their work."""
    case = Served(Conv(**SMALL, dtype=dtype, bias="float32", residual=True), **KINDS[kind])
    with forced(plans, passes=3):
        check(case, arrays := case.arrays(), case.ours(arrays))


NORMS = {
    "layer": {"norm": "layer", "activation": None, "skips": True, "writes_input": True},
    "rms": {"norm": "rms"},
    "layer-snake": {"norm": "layer", "activation": "snake"},
}


@pytest.mark.parametrize(
    ("channels", "kind", "dtype"),
    [
        (64, "layer", "bfloat16"),
        (64, "rms", "float32"),
        (48, "rms", "float16"),
        (40, "layer", "float32"),
        (24, "layer-snake", "bfloat16"),
        (96, "layer", "float32"),
        (200, "rms", "bfloat16"),
        (7, "layer", "bfloat16"),
    ],
)
@pytest.mark.parametrize(
    "plans", ["reference", *["implicit-gemm"] * ON_GPU, *["wgmma"] * ON_HOPPER]
)
def test_a_norm_of_each_position(plans, channels, kind, dtype):
    """wgmma takes y and dw of up to 64 channels."""
    shapes = {"x": (4, 13, 11, channels), "w": (3, 3, channels, 24), "precision": None}
    case = Served(Conv(**shapes, dtype=dtype, bias="float32"), **NORMS[kind])
    with forced(plans, passes=3 if plans != "wgmma" else 2 * (16 <= channels <= 64)):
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


@pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")
@pytest.mark.parametrize("seed", range(30))
def test_drawn_geometries(seed):
    rng = np.random.default_rng(seed)
    while True:
        conv = dataclasses.replace(problems.draw_wide(rng), activation=None, layout=None)
        is_small = math.prod(conv.x[:-1]) * math.prod(conv.w) < 2e8
        if is_small and conv.lhs_dilation == 1 and min(map(min, conv.pads)) >= 0:
            break
    kind = list(KINDS.values())[seed % len(KINDS)]
    case = Served(conv, **kind | {"runs": conv.x[0] if "runs" in kind else 1})
    with forced("wgmma", passes=3):
        check(case, arrays := case.arrays(), case.ours(arrays))


@pytest.mark.parametrize(
    "plans", [*["implicit-gemm"] * ON_GPU, *["wgmma"] * ON_HOPPER] or ["reference"]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_prologue_applies_to_wrapped_padding(plans, dtype):
    case = Served(padded.case_of("wrap", dtype), runs=3)
    with forced(plans, passes=3):
        check(case, arrays := case.arrays(), case.ours(arrays))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kernel"), [("3x3", "scalar"), ("5x5", "tensor")])
def test_and_so_it_does_in_the_depthwise_kernels(name, kernel):
    case = Served(padded.with_modes(depthwise.CASES[name], 0, dtype="bfloat16"))
    check_on(f"depthwise_{kernel}", case)


def check_on(kernel, case):
    native.module.launched_kernels()
    ours = case.ours(arrays := case.arrays())
    launched = " ".join(native.module.launched_kernels())
    assert f"jaxconv_{kernel}" in launched and "plain_neighbours" not in launched
    check(case, arrays, ours)


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "dtype"), [(0, "bfloat16"), (1, "float32")])
@pytest.mark.parametrize("name", [n for n, c in implicit_gemm.CASES.items() if c.lhs_dilation == 1])
def test_narrow_geometries(name, rank, dtype):
    conv = implicit_gemm.case_of(name, dtype)
    with forced("implicit-gemm", rank, passes=3):
        check_on("implicit_gemm", Served(conv, runs=1 if rank else conv.x[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", depthwise.SCALAR)
def test_depthwise_geometries(name, dtype):
    conv = dataclasses.replace(depthwise.SCALAR[name], dtype=dtype)
    case = Served(conv, runs=1 if dtype == "float32" else conv.x[0])
    check_on("depthwise_scalar", case)


@pytest.mark.gpu
@pytest.mark.parametrize("name", depthwise.TENSOR)
def test_depthwise_geometries_on_the_tensor_cores(name):
    conv = dataclasses.replace(depthwise.TENSOR[name], dtype="bfloat16")
    check_on("depthwise_tensor", Served(conv, runs=conv.x[0] if len(name) % 2 else 1))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_depthwise_kinds(kind, size, stride):
    conv = depthwise.depthwise(
        (4, 45, 52, 72), (size, size), stride=stride, dtype="float16", bias="float32"
    )
    case = Served(conv, **KINDS[kind] | {"writes_input": False})
    check_on("depthwise_tensor" if size == 5 else "depthwise_scalar", case)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_fp8_rounds_the_prologues_result(activation, dtype):
    conv = Conv((2, 9, 7, 128), (3, 3, 128, 128), dtype=dtype, precision=None)
    case = Served(conv, activation, runs=2, writes_input=True, fp8=True)
    ours = case.ours(arrays := case.arrays())
    case.assert_moments(ours)
    inputs = {"x": ours["activated"], "w": arrays["w"]}
    assert_accurate({"x": inputs["x"]}, {"x": wide(case.activated(arrays)[0])}, rounding=2**-7)
    results = {"y": ours["y"]} | ({} if activation else {"x": ours["dx"]})
    summing = ON_HOPPER * fp8.HOPPERS_SUMS["mixed signs"]
    fp8.assert_as_rounded(conv, inputs, arrays["dy"], results, summing)


@pytest.mark.parametrize("shapes", [{}, {"x": (4, 150, 30, 16), "w": (3, 3, 1, 16)}])
def test_moments_beside_a_large_mean_or_an_outlier(shapes):
    case = Served(Conv(**SMALL | shapes, bias="float32"), runs=2)
    arrays = case.arrays()
    arrays["x"][0, 0, 0] = 1e5
    arrays["bias"] = np.float32(1e4) * arrays["bias"]
    arrays["w"][..., :8] = 0
    case.assert_moments(case.ours(arrays))


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.skipif(sys.platform != "linux", reason="its fibers need glibc")
@pytest.mark.parametrize(
    ("kind", "dtype", "window"),
    [
        pytest.param("each-sample", "bfloat16", {}, marks=pytest.mark.slow),
        pytest.param("each-sample", "float32", {"stride": 2}, marks=pytest.mark.slow),
        pytest.param("snake", "float32", {}, marks=pytest.mark.slow),
        pytest.param("no-table", "float16", {"w": (1, 2, 136, 120)}, marks=pytest.mark.slow),
    ],
)
def test_wgmma_on_the_cpu(kind, dtype, window):
    shapes = {"x": (4, 36, 37, 136), "w": (3, 3, 136, 120), "precision": None} | window
    case = Served(Conv(**shapes, dtype=dtype, bias="float32", residual=True), **KINDS[kind])
    arrays = case.arrays()
    check(case, arrays, emulated_with_neighbours(case, arrays, np.random.default_rng(0)))


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.skipif(sys.platform != "linux", reason="its fibers need glibc")
@pytest.mark.parametrize(
    ("kind", "dtype", "name"),
    [
        ("batch", "bfloat16", "groups-of-8-strided"),
        pytest.param("snake", "float32", "odd-channels", marks=pytest.mark.slow),
        pytest.param("affine", "float16", "stride-and-dilation", marks=pytest.mark.slow),
        pytest.param("no-table", "bfloat16", "one-row-spans-the-map", marks=pytest.mark.slow),
        pytest.param("batch", "float32", "rgb", marks=pytest.mark.slow),
        pytest.param("layer", "bfloat16", "odd-channels", marks=pytest.mark.slow),
        pytest.param("rms", "float32", "wrap", marks=pytest.mark.slow),
    ],
)
def test_the_general_engine_on_the_cpu(kind, dtype, name):
    cases = implicit_gemm if name in implicit_gemm.CASES else padded
    case = Served(
        cases.case_of(name, dtype, bias="float32", residual=True), **(KINDS | NORMS)[kind]
    )
    arrays, rng = case.arrays(), np.random.default_rng(0)
    check(case, arrays, emulated_with_neighbours(case, arrays, rng, "implicit_gemm"))
