"""The exact rewrites keep every transformation, and a sharded batch."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from helpers.accelerated import BIAS, W, X, assert_close, conv, with_pullback
from helpers.support import custom_calls, normal
from jax.nn import silu

import jaxconv

pytestmark = pytest.mark.host

WIDE = normal(4, (1, 1, 16, 8), scale=0.3)
AROUND = ((0, 0), (1, 1), (1, 1), (0, 0))


def pooled(x, w):
    h = linen.max_pool(x * BIAS + w[0, 0, 0], (3, 3), (2, 2), "SAME")
    return linen.avg_pool(h, (2, 2), padding="SAME", count_include_pad=False) ** 2


def residual(x, w):
    x = x + conv(silu(jaxconv.group_norm(x, num_groups=2)), w)
    return x + jnp.tanh(conv(x, w))


MODELS = {
    "pooling": pooled,
    "gradient sums": residual,
    "padding": lambda x, w: (
        x
        + conv(jnp.pad(x, AROUND, "wrap"), w, "VALID")
        * conv(jnp.pad(x, AROUND, "reflect"), w, "VALID")
    ),
    "join": lambda x, w: silu(
        conv(jnp.concatenate([jnp.cos(x[:, :2]), x], 1), w, ((0, 0), (1, 1)))
    ),
    "scale": lambda x, w: silu((conv(x, w) - BIAS) * w[0, 0, 0] + x),
    "concatenation": lambda x, w: conv(
        silu(jaxconv.group_norm(jnp.concatenate([x, x * w[0, 0, 0]], -1), num_groups=4)), WIDE
    ),
}


def loss_of(model):
    return lambda x, w: jnp.sin(model(x, w)).sum()


def gradient_of(model):
    return jax.grad(loss_of(model), (0, 1))


def reverse_twice(model):
    return jax.grad(lambda x, w: sum((g**2).sum() for g in gradient_of(model)(x, w)), (0, 1))


def forward_mode(function):
    return lambda x, w: jax.jvp(function, (x, w), (jnp.cos(x), jnp.cos(w)))


def per_example(model):
    return lambda x, w: jax.vmap(gradient_of(model), (0, None))(x[:, None], w)


def ensemble(model):
    return lambda x, w: jax.vmap(gradient_of(model), (None, 0))(x, jnp.stack([w, -w]))


def in_a_loop(model):
    step = lambda x, w: (x + loss_of(model)(x, w) * 1e-3, None)
    return gradient_of(lambda x, w: jax.lax.scan(step, x, jnp.stack([w, -w]))[0])


def exported(model):
    def run(x, w):
        batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 6, 8"), x.dtype)
        export = jax.export.export(
            jax.jit(gradient_of(model)), disabled_checks=jaxconv.export_checks()
        )
        return export(batch, jax.ShapeDtypeStruct(w.shape, w.dtype)).call(x, w)

    return run


TRANSFORMATIONS = {
    "forward": forward_mode,
    "forward over reverse": lambda model: forward_mode(gradient_of(model)),
    "reverse over forward": lambda model: gradient_of(lambda x, w: forward_mode(model)(x, w)[1]),
    "reverse twice": reverse_twice,
    "per example": per_example,
    "ensemble": ensemble,
    "remat": lambda model: gradient_of(jax.checkpoint(model)),
    "scan": in_a_loop,
    "export": exported,
}


def natively(model):
    def ours(x, w):
        with jaxconv.options(implementation="native"):
            return jaxconv.accelerate(model)(x, w)

    return ours


def plainly(model):
    def stock(x, w):
        with jaxconv.options(implementation="xla"):
            return model(x, w)

    return stock


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("rewrite", MODELS)
def test_transformations(rewrite, name):
    model, transform = MODELS[rewrite], TRANSFORMATIONS[name]
    lowered = jax.jit(transform(natively(model))).lower(X, W)
    assert custom_calls(lowered)
    assert_close(lowered.compile()(X, W), jax.jit(transform(plainly(model)))(X, W), 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("rewrite", MODELS)
def test_a_sharded_batch_is_never_gathered(rewrite, kind):
    model, types = natively(MODELS[rewrite]), jax.sharding.AxisType
    axis_type = types.Auto if kind == "Auto" else types.Explicit
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    if kind == "Manual":
        model = jax.shard_map(model, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    with jax.set_mesh(mesh):
        x, w = jax.device_put((X, W), (jax.P("data"), jax.P()))
        compiled = jax.jit(with_pullback(model)).lower(x, w).compile()
        ours = compiled(x, w)
    assert "jaxconv_" in compiled.as_text() and "all-gather" not in compiled.as_text()
    assert_close(ours, jax.jit(with_pullback(plainly(MODELS[rewrite])))(X, W))
