"""`compare` runs a step both ways, and tells an error from rounding."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers.accelerated import DEPTHWISE, X, conv
from helpers.support import forced, normal

import jaxconv
from jaxconv import accelerate, compare
from jaxconv._compare import clock, profile
from jaxconv._core.options import current_options

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    monkeypatch.setattr(clock, "_MOST_CALLS", 3)


class Net(nn.Module):
    dtype: str = "float32"
    depth: int = 1
    groups: int = 8

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = nn.Conv(8, (3, 3), feature_group_count=self.groups, dtype=self.dtype)(x)
            x = nn.relu(nn.BatchNorm(False, dtype=self.dtype)(x))
        return x.astype("float32")


def sgd_step(model, spoil=lambda gradients: gradients):
    def step(variables, x):
        loss = lambda v: jnp.sin(model.apply(v, x, mutable="batch_stats")[0] - x).mean()
        value, gradients = jax.value_and_grad(loss)(variables)
        if current_options().implementation != "xla":
            gradients = spoil(gradients)
        return jax.tree.map(lambda v, g: v - 0.01 * g, variables, gradients), value

    return jax.jit(step, donate_argnums=(0, 1))


def test_a_donating_step_keeps_its_arguments_and_gets_a_report(capsys):
    variables, x = Net().init(KEY, X), jnp.asarray(X)
    before = jax.tree.map(np.array, (variables, x))
    result = compare(sgd_step(accelerate(Net())))(variables, x=x)
    jax.tree.map(np.testing.assert_array_equal, (variables, x), before)
    assert result.agrees is True and result.has_kernels and result.error < 0.01
    assert result.speedup == result.stock_seconds / result.seconds
    assert min(result.memory, result.stock_memory) > X.nbytes
    assert min(result.first_call, result.stock_first_call) > result.seconds > 0
    assert "compiling" in capsys.readouterr().err
    lines = str(result).splitlines()
    assert lines[-1].startswith("The same results up to rounding") and len(lines) < 20
    assert {line.split()[-1] for line in lines[-4:-2]} == {"result[0]", "result[1]"}


def scaled_kernel(factor):
    def spoil(gradients):
        gradients["params"]["Conv_0"]["kernel"] *= factor
        return gradients

    return spoil


@pytest.mark.parametrize(
    ("dtype", "factor"), [("float32", 1.03), ("bfloat16", 2), ("float32", np.nan)]
)
def test_a_planted_error_is_found_behind_the_weights(dtype, factor):
    step = sgd_step(accelerate(Net(dtype)), scaled_kernel(factor))
    with jax.default_matmul_precision("highest"):
        result = compare(step)(Net().init(KEY, X), X)
    assert result.agrees is False and result.error > 3 * result.noise
    *_, wrong, _, verdict = str(result).splitlines()
    assert wrong.endswith("result[0]['params']['Conv_0']['kernel']")
    assert verdict.startswith("DIFFERENT: 1 of 7 arrays")


@pytest.mark.host
@pytest.mark.optimised
def test_a_gradient_that_is_mostly_noise_agrees():
    model, x = Net("bfloat16", depth=16, groups=1), normal(0, (8, 16, 16, 8))
    result = compare(sgd_step(accelerate(model)))(jax.jit(model.init)(KEY, x), x)
    kernels = [one.error for one in result.arrays if "kernel" in one.name]
    assert result.agrees and max(kernels) > 0.2


@pytest.mark.host
@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit(donate_argnums=(0, 1))])
def test_an_nnx_step_whose_results_are_all_in_its_arguments(jit):
    rngs = nnx.Rngs(0)
    shared = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs)
    layers = shared, nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), shared
    model = accelerate(nnx.Sequential(*layers))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    def state():
        numbers = nnx.state((model, optimizer), nnx.Not(nnx.RngKey))
        return list(map(np.array, jax.tree.leaves(numbers)))

    before, result = state(), compare(step)(model, optimizer, X)
    jax.tree.map(np.testing.assert_array_equal, state(), before)
    assert result.agrees and result.has_kernels
    assert {one.name for one in result.results} == {"model", "optimizer"}


@pytest.mark.host
@pytest.mark.parametrize("inside", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_sum_that_stock_rounds_at_every_step_agrees(inside):
    x, w = jnp.ones((64, 30, 30, 8), "bfloat16"), jnp.zeros(DEPTHWISE.shape, "bfloat16")
    dy = jnp.asarray(1 + normal(0, x.shape, scale=0.1), x.dtype)
    layer = accelerate(inside(lambda b, x: conv(x, w) + b))
    step = lambda b, x, dy: jax.vjp(lambda b: layer(b, x), b)[1](dy)
    result = compare(step)(jnp.zeros(8, x.dtype), x, dy)
    assert result.agrees and result.error > 0.1


@pytest.mark.host
def test_an_equinox_step():
    layers = eqx.nn.Conv2d(8, 8, 3, groups=8, key=KEY), eqx.nn.Lambda(jax.nn.relu)
    model = accelerate(eqx.nn.Sequential(layers))

    @eqx.filter_jit(donate="all")
    def step(model, x, rate, name):
        loss, gradients = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(x).sum())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -rate * g, gradients)), {name: loss}

    result = compare(step)(model, jnp.moveaxis(X, -1, 1), 1e-4, "loss")
    assert result.agrees and result.has_kernels and not model.layers[0].weight.is_deleted()
    assert "result[1]['loss']" in [one.name for one in result.arrays]


@pytest.mark.host
def test_a_sharded_step():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("d")))
    result = compare(sgd_step(accelerate(Net())))(Net().init(KEY, X), x)
    assert result.agrees and not x.is_deleted()


@pytest.mark.host
def test_a_step_without_jaxconv_is_told_so():
    result = compare(conv)(X, DEPTHWISE)
    assert result.agrees and result.error == 0 < result.noise
    assert "calls none of jaxconv's kernels" in str(result)


@pytest.mark.host
def test_mistakes_are_named():
    with pytest.raises(TypeError, match="step must be callable, got 3"):
        compare(3)
    with pytest.raises(ValueError, match="step must return an array"):
        compare(lambda x: None)(X)
    with pytest.raises(TypeError, match="must have values, got ShapeDtypeStruct"):
        compare(abs)(jax.ShapeDtypeStruct((), "float32"))


@pytest.mark.host
@pytest.mark.parametrize("how", ["call", "fit"])
def test_state_outside_the_arguments_is_refused_and_kept(how):
    keras = pytest.importorskip("keras")
    model = accelerate(
        keras.Sequential([keras.Input(X.shape[1:]), keras.layers.BatchNormalization()])
    )
    model.compile("sgd", "mse")
    before = model.get_weights()
    steps = {"call": lambda x: model(x, training=True), "fit": lambda _: model.fit(X, X, verbose=0)}
    with pytest.raises(ValueError, match=r"changes an array in a \w+. That has been undone"):
        compare(steps[how])(X)
    jax.tree.map(np.testing.assert_array_equal, model.get_weights(), before)
    assert np.isfinite(model.fit(X, X, verbose=0).history["loss"]).all()


@pytest.mark.gpu
def test_where_a_gpus_time_goes():
    def step(x, w, matrix):
        y = conv(jaxconv.group_norm(x, num_groups=8), w, module=jaxconv)
        return jnp.sort(y.reshape(-1, 512) @ matrix)

    shapes = (16, 32, 32, 512), (3, 3, 512, 512), (512, 512)
    with forced("cudnn"):
        result = compare(step)(*(normal(0, shape) for shape in shapes))
    assert result.agrees and list(result.parts) == list(profile.PARTS)
    assert all(result.parts.values()), result
    assert result.stock_parts["cuDNN"] > result.stock_parts["jaxconv's kernels"] == 0
