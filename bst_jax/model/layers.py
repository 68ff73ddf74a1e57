"""This module has the small layers that several models share: dropout, pooling and scaling."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

# The root mean square of a normalised token. At this size, attention scores start with a standard
# deviation of about 0.25.
NORMALIZED_SIZE = 0.5


def normalizing_gain(tokens: jax.Array) -> jax.Array:
    """Returns the factor [..., 1] that gives each token a root mean square of NORMALIZED_SIZE."""
    mean_square = jnp.square(tokens.astype(jnp.float32)).mean(-1, keepdims=True)
    gain = NORMALIZED_SIZE * jax.lax.rsqrt(mean_square + 1e-12)
    return gain.astype(tokens.dtype)


def scale_up(tokens: jax.Array, size: float, normalize: bool) -> jax.Array:
    """Returns tokens that are large enough for a layer to compare them, or to gate by them.

    Args:
        tokens: Embeddings, which are far smaller than 1.
        size: Their usual size, by which they are divided.
        normalize: Whether to RMS-normalise each token instead.
    """
    if normalize:
        return tokens * normalizing_gain(tokens)
    return tokens * (1 / size)


def masked_sum(values_BKF: jax.Array, mask_BK: jax.Array) -> jax.Array:
    """Returns the sum [B, F] of each row's values where the mask is True."""
    return jnp.where(mask_BK[..., None], values_BKF, 0).sum(1)


def masked_mean(values_BKF: jax.Array, mask_BK: jax.Array) -> jax.Array:
    """Returns the mean [B, F] of each row's values where the mask is True, or else zeros."""
    count_B1 = jnp.maximum(mask_BK.sum(1, keepdims=True), 1).astype(values_BKF.dtype)
    return masked_sum(values_BKF, mask_BK) / count_B1


def for_each_target(by_history: jax.Array, targets: int) -> jax.Array:
    """Repeats each history's row of an array for the consecutive targets that share it."""
    histories, *other_axes = by_history.shape
    repeated = jnp.broadcast_to(by_history[:, None], (histories, targets // histories, *other_axes))
    return repeated.reshape(targets, *other_axes)


def append_ones(x: jax.Array) -> jax.Array:
    """Appends a column of ones, in which a weighted sum of the rows also sums the weights."""
    ones = jnp.ones((*x.shape[:-1], 1), x.dtype)
    return jnp.concatenate([x, ones], axis=-1)


def keep_mask(key: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    """Returns a random mask, each of whose entries is True with the probability 1 − rate."""
    return jax.random.bits(key, shape, jnp.uint32) >= np.uint32(rate * 2**32)


class Dropout(nn.Module):
    """This is inverted dropout. It draws from the "dropout" key, and only in training."""

    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if not train or self.rate == 0:
            return x
        keep = keep_mask(self.make_rng("dropout"), x.shape, self.rate)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)


class MLP(nn.Module):
    """This MLP maps [..., F] to one number [...], through LeakyReLU layers of the widths `dims`.

    It is for use inside an encoder, as in DIN. The MLP on top of a model is `bst.ClickHead`.
    """

    dims: tuple[int, ...]
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for layer, width in enumerate(self.dims):
            x = nn.leaky_relu(nn.Dense(width, dtype=x.dtype, name=f"hidden_{layer}")(x))
            x = Dropout(self.dropout_rate)(x, train)
        return nn.Dense(1, dtype=jnp.float32, name="output")(x)[..., 0]
