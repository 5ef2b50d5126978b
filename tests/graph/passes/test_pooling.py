"""Under `accelerate`, max and average pooling run on jaxconv's kernels."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox import nn as eqx
from flax import linen
from helpers.accelerated import BIAS, W, X, assert_close, check, conv, with_pullback
from helpers.geometries.pooling import KERNELS
from helpers.support import custom_calls, lower_for_cuda, normal, run_ours, run_plain
from jax import lax

import jaxconv
from jaxconv._core import native
from jaxconv._core.notes import Inquiry, explaining


@pytest.mark.parametrize("reduction", ["max", "sum", "mean"])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels(name, reduction):
    KERNELS[name].reduced_by(reduction).check(with_plain=False)


def window_sum(x, window=(1, 3, 3, 1), padding="SAME", **keywords):
    return lax.reduce_window(x, 0.0, lax.add, window, (1, 2, 2, 1), padding, **keywords)


def keras_layer(name, *arguments):
    return lambda x: getattr(pytest.importorskip("keras").layers, name)(*arguments)(x)


def channels_first(layer):
    return lambda x: jax.vmap(layer)(x.transpose(0, 3, 1, 2))


SPELLINGS = {
    "linen-max": lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"),
    "linen-average": lambda x: linen.avg_pool(x, (2, 2), (2, 2)),
    "linen-mean": lambda x: linen.avg_pool(x, (3, 2), (2, 1), "SAME", count_include_pad=False),
    "linen-one-picture": lambda x: linen.max_pool(x[0], (2, 2)),
    "haiku-mean": lambda x: hk.avg_pool(x, (3, 3, 1), (2, 2, 1), "SAME"),
    "keras-max": keras_layer("MaxPooling2D", 3, 2, "same"),
    "keras-mean": keras_layer("AveragePooling2D", 3, 2, "same"),
    "equinox-max": channels_first(eqx.MaxPool2d(3, 2, 1)),
    "equinox-average": channels_first(eqx.AvgPool2d(2, 2)),
    "reshape-max": lambda x: x.reshape(4, 3, 2, 3, 2, 8).max((2, 4)),
    "reshape-max-of-rows": lambda x: x.reshape(4, 2, 3, 6, 8).max(2),
    "reshape-max-channels-first": lambda x: x.swapaxes(1, 3).reshape(4, 8, 3, 2, 2, 3).max((3, 5)),
    "sum": window_sum,
    "other-counts": lambda x: window_sum(x) / window_sum(jnp.ones_like(x), (1, 2, 2, 1)),
    "counts-transposed": lambda x: window_sum(x) / window_sum(jnp.ones_like(x)).swapaxes(1, 2),
    "weighted": lambda x: window_sum(x) / window_sum(lax.stop_gradient(x * 0 + 2)),
    "sum-used-twice": lambda x: (lambda total: total / 9 - total)(window_sum(x)),
}
FUSES_ITS_DIVISION = [name for name in SPELLINGS if name.endswith(("average", "mean"))]


@pytest.mark.host
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert all(record.op.endswith("pooling") for record in check(SPELLINGS[name], X))
    if name in FUSES_ITS_DIVISION:
        with jaxconv.options(implementation="native"):
            text = jax.jit(jaxconv.accelerate(SPELLINGS[name])).lower(X).as_text()
        assert "jaxconv_pool" in text and "divide" not in text


NEAR_MISSES = {
    "dilated": lambda x: window_sum(x, window_dilation=(1, 2, 2, 1)),
    "cropped": lambda x: window_sum(x, padding=[(0, 0), (-1, 0), (0, 0), (0, 0)]),
    "every-axis": lambda x: window_sum(x, (2, 2, 2, 2)),
    "too-many-taps": lambda x: window_sum(x, (1, 17, 16, 1)),
    "minimum": lambda x: linen.pooling.min_pool(x, (2, 2)),
    "other-start": lambda x: lax.reduce_window(x, 1.0, lax.max, (1, 2, 2, 1), (1,) * 4, "VALID"),
    "integers": lambda x: lax.reduce_window(
        x.astype(int), 0, lax.add, (1, 2, 2, 1), (1,) * 4, "SAME"
    ),
}


@pytest.mark.host
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay_as_they_are(name):
    with jaxconv.options(implementation="native"):
        ours = jax.make_jaxpr(jaxconv.accelerate(NEAR_MISSES[name]))(X)
    assert "reduce_window" in str(ours) and "jaxconv" not in str(ours)


@pytest.mark.parametrize("padding", ["SAME", ((2, 1), (0, 2))], ids=str)
def test_ties_and_infinities_go_where_lax_sends_them(padding):
    x = np.round(X).clip(0, 1)
    x[0], x[1, 2], x[2, :3] = -np.inf, np.inf, -np.inf

    def gradient(function):
        def run(x):
            y, pullback = jax.vjp(function, x)
            return y, pullback(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape))

        return run

    pool = lambda x: linen.max_pool(x, (3, 3), (2, 2), padding)
    ours, stock = run_ours(gradient(jaxconv.accelerate(pool)), x), run_plain(gradient(pool), x)
    jax.tree.map(np.testing.assert_array_equal, ours, stock)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("channels", [16, 3])
def test_ties_share_the_gradient_of_a_maximum_by_reshaping(channels, dtype):
    x = np.round(normal(0, (4, 4, 6, 4, channels))).clip(0, 1).astype(jnp.dtype(dtype))
    x[0, :2], x[1, 2] = -np.inf, np.inf
    pool = lambda x: x.reshape(4, 2, 2, 3, 2, 2, 2, channels).max((2, 4, 6))
    dy = normal(1, (4, 2, 3, 2, channels), dtype)
    gradient = lambda f: lambda x: jax.vjp(f, x)[1](dy)[0]
    ours, stock = run_ours(gradient(jaxconv.accelerate(pool)), x), run_plain(gradient(pool), x)
    np.testing.assert_allclose(np.float32(ours), np.float32(stock), rtol=jnp.finfo(dtype).eps)
    x[2, 1, 1, 1] = np.nan
    np.testing.assert_array_equal(
        np.float32(run_ours(jaxconv.accelerate(pool), x)), np.float32(pool(x))
    )


def test_a_maximum_by_reshaping_in_forward_mode():
    x, pool = np.round(X), SPELLINGS["reshape-max"]
    tangents = lambda f: lambda x: jax.jvp(f, (x,), (jnp.asarray(X),))
    assert_close(run_ours(tangents(jaxconv.accelerate(pool)), x), tangents(pool)(x))


@pytest.mark.host
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 2, 3, 2, 3, 8), (2, 4)),  # more taps than a choice has bits
        ((4, 3, 2, 3, 2, 8), (1, 3)),  # across the windows
        ((4, 6, 6, 4, 2), (4,)),  # maxout
        ((4, 18, 2, 8), (2,)),  # windows that wrap around the lines
    ],
)
def test_other_maxima_by_reshaping(shape, axes):
    function = lambda x: x.reshape(shape).max(axes)
    with jaxconv.options(implementation="native"):
        ours = jax.jit(with_pullback(jaxconv.accelerate(function)))(np.round(X))
    assert_close(ours, with_pullback(function)(np.round(X)))


@pytest.mark.host
@pytest.mark.parametrize("name", ["linen-max", "reshape-max"])
def test_a_bias_before_it_stays_in_the_convolution(name):
    layer, _ = check(lambda x, w, b: SPELLINGS[name](conv(x, w) + b), X, W, BIAS)
    assert layer.fused == ("bias",)


def test_a_nan_reaches_every_window_over_it():
    x = X.copy()
    x[1, 2, 2, 3] = np.nan
    ours = run_ours(jaxconv.accelerate(SPELLINGS["linen-max"]), x)
    assert np.argwhere(np.isnan(ours)).tolist() == [[1, i, j, 3] for i in (0, 1) for j in (0, 1)]


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", ["linen-max", "linen-mean", "reshape-max"])
def test_the_plain_form_serves_where_no_kernel_does(name, monkeypatch):
    with explaining(Inquiry("cuda")):
        traced = jax.jit(with_pullback(jaxconv.accelerate(SPELLINGS[name]))).trace(X)
    assert "jaxconv_pool" in str(traced.jaxpr)
    refusal = native.CallPlan([], "no kernels here")
    monkeypatch.setattr(native, "plan", lambda *call: refusal)
    assert not custom_calls(traced.lower())
    assert_close(traced.lower().compile()(X), with_pullback(SPELLINGS[name])(X))


@pytest.mark.host
@pytest.mark.cuda_build
def test_a_maximum_saves_one_byte_for_each_result():
    loss = jaxconv.accelerate(lambda x: SPELLINGS["linen-max"](x).sum())
    assert custom_calls(lower_for_cuda(jax.grad(loss), X)) == [
        ("pool_forward", ["x"], ["y", "choice"]),
        ("pool_backward", ["dy", "choice"], ["dx"]),
    ]
    with explaining(Inquiry("cuda")):
        assert custom_calls(lower_for_cuda(loss, X)) == [("pool_forward", ["x"], ["y"])]
    saved = jax.tree.leaves(jax.vjp(loss, X)[1])
    assert sum(leaf.nbytes for leaf in saved) == X.size // 4


@pytest.mark.host
@pytest.mark.cuda_build
def test_auto_takes_only_what_gains():
    def takes(function, x=X, platform="cuda"):
        records = jaxconv.explain(function, platform)(jnp.asarray(x))
        return any(record.op.endswith("pooling") for record in records)

    fast, maximum, average = jaxconv.accelerate, SPELLINGS["linen-max"], SPELLINGS["linen-average"]
    assert takes(fast(maximum)) and takes(fast(lambda x: average(jax.nn.relu(conv(x, W)))))
    assert not takes(fast(maximum), normal(0, (4, 6, 6, 3)))
    assert not takes(fast(lambda x: linen.avg_pool(x, (6, 6))))
    assert not takes(fast(lambda x: eqx.MaxPool2d(2, 2)(x[0].T)))
    assert not takes(with_pullback(fast(lambda x: average(jnp.tanh(x)))))
    assert not takes(fast(lambda x: maximum(jnp.tanh(x))))
    assert takes(with_pullback(fast(lambda x: maximum(jnp.tanh(x)))))
    on_a_cpu = [
        takes(t(fast(f)), X, "cpu") for t in (jax.jit, with_pullback) for f in (maximum, average)
    ]
    assert on_a_cpu == [False, False, True, False]
