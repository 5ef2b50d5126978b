"""A gate's gradient makes a norm's result again, so that nothing saves it."""

import jax
import jax.numpy as jnp
import pytest
from helpers import hostile
from helpers.accelerated import (
    BIAS,
    DEPTHWISE,
    MESHES,
    X,
    assert_close,
    check,
    check_with_a_sharded_batch,
    conv,
)
from helpers.support import normal
from jax.nn import sigmoid, silu

import jaxconv

GATE = normal(4, (4, 1, 1, 8))


def norm(x, axes=(1, 2)):
    x = conv(x, DEPTHWISE)
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def excited(h, g):
    return sigmoid(g * h.mean((1, 2), keepdims=True)) * h


def block(x, b, g):
    return excited(silu(norm(x) * b + b[::-1]), g)


def direct(x, b, g):
    h, mean, variance = jaxconv.batch_norm(x, b, input_bias=b, activation="gelu")
    return excited(h, g), mean + variance


def channels_first(x, b, g):
    h = jaxconv.group_norm(x.transpose(0, 3, 1, 2), b, num_groups=2, channel_axis=1)
    return h * sigmoid(g.transpose(0, 3, 1, 2) * h.mean((2, 3), keepdims=True))


GATED = {
    "instance": block,
    "batch": lambda x, b, g: excited(silu(norm(x, (0, 1, 2)) * b), g),
    "layer": lambda x, b, g: excited(norm(x, 3) + b, g),
    "rms": lambda x, b, g: excited(jaxconv.rms_norm(x, b), g),
    "direct": direct,
    "channels-first": channels_first,
    "snake": lambda x, b, g: excited((z := norm(x)) + jnp.sin(b * z) ** 2, g),
    "broadcast": lambda x, b, g: (
        (h := silu(norm(x))) * jnp.broadcast_to(g * h.mean((1, 2), keepdims=True), x.shape)
    ),
    "forked": lambda x, b, g: excited(jaxconv.layer_norm(x, b), g) + x,
    "scan": lambda x, b, g: jax.lax.scan(lambda x, g: (block(x, b, g), None), x, g[:2, None])[0],
    "vmap": lambda x, b, g: jax.vmap(block, (0, None, None))(jnp.stack([x, x**2]), b, g),
}
NEAR_MISSES = {
    "remat": jax.checkpoint(block),
    "constant": lambda x, b, g: (h := silu(norm(x))) * 2 + h,
    "as-large": lambda x, b, g: (h := silu(norm(x))) * x + h,
    "residual": lambda x, b, g: excited(silu(norm(x) + x), g),
    "saved-anyway": lambda x, b, g: excited(h := silu(norm(x)), g) + conv(h, DEPTHWISE),
}


def recomputes(records):
    return any("recomputation" in record.fused for record in records)


@pytest.mark.parametrize("name", GATED | NEAR_MISSES)
def test_results_and_gradients(name):
    assert recomputes(check((GATED | NEAR_MISSES)[name], X, BIAS, GATE)) == (name in GATED)


def gradient(function, wanted):
    return jax.grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), wanted)


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: gradient(f, 2),
        lambda f: gradient(jax.checkpoint(f), (0, 2)),
        lambda f: gradient(gradient(f, 2), (0, 1, 2)),
        lambda f: lambda *arrays: jax.jvp(gradient(f, (0, 2)), arrays, arrays),
    ],
    ids=["gate-alone", "inside-a-remat", "twice", "forward-over-reverse"],
)
def test_other_derivatives(derivative):
    with jaxconv.options(implementation="native"):
        ours = jax.jit(derivative(jaxconv.accelerate(block)))(X, BIAS, GATE)
    assert_close(ours, jax.jit(derivative(block))(X, BIAS, GATE))


@pytest.mark.host
@pytest.mark.parametrize("how", MESHES)
def test_a_sharded_batch(how):
    assert recomputes(check_with_a_sharded_batch(how, block, X, BIAS, GATE[:1]))


@pytest.mark.parametrize("seed", range(6))
def test_hostile_data(seed, monkeypatch):
    monkeypatch.setattr(hostile.Program, "STEPS", "excited")
    assert not list(hostile.faults_of(seed))
