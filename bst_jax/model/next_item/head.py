"""From a past's state and an item's vector to a logit."""

import flax.linen as nn
import jax
import jax.numpy as jnp

_GAIN = 4.0  # Multiplies outputs that have far to go.


def unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


class Query(nn.Module):
    """scale · state / |state| ⊕ −offset. Its product with `item_vectors` is a logit.

    The offset learns the logarithm of the softmax's denominator, and moves no ranking. So a logit
    is about the item's log-probability, and needs no pass over the catalogue.
    """

    scale: float
    log_items: float

    @nn.compact
    def __call__(self, state_BD: jax.Array) -> jax.Array:
        direction = unit(state_BD)
        hidden = nn.silu(nn.Dense(32, name="hidden")(_GAIN * jax.lax.stop_gradient(direction)))
        offset = nn.Dense(1, kernel_init=nn.initializers.zeros, name="offset")(hidden)
        return jnp.concatenate([self.scale * direction, -self.log_items - _GAIN * offset], -1)


def raised(query_params: dict, amount: float) -> dict:
    """Returns the parameters of a `Query` whose logits are all higher by this amount."""
    offset = query_params["offset"]
    return query_params | {"offset": offset | {"bias": offset["bias"] - amount / _GAIN}}


def item_vectors(sums: jax.Array) -> jax.Array:
    return jnp.concatenate([unit(sums), jnp.ones_like(sums[..., :1])], -1)


class PairLogits(nn.Module):
    """query · item. For an item that the user has had, an MLP rescales the cosine and adds to it.

    Queries are [B, F], and items and their repeats are [B, K, F].
    """

    width: int = 32

    @nn.compact
    def __call__(self, queries: jax.Array, items: jax.Array, repeats: jax.Array) -> jax.Array:
        shape, offset_B1 = repeats.shape[:2], queries[:, -1:]
        match_BK = (queries[:, None, :-1] * items[..., :-1]).sum(2)
        counts = jnp.log1p(repeats.astype(jnp.float32)) / 2
        inputs = jnp.concatenate([counts, match_BK[..., None] / _GAIN, items], 2)
        hidden = nn.Dense(self.width, name="pair")(jax.lax.collapse(inputs, 0, 2))
        of_user = nn.Dense(self.width, use_bias=False, name="user")(queries[:, :-1] / _GAIN)
        hidden = nn.silu(hidden + jnp.repeat(of_user, shape[1], 0))
        hidden = nn.silu(nn.Dense(self.width, name="hidden")(hidden))
        output = nn.Dense(2, kernel_init=nn.initializers.zeros, name="output")(hidden)
        shift_BK, gain_BK = (output[:, column].reshape(shape) for column in (0, 1))
        change_BK = jnp.where(repeats[..., 0] > 0, _GAIN * shift_BK + gain_BK * match_BK, 0)
        return match_BK + change_BK + offset_B1
