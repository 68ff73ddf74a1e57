"""This module turns a history's state and an item's embeddings into a logit.

    query = scale · state / |state|  ⊕  −offset
    item  = embedding / |embedding|  ⊕  1

So query · item is a scaled cosine, less an offset that is the same for all of a history's items.

The *state* is the encoder's vector for the history, and ⊕ is concatenation. The shapes count B
histories, K items for each, and D the state's width.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.count_columns import RepeatColumn
from bst_jax.model.layers import append_ones

# The small MLPs here multiply their outputs by this gain, which raises their effective learning
# rate. They also use it to bring their inputs to a size near 1.
_GAIN = 4.0


def unit_vectors(x: jax.Array) -> jax.Array:
    """Returns the vectors along the last axis, each scaled to a length of 1."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def item_vectors(embeddings: jax.Array) -> jax.Array:
    """Returns the vectors [..., D + 1] of items, from the sum [..., D] of each one's embeddings."""
    return append_ones(unit_vectors(embeddings))


class Query(nn.Module):
    """This maps a history's state [B, D] to its query [B, D + 1].

    The offset learns the logarithm of the softmax's denominator, and does not change the items'
    order. So a logit is about the item's log-probability, without a pass over the catalogue.
    """

    scale: float
    log_items: float  # The offset starts at this value, the log of the catalogue's size.
    # Above 0, the scale is learned, at this share of the learning rate. Training data always asks
    # for a larger scale, which overfits a small log. At a low rate, only a long training gets one.
    scale_rate: float = 0.0

    @nn.compact
    def __call__(self, state_BD: jax.Array) -> jax.Array:
        direction_BD = unit_vectors(state_BD)
        # The offset follows the state, but its gradient must not change the state.
        inputs_BD = _GAIN * jax.lax.stop_gradient(direction_BD)
        hidden_BF = nn.silu(nn.Dense(32, name="hidden")(inputs_BD))
        learned_B1 = nn.Dense(1, kernel_init=nn.initializers.zeros, name="offset")(hidden_BF)
        minus_offset_B1 = -self.log_items - _GAIN * learned_B1
        return jnp.concatenate([self.learned_scale() * direction_BD, minus_offset_B1], axis=-1)

    def setup(self) -> None:
        if self.scale_rate:
            self.log_scale = self.param("log_scale", nn.initializers.zeros, (1,))

    def learned_scale(self) -> jax.Array | float:
        """Returns the factor on the cosines."""
        if not self.scale_rate:
            return self.scale
        return self.scale * jnp.exp(self.scale_rate * self.log_scale)


def lower_offset(query_params: dict, amount: float) -> dict:
    """Returns the parameters of a `Query` whose logits are all higher by this amount."""
    offset_layer = query_params["offset"]
    bias = offset_layer["bias"] - amount / _GAIN
    return query_params | {"offset": offset_layer | {"bias": bias}}


class PairLogits(nn.Module):
    """This gives the logit of each pair of a history and an item.

    For an item that is new to the user, the logit is query · item. For one that they have had, an
    MLP reads how often and how lately, rescales the cosine's part of the logit, and adds to it.
    """

    width: int = 32

    @nn.compact
    def __call__(
        self, queries_BF: jax.Array, items_BKF: jax.Array, repeats_BKR: jax.Array
    ) -> jax.Array:
        """Returns the logits [B, K]. `RepeatColumn` names the R columns of the repeats."""
        histories, targets, _ = repeats_BKR.shape
        minus_offset_B1 = queries_BF[:, -1:]
        match_BK = (queries_BF[:, None, :-1] * items_BKF[..., :-1]).sum(2)  # the scaled cosine

        log_repeats_BKR = jnp.log1p(repeats_BKR.astype(jnp.float32)) / 2
        inputs_BKF = jnp.concatenate([log_repeats_BKR, match_BK[..., None] / _GAIN, items_BKF], 2)
        from_pair = nn.Dense(self.width, name="pair")(jax.lax.collapse(inputs_BKF, 0, 2))
        from_user = nn.Dense(self.width, use_bias=False, name="user")(queries_BF[:, :-1] / _GAIN)
        hidden = nn.silu(from_pair + jnp.repeat(from_user, targets, axis=0))
        hidden = nn.silu(nn.Dense(self.width, name="hidden")(hidden))
        output = nn.Dense(2, kernel_init=nn.initializers.zeros, name="output")(hidden)
        shift_BK = output[:, 0].reshape(histories, targets)
        gain_BK = output[:, 1].reshape(histories, targets)

        is_repeat_BK = repeats_BKR[..., RepeatColumn.ITEM_EVENTS] > 0
        change_BK = jnp.where(is_repeat_BK, _GAIN * shift_BK + gain_BK * match_BK, 0)
        return match_BK + change_BK + minus_offset_B1
