"""Convolution values and gradients, against lax and the oracle."""

import dataclasses
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.cases import Conv
from helpers.oracle import wide
from helpers.support import (
    ACTIVATIONS,
    DTYPES,
    ON_GPU,
    assert_accurate,
    forced,
    lower_for_cuda,
    normal,
    run_ours,
    run_plain,
    with_gradients,
)

import jaxconv
from jaxconv._conv.problem import ConvProblem
from jaxconv._core import native

GEOMETRIES = {
    "1d": Conv((2, 17, 8), (3, 8, 16)),
    "1d-causal-dilated": Conv((2, 40, 8), (3, 8, 8), padding=((8, 0),), rhs_dilation=4),
    "1d-dilation-to-columns": Conv((2, 64, 8), (3, 8, 8), padding=((32, 0),), rhs_dilation=16),
    "1d-long-strided": Conv((2, 40, 64), (21, 64, 256), stride=2),
    "1d-long-strided-shifted": Conv((2, 39, 48), (8, 48, 256), stride=3, padding=((2, 4),)),
    "2d": Conv((2, 9, 7, 16), (3, 3, 16, 8)),
    "2d-odd-channels": Conv((3, 6, 5, 5), (3, 2, 5, 3), padding="VALID"),
    "2d-strided": Conv((2, 10, 8, 8), (3, 3, 8, 8), stride=2),
    "2d-pointwise-strided": Conv((2, 7, 8, 8), (1, 1, 8, 16), stride=2),
    "2d-mixed": Conv((2, 11, 9, 8), (2, 3, 8, 4), (3, 1), ((1, 0), (2, 4)), rhs_dilation=(1, 2)),
    "2d-wide-padding": Conv((1, 4, 4, 8), (2, 2, 8, 8), padding=((3, 4), (0, 3))),
    "3d": Conv((2, 5, 6, 4, 8), (3, 3, 3, 8, 8)),
    "3d-strided": Conv((1, 6, 7, 8, 8), (1, 3, 3, 8, 4), stride=(1, 2, 2)),
    "grouped": Conv((2, 8, 8, 16), (3, 3, 4, 8), stride=2),
    "depthwise": Conv((2, 9, 8, 16), (3, 3, 1, 16)),
    "depthwise-multiplier": Conv((2, 12, 6), (4, 1, 12), padding=((3, 0),)),
    "stem": Conv((2, 15, 16, 3), (7, 7, 3, 8), stride=2),
    "stem-shifted": Conv((2, 16, 13, 3), (7, 5, 3, 8), (2, 3), ((3, 3), (1, 0))),
    "patches": Conv((2, 18, 16, 3), (4, 4, 3, 8), stride=4, padding="VALID"),
    "stride-equals-kernel": Conv((2, 6, 8, 8), (2, 2, 8, 16), stride=2, padding="VALID"),
    "negative-padding": Conv((2, 9, 7, 8), (1, 1, 8, 8), padding=((0, 0), (-3, 2))),
    "negative-padding-strided": Conv((2, 14, 3), (3, 3, 8), 2, ((-3, -2),)),
    "all-cropped": Conv((2, 3, 8), (2, 8, 8), padding=((-4, 6),)),
    "transposed": Conv((2, 5, 4, 16), (4, 4, 16, 8), padding=((2, 2), (2, 2)), lhs_dilation=2),
    "transposed-rgb": Conv((2, 5, 4, 8), (3, 3, 8, 3), padding=((2, 1), (1, 2)), lhs_dilation=2),
    "transposed-rgb-shifted": Conv((2, 5, 4, 8), (4, 6, 8, 3), 1, ((2, 2), (4, 3)), (2, 3)),
    "transposed-3d": Conv((1, 3, 4, 3, 8), (2, 2, 2, 8, 8), padding=((1, 1),) * 3, lhs_dilation=2),
    "transposed-grouped": Conv(
        (2, 6, 12), (3, 4, 6), padding=((2, 3),), lhs_dilation=3, rhs_dilation=2
    ),
    "transposed-depthwise": Conv((2, 5, 6, 8), (3, 3, 1, 8), padding=((1, 2),) * 2, lhs_dilation=2),
    "transposed-beyond": Conv((2, 5, 8), (2, 8, 8), padding=((5, 7),), lhs_dilation=3),
    "transposed-cropped": Conv((2, 7, 8), (3, 8, 8), padding=((-3, -1),), lhs_dilation=2),
    "transposed-strided": Conv((2, 5, 6, 8), (3, 3, 8, 8), (2, 3), ((1, 1), (2, 2)), (3, 1)),
    "transposed-large": Conv((1, 3, 3, 8), (8, 8, 8, 8), padding=((5, 5),) * 2, lhs_dilation=4),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometries(name, dtype):
    dataclasses.replace(GEOMETRIES[name], dtype=dtype, bias=dtype).check()


@pytest.mark.parametrize("name", ["1d", "2d-mixed", "3d-strided", "grouped", "transposed-rgb"])
def test_the_kernel_layout_that_cudnn_wants(name, monkeypatch):
    form = ConvProblem.form
    monkeypatch.setattr(
        ConvProblem, "form", lambda *call: form(*call)._replace(kernel_layout="oki")
    )
    with mock.patch.object(native, "plan", wraps=native.plan) as plan:
        dataclasses.replace(GEOMETRIES[name], activation="elu").check()
    assert {call.args[-1]["kernel_layout"] for call in plan.call_args_list} == {"oki"}


@pytest.mark.parametrize(
    "layout",
    [("NCHW", "OIHW", "NCHW"), ("CHWN", "IHWO", "WNCH"), ("NWHC", "WHOI", "NCHW")],
    ids="-".join,
)
def test_dimension_numbers(layout):
    Conv(
        (2, 7, 6, 8), (3, 3, 4, 6), stride=2, padding="VALID", layout=layout, bias="float32"
    ).check()


@pytest.mark.parametrize("name", ["2d", "depthwise", "transposed-rgb"])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations(name, activation):
    dataclasses.replace(GEOMETRIES[name], bias="float32", activation=activation).check()


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("bias", [None, "float32"])
def test_half_data_with_an_activation(dtype, bias):
    dataclasses.replace(GEOMETRIES["2d"], dtype=dtype, bias=bias, activation="silu").check()


def test_bias_over_many_rows_and_channels():
    Conv((3, 70, 2), (1, 2, 1030), bias="float32", activation="relu").check()


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_residual_in_a_kernel_of_its_own(activation):
    case = Conv((2, 9, 16), (3, 16, 16), dtype="bfloat16", bias="float32", residual=True)
    case = dataclasses.replace(case, activation=activation)
    y, _ = case.exact(**case.inputs())
    with jaxconv.options(implementation="native"), forced("reference"):
        ours = jax.jit(case.ours)(**case.inputs())
    assert_accurate({"y": ours}, {"y": y})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bias", "residual", "activation"),
    [
        ("bfloat16", False, None),
        ("bfloat16", True, None),
        ("bfloat16", True, "relu"),
        (None, False, "relu"),
        (None, True, None),
    ],
)
def test_cudnn_does_the_ending_in_its_kernel(bias, residual, activation):
    case = Conv((4, 14, 14, 128), (3, 3, 128, 128), dtype="bfloat16", bias=bias, residual=residual)
    with forced("cudnn fused"):
        dataclasses.replace(case, activation=activation).check()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_fused_relu_keeps_a_nan(dtype):
    case = Conv((4, 14, 14, 128), (1, 1, 128, 128), dtype=dtype, bias=dtype, precision=None)
    inputs = case.inputs()
    inputs["x"][1, 2, 3, 4] = np.nan
    with forced("cudnn fused", passes=0):
        y = run_ours(
            lambda inputs: dataclasses.replace(case, activation="relu").ours(**inputs), inputs
        )
    is_nan = np.isnan(np.float32(y))
    assert is_nan[1, 2, 3].all() and is_nan.sum() == 128


@pytest.mark.gpu
def test_a_plan_chosen_without_memory_is_chosen_again():
    case = Conv((32, 31, 33, 256), (1, 1, 256, 256), dtype="bfloat16")
    function, known = jax.jit(case.ours), native.module.conv_plan_count()

    def tuned_after_a_call():
        function(**case.inputs()).block_until_ready()
        return [bool(timings) for _, _, timings, _ in native.module.conv_plans(known)]

    native.module.withhold_memory(True)
    try:
        assert tuned_after_a_call() == [False]
        time.sleep(1.1)  # The cache looks for memory once a second.
        assert tuned_after_a_call() == [False]
    finally:
        native.module.withhold_memory(False)
    for _ in range(2):
        time.sleep(1.1)
        assert tuned_after_a_call() == [False, True]


def test_wider_result():
    case = Conv((2, 9, 4), (3, 4, 8), dtype="bfloat16", result_dtype="float32", precision=None)
    results = case.check()
    assert_accurate({"y": results["y"]}, {"y": case.exact(**case.inputs())[0]})
    assert results["x"].dtype == results["w"].dtype == jnp.bfloat16


def test_precision_is_honoured():
    case = Conv((4, 16, 16, 64), (3, 3, 64, 64), precision=None)
    inputs = case.inputs()
    exact = case.exact(**inputs)[0]

    def error():
        return np.abs(wide(run_ours(lambda inputs: case.ours(**inputs), inputs)) - exact).max()

    default = error()
    assert (1e-5 if ON_GPU else 0) < default < 5e-3
    with jax.default_matmul_precision("highest"):
        assert error() < 1e-5


ONE_CHANNEL = {
    "stencil": Conv((2, 40, 40, 1), (3, 3, 1, 1)),
    "stem": Conv((4, 28, 28, 1), (5, 5, 1, 32), bias="float32"),
    "waveform": Conv((2, 4000, 1), (10, 1, 64), 5),
    "patches": Conv((4, 32, 32, 1), (4, 4, 1, 96), 4),
    "transposed": Conv((2, 9, 9, 1), (4, 4, 1, 24), padding=((2, 2), (2, 2)), lhs_dilation=2),
    "short-sums": Conv(
        (2, 10, 1, 1, 1), (3, 2, 3, 1, 21), (2, 3, 2), layout=("NCDHW", "OIDHW", "NCDHW")
    ),
}


@pytest.mark.parametrize("name", ONE_CHANNEL)
def test_a_small_window_over_one_channel_is_not_rounded_to_tf32(name):
    case = dataclasses.replace(ONE_CHANNEL[name], precision=None)
    inputs = case.inputs()
    y, pullback = case.exact(**inputs)
    dy, function = normal(9, y.shape), with_gradients(case.ours, tuple(inputs))
    assert_accurate(run_ours(function, inputs, dy), {"y": y, **pullback(dy)})
    with jaxconv.options(implementation="native"):
        text = lower_for_cuda(function, inputs, dy).as_text()
    assert "tf32 = 0" in text
    assert "tf32 = 1" not in text


@pytest.mark.gpu
@pytest.mark.parametrize("input_gradient", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_two_wide_stacked_convs(dtype, input_gradient):
    case = Conv(
        (32, 128, 1536),
        (3, 1536, 1536),
        padding=((1, 1),),
        dtype=dtype,
        precision=None,
        layout=("NCW", "OIW", "NCW"),
    )
    x, first = case.inputs().values()
    second, dy = normal(5, case.w, dtype, 0.015), normal(6, case.x, dtype)
    function = with_gradients(
        lambda x, first, second: case.ours(case.ours(x, first), second),
        ("x", "first", "second")[not input_gradient :],
    )
    inputs = {"x": x, "first": first, "second": second}
    ours = run_ours(function, inputs, dy)

    hidden, first_pullback = case.exact(x=x, w=first)
    y, second_pullback = case.exact(x=hidden, w=second)
    late = second_pullback(dy)
    early = first_pullback(late["x"])
    exact = {"y": y, "x": early["x"], "first": early["w"], "second": late["w"]}
    assert ("x" in ours) == input_gradient
    assert_accurate(ours, exact, rounding=2.0**-10)


@pytest.mark.parametrize(
    "case",
    [
        Conv((0, 8, 8, 4), (3, 3, 2, 6), bias="float32"),
        Conv((2, 2, 2, 3), (3, 3, 3, 4), padding="VALID", bias="float32"),
        Conv((2, 0, 4), (1, 4, 3), padding=((1, 1),), bias="float32"),
    ],
    ids=["batch", "result", "input"],
)
def test_empty_arrays(case):
    inputs = case.inputs()
    y, pullback = case.exact(**inputs)
    dy = normal(3, y.shape)
    with jaxconv.options(implementation="native"):
        ours = with_gradients(case.ours, inputs)(inputs, dy)
    assert_accurate(ours, {"y": y, **pullback(dy)})
    assert not ours["w"].any()


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(
    "case",
    [
        Conv((2, 41, 136), (20, 136, 32), padding=((6, 19),), precision=None),
        Conv((2, 255, 3), (7, 3, 64), padding=((4, 6),), dtype="float16"),
        Conv((2, 10, 5, 8), (4, 4, 8, 8), padding=((4, 4), (4, 2)), rhs_dilation=(2, 3)),
    ],
    ids=["1d", "thin", "dilated"],
)
def test_cudnn_plans_that_get_uneven_padding_wrong_are_rejected(case, rank):
    with forced("cudnn", rank, passes=0):
        case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(3))
def test_cudnn_plans_that_mix_groups_are_rejected(rank):
    case = Conv((2, 16, 24, 64), (3, 3, 4, 64), precision=None)
    inputs = case.inputs()
    inputs["x"][..., 5] = np.nan
    with forced("cudnn", rank, passes=0):
        y = np.array(run_ours(lambda inputs: case.ours(**inputs), inputs))
    assert np.isnan(y[..., 4:8]).all() and np.isfinite(np.delete(y, range(4, 8), -1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("group", range(2))
def test_cudnn_plans_that_mix_two_groups_one_way_are_rejected(group, rank):
    case = Conv((2, 321, 48), (20, 24, 48), 1, ((8, 19),), dtype="bfloat16", bias="bfloat16")
    inputs = case.inputs()
    inputs["x"][0, 212, 24 * group : 24 * group + 24] = np.inf
    with forced("cudnn", rank, passes=0):
        y = np.float32(run_ours(lambda inputs: case.ours(**inputs), inputs)).reshape(2, -1, 2, 24)
    assert not np.isfinite(y[0, 210, group]).any() and np.isfinite(y[:, :, 1 - group]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(3))
def test_cudnn_plans_that_saturate_float16_are_rejected(rank):
    case = Conv((2, 154, 12), (20, 12, 128), 2, ((17, 19),), dtype="float16", precision=None)
    inputs = case.inputs()
    inputs["x"][0, 43, 4] = -np.inf
    with forced("cudnn", rank, passes=0):
        y = np.array(run_ours(lambda inputs: case.ours(**inputs), inputs))
    assert not np.isfinite(y[0, 21:31]).any() and np.isfinite(y[1]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("rank", range(6))
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3), (2, 3, 2)], ids=str)
def test_cudnn_plans_that_truncate_float32_are_rejected(kernel, rank):
    case = Conv((2, *[6] * len(kernel), 32), (*kernel, 32, 64), precision=None)
    below_one = lambda shape: np.full(shape, np.nextafter(np.float32(1), 0))
    inputs = {"x": below_one(case.x), "w": below_one(case.w)}
    exact, pullback = case.exact(**inputs)
    dy = below_one(exact.shape)
    with forced("cudnn", rank, passes=0):
        ours = run_ours(with_gradients(case.ours, inputs), inputs, dy)
    for name in "yxw":
        np.testing.assert_allclose(ours[name], ({"y": exact} | pullback(dy))[name], rtol=2**-14)


def test_batch_groups():
    inputs, dy = {"x": normal(0, (6, 4, 9)), "w": normal(1, (9, 4, 3))}, normal(2, (2, 9, 9))

    def through(module):
        conv = lambda x, w: module.conv_general_dilated(
            x, w, (1,), "SAME", batch_group_count=3, precision="highest"
        )
        return with_gradients(conv, inputs)

    assert_accurate(run_ours(through(jaxconv), inputs, dy), run_plain(through(jax.lax), inputs, dy))


@pytest.mark.parametrize("option", [{"deterministic": True}, {"autotune": False}], ids=str)
def test_untuned_plans_are_right_and_repeat(option):
    case = Conv((8, 28, 28, 16), (3, 3, 16, 32), bias="float32", precision=None)
    with jaxconv.options(**option):
        known = native.module.conv_plan_count()
        first = case.check()
        assert not [timed for _, _, timed, _ in native.module.conv_plans(known) if timed]
        if "deterministic" in option:
            jax.tree.map(np.testing.assert_array_equal, first, case.check())


@pytest.mark.gpu
def test_plans_are_tuned_once_and_replay_in_cuda_graphs():
    case = Conv((16, 96, 96, 24), (3, 3, 24, 24), dtype="bfloat16", bias="float32")
    inputs = case.inputs()

    def loss(inputs):
        x = inputs["x"]
        for _ in range(3):
            x = jaxconv.group_norm(case.ours(**inputs | {"x": x}), num_groups=3, activation="silu")
        return x.astype("float32").sum()

    known = native.module.conv_plan_count()
    graphs = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    with jaxconv.options(implementation="native"):
        captured = jax.jit(jax.grad(loss), compiler_options=graphs)
        replays = [captured(inputs) for _ in range(3)]
        plain = jax.jit(jax.grad(loss), compiler_options={"xla_gpu_enable_command_buffer": ""})(
            inputs
        )
    plans = native.module.conv_plans(known)
    assert len(plans) == 3
    assert all(len(timed) > 1 for _, _, timed, _ in plans)
    for replay in replays:
        assert_accurate(replay, jax.tree.map(lambda a: np.float64(a), plain))


@pytest.mark.parametrize("groups", [1, 8])
def test_hard_swish_at_and_past_its_kinks(groups):
    z = np.float32([-40, -3.5, -3, -1.5, 0, 2.5, 3, 40])
    case = Conv((1, 4, 8), (3, 8 // groups, 8), bias="float32", activation="hard_swish")
    inputs = case.inputs() | {"w": np.zeros(case.w, "float32"), "bias": z}
    ours = run_ours(with_gradients(case.ours, ("bias",)), inputs, np.ones(case.x, "float32"))
    np.testing.assert_allclose(ours["y"][0, 0], [0, 0, 0, -0.375, 0, 2.5 * 5.5 / 6, 3, 40], 1e-6)
    np.testing.assert_allclose(ours["bias"] / 4, [0, 0, 0, 0, 0.5, 4 / 3, 1, 1], atol=1e-6)
