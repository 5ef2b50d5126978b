"""A norm with a floor under its root, on each of the norms' kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import assert_close, check, with_pullback
from helpers.support import normal
from jax import lax

import jaxconv
from jaxconv._core import native


def centred(x, axes):
    return x - x.mean(axes, keepdims=True)


def length(x, axes):
    return jnp.linalg.vector_norm(x, axis=axes, keepdims=True)


def variance(x, axes):
    return x.var(axes, keepdims=True)


# A group has n elements.
SPELLINGS = {
    "length": lambda x, axes, n: x / jnp.maximum(length(x, axes), n**0.5),
    "squares": lambda x, axes, n: x * lax.rsqrt(jnp.maximum(n, (x * x).sum(axes, keepdims=True))),
    "variance": lambda x, axes, n: centred(x, axes) * lax.rsqrt(variance(x, axes).clip(1) + 0.1),
    "deviation": lambda x, axes, n: centred(x, axes) / jnp.sqrt(variance(x, axes) + 0.1).clip(1),
}
GROUPS = {
    "rows": ((3, 5, 7, 32), (3,)),
    "batch": ((4, 24, 24, 32), (0, 1, 2)),
    "instances": ((4, 48, 48, 32), (1, 2)),
    "odd": ((4, 5, 3, 3), (1, 2)),
}


def case(spelling, groups):
    """Half of the groups lie under the floor."""
    shape, axes = GROUPS[groups]
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    x = normal(0, shape) * np.where(normal(1, kept) > 0, 3, 0.3).astype("float32")
    count = float(np.prod([shape[axis] for axis in axes]))
    function = lambda x, scale: jax.nn.silu(SPELLINGS[spelling](x, axes, count) * scale)
    return function, x, normal(2, shape[-1:])


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_values_and_gradients(spelling, groups):
    (record,) = check(*case(spelling, groups))
    assert "silu" in record.fused


@pytest.mark.host
@pytest.mark.parametrize("spelling", ["length", "variance"])
def test_other_derivatives(spelling):
    function, x, scale = case(spelling, "odd")

    def derivatives(f):
        gradient = jax.grad(lambda x: jnp.sin(f(x, scale)).sum())
        return jax.jit(
            lambda x: [jax.jvp(g, (x,), (x**2,)) for g in (gradient, lambda x: f(x, scale))]
        )(x)

    with jaxconv.options(implementation="native"):
        assert_close(derivatives(jaxconv.accelerate(function)), derivatives(function))


@pytest.mark.host
def test_the_plain_form(monkeypatch):
    function, *args = case("length", "instances")
    with jaxconv.options(implementation="native"):
        traced = jax.jit(with_pullback(jaxconv.accelerate(function))).trace(*args)
    monkeypatch.setattr(native, "plan", lambda *call: native.CallPlan([], "no kernels here"))
    lowered = traced.lower()
    assert "jaxconv" in str(traced.jaxpr) and "custom_call" not in lowered.as_text()
    assert_close(lowered.compile()(*args), with_pullback(function)(*args))


def test_a_vector_of_zeros():
    function = lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
    with jaxconv.options(implementation="native"):
        y, pullback = jax.vjp(jax.jit(jaxconv.accelerate(function)), jnp.zeros((4, 32)))
        np.testing.assert_array_equal(y, 0)
        np.testing.assert_allclose(pullback(jnp.ones_like(y))[0], 1e12, rtol=1e-6)
