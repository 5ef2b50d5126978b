"""Nearest upsampling before a convolution becomes one transposed convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import BIAS, DEPTHWISE, W, X, assert_close, check, conv
from helpers.support import lower_for_cuda, normal, run_ours, run_plain
from jax import lax

import jaxconv
from jaxconv._graph.passes import upsampling

pytestmark = pytest.mark.optimised


def resize(x, *sizes, method="nearest"):
    return jax.image.resize(x, (len(x), *sizes, x.shape[-1]), method)


def spread(x, *shape):
    return jnp.broadcast_to(x[:, :, None, :, None], shape)


def keras_layer(x):
    return pytest.importorskip("keras").layers.UpSampling2D((2, 3))(x)


UPSAMPLINGS = {
    "resize": lambda x: resize(x, 12, 12),
    "resize-unevenly": lambda x: resize(x, 6, 18),
    "resize-twice": lambda x: resize(resize(x, 12, 6), 24, 12),
    "repeat": lambda x: x.repeat(2, 1).repeat(3, 2),
    "broadcast": lambda x: spread(x, 4, 6, 2, 6, 2, 8).reshape(4, 12, 12, 8),
    "tile": lambda x: jnp.tile(x[:, :, None], (1, 1, 2, 1, 1)).reshape(4, 12, 6, 8),
    "keras": keras_layer,
    "one-position": lambda x: resize(x[:, :1, :1], 2, 2),
    "channels-first": lambda x: x.transpose(0, 3, 1, 2).repeat(2, 2).transpose(0, 2, 3, 1),
    "then-a-pad": lambda x: jnp.pad(resize(x, 12, 12), [(0, 0), (2, 0), (0, 1), (0, 0)]),
    "mapped": jax.vmap(lambda x: jax.image.resize(x, (12, 12, 8), "nearest")),
}
NEAR_MISSES = {
    "bilinear": lambda x: resize(x, 12, 12, method="bilinear"),
    "fractional": lambda x: resize(x, 9, 9),
    "smaller": lambda x: resize(x, 3, 3),
    "whole-copies": lambda x: jnp.broadcast_to(x[:, None], (4, 2, 6, 6, 8)).reshape(4, 12, 6, 8),
    "tiled": lambda x: jnp.tile(x, (1, 2, 1, 1)),
    "of-the-batch": lambda x: x.repeat(2, 0),
    "of-the-channels": lambda x: x[..., :4].repeat(2, 3),
    "copies-in-other-rows": lambda x: spread(x, 4, 6, 2, 6, 1, 8).reshape(4, 6, 12, 8),
    "shifted-indices": lambda x: x[:, jnp.floor((jnp.arange(10.0) + 1) / 2).astype(int)],
    "reflected": lambda x: jnp.pad(resize(x, 12, 12), [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect"),
    "rounded": lambda x: resize(x, 12, 12).astype("bfloat16").astype("float32"),
}


def is_fused(function, *args, **keywords):
    (record,) = check(function, *args, **keywords)
    return "upsampling" in record.fused


@pytest.mark.parametrize("name", UPSAMPLINGS | NEAR_MISSES)
def test_spellings(name):
    upsample = (UPSAMPLINGS | NEAR_MISSES)[name]
    function = lambda x, w, b: jax.nn.silu(conv(upsample(x), w) + b)
    tolerance = 0.01 if name == "rounded" else 3e-5
    assert is_fused(function, X, W, BIAS, tolerance=tolerance) == (name in UPSAMPLINGS)


@pytest.mark.parametrize("padding", ["VALID", ((0, 2), (1, 0))], ids=str)
@pytest.mark.parametrize("w", [W[:1, :1], W[:2], DEPTHWISE], ids=["1x1", "2x3", "depthwise"])
def test_windows(w, padding):
    assert is_fused(lambda x, w: conv(resize(x, 12, 18), w, padding), X, w)


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks(rank):
    def function(x, w):
        large = jax.image.resize(x, (2, 4, *[6] * rank), "nearest")
        return lax.conv(large, w, (1,) * rank, "SAME", "highest")

    assert is_fused(function, normal(0, (2, 4, *[3] * rank)), normal(1, (5, 4, *[3] * rank)))


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_taps_are_summed_only_before_any_rounding_and_without_a_gradient(dtype, stored):
    function = lambda x, w: conv(resize(x, 12, 12), w.astype(dtype))
    x, w = X.astype(jnp.dtype(dtype)), W.astype(jnp.dtype(stored))
    for own, arrays in ((lambda x: function(x, jnp.asarray(w)), (x,)), (function, (x, w))):
        (record,) = check(own, *arrays, tolerance=0.02)
        assert "upsampling" in record.fused
        assert record.shapes[1][:2] == (3, 3)
        with jaxconv.options(implementation="native"):
            (record,) = jaxconv.explain(jax.jit(jaxconv.accelerate(own)))(*arrays)
        assert record.shapes[1][:2] == ((4, 4) if stored == "float32" else (3, 3))


@pytest.mark.parametrize("implementation", ["native", "auto"])
def test_the_summed_taps_gradient_is_not_rounded(implementation, monkeypatch):
    """Under "auto", a CPU has no engine for it."""
    monkeypatch.setattr(upsampling, "_pays", lambda *_: True)
    x, dy = X.astype(jnp.bfloat16), normal(7, (4, 12, 12, 8), "bfloat16")
    function = lambda x, w: conv(resize(x, 12, 12), w.astype(x.dtype))
    gradient = jax.jit(lambda f, x, dy: jax.vjp(lambda w: f(x, w), W)[1](dy), static_argnums=0)
    with jaxconv.options(implementation=implementation):
        ours = gradient(jaxconv.accelerate(function), x, dy)
    assert_close(ours, gradient(function, np.float32(x), np.float32(dy)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("factors", "size"), [((2, 2), 3), ((3, 2), 5), ((1, 4), 2)], ids=str)
def test_summed_taps_make_no_pattern_of_a_constant(factors, size, dtype):
    x, w = jnp.ones((1, 6, 6, 1), dtype), normal(0, (size, size, 1, 256))
    function = lambda x, w: conv(
        x.repeat(factors[0], 1).repeat(factors[1], 2), w.astype(dtype), "VALID"
    )
    with jaxconv.options(implementation="native"):
        (record,) = jaxconv.explain(jax.jit(jaxconv.accelerate(function)))(x, w)
    assert record.shapes[1][1] == size + factors[1] - 1
    y = np.float32(run_ours(jaxconv.accelerate(function), x, w))
    assert (np.ptp(y, (0, 1, 2)) > 0).mean() < 0.02


@pytest.mark.parametrize("value", [0, 0.3, 1e-38, 3e37, np.inf])
def test_summed_taps_of_a_kernel_with_one_weight(value):
    x, w = abs(X).astype(jnp.bfloat16) / 8, jnp.zeros(W.shape).at[1, 1, 0, 0].set(value)
    function = lambda x, w: conv(resize(x, 12, 12), w.astype(x.dtype))
    ours, stock = run_ours(jaxconv.accelerate(function), x, w), run_plain(function, x, w)
    np.testing.assert_allclose(np.float32(ours), np.float32(stock), rtol=0, atol=1e-37)


def test_summed_taps_can_be_transposed_and_mapped():
    x, dy = X.astype(jnp.bfloat16), normal(7, (4, 12, 12, 8), "bfloat16")
    function = lambda w: conv(resize(x, 12, 12), w.astype(x.dtype))

    def results(f):
        return jax.linear_transpose(f, W)(dy), jax.vmap(f)(jnp.stack([W, -W]))

    with jaxconv.options(implementation="native"):
        assert_close(results(jaxconv.accelerate(function)), results(function), 0.02)


@pytest.mark.parametrize(("precision", "taps"), [("default", 3), ("highest", 4)])
def test_taps_are_not_summed_before_tf32_rounds_them(precision, taps):
    numbers = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "precision": precision}
    function = lambda x, w: lax.conv_general_dilated(
        resize(x, 12, 12), w, (1, 1), "SAME", **numbers
    )
    with jaxconv.options(implementation="native"):
        (record,) = jaxconv.explain(jax.jit(jaxconv.accelerate(function)))(X, W)
    assert record.fused == ("upsampling",) and record.shapes[1][0] == taps


def test_a_second_use_keeps_the_large_tensor():
    assert not is_fused(lambda x, w: (lambda u: conv(u, w) * u)(resize(x, 12, 12)), X, W)


@pytest.mark.parametrize("name", UPSAMPLINGS)
def test_a_dilated_window_gathers_the_repeats(name):
    assert is_fused(lambda x, w: conv(UPSAMPLINGS[name](x), w, rhs_dilation=(2, 2)), X, W)


@pytest.mark.cuda_build
def test_auto_rewrites_only_what_gains():
    def fused(size, platform):
        x, w = normal(0, (1, size, size, 512), "bfloat16"), jnp.ones((3, 3, 512, 512))
        function = jaxconv.accelerate(
            lambda x, w: conv(resize(x, 2 * size, 2 * size), w.astype(x.dtype))
        )
        (record,) = jaxconv.explain(function, platform)(x, w)
        return record.fused, record.shapes[1][0]

    assert fused(64, "cuda") == (("upsampling",), 4) and fused(2, "cuda") == (("upsampling",), 3)
    assert fused(64, "cpu") == ((), 3)


@pytest.mark.cuda_build
def test_the_large_input_never_exists():
    loss = jaxconv.accelerate(lambda x, w: jnp.sin(conv(resize(x, 12, 12), w[..., :5])).sum())
    with jaxconv.options(implementation="native"):
        text = lower_for_cuda(jax.grad(loss, 1), X, W).as_text()
    assert "4x12x12x5xf32" in text and "4x12x12x8xf32" not in text


@pytest.mark.cuda_build
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["resize-unevenly", "resize-twice", "fractional"])
def test_what_is_not_folded_is_broadcast(name, dtype, monkeypatch):
    upsample = (UPSAMPLINGS | NEAR_MISSES)[name]
    function = lambda x, w: upsample(conv(x, w).astype(dtype))
    loss = lambda x, w: jnp.sin(function(x, w)).sum()
    monkeypatch.setattr(upsampling.costs, "are_known", lambda: True)
    jax.clear_caches()
    text = str(jax.make_jaxpr(jax.grad(jaxconv.accelerate(loss)))(X, W))
    assert ("gather" in text) == ("scatter" in text) == (name == "fractional")
    check(function, X, W, tolerance=0.02 if dtype == "bfloat16" else 3e-5)


def test_more_repeats_than_a_call_takes_are_copied():
    function = lambda x, w: conv(x.repeat(1025, 2), w)
    (record,) = check(function, X[:1, :2, :2], W, tolerance=1e-3)
    assert "upsampling" not in record.fused
