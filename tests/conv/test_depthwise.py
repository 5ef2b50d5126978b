"""The depthwise engines, over the geometries that take different paths through them."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers.cases import Conv, check_instances
from helpers.geometries.depthwise import (
    CASES,
    ENGINES,
    depthwise,
)
from helpers.oracle import wide
from helpers.support import DTYPES, engines_for_cuda, run_ours

from jaxconv._core import native


def check(case):
    known = native.module.conv_plan_count()
    case.check()
    assert not [plan for plan in native.module.conv_plans(known) if plan[1] == "reference"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_geometries(name, dtype):
    check(dataclasses.replace(CASES[name], dtype=dtype))


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize(
    "name",
    [
        "causal",
        "dilated-line",
        "31-taps",
        "line-of-31",
        "padded-line-of-32",
        "stride-2",
        "strided-line",
        "strided-causal-line",
        "row",
        "transposed-line",
        "transposed-3x3",
        "7x7-small-map",
        "dilated",
        "dilated-1d",
        "dilated-past-the-map",
        "3d",
        "5x5x5",
        "larger-than-the-map",
        "transposed",
        "channels-first",
    ],
)
def test_bias_and_activation(name, activation):
    check(dataclasses.replace(CASES[name], dtype="bfloat16", bias="float32", activation=activation))


@pytest.mark.parametrize("taps", [24, 25, 40])
def test_long_lines_that_recompute_their_activation(taps):
    check(depthwise((2, 90, 18), (taps,), bias="float32", activation="silu"))


@pytest.mark.parametrize(
    "name",
    [
        "3x3",
        "5x5",
        "stride-2",
        "causal",
        "line-of-31",
        "larger-than-the-map",
        "planar",
        "planar-5x5",
    ],
)
@pytest.mark.parametrize("shared", [True, False], ids=["per-example", "ensemble"])
def test_parameter_instances(name, shared):
    check_instances(dataclasses.replace(CASES[name], dtype="bfloat16"), shared)


@pytest.mark.parametrize("name", ["3x3", "5x5", "larger-than-the-map"])
def test_a_nan_stays_in_its_sample_and_channel(name):
    case = dataclasses.replace(CASES[name], dtype="bfloat16")
    inputs = case.inputs()
    inputs["x"][1, 4, 5, 3] = np.nan
    y = wide(run_ours(lambda inputs: case.ours(**inputs), inputs))
    assert np.isnan(y[np.isnan(case.exact(**inputs)[0])]).all()
    y[1, ..., 3] = 0
    assert np.isfinite(y).all()


@pytest.mark.parametrize("name", ["5x5", "larger-than-the-map"])
def test_results_are_bit_identical(name):
    case = dataclasses.replace(CASES[name], dtype="float16", x=(16, *CASES[name].x[1:]))
    jax.tree.map(np.testing.assert_array_equal, case.check(), case.check())


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, engine) for engine, cases in ENGINES.items() for name in cases],
)
def test_which_engine_a_gpu_would_run(name, engine):
    assert engines_for_cuda(dataclasses.replace(CASES[name], dtype="bfloat16")) == [[engine]] * 2


def test_a_large_channel_multiplier_sums_its_gradient_in_float32():
    Conv((1, 22, 22, 2), (3, 2, 1, 160), dtype="float16").check(with_plain=False)
