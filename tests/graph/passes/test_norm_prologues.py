"""An activation before a norm, inside the norm's kernels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import (
    BIAS,
    MESHES,
    W,
    X,
    assert_as_accurate_as_stock,
    assert_close,
    check,
    check_with_a_sharded_batch,
    conv,
    made_up,
    snake,
    with_pullback,
)
from helpers.support import ON_GPU, custom_calls, lower_for_cuda, normal

import jaxconv
from jaxconv._core import native
from jaxconv._core.notes import Inquiry, explaining


def group_norm(x, scale=None, **keywords):
    return jaxconv.group_norm(x, scale, num_groups=4, **keywords)


def batch_norm(x, scale=None, **keywords):
    return jaxconv.batch_norm(x, scale, **keywords)[0]


# The norm, the shape of x, its channels' axis, and the kernel that runs it on a GPU.
NORMS = {
    "small-groups": (group_norm, (9, 3, 3, 24), -1, "norm_registers"),
    "group-norm": (group_norm, (3, 40, 40, 24), -1, "norm_cooperative_backward"),
    "channels-first": (group_norm, (3, 12, 50, 50), 1, "norm_cooperative_backward"),
    "batch-norm": (batch_norm, (9, 20, 20, 24), -1, "norm_batch"),
    "batch-norm-first": (batch_norm, (9, 12, 16, 16), 1, "norm_cooperative_backward"),
    "layer-norm": (jaxconv.layer_norm, (7, 11, 96), -1, "norm_registers"),
    "rms-norm": (jaxconv.rms_norm, (7, 11, 96), -1, "norm_registers"),
}
ACTIVATIONS = {
    "gelu": lambda z, a: jax.nn.gelu(z + a),
    "snake": snake,
    "made-up": made_up,
    "logarithm": lambda z, a: jnp.log(z * z) * a,  # which idle lanes' zeros must not spoil
}


def layer(name, activation, dtype="float32"):
    norm, shape, axis, _ = NORMS[name]
    own = [size if i == axis % len(shape) else 1 for i, size in enumerate(shape)]
    arrays = normal(0, shape), 1 + normal(1, own, scale=0.2), 1 + normal(2, shape[axis], scale=0.2)
    keywords = {"channel_axis": 1} if axis == 1 else {}

    def function(x, a, scale):
        return jax.nn.silu(norm(ACTIVATIONS[activation](x, a), scale, **keywords))

    return function, [jnp.asarray(array, dtype) for array in arrays]


def has_prologue(record):
    return any(stage.startswith("prior") for stage in record.fused)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", NORMS)
def test_it_runs_inside_the_norm(name, activation):
    function, arrays = layer(name, activation)
    native.module.launched_kernels()
    (record,) = check(function, *arrays)
    assert has_prologue(record) and "silu" in record.fused
    assert not ON_GPU or any(NORMS[name][-1] in one for one in native.module.launched_kernels())


@pytest.mark.parametrize("activation", ["gelu", "snake"])
@pytest.mark.parametrize("name", ["small-groups", "group-norm", "batch-norm"])
def test_in_16_bits_it_is_as_accurate_as_stock(name, activation):
    function, arrays = layer(name, activation, "bfloat16")
    assert_as_accurate_as_stock(function, *arrays)


@pytest.mark.parametrize("name", ["small-groups", "group-norm", "batch-norm", "batch-norm-first"])
def test_a_large_mean_and_outliers_where_the_mean_is_guessed(name):
    function, (x, a, scale) = layer(name, "snake")
    corners = (slice(None),) * 2 if name.endswith("first") else (slice(None),)
    x = (x + 100).at[*corners, 0, 0].mul(30).at[*corners, -1, -1].mul(30)
    check(function, x, a, scale, tolerance=1e-3)


@pytest.mark.parametrize("name", ["small-groups", "group-norm", "batch-norm"])
def test_only_a_coefficient_is_trained(name):
    function, (x, a, scale) = layer(name, "snake")
    (record,) = check(lambda a: function(x, a, scale), a)
    assert has_prologue(record)


def test_it_comes_before_the_epilogue_of_a_convolution():
    def stock(x, w, bias):
        return x + batch_norm(jax.nn.gelu(conv(x, w) + bias))

    of_conv, of_norm = check(stock, X, W, BIAS)
    assert not of_conv.fused or of_conv.fused == ("gradient sum",)
    assert {"prior gelu", "input_bias", "residual"} <= set(of_norm.fused)


def test_others_may_read_its_input():
    (record,) = check(lambda x, a: x + group_norm(snake(x, a)) * x, X, 1 + BIAS**2)
    assert has_prologue(record)


def test_what_xla_computes_anyway_stays_there():
    (record,) = check(lambda x, y: group_norm(jax.nn.gelu(x * y)), X, X + 1)
    assert not has_prologue(record)


@pytest.mark.parametrize("norm", [group_norm, lambda x: jaxconv.batch_norm(x)])
def test_forward_mode_second_derivatives_and_vmap(norm):
    def stock(x, a):
        return norm(snake(x, a))

    def derivatives(function, a=1 + BIAS**2):
        loss = lambda *arrays: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*arrays)))
        gradient = jax.grad(loss, (0, 1))
        return (
            jax.jvp(lambda a: function(X, a), (a,), (BIAS,)),
            jax.jvp(gradient, (X, a), (X, BIAS)),
            jax.vmap(gradient, (None, 0))(X, np.stack([a, 2 * a])),
        )

    with jaxconv.options(implementation="native"):
        ours = jax.jit(lambda: derivatives(jaxconv.accelerate(stock)))()
    with jaxconv.options(implementation="xla"):
        for a, b in zip(ours, jax.jit(lambda: derivatives(stock))(), strict=True):
            assert_close(a, b, 1e-4)


@pytest.mark.host
@pytest.mark.parametrize("how", MESHES)
def test_a_sharded_batch(how):
    stock = lambda x, a: group_norm(snake(x, a))
    (record,) = check_with_a_sharded_batch(how, stock, X, 1 + BIAS**2)
    assert has_prologue(record)


@pytest.mark.host
def test_statistics_that_span_devices():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    layer = lambda x, a: batch_norm(snake(x, a), axis_name="d")
    stock = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
    (record,) = check(stock, X, 1 + BIAS**2)
    assert has_prologue(record)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", ["small-groups", "group-norm", "batch-norm"])
def test_by_default_a_gpu_compiles_it_into_both_passes(name, monkeypatch):
    function, arrays = layer(name, "snake")
    sources = []
    monkeypatch.setattr(native, "start_compiling", lambda plan: sources.extend(plan.kernels))
    with explaining(Inquiry("cuda")):
        lowered = lower_for_cuda(with_pullback(jaxconv.accelerate(function)), *arrays)
    forward, backward = custom_calls(lowered)
    assert "input_coefficient1" in forward.operands and "dinput_coefficient1" in backward.results
    assert not re.search("sine", lowered.as_text())
    assert len(sources) == 2
    for source in sources:
        assert native.module.compile_kernel(source, 90).startswith(b"\x7fELF")
