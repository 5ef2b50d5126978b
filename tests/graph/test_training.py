"""A stock model trains on the device's own kernels as it does in plain JAX on the CPU."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers.accelerated import assert_close
from helpers.support import lower_for_cuda, normal, run_ours, run_plain

import jaxconv


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, time):
        x = nn.Conv(16, (3, 3), 2)(x)
        h = nn.Conv(16, (7, 7), feature_group_count=16)(x) + nn.Dense(16)(time)[:, None, None]
        h = nn.gelu(nn.Conv(16, (1, 1))(nn.silu(nn.GroupNorm(4)(h))))
        return nn.ConvTranspose(3, (4, 4), (2, 2))(nn.silu(nn.GroupNorm(4)(h) + x))


@pytest.mark.parametrize("frozen", [(), ("Conv_0", "GroupNorm_1")], ids=["all", "some-frozen"])
def test_accelerated_steps_follow_the_stock_ones(frozen):
    x, time = normal(0, (4, 20, 20, 3)), normal(1, (4, 8))
    parameters = run_plain(Network().init, np.zeros(2, "uint32"), x, time)["params"]
    parameters = jax.tree.map(np.asarray, parameters)
    fixed = {name: parameters.pop(name) for name in frozen}

    def loss(parameters):
        return ((Network().apply({"params": parameters | fixed}, x, time) - x) ** 2).mean()

    def training(loss):
        def step(parameters, _):
            value, gradients = jax.value_and_grad(loss)(parameters)
            return jax.tree.map(lambda p, g: p - 0.2 * g, parameters, gradients), value

        return lambda parameters: jax.lax.scan(step, parameters, length=5)

    with jax.default_matmul_precision("highest"):
        ours = run_ours(training(jaxconv.accelerate(loss)), parameters)
        assert_close(ours, run_plain(training(loss), parameters))
    assert (np.diff(ours[1]) < 0).all()


def test_our_layers_have_the_stock_gradients():
    def network(layers):
        up = layers.ConvTranspose(8, (2, 2), (2, 2))
        return nn.Sequential([layers.Conv(72, (3, 3)), layers.GroupNorm(4), up])

    def gradient(layers):
        return jax.grad(lambda variables: (network(layers).apply(variables, x) ** 2).mean())

    x = normal(0, (2, 6, 6, 80))
    variables = jax.tree.map(np.asarray, run_plain(network(nn).init, np.zeros(2, "uint32"), x))
    with jax.default_matmul_precision("highest"):
        ours = run_ours(gradient(jaxconv.linen), variables)
        assert_close(ours, run_plain(gradient(nn), variables))


# Each but the first has its kernel in another layout than the engine that runs it.
STORED_KERNELS = {
    "equinox-small": ("OIHW", (48, 32, 3, 5), 4),
    "equinox-wide": ("OIHW", (96, 128, 3, 5), 1),
    "equinox-narrow": ("OIHW", (384, 32, 3, 5), 4),
    "equinox-depthwise": ("OIHW", (128, 1, 3, 5), 128),
}


def momentum_step(name, wrap):
    layout, shape, groups = STORED_KERNELS[name]
    x = normal(0, (2, 8, 8, 128), "bfloat16")

    def loss(w):
        y = jax.lax.conv_general_dilated(
            x, w.astype(x.dtype), (1, 1), "SAME", None, None, ("NHWC", layout, "NHWC"), groups
        )
        return (y.astype("float32") ** 2).mean()

    def step(w, velocity):
        velocity = 0.5 * velocity + jax.grad(wrap(loss))(w)
        return w - velocity, velocity

    return step, (normal(1, shape, scale=0.1), np.zeros(shape, "float32"))


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", list(STORED_KERNELS)[1:])
def test_a_kernels_gradient_is_transposed_apart_from_the_update(name):
    step, arguments = momentum_step(name, jaxconv.accelerate)
    text = lower_for_cuda(step, *arguments).as_text()
    assert re.search(rf"optimization_barrier .*tensor<{arguments[0].size}xbf16>", text)


@pytest.mark.gpu
@pytest.mark.parametrize("name", STORED_KERNELS)
def test_an_optimizer_updates_a_kernel_in_place(name):
    step, arguments = momentum_step(name, jaxconv.accelerate)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert "jaxconv_conv_backward" in compiled.as_text()
    assert not re.search(r"%(copy|wrapped_transpose)\S* = f32\[\d", compiled.as_text())
    expected = run_plain(momentum_step(name, lambda loss: loss)[0], *arguments)
    assert_close(compiled(*arguments)[1], expected[1], tolerance=2e-2)
