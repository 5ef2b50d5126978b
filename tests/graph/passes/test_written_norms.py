"""`accelerate` finds a norm by what it computes, and nothing that computes something else."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import nnx
from helpers.accelerated import BIAS, DEPTHWISE, X, assert_close, check, conv, with_pullback
from helpers.support import custom_calls, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxconv
from jaxconv import accelerate, explain
from jaxconv._graph.passes import written_norm

pytestmark = pytest.mark.host

GROUP, BATCH, LAYER, RMS = "group norm", "batch norm", "layer norm", "RMS norm"
OFF_CENTRE, SCALE = jnp.asarray(2 * X + 1), normal(4, (8,))
ALL_BUT_CHANNELS = (0, 1, 2)


def noisy(tree):
    """Initial scales and biases would hide a mistake."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([a + normal(i, a.shape, a.dtype, 0.3) for i, a in enumerate(leaves)])


# Each of these gives `(parameters, x) -> (y, new state)` and the parameters.


def of_linen(layer, x):
    variables = layer.init(jax.random.key(0), x)
    apply = lambda p, x: layer.apply(variables | {"params": p}, x, mutable=["batch_stats"])
    return apply, noisy(variables.get("params", {}))


def of_nnx(make, x):
    graph, parameters, rest = nnx.split(make(rngs=nnx.Rngs(0)), nnx.Param, ...)

    def apply(parameters, x):
        layer = nnx.merge(graph, parameters, rest, copy=True)
        return layer(x), nnx.state(layer, nnx.BatchStat)

    return apply, noisy(parameters)


def of_equinox(make, x):
    """Its layers take one sample with the channels first, or one vector."""
    layer, state = eqx.nn.make_with_state(make)()
    parameters, rest = eqx.partition(layer, eqx.is_inexact_array)

    def apply(parameters, x):
        one = eqx.combine(parameters, rest)
        if isinstance(one, eqx.nn.BatchNorm):
            mapped = jax.vmap(one, (0, None), (0, None), axis_name="batch")
            y, new = mapped(jnp.moveaxis(x, -1, 1), jax.tree.map(lambda a: a, state))
            return jnp.moveaxis(y, 1, -1), jax.tree.leaves(eqx.filter(new, eqx.is_inexact_array))
        if isinstance(one, eqx.nn.GroupNorm):
            return jnp.moveaxis(jax.vmap(one)(jnp.moveaxis(x, -1, 1)), 1, -1), ()
        for _ in range(x.ndim - len(one.shape)):
            one = jax.vmap(one)
        return one(x), ()

    return apply, noisy(parameters)


def of_keras(make, x):
    layer = make(dtype="mixed_bfloat16" if x.dtype == "bfloat16" else "float32")
    layer.build(x.shape)
    state = [variable.value for variable in layer.non_trainable_variables]
    mode = {"training": True} if state else {}
    apply = lambda parameters, x: layer.stateless_call(parameters, state, x, **mode)
    return apply, noisy([variable.value for variable in layer.trainable_variables])


def of_haiku(call, x):
    model = hk.without_apply_rng(hk.transform_with_state(call))
    parameters, state = model.init(jax.random.key(0), x)
    return lambda parameters, x: model.apply(parameters, state, x), noisy(parameters)


def given(layer, *args, **keywords):
    return lambda **more: layer(*args, **keywords, **more)


LAYERS = {
    "linen-group": (GROUP, of_linen, nn.GroupNorm(2)),
    "linen-group-size": (GROUP, of_linen, nn.GroupNorm(None, 2, use_fast_variance=False)),
    "linen-group-bare": (GROUP, of_linen, nn.GroupNorm(4, use_bias=False, use_scale=False)),
    "linen-group-rows": (GROUP, of_linen, nn.GroupNorm(2, reduction_axes=(2, 3))),
    "linen-instance": (GROUP, of_linen, nn.InstanceNorm()),
    "linen-batch": (BATCH, of_linen, nn.BatchNorm(False, momentum=0.5)),
    "linen-batch-first": (BATCH, of_linen, nn.BatchNorm(False, 1, 0.5, use_fast_variance=False)),
    "linen-batch-16-bits": (BATCH, of_linen, nn.BatchNorm(False, dtype="bfloat16", use_bias=False)),
    "linen-layer": (LAYER, of_linen, nn.LayerNorm()),
    "linen-layer-slow": (LAYER, of_linen, nn.LayerNorm(use_fast_variance=False, use_scale=False)),
    "linen-layer-sample": (GROUP, of_linen, nn.LayerNorm(reduction_axes=(1, 2, 3))),
    "linen-rms": (RMS, of_linen, nn.RMSNorm()),
    "nnx-group": (GROUP, of_nnx, given(nnx.GroupNorm, 8, 2)),
    "nnx-instance": (GROUP, of_nnx, given(nnx.InstanceNorm, 8)),
    "nnx-batch": (BATCH, of_nnx, given(nnx.BatchNorm, 8, momentum=0.5)),
    "nnx-layer": (LAYER, of_nnx, given(nnx.LayerNorm, 8)),
    "nnx-rms": (RMS, of_nnx, given(nnx.RMSNorm, 8)),
    "equinox-group": (GROUP, of_equinox, given(eqx.nn.GroupNorm, 2, 8)),
    "equinox-instance": (GROUP, of_equinox, given(eqx.nn.GroupNorm, 8, channelwise_affine=False)),
    "equinox-batch": (BATCH, of_equinox, given(eqx.nn.BatchNorm, 8, "batch", mode="batch")),
    "equinox-layer": (LAYER, of_equinox, given(eqx.nn.LayerNorm, 8)),
    "equinox-layer-sample": (LAYER, of_equinox, given(eqx.nn.LayerNorm, (6, 6, 8))),
    "equinox-rms": (RMS, of_equinox, given(eqx.nn.RMSNorm, 8)),
    "keras-group": (GROUP, of_keras, given(keras.layers.GroupNormalization, 2)),
    "keras-instance": (GROUP, of_keras, given(keras.layers.GroupNormalization, -1)),
    "keras-group-first": (GROUP, of_keras, given(keras.layers.GroupNormalization, 3, axis=1)),
    "keras-batch": (BATCH, of_keras, given(keras.layers.BatchNormalization, momentum=0.5)),
    "keras-batch-bare": (BATCH, of_keras, given(keras.layers.BatchNormalization, scale=False)),
    "keras-layer": (LAYER, of_keras, given(keras.layers.LayerNormalization)),
    "keras-rms": (RMS, of_keras, given(keras.layers.RMSNormalization)),
    "haiku-group": (GROUP, of_haiku, lambda x: hk.GroupNorm(2)(x)),
    "haiku-group-first": (GROUP, of_haiku, lambda x: hk.GroupNorm(3, data_format="NCHW")(x)),
    "haiku-instance": (GROUP, of_haiku, lambda x: hk.InstanceNorm(True, True)(x)),
    "haiku-batch": (BATCH, of_haiku, lambda x: hk.BatchNorm(True, True, 0.5)(x, True)),
    "haiku-layer": (LAYER, of_haiku, lambda x: hk.LayerNorm(-1, True, True)(x)),
    "haiku-rms": (RMS, of_haiku, lambda x: hk.RMSNorm(-1)(x)),
}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_frameworks_layer(name, dtype):
    kind, adapt, layer = LAYERS[name]
    x = OFF_CENTRE.astype(jnp.dtype(dtype))
    apply, parameters = adapt(layer, x)

    def block(parameters, x, skip):
        y, state = apply(parameters, x)
        return jax.nn.silu(y + skip.astype(y.dtype)), state

    is_narrow = dtype == "bfloat16" or "16-bits" in name
    (record,) = check(block, parameters, x, X, tolerance=0.06 if is_narrow else 3e-5)
    assert record.op == kind
    assert record.fused == ("residual", "silu") or is_narrow or name == "equinox-layer-sample"


def centred(x, axes=-1):
    return x - x.mean(axes, keepdims=True)


def variance(x, axes=-1, **keywords):
    return x.var(axes, keepdims=True, **keywords)


def square(x, axes=-1):
    return (x * x).mean(axes, keepdims=True)


def in_groups(x, normalise):
    return normalise(x.reshape(4, -1, 2, 4), (1, 3)).reshape(x.shape)


def standard(x, axes=-1):
    return centred(x, axes) / jnp.sqrt(variance(x, axes) + 1e-3)


def folded(x, g, b):
    mean = x.mean(ALL_BUT_CHANNELS)
    gain = g * lax.rsqrt(jnp.mean(x**2, ALL_BUT_CHANNELS) - mean**2 + 1e-3)
    return x * gain + (b - mean * gain)


SPELLINGS = {
    "division": (LAYER, lambda x, g, b: standard(x) * g + b),
    "scale-first": (LAYER, lambda x, g, b: b + g * centred(x) / jnp.sqrt(1e-3 + variance(x))),
    "power": (LAYER, lambda x, g, b: centred(x) * (square(centred(x)) + 1e-3) ** -0.5 * g),
    "reciprocal": (LAYER, lambda x, g, b: centred(x) * (1 / (variance(x) + 1e-3) ** 0.5)),
    "std": (LAYER, lambda x, g, b: centred(x) / x.std(-1, keepdims=True)),
    "standardize": (LAYER, lambda x, g, b: jax.nn.standardize(x) + b),
    "sums": (RMS, lambda x, g, b: x * lax.rsqrt((x**2).sum(-1)[..., None] / 8 + 1e-3) * g),
    "one-plus-scale": (RMS, lambda x, g, b: x * lax.rsqrt(square(x) + 1e-3) * (1 + g)),
    "folded": (BATCH, folded),
    "batch-of-vectors": (BATCH, lambda x, g, b: standard(x.reshape(-1, 8), 0) * g + b),
    "jitted": (BATCH, jax.jit(lambda x, g, b: standard(x, ALL_BUT_CHANNELS) * g + b)),
    "groups": (GROUP, lambda x, g, b: in_groups(x, standard) * g + b),
    "instance": (GROUP, lambda x, g, b: standard(x, (1, 2)) * g),
    "mapped": (GROUP, jax.vmap(lambda x, g, b: standard(x, (0, 1)) * g, (0, None, None))),
    "unbiased": (LAYER, lambda x, g, b: centred(x) * lax.rsqrt(variance(x, ddof=1) + 1e-3) * g),
    "length": (RMS, lambda x, g, b: x * lax.rsqrt((x * x).sum(-1, keepdims=True)) + b),
    "named": (RMS, lambda x, g, b: x * lax.rsqrt(checkpoint_name(square(x), "small") + 1e-3)),
    "middle-axis": (LAYER, lambda x, g, b: standard(x, 1) * g[:6, None, None]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name):
    kind, function = SPELLINGS[name]
    assert [record.op for record in check(function, OFF_CENTRE, SCALE, BIAS)] == [kind]


def test_other_readers_of_the_statistics_get_gradients():
    def function(x):
        mean, spread = x.mean(ALL_BUT_CHANNELS), x.var(ALL_BUT_CHANNELS)
        early = jnp.sin(mean) * lax.stop_gradient(spread)
        return jax.nn.relu((x - mean) * lax.rsqrt(spread + 1e-3)), early, jnp.log(spread)

    assert [record.fused for record in check(function, OFF_CENTRE)] == [("relu",)]
    with jaxconv.options(implementation="native"):
        assert "stablehlo.reduce" not in jax.jit(accelerate(function)).lower(X).as_text()


def scaled_by(x, root):
    return centred(x) * lax.rsqrt(root + 1e-3)


def by_keras_moments(x):
    mean, spread = keras.ops.moments(x.astype("float16"), [3], keepdims=True)
    return (x.astype("float16") - mean) * lax.rsqrt(spread + 1e-3)


NOT_A_VARIANCE, DOES_MORE = "its root is not of the variance", "it does more than divide"
NEAR_MISSES = {
    "epsilon-outside": (lambda x: centred(x) / (jnp.sqrt(variance(x)) + 1e-3), DOES_MORE),
    "mask": (lambda x: scaled_by(x, variance(x, where=X > -1)), "mask"),
    "clipped": (lambda x: scaled_by(x, jnp.clip(variance(x), 0, 2)), "clipped"),
    "keras-moments-of-float16": (by_keras_moments, "clipped"),
    "floor-under-its-negative": (
        lambda x: centred(x) / jnp.maximum(-1 * jnp.sqrt(variance(x)), -2),
        "clipped",
    ),
    "stopped-variance": (lambda x: scaled_by(x, lax.stop_gradient(variance(x))), "stop_gradient"),
    "stopped-mean": (
        lambda x: (x - lax.stop_gradient(x.mean(-1, keepdims=True))) / jnp.sqrt(variance(x)),
        "stop_gradient",
    ),
    "before-a-select": (lambda x: jax.nn.elu(scaled_by(x, variance(x) - 0.01)), NOT_A_VARIANCE),
    "not-centred": (lambda x: x * lax.rsqrt(variance(x) + 1e-3), DOES_MORE),
    "centred-by-other-axes": (lambda x: centred(x, 1) / jnp.sqrt(variance(x)), DOES_MORE),
    "centred-by-half": (
        lambda x: (x - x.mean(-1, keepdims=True) / 2) / jnp.sqrt(variance(x)),
        DOES_MORE,
    ),
    "mean-square-but-centred": (lambda x: scaled_by(x, square(x)), DOES_MORE),
    "another-arrays-variance": (lambda x: scaled_by(x, variance(jnp.sin(x))), DOES_MORE),
    "transposed-statistics": (lambda x: scaled_by(x, variance(x).swapaxes(1, 2)), DOES_MORE),
    "transposed-data": (lambda x: scaled_by(x.swapaxes(1, 2), variance(x)), DOES_MORE),
    "times-the-root": (lambda x: centred(x) * jnp.sqrt(variance(x)), DOES_MORE),
    "fourth-root": (lambda x: centred(x) * variance(x) ** -0.25, DOES_MORE),
    "strided-groups": (
        lambda x: standard(x.reshape(4, 36, 4, 2), (1, 2)).reshape(x.shape) * SCALE,
        "not runs of channels",
    ),
    "negative-epsilon": (lambda x: scaled_by(x, variance(x) - 0.01), NOT_A_VARIANCE),
    "learnt-epsilon": (lambda x: scaled_by(x, variance(x) + x[0, 0, 0, 0] ** 2), NOT_A_VARIANCE),
    "rounded-statistics": (
        lambda x: scaled_by(x, variance(x).astype("bfloat16").astype("float32")),
        NOT_A_VARIANCE,
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss(name):
    function, reason = NEAR_MISSES[name]
    with jaxconv.options(implementation="native"):
        ours = jax.jit(with_pullback(accelerate(function)))
        records = explain(accelerate(function))(OFF_CENTRE)
        assert_close(ours(OFF_CENTRE), jax.jit(with_pullback(function))(OFF_CENTRE))
        assert not custom_calls(ours.lower(OFF_CENTRE))
    assert [(r.engines, reason in r.reason) for r in records] == [(("xla",), True)], records


def test_equinoxs_batch_norm_by_running_averages_is_another_function():
    apply, parameters = of_equinox(given(eqx.nn.BatchNorm, 8, "batch", mode="ema"), X)
    with jaxconv.options(implementation="native"):
        assert not custom_calls(jax.jit(accelerate(apply)).lower(parameters, X))


def test_what_is_no_norm_is_not_listed():
    frozen = nn.BatchNorm(use_running_average=True)
    variables = frozen.init(jax.random.key(0), X)
    clipped = lambda g: g / jnp.sqrt((g * g).sum())
    with jaxconv.options(implementation="native"):
        assert not explain(accelerate(lambda x: clipped(frozen.apply(variables, x))))(X)


def reasons(function, *args):
    return [r.reason for r in explain(accelerate(function), "cpu")(*args) if "norm" in r.op]


def test_auto_leaves_to_xla_what_it_fuses_well():
    (reason,) = reasons(lambda x, w: standard(x @ w) @ w, OFF_CENTRE, normal(0, (8, 8)))
    assert "no convolution is beside it" in reason
    (reason,) = reasons(
        lambda x, w: x * centred(y := conv(x, w)) / y.std(-1)[..., None], X, DEPTHWISE
    )
    assert "as large as its input" in reason
    (reason,) = reasons(lambda x, w: standard(conv(x, w) + x), OFF_CENTRE, DEPTHWISE)
    assert "no convolution is beside it" in reason
    assert reasons(lambda x, w: standard(conv(x, w) + BIAS), X, DEPTHWISE) == [""]
    assert reasons(lambda x, w: conv(jax.nn.gelu(standard(x)), w), OFF_CENTRE, DEPTHWISE) == [""]


def test_a_large_mean_keeps_the_variance_that_stock_loses():
    apply, parameters = of_linen(nn.BatchNorm(False, momentum=0), X)
    with jaxconv.options(implementation="native"):
        _, state = jax.jit(accelerate(apply))(parameters, X + 3000)
    np.testing.assert_allclose(state["batch_stats"]["var"], X.var(ALL_BUT_CHANNELS), rtol=1e-3)


MESHES = {
    "auto": (jax.sharding.AxisType.Auto, "XLA may split it over devices"),
    "explicit": (jax.sharding.AxisType.Explicit, ""),
}


@pytest.mark.parametrize("name", MESHES)
def test_a_sharded_batch_stays_where_it_is(name):
    kind, reason = MESHES[name]
    apply, parameters = of_linen(nn.BatchNorm(False), X)
    block = lambda parameters, x: apply(parameters, conv(x, DEPTHWISE))
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))):
        x = jax.device_put(X, jax.P("d"))
        ours = jax.jit(with_pullback(accelerate(block)))
        assert_close(ours(parameters, x), jax.jit(with_pullback(block))(parameters, x))
        assert "all-gather" not in ours.lower(parameters, x).compile().as_text()
        (found,) = reasons(block, parameters, x)
        assert found.startswith(reason) and bool(found) == bool(reason)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("library", ["linen", "linen in two passes", "haiku"])
def test_an_axis_name_of_one_device(library, check_vma):
    if library == "haiku":
        net = hk.without_apply_rng(
            hk.transform_with_state(
                lambda x, name: hk.BatchNorm(True, True, 0.9, cross_replica_axis=name)(x, True)
            )
        )
        parameters, state = net.init(jax.random.key(0), X, None)
        apply, parameters = lambda p, x: net.apply(p, state, x, "d"), noisy(parameters)
    else:
        apply, parameters = of_linen(
            nn.BatchNorm(False, axis_name="d", use_fast_variance=library == "linen"), X
        )

    def local(parameters, x):
        y, state = apply(parameters, conv(x, DEPTHWISE))
        return jax.nn.relu(y + x), state

    block = jax.shard_map(
        local,
        mesh=jax.sharding.Mesh(jax.devices()[:1], "d"),
        in_specs=(jax.P(), jax.P("d")),
        out_specs=(jax.P("d"), jax.P()),
        check_vma=check_vma,
    )
    _, norm = check(block, parameters, OFF_CENTRE)
    assert (norm.op, norm.fused) == (BATCH, ("residual", "relu"))


def test_native_does_not_insist_on_a_norm_that_was_found():
    apply, parameters = of_linen(nn.BatchNorm(False), X)
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("d")))
    with jaxconv.options(implementation="native"):
        for function in (accelerate(apply), of_linen(jaxconv.linen.BatchNorm(False), X)[0]):
            assert_close(jax.jit(function)(parameters, x), apply(parameters, X))


def test_a_platform_without_kernels_keeps_the_stock_norm(monkeypatch):
    monkeypatch.setattr(written_norm, "expected_platform", lambda: "tpu")
    function = accelerate(lambda x: standard(x, (1, 2)))
    assert "jaxconv" not in str(jax.make_jaxpr(function)(X))


def test_a_symbolic_batch():
    stock = lambda x: standard(x, (1, 2)) + standard(x, ALL_BUT_CHANNELS)
    function = jax.jit(accelerate(stock))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 6, 8"), "float32")
    exported = jax.export.export(function, disabled_checks=jaxconv.export_checks())(shape)
    assert exported.mlir_module().count("@jaxconv_group_norm_forward") == 1
    assert_close(exported.call(X), stock(X))
