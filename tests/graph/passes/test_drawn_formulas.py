"""Random formulas that are norms or nearly so. Whatever `accelerate` takes must stay the same."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import assert_close, with_pullback
from helpers.support import custom_calls
from jax import lax

import jaxconv

pytestmark = pytest.mark.host


def draw_formula(rng):
    """A function and its arguments. Equal sizes let a slip in the axes go through."""
    pick = lambda *options: options[rng.integers(len(options))]
    slips = lambda right, *wrong: pick(*wrong) if rng.random() < 0.04 else right
    shape = pick((4, 4, 4), (4, 4, 4, 4), (1, 4, 6), (2, 6, 4, 4), (6, 1, 4), (6, 6))
    view = pick(shape, shape, (*shape[:-1], 2, shape[-1] // 2), (shape[0], 2, -1), (-1, shape[-1]))
    view = np.empty(shape).reshape(view).shape
    order = tuple(pick(range(len(view)), range(len(view)), rng.permutation(len(view))))
    inner = tuple(view[i] for i in order)

    def draw_axes():
        axes = tuple(i for i in range(len(view)) if rng.random() < 0.5)
        return axes if np.prod([inner[i] for i in axes]) > 3 else draw_axes()

    def draw_parameter(of):
        axes = pick(
            [len(of) - 1], [len(of) - 1], [1], [0, len(of) - 1], [], rng.integers(len(of), size=2)
        )
        return 1 + rng.random([size if i in axes else 1 for i, size in enumerate(of)], "float32")

    axes, is_centred, is_inside = draw_axes(), pick(True, True, False), pick(True, False)
    mean_axes, inner_axes, square_axes = (slips(axes, draw_axes()) for _ in range(3))
    parameters = [draw_parameter(inner if is_inside else shape) for _ in range(2)]
    stops = [slips(lambda v: v, lax.stop_gradient, lambda v: 1.01 * v, jnp.flip) for _ in range(4)]
    spelling, root, association = (int(rng.integers(3)) for _ in range(3))
    epsilon, has_moments, ending = pick(1e-5, 0.5), pick(True, False), int(rng.integers(3))

    def formula(x, scale, bias):
        u = x.reshape(view).transpose(order)
        mean = stops[0](u.mean(mean_axes, keepdims=True)) if is_centred else 0
        other = stops[1](u.mean(inner_axes, keepdims=True)) if is_centred else 0
        variance = [
            lambda: jnp.mean((u - other) ** 2, square_axes, keepdims=True),
            lambda: jnp.maximum(0, jnp.mean(u * u, square_axes, keepdims=True) - other * other),
            lambda: jnp.expand_dims(
                (u.var if is_centred else (u**2).mean)(square_axes), square_axes
            ),
        ][spelling]()
        spread = stops[2](variance) + epsilon
        gain = [lax.rsqrt, lambda v: 1 / jnp.sqrt(v), lambda v: v**-0.5][root](spread)
        g, b = (scale, bias) if is_inside else (1, 0)
        y = [
            lambda: (stops[3](u) - mean) * gain * g + b,
            lambda: b + (stops[3](u) - mean) * (g * gain),
            lambda: stops[3](u) * (gain * g) + (b - mean * (gain * g)),
        ][association]()
        y = y.transpose(np.argsort(order)).reshape(shape)
        y = y if is_inside else y * scale + bias
        y = [y, jax.nn.silu(y), jax.nn.elu(y + x)][ending]
        return (y, jnp.squeeze(variance), jnp.sin(mean * 1.0)) if has_moments else y

    return formula, (1 + rng.standard_normal(shape, "float32"), *parameters)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, int(os.getenv("FUZZ_SEEDS", "60")), 20))
def test_values_and_gradients_are_stocks(first):
    taken = 0
    for seed in range(first, first + 20):
        formula, args = draw_formula(np.random.default_rng(seed))
        with jaxconv.options(implementation="native"):
            lowered = jax.jit(with_pullback(jaxconv.accelerate(formula))).lower(*args)
        if custom_calls(lowered):
            taken += 1
            expected = jax.jit(with_pullback(formula))(*args)
            assert_close(lowered.compile()(*args), expected, 2e-4)
    assert taken >= 5
