"""This module has the encoder of the Deep Interest Network (Zhou et al., arXiv 1706.06978)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Tokens
from bst_jax.model.layers import MLP, scale_up


class DIN(nn.Module):
    """`DIN` sums the history's tokens, each weighted by its relevance to the target.

    Over the past tokens s, with the target's token t, the output [B, 2D] is

        (Σ MLP(s ⊕ t ⊕ s·t) s) ⊕ t

    The small MLP is the *activation unit*. Its weights pass through no softmax.
    """

    activation_dims: tuple[int, ...] = (36,)
    qk_norm: bool = True  # The activation unit reads RMS-normalised tokens, as BST's Q and K do.

    config_keys = ("qk_norm",)
    is_baseline = True
    ignores_padding = True

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        x_BTD = tokens.values_BTD
        scaled_BTD = scale_up(x_BTD, size=1.0, normalize=self.qk_norm)
        events_BLD, target_BLD = jnp.broadcast_arrays(scaled_BTD[:, :-1], scaled_BTD[:, -1:])
        pairs_BLF = jnp.concatenate([events_BLD, target_BLD, events_BLD * target_BLD], axis=-1)

        rows, length, pair_width = pairs_BLF.shape
        activation_unit = MLP(self.activation_dims, name="activation")
        weights_BL = activation_unit(pairs_BLF.reshape(-1, pair_width)).reshape(rows, length)
        weights_BL = jnp.where(tokens.mask_BT[:, :-1], weights_BL, 0).astype(x_BTD.dtype)

        interest_BD = (weights_BL[..., None] * x_BTD[:, :-1]).sum(1)
        return jnp.concatenate([interest_BD, x_BTD[:, -1]], axis=-1)
