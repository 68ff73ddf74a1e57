"""Wide & Deep's encoder reads no history. Its wide part is among the spec's tables."""

import flax.linen as nn
import jax

from bst_jax.model.spec import ModelSpec


class Encoder(nn.Module):
    spec: ModelSpec

    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        return tokens_BTD[:, -1]
