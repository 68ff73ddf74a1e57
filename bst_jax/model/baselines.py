"""The encoders of the paper's baselines."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.embedding import masked_mean
from bst_jax.model.layers import MLP
from bst_jax.model.spec import ModelSpec

DIN_DIMS = (36,)  # The activation unit's width in the DIN paper.


class TargetOnly(nn.Module):
    """WDL reads no history."""

    spec: ModelSpec

    def __call__(
        self, history_BLD: jax.Array, target_BD: jax.Array, mask_BL: jax.Array, train: bool
    ) -> jax.Array:
        return target_BD


class MeanPooling(nn.Module):
    """WDL(+Seq) adds the mean of the history's tokens."""

    spec: ModelSpec

    def __call__(
        self, history_BLD: jax.Array, target_BD: jax.Array, mask_BL: jax.Array, train: bool
    ) -> jax.Array:
        mean_BD = jnp.broadcast_to(masked_mean(history_BLD, mask_BL), target_BD.shape)
        return jnp.concatenate([mean_BD, target_BD], -1)


class InterestPooling(nn.Module):
    """DIN (Zhou et al., arXiv 1706.06978): Σ MLP(s ⊕ t ⊕ s·t) s over events s, with no softmax."""

    spec: ModelSpec

    @nn.compact
    def __call__(
        self, history_BLD: jax.Array, target_BD: jax.Array, mask_BL: jax.Array, train: bool
    ) -> jax.Array:
        events, target = jnp.broadcast_arrays(history_BLD, target_BD[:, None])
        pairs_BLF = jnp.concatenate([events, target, events * target], -1)
        weights_BL = MLP(DIN_DIMS, name="activation")(pairs_BLF, train)
        weights_BL = jnp.where(mask_BL, weights_BL, 0).astype(events.dtype)
        return jnp.concatenate([(weights_BL[..., None] * events).sum(1), target_BD], -1)
