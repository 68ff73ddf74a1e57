"""Dropout, normalisation and the MLP."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

NORMALIZED_SIZE = 0.5  # Attention scores then start with a deviation of about 0.25.


def normalizing_gain(tokens: jax.Array) -> jax.Array:
    """The factor that gives each token a root mean square of NORMALIZED_SIZE; shape [..., 1]."""
    mean_square = jnp.square(tokens.astype(jnp.float32)).mean(-1, keepdims=True)
    return (NORMALIZED_SIZE * jax.lax.rsqrt(mean_square + 1e-12)).astype(tokens.dtype)


def keep_mask(key: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    """True with probability 1 − rate."""
    return jax.random.bits(key, shape, jnp.uint32) >= np.uint32(rate * 2**32)


class Dropout(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if not train or self.rate == 0:
            return x
        keep = keep_mask(self.make_rng("dropout"), x.shape, self.rate)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)


class MLP(nn.Module):
    """LeakyReLU layers, then one linear output."""

    dims: tuple[int, ...]
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for layer, width in enumerate(self.dims):
            x = nn.leaky_relu(nn.Dense(width, dtype=x.dtype, name=f"hidden_{layer}")(x))
            x = Dropout(self.dropout_rate)(x, train)
        return nn.Dense(1, dtype=jnp.float32, name="output")(x)[..., 0]
