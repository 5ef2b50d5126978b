"""Circular padding of a split sample, whose halos go round a ring of devices."""

import jax.numpy as jnp
import pytest
from helpers.accelerated import assert_close
from helpers.splits import (
    arrays,
    check,
    explained,
    make_mesh,
    outcome_of,
    run_whole,
    with_gradients,
)
from jax import NamedSharding, P, lax

import jaxconv

pytestmark = pytest.mark.host
WIDTH, X, DENSE = P(None, None, "d"), (2, 6, 16, 8), (3, 3, 8, 8)


def wrapped(x, w, stride=1, axes=(1, 2)):
    edges = [(len(w) // 2, len(w) // 2 - (stride - 1)) if i in axes else (0, 0) for i in range(4)]
    padding = [(0, 0) if i in axes else (1, 1) for i in (1, 2)]
    numbers, padded = ("NHWC", "HWIO", "NHWC"), jnp.pad(x, edges, "wrap")
    return lax.conv_general_dilated(padded, w, (stride, stride), padding, None, None, numbers)


@pytest.mark.parametrize("spec", [WIDTH, P(None, "e", "d"), P("e", None, None, "d")], ids=str)
@pytest.mark.parametrize(("stride", "axes"), [(1, (1, 2)), (2, (1, 2)), (1, (2,)), (1, (1,))])
def test_circular_padding_goes_round_the_devices(stride, axes, spec):
    layer = lambda x, w: jnp.tanh(wrapped(x, w, stride, axes))
    case = arrays((2, 8, 16, 8), DENSE), make_mesh("auto", d=4, e=2), (spec, P())
    ours = check(layer, *case)
    assert ours.calls >= 2 and (len(spec) == 4 or not ours.gathers)  # Channels need dy's others.
    assert "pad" in explained(layer, *case)[0].fused


@pytest.mark.parametrize("width", [16, 18, 4], ids=["even", "uneven", "narrow-shards"])
def test_circular_padding_of_any_width(width):
    x, w = arrays((2, 6, width, 8), (5, 5, 8, 8))
    mesh = make_mesh("auto", d=4)
    layer = lambda x, w: wrapped(lax.with_sharding_constraint(x, NamedSharding(mesh, WIDTH)), w)
    outcome = outcome_of(with_gradients(jaxconv.accelerate(layer)), x, w)
    assert_close(outcome.results, run_whole(wrapped, (x, w)), 1e-4)


def test_a_padding_mode_on_an_explicit_mesh():
    numbers = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "padding_mode": "wrap"}
    layer = lambda x, w: jaxconv.conv_general_dilated(x, w, (1, 1), "SAME", **numbers)
    ours = check(layer, arrays(X, DENSE), make_mesh("explicit", d=4), (WIDTH, P()))
    assert ours.calls >= 2 and not ours.gathers
