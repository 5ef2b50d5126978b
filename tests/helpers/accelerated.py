"""Compares a function with its accelerated form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from helpers.support import assert_accurate, normal

X, W = normal(0, (4, 6, 6, 8)), normal(1, (3, 3, 8, 8), scale=0.1)
DEPTHWISE, BIAS = normal(2, (3, 3, 1, 8), scale=0.3), normal(3, (8,))


def conv(x, w, padding="SAME", module=lax, **keywords):
    return module.conv_general_dilated(
        x,
        w,
        (1, 1),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // w.shape[-2],
        precision="highest",
        **keywords,
    )


def snake(z, a):
    return z + jnp.sin(a * z) ** 2 / (a + 1e-9)


def made_up(z, a):
    """With three coefficients, a custom rule within a custom rule's function, and a branch."""
    bump = jax.nn.softplus(z - a) * jnp.cos(z / a**2)
    return jnp.where(z > 0.5 * a, jnp.tanh(bump), bump * jnp.exp(-(z**2)))


def assert_close(ours, stock, tolerance=3e-5):
    """Relative to the largest value of all, since a gradient that should be zero is only noise."""
    assert jax.tree.structure(ours) == jax.tree.structure(stock)
    ours, stock = jax.tree.leaves(ours), jax.tree.leaves(stock)
    scale = max(np.abs(np.float64(leaf)).max() for leaf in stock)
    for a, b in zip(ours, stock, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=0, atol=tolerance * scale)


def with_pullback(function):
    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jax.tree.map(lambda a: 0 * a + normal(9, a.shape, a.dtype), y))

    return run


def check(stock, *args, ours=None, tolerance=3e-5):
    """Values and gradients agree, and XLA has no op left. Returns what `explain` says."""
    ours = with_pullback(ours or jaxconv.accelerate(stock))
    with jaxconv.options(implementation="native"):
        records = jaxconv.explain(ours)(*args)
        got = jax.jit(ours)(*args)
    assert records and all(r.engines and "xla" not in r.engines for r in records), records
    for a, b in zip(got, jax.jit(with_pullback(stock))(*args), strict=True):
        assert_close(a, b, tolerance)
    return records


def assert_as_accurate_as_stock(function, *arrays):
    """For arrays of 16 bits, against the same function in float32."""

    def results(function, *arrays):
        y, pullback = jax.vjp(function, *arrays)
        return dict(enumerate((y, *pullback(jnp.asarray(normal(9, y.shape, "bfloat16"), y.dtype)))))

    with jaxconv.options(implementation="native"):
        ours = jax.jit(results, static_argnums=0)(jaxconv.accelerate(function), *arrays)
    with jax.default_device(jax.devices("cpu")[0]), jaxconv.options(implementation="xla"):
        stock = jax.jit(results, static_argnums=0)(function, *arrays)
        exact = jax.jit(results, static_argnums=0)(function, *map(np.float32, arrays))
    assert_accurate(ours, jax.tree.map(np.float64, exact), stock)


MESHES = ("Auto", "Explicit", "shard_map")


def check_with_a_sharded_batch(how, stock, x, *parameters):
    """Gradients agree on four CPU devices, and nothing is gathered. Returns what `explain` says."""
    loss = lambda f: lambda *a: sum(jax.numpy.sin(y).sum() for y in jax.tree.leaves(f(*a)))
    step = lambda f: jax.jit(jax.grad(loss(f), range(1 + len(parameters))))
    kind, split = getattr(jax.sharding.AxisType, how, jax.sharding.AxisType.Auto), jax.P("d")
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))):
        specs = {"in_specs": (split, *[jax.P()] * len(parameters)), "out_specs": split}
        ours = step(
            jaxconv.accelerate(jax.shard_map(stock, **specs) if how == "shard_map" else stock)
        )
        arguments = jax.device_put(x, split), *parameters
        with jaxconv.options(implementation="native"):
            records, compiled = jaxconv.explain(ours)(*arguments), ours.lower(*arguments).compile()
        assert_close(compiled(*arguments), step(stock)(x, *parameters))
    assert "all-gather" not in compiled.as_text()
    return records
