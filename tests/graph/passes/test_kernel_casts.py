"""The engines read a 16-bit model's float32 kernels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import assert_close, conv, with_pullback
from helpers.support import lower_for_cuda, normal

import jaxconv
from jaxconv._core.notes import Inquiry, explaining

pytestmark = pytest.mark.cuda_build
SHAPES = {"narrow": ((2, 9, 9, 16), (3, 3, 16, 24)), "wide": ((32, 32, 32, 64), (3, 3, 64, 64))}


def block(x, w):
    return conv(x, w.astype(x.dtype))


def operands(name, dtype="bfloat16"):
    x, w = SHAPES[name]
    return jnp.asarray(normal(0, x, dtype)), jnp.asarray(normal(1, w, scale=0.1))


def kernel_dtypes(function, *arrays, window="3x3"):
    with explaining(Inquiry("cuda")):
        text = lower_for_cuda(function, *arrays).as_text()
    calls = "".join(line for line in text.splitlines() if "custom_call @jaxconv" in line)
    return set(re.findall(rf"x{window}x\d+x\d+x(\w+)>", calls))


@pytest.mark.host
@pytest.mark.parametrize("name", SHAPES)
def test_no_16_bit_copy_exists(name):
    assert kernel_dtypes(with_pullback(jaxconv.accelerate(block)), *operands(name)) == {"f32"}


@pytest.mark.host
def test_each_call_decides_for_itself():
    """cuDNN gets the input gradient of a strided 1×1 layer, and reads only 16 bits."""
    x, w = (
        jax.ShapeDtypeStruct(*t)
        for t in (((128, 28, 28, 512), "bfloat16"), ((1, 1, 512, 256), "float32"))
    )
    layer = jaxconv.accelerate(
        lambda x, w: jax.lax.conv_general_dilated(
            x, w.astype(x.dtype), (2, 2), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
    )
    assert kernel_dtypes(layer, x, w, window="1x1") == {"f32"}
    assert kernel_dtypes(jax.grad(lambda x, w: layer(x, w).sum()), x, w, window="1x1") == {"bf16"}


@pytest.mark.host
def test_per_example_gradients_stay_in_16_bits():
    loss = jaxconv.accelerate(lambda w, x: block(x[None], w).sum())
    x, w = operands("narrow")
    assert kernel_dtypes(jax.vmap(jax.grad(loss), (None, 0)), w, x) == {"bf16"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["narrow", pytest.param("wide", marks=pytest.mark.gpu)])
def test_the_kernel_is_rounded_and_its_gradient_is_not(name, dtype):
    x, w = operands(name, dtype)
    dy = normal(2, (*x.shape[:-1], w.shape[-1]), dtype)

    def results(function, x, w, dy):
        y, pullback = jax.vjp(function, x, w)
        return y, *pullback(dy)

    run = jax.jit(results, static_argnums=0)
    with explaining(Inquiry("cuda")), jaxconv.options(implementation="native"):
        traced = run.trace(jaxconv.accelerate(block), x, w, dy)
    ours = traced.lower().compile()(x, w, dy)
    with jax.default_device(jax.devices("cpu")[0]):
        exact = run(block, *map(np.float32, (x, w.astype(dtype), dy)))
    assert_close(ours[2], exact[2])
    assert_close(jax.tree.map(np.float32, ours[:2]), exact[:2], float(jnp.finfo(dtype).eps))


def test_a_residual_block():
    x, w = operands("narrow")
    stock, w = lambda x, w: jax.nn.silu(block(x, w) + x), w[..., :16]
    with explaining(Inquiry("cuda")), jaxconv.options(implementation="native"):
        traced = jax.jit(with_pullback(jaxconv.accelerate(stock))).trace(x, w)
    assert_close(traced.lower().compile()(x, w), jax.jit(with_pullback(stock))(x, w), 0.02)


def standardised(x, w):
    return block(x, (w - w.mean((0, 1, 2))) * jax.lax.rsqrt(w.var((0, 1, 2)) + 1e-5))


def from_another_convolution(x, w):
    template = conv(jnp.resize(x, (3, 3, 16, 16)), w.astype(x.dtype)).astype("float32")
    return block(x, template + w[0, 0, 0])


@pytest.mark.parametrize("function", [standardised, from_another_convolution])
def test_the_cast_may_belong_to_the_call_that_makes_the_kernel(function):
    arrays = operands("narrow")
    with explaining(Inquiry("cuda")), jaxconv.options(implementation="native"):
        ours = jax.jit(with_pullback(jaxconv.accelerate(function)))(*arrays)
    for a, b in zip(ours, jax.jit(with_pullback(function))(*arrays), strict=True):
        assert_close(a, b, 0.03)
