"""Compares a function with its accelerated form."""

import jax
import numpy as np
from jax import lax
from support import normal

import jaxconv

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
