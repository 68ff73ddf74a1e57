"""A GRU over the history, as in GRU4Rec (Hidasi et al., arXiv 1511.06939)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Tokens
from bst_jax.model.layers import at_unit_size
from bst_jax.model.recurrence import GatedRecurrence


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
