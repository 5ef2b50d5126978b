"""`accelerate` is never less accurate than stock JAX: by float64, at most twice as far off."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skimage.data
from helpers import hostile, oracle
from helpers.accelerated import conv
from helpers.cases import JAX_ACTIVATIONS, Norm
from helpers.support import custom_calls, normal, run_ours
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file

import jaxconv

BF = jnp.bfloat16


@pytest.mark.parametrize("seed", [*range(40), 7108, 9037, 9075, 9086, 9180, 31021, 31060])
def test_drawn_programs_on_hostile_data(seed):
    assert not list(hostile.faults_of(seed))


@pytest.mark.parametrize("shape", [(2, 12, 12, 256), (3, 40, 40, 256)], ids=str)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2)], ids=["batch", "instance"])
def test_a_scales_gradient_cancels_the_mean_of_dy(axes, shape):
    """It multiplies that by the error of x's mean, which for centred data is tiny in stock."""

    def norm(x, scale):
        centred = x - x.mean(axes, keepdims=True)
        return centred * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5) * scale

    def dscale(norm, x, scale, dy):
        return jax.vjp(functools.partial(norm, x), scale)[1](dy)[0]

    arrays = normal(0, shape), np.ones(shape[-1], "float32"), 100 + normal(1, shape)
    assert natively(norm, *arrays[:2]).shape == shape
    ours = run_ours(functools.partial(dscale, jaxconv.accelerate(norm)), *arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        plain = jax.jit(functools.partial(dscale, norm))
        stock = plain(*arrays)
        with jax.enable_x64():
            exact = np.float64(plain(*map(np.float64, arrays)))
    assert hostile.rms(np.float64(ours) - exact) < 2 * hostile.rms(np.float64(stock) - exact)


def natively(function, *arrays):
    with jaxconv.options(implementation="native"):
        jitted = jax.jit(jaxconv.accelerate(function), compiler_options=hostile.ROUNDING)
        assert custom_calls(jitted.lower(*arrays))
        return np.float64(jitted(*arrays))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_frozen_norm_of_a_constant_channel_gives_its_bias(dtype):
    x, w = np.full((1, 4, 4, 8), 2, jnp.dtype(dtype)), np.ones((1, 1, 8, 8), jnp.dtype(dtype))
    norm = lambda y, mean, scale: ((y.astype("float32") - mean) * scale + 0.3).astype(dtype)
    y = natively(lambda *a: norm(conv(x, w), *a), np.float32([16] * 8), 1e4 + normal(0, (8,)))
    assert (y == np.float32(0.3).astype(x.dtype)).all()


def test_a_division_by_zero_is_infinite():
    x, w, s = normal(0, (1, 4, 4, 8)), normal(1, (1, 1, 8, 4)), np.arange(4, dtype="float32")
    function = lambda x, w, s: jax.nn.relu6(conv(x, w) / s + 1)
    np.testing.assert_allclose(natively(function, x, w, s), function(x, w, s), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda conv, x: jax.nn.relu(conv(x) * np.linspace(0.01, 0.02, 16, dtype="float32")),
        lambda conv, x: conv(x.repeat(2, 1).repeat(2, 2)),
        lambda conv, x: conv(jnp.concatenate([x[..., :8], x[..., 8:]], -1)),
    ],
    ids=["scale", "upsampling", "concatenation"],
)
def test_a_float32_result_of_16_bit_operands_has_all_its_bits(function):
    x, w = normal(0, (2, 8, 8, 16), BF), normal(1, (3, 3, 16, 16), BF)
    model = lambda x, w: function(lambda x: conv(x, w, preferred_element_type="float32"), x)
    exact = model(np.float32(x), np.float32(w))
    assert np.abs(natively(model, x, w) - exact).max() < 2e-6 * np.abs(exact).max()


def test_parts_of_a_concatenation_that_cancel_do_not_overflow():
    a, k = np.full((1, 4, 4, 32), 1000, "float16"), np.full((1, 1, 32, 8), 3, "float16")
    function = lambda a, w: conv(jnp.concatenate([a, a], -1), w)
    assert not natively(function, a, np.concatenate([k, -k], 2)).any()


@pytest.mark.host
@pytest.mark.parametrize("spoilt", ["result", "variance"])
def test_a_float64_factor_near_1_is_kept(spoilt):
    factors = {"result": 1, "variance": 1} | {spoilt: 1 + 1e-7}

    def function(x):
        mean, variance = x.mean((1, 2), keepdims=True), x.var((1, 2), keepdims=True)
        return (x - mean) * lax.rsqrt(variance * factors["variance"] + 1e-5) * factors["result"]

    with jax.enable_x64():
        x = normal(0, (2, 8, 8, 8), "float64")
        np.testing.assert_allclose(
            jax.jit(jaxconv.accelerate(function))(x), function(x), atol=1e-13
        )


@pytest.mark.parametrize(
    ("axis", "implementation"), [(-1, "native"), (1, "native"), (1, "auto")], ids=str
)
@pytest.mark.parametrize("channels", [4, 3])  # A GPU has a kernel for each.
def test_outliers_where_a_norm_guesses_the_mean(channels, axis, implementation):
    x, count = normal(0, (2**16, channels)), 2**16
    sampled = [count * n // parts for parts in (4, 7) for n in range(parts)]
    x[[*sampled, count // 2 - 1, -1]] = 1000
    x[np.arange(1, 64) * count // 64 - 1] = x[np.arange(64) * count // 64] = 1000
    data = np.moveaxis(x.reshape(1, count, channels), -1, axis)
    with jaxconv.options(implementation=implementation):
        variance = jaxconv.batch_norm(data, channel_axis=axis)[2]
    np.testing.assert_allclose(variance, np.float64(x).var(0), rtol=2e-6)


@pytest.mark.parametrize(
    ("case", "implementation"),
    [
        (Norm((2, 3000, 16), 2), "native"),
        (Norm((8, 24, 16), 2), "native"),
        (Norm((2, 300, 16), 1).as_kind("batch"), "native"),
        (Norm((4, 8, 512), 1).as_kind("layer"), "native"),
        (Norm((2, 300, 16), 1, axis=1).as_kind("batch"), "auto"),
    ],
    ids=["large groups", "small groups", "batch", "layer", "on XLA"],
)
def test_a_norms_dx_sums_to_zero_beside_a_large_mean(case, implementation):
    """If not, the kernel's gradient in the layer before adds the error up."""
    dy, axes = normal(0, case.x), oracle.REDUCED[case.kind]
    with jaxconv.options(implementation=implementation):
        (dx,) = jax.jit(lambda x: jax.vjp(case.ours, x)[1](dy))(dy + 1000)
    means = np.float64(dx).reshape(*case.x[:2], case.groups, -1).mean(axes)
    assert np.abs(means).max() < 1e-6  # Rounding the mean alone would make it 3e-5.


def test_outliers_at_both_ends_of_a_group():
    x = normal(0, (300, 4096, 8))
    x[:, [0, -1]] = 1000
    y = run_ours(lambda x: jaxconv.group_norm(x, num_groups=2, epsilon=0), x)
    groups = np.float64(x).reshape(300, 4096, 2, 4)
    exact = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    np.testing.assert_allclose(y, exact.reshape(x.shape), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_exact", "elu", "mish"])
def test_an_activation_keeps_its_relative_accuracy_below_zero(activation, dtype):
    z = -np.geomspace(1e-3, 4 if activation == "gelu" else 6, 512).astype(jnp.dtype(dtype))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = JAX_ACTIVATIONS[activation](np.float64(z))
    rtol = float(jnp.finfo(dtype).eps) * (1 if dtype == "bfloat16" else 32)
    zeros, ones = np.zeros((2, 9, 512), z.dtype), np.ones((1, 1, 512), z.dtype)
    window = (1,), "VALID", None, None, ("NWC", "WIO", "NWC"), 512
    for layer in (
        functools.partial(jaxconv.conv_general_dilated, zeros, ones, *window),
        functools.partial(jaxconv.group_norm, zeros, num_groups=4),
    ):
        y = run_ours(lambda z, layer=layer: layer(bias=z, activation=activation), z)
        np.testing.assert_allclose(np.float64(y[0, 0]), exact, rtol=rtol)


def mobilenet_v2(weights, x):
    """timm's, with float32 parameters, and with activations in x's dtype."""

    def layer(x, name, norm, stride=1, activation=jax.nn.relu6):
        w = weights[f"{name}.weight"].transpose(2, 3, 1, 0).astype(x.dtype)
        window = (stride, stride), [(len(w) // 2,) * 2] * 2, None, None, ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, w, *window, x.shape[-1] // w.shape[2], 1, "highest")
        mean, variance, scale, bias = (
            weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        return activation(
            ((y - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias).astype(x.dtype)
        )

    x = layer(layer(x, "conv_stem", "bn1", 2), "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    x = layer(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", activation=lambda y: y)
    for stage, (count, stride) in enumerate([(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)], 1):
        for index in range(count):
            name = f"blocks.{stage}.{index}"
            h = layer(x, f"{name}.conv_pw", f"{name}.bn1")
            h = layer(h, f"{name}.conv_dw", f"{name}.bn2", 1 if index else stride)
            h = layer(h, f"{name}.conv_pwl", f"{name}.bn3", activation=lambda y: y)
            x = x + h if index else h
    features = layer(x, "conv_head", "bn2").astype("float32").mean((1, 2))
    return (
        jnp.dot(features, weights["classifier.weight"].T, precision="highest")
        + weights["classifier.bias"]
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_a_pretrained_mobilenet_in_bfloat16():
    try:
        weights = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"needs the weights from Hugging Face: {error}")
    photos = [
        getattr(skimage.data, name)() for name in ("chelsea", "coffee", "astronaut", "rocket")
    ]
    crops = [photo[top : top + 224, 120:344] for photo in photos for top in (0, 70)]
    x = ((np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(BF)

    stock = jax.jit(mobilenet_v2, compiler_options=hostile.ROUNDING)
    exact = np.float64(stock(weights, np.float32(x)))
    assert 281 <= exact[0].argmax() <= 285  # a cat
    ours, theirs = (
        hostile.rms(logits - exact) / hostile.rms(exact)
        for logits in (natively(mobilenet_v2, weights, x), np.float64(stock(weights, x)))
    )
    print(f"the logits are {ours:.2%} from float32's, and stock's {theirs:.2%}")
    assert ours <= 1.15 * theirs
