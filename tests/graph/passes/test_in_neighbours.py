"""A norm or an activation lives in the convolutions beside it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers import hostile
from helpers.accelerated import (
    BIAS,
    MESHES,
    W,
    X,
    assert_close,
    check,
    check_with_a_sharded_batch,
    conv,
    with_pullback,
)
from helpers.neighbours import always, snake
from helpers.support import custom_calls, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.nn import gelu, relu, silu

import jaxconv
from jaxconv._core.contexts import has_remat3
from jaxconv._neighbours import steps

FILM = normal(4, (4, 1, 1, 8))


def group_norm(x, b):
    variables = {"params": {"scale": b + 1, "bias": b[::-1]}}
    return nn.GroupNorm(2).apply(variables, x)


def batch_norm(x, b):
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return (x - mean) * lax.rsqrt(variance + 1e-5) * b + b[::-1], mean * variance


def block(x, w, b):
    return conv(silu(group_norm(conv(x, w) + b, b)), w) + b + x


def with_averages(x, w, b):
    h, averages = batch_norm(conv(x, w) + b, b)
    return conv(relu(h), w), averages


def channels_first(x, w, b):
    first = lambda x: lax.conv(x, w.transpose(3, 2, 0, 1), (1, 1), "SAME", precision="highest")
    h = first(x.transpose(0, 3, 1, 2))
    return first(jaxconv.group_norm(h, b, num_groups=4, channel_axis=1, activation="gelu"))


def norm_of_rows(x, b):
    return group_norm(x.swapaxes(0, 1), b).swapaxes(0, 1)


def floored(x, w, b):
    h = conv(x, w * jnp.where(b > 0, 1, 1e-3))
    h -= h.mean((1, 2), keepdims=True)
    return conv(h / jnp.maximum(jnp.sqrt((h**2).mean((1, 2), keepdims=True)), 1e-2) * b, w)


def layer_norm(x, b):
    return nn.LayerNorm().apply({"params": {"scale": b + 1, "bias": b[::-1]}}, x)


def layer_norm_first(x, w, b):
    x = x.transpose(0, 3, 1, 2)
    h = (
        (x - x.mean(1, keepdims=True))
        * lax.rsqrt(x.var(1, keepdims=True) + 1e-6)
        * b[:, None, None]
    )
    return x + lax.conv(h, w.transpose(3, 2, 0, 1), (1, 1), "SAME", precision="highest")


def rms(x, axes):
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + 1e-6)


def floored_rms(x, w, b):
    x = x * jnp.where(x[..., :1] > 0, 1, 1e-3)
    return conv(
        snake(x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 0.1), b**2 + 1), w
    )


def upsampled(x, w, b):
    return conv(silu(group_norm(conv(x.repeat(2, 1).repeat(2, 2), w), b)), w)


def strided(x, w, b):
    h = silu(group_norm(conv(x, w), b))
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(h, w, (2, 1), "VALID", None, None, numbers, precision="highest")


def padded(x, w, b):
    h = jnp.pad(silu(group_norm(conv(x, w), b)), [(0, 0), (2, 0), (1, 1), (0, 0)])
    return conv(h, w, "VALID")


BOTH = {
    "group": block,
    "batch": with_averages,
    "channels-first": channels_first,
    "floor": floored,
    "upsampled": upsampled,
    "strided": strided,
    "padded": padded,
    "film": lambda x, w, b: conv(silu(group_norm(conv(x, w) + FILM, b) * (FILM + b) + FILM), w),
    "snake": lambda x, w, b: conv(snake(group_norm(conv(x, w), b), b**2 + 1), w),
    "activated": lambda x, w, b: gelu(conv(group_norm(gelu(conv(x, w) + b + x), b), w) + b),
    "skipped": lambda x, w, b: (h := conv(x, w)) + conv(conv(silu(group_norm(h, b)), w), w),
    "depthwise": lambda x, w, b: with_averages(x, w[:, :, :1], b),
    "depthwise-group": lambda x, w, b: block(x, w[:, :, :1], b),
    "one-sample": lambda x, w, b: block(x[:1], w, b),
    "scan": lambda x, w, b: lax.scan(lambda x, b: (block(x, w, b), None), x, jnp.stack([b, -b]))[0],
    "remat": jax.checkpoint(block),
    "saving-convs": lambda *a: jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable)(
        *a
    ),
}
# With whether a convolution gives the moments, and whether one takes in what is before it.
HALVES = {
    "input": (lambda x, w, b: conv(silu(group_norm(x, b)), w) + x, False, True),
    "residual": (lambda x, w, b: conv(relu(batch_norm(conv(x, w), b)[0] + x), w), True, False),
    "two-readers": (lambda x, w, b: conv(h := silu(group_norm(conv(x, w), b)), w) + h, True, False),
    "two-spans": (lambda x, w, b: (group_norm(h := conv(x, w), b), batch_norm(h, b)), True, False),
    "layer-norm": (lambda x, w, b: conv(jaxconv.layer_norm(conv(x, w), b), w), False, True),
    "bare-rms-norm": (lambda x, w, b: conv(jaxconv.rms_norm(x), w), False, True),
    "pre-norm": (lambda x, w, b: x + conv(conv(silu(layer_norm(x, b)), w), w), False, True),
    "biased-layer-norm": (lambda x, w, b: conv(layer_norm(conv(x, w) + b, b), w), False, True),
    "layer-norm-first": (layer_norm_first, False, True),
    "floored-rms-norm": (floored_rms, False, True),
    "rms-of-samples": (lambda x, w, b: conv(rms(x, (1, 2, 3)) * b, w), False, False),
    "rms-of-channels": (lambda x, w, b: conv(rms(x, (1, 2)) * b, w), False, False),
    "layer-norm-film": (lambda x, w, b: conv(layer_norm(x, b) * FILM, w), False, False),
    "layer-norm-of-rows": (lambda x, w, b: conv(layer_norm(x.mT, b[:6]).mT, w), False, False),
    "other-axes": (lambda x, w, b: conv(norm_of_rows(x, b), w), False, False),
    "cropped": (lambda x, w, b: conv(group_norm(x, b), w, [(-1, 1), (1, 1)]), False, False),
    "named": (lambda x, w, b: conv(checkpoint_name(group_norm(x, b), "h"), w), False, False),
    "gated-depthwise": (lambda x, w, b: gelu(conv(group_norm(x, b), w[:, :, :1])), False, False),
    "activation": (lambda x, w, b: x + conv(jax.nn.leaky_relu(x, 0.2), w), False, True),
    "expression": (lambda x, w, b: x + conv(snake(x, b**2 + 1), w), False, True),
    "between": (lambda x, w, b: conv(snake(conv(x, w) + b, b**2 + 1), w), False, True),
    "relu-between": (lambda x, w, b: conv(relu(conv(x, w) + b), w), False, True),
    "frozen-norm": (lambda x, w, b: conv(relu((x - b) * b**2 + b[::-1]), w) + x, False, True),
    "shared-activation": (lambda x, w, b: conv(h := silu(x), w) + h, False, False),
}  # fmt: skip


def halves(records):
    fused = {stage.split()[0] for record in records for stage in record.fused}
    return "moments" in fused, "prior" in fused


@pytest.mark.parametrize("name", BOTH | HALVES)
def test_results_and_gradients(name):
    function, *expected = HALVES.get(name) or (BOTH[name], True, True)
    with always():
        assert halves(check(function, X, W, BIAS)) == tuple(expected)


@pytest.mark.parametrize("function", [block, with_averages])
@pytest.mark.parametrize("which", [(True, False), (False, True)])
def test_either_half_works_alone(which, function):
    with always(*which):
        assert halves(check(function, X, W, BIAS)) == which


@pytest.mark.parametrize(
    "name", ["group", "channels-first", "film", "padded", "remat", "skipped", "pre-norm"]
)
def test_a_norm_that_pays_in_inference_alone_gets_its_kernels_back_for_training(name):
    function = BOTH.get(name) or HALVES[name][0]
    with always(in_training=False), jaxconv.options(implementation="native"):
        check(function, X, W, BIAS)
        ours = jaxconv.accelerate(function)
        inference, training = (
            custom_calls(jax.jit(f).lower(X, W, BIAS)) for f in (ours, with_pullback(ours))
        )
    assert any("prologue" in call.operands for call in inference)
    if name == "remat" and has_remat3():  # Its first run is not differentiated.
        training = [call for call in training if call.target.endswith("backward")]
    assert not any("prologue" in call.operands for call in training)
    assert any("dskip" in call.operands for call in training) == (name in ("skipped", "pre-norm"))
    assert not any(c.target == "conv_forward" and "moments" in c.results for c in training)


@pytest.mark.parametrize("is_written", [False, True])
def test_the_kernels_gradient_makes_the_input_again_or_reads_it(is_written, monkeypatch):
    monkeypatch.setattr(
        steps, "cost_of", lambda some: ("activated" in dict(some[0].results)) != is_written
    )
    with always(), jaxconv.options(implementation="native"):
        check(block, X, W, BIAS)
        calls = custom_calls(jax.jit(with_pullback(jaxconv.accelerate(block))).lower(X, W, BIAS))
    assert any("activated" in call.results for call in calls) == is_written


def gradient(function, wanted):
    loss = lambda *arrays: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*arrays)))
    return jax.grad(loss, wanted)


def per_example(f):
    return lambda x, *rest: jax.vmap(gradient(f, (1, 2)), (0, None, None))(
        x.reshape(2, 2, 6, 6, 8), *rest
    )


DERIVATIVES = {
    "x": lambda f: gradient(f, 0),
    "kernel": lambda f: gradient(f, 1),
    "parameters": lambda f: gradient(f, 2),
    "forward": lambda f: lambda *arrays: jax.jvp(f, arrays, arrays),
    "twice": lambda f: gradient(gradient(f, 0), (0, 1, 2)),
    "forward-over-reverse": lambda f: lambda *a: jax.jvp(gradient(f, (0, 1, 2)), a, a),
    "per-example": per_example,
    "ensemble": lambda f: (
        lambda x, w, b: jax.vmap(gradient(f, (0, 1, 2)), (None, 0, 0))(
            x, jnp.stack([w, w[::-1]]), jnp.stack([b, -b])
        )
    ),
    "accelerated-twice": lambda f: gradient(
        jaxconv.accelerate(f) if hasattr(f, "__wrapped__") else f, (0, 2)
    ),
}


@pytest.mark.parametrize("name", ["group", "batch", "between", "expression", "depthwise"])
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_derivatives(derivative, name):
    function, derive = BOTH.get(name) or HALVES[name][0], DERIVATIVES[derivative]
    with always(), jaxconv.options(implementation="native"):
        ours = jax.jit(derive(jaxconv.accelerate(function)))(X, W, BIAS)
    assert_close(ours, jax.jit(derive(function))(X, W, BIAS), 2e-4)


@pytest.mark.host
@pytest.mark.parametrize("name", ["group", "batch", "expression"])
def test_where_no_kernel_takes_the_whole_it_runs_in_parts(name):
    function = BOTH.get(name) or HALVES[name][0]
    with always(), jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(with_pullback(jaxconv.accelerate(function))).lower(X, W, BIAS)
        ours = lowered.compile()(X, W, BIAS)
    assert not [call for call in custom_calls(lowered) if "prologue" in call.operands]
    assert_close(ours, jax.jit(with_pullback(function))(X, W, BIAS))


def test_the_normalised_tensor_is_neither_written_nor_saved(capsys):
    with always(), jaxconv.options(implementation="native"):
        calls = custom_calls(jax.jit(with_pullback(jaxconv.accelerate(block))).lower(X, W, BIAS))
        print_saved_residuals(jax.jit(jaxconv.accelerate(block)), X, W, BIAS)
    assert {call.target for call in calls} == {"conv_forward", "conv_backward"}
    assert capsys.readouterr().out.count("f32[4,6,6,8]") == 2  # x, and the first one's result


def test_explain_lists_the_norm():
    with always(), jaxconv.options(implementation="native"):
        first, norm, second = jaxconv.explain(gradient(jaxconv.accelerate(block), 2))(X, W, BIAS)
    assert (norm.op, norm.fused) == (
        "group norm",
        ("input_bias", "silu", "into the next convolution"),
    )
    assert (set(norm.gradients), norm.skipped) == ({"scale", "bias", "input_bias"}, ("x",))
    assert (first.fused, second.fused) == (("moments",), ("prior group norm", "bias", "residual"))


@pytest.mark.host
@pytest.mark.parametrize("function", [block, with_averages])
@pytest.mark.parametrize("how", MESHES)
def test_a_sharded_batch(how, function):
    if (how, function) == ("shard_map", with_averages):
        function = lambda *arrays: block(*arrays)[:, ::2]  # Each shard would have its own norm.
    with always():
        records = check_with_a_sharded_batch(how, function, X, W, BIAS)
    assert halves(records) == ((how, function) != ("Explicit", with_averages),) * 2


@pytest.mark.parametrize("seed", range(8))
def test_hostile_data(seed, monkeypatch):
    monkeypatch.setattr(hostile.Program, "STEPS", "between")
    with always():
        assert not list(hostile.faults_of(seed))
