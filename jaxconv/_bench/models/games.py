"""AlphaZero's residual network for Go (Silver et al., 2017), in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class AlphaZero(nn.Module):
    """It gives a logit for each point and for passing, and then the position's value."""

    width: int = 128
    blocks: int = 6

    @nn.compact
    def __call__(self, board: jax.Array) -> jax.Array:
        def normed(x: jax.Array, features: int, size: int) -> jax.Array:
            return nn.BatchNorm(False)(nn.Conv(features, (size, size), use_bias=False)(x))

        x = nn.relu(normed(board, self.width, 3))
        for _ in range(self.blocks):
            x = nn.relu(x + normed(nn.relu(normed(x, self.width, 3)), self.width, 3))
        of_policy, of_value = (nn.relu(normed(x, n, 1)).reshape(len(x), -1) for n in (2, 1))
        value = jnp.tanh(nn.Dense(1)(nn.relu(nn.Dense(self.width)(of_value))))
        return jnp.concatenate([nn.Dense(of_value.shape[1] + 1)(of_policy), value], -1)
