"""This module has further inputs of the MLP, which the `best` recipe uses. The paper has none.

An *addition* is a module that returns an array [B, F], which joins the MLP's input. The ones here
compare each past event with the target, and take `Pairs`. An addition can declare two attributes:

    adds_to_logit   If True, the sum of its output also goes straight to the logit.
    field           If set, it takes that field of the batch's targets in place of `Pairs`.

In the formulas, s is a past event's token and t the target's. ⊕ is concatenation, and · multiplies
element by element.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import IDENTITY, UNKNOWN, Batch
from bst_jax.model.embedding import split_history_and_target
from bst_jax.model.layers import for_each_target, masked_sum

# These fields of a token say when and how an event happened. The target has a constant in them.
# All other fields hold ids, such as the item's or the category's.
WHEN_AND_HOW_FIELDS = ("gap", "index", "action")


class Pairs(NamedTuple):
    """`Pairs` set each past event beside the target.

    The history may have a single row, which all targets share.
    """

    history_BLD: jax.Array  # the past events' tokens
    target_BD: jax.Array
    mask_BL: jax.Array
    # The embeddings that make up the tokens, by field: the history's [B, L, F] and the target's.
    parts: Mapping[str, tuple[jax.Array, jax.Array]]
    same_BLK: jax.Array  # whether the event shares each of a token's K ids with the target


def id_fields(token_fields: Iterable[str], batch: Batch) -> list[str]:
    """Returns the fields of the batch by which two events are compared.

    Items are compared by IDENTITY where the batch has it. Items that training never saw all share
    the code UNKNOWN, but each has its own IDENTITY.
    """
    fields = [field for field in token_fields if field not in WHEN_AND_HOW_FIELDS]
    if IDENTITY not in batch.history:
        return fields
    return [IDENTITY if field == "item" else field for field in fields]


def pair_with_target(
    tokens_BTD: jax.Array, embeddings: Mapping[str, jax.Array], batch: Batch
) -> Pairs:
    """Returns the `Pairs` of a batch. `embeddings` has the parts of its tokens, by field."""
    histories, length = batch.mask.shape
    targets = batch.target["item"].shape[0]

    def beside_targets(by_history: jax.Array) -> jax.Array:
        # A sole history is left to broadcast, so that what is computed from it is computed once.
        return by_history if histories == 1 else for_each_target(by_history, targets)

    def split(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        history, target = split_history_and_target(values, length)
        return beside_targets(history), target

    history_BLD, target_BD = split(tokens_BTD)
    parts = {field: split(part) for field, part in embeddings.items()}
    same = []
    for field in id_fields(embeddings, batch):
        target_B1 = batch.target[field]
        same.append((beside_targets(batch.history[field]) == target_B1) & (target_B1 != UNKNOWN))
    return Pairs(
        history_BLD, target_BD, beside_targets(batch.mask), parts, jnp.stack(same, axis=-1)
    )


class Matches(nn.Module):
    """`Matches` say when and how the user met this very item, category or author before.

    For each id of the target, over the m past events that share it, the output is

        scale · Σ (gap ⊕ action) / (m + 1)  ⊕  log(1 + m) / 3

    This is like SIM's hard search (Pi et al., arXiv 2006.05639). A sum over all events would drown
    the rare one that matches.
    """

    scale: float

    def __call__(self, pairs: Pairs) -> jax.Array:
        matches_BKL = (pairs.same_BLK.mT & pairs.mask_BL[:, None]).astype(jnp.float32)
        count_BK1 = matches_BKL.sum(2, keepdims=True)
        columns = []
        for field, (history_BLF, _) in pairs.parts.items():
            if field in WHEN_AND_HOW_FIELDS:
                columns.append(self.scale * (matches_BKL @ history_BLF) / (count_BK1 + 1))
        columns.append(jnp.log1p(count_BK1) / 3)
        return jax.lax.collapse(jnp.concatenate(columns, axis=-1), 1)


class HistorySummary(nn.Module):
    """A `HistorySummary` sums a learned function of each past event and the target.

    Over the n past events, with same(s, t) being 1 for each id that the two share, the output is

        Σ LeakyReLU(W[s ⊕ s·t ⊕ same(s, t)] + Vt) / (n + 2)  ⊕  log(1 + n) / 3

    A sum over a set (Zaheer et al., Deep Sets, arXiv 1703.06114) can count and take rates, such as
    the user's clicks in the target's category.
    """

    width: int

    @nn.compact
    def __call__(self, pairs: Pairs) -> jax.Array:
        dtype = pairs.target_BD.dtype
        pair_layer = nn.Dense(self.width, dtype=dtype, name="pair")
        target_layer = nn.Dense(self.width, use_bias=False, dtype=dtype, name="target")

        events_BLD, target_BLD = jnp.broadcast_arrays(pairs.history_BLD, pairs.target_BD[:, None])
        rows, length, _ = events_BLD.shape
        pairs_BLF = jnp.concatenate([events_BLD, events_BLD * target_BLD, pairs.same_BLK], axis=-1)
        from_pairs = pair_layer(pairs_BLF.reshape(-1, pairs_BLF.shape[2]))
        from_target_BF = target_layer(pairs.target_BD)
        from_pairs_BLF = from_pairs.reshape(rows, length, self.width)
        hidden_BLF = nn.leaky_relu(from_pairs_BLF + from_target_BF[:, None])

        total_BF = masked_sum(hidden_BLF, pairs.mask_BL)
        count_B1 = jnp.broadcast_to(pairs.mask_BL, (rows, length)).sum(1, keepdims=True)
        return jnp.concatenate([total_BF / (count_B1 + 2), jnp.log1p(count_B1) / 3], axis=-1)


class ItemProduct(nn.Module):
    """An `ItemProduct` multiplies the target's item embedding with those of the history.

    Over the n past events, with a learned vector w, the output is

        scale · (Σ (1 + wᵀs) item(s)) · item(t) / √(n + 1)

    Its sum is FISM's score (Kabbur, Ning and Karypis, KDD 2013), with a learned weight for each
    event. An MLP learns such a dot product only slowly.
    """

    scale: float

    adds_to_logit = True

    @nn.compact
    def __call__(self, pairs: Pairs) -> jax.Array:
        history_items_BLF, target_item_BF = pairs.parts["item"]
        token_dim = pairs.history_BLD.shape[-1]
        w_D = self.param("weight", nn.initializers.zeros, (token_dim,), jnp.float32)
        weights_BL = jnp.where(pairs.mask_BL, 1 + pairs.history_BLD @ w_D, 0)
        total_BF = (weights_BL[..., None] * history_items_BLF).sum(1)
        count_B1 = pairs.mask_BL.sum(1, keepdims=True)
        return self.scale * total_BF * target_item_BF / jnp.sqrt(count_B1 + 1)
