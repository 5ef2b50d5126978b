"""Nothing depends on the order in which the passes visit a graph."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import hostile
from helpers.accelerated import BIAS, W, X, conv

import jaxconv
from jaxconv._graph.program import Program

pytestmark = pytest.mark.host


def contested(x):
    """Each add could go to either of two ops."""
    norm = lambda x: jaxconv.group_norm(x, num_groups=2)
    h = jax.nn.relu(conv(x, W) + BIAS + (conv(x, 2 * W) + BIAS) + x)
    return norm(norm(h) + BIAS) + norm(conv(h, W) + BIAS)


def drawn(seed):
    parameter = lambda make, _: jnp.asarray(make(np.random.default_rng(0), ""), "float32")
    return lambda x: hostile.Program(seed, parameter)(jnp.tile(x, (1, 2, 2, 4)))


@pytest.mark.parametrize("function", [contested, *map(drawn, range(6))])
def test_shuffled_visits_give_the_same_program(function, monkeypatch):
    def lowered():
        jax.clear_caches()
        with jaxconv.options(implementation="native"):
            return jax.jit(jaxconv.accelerate(lambda x: function(x))).lower(X).as_text()

    def shuffled(self, places, offer, settle=Program._settle):
        settle(self, random.Random(len(places)).sample(list(places), len(places)), offer)

    expected = lowered()
    monkeypatch.setattr(Program, "_settle", shuffled)
    assert "custom_call" in expected and lowered() == expected
