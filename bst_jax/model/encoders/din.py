"""DIN (Zhou et al., arXiv 1706.06978): Σ MLP(s ⊕ t ⊕ s·t) s over events s, with no softmax."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.layers import MLP, normalizing_gain
from bst_jax.model.spec import ModelSpec

DIN_DIMS = (36,)  # The activation unit's width in the DIN paper.


class Encoder(nn.Module):
    spec: ModelSpec

    @nn.compact
    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        # The activation unit gets the same normalisation as BST's queries and keys.
        compared_BTD = tokens_BTD * (normalizing_gain(tokens_BTD) if self.spec.qk_norm else 1)
        events, target = jnp.broadcast_arrays(compared_BTD[:, :-1], compared_BTD[:, -1:])
        pairs_BLF = jnp.concatenate([events, target, events * target], -1)
        weights = MLP(DIN_DIMS, name="activation")(pairs_BLF.reshape(-1, pairs_BLF.shape[2]), train)
        weights_BL = jnp.where(mask_BT[:, :-1], weights.reshape(events.shape[:2]), 0)
        interest_BD = (weights_BL[..., None].astype(events.dtype) * tokens_BTD[:, :-1]).sum(1)
        return jnp.concatenate([interest_BD, tokens_BTD[:, -1]], -1)
