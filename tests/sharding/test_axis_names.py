"""Norms whose statistics span the devices of a `shard_map` or a `pmap`."""

import contextlib
import re

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import W, assert_close, conv, with_pullback
from helpers.neighbours import always
from helpers.support import normal
from jax import lax

import jaxconv
from jaxconv._norm import by_channel

pytestmark = pytest.mark.host

X = normal(0, (8, 6, 6, 8)) * np.arange(1, 9, dtype="float32")[:, None, None, None] + 2


def on_devices(local, check_vma=True):
    """`local(parameters, x)` gives each device's result, and a state that all share."""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "d")
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": (jax.P("d"), jax.P())}
    return jax.shard_map(local, mesh=mesh, **specs, check_vma=check_vma)


def of_linen(module=nn, **options):
    layer = module.BatchNorm(False, axis_name="d", **options)
    variables = layer.init(jax.random.key(0), X)
    apply = lambda p, x: layer.apply({**variables, "params": p}, x, mutable="batch_stats")
    return apply, variables["params"]


def of_haiku():
    layer = lambda x, name: hk.BatchNorm(True, True, 0.9, cross_replica_axis=name)(x, True)
    net = hk.without_apply_rng(hk.transform_with_state(layer))
    parameters, state = net.init(jax.random.key(0), X, None)
    return lambda p, x: net.apply(p, state, x, "d"), parameters


def block_of(apply, parameters):
    def local(parameters, x):
        y, state = apply(parameters["norm"], conv(x, parameters["w"]))
        return conv(jax.nn.silu(y), parameters["w"]), state

    noisy = jax.tree.map(lambda p: p + normal(3, p.shape, scale=0.3), parameters)
    return local, {"norm": noisy, "w": W}


def exchanges(function, *args):
    return len(re.findall(r"stablehlo\.all_reduce", jax.jit(function).lower(*args).as_text()))


LIBRARIES = {
    "linen": of_linen,
    "two passes": lambda: of_linen(use_fast_variance=False),
    "haiku": of_haiku,
}
TAKERS = {
    "own kernels": contextlib.nullcontext,
    "both neighbours": always,
    "writer": lambda: always(readers=False),
    "reader": lambda: always(writers=False),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("library", "takers"),
    [
        *((name, "own kernels") for name in LIBRARIES),
        *(("linen", name) for name in list(TAKERS)[1:]),
    ],
)
def test_a_written_norm(library, takers, check_vma):
    local, parameters = block_of(*LIBRARIES[library]())
    stock = with_pullback(on_devices(local, check_vma))
    with TAKERS[takers](), jaxconv.options(implementation="native"):
        ours = with_pullback(jaxconv.accelerate(on_devices(local, check_vma)))
        for a, b in zip(*(jax.jit(f)(parameters, X) for f in (ours, stock)), strict=True):
            assert_close(a, b, 1e-4)
        (norm,) = (r for r in jaxconv.explain(ours)(parameters, X) if r.op == "batch norm")
    assert "xla" not in norm.engines and norm.collectives == ("all-reduce",)
    assert ("into the next convolution" in norm.fused) == (takers in ("both neighbours", "reader"))


@pytest.mark.parametrize("takers", TAKERS)
def test_one_exchange_in_each_direction(takers):
    local, parameters = block_of(*of_linen())
    with TAKERS[takers](), jaxconv.options(implementation="native"):
        ours = jaxconv.accelerate(on_devices(local))
        loss = lambda x: jnp.sin(ours(parameters, x)[0])
        assert exchanges(loss, X) == 1
        assert exchanges(with_pullback(loss), X) == 2


@pytest.mark.parametrize("rows", [32, 2], ids=["few devices", "many"])
def test_the_function_beside_a_large_mean(rows, monkeypatch):
    monkeypatch.setattr(by_channel, "_MOST_ROWS", rows)
    jax.clear_caches()
    x = X + np.float32(1e4)

    def local(_, x):
        y, *moments = jaxconv.batch_norm(x, axis_name="d")
        return y, moments

    with jaxconv.options(implementation="native"):
        y, (_, variance) = jax.jit(on_devices(local))((), x)
    exact, axes = np.float64(x), (0, 1, 2)
    np.testing.assert_allclose(variance, exact.var(axes), rtol=1e-5)
    np.testing.assert_allclose(y, (exact - exact.mean(axes)) / exact.std(axes), atol=3e-4)


def test_the_layer_under_pmap():
    (local, parameters), ours = block_of(*of_linen()), block_of(*of_linen(jaxconv.linen))[0]

    def step(f):
        loss = lambda p, x: jnp.sin(f(p, x)[0]).sum()
        return jax.pmap(jax.grad(loss, (0, 1)), "d", in_axes=(None, 0), backend="cpu")

    arguments = parameters, X.reshape(4, 2, *X.shape[1:])
    assert_close(step(ours)(*arguments), step(local)(*arguments), 1e-4)
    assert "jaxconv_group_norm_backward" in step(ours).lower(*arguments).as_text()


@pytest.mark.parametrize("takers", ["own kernels", "both neighbours"])
def test_higher_derivatives(takers):
    local, parameters = block_of(*of_linen())

    def curvature(f):
        slope = jax.grad(lambda x: sum(jnp.sin(a).sum() for a in jax.tree.leaves(f(parameters, x))))
        return jax.jit(lambda x: jax.jvp(slope, (x,), (jnp.cos(x),)))(X)

    with TAKERS[takers](), jaxconv.options(implementation="native"):
        ours = curvature(jaxconv.accelerate(on_devices(local)))
    assert_close(ours, curvature(on_devices(local)), 1e-4)


mean = lambda x: x.mean((0, 1, 2))
PARTLY = {
    "the mean alone": lambda x: (lax.pmean(mean(x), "d"), mean(x * x)),
    "variances of each device": lambda x: (
        m := lax.pmean(mean(x), "d"),
        lax.pmean(mean(x * x) - mean(x) ** 2, "d") + m**2,
    ),
    "its data too": lambda x: (
        lax.pmean(mean(x), "d"),
        lax.pmean(mean(lax.pmean(x, "d") * x), "d"),
    ),
    "groups of devices": lambda x: [
        lax.pmean(mean(v), "d", axis_index_groups=[[0, 1], [2, 3]]) for v in (x, x * x)
    ],
}


@pytest.mark.parametrize("name", PARTLY)
def test_other_exchanges_stay_with_xla(name):
    def local(w, x):
        x = conv(x, w)
        first, second = PARTLY[name](x)
        return (x - first) * lax.rsqrt(second - first**2 + 100), ()

    stock = on_devices(local, check_vma=False)
    with jaxconv.options(implementation="native"):
        assert_close(jax.jit(jaxconv.accelerate(stock))(W, X), jax.jit(stock)(W, X))
        assert "jaxconv_group_norm" not in jax.jit(jaxconv.accelerate(stock)).lower(W, X).as_text()
