"""Drawn programs whose layers stand among steps that stop gradients, or that are not of floats.

ODD_SEEDS sets how many are drawn.
"""

import contextlib
import functools
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import assert_close, conv, snake
from helpers.neighbours import always
from helpers.support import lower_for_cuda, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.lax import stop_gradient

import jaxconv
from jaxconv._core.notes import Inquiry, explaining

C = 8
EDGES = [(0, 0), (1, 1), (1, 1), (0, 0)]


def normalised(x, axes):
    x -= x.mean(axes, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + 0.1)


def doubled(x):
    return x.repeat(2, 1).repeat(2, 2)


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvps(lambda dx, _, x: dx / (1 + x * x))

# Each takes x and a function that gives a new parameter of some shape.
LAYERS = {
    "conv": lambda x, p: conv(x, p(3, 3, C, C)),
    "biased": lambda x, p: conv(x, p(3, 3, C, C)) + p(C),
    "depthwise": lambda x, p: conv(x, p(3, 3, 1, C)) + p(C),
    "residual": lambda x, p: x + conv(jax.nn.silu(x), p(3, 3, C, C)),
    "frozen branch": lambda x, p: stop_gradient(conv(x, p(3, 3, C, C))) + x,
    "frozen norm branch": lambda x, p: stop_gradient(normalised(x, (1, 2)) * p(C)) + x,
    "scaled": lambda x, p: (conv(x, p(1, 1, C, C)) - p(C)) * p(C) + p(C),
    "standardised": lambda x, p: conv(x, normalised(p(3, 3, C, C), (0, 1, 2)) * p(C)),
    "wrapped": lambda x, p: conv(jnp.pad(x, EDGES, "wrap"), p(3, 3, C, C), "VALID"),
    "padded": lambda x, p: conv(jnp.pad(x, EDGES), p(3, 3, C, C), "VALID"),
    "upsampled": lambda x, p: conv(doubled(x), p(3, 3, C, C))[:, ::2, ::2],
    "joined": lambda x, p: conv(jnp.concatenate([x, stop_gradient(x)], -1), p(3, 3, 2 * C, C)),
    "joined data": lambda x, p: conv(jnp.concatenate([x, p(*x.shape)], -1), p(1, 1, 2 * C, C)),
    "gated": lambda x, p: conv(x * jax.nn.sigmoid(p(len(x), 1, 1, C)), p(1, 1, C, C)),
    "instance norm": lambda x, p: normalised(x, (1, 2)) * p(C) + p(C),
    "batch norm": lambda x, p: normalised(x, (0, 1, 2)) * p(C) + p(C),
    "layer norm": lambda x, p: normalised(x, 3) * p(C),
    "max pooling": lambda x, p: nn.max_pool(x, (2, 2), padding="SAME"),
    "average pooling": lambda x, p: nn.avg_pool(x, (2, 2), padding="SAME"),
}
STEPS = {
    "stop": lambda x, p: stop_gradient(x),
    "sign": lambda x, p: jnp.sign(x - 0.1),
    "step": lambda x, p: jnp.where(x > 0.1, 1.0, 0.0).astype(x.dtype),
    "mask": lambda x, p: ((x > 0.1) & ~(x > p(C) + 1)).astype(x.dtype),
    "threshold": lambda x, p: jnp.where(x > p(C), x, 0),
    "masked": lambda x, p: x * (x > p(C)),
    "only a parameter": lambda x, p: jnp.where(x > 0.1, p(C), 0),
    "stopped factor": lambda x, p: x * stop_gradient(jnp.sin(p(C) * x)),
    "spike": lambda x, p: spike(x - p(C)),
    "straight through": lambda x, p: x + stop_gradient(jnp.sign(x - 0.1) - x),
    "integers": lambda x, p: jnp.maximum((3 * x).astype("int32"), 0).astype(x.dtype),
    "clipped bytes": lambda x, p: jnp.clip(abs(9 * x).astype("uint8"), 1, 6).astype(x.dtype) / 6,
    "joined integers": lambda x, p: jnp.maximum(
        jnp.concatenate(jnp.split((3 * x).astype("int8"), 2, -1), -1), 0
    ).astype(x.dtype),
    "complex": lambda x, p: abs(jnp.tanh(lax.complex(x, 1 + 0 * x) / 4)),
    "float8": lambda x, p: jax.nn.relu(x.astype("float8_e4m3fn")).astype(x.dtype),
    "finite": lambda x, p: jnp.nan_to_num(x),
    "dropout": lambda x, p: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, x.shape), x, 0),
    "relu": lambda x, p: jax.nn.relu(x),
    "maximum": lambda x, p: jnp.maximum(x, 0),
    "named": lambda x, p: checkpoint_name(x, "kept"),
    "silu": lambda x, p: jax.nn.silu(x),
    "tanh": lambda x, p: jnp.tanh(x),
    "snake": lambda x, p: snake(x, 2 + p(C)),
    "bias": lambda x, p: x + p(C),
}


def draw(seed):
    """The parts' names, and a function of x and the parameters with its arguments."""
    rng, names = np.random.default_rng(seed), []
    for _ in range(3):
        names += [*rng.choice(list(STEPS), rng.integers(3)), rng.choice(list(LAYERS))]
    names += list(rng.choice(list(STEPS), rng.integers(3)))
    return list(map(str, names)), *program_of(names, rng)


def program_of(names, rng, shape=(2, 6, 6, C)):
    parameters, stopped = [], []

    def run(x, p):
        return functools.reduce(lambda x, name: (LAYERS | STEPS)[name](x, p), names, x)

    def new(*shape):
        parameters.append(normal(len(parameters) + 1, shape, scale=0.3))
        stopped.append(rng is not None and rng.random() < 0.15)
        return jnp.asarray(parameters[-1])

    def function(x, *given):
        left = (stop_gradient(a) if stops else a for a, stops in zip(given, stopped, strict=True))
        return run(x, lambda *_: next(left))

    jax.eval_shape(lambda x: run(x, new), x := normal(0, shape))
    return function, (x, *parameters)


def with_reach(function, reached):
    """y and the gradients. `reached` gets the arguments whose gradient is no symbolic zero."""

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def watched(index, array):
        return array

    def backward(index, _, gradient):
        if isinstance(gradient, SymbolicZero):
            return (None,)
        reached.add(index)
        return (gradient,)

    watched.defvjp(lambda _, array: (array.value, None), backward, symbolic_zeros=True)

    def run(*arrays):
        y, pullback = jax.vjp(lambda *own: function(*map(watched, range(len(own)), own)), *arrays)
        return y, pullback(jnp.cos(y))

    return run


def check(function, arrays, is_eager_to_fuse):
    stocks, ours = set(), set()
    expected = jax.jit(with_reach(function, stocks))(*arrays)
    with always() if is_eager_to_fuse else contextlib.nullcontext():
        with jaxconv.options(implementation="native"):
            found = jax.jit(with_reach(jaxconv.accelerate(function), ours))(*arrays)
        with explaining(Inquiry("cuda")):
            lower_for_cuda(with_reach(jaxconv.accelerate(function), ours), *arrays)
    assert ours <= stocks
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-4)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("seed", range(int(os.getenv("ODD_SEEDS", "16"))))
def test_a_drawn_program(seed):
    names, function, arrays = draw(seed)
    print(names)
    check(function, arrays, seed % 2)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize(
    "names",
    [
        "conv, tanh, depthwise, snake",
        "conv, snake, depthwise, relu",
        "conv, silu, conv, maximum",
        "conv, stop, conv",
        "conv, step, conv",
        "conv, integers, conv",
    ],
)
def test_a_listed_program(names):
    check(*program_of(names.split(", "), None), is_eager_to_fuse=True)


def test_an_infinity_behind_stop_gradient_does_not_reach_a_gradient():
    def loss(first, second, x):
        return conv(jnp.tanh(stop_gradient(conv(x, first))), second).sum()

    x, w = normal(0, (2, 6, 6, C)), normal(1, (3, 3, C, C))
    x[0, 0, 0, 0] = np.inf
    with always(), jaxconv.options(implementation="native"):
        gradient = jax.jit(jax.grad(jaxconv.accelerate(loss)))(w, w, x)
    np.testing.assert_array_equal(gradient, 0)
