"""Dropout, normalisation and the MLP."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import LABEL

NORMALIZED_SIZE = 0.5  # Attention scores then start with a deviation of about 0.25.


def normalizing_gain(tokens: jax.Array) -> jax.Array:
    """The factor that gives each token a root mean square of NORMALIZED_SIZE; shape [..., 1]."""
    mean_square = jnp.square(tokens.astype(jnp.float32)).mean(-1, keepdims=True)
    return (NORMALIZED_SIZE * jax.lax.rsqrt(mean_square + 1e-12)).astype(tokens.dtype)


def at_unit_size(tokens: jax.Array, size: float, normalize: bool) -> jax.Array:
    """Tokens of about this size, scaled for a layer that compares or gates them."""
    return tokens * (normalizing_gain(tokens) if normalize else 1 / size)


def keep_mask(key: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    """True with probability 1 − rate."""
    return jax.random.bits(key, shape, jnp.uint32) >= np.uint32(rate * 2**32)


class Dropout(nn.Module):
    """Inverted dropout. It draws from the "dropout" key, and only in training."""

    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if not train or self.rate == 0:
            return x
        keep = keep_mask(self.make_rng("dropout"), x.shape, self.rate)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)


class MLP(nn.Module):
    """LeakyReLU layers of widths `dims`, then one linear output: [..., F] → [...]."""

    dims: tuple[int, ...]
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return _dense_layers(x, self.dims, 1, self.dropout_rate, train)[..., 0]


class ClickHead(nn.Module):
    """The paper's MLP, with one logit for each label: [B, F] → {label: [B]}."""

    dims: tuple[int, ...] = (1024, 512, 256)
    dropout_rate: float = 0.0
    labels: tuple[str, ...] = (LABEL,)

    @nn.compact
    def __call__(self, x_BF: jax.Array, train: bool = False) -> dict[str, jax.Array]:
        logits = _dense_layers(x_BF, self.dims, len(self.labels), self.dropout_rate, train)
        return {label: logits[:, column] for column, label in enumerate(self.labels)}


def _dense_layers(
    x: jax.Array, dims: tuple[int, ...], outputs: int, dropout_rate: float, train: bool
) -> jax.Array:
    for layer, width in enumerate(dims):
        x = nn.leaky_relu(nn.Dense(width, dtype=x.dtype, name=f"hidden_{layer}")(x))
        x = Dropout(dropout_rate)(x, train)
    return nn.Dense(outputs, dtype=jnp.float32, name="output")(x)
