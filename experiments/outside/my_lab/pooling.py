"""This module is an example of a custom encoder, with options, an auxiliary loss and a metric.

An encoder turns an example's tokens into one vector for the MLP. The shapes' letters are B for the
batch, L for the history's events, T for those and the target, D for a token's width, and F for
the hidden units.
"""

import flax.linen as nn
import jax.numpy as jnp

from bst_jax.model import Encoded, Tokens


class MaxPool(nn.Module):
    """`MaxPool` matches each history event with the target, and keeps each unit's best match."""

    width: int = 32  # the number of hidden units
    sparsity: float = 1e-3  # the weight of the auxiliary loss

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool) -> Encoded:
        """Returns the pooled matches, followed by the target's token."""
        x_BTD = nn.RMSNorm(epsilon=1e-12)(tokens.values_BTD)  # Embeddings start at a size of 0.01.
        history_BLD = x_BTD[:, :-1]
        target_B1D = x_BTD[:, -1:]
        pairs_BLF = jnp.concatenate([history_BLD, history_BLD * target_B1D], -1)
        hidden_BLF = nn.relu(nn.Dense(self.width)(pairs_BLF))
        is_event_BL1 = tokens.mask_BT[:, :-1, None]  # It is False for padding.
        pooled_BF = jnp.where(is_event_BL1, hidden_BLF, 0).max(1)
        return Encoded(
            jnp.concatenate([0.1 * pooled_BF, tokens.values_BTD[:, -1]], -1),
            losses={"sparsity": self.sparsity * pooled_BF.mean()},
            metrics={"active_units": (pooled_BF > 0).mean()},
        )
