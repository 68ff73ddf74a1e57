"""An encoder with an option, an auxiliary loss and a metric of its own."""

import flax.linen as nn
import jax.numpy as jnp

from bst_jax.model import Encoded, Tokens


class MaxPool(nn.Module):
    """For each hidden unit, the past event that matches the target most strongly."""

    width: int = 32
    sparsity: float = 1e-3

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool) -> Encoded:
        x_BTD = nn.RMSNorm(epsilon=1e-12)(tokens.values_BTD)  # Embeddings start at a size of 0.01.
        history_BLD, target_B1D = x_BTD[:, :-1], x_BTD[:, -1:]
        pairs_BLF = jnp.concatenate([history_BLD, history_BLD * target_B1D], -1)
        hidden_BLF = nn.relu(nn.Dense(self.width)(pairs_BLF))
        pooled_BF = jnp.where(tokens.mask_BT[:, :-1, None], hidden_BLF, 0).max(1)
        return Encoded(
            jnp.concatenate([0.1 * pooled_BF, tokens.values_BTD[:, -1]], -1),
            losses={"sparsity": self.sparsity * pooled_BF.mean()},
            metrics={"active_units": (pooled_BF > 0).mean()},
        )
