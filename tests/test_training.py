"""A stock model trains on the device's own kernels as it does in plain JAX on the CPU."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from accelerated import assert_close
from support import normal, run_ours, run_plain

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
