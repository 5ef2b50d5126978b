"""Hopper's engine for wide layers, and its float32 on float16 products."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from helpers.cases import Conv, check_instances
from helpers.geometries.wgmma import CASES, DEEP_CASES, HOSTILE, ON_HOPPER, case_of, hostile
from helpers.oracle import wide
from helpers.support import (
    DTYPES,
    engines_for_cuda,
    forced,
    lower_for_cuda,
    normal,
    plans_for_cuda,
    run_ours,
    with_gradients,
)

from jaxconv._core import native

on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")


@on_hopper
@pytest.mark.parametrize(("rank", "dtype"), [(0, "bfloat16"), (0, "float32"), (1, "float16")])
@pytest.mark.parametrize("name", CASES)
def test_geometries(name, rank, dtype):
    with forced("wgmma", rank, passes=3):
        case_of(name, dtype).check(with_plain=False)


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "fused"), [("bfloat16", True), ("float32", False), ("float32", True)]
)
@pytest.mark.parametrize("name", DEEP_CASES)
def test_blocks_share_a_long_sum(name, dtype, fused):
    stages = {"bias": "float32", "activation": "relu", "residual": name != "deep-transposed"}
    case, known = case_of(name, dtype, **stages if fused else {}), native.module.conv_plan_count()
    with forced("wgmma", passes=3):
        native.module.launched_kernels()
        jax.tree.map(np.testing.assert_array_equal, *(case.check(with_plain=False) for _ in "ab"))
    assert ("jaxconv_wgmma_survey" in native.module.launched_kernels()) == (dtype == "float32")
    assert any(re.search(r"bands=\d parts=", plan[1]) for plan in native.module.conv_plans(known))


@on_hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("3x3", "relu"),
        ("groups", None),
        ("transposed", "gelu"),
        *((name, None) for name in ("many-tiles", "small-maps", "pointwise")),
    ],
)
def test_epilogues(name, activation, dtype):
    case = case_of(
        name, dtype, bias="float32", activation=activation, residual=name != "transposed"
    )
    with forced("wgmma", passes=3):
        case.check()


@on_hopper
@pytest.mark.parametrize("name", ["3x3", "many-tiles", "pointwise", "groups", "3d", "far-dilated"])
def test_the_kernels_gradient_sums_the_biass_too(name):
    with forced("wgmma", passes=3):
        case = case_of(name, "float16" if name == "3d" else "bfloat16")
        case = dataclasses.replace(case, bias="float32" if len(name) % 2 else case.dtype)
        native.module.launched_kernels()
        case.check(with_plain=False)
    assert "jaxconv_conv_epilogue" not in native.module.launched_kernels()


@on_hopper
@pytest.mark.parametrize("residual", [False, True])
def test_float32_in_multiples_of_four_channels(residual):
    with forced("wgmma", passes=3):
        Conv(
            (3, 9, 21, 100), (3, 2, 100, 76), precision=None, bias="float32", residual=residual
        ).check()


@on_hopper
def test_an_epilogue_that_outlasts_the_products():
    """Its stores hold up some of a consumer's warps, while the others hand the ring on."""
    case = Conv((4, 16896, 64), (7, 64, 64), precision=None, bias="float32", activation="mish")
    with forced("wgmma", passes=3):
        case.check(with_plain=False)


@on_hopper
@pytest.mark.parametrize("shared", [True, False], ids=["per-example", "ensemble"])
@pytest.mark.parametrize(("name", "dtype"), [("small-maps", "bfloat16"), ("stride-2", "float32")])
def test_parameter_instances(name, dtype, shared):
    with forced("wgmma", passes=3):
        check_instances(case_of(name, dtype), shared)


@on_hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_results_are_bit_identical(dtype):
    case = case_of("many-tiles", dtype)
    with forced("wgmma", passes=3):
        jax.tree.map(np.testing.assert_array_equal, *(case.check(with_plain=False) for _ in "ab"))


def results_of(case, x, w, dy):
    with forced("wgmma", passes=3):
        return run_ours(with_gradients(case.ours, ("x", "w")), {"x": x, "w": w}, dy)


def operands_of(case):
    x, w = case.inputs().values()
    return x, w, normal(5, case.exact(x=x, w=w)[0].shape, case.dtype)


@on_hopper
@pytest.mark.parametrize("name", ["many-tiles", "small-maps", "stride-2"])
@pytest.mark.parametrize("kind", HOSTILE)
def test_float32_is_as_good_as_tf32_on_any_data(kind, name):
    case = case_of(name, "float32")
    x, w, dy = hostile(kind, *operands_of(case))
    case.assert_as_good_as_tf32(results_of(case, x, w, dy), {"x": x, "w": w}, dy)


@on_hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("spoilt", [0, 2], ids=["x", "dy"])
def test_a_non_finite_value_reaches_only_its_own_results(spoilt, value, dtype):
    case = case_of("3x3", dtype)
    arrays = operands_of(case)
    arrays[spoilt][1, 3, 4, 5] = value
    with np.errstate(invalid="ignore"):
        exact = case.exact_results({"x": arrays[0], "w": arrays[1]}, arrays[2])
    for key, found in results_of(case, *arrays).items():
        scale = np.abs(exact[key][np.isfinite(exact[key])]).max()
        np.testing.assert_allclose(wide(found), exact[key], atol=0.01 * scale, err_msg=key)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("dtype", DTYPES)
def test_its_kernels_compile(dtype):
    wide_layer = Conv(
        (16, 32, 32, 96),
        (3, 3, 96, 160),
        dtype=dtype,
        precision=None,
        bias="float32",
        activation="silu",
    )
    sources = [s for plan in plans_for_cuda(wide_layer) for s in plan.kernels if "wgmma" in s[0]]
    assert len(sources) >= 3
    for source in sources:
        assert b"jaxconv_wgmma" in native.module.compile_kernel(source, 90)


@pytest.mark.host
@pytest.mark.cuda_build
def test_an_ensembles_workspace_is_a_few_times_its_kernels():
    case = Conv((1, 4, 4, 512), (1, 1, 512, 512), dtype="bfloat16")
    x, w = (jax.ShapeDtypeStruct((64, *shape), case.dtype) for shape in (case.x, case.w))
    (size,) = set(
        re.findall(r"tensor<(\d+)xui8>", lower_for_cuda(jax.vmap(case.ours), x, w).as_text())
    )
    assert int(size) < 5 * 2 * w.size


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("case", "engine"),
    [
        (Conv((8, 64, 64, 256), (3, 3, 256, 256), dtype="bfloat16"), "wgmma"),
        (Conv((8, 64, 64, 256), (3, 3, 256, 256), precision=None), "wgmma"),
        (Conv((8, 64, 64, 256), (3, 3, 256, 256), precision="highest"), "cudnn"),
        (Conv((8, 64, 64, 16), (3, 3, 16, 16), dtype="bfloat16"), "implicit-gemm"),
        (Conv((8, 64, 64, 128), (3, 3, 4, 128), dtype="bfloat16"), "implicit-gemm"),
    ],
    ids=["wide", "float32", "true-float32", "narrow", "grouped"],
)
def test_which_engine_a_gpu_expects_most_of(case, engine):
    assert [engines[0] for engines in engines_for_cuda(case)] == [engine] * 2
