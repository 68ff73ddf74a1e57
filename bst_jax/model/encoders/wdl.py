"""Wide & Deep (Cheng et al., arXiv 1606.07792), without and with the history."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.embedding import masked_mean
from bst_jax.model.interfaces import Tokens


class WDL(nn.Module):
    """Tokens → the target's token [B, D]. `ClickModel` adds the wide part."""

    reads_history = False
    has_wide_part = True
    is_baseline = True

    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        return tokens.values_BTD[:, -1]


class WDLSeq(nn.Module):
    """The paper's WDL(+Seq). Tokens → the history's mean ⊕ the target's token [B, 2D]."""

    has_wide_part = True
    is_baseline = True

    def __call__(self, tokens: Tokens, train: bool = False) -> jax.Array:
        mean_BD = masked_mean(tokens.values_BTD[:, :-1], tokens.mask_BT[:, :-1])
        return jnp.concatenate([mean_BD, tokens.values_BTD[:, -1]], -1)
