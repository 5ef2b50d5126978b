"""What `accelerate` fuses, and what it must leave alone."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers.accelerated import BIAS, DEPTHWISE, W, X, check, conv
from helpers.cases import JAX_ACTIVATIONS
from helpers.support import custom_calls, lower_for_cuda, normal
from jax.nn import relu, silu

import jaxconv

pytestmark = pytest.mark.host

PER_SAMPLE = normal(4, (4, 8))
UNNAMED = ("expression",)
EDGES = [(0, 0), (2, 0), (1, 1), (0, 0)]
norm = functools.partial(jaxconv.group_norm, num_groups=2)


def spread(per_sample):
    return per_sample[:, None, None]


def fused(function, *args):
    return [record.fused for record in check(function, *args)]


@jax.custom_jvp
def straight_through(x):
    return jnp.maximum(x, 0)


straight_through.defjvps(lambda dx, y, x: dx)


def named(name, function):
    function.__name__ = name
    return jax.jit(function)


def twice(y, first, second):
    return first(y), second(y)


CONVS = {
    "all": (lambda x, w, b: silu(conv(jnp.pad(x, EDGES), w) + b), ("pad", "bias", "silu")),
    "bias-first": (lambda x, w, b: b + conv(x, w), ("bias",)),
    "scalar-bias": (lambda x, w, b: relu(conv(x, w) + 0.5), ("bias", "relu")),
    "written-out-silu": (lambda x, w, b: (lambda z: jax.nn.sigmoid(z) * z)(conv(x, w)), ("silu",)),
    "transposed-between": (
        lambda x, w, b: relu(conv(x, w).transpose(0, 3, 1, 2) + b[:, None, None]),
        ("bias", "relu"),
    ),
    "pad-with-ones": (lambda x, w, b: conv(jnp.pad(x, EDGES, constant_values=1), w), ()),
    "pad-of-the-batch": (lambda x, w, b: conv(jnp.pad(x, [(1, 0), *EDGES[1:]]), w), ()),
    "pad-used-twice": (lambda x, w, b: twice(jnp.pad(x, EDGES), lambda p: conv(p, w), abs), ()),
    "bias-along-a-position": (lambda x, w, b: conv(x, w) + b[:6, None], ()),
    "bias-after-a-real-reshape": (lambda x, w, b: conv(x, w).reshape(4, 8, 36) + b[:, None], ()),
    "result-used-twice": (lambda x, w, b: twice(conv(x, w), lambda z: z + b, relu), ()),
    "preactivation-used-twice": (lambda x, w, b: twice(conv(x, w) + b, silu, abs), ("bias",)),
    "sigmoid-used-twice": (
        lambda x, w, b: (lambda z: twice(jax.nn.sigmoid(z), lambda s: s * z, abs))(conv(x, w)),
        (),
    ),
    "maximum-is-no-relu": (lambda x, w, b: jnp.maximum(conv(x, w), 0), UNNAMED),
    "another-rule": (lambda x, w, b: straight_through(conv(x, w)), UNNAMED),
    "hard-swish": (lambda x, w, b: jax.nn.hard_swish(4 * b + conv(x, w)), ("bias", "hard_swish")),
    "hard-swish-with-clips-rule": (
        lambda x, w, b: (lambda z: z * (jnp.clip(z + 3, 0, 6) / 6))(conv(x, w)),
        UNNAMED,
    ),
    "learnt-slope": (lambda x, w, b: jax.nn.leaky_relu(conv(x, w), b[0]), UNNAMED),
    "leaky-at-0": (lambda x, w, b: (lambda z: jnp.where(z > 0, z, z / 4))(conv(x, w)), UNNAMED),
    "clip-is-no-relu6": (lambda x, w, b: jnp.clip(conv(x, w), 0, 6), UNNAMED),
    "only-named-silu": (
        lambda x, w, b: named("silu", lambda z: z * jnp.tanh(z))(conv(x, w)),
        UNNAMED,
    ),
}


@pytest.mark.parametrize("name", CONVS)
def test_around_a_conv(name):
    function, expected = CONVS[name]
    assert fused(function, X, DEPTHWISE, BIAS) == [expected]


@pytest.mark.parametrize("activation", list(JAX_ACTIVATIONS)[1:])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_activations(activation, dtype):
    function = lambda x, w, b: JAX_ACTIVATIONS[activation](conv(x, w) + b)
    args = [a.astype(jnp.dtype(dtype)) for a in (X, W, BIAS)]
    (record,) = check(function, *args, tolerance=3e-5 if dtype == "float32" else 0.05)
    assert record.fused == ("bias", activation if isinstance(activation, str) else activation[0])


def test_an_activation_is_found_with_and_without_a_mesh():
    function = lambda x, w: jax.nn.elu(conv(x, w))
    with jax.set_mesh(jax.make_mesh((1,), ("d",))):
        assert fused(function, X, DEPTHWISE) == [("elu",)]
    assert fused(function, X, DEPTHWISE) == [("elu",)]


def test_a_dense_bias_is_left_to_the_add_behind_it():
    assert fused(lambda x, w, b: conv(x, w) + b + x, X, W, BIAS) == [()]


@pytest.mark.parametrize("activation", [jnp.floor, lambda z: z * jnp.floor(z)])
def test_a_dense_bias_is_left_to_an_activation_that_is_not_fused(activation):
    assert fused(lambda x, w, b: activation(conv(x, w) + b), X, W, BIAS) == [()]
    assert fused(lambda x, w, b: activation(conv(x, w) + b), X, DEPTHWISE, BIAS) == [("bias",)]


def test_a_bias_is_left_to_the_sum_behind_it():
    assert fused(lambda x, w, b: (conv(x, w) + b).sum(-1), X, DEPTHWISE, BIAS) == [()]


NORMS = {
    "all": (
        lambda x, b, t: silu(norm(x + b + spread(t), b, b) * (1 + spread(t)) + spread(t) + x),
        ("film", "input_bias", "residual", "silu"),
    ),
    "shift-then-scale": (lambda x, b, t: (norm(x) + b) * spread(t), ("film",)),
    "full-broadcast": (lambda x, b, t: norm(x) + jnp.broadcast_to(b, x.shape), ("film",)),
    "own-input-bias": (lambda x, b, t: norm(x + spread(t), input_bias=b), ("input_bias",)),
    "own-activation": (lambda x, b, t: relu(norm(x, activation="silu") + b), ("silu",)),
    "scaled-activation": (
        lambda x, b, t: relu(norm(x, activation="silu") * b),
        ("recomputation", "silu"),
    ),
    "own-residual": (lambda x, b, t: norm(x, residual=x) * b, ("residual",)),
    "channels-first": (
        lambda x, b, t: relu(norm(x.transpose(0, 3, 1, 2), channel_axis=1) * t[..., None, None]),
        ("film", "relu"),
    ),
    "mapped": (
        lambda x, b, t: jax.vmap(lambda x, t: relu(norm((x + t)[None], b)[0] * t + x))(x, t),
        ("film", "input_bias", "residual", "relu"),
    ),
    "maximum-is-no-relu": (lambda x, b, t: jnp.maximum(norm(x), 0), UNNAMED),
    "residual-of-a-layer-norm": (lambda x, b, t: jaxconv.layer_norm(x) + x, ("residual",)),
    "modulated-layer-norm": (lambda x, b, t: jaxconv.layer_norm(x) * spread(t), ("film",)),
    "gate": (lambda x, b, t: norm(x) * x, ()),
    "add-along-a-position": (lambda x, b, t: norm(x + b[:6, None]) + b[:6, None], ()),
    "input-used-twice": (lambda x, b, t: twice(x + b, norm, abs), ()),
    "result-used-twice": (lambda x, b, t: twice(norm(x), relu, abs), ()),
    "added-to-itself": (lambda x, b, t: (lambda y: y + y)(norm(x)), ()),
}


@pytest.mark.parametrize("name", NORMS)
def test_around_a_norm(name):
    function, expected = NORMS[name]
    assert fused(function, X, BIAS, PER_SAMPLE) == [expected]


def test_two_norms_share_one_add():
    assert sorted(fused(lambda x, y: relu(norm(x) + norm(y)), X, X * X)) == [
        (),
        ("residual", "relu"),
    ]


def test_a_bias_between_a_conv_and_a_norm_goes_to_the_norm():
    assert fused(lambda x, w, b: norm(conv(x, w) + b), X, W, BIAS) == [(), ("input_bias",)]


def test_axes_of_size_one():
    x, w = X[:1, :1], W[..., :1]
    assert fused(lambda x, w, b: relu(conv(x, w)[0] + b[:1]), x, w, BIAS) == [("bias", "relu")]
    assert fused(lambda x, b: norm(x + b) * b + x, x, BIAS) == [("film", "input_bias", "residual")]


@pytest.mark.cuda_build
def test_a_models_channels_first_depthwise_conv_runs_channels_last_on_a_gpu():
    x, w = normal(0, (2, 8, 6, 6)), normal(1, (8, 1, 3, 3))

    def engines(module, transform=lambda f: f):
        conv = lambda x, w: module.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=8)
        return jaxconv.explain(transform(conv), "cuda")(x, w)[0].engines

    assert engines(jaxconv) == ("implicit-gemm",)
    assert engines(jax.lax, jaxconv.accelerate) == ("depthwise-scalar",)


def test_a_stem_saves_its_input_and_no_rearranged_copy():
    def stem(x, w):
        return jax.lax.conv_general_dilated(
            x, w, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), precision="highest"
        )

    x, w = normal(0, (2, 12, 12, 3)), normal(1, (3, 3, 3, 8))
    check(stem, x, w)
    _, pullback = jax.vjp(lambda w: jaxconv.accelerate(stem)(x, w), w)
    assert [leaf.shape for leaf in jax.tree.leaves(pullback) if leaf.size >= x.size] == [x.shape]


@pytest.mark.cuda_build
@pytest.mark.parametrize(("batch", "calls"), [(8, [["dx", "dw"]]), (128, [["dx"], ["dw"]])])
def test_a_large_dx_may_take_the_place_of_x(batch, calls):
    shapes = [jax.ShapeDtypeStruct(s, "bfloat16") for s in ((batch, 64, 64, 128), (5, 5, 128, 3))]
    gradients = jax.grad(jaxconv.accelerate(lambda x, w: (conv(x, w) ** 2).sum()), (0, 1))
    lowered = lower_for_cuda(gradients, *shapes)
    assert [call.results for call in custom_calls(lowered) if "backward" in call.target] == calls
