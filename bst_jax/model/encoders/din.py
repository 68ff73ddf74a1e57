"""The Deep Interest Network (Zhou et al., arXiv 1706.06978)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Tokens
from bst_jax.model.layers import MLP, at_unit_size


class DIN(nn.Module):
    """Tokens → Σ MLP(s ⊕ t ⊕ s·t) s ⊕ t [B, 2D], over past tokens s, with t the target's.

    The small MLP is the activation unit. Its weights pass through no softmax.
    """

    activation_dims: tuple[int, ...] = (36,)
    qk_norm: bool = True  # the activation unit reads RMS-normalised tokens, as BST's Q and K do

    config_keys = ("qk_norm",)
    is_baseline = True

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        x_BTD = tokens.values_BTD
        compared_BTD = at_unit_size(x_BTD, 1.0, self.qk_norm)
        events, target = jnp.broadcast_arrays(compared_BTD[:, :-1], compared_BTD[:, -1:])
        pairs_BLF = jnp.concatenate([events, target, events * target], -1)
        unit = MLP(self.activation_dims, name="activation")
        weights_BL = unit(pairs_BLF.reshape(-1, pairs_BLF.shape[2])).reshape(events.shape[:2])
        weights_BL = jnp.where(tokens.mask_BT[:, :-1], weights_BL, 0).astype(x_BTD.dtype)
        return jnp.concatenate([(weights_BL[..., None] * x_BTD[:, :-1]).sum(1), x_BTD[:, -1]], -1)
