"""The drop-in layers, against the frameworks' own."""

import inspect
import subprocess
import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers.accelerated import X, assert_close, check
from helpers.support import child_environment, custom_calls, lower_for_cuda, normal

import jaxconv

pytestmark = pytest.mark.host

KEY = jax.random.key(0)
IMAGE, LINE = X.shape, (2, 9, 8)
RANDOM = nn.initializers.normal(1.0)
CONV = {"features": 4, "kernel_size": (3, 2), "bias_init": RANDOM}
NORM = {"scale_init": RANDOM, "bias_init": RANDOM}
CAUSAL = {"features": 8, "kernel_size": 4, "padding": "CAUSAL", "feature_group_count": 8}

FLAX = {
    "conv": ("Conv", IMAGE, CONV | {"strides": 2, "kernel_dilation": (1, 2)}),
    "causal": ("Conv", LINE, CAUSAL | {"kernel_dilation": 2}),
    "upsampling": ("Conv", LINE, CAUSAL | {"input_dilation": 2, "padding": 2}),
    "circular": ("Conv", IMAGE, CONV | {"padding": "CIRCULAR"}),
    "reflect": ("Conv", IMAGE, CONV | {"padding": "REFLECT", "use_bias": False}),
    "masked-unbatched": ("Conv", IMAGE[1:], CONV | {"mask": jnp.tril(jnp.ones((3, 2, 8, 4)))}),
    "two-batch-axes": ("Conv", (2, *IMAGE), CONV | {"padding": [1, (0, 2)]}),
    "bfloat16": ("Conv", IMAGE, CONV | {"dtype": jnp.bfloat16}),
    "transposed": ("ConvTranspose", IMAGE, CONV | {"strides": (2, 2)}),
    "transposed-kernel": ("ConvTranspose", IMAGE, CONV | {"transpose_kernel": True, "padding": 1}),
    "norm": ("GroupNorm", IMAGE, NORM | {"num_groups": 2}),
    "group-size": ("GroupNorm", LINE, {"num_groups": None, "group_size": 2, "use_bias": False}),
    "norm-bfloat16": ("GroupNorm", IMAGE, NORM | {"num_groups": 2, "dtype": jnp.bfloat16}),
    "instance": ("InstanceNorm", IMAGE, NORM),
    "instance-first": ("InstanceNorm", (2, 8, 8), NORM | {"feature_axes": 1}),
    "layer": ("LayerNorm", IMAGE, NORM),
    "layer-bfloat16": ("LayerNorm", LINE, {"use_scale": False, "dtype": jnp.bfloat16}),
    "rms": ("RMSNorm", LINE, {"scale_init": RANDOM}),
}
# Options that the kernels lack.
STOCK = {
    "hook": ("Conv", IMAGE, CONV | {"conv_general_dilated": lambda x, *_, **__: x[..., :4]}),
    "transposed-circular": ("ConvTranspose", IMAGE, CONV | {"padding": "CIRCULAR"}),
    "other-axes": ("GroupNorm", (2, 1, 6, 8), NORM | {"num_groups": 8, "reduction_axes": (0, 3)}),
    "layer-of-two-axes": ("LayerNorm", IMAGE, NORM | {"reduction_axes": (2, 3)}),
    "batch-first": ("BatchNorm", IMAGE, NORM | {"axis": 1, "use_running_average": False}),
    "batch-frozen": ("BatchNorm", IMAGE, NORM | {"use_running_average": True}),
}


def tolerance(options):
    return 0.03 if "dtype" in options else 3e-5


def assert_identical(ours, stock):
    assert jax.tree.structure(ours) == jax.tree.structure(stock)
    jax.tree.map(np.testing.assert_array_equal, ours, stock)


def nnx_layer(module, name, shape, options, **more):
    options = dict(options)
    sizes = [shape[-1], options.pop("features")] if "Conv" in name else [shape[-1]]
    return getattr(module, name)(*sizes, **options, **more, rngs=nnx.Rngs(0))


def functional(layer):
    graphdef, state = nnx.split(layer)
    return lambda state, x: nnx.merge(graphdef, state)(x), state


@pytest.mark.parametrize("case", FLAX)
def test_linen(case):
    name, shape, options = FLAX[case]
    x, stock = normal(0, shape), getattr(nn, name)(**options)
    ours = getattr(jaxconv.linen, name)(**options, activation="silu")
    variables = stock.init(KEY, x)
    assert_identical(ours.init(KEY, x), variables)
    expected = lambda variables, x: nn.silu(stock.apply(variables, x))
    (record,) = check(expected, variables, x, ours=ours.apply, tolerance=tolerance(options))
    assert record.fused[-1] == "silu"
    assert ("bias" in record.fused) == ("Conv" in name and stock.use_bias)


@pytest.mark.parametrize("case", FLAX)
def test_nnx(case):
    name, shape, options = FLAX[case]
    stock, state = functional(nnx_layer(nnx, name, shape, options))
    ours, our_state = functional(nnx_layer(jaxconv.nnx, name, shape, options, activation="gelu"))
    assert_identical(our_state, state)
    expected = lambda state, x: nn.gelu(stock(state, x))
    (record,) = check(expected, state, normal(0, shape), ours=ours, tolerance=tolerance(options))
    assert record.fused[-1] == "gelu"


@pytest.mark.parametrize("case", STOCK)
def test_an_option_that_the_kernels_lack_takes_the_stock_path(case):
    name, shape, options = STOCK[case]
    x, stock = normal(0, shape), getattr(nn, name)(**options)
    ours = getattr(jaxconv.linen, name)(**options, activation="relu")
    y, variables = stock.init_with_output(KEY, x)
    assert_identical(ours.init_with_output(KEY, x), (nn.relu(y), variables))
    if "Conv" in name:
        layers = [nnx_layer(module, name, shape, options) for module in (jaxconv.nnx, nnx)]
        assert_identical(*(layer(x) for layer in layers))


BATCH_NORMS = pytest.mark.parametrize(
    "options", [NORM, {"dtype": jnp.bfloat16, "use_scale": False}], ids=["affine", "bfloat16"]
)


@BATCH_NORMS
def test_linens_batch_norm(options):
    stock = nn.BatchNorm(momentum=0.5, **options)
    ours = jaxconv.linen.BatchNorm(momentum=0.5, **options, activation="silu")
    variables = stock.init(KEY, X, False)
    assert_identical(ours.init(KEY, X, False), variables)

    def step(layer, activation, variables, x):
        y, new = layer.apply(variables, x, False, mutable="batch_stats")
        return activation(y), activation(layer.apply(variables | new, x, True)), new

    expected, function = partial(step, stock, nn.silu), partial(step, ours, lambda y: y)
    (record,) = check(expected, variables, 2 * X + 1, ours=function, tolerance=tolerance(options))
    assert (record.op, record.fused) == ("batch norm", ("silu",))


@BATCH_NORMS
def test_nnxs_batch_norm(options):
    def step(graphdef, activation, state, x):
        layer = nnx.merge(graphdef, state, copy=True)
        y = activation(layer(x))
        layer.eval()
        return y, activation(layer(x)), nnx.state(layer)

    options = options | {"momentum": 0.5}
    stock, state = nnx.split(nnx_layer(nnx, "BatchNorm", IMAGE, options))
    ours, own = nnx.split(nnx_layer(jaxconv.nnx, "BatchNorm", IMAGE, options, activation="silu"))
    assert_identical(own, state)
    expected, function = partial(step, stock, nn.silu), partial(step, ours, lambda y: y)
    (record,) = check(expected, state, 2 * X + 1, ours=function, tolerance=tolerance(options))
    assert (record.op, record.fused) == ("batch norm", ("silu",))


def test_equinoxs_batch_norm():
    def step(module, after, x, **more):
        layer, state = eqx.nn.make_with_state(module.BatchNorm)(6, "n", mode="batch", **more)
        y, state = jax.vmap(layer, (0, None), (0, None), axis_name="n")(x, state)
        return after(y), state.get(layer.batch_state_index)

    ours = jaxconv.accelerate(partial(step, jaxconv.equinox, lambda y: y, activation="silu"))
    (record,) = check(partial(step, eqx.nn, nn.silu), 2 * X + 1, ours=ours)
    assert (record.op, record.fused[-1]) == ("batch norm", "silu")


def test_a_masked_norm():
    variables, mask = nn.GroupNorm(2).init(KEY, X), X > -1
    apply = lambda module: module.GroupNorm(2).apply(variables, X, mask=mask)
    assert_identical(apply(jaxconv.linen), apply(nn))
    (record,) = jaxconv.explain(jaxconv.accelerate(apply))(nn)
    assert (record.engines, record.reason) == (
        ("xla",),
        "it has a mask",
    )


@pytest.mark.parametrize("axes", [(2, 3, 4), (0, 1, 2, 3, 4)], ids=["two", "none"])
def test_any_number_of_batch_axes_gives_linens_result(axes):
    x, options = normal(0, (2, 3, 4, 4, 8)), {"num_groups": 2, "reduction_axes": axes}
    y, variables = nn.GroupNorm(**options).init_with_output(KEY, x)
    assert_close(jaxconv.linen.GroupNorm(**options).apply(variables, x), y)
    assert_close(nnx_layer(jaxconv.nnx, "GroupNorm", x.shape, options)(x), y)


def test_flax_promotes_to_float32():
    x = X.astype(jnp.bfloat16)
    for name, argument in (("GroupNorm", (2,)), ("Conv", (4, (3, 3)))):
        layers = [getattr(module, name)(*argument) for module in (jaxconv.linen, nn)]
        assert_close(*(layer.init_with_output(KEY, x)[0] for layer in layers))


def test_linen_names_boxes_and_overridden_parameters():
    def model(module):
        class Standardised(module.Conv):
            def param(self, name, *args):
                value = super().param(name, *args)
                return value - value.mean()

        def body(self, x):
            boxed = nn.with_partitioning(RANDOM, (None, None, None, "model"))
            x = module.Conv(8, (3, 3), kernel_init=boxed)(x)
            return module.GroupNorm(2)(Standardised(8, (1, 1))(nn.Conv(8, (1, 1))(x)))

        return type("Model", (nn.Module,), {"__call__": nn.compact(body)})()

    (y, variables), (expected, stock) = (
        model(m).init_with_output(KEY, X) for m in (jaxconv.linen, nn)
    )
    assert_identical(variables, stock)
    assert_close(y, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GroupNorm", {"num_groups": 3}),
        ("GroupNorm", {"num_groups": 2, "group_size": 4}),
        ("Conv", CONV | {"padding": "CAUSAL"}),
        ("Conv", CONV | {"mask": np.ones(3)}),
    ],
)
def test_mistakes_raise_flaxs_errors(name, options):
    messages = []
    for module in (jaxconv.linen, nn):
        with pytest.raises(ValueError) as error:
            getattr(module, name)(**options).init(KEY, X)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


EQUINOX = {
    "conv": ("Conv", (2, 6, 4, 3), {"stride": 2, "padding": "SAME"}),
    "conv1d": ("Conv1d", (6, 6, 4), {"groups": 6, "padding": [(3, 0)]}),
    "reflect": ("Conv2d", (6, 4, 3), {"padding": 1, "padding_mode": "REFLECT"}),
    "conv3d": ("Conv3d", (6, 4, 2), {"dilation": 2, "groups": 2}),
    "transposed": ("ConvTranspose2d", (6, 8, 3), {"stride": 2, "output_padding": 1}),
    "norm": ("GroupNorm", (2, 6), {}),
    "layer": ("LayerNorm", ((6, 5, 5),), {}),
    "rms": ("RMSNorm", ((6, 5, 5),), {"use_bias": True}),
}


@pytest.mark.parametrize("case", EQUINOX)
def test_equinox(case):
    name, arguments, options = EQUINOX[case]
    options = options | ({"key": KEY} if "Conv" in name else {})
    stock = getattr(eqx.nn, name)(*arguments, **options)
    ours = getattr(jaxconv.equinox, name)(*arguments, **options, activation="relu")
    assert isinstance(ours, type(stock))
    assert_identical(jax.tree.leaves(ours), jax.tree.leaves(stock))
    call = lambda like, leaves, x: jax.vmap(jax.tree.structure(like).unflatten(leaves))(x)
    (record,) = check(
        lambda leaves, x: nn.relu(call(stock, leaves, x)),
        jax.tree.leaves(stock),
        normal(0, (3, 6, *[5] * getattr(stock, "num_spatial_dims", 2))),
        ours=lambda leaves, x: call(ours, leaves, x),
    )
    assert record.fused[-2:] == ("bias", "relu")["Conv" not in name :]


def test_equinox_convert_and_checkpoints(tmp_path):
    def build(key):
        layers = [eqx.nn.Conv2d(6, 4, 3, key=key), eqx.nn.GroupNorm(2, 4), eqx.nn.Lambda(nn.relu)]
        return eqx.nn.Sequential(layers)

    stock, other = build(KEY), jaxconv.equinox.convert(build(jax.random.key(1)))
    assert [type(layer).__module__ for layer in other.layers[:2]] == ["jaxconv.equinox"] * 2
    eqx.tree_serialise_leaves(tmp_path / "stock.eqx", stock)
    ours = eqx.tree_deserialise_leaves(tmp_path / "stock.eqx", other)
    assert len(check(jax.vmap(stock), X, ours=jax.vmap(ours))) == 2
    assert ours.layers[1](X[0, :4], "state")[1] == "state"


def test_nnx_convert():
    rngs = nnx.Rngs(0)
    shared = nnx.Conv(8, 8, (3, 3), rngs=rngs)
    stock = nnx.Sequential(shared, nnx.GroupNorm(8, 2, rngs=rngs), shared)
    ours = jaxconv.nnx.convert(stock)
    assert type(stock.layers[0]) is nnx.Conv and ours.layers[0] is ours.layers[2]
    assert_identical(nnx.state(ours), nnx.state(stock))
    (expected, state), (function, _) = functional(stock), functional(ours)
    assert len(check(expected, state, X, ours=function)) == 3


@pytest.mark.parametrize(("ours", "stock"), [("linen", nn), ("nnx", nnx), ("equinox", eqx.nn)])
def test_signatures(ours, stock):
    module = getattr(jaxconv, ours)
    for name in set(module.__all__) - {"convert"}:
        theirs, own = (
            {key: p.default for key, p in inspect.signature(cls.__init__).parameters.items()}
            for cls in (getattr(stock, name), getattr(module, name))
        )
        assert own.pop("activation") is None
        assert list(own.items()) == list(theirs.items())


@pytest.mark.cuda_build
@pytest.mark.parametrize("batch, suffix", [(1024, "_uncaptured"), (64, "")])
def test_in_a_model_shorter_calls_stay_out_of_cuda_graphs(batch, suffix):
    def target(function):
        x = jax.ShapeDtypeStruct((batch, 128, 128), "float16")
        (call,) = custom_calls(lower_for_cuda(function, x))
        return call.target

    w = jnp.ones((3, 128, 128), "float16")
    conv = lambda module: lambda x: module.conv(x, w.T, (1,), "SAME")
    linen = lambda x: jaxconv.linen.Conv(128, 3, use_bias=False).apply({"params": {"kernel": w}}, x)
    assert target(conv(jaxconv)) == "conv_forward"
    assert target(linen) == target(jaxconv.accelerate(conv(jax.lax))) == "conv_forward" + suffix
    assert target(jaxconv.accelerate(lambda x: jax.nn.relu(conv(jax.lax)(x)))) == "conv_forward"


def test_bad_arguments():
    for build in (
        lambda: jaxconv.linen.GroupNorm(2, activation="tanh").init(KEY, X),
        lambda: jaxconv.nnx.GroupNorm(8, 2, activation="tanh", rngs=nnx.Rngs(0)),
        lambda: jaxconv.equinox.Conv1d(1, 1, 1, activation="tanh", key=KEY),
    ):
        with pytest.raises(ValueError, match=r"activation must be one of .* got 'tanh'"):
            build()
    for module in (jaxconv.nnx, jaxconv.equinox):
        with pytest.raises(TypeError, match=r"model must be .* got Conv"):
            module.convert(nn.Conv(1, 1))


def test_importing_jaxconv_imports_no_framework():
    code = "import sys, jaxconv; assert not {'flax', 'equinox', 'torch'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code], env=child_environment()).returncode == 0
