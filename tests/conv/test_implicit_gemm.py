"""The engine that is compiled for each layer, over the geometries that others refuse."""

import sys

import jax
import numpy as np
import pytest
from helpers.cases import Conv, check_instances
from helpers.emulated import emulated_channels_first
from helpers.geometries.implicit_gemm import CASES, EVEN_LINES, case_of, channels_first
from helpers.oracle import wide
from helpers.support import (
    assert_accurate,
    custom_calls,
    engines_for_cuda,
    forced,
    lower_for_cuda,
    normal,
    run_ours,
)

import jaxconv
from jaxconv._bench import draw, with_jax
from jaxconv._core import native
from jaxconv._core.notes import Inquiry, explaining


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "dtype"), list(enumerate(["bfloat16", "float32", "float16"])))
@pytest.mark.parametrize("name", CASES)
def test_geometries(name, rank, dtype):
    with forced("implicit-gemm", rank, passes=3):
        case_of(name, dtype).check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["groups-of-3", "groups-of-4-long", "image-filter", "many-slices"])
def test_true_float32(name):
    with forced("implicit-gemm", passes=3):
        case_of(name, "float32", precision="highest").check()


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("name", ["groups-of-3", "transposed-groups", "many-slices", "few-rows"])
def test_epilogues(name, activation):
    residual = activation == "relu" and CASES[name].lhs_dilation == 1
    with forced("implicit-gemm", passes=3):
        case_of(name, bias="float32", activation=activation, residual=residual).check()


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [True, False], ids=["per-example", "ensemble"])
@pytest.mark.parametrize("name", ["groups-of-3", "stride-3", "dilated-3d"])
def test_parameter_instances(name, shared):
    with forced("implicit-gemm", passes=3):
        check_instances(case_of(name), shared)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["stride-3", "dilated-3d", "transposed-groups", "video"])
def test_channels_first(name, dtype):
    with forced("implicit-gemm", passes=3):
        channels_first(case_of(name, dtype)).check()


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "dtype"), list(enumerate(["bfloat16", "float16"])))
@pytest.mark.parametrize("name", EVEN_LINES)
def test_channels_first_in_pairs(name, rank, dtype):
    with forced("implicit-gemm", rank, passes=3):
        channels_first(case_of(name, dtype)).check()


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.skipif(sys.platform != "linux", reason="the emulator's fibers need glibc")
@pytest.mark.parametrize("name", ["odd-padding", "odd-cells"])
def test_channels_first_in_pairs_on_the_emulator(name):
    case = channels_first(case_of(name))
    inputs = case.inputs()
    y, pullback = case.exact(**inputs)
    dy = normal(5, y.shape, case.dtype)
    ours = emulated_channels_first(case, inputs, dy, np.random.default_rng(0))
    assert_accurate(ours, {"y": y, **pullback(dy)})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (7, 2)])
def test_small_wide_layers_keep_their_channels_first(kernel, stride, dtype):
    case = Conv((4, 5, 6, 80), (kernel, kernel, 80, 160), stride, dtype=dtype, precision=None)
    with forced("implicit-gemm", passes=3):
        channels_first(case).check()


@pytest.mark.gpu
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["groups-of-3", "stride-3", "stride-and-dilation"])
def test_a_non_finite_input_stays_in_its_sample_and_group(name, value):
    case = case_of(name)
    inputs = case.inputs()
    inputs["x"][1, :, -4:, case.w[-2] - 1] = value
    with forced("implicit-gemm"):
        y = wide(run_ours(lambda inputs: case.ours(**inputs), inputs))
    with np.errstate(invalid="ignore"):
        assert not np.isfinite(y[~np.isfinite(case.exact(**inputs)[0])]).any()
    y[1, ..., : case.w[-1] // case.groups] = 0
    assert np.isfinite(y).all()


@pytest.mark.gpu
@pytest.mark.parametrize("option", [{"deterministic": True}, {"autotune": False}], ids=str)
@pytest.mark.parametrize("name", ["groups-of-20-to-40", "groups-of-4-long", "image-filter"])
def test_it_is_chosen_untimed_and_repeats_its_bits(name, option):
    case, known = case_of(name, "float32"), native.module.conv_plan_count()
    with jaxconv.options(**option):
        jax.tree.map(np.testing.assert_array_equal, case.check(), case.check())
    assert [plan[1].split()[0] for plan in native.module.conv_plans(known)] == ["implicit-gemm"] * 3


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", ["groups-of-3", "video", "long-filter"])
def test_channels_first_data_is_not_transposed(name):
    case = channels_first(case_of(name, "float32"))
    assert engines_for_cuda(case) == [["implicit-gemm"]] * 2
    with explaining(Inquiry("cuda")):
        assert "channels_last = 0" in lower_for_cuda(case.ours, *case.inputs().values()).as_text()


@pytest.mark.host
@pytest.mark.cuda_build
def test_a_channel_multiplier_copies_nothing():
    case = Conv((2, 9, 9, 6), (3, 3, 1, 18))
    with explaining(Inquiry("cuda")):
        lowered = lower_for_cuda(case.ours, *case.inputs().values())
    assert custom_calls(lowered) and "broadcast" not in lowered.as_text()


@pytest.mark.host
@pytest.mark.cuda_build
def test_no_drawn_layer_is_left_to_a_slow_plan():
    for row in draw.draw(11, 60):
        parameters = [(row.features_in,)] * 2 if row.is_norm else [row.w_shape]
        types = [
            jax.ShapeDtypeStruct(s, row.dtype) for s in (row.x_shape, row.y_shape, *parameters)
        ]
        program = with_jax._program(row, ours=True)
        (record,) = jaxconv.explain(program, "cuda")(types[:1], types[1:2], [types[2:]])
        assert "matrix product" in record.reason or (
            not record.reason and not {"xla", "reference"} & {*record.engines}
        ), row


@pytest.mark.host
@pytest.mark.cuda_build
def test_only_the_passes_without_a_fast_plan_go_to_xla():
    """The window fits in shared memory only when the stride has cut it into phases."""
    case = Conv((2, 400, 400, 4), (200, 200, 2, 2), stride=4, padding="VALID", precision=None)
    gradient = jax.grad(lambda x, w: case.ours(x, w).sum(), (0, 1))
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in (case.x, case.w)]
    assert [call.results for call in custom_calls(lower_for_cuda(gradient, *types))] == [["dx"]]
    (record,) = jaxconv.explain(gradient, "cuda")(*types)
    assert record.engines == ("implicit-gemm", "xla")
    assert "cudnn has only slow plans for the kernel-gradient pass" in record.reason
    assert "implicit-gemm: the window does not fit in shared memory" in record.reason
    with jaxconv.options(implementation="native"):
        assert len(custom_calls(lower_for_cuda(lambda *a: gradient(*a), *types))[0].results) == 2
