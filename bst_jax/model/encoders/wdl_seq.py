"""WDL(+Seq) adds the mean of the history's tokens to Wide & Deep."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.embedding import masked_mean
from bst_jax.model.spec import ModelSpec


class Encoder(nn.Module):
    spec: ModelSpec

    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        mean_BD = masked_mean(tokens_BTD[:, :-1], mask_BT[:, :-1])
        return jnp.concatenate([mean_BD, tokens_BTD[:, -1]], -1)
