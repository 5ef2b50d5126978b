"""An inference or frozen batch norm behind a convolution goes into its epilogue."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import oracle
from helpers.accelerated import BIAS, DEPTHWISE, W, X, assert_close, check, conv
from helpers.cases import Conv
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import (
    ON_GPU,
    assert_accurate,
    custom_calls,
    forced,
    lower_for_cuda,
    normal,
    run_ours,
    run_plain,
)
from jax.nn import relu

import jaxconv
from jaxconv._conv.api import convolve
from jaxconv._core.notes import Inquiry, explaining
from jaxconv._core.options import current_options

NUMBERS = "NHWC", "HWIO", "NHWC"
MEAN, VARIANCE, GAMMA = normal(5, (8,)), 1 + normal(6, (8,)) ** 2, normal(7, (8,))


def with_linen(y, gamma=GAMMA):
    variables = {
        "params": {"scale": gamma, "bias": BIAS},
        "batch_stats": {"mean": MEAN, "var": VARIANCE},
    }
    return linen.BatchNorm(use_running_average=True, dtype=y.dtype).apply(variables, y)


def with_keras(y):
    return pytest.importorskip("keras").ops.batch_normalization(y, MEAN, VARIANCE, -1, BIAS, GAMMA)


def with_haiku(y):
    model = hk.transform_with_state(lambda y, trains: hk.BatchNorm(True, True, 0.9)(y, trains))
    with jax.ensure_compile_time_eval():
        variables = jax.tree.map(lambda a: a + 2, model.init(jax.random.key(0), X, True))
    return model.apply(*variables, None, y, False)[0]


def with_equinox(y):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="ema", inference=True)
    state = state.set(layer.ema_state_index, (jnp.asarray(MEAN), jnp.asarray(VARIANCE)))
    return jax.vmap(lambda y: layer(y.T, state)[0].T)(y)


SCALINGS = {
    "linen": with_linen,
    "keras": with_keras,
    "haiku": with_haiku,
    "equinox": with_equinox,
    "scale-and-shift": lambda y: GAMMA * y + MEAN,
    "number": lambda y: y / 3,
    "zero": lambda y: y * np.float32([0, 1] * 4),
}
NEAR_MISSES = {
    "divisor": lambda y: GAMMA / (y + 20),
    "subtrahend": lambda y: (MEAN - y) * GAMMA,
    "per-position": lambda y: y * GAMMA[:6, None],
    "per-sample": lambda y: y * normal(0, (4, 1, 1, 8)),
    "used-twice": lambda y: y * GAMMA + y**2,
    "behind-an-activation": lambda y: relu(y) * GAMMA,
    "rounded": lambda y: (y.astype("bfloat16") * 2).astype("float32"),
}


def fused(function, *args, tolerance=3e-5):
    """What a forward call takes in. Its values are right, and so are the gradients."""
    args = list(map(jnp.asarray, args))
    check(function, *args, tolerance=tolerance)
    with jaxconv.options(implementation="native"):
        ours = jaxconv.accelerate(function)
        assert_close(jax.jit(ours)(*args), jax.jit(function)(*args), tolerance)
        (record,) = jaxconv.explain(ours)(*args)
    return record.fused


@pytest.mark.host
@pytest.mark.parametrize("name", SCALINGS | NEAR_MISSES)
def test_spellings(name):
    scale = (SCALINGS | NEAR_MISSES)[name]
    function = lambda x, w, b: relu(scale(conv(x, w) + b))
    found = fused(function, X, W, BIAS, tolerance=0.01 if name == "rounded" else 3e-5)
    assert ({"scale", "relu"} <= {*found}) == ("scale" in found) == (name in SCALINGS)


def block(x, w, gamma):
    return relu(with_linen(conv(x, w.astype(x.dtype)), gamma) + x)


@pytest.mark.parametrize(
    "plan",
    [
        "",
        "reference",
        *(
            pytest.param(name, marks=pytest.mark.gpu)
            for name in ("implicit-gemm", "wgmma", "cudnn")
        ),
    ],
)
@pytest.mark.parametrize("channels", [24, 5, 136])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_kernels(dtype, channels, plan):
    x, w = normal(0, (3, 9, 10, 32), dtype), normal(1, (3, 3, 32, channels), dtype, 0.1)
    offset, scale, bias = (normal(seed, (channels,)) for seed in (2, 3, 4))
    skip = normal(5, (3, 9, 10, channels), dtype)
    window = (1, 1), "SAME", None, None, NUMBERS, 1, 1, "highest"

    def function(x, w):
        scaling = {"offset": offset, "scale": scale}
        return convolve(x, w, bias, window, "silu", current_options(), skip, False, scaling)

    # In float16, an audit may reject cuDNN's plan.
    has_plan = (dtype, plan) != ("float16", "cudnn")
    if plan == "wgmma":
        has_plan = ON_HOPPER and dtype != "float32" and channels == 136
    with forced(plan, passes=has_plan), jaxconv.options(implementation="native"):
        lowered = jax.jit(function).lower(x, w)
        y = lowered.compile()(x, w)
    operands = ["x", "w", "offset", "scale", "bias", "residual"]
    assert custom_calls(lowered)[0].operands == operands
    z = (Conv(x.shape, w.shape).exact(x=x, w=w)[0] + offset) * scale + bias
    z += 0 if skip is None else oracle.wide(skip)
    assert_accurate({"y": y}, {"y": z / (1 + np.exp(-z))})


@pytest.mark.parametrize(
    ("size", "stride", "dtype", "kernel"),
    [
        (3, 1, "float32", "scalar"),
        (3, 2, "bfloat16", "scalar"),
        (5, 2, "float16", "scalar"),
        (7, 1, "bfloat16", "tensor"),
    ],
)
def test_the_depthwise_kernels(size, stride, dtype, kernel):
    x, w = normal(0, (3, 19, 20, 40), dtype), normal(1, (size, size, 1, 40), dtype, 0.3)
    offset, scale, bias = (normal(seed, (40,)) for seed in (2, 3, 4))

    @jaxconv.accelerate
    def function(x, w):
        y = jax.lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, NUMBERS, 40)
        return jax.nn.relu6(((y + offset) * scale + bias).astype(dtype))

    with jaxconv.options(implementation="native"):
        (record,) = jaxconv.explain(function)(x, w)
    assert record.fused == ("scale", "bias", "relu6")
    assert record.engines == (f"depthwise-{kernel}" if ON_GPU else "depthwise",)
    z = (Conv(x.shape, w.shape, stride=stride).exact(x=x, w=w)[0] + offset) * scale + bias
    assert_accurate({"y": run_ours(function, x, w)}, {"y": z.clip(0, 6)})


@pytest.mark.host
def test_a_trained_scale_behind_a_depthwise_convolution():
    assert "scale" in fused(lambda x, w, s: relu(with_linen(conv(x, w), s)), X, DEPTHWISE, GAMMA)


@pytest.mark.host
def test_a_float32_bias_is_not_rounded_on_its_way():
    x, w = jnp.zeros(X.shape, "bfloat16"), W.astype(jnp.bfloat16)

    def function(b, mean):
        z = conv(x, w) + b.reshape(1, 1, 1, -1).astype(x.dtype)
        return relu(((z - mean) * GAMMA).astype(x.dtype))

    b = np.full(GAMMA.shape, 257, "float32")  # bfloat16 has 256 and 258
    y = run_ours(jaxconv.accelerate(function), b, b - 1)
    np.testing.assert_array_equal(y[0, 0, 0], relu(GAMMA).astype(x.dtype))


@pytest.mark.host
def test_a_bias_that_is_cancelled_further_on_keeps_its_rounding():
    x, w = jnp.zeros(X.shape, "bfloat16"), W.astype(jnp.bfloat16)

    def function(b):
        z = conv(x, w) + b.astype(x.dtype)
        return relu((z * GAMMA - b.astype(x.dtype) * GAMMA).astype(x.dtype))

    b = np.full(GAMMA.shape, 257, "float32")
    np.testing.assert_allclose(np.float32(run_ours(jaxconv.accelerate(function), b)), 0, atol=1e-4)


@pytest.mark.parametrize("mapped", ["w", "gamma", "both"])
def test_an_ensemble(mapped):
    axes = None, None if mapped == "gamma" else 0, None if mapped == "w" else 0
    arrays = [
        a if axis is None else np.stack([a, -2 * a])
        for a, axis in zip((X, W, GAMMA), axes, strict=True)
    ]
    function = lambda x, w, gamma: relu(with_linen(conv(x, w), gamma))
    ours = run_ours(jax.vmap(jaxconv.accelerate(function), axes), *arrays)
    assert_close(ours, run_plain(jax.vmap(function, axes), *arrays))


@pytest.mark.host
def test_upsampled_transposed_and_strided_convolutions():
    assert fused(lambda x, w: with_linen(conv(x.repeat(2, 1), w)), X, W)[:2] == (
        "upsampling",
        "scale",
    )
    for stride in (2, 4):  # The planner folds the longer one into the channels.
        steps, w = ((stride,) * 2, "SAME"), normal(1, (4, 4, 8, 8), scale=0.1)
        for layer in (jax.lax.conv_transpose, jax.lax.conv_general_dilated):
            numbers = {"dimension_numbers": NUMBERS, "precision": "highest"}
            function = functools.partial(layer, **numbers)
            assert "scale" in fused(lambda x, w, f=function, s=steps: with_linen(f(x, w, *s)), X, w)


@pytest.mark.host
def test_a_scale_that_alone_is_trained_costs_no_kernel_gradient():
    (record,) = check(lambda x, gamma: block(x, W, gamma), X, GAMMA)
    assert record.fused == () and record.gradients == ("x",)


@pytest.mark.host
def test_it_can_be_transposed():
    function = lambda x: conv(x, W) * GAMMA
    with jaxconv.options(implementation="native"):
        ours = jax.linear_transpose(jaxconv.accelerate(function), X)(X)
    assert_close(ours, jax.linear_transpose(function, X)(X))


@pytest.mark.host
def test_what_is_left_to_xla():
    # The engines round before the residual, which stock does not do here.
    wide = lambda x, w: (conv(x, w) * GAMMA + x).astype(x.dtype)
    assert fused(wide, X.astype(jnp.bfloat16), W.astype(jnp.bfloat16), tolerance=0.02) == ()


@pytest.mark.host
@pytest.mark.cuda_build
def test_a_block_is_one_call_on_a_gpu():
    x, w = normal(0, (8, 16, 16, 128), "bfloat16"), normal(1, (1, 1, 128, 128), "bfloat16")
    scale = normal(2, (128,), "bfloat16")
    function = jaxconv.accelerate(lambda x, w, s: relu(conv(x, w) * s - s + x))
    with explaining(Inquiry("cuda")):
        lowered = lower_for_cuda(function, x, w, scale)
    assert custom_calls(lowered) == [
        ("conv_forward", ["x", "w", "scale", "bias", "residual"], ["y"])
    ]
    assert "maximum" not in lowered.as_text()


@pytest.mark.host
@pytest.mark.cuda_build
def test_auto_fuses_only_what_gains():
    def fuses(activation, channels=8):
        function = jaxconv.accelerate(lambda x, w, s: activation(conv(x, w) * s))
        shapes = (8, 16, 16, channels), (3, 3, channels, channels), (channels,)
        types = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
        return "scale" in jaxconv.explain(function, "cuda")(*types)[0].fused

    assert fuses(relu) and not fuses(jnp.floor) and fuses(relu, 512)
