"""Further inputs of the MLP, which the `best` recipe uses. The paper has none of them.

Each is a module that maps `Pairs` to [B, F]. If it declares `adds_to_logit`, the sum of its output
also goes straight to the logit. If it declares a `field`, it gets that in place of `Pairs`.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import IDENTITY, UNKNOWN, Batch
from bst_jax.model.embedding import history_and_target

NOT_IDS = ("gap", "index", "action")  # The target has a constant in these fields.


class Pairs(NamedTuple):
    """Each past event beside the target. A history may have one row, which all targets share."""

    history_BLD: jax.Array
    target_BD: jax.Array
    mask_BL: jax.Array
    parts: Mapping[str, tuple[jax.Array, jax.Array]]  # by token field: (past_BLF, target_BF)
    same_BLK: jax.Array  # whether the event shares each of a token's K ids with the target


def compared_fields(token_fields: Iterable[str], batch: Batch) -> list[str]:
    """Those that hold ids. Where the batch has the items' identity, it stands for their codes."""
    ids = [field for field in token_fields if field not in NOT_IDS]
    return [IDENTITY if field == "item" and IDENTITY in batch.history else field for field in ids]


def pair_up(tokens_BTD: jax.Array, parts: Mapping[str, jax.Array], batch: Batch) -> Pairs:
    """`parts` holds the embeddings that make up the tokens, by field."""
    length = batch.mask.shape[1]
    same = [
        (batch.history[field] == batch.target[field]) & (batch.target[field] != UNKNOWN)
        for field in compared_fields(parts, batch)
    ]
    split = {field: history_and_target(part, length) for field, part in parts.items()}
    return Pairs(*history_and_target(tokens_BTD, length), batch.mask, split, jnp.stack(same, -1))


class Matches(nn.Module):
    """scale · Σ (gap ⊕ action) / (m + 1) ⊕ log(1 + m) / 3, over the m events that share an id.

    It tells when and how the user met this very item, category or author, as SIM's hard search does
    (Pi et al., arXiv 2006.05639). A sum over all events would drown the rare one that matches.
    """

    scale: float

    def __call__(self, pairs: Pairs) -> jax.Array:
        same_BKL = (pairs.same_BLK.mT & pairs.mask_BL[:, None]).astype(jnp.float32)
        count_BK1 = same_BKL.sum(2, keepdims=True)
        means = [
            self.scale * (same_BKL @ past_BLF) / (count_BK1 + 1)
            for field, (past_BLF, _) in pairs.parts.items()
            if field in NOT_IDS
        ]
        return jax.lax.collapse(jnp.concatenate([*means, jnp.log1p(count_BK1) / 3], -1), 1)


class HistorySummary(nn.Module):
    """Σ LeakyReLU(W[s ⊕ s·t ⊕ same(s, t)] + Vt) / (n + 2) ⊕ log(1 + n) / 3, over the n events s.

    A sum over a set (Zaheer et al., Deep Sets, arXiv 1703.06114) can count and take rates, such as
    the user's clicks in the target's category. `same` is 1 for each id that s shares with t.
    """

    width: int

    @nn.compact
    def __call__(self, pairs: Pairs) -> jax.Array:
        width, target_BD, dtype = self.width, pairs.target_BD, pairs.target_BD.dtype
        events, target = jnp.broadcast_arrays(pairs.history_BLD, target_BD[:, None])
        pairs_BLF = jnp.concatenate([events, events * target, pairs.same_BLK], -1)
        flat = nn.Dense(width, dtype=dtype, name="pair")(pairs_BLF.reshape(-1, pairs_BLF.shape[2]))
        own_BF = nn.Dense(width, use_bias=False, dtype=dtype, name="target")(target_BD)
        hidden_BLF = nn.leaky_relu(flat.reshape(*events.shape[:2], width) + own_BF[:, None])
        total_BF = jnp.where(pairs.mask_BL[..., None], hidden_BLF, 0).sum(1)
        count_B1 = jnp.broadcast_to(pairs.mask_BL, events.shape[:2]).sum(1, keepdims=True)
        return jnp.concatenate([total_BF / (count_B1 + 2), jnp.log1p(count_B1) / 3], -1)


class ItemProduct(nn.Module):
    """scale · (Σ (1 + w·s) item(s)) · item(t) / √(n + 1), element by element, over the n events s.

    Its sum is FISM's score (Kabbur, Ning and Karypis, KDD 2013), with a learned weight for each
    event. An MLP learns such a dot product only slowly.
    """

    scale: float

    adds_to_logit = True

    @nn.compact
    def __call__(self, pairs: Pairs) -> jax.Array:
        history_BLD, (past_BLF, item_BF) = pairs.history_BLD, pairs.parts["item"]
        w_D = self.param("weight", nn.initializers.zeros, history_BLD.shape[-1:], jnp.float32)
        weights_BL = jnp.where(pairs.mask_BL, 1 + history_BLD @ w_D, 0)
        total_BF = (weights_BL[..., None] * past_BLF).sum(1)
        count_B1 = pairs.mask_BL.sum(1, keepdims=True)
        return self.scale * total_BF * item_BF / jnp.sqrt(count_B1 + 1)
