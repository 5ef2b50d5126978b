"""What XLA's GPU compiler leaves around the custom calls."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from helpers.gpu_programs import HAS_COMPILER, compiled_for_gpu
from helpers.hlo import launches

import jaxconv

pytestmark = [
    pytest.mark.cuda_build,
    pytest.mark.optimised,
    pytest.mark.skipif(not HAS_COMPILER, reason="needs JAX's CUDA plugin"),
]
NHWC = ("NHWC", "HWIO", "NHWC")


def launches_of(function, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    return launches(compiled_for_gpu(jax.jit(function), *arguments))


def test_the_bytes_of_xlas_kernels():
    (launch,) = launches_of(lambda a, b: jnp.sin(a[:256]).T + b, (1024, 512), (512, 256))
    assert (launch.kind, launch.moved) == ("transpose", 3 * 4 * 256 * 512)


@pytest.mark.parametrize("wrap", [lambda f: f, jaxconv.accelerate], ids=["direct", "accelerated"])
def test_a_differentiated_scan_runs_each_call_once(wrap):
    def layer(x, w):
        x = jaxconv.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)
        return jaxconv.group_norm(x, num_groups=4, activation="silu")

    def loss(x, w):
        return jax.lax.scan(lambda x, w: (layer(layer(x, w), w), None), x, w)[0].sum()

    found = launches_of(jax.grad(wrap(loss), (0, 1)), (8, 32, 32, 64), (5, 3, 3, 64, 64))
    calls = collections.Counter(one.kind for one in found if one.kind.startswith("jaxconv"))
    assert len(calls) == 4 and set(calls.values()) == {10}, calls


@pytest.mark.parametrize("padding_mode", ["ZEROS", "CIRCULAR"])
def test_channels_first_under_vmap_is_transposed_only_at_the_ends(padding_mode):
    key, shape = jax.random.key(0), (8, 32, 64, 64)
    first, second = (
        eqx.nn.Conv2d(inputs, 32, 3, padding=1, padding_mode=padding_mode, key=key)
        for inputs in (32, 64)
    )
    up, norm = eqx.nn.ConvTranspose2d(32, 32, 2, 2, key=key), eqx.nn.GroupNorm(4, 32)

    def model(x):
        skip = jax.nn.silu(norm(first(x)))
        h = up(jnp.tanh(first(eqx.nn.MaxPool2d(2, 2)(skip))))
        return skip + norm(second(jnp.concatenate([h, skip])))

    loss = jaxconv.accelerate(lambda x: jnp.square(jax.vmap(model)(x)).sum())
    found = launches_of(jax.grad(loss), shape)
    assert sum(one.kind.startswith("jaxconv_conv_forward") for one in found) >= 4
    copies = [one for one in found if "transpose" in one.kind or one.kind == "copy"]
    assert len([one for one in copies if one.moved > 1e6]) <= 2, copies  # x and dx


def test_squeeze_and_excite_saves_no_more_than_stock():
    """That is the norm's x, and the gated input of the next convolution."""
    blocks, x = 6, jax.ShapeDtypeStruct((64, 56, 56, 64), "bfloat16")

    def loss(kernels, x):
        for w in kernels:
            x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)
            h = jaxconv.batch_norm(x, activation="silu")[0]
            x = h * jax.nn.sigmoid(h.mean((1, 2), keepdims=True))
        return x.astype("float32").sum()

    kernels = [jax.ShapeDtypeStruct((1, 1, 64, 64), x.dtype)] * blocks
    compiled = compiled_for_gpu(jax.jit(jax.grad(jaxconv.accelerate(loss))), kernels, x)
    assert compiled.memory_analysis().temp_size_in_bytes < (2 * blocks + 2) * 2 * x.size
