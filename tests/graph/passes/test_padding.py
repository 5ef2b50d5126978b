"""Pads and joins that a convolution reads in place."""

import jax
import jax.numpy as jnp
import pytest
from helpers.accelerated import BIAS, W, X, assert_close, check, conv, with_pullback
from helpers.neighbours import always
from helpers.support import normal
from jax import lax

import jaxconv
from jaxconv._graph import costs

EDGES = ((0, 0), (1, 1), (2, 0), (0, 0))


def copies(function, *args):
    """The concatenations that XLA gets."""
    with jaxconv.options(implementation="native"):
        return jax.jit(function).lower(*args).compile().as_text().count(" concatenate(")


def by_hand(x):
    return jnp.concatenate([x[:, -1:], x, x[:, :1]], 1)


PADS = {
    **{mode: lambda x, mode=mode: jnp.pad(x, EDGES, mode) for mode in ("wrap", "reflect", "edge")},
    "by-hand": by_hand,
    "two-modes": lambda x: jnp.pad(by_hand(x), ((0, 0), (0, 0), (1, 3), (0, 0)), "edge"),
    "then-zeros": lambda x: jnp.pad(by_hand(x), ((0, 0), (0, 0), (1, 1), (0, 0))),
    "transposed": lambda x: jnp.pad(
        x.swapaxes(1, 3), ((0, 0), (0, 0), (2, 0), (1, 1)), "wrap"
    ).swapaxes(1, 3),
}


@pytest.mark.parametrize("name", PADS)
def test_a_pad_is_gathered(name):
    def layer(x, w, bias):
        return jax.nn.silu(conv(PADS[name](x), w, "VALID") + bias) * x.mean()

    (record,) = check(layer, X, W, BIAS)
    assert record.fused[:2] == ("pad", "bias")
    assert not copies(jaxconv.accelerate(layer), X, W, BIAS)


OTHERS = {
    "symmetric": lambda x: jnp.pad(x, ((0, 0), (2, 2), (0, 0), (0, 0)), "symmetric"),
    "twice-around": lambda x: jnp.pad(x, ((0, 0), (7, 0), (0, 0), (0, 0)), "wrap"),
    "another-array": lambda x: jnp.concatenate([2 * x[:, -1:], x, x[:, :1]], 1),
    "unlike-ends": lambda x: jnp.concatenate([x[:, -1:], x, x[:, -1:]], 1),
    "batch": lambda x: jnp.pad(x, ((1, 0), (0, 0), (0, 0), (0, 0)), "wrap"),
    "zeros-on-its-axis": lambda x: jnp.pad(by_hand(x), ((0, 0), (1, 0), (0, 0), (0, 0))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_copies_keep_their_values(name):
    check(lambda x, w: conv(OTHERS[name](x), w, "VALID"), X, W)


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_the_parts_of_a_concatenation_are_gathered(mode):
    def layer(a, b, w):
        return conv(jnp.pad(jnp.concatenate([a, b], -1), EDGES, mode), w, "VALID")

    arguments = X, X[..., :3], normal(1, (3, 3, 11, 8))
    assert [r.fused[:2] for r in check(layer, *arguments)] == [("concatenation", "pad")] * 2
    assert not copies(jaxconv.accelerate(layer), *arguments)


def test_a_padded_array_with_another_reader_stays():
    def layer(x, w):
        padded = jnp.pad(x, EDGES, "wrap")
        return conv(padded, w, "VALID"), padded

    assert "pad" not in check(layer, X, W)[0].fused


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_an_axis_of_one_position_behind_a_transposition(mode):
    def block(x, w):
        x = jnp.tanh(x)
        padded = jnp.pad(jax.nn.relu(x.swapaxes(0, 2)), ((0, 0), (1, 1), (1, 1), (0, 0)), mode)
        return conv(padded, w, "VALID")

    with always():
        check(block, normal(0, (6, 1, 4, 8)), W)


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_between_norms_and_beside_a_residual(mode):
    def block(x, w):
        layer = lambda h: conv(jnp.pad(h, ((0, 0), (1, 1), (1, 1), (0, 0)), mode), w, "VALID")
        return x + layer(jaxconv.group_norm(layer(x), num_groups=2, activation="silu"))

    with always():
        first, *_, last = check(block, X, W)
    assert {"pad", "moments"} <= set(first.fused)
    assert ("prior group norm" in last.fused) == (mode == "wrap")


def causal(axis):
    def layer(cache, x, w, bias):
        edges = [(0, 0), *((0, 0) if i == axis else (1, 1) for i in (1, 2)), (0, 0)]
        joined = jnp.pad(jnp.concatenate([cache, x], axis), edges)
        return jax.nn.relu(conv(joined, w, "VALID") + bias)

    return layer


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("axis", "cached", "new"), [(1, 2, 4), (1, 2, 1), (2, 1, 3)])
def test_a_join_is_read_in_place(axis, cached, new, mapped):
    parts = [lax.slice_in_dim(normal(n, X.shape), 0, n, axis=axis) for n in (cached, new)]
    layer, arguments = causal(axis), (*parts, W, BIAS)
    ours = jaxconv.accelerate(layer)
    if mapped:
        layer, ours = (jax.vmap(f, (None, 0, None, None)) for f in (layer, ours))
        arguments = parts[0], jnp.stack([parts[1], -parts[1]]), W, BIAS
    with jaxconv.options(implementation="native"):
        assert_close(jax.jit(ours)(*arguments), layer(*arguments))
        (record,) = jaxconv.explain(ours)(*arguments)
    assert "concatenation" in record.fused
    assert "concatenation" in check(layer, *arguments, ours=ours)[0].fused
    assert not copies(with_pullback(ours), *arguments)


@pytest.mark.host
@pytest.mark.cuda_build
def test_a_join_that_pays_in_inference_alone_is_copied_for_training(monkeypatch):
    monkeypatch.setattr(costs, "of_gathering", lambda *_: [0, 1e9])
    ours, arguments = jaxconv.accelerate(causal(1)), (X, X, W, BIAS)
    inference, training = (
        jaxconv.explain(f, "cuda")(*arguments) for f in (ours, with_pullback(ours))
    )
    assert "concatenation" in inference[0].fused and "concatenation" not in training[0].fused


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("channels", "groups", "is_taken"), [(128, 1, True), (4, 1, True), (128, 128, False)]
)
def test_a_gpu_takes_a_join_where_an_engine_reads_it(channels, groups, is_taken):
    kernel = 3, 3, channels // groups, channels
    shapes = (8, 2, 512, channels), (8, 64, 512, channels), kernel, (channels,)
    types = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    (record,) = jaxconv.explain(jaxconv.accelerate(causal(1)), "cuda")(*types)
    assert ("concatenation" in record.fused) == is_taken
