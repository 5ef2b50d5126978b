"""Weight standardisation in the weights' packing."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import (
    BIAS,
    MESHES,
    W,
    X,
    assert_close,
    check,
    check_with_a_sharded_batch,
    conv,
)
from helpers.neighbours import always
from helpers.support import custom_calls, lower_for_cuda, normal
from jax import lax

import jaxconv
from jaxconv._core.notes import Inquiry, explaining

INPUTS = (0, 1, 2)


def standardised(w, axes=INPUTS):
    return (w - w.mean(axes, keepdims=True)) * lax.rsqrt(w.var(axes, keepdims=True) + 1e-5)


def with_a_floor_and_a_gain(x, w, b):
    scale = lax.rsqrt(jnp.maximum(w.var(INPUTS) * 72, 1e-1)) * b
    return conv(x, w * scale - w.mean(INPUTS) * scale) + b


def outputs_first(x, w, b):
    w = standardised(w.transpose(3, 2, 0, 1), (1, 2, 3))
    return lax.conv(x.transpose(0, 3, 1, 2), w, (1, 1), "SAME", precision="highest")


def between_norms(x, w, b):
    norm = lambda x: nn.GroupNorm(2).apply({"params": {"scale": b + 1, "bias": b}}, x)
    return norm(conv(jax.nn.relu(norm(x)), standardised(w))) + x


TAKEN = {
    "plain": lambda x, w, b: jax.nn.silu(conv(x, standardised(w)) + b) + x,
    "gain": with_a_floor_and_a_gain,
    "outputs first": outputs_first,
    "between norms": between_norms,
    "pointwise": lambda x, w, b: conv(x, standardised(w[:1, :1]) * b),
    "groups": lambda x, w, b: conv(x, standardised(w[:, :, :4])),
}


def read_twice(x, w, b):
    w = standardised(w)
    return conv(conv(x, w), w)


LEFT = {
    "over the outputs": lambda x, w, b: conv(x, standardised(w, (0, 1, 3))),
    "transposed behind": lambda x, w, b: conv(x, standardised(w).swapaxes(2, 3)),
    "with a bias": lambda x, w, b: conv(x, standardised(w) + b),
    "rounded": lambda x, w, b: conv(x, standardised(w).astype("float16").astype("float32")),
    "read twice": read_twice,
    "returned": lambda x, w, b: (conv(x, w := standardised(w)), w),
    "dilated input": lambda x, w, b: conv(x, standardised(w), ((1, 1),) * 2, lhs_dilation=(2, 2)),
}


def is_packed(function, *arrays, tolerance=3e-5):
    ours = jax.jit(jaxconv.accelerate(function))
    with always(), jaxconv.options(implementation="native"):
        assert_close(ours(*arrays), jax.jit(function)(*arrays), tolerance)
        return "kernel_epsilon" in ours.lower(*arrays).as_text()


@pytest.mark.parametrize("name", TAKEN)
def test_spellings(name):
    assert is_packed(TAKEN[name], X, W + BIAS, BIAS)
    with always():
        records = check(TAKEN[name], X, W, BIAS)
    assert not any("kernel norm" in record.fused for record in records)


@pytest.mark.parametrize("name", LEFT)
def test_near_misses(name):
    assert not is_packed(LEFT[name], X, W + BIAS, BIAS, tolerance=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_kernel_is_rounded_only_behind_its_norm(dtype):
    function = lambda x, w: conv(x, standardised(w).astype(dtype))
    assert is_packed(function, X.astype(dtype), W + 100, tolerance=0.01)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_under_vmap(axes):
    stacked = lambda a, axis: a if axis is None else np.stack([a, a[::-1] + 1])
    arrays = list(map(stacked, (X, W, BIAS), axes))
    with always(), jaxconv.options(implementation="native"):
        ours = jax.jit(jax.vmap(jaxconv.accelerate(with_a_floor_and_a_gain), axes))(*arrays)
    assert_close(ours, jax.vmap(with_a_floor_and_a_gain, axes)(*arrays))


@pytest.mark.parametrize("how", MESHES)
def test_with_a_sharded_batch(how):
    stock, split = with_a_floor_and_a_gain, jax.P("d")
    kind = getattr(jax.sharding.AxisType, how, jax.sharding.AxisType.Auto)
    with always():
        check_with_a_sharded_batch(how, stock, X, W, BIAS)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))):
        specs = {"in_specs": (split, jax.P(), jax.P()), "out_specs": split}
        function = jax.shard_map(stock, **specs) if how == "shard_map" else stock
        assert is_packed(function, jax.device_put(X, split), W, BIAS) == (how != "shard_map")


def layer(layout, x, w):
    w = standardised(w, [i for i, axis in enumerate(layout) if axis != "O"]).astype(x.dtype)
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", layout, "NHWC"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("layout", ["HWIO", "OIHW"])
def test_a_wide_layer_by_default(layout, dtype):
    stock, x = functools.partial(layer, layout), normal(0, (8, 24, 24, 96), dtype)
    w = normal(1, [{"I": 96, "O": 128}.get(axis, 3) for axis in layout]) + 3
    assert_close(jax.jit(jaxconv.accelerate(stock))(x, w), jax.jit(stock)(x, w), 0.01)


@pytest.mark.cuda_build
@pytest.mark.parametrize(("channels", "calls"), [(256, 1), (8, 2)])
@pytest.mark.parametrize("layout", ["HWIO", "OIHW"])
def test_the_planner_takes_it_where_wgmma_runs(layout, channels, calls):
    function = jaxconv.accelerate(functools.partial(layer, layout))
    x = jax.ShapeDtypeStruct((32, 28, 28, channels), "bfloat16")
    w = jax.ShapeDtypeStruct([channels if axis in "IO" else 3 for axis in layout], "float32")
    with explaining(Inquiry("cuda")):
        assert len(custom_calls(lower_for_cuda(function, x, w))) == calls
    (record,) = jaxconv.explain(function, "cuda")(x, w)
    assert ("kernel norm" in record.fused) == (calls == 1)
