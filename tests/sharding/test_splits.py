"""Samples that are split over devices: what is exchanged, what is refused, and what shows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers.accelerated import assert_close, conv
from helpers.splits import (
    KINDS,
    arrays,
    check,
    explained,
    make_mesh,
    on_mesh,
    outcome_of,
    run_split,
    run_whole,
    with_gradients,
)
from jax import NamedSharding, P, lax

import jaxconv

pytestmark = pytest.mark.host
MESH_KINDS = pytest.mark.parametrize("kind", KINDS)
WIDTH, CHANNELS = P(None, None, "d"), P(None, None, None, "d")
X, DENSE, DEPTHWISE = (2, 6, 16, 8), (3, 3, 8, 8), (3, 3, 1, 8)
LARGE = (1, 96, 256, 8)
forward = lambda function: function


def norm(x, groups=4):
    return linen.GroupNorm(groups, use_scale=False, use_bias=False).apply({}, x)


def block(x, w):
    return x + conv(jax.nn.silu(jaxconv.group_norm(x, num_groups=4)), w)


SHOWN = {
    "constraint-behind": lambda f, to: lambda x, w: lax.with_sharding_constraint(f(x, w), to),
    "constraint-in-front": lambda f, to: lambda x, w: f(lax.with_sharding_constraint(x, to), w),
    "in_shardings": lambda f, to: jax.jit(f, in_shardings=(to, None)),
    "out_shardings": lambda f, to: jax.jit(f, out_shardings=to),
}


@pytest.mark.parametrize("show", SHOWN.values(), ids=SHOWN)
def test_one_line_shows_the_split_of_an_auto_mesh(show):
    by_width = NamedSharding(make_mesh("auto", d=4), WIDTH)
    layers = lambda x, w: conv(norm(conv(x, w)).swapaxes(1, 2).swapaxes(1, 2), w)
    x, w = arrays(X, DEPTHWISE)
    ours = with_gradients(jaxconv.accelerate(show(layers, by_width)))
    outcome = outcome_of(ours, jax.device_put(x, by_width), w)
    assert_close(outcome.results, run_whole(layers, (x, w)), 1e-4)
    assert outcome.calls == 6 and not outcome.gathers


CHANGES_OF_RANK = {
    "stack": lambda x: jnp.stack([x, 2 * x], 1).reshape(4, *X[1:]),
    "unstack": lambda x: jnp.unstack(x)[1][None],
    "take": lambda x: jnp.take(x, jnp.ones((), int), 0)[None],
    "codebook": lambda x: jnp.eye(8)[x.argmax(-1)],
}


@pytest.mark.parametrize("change", CHANGES_OF_RANK.values(), ids=CHANGES_OF_RANK)
def test_a_split_is_followed_through_a_change_of_rank(change):
    layers = lambda x, w: conv(change(x), w)
    ours = check(layers, arrays(X, DEPTHWISE), make_mesh("auto", d=4), (WIDTH, P()))
    assert ours.calls == 2 and not ours.gathers


def test_a_split_that_does_not_show_is_gathered():
    by_width, (x, w) = NamedSharding(make_mesh("auto", d=4), WIDTH), arrays(X, DEPTHWISE)
    outcome = outcome_of(jaxconv.accelerate(conv), jax.device_put(x, by_width), w)
    assert_close(outcome.results, run_whole(conv, (x, w), forward))
    assert outcome.gathers


def assert_exchanges_as_little(ours, stock, devices=4):
    """A norm's one exchange has three numbers for each device, where stock's has two in all."""
    extra = ours.exchanged.get("all-reduce", 0) * (1 - 2 / (3 * devices))
    assert sum(ours.exchanged.values()) - extra <= sum(stock.exchanged.values())


@pytest.mark.optimised
@pytest.mark.parametrize("transform", [forward, with_gradients], ids=["decoding", "training"])
@pytest.mark.parametrize(("kind", "upsampling"), [("auto", "resize"), ("explicit", "repeat")])
def test_a_decoder_needs_no_more_than_stock(kind, upsampling, transform):
    def decoder(x, w):
        residual = lambda x: x + conv(jax.nn.silu(norm(conv(jax.nn.silu(norm(x)), w))), w)
        x, large = residual(x), (1, 64, 128, 16)
        if upsampling == "resize":
            x = jax.image.resize(x, large, "nearest")
        else:
            x = jnp.broadcast_to(x[:, :, None, :, None], (1, 32, 2, 64, 2, 16))
            x = x.reshape(large, out_sharding=WIDTH)
        return conv(residual(conv(x, w)), w[..., :3])

    case = decoder, arrays((1, 32, 64, 16), (3, 3, 16, 16)), make_mesh(kind, d=4), (WIDTH, P())
    ours, stock = (run_split(*case, name, transform) for name in ("auto", "xla"))
    assert_close(ours.results, stock.results, 1e-4)
    assert ours.calls and not ours.gathers
    assert_exchanges_as_little(ours, stock)
    assert ours.temporary <= 1.1 * stock.temporary


def with_a_batch_norm(x, w):
    y = conv(x, w)
    return jax.nn.relu((y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5))


@pytest.mark.optimised
@pytest.mark.parametrize("transform", [forward, with_gradients], ids=["forward", "gradients"])
@pytest.mark.parametrize("implementation", ["native", "auto"])
@pytest.mark.parametrize(
    ("layer", "x", "w"),
    [
        (conv, LARGE, DENSE),
        (conv, LARGE, (3, 3, 8, 32)),
        (conv, LARGE, (3, 3, 2, 8)),
        (conv, (2, 8, 32, 32), (3, 3, 32, 32)),
        (with_a_batch_norm, LARGE, DEPTHWISE),
    ],
    ids=["dense", "widening", "grouped", "small-map", "batch-norm"],
)
def test_one_layer_needs_no_more_than_stock(layer, x, w, implementation, transform):
    case = layer, arrays(x, w), make_mesh("auto", d=4), (WIDTH, P())
    ours, stock = (run_split(*case, name, transform) for name in (implementation, "xla"))
    assert_close(ours.results, stock.results, 1e-3)
    assert ours.calls or implementation == "auto"
    assert_exchanges_as_little(ours, stock)
    assert ours.temporary <= 1.1 * stock.temporary


def test_a_kernels_gradient_alone_exchanges_no_more_than_stock():
    def of_kernel(layer):
        return jax.grad(lambda x, w: jnp.sin(layer(x, w)).sum(), 1)

    case = conv, arrays((1, 8, 32, 3), (3, 3, 3, 64)), make_mesh("auto", d=4), (WIDTH, P())
    ours, stock = (run_split(*case, name, of_kernel) for name in ("native", "xla"))
    assert_close(ours.results, stock.results, 1e-4)
    assert ours.calls == 2
    assert ours.exchanged["collective-permute"] <= stock.exchanged["collective-permute"]


@MESH_KINDS
@pytest.mark.parametrize("w", [DEPTHWISE, (3, 3, 2, 8)], ids=["depthwise", "grouped"])
def test_whole_groups_need_no_collective(kind, w):
    placed = CHANNELS if kind == "explicit" else None
    layers = lambda x, w: jaxconv.group_norm(conv(x, w, out_sharding=placed), num_groups=4)
    ours = run_split(layers, arrays(X, w), make_mesh(kind, d=4), (CHANNELS, CHANNELS))
    assert ours.calls == 4 and not ours.exchanged


@MESH_KINDS
@pytest.mark.parametrize(
    ("specs", "y"),
    [((P(), CHANNELS), CHANNELS), ((CHANNELS, WIDTH), P())],
    ids=["outputs", "inputs"],
)
def test_a_dense_convolution_needs_one_sum_of_an_activation(kind, specs, y):
    layer = lambda x, w: conv(x, w, out_sharding=y if kind == "explicit" else None)
    ours = run_split(layer, arrays(X, DENSE), make_mesh(kind, d=4), specs)
    assert ours.calls == 2 and ours.exchanged == {"all-reduce": 4 * np.prod(X)}


@MESH_KINDS
def test_a_convolution_exchanges_its_halos_and_a_norm_its_statistics(kind):
    case = arrays(X, DENSE), make_mesh(kind, d=4), (WIDTH, P())
    ours = check(block, *case, transform=forward)
    batch, height, _, channels = X
    halos, moments = 2 * batch * height * channels, 4 * 3 * batch * 4  # a row for each device
    assert ours.exchanged == {"collective-permute": 4 * halos, "all-reduce": 4 * moments}

    normed, convolved = explained(block, *case)
    assert normed.split == convolved.split == ("spatial axis 1 over d",)
    assert normed.collectives == ("all-reduce",)
    assert convolved.collectives == ("halo exchange", "all-reduce")
    assert "halo exchange" in repr(explained(block, *case))


def test_a_large_mean_keeps_the_variance_across_shards():
    (x,) = arrays(X)
    layer = lambda x: jaxconv.group_norm(x, num_groups=1, epsilon=0.0)
    ours = run_split(layer, [x + 1000], make_mesh("explicit", d=4), [WIDTH], transform=forward)
    np.testing.assert_allclose(np.float64(ours.results).std((1, 2, 3)), 1, atol=1e-4)


REFUSED = {
    "wide-halo": (conv, (1, 11, 1, 8), WIDTH, "a halo of 5 is wider than a shard of 4"),
    "uneven-result": (lambda x, w: conv(x, w, "VALID"), DEPTHWISE, WIDTH, "16 and 14 positions"),
    "cut-groups": (
        lambda x, w: jaxconv.group_norm(x, num_groups=2) + w.sum(),
        (1,),
        CHANNELS,
        "4 shards of its channels would cut its 2 groups",
    ),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    # With explicit axes, lax refuses an uneven result itself.
    [(k, name) for k in KINDS for name in REFUSED if (k, name) != ("explicit", "uneven-result")],
)
def test_what_cannot_be_split_goes_to_xla_or_raises(kind, name):
    layer, w, spec, reason = REFUSED[name]
    case = layer, arrays(X, w), make_mesh(kind, d=4), (spec, P())
    assert not check(*case, "auto").calls
    record, *_ = explained(*case, "auto")
    assert record.engines == ("xla",) and reason in record.reason
    with pytest.raises(NotImplementedError, match=reason):
        run_split(*case)


def summed(layer):
    """XLA gathers a program's own result if that is uneven."""
    return lambda *args: jnp.sin(layer(*args)).mean(2)


UNEVEN_POOLINGS = {
    # XLA's own gradient of this one is wrong when it is split.
    "maximum": lambda x: linen.max_pool(x, (3, 3), (1, 1), "VALID"),
    "average": lambda x: linen.avg_pool(x, (3, 3), (2, 2), "VALID"),
    "drifting": lambda x: linen.max_pool(x, (3, 3), (3, 3), "VALID"),
}


@pytest.mark.optimised
@pytest.mark.parametrize("name", UNEVEN_POOLINGS)
def test_a_pooling_pads_its_uneven_shards(name):
    case = summed(UNEVEN_POOLINGS[name]), arrays(LARGE), make_mesh("auto", d=4), (WIDTH,)
    ours, stock = check(*case, "native"), run_split(*case, "xla")
    assert ours.calls == 2 and not ours.gathers
    # Where windows drift against the shards, dx moves back as x moved. Stock moves the smaller dy.
    most = 1.15 if name == "drifting" else 1
    assert sum(ours.exchanged.values()) <= most * sum(stock.exchanged.values())
    assert ours.temporary <= 1.1 * stock.temporary


@pytest.mark.optimised
def test_a_pooling_that_cannot_be_split_steps_aside():
    layer = lambda x: linen.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False)
    case = summed(layer), arrays(LARGE), make_mesh("auto", d=4), (WIDTH,)
    ours, stock = check(*case, "native"), run_split(*case, "xla")
    assert not ours.calls and not ours.gathers
    assert ours.temporary <= 1.1 * stock.temporary


@pytest.mark.optimised
@pytest.mark.parametrize("kind", [linen.RMSNorm, linen.LayerNorm])
def test_a_norm_whose_groups_are_cut_exchanges_only_statistics(kind):
    def layer(x, w, bias):
        y, _ = kind().init_with_output(jax.random.key(0), conv(x, w) + bias)
        return jax.nn.silu(y)

    case = layer, arrays(X, DEPTHWISE, (8,)), make_mesh("auto", d=4), (CHANNELS, P(), P())
    ours, stock = check(*case, "auto"), run_split(*case, "xla")
    assert ours.calls == 2
    # With its mean's remainder, it has five numbers for stock's four.
    assert 4 * ours.exchanged["all-reduce"] <= 5 * stock.exchanged["all-reduce"]


def test_a_norm_whose_groups_are_cut_keeps_its_variance_beside_a_large_mean():
    (x,) = arrays(X)
    layer = lambda x: jaxconv.group_norm(x, num_groups=1)
    ours = run_split(layer, [x + 1000], make_mesh("auto", d=4), (CHANNELS,), "auto", forward)
    assert_close(ours.results, run_whole(layer, [x], forward), 1e-3)


@pytest.mark.parametrize(
    "w", [DENSE, DEPTHWISE, (3, 3, 4, 8)], ids=["dense", "depthwise", "grouped"]
)
def test_a_convolution_that_cannot_be_split_is_not_gathered(w):
    layer = summed(lambda x, w: conv(x, w, "VALID"))
    ours = check(layer, arrays(X, w), make_mesh("auto", d=4), (WIDTH, P()), "auto")
    assert not ours.calls and not ours.gathers


@pytest.mark.parametrize(
    ("w", "padding", "spec"),
    [
        (DENSE, "VALID", WIDTH),
        (DENSE, "VALID", P(None, None, "d", "e")),
        ((3, 3, 4, 8), "SAME", P(None, "e", None, "d")),
        ((1, 11, 8, 8), "SAME", WIDTH),
    ],
    ids=["uneven", "uneven-with-channels", "cut-groups", "wide-halo"],
)
def test_what_cannot_be_split_is_right_on_a_mesh_of_two_axes(w, padding, spec):
    """XLA's own partitioner gets such gradients wrong."""
    case = lambda x, w: conv(x, w, padding), arrays(X, w), make_mesh("auto", e=2, d=4), (spec, P())
    assert not check(*case, "auto").calls


@pytest.mark.parametrize("name", ["vmap", "per-example", "explicit-batch"])
def test_uneven_shards_beside_a_batch(name):
    layer = lambda x, w: conv(x, w, "VALID")
    if name == "vmap":
        function = lambda x, w: jax.vmap(layer, (None, 0))(x, jnp.stack([w, 2 * w]))
    elif name == "per-example":
        one = jax.grad(lambda w, x: jnp.sin(jaxconv.accelerate(layer)(x[None], w)).sum())
        function = lambda x, w: jax.vmap(one, (None, 0))(w, x)
    else:
        function = layer
    mesh = make_mesh(["explicit" if name == "explicit-batch" else "auto", "auto"], e=2, d=4)
    spec = P("e", None, "d") if name == "explicit-batch" else WIDTH
    assert not check(function, arrays(X, DENSE), mesh, (spec, P()), "auto").calls


def test_a_cropped_transposed_convolution_of_uneven_shards():
    layer = lambda x, w: conv(x, w, ((1, 1), (0, 3)), lhs_dilation=(1, 3))
    case = layer, arrays((2, 2, 4, 8), (3, 1, 8, 8)), make_mesh("auto", d=2), (WIDTH, P())
    assert not check(*case, "auto").calls


def test_resizing_before_a_dilated_convolution_stays_split():
    resized = lambda x: jax.image.resize(x, (2, 12, 32, 8), "nearest")
    layer = lambda x, w: conv(resized(x), w, rhs_dilation=(2, 2))
    ours = check(layer, arrays(X, DENSE), make_mesh("auto", d=4), (WIDTH, P()))
    assert ours.calls and not ours.gathers


@MESH_KINDS
@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_a_shard_of_one_depthwise_channel(kind, activation):
    mesh, specs = make_mesh(kind, d=8), (CHANNELS, CHANNELS, P("d"))

    def layer(x, w, b):
        placed = CHANNELS if jax.typeof(x).sharding.mesh.explicit_axes else None
        return getattr(jax.nn, activation)(conv(x, w, out_sharding=placed) + b)

    ours = check(layer, arrays(X, DEPTHWISE, (8,)), mesh, specs)
    assert ours.calls and not ours.exchanged


def _with_own_rule(x, w):
    rule = jax.custom_vjp(block)
    rule.defvjp(lambda *a: (block(*a), a), lambda a, dy: jax.vjp(block, *a)[1](2 * dy))
    return rule(x, w)


INSIDE = {
    "remat": jax.checkpoint(block),
    "scan": lambda x, w: lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(w.sum() < 1e9, block, lambda x, w: x, x, w),
    "custom_vjp": _with_own_rule,
    "ensemble": lambda x, w: jax.vmap(block, (None, 0))(x, jnp.stack([w, -w])),
    "per-example": lambda x, w: jax.vmap(lambda x: block(x[None], w)[0])(x),
}
_loss = lambda f: lambda *args: jnp.sin(f(*args)).sum()
AROUND = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "second-order": lambda f: jax.grad(_loss(jax.grad(_loss(f))), (0, 1)),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -w])),
}


@MESH_KINDS
@pytest.mark.parametrize("name", [*INSIDE, *AROUND])
def test_transformations_keep_the_split(kind, name):
    function, transform = INSIDE.get(name, block), AROUND.get(name, with_gradients)
    ours = check(
        function, arrays(X, DENSE), make_mesh(kind, d=4), (WIDTH, P()), "native", transform
    )
    assert ours.calls and not ours.gathers


@MESH_KINDS
def test_accelerate_around_a_gradient(kind):
    step = jax.grad(_loss(lambda x, w: conv(conv(x, w), w)), (0, 1))
    ours = check(step, arrays(X, DENSE), make_mesh(kind, d=4), (WIDTH, P()), transform=forward)
    assert ours.calls and not ours.gathers


def test_a_mesh_of_both_kinds():
    mesh = make_mesh(["explicit", "auto"], b=2, d=4)
    ours = check(block, arrays(X, DENSE), mesh, (P("b", None, "d"), P()))
    assert ours.calls and not ours.gathers


def test_a_channels_first_model():
    first = eqx.nn.Conv2d(8, 8, 3, padding=1, key=jax.random.key(0))
    model = eqx.nn.Sequential([first, eqx.nn.GroupNorm(4, 8), first])
    ours = check(jax.vmap(model), arrays((2, 8, 6, 16)), make_mesh("auto", d=4), [CHANNELS])
    assert ours.calls == 6 and not ours.gathers


def test_direct_calls_on_an_explicit_mesh_need_no_accelerate():
    layers = lambda x, w: jaxconv.group_norm(conv(x, w, module=jaxconv), num_groups=4)
    args = arrays(X, DENSE)
    with on_mesh(layers, args, make_mesh("explicit", d=4), (WIDTH, P())) as (_, placed):
        ours, eager = outcome_of(with_gradients(layers), *placed), layers(*placed)
    assert ours.calls == 4 and not ours.gathers
    assert eager.sharding.shard_shape(X) == (2, 6, 4, 8)
    assert_close((ours.results, eager), (whole := run_whole(layers, args), whole[0]), 1e-4)


@MESH_KINDS
def test_export(kind):
    args = arrays(X, DENSE)
    with on_mesh(block, args, make_mesh(kind, d=4), (WIDTH, P())) as (ours, placed):
        export = jax.export.export(
            jax.jit(ours), platforms=["cpu"], disabled_checks=jaxconv.export_checks()
        )
        outcome = outcome_of(jax.export.deserialize(export(*placed).serialize()).call, *placed)
    assert outcome.calls == 2 and not outcome.gathers
    assert_close(outcome.results, run_whole(block, args, forward), 1e-4)


def test_only_a_program_on_several_devices_bounds_its_tuning():
    args = arrays(X, DENSE)
    assert "has_peers" in run_split(conv, args, make_mesh("auto", d=4), (WIDTH, P())).text
    alone = run_split(conv, args, make_mesh("auto", d=1), (WIDTH, P()))
    assert alone.calls and "has_peers" not in alone.text


@pytest.mark.parametrize(
    ("kind", "engine", "split"), [("auto", "xla", ()), ("explicit", "simd", ("axis 0 over d",))]
)
def test_explain_tells_who_runs_a_batch_norm_over_a_sharded_batch(kind, engine, split):
    case = lambda x: jaxconv.batch_norm(x)[0], arrays(X), make_mesh(kind, d=2), [P("d")], "auto"
    (record,) = explained(*case)
    assert (record.engines, record.split) == ((engine,), split)
    assert bool(check(*case).calls) == (engine != "xla")
