"""This module has the recurrent baselines: a GRU, and the Deep Interest Evolution Network.

The GRU follows GRU4Rec (arXiv 1511.06939), and DIEN follows arXiv 1809.03672. Both are scaled as
BST is. They read tokens that are RMS-normalised if `qk_norm` is set, and otherwise divided by
`encoder_scale`. Their final state is multiplied by `encoder_scale`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Encoded, Tokens
from bst_jax.model.layers import scale_up


class GRU(nn.Module):
    """`GRU` reads the history, and returns its last state ⊕ the target's token [B, width + D]."""

    width: int = 0  # 0 stands for D
    encoder_scale: float = 0.1
    qk_norm: bool = True

    config_keys = ("encoder_scale", "qk_norm")
    is_baseline = True
    ignores_padding = True

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        history_BLD = scale_up(tokens.values_BTD[:, :-1], self.encoder_scale, self.qk_norm)
        recurrence = GatedRecurrence(self.width or history_BLD.shape[2], name="gru")
        last_state_BF = recurrence(history_BLD, tokens.mask_BT[:, :-1])[:, -1]
        target_BD = tokens.values_BTD[:, -1]
        return jnp.concatenate([self.encoder_scale * last_state_BF, target_BD], axis=-1)


class DIEN(nn.Module):
    """`DIEN` returns the user's evolved interest ⊕ the target's token [B, 2D].

    One GRU extracts an interest from each past event. A second one reads the interests, and its
    update gate is weighted by the target's attention to each. An auxiliary loss trains each
    interest to predict the user's next event.
    """

    auxiliary_weight: float = 1.0
    encoder_scale: float = 0.1
    qk_norm: bool = True

    config_keys = ("encoder_scale", "qk_norm")
    is_baseline = True

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> Encoded:
        x_BTD = scale_up(tokens.values_BTD, self.encoder_scale, self.qk_norm)
        width = x_BTD.shape[2]
        history_BLD = x_BTD[:, :-1]
        mask_BL = tokens.mask_BT[:, :-1]
        interests_BLD = GatedRecurrence(width, name="extractor")(history_BLD, mask_BL)

        query_BD = nn.Dense(width, use_bias=False, dtype=x_BTD.dtype, name="query")(x_BTD[:, -1])
        scores_BL = jnp.einsum("bld,bd->bl", interests_BLD, query_BD) / width**0.5
        # The mask is applied again, since an empty history would otherwise attend to its padding.
        attention_BL = nn.softmax(jnp.where(mask_BL, scores_BL, -1e9)) * mask_BL
        evolved_BD = GatedRecurrence(width, name="evolution")(interests_BLD, attention_BL)[:, -1]

        features = [self.encoder_scale * evolved_BD, tokens.values_BTD[:, -1]]
        loss = self.auxiliary_weight * _next_event_loss(interests_BLD, history_BLD, mask_BL)
        return Encoded(jnp.concatenate(features, axis=-1), losses={"next_event": loss})


def _next_event_loss(
    interests_BLD: jax.Array, history_BLD: jax.Array, mask_BL: jax.Array
) -> jax.Array:
    """Returns DIEN's auxiliary loss, a logistic loss on each interest's dot product with an event.

    The positive is the user's next event. The negative is the event at the same step in the
    previous row of the batch. The last interest has no next event, so L is one shorter below.
    """
    interests_BLD = interests_BLD[:, :-1] / history_BLD.shape[2] ** 0.5
    positives_BLD = history_BLD[:, 1:]
    negatives_BLD = jnp.roll(positives_BLD, 1, axis=0)
    positive_logits_BL = (interests_BLD * positives_BLD).sum(2)
    negative_logits_BL = (interests_BLD * negatives_BLD).sum(2)
    is_usable_BL = mask_BL[:, :-1] & jnp.roll(mask_BL[:, 1:], 1, axis=0)
    losses_BL = nn.softplus(-positive_logits_BL) + nn.softplus(negative_logits_BL)
    total = jnp.where(is_usable_BL, losses_BL.astype(jnp.float32), 0).sum()
    return total / jnp.maximum(is_usable_BL.sum(), 1)


class GatedRecurrence(nn.Module):
    """This is a GRU whose update at each step is multiplied by a given weight g.

        h ← h + g · z · (tanh(W x + r · U h) − h)

    z is the GRU's update gate and r its reset gate. With the mask as g, padding leaves the state as
    it is. With attention weights as g, this is DIEN's AUGRU.
    """

    width: int

    @nn.compact
    def __call__(self, x_BLD: jax.Array, weights_BL: jax.Array) -> jax.Array:
        """Returns the state after each step, as [B, L, width]."""
        dtype = x_BLD.dtype
        # Each matrix has the columns of the update gate, the reset gate and the candidate state.
        shape = (self.width, 3 * self.width)
        w_recurrent = self.param("recurrent", nn.initializers.lecun_normal(), shape, jnp.float32)
        projected_LBF = nn.Dense(3 * self.width, dtype=dtype, name="input")(x_BLD.swapaxes(0, 1))

        def step(state_BF: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
            projected_BF, weight_B = inputs
            x_update, x_reset, x_candidate = jnp.split(projected_BF, 3, axis=-1)
            h_update, h_reset, h_candidate = jnp.split(state_BF @ w_recurrent.astype(dtype), 3, -1)
            reset_gate_BF = nn.sigmoid(x_reset + h_reset)
            candidate_BF = jnp.tanh(x_candidate + reset_gate_BF * h_candidate)
            update_gate_BF = weight_B[:, None] * nn.sigmoid(x_update + h_update)
            state_BF += update_gate_BF * (candidate_BF - state_BF)
            return state_BF, state_BF

        initial_BF = jnp.zeros((x_BLD.shape[0], self.width), dtype)
        weights_LB = weights_BL.T.astype(dtype)
        _, states_LBF = jax.lax.scan(step, initial_BF, (projected_LBF, weights_LB))
        return states_LBF.swapaxes(0, 1)
