"""A gate for each sample and channel, as in squeeze and excite, goes into the next kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import (
    BIAS,
    DEPTHWISE,
    MESHES,
    W,
    X,
    assert_close,
    check,
    check_with_a_sharded_batch,
    conv,
)
from helpers.support import normal
from jax import lax
from jax.nn import relu, sigmoid

import jaxconv

GATE = normal(4, (4, 1, 1, 8))


def excited(x):
    return x * sigmoid(x.mean((1, 2), keepdims=True))


def other_layouts(x, w, g):
    gated = (x * g).transpose(1, 0, 3, 2)
    numbers = ("HNCW", "HWIO", "HNWC")
    return lax.conv_general_dilated(
        gated, w, (2, 1), "VALID", None, None, numbers, precision="highest"
    )


GATED = {
    "plain": lambda x, w, g: conv(x * g, w),
    "squeeze-and-excite": lambda x, w, g: conv(excited(x + g * x[::-1]), w[:1, :1]),
    "per-sample": lambda x, w, g: conv(g[..., :1] * x, w),
    "padded": lambda x, w, g: conv(jnp.pad(x * g, [(0, 0), (2, 0), (0, 1), (0, 0)]), w, "VALID"),
    "with-an-epilogue": lambda x, w, g: relu(conv(x * g, w) * BIAS + BIAS + x),
    "transposed": lambda x, w, g: lax.conv_transpose(x * g, w, (2, 2), "SAME", precision="highest"),
    "other-layouts": other_layouts,
}
NEAR_MISSES = {
    "per-position": lambda x, w, g: conv(x * sigmoid(x[..., :1]), w),
    "per-channel": lambda x, w, g: conv(x * g[0], w),
    "added": lambda x, w, g: conv(x + g, w),
    "used-twice": lambda x, w, g: conv(h := x * g, w) + h,
    "activated": lambda x, w, g: conv(relu(x * g), w),
    "depthwise": lambda x, w, g: conv(x * g, DEPTHWISE),
}


@pytest.mark.parametrize(
    "name", [*GATED, *(pytest.param(n, marks=pytest.mark.host) for n in NEAR_MISSES)]
)
def test_spellings(name):
    (record,) = check((GATED | NEAR_MISSES)[name], X, W, GATE)
    assert ("gate" in record.fused) == (name in GATED)
    assert record.shapes[0][0] != 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_kernel_of_16_bits_is_not_rounded_again(dtype):
    function = lambda x, w, g: conv(x * g, w.astype(dtype))
    x, g = (array.astype(jnp.dtype(dtype)) for array in (X, GATE))
    (record,) = check(function, x, W.astype("float16"), g, tolerance=0.02)
    assert "gate" not in record.fused


def loss_of(function):
    return lambda *arrays: jnp.sin(function(*arrays)).sum()


TRANSFORMS = {
    "forward-mode": lambda f: lambda *arrays: jax.jvp(f, arrays, arrays),
    "reverse-twice": lambda f: jax.grad(loss_of(jax.grad(loss_of(f), 2)), (0, 1)),
    "vmap": lambda f: (
        lambda x, w, g: jax.vmap(jax.grad(loss_of(f), 1), (None, None, 0))(x, w, jnp.stack([g, -g]))
    ),
    "remat": lambda f: jax.grad(loss_of(jax.checkpoint(f)), (0, 1, 2)),
}


@pytest.mark.host
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    stock, transform = GATED["plain"], TRANSFORMS[name]
    with jaxconv.options(implementation="native"):
        ours = jax.jit(transform(jaxconv.accelerate(stock)))(X, W, GATE)
    assert_close(ours, jax.jit(transform(stock))(X, W, GATE), 3e-4)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("shape", "outputs", "platform", "pays"),
    [
        ((128, 56, 56, 96), 24, "cuda", True),
        ((128, 56, 56, 96), 24, "cpu", False),
        ((4, 56, 56, 96), 24, "cuda", False),
        ((2048, 14, 14, 96), 24, "cuda", False),
        ((32, 32, 32, 512), 512, "cuda", False),
    ],
)
def test_auto_rewrites_only_what_gains(shape, outputs, platform, pays):
    x, w = (jax.ShapeDtypeStruct(s, "float32") for s in (shape, (1, 1, shape[-1], outputs)))
    (record,) = jaxconv.explain(jaxconv.accelerate(lambda x, w: conv(excited(x), w)), platform)(
        x, w
    )
    assert ("gate" in record.fused) == pays


@pytest.mark.host
@pytest.mark.optimised
@pytest.mark.parametrize("how", MESHES)
def test_a_sharded_batch(how):
    function = lambda x, w: conv(excited(x), w) + x
    (record,) = check_with_a_sharded_batch(how, function, np.concatenate([X, 2 * X]), W)
    assert "gate" in record.fused
