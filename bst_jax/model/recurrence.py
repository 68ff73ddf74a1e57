"""A GRU layer whose update can be weighted at each step."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class GatedRecurrence(nn.Module):
    """h ← h + g · z · (tanh(W x + r · U h) − h), with a GRU's update gate z and reset gate r.

    With the mask as the weight g, padding leaves the state as it is. With attention weights, this
    is DIEN's AUGRU. Returns the state after each step, [B, L, width].
    """

    width: int

    @nn.compact
    def __call__(self, x_BLD: jax.Array, weights_BL: jax.Array) -> jax.Array:
        shape, dtype = (self.width, 3 * self.width), x_BLD.dtype
        u = self.param("recurrent", nn.initializers.lecun_normal(), shape, jnp.float32)
        projected_LBF = nn.Dense(3 * self.width, dtype=dtype, name="input")(x_BLD.swapaxes(0, 1))

        def step(
            h_BF: jax.Array, inputs: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            x_z, x_r, x_new = jnp.split(inputs[0], 3, -1)
            h_z, h_r, h_new = jnp.split(h_BF @ u.astype(dtype), 3, -1)
            new_BF = jnp.tanh(x_new + nn.sigmoid(x_r + h_r) * h_new)
            h_BF += inputs[1][:, None] * nn.sigmoid(x_z + h_z) * (new_BF - h_BF)
            return h_BF, h_BF

        start_BF = jnp.zeros((x_BLD.shape[0], self.width), dtype)
        _, states_LBF = jax.lax.scan(step, start_BF, (projected_LBF, weights_BL.T.astype(dtype)))
        return states_LBF.swapaxes(0, 1)
