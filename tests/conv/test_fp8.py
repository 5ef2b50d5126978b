"""The numbers that FP8 gives: on Hopper its kernels', and on a CPU the reference's."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fp8, problems
from helpers.geometries.wgmma import FP8_CASES, HOSTILE, ON_HOPPER, fp8_case_of, hostile
from helpers.neighbours import always
from helpers.oracle import wide
from helpers.simulated_fp8 import simulated_fp8
from helpers.support import DTYPES, ON_GPU, custom_calls, forced, normal, run_ours, with_gradients

import jaxconv

pytestmark = pytest.mark.skipif(ON_GPU and not ON_HOPPER, reason="needs Hopper or a CPU")


def operands_of(case):
    inputs = case.inputs()
    return inputs, normal(5, case.exact(**inputs)[0].shape, case.dtype)


def in_fp8(function, *args, passes=2):
    with jaxconv.options(fp8=True), forced(f"{'wgmma' if ON_GPU else 'reference'} fp8", 0, passes):
        return run_ours(function, *args)


def results_of(case, inputs, dy, wanted=("x",)):
    return in_fp8(with_gradients(case.ours, wanted), inputs, dy)


def check(case, inputs, dy, wanted=("x",), signs="mixed signs"):
    results = results_of(case, inputs, dy, wanted)
    fp8.assert_as_rounded(case, inputs, dy, results, ON_GPU * fp8.HOPPERS_SUMS[signs])
    return results


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FP8_CASES)
def test_geometries(name, dtype):
    case = fp8_case_of(name, dtype)
    check(case, *operands_of(case))


def is_testable(case):
    """It is small enough for a CPU, and both passes are wide."""
    if case.lhs_dilation != 1 or math.prod(case.x[:-1] + case.w) > 1e8:
        return False
    inputs, dy = operands_of(case)
    with jaxconv.options(implementation="native", fp8=True):
        records = jaxconv.explain(with_gradients(case.ours, ("x",)))(inputs, dy)
    return [record.fp8 for record in records] == [("y", "dx")]


@pytest.mark.parametrize("seed", range(40 if ON_GPU else 6))
def test_drawn_layers(seed):
    rng = np.random.default_rng(seed)
    draw = lambda: dataclasses.replace(problems.draw_for_fp8(rng), bias=None, activation=None)
    case = next(filter(is_testable, iter(draw, None)))
    check(case, *operands_of(case))


def test_an_epilogue_and_the_other_gradients_are_not_rounded():
    case = fp8_case_of("3x3", "float32", bias="float32", residual=True)
    check(case, *operands_of(case), ("x", "w", "bias", "residual"))


def test_it_costs_about_four_per_cent():
    case = fp8_case_of("3x3")
    inputs, dy = operands_of(case)
    (y, pullback), ours = case.exact(**inputs), results_of(case, inputs, dy)
    for found, exact in ((ours["y"], y), (ours["x"], pullback(dy)["x"])):
        assert 0.03 < np.linalg.norm(wide(found) - exact) / np.linalg.norm(exact) < 0.04


@pytest.mark.parametrize("kind", HOSTILE)
def test_scales_follow_the_data(kind):
    case = fp8_case_of("3x3", "float32")
    inputs, dy = operands_of(case)
    x, w, dy = hostile(kind, *inputs.values(), dy)
    check(case, {"x": x, "w": w}, dy)


def test_a_sample_does_not_depend_on_the_others():
    case = fp8_case_of("3x3")
    inputs, dy = operands_of(case)
    before = results_of(case, inputs, dy)
    for array in (inputs["x"], dy):
        array[0] *= array.dtype.type(1e20)
        array[2, 0, 0, 0] = np.inf
    for name, value in results_of(case, inputs, dy).items():
        np.testing.assert_array_equal(value[1], before[name][1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("large", ["x", "w"])
def test_the_largest_finite_values_do_not_overflow(large, dtype):
    case = fp8_case_of("3x3", dtype)
    (inputs, dy), types = operands_of(case), jnp.finfo(dtype)
    small = types.dtype.type(float(types.max) ** -0.5)
    inputs["w" if large == "x" else "x"] *= small
    inputs[large][1, 2, 3, 4] = -types.max
    # Behind one product that outweighs the rest, the sum keeps its sign and so does what it loses.
    results = check(case, inputs, dy if large == "x" else dy * small, signs="one sign")
    assert all(np.isfinite(wide(value)).all() for value in results.values())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("spoilt", ["x", "dy"])
def test_a_non_finite_value_reaches_its_own_results_and_no_scale(spoilt, value):
    case = fp8_case_of("3x3")
    inputs, dy = operands_of(case)
    (inputs | {"dy": dy})[spoilt][1, 3, 4, 5] = value
    reached = wide(check(case, inputs, dy)["y" if spoilt == "x" else "x"])
    assert np.isnan(reached).sum() == 9 * 128


def test_zeros_stay_zeros():
    case = fp8_case_of("3x3")
    inputs, dy = operands_of(case)
    inputs["x"][1], inputs["w"][..., 7] = 0, 0
    y = wide(check(case, inputs, dy)["y"])
    assert not y[1].any() and not y[..., 7].any()


def test_a_long_sum_of_one_sign_keeps_growing():
    case = fp8_case_of("3x3", "float32", x=(1, 3, 4, 4, 512), w=(3, 3, 3, 512, 64))
    check(case, *jax.tree.map(np.abs, operands_of(case)), signs="one sign")


def test_each_member_of_an_ensemble_has_its_own_scales():
    case = fp8_case_of("3x3", x=(1, 5, 6, 128))
    inputs, dy = operands_of(case)
    members = [{n: a * a.dtype.type(size) for n, a in inputs.items()} for size in (1e-9, 3, 1e9)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *members)
    results = in_fp8(jax.vmap(with_gradients(case.ours, ("x",)), (0, None)), stacked, dy)
    for index, member in enumerate(members):
        own = {name: value[index] for name, value in results.items()}
        fp8.assert_as_rounded(case, member, dy, own, ON_GPU * fp8.HOPPERS_SUMS["mixed signs"])


def test_a_float32_kernel_is_first_cast_as_the_model_says():
    case = fp8_case_of("3x3")
    (inputs, dy), w = operands_of(case), normal(1, case.w)
    model = jaxconv.accelerate(lambda x, w: case.plain(x, w.astype(x.dtype)))
    results = in_fp8(with_gradients(model, ("x",)), inputs | {"w": w}, dy)
    inputs["w"] = w.astype(case.dtype)
    fp8.assert_as_rounded(case, inputs, dy, results, ON_GPU * fp8.HOPPERS_SUMS["mixed signs"])


def test_channels_first():
    case = fp8_case_of("3x3", layout=("NCHW", "OIHW", "NCHW"))
    check(case, *operands_of(case))


@pytest.mark.skipif(ON_GPU, reason="only a CPU simulates")
@pytest.mark.parametrize("name", ["3x3", "transposed"])
def test_the_simulation_behind_the_published_figures_rounds_alike(name):
    case = fp8_case_of(name, "float32")
    inputs, dy = operands_of(case)
    inputs["x"][0, 0, 0, 0] = 3e4  # so that the rest is subnormal
    with simulated_fp8():
        results = jax.jit(with_gradients(case.ours, ("x", "w")))(inputs, dy)
    fp8.assert_as_rounded(case, inputs, dy, results, 1e-5)


@pytest.mark.parametrize("kind", ["group", "batch"])
@pytest.mark.parametrize("data", ["usual", "spike", "tiny", "infinity"])
def test_a_norm_before_gives_the_scales(kind, data):
    """A lone spike reaches the bound. The others stay as accurate as with a measured scale."""
    x, w = normal(0, (2, 9, 10, 128)), normal(1, (3, 3, 128, 128), scale=0.03)
    x[0, 4, 4, 4] = {"spike": 1e5, "infinity": np.inf}.get(data, 0)
    x *= np.float32(1e-15 if data == "tiny" else 1)

    def layer(x, w):
        h = jaxconv.group_norm(x, num_groups=128) if kind == "group" else jaxconv.batch_norm(x)[0]
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(jax.nn.silu(h), w, (1, 1), "SAME", None, None, numbers)

    def run(readers):
        with always(False, readers), jaxconv.options(implementation="native", fp8=True):
            lowered = jax.jit(jaxconv.accelerate(layer)).lower(x, w)
            assert any("largest" in call.operands for call in custom_calls(lowered)) == readers
            return np.float64(lowered.compile()(x, w))

    exact = np.float64(jax.jit(layer)(x, w))
    bounded, measured = run(True), run(False)
    np.testing.assert_array_equal(np.isnan(bounded), np.isnan(exact))
    errors = [np.nan_to_num(y - exact) for y in (bounded, measured)]
    assert np.linalg.norm(errors[0]) <= 1.05 * np.linalg.norm(errors[1])
    assert np.abs(errors[0]).max() <= 1.5 * np.abs(errors[1]).max()
