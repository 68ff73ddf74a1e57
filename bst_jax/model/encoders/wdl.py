"""This module has the encoders of Wide & Deep (Cheng et al., arXiv 1606.07792).

They are the paper's two simplest baselines. Both declare `has_wide_part`, so `ClickModel` adds a
linear model of the ids, features and crosses to the logit.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Tokens
from bst_jax.model.layers import masked_mean


class WDL(nn.Module):
    """`WDL` ignores the history, and returns the target's token [B, D]."""

    reads_history = False
    has_wide_part = True
    is_baseline = True
    ignores_padding = True

    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        return tokens.values_BTD[:, -1]


class WDLSeq(nn.Module):
    """This is the paper's WDL(+Seq). It returns the history's mean ⊕ the target's token [B, 2D]."""

    has_wide_part = True
    is_baseline = True
    ignores_padding = True

    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        history_mean_BD = masked_mean(tokens.values_BTD[:, :-1], tokens.mask_BT[:, :-1])
        target_BD = tokens.values_BTD[:, -1]
        return jnp.concatenate([history_mean_BD, target_BD], axis=-1)
