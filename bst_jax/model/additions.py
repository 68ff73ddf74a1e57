"""What the `best` recipe sets beside the encoder. The paper has none of it.

A history may have one row, which all the targets share.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.batch import UNKNOWN, Batch
from bst_jax.model.embedding import Lookups, history_and_target
from bst_jax.model.spec import ModelSpec

_WHEN_AND_HOW = ("gap", "index", "action")  # No ids to compare: the target's are constants.


def additions(
    spec: ModelSpec, rows: Lookups, tokens_BTD: jax.Array, batch: Batch
) -> tuple[dict[str, jax.Array], list[jax.Array]]:
    """More inputs of the MLP by name, and terms whose sums go straight to the logit."""
    length, inputs, terms = batch.mask.shape[1], {}, []
    history_BLD, target_BD = history_and_target(tokens_BTD, length)
    if spec.summary_dim:
        inputs["summary"] = HistorySummary(spec, name="summary")(history_BLD, target_BD, batch)
    if spec.match_scale:
        inputs["matches"] = matches(spec, rows, batch)
    if spec.product_scale:
        items = history_and_target(rows["item"], length)
        inputs["product"] = ItemProduct(spec, name="product")(history_BLD, *items, batch.mask)
        terms.append(inputs["product"])
    return inputs, terms


def same_ids(spec: ModelSpec, batch: Batch) -> list[jax.Array]:
    """For each id in a token, same_BL: does a past event share it with the target?"""
    return [
        (batch.history[field] == batch.target[field]) & (batch.target[field] != UNKNOWN)
        for field in (table.field for table in spec.token_tables)
        if field not in _WHEN_AND_HOW
    ]


def matches(spec: ModelSpec, rows: Lookups, batch: Batch) -> jax.Array:
    """scale · Σ (gap ⊕ action) / (m + 1) ⊕ log(1 + m) / 3, over the m events that share an id.

    When and how the user met this very item, category or author, as in SIM's hard search (Pi et
    al., arXiv 2006.05639). In a sum over all events, the rare one that matches is drowned. An
    index stands in for the gap, and a part that the tokens lack is left out.
    """
    length = batch.mask.shape[1]
    same_BKL = (jnp.stack(same_ids(spec, batch), 1) & batch.mask[:, None]).astype(jnp.float32)
    count_BK1 = same_BKL.sum(2, keepdims=True)
    means = [
        spec.match_scale * (same_BKL @ rows[table.name][:, :length]) / (count_BK1 + 1)
        for table in spec.token_tables
        if table.field in _WHEN_AND_HOW
    ]
    return jax.lax.collapse(jnp.concatenate([*means, jnp.log1p(count_BK1) / 3], -1), 1)


class HistorySummary(nn.Module):
    """Σ LeakyReLU(W[s ⊕ s·t ⊕ same(s, t)] + Vt) / (n + 2) ⊕ log(1 + n) / 3, over the n events s.

    A sum over a set (Zaheer et al., Deep Sets, arXiv 1703.06114) can count and take rates, such as
    the user's clicks in the target's category. `same` is 1 for each id that s shares with t.
    """

    spec: ModelSpec

    @nn.compact
    def __call__(self, history_BLD: jax.Array, target_BD: jax.Array, batch: Batch) -> jax.Array:
        width, dtype = self.spec.summary_dim, target_BD.dtype
        same = same_ids(self.spec, batch)
        events, target = jnp.broadcast_arrays(history_BLD, target_BD[:, None])
        pairs_BLF = jnp.concatenate([events, events * target, jnp.stack(same, -1)], -1)
        flat = nn.Dense(width, dtype=dtype, name="pair")(pairs_BLF.reshape(-1, pairs_BLF.shape[2]))
        own_BF = nn.Dense(width, use_bias=False, dtype=dtype, name="target")(target_BD)
        hidden_BLF = nn.leaky_relu(flat.reshape(*events.shape[:2], width) + own_BF[:, None])
        total_BF = jnp.where(batch.mask[..., None], hidden_BLF, 0).sum(1)
        count_B1 = jnp.broadcast_to(batch.mask, events.shape[:2]).sum(1, keepdims=True)
        return jnp.concatenate([total_BF / (count_B1 + 2), jnp.log1p(count_B1) / 3], -1)


class ItemProduct(nn.Module):
    """scale · (Σ (1 + w·s) item(s)) · item(t) / √(n + 1), element by element, over the n events s.

    Its sum is FISM's score (Kabbur, Ning and Karypis, KDD 2013), with a learned weight for each
    event. An MLP learns such a dot product only slowly.
    """

    spec: ModelSpec

    @nn.compact
    def __call__(
        self, history_BLD: jax.Array, past_BLF: jax.Array, item_BF: jax.Array, mask_BL: jax.Array
    ) -> jax.Array:
        w_D = self.param("weight", nn.initializers.zeros, history_BLD.shape[-1:], jnp.float32)
        weights_BL = jnp.where(mask_BL, 1 + history_BLD @ w_D, 0)
        total_BF = (weights_BL[..., None] * past_BLF).sum(1)
        count_B1 = mask_BL.sum(1, keepdims=True)
        return self.spec.product_scale * total_BF * item_BF / jnp.sqrt(count_B1 + 1)
