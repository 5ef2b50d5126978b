"""An inference or frozen batch norm behind a convolution goes into its kernel and its bias."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerated import BIAS, DEPTHWISE, W, X, check, conv
from flax import linen
from jax.nn import relu
from support import custom_calls, lower_for_cuda, normal

import jaxconv
from jaxconv._core.notes import Inquiry, explaining

pytestmark = pytest.mark.host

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


@pytest.mark.parametrize("name", SCALINGS | NEAR_MISSES)
def test_spellings(name):
    scale = (SCALINGS | NEAR_MISSES)[name]
    function = lambda x, w, b: relu(scale(conv(x, w) + b))
    (record,) = check(function, X, W, BIAS, tolerance=0.01 if name == "rounded" else 3e-5)
    assert (record.fused == ("scale", "bias", "relu")) == (name in SCALINGS)
    assert ("scale" in record.fused) == (name in SCALINGS)


def block(x, w, gamma):
    return relu(with_linen(conv(x, w.astype(x.dtype)), gamma) + x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_trained_scale(dtype):
    function = lambda x, w, gamma: jax.nn.silu(with_linen(conv(x, w.astype(dtype)), gamma))
    tolerance = 3e-5 if dtype == "float32" else 0.03
    (record,) = check(function, X.astype(jnp.dtype(dtype)), W, GAMMA, tolerance=tolerance)
    assert ("scale" in record.fused) == (dtype != "float16")


def test_upsampled_and_transposed_convolutions():
    (record,) = check(lambda x, w: with_linen(conv(x.repeat(2, 1), w)), X, W)
    assert record.fused[:2] == ("upsampling", "scale")
    transposed = lambda x, w: jax.lax.conv_transpose(x, w, (2, 2), "SAME", precision="highest")
    assert "scale" in check(lambda x, w: with_linen(transposed(x, w)), X, W)[0].fused


def test_a_scale_that_alone_is_trained_costs_no_kernel_gradient():
    (record,) = check(lambda x, gamma: block(x, W, gamma), X, GAMMA)
    assert record.fused == () and record.gradients == ("x",)


def test_a_depthwise_convolution_folds_only_without_gradients():
    function = lambda x, w: jax.nn.relu6(with_linen(conv(x, w)))
    assert check(function, X, DEPTHWISE)[0].fused == ()
    with jaxconv.options(implementation="native"):
        ours = jaxconv.accelerate(function)
        assert jaxconv.explain(ours)(X, DEPTHWISE)[0].fused == ("scale", "bias", "relu6")
        np.testing.assert_allclose(ours(X, DEPTHWISE), function(X, DEPTHWISE), atol=1e-5)


def test_the_kernel_is_rounded_once():
    x, w = np.ones((1, 1, 1, 1), jnp.bfloat16), np.full((1, 1, 1, 1), 1.5, jnp.bfloat16)
    factor = 1 + 2.0**-8  # which is 1 in bfloat16
    function = lambda x, w: (conv(x, w).astype("float32") * factor * factor).astype(x.dtype)
    with jaxconv.options(implementation="native"):
        assert jaxconv.accelerate(function)(x, w).item() == 1.515625


@pytest.mark.cuda_build
def test_a_block_is_one_call_on_a_gpu():
    x, w = normal(0, (8, 16, 16, 128), "bfloat16"), normal(1, (1, 1, 128, 128), "bfloat16")
    scale = normal(2, (128,), "bfloat16")
    function = jaxconv.accelerate(lambda x, w, s: relu(conv(x, w) * s - s + x))
    with explaining(Inquiry("cuda")):
        lowered = lower_for_cuda(function, x, w, scale)
    assert custom_calls(lowered) == [("conv_forward", ["x", "w", "bias", "residual"], ["y"])]
    assert "maximum" not in lowered.as_text()


@pytest.mark.cuda_build
def test_auto_folds_only_what_gains():
    def folds(function, x=X, platform="cuda"):
        (record,) = jaxconv.explain(jaxconv.accelerate(function), platform)(jnp.asarray(x))
        return "scale" in record.fused

    plain = lambda x: relu(conv(x, W) * GAMMA)
    assert folds(plain) and not folds(plain, platform="cpu")
    assert not folds(plain, X[:1, :2])  # The kernel is larger than the result.
    assert not folds(lambda x: jnp.tanh(conv(x, W) * GAMMA))
    assert not folds(lambda x: relu(conv(x, W) * x.mean((0, 1, 2))))
