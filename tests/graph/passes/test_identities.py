"""A `custom_vjp` that changes nothing stands in no fusion's way. Any other one stays."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers.accelerated import W, X, check, conv

import jaxconv

pytestmark = pytest.mark.host


def with_rules(backward, forward=lambda x: (x, ())):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(forward, backward)
    return function


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def checked(x, dtype):
    return x


def checked_backward(dtype, _, dy):
    if dy.dtype != dtype:
        raise TypeError(dy.dtype)
    return (dy,)


checked.defvjp(lambda x, dtype: (checked(x, dtype), ()), checked_backward)


def block(between):
    return lambda x, w: jax.nn.relu(between(conv(between(x.repeat(2, 1).repeat(2, 2)), w)))


@pytest.mark.parametrize(
    "between", [with_rules(lambda _, dy: (dy,)), lambda x: checked(x, "float32")]
)
def test_it_is_passed_over(between):
    (record,) = check(block(between), X, W)
    assert set(record.fused) == {"upsampling", "relu"}


OTHERS = {
    "reversal": with_rules(lambda _, dy: (-dy,)),
    "stop": with_rules(lambda _, dy: (None,)),
    "clip": with_rules(lambda _, dy: (dy.clip(-0.1, 0.1),)),
    "another value": with_rules(lambda _, dy: (dy,), lambda x: (2 * x, ())),
    "the value for the gradient": with_rules(lambda x, dy: (x,), lambda x: (x, x)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_stays(name):
    assert [record.fused for record in check(block(OTHERS[name]), X, W)] == [()]


def test_a_rule_that_raises_does_so_only_under_differentiation():
    function = jaxconv.accelerate(block(lambda x: checked(x, "float16")))
    assert jax.jit(function)(X, W).shape == (4, 12, 12, 8)
    with pytest.raises(TypeError, match="float32"):
        jax.grad(lambda x: function(x, W).sum())(X)


def test_hooks_run_as_often_as_in_stock():
    seen, last = [], {}

    def storing(_, dy):
        last["dy"] = dy
        return (dy,)

    def run(wrap, hook):
        seen.clear(), last.clear()
        jax.grad(lambda x: wrap(block(hook))(x, W).sum())(X)
        return [float(jnp.sum(dy)) for dy in (*seen, *last.values())]

    for hook in (with_rules(lambda _, dy: (seen.append(dy) or dy,)), with_rules(storing)):
        stock = run(lambda f: f, hook)
        assert stock and run(jaxconv.accelerate, hook) == pytest.approx(stock, rel=1e-4)
