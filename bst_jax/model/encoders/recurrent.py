"""The recurrent baselines: GRU4Rec's GRU (arXiv 1511.06939), and DIEN (arXiv 1809.03672)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Encoded, Tokens
from bst_jax.model.layers import at_unit_size


class GRU(nn.Module):
    """Tokens → the last state ⊕ the target's token [B, width + D]. The scales are as in `BST`."""

    width: int = 0  # 0 stands for D
    encoder_scale: float = 0.1
    qk_norm: bool = True

    config_keys = ("encoder_scale", "qk_norm")
    is_baseline = True

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        history_BLD = at_unit_size(tokens.values_BTD[:, :-1], self.encoder_scale, self.qk_norm)
        recurrence = GatedRecurrence(self.width or history_BLD.shape[2], name="gru")
        state_BF = recurrence(history_BLD, tokens.mask_BT[:, :-1])[:, -1]
        return jnp.concatenate([self.encoder_scale * state_BF, tokens.values_BTD[:, -1]], -1)


class DIEN(nn.Module):
    """Tokens → the evolved interest ⊕ the target's token [B, 2D]. The scales are as in `BST`.

    One GRU extracts an interest from each past event. A second one reads the interests, and its
    update gate is weighted by the target's attention to each.
    """

    auxiliary_weight: float = 1.0
    encoder_scale: float = 0.1
    qk_norm: bool = True

    config_keys = ("encoder_scale", "qk_norm")
    is_baseline = True

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> Encoded:
        x_BTD = at_unit_size(tokens.values_BTD, self.encoder_scale, self.qk_norm)
        history_BLD, mask_BL, width = x_BTD[:, :-1], tokens.mask_BT[:, :-1], x_BTD.shape[2]
        interests_BLD = GatedRecurrence(width, name="extractor")(history_BLD, mask_BL)
        query_BD = nn.Dense(width, use_bias=False, dtype=x_BTD.dtype, name="query")(x_BTD[:, -1])
        scores_BL = jnp.einsum("bld,bd->bl", interests_BLD, query_BD) / width**0.5
        attention_BL = nn.softmax(jnp.where(mask_BL, scores_BL, -1e9)) * mask_BL
        evolved_BD = GatedRecurrence(width, name="evolution")(interests_BLD, attention_BL)[:, -1]
        features = [self.encoder_scale * evolved_BD, tokens.values_BTD[:, -1]]
        loss = self.auxiliary_weight * _next_event_loss(interests_BLD, history_BLD, mask_BL)
        return Encoded(jnp.concatenate(features, -1), losses={"next_event": loss})


def _next_event_loss(
    interests_BLD: jax.Array, history_BLD: jax.Array, mask_BL: jax.Array
) -> jax.Array:
    """Each interest has to tell the user's next event from an event of another row of the batch."""
    interests, nexts = interests_BLD[:, :-1] / history_BLD.shape[2] ** 0.5, history_BLD[:, 1:]
    own, other = ((interests * events).sum(2) for events in (nexts, jnp.roll(nexts, 1, 0)))
    usable = mask_BL[:, :-1] & jnp.roll(mask_BL[:, 1:], 1, 0)
    losses = (nn.softplus(-own) + nn.softplus(other)).astype(jnp.float32)
    return jnp.where(usable, losses, 0).sum() / jnp.maximum(usable.sum(), 1)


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
