"""From ids to tokens and to the vector of other features."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.batch import PADDING, Batch
from bst_jax.model.spec import ModelSpec, Table

# Ids, or the rows that they pick: {table: {"target": ..., "history": ...}}.
Lookups = dict[str, dict[str, jax.Array]]


def table_ids(spec: ModelSpec, batch: Batch) -> Lookups:
    """The rows that a batch reads from each table."""
    ids = {table.name: {"target": batch.target[table.field]} for table in spec.tables}
    for table in spec.token_tables:
        ids[table.name]["history"] = batch.history[table.field]
    return ids


class Embeddings(nn.Module):
    """Holds the tables. Training reads their rows itself, so that it can update only those."""

    tables: tuple[Table, ...]

    @nn.compact
    def __call__(self, ids: Lookups) -> Lookups:
        rows = {}
        for table in self.tables:
            init = nn.initializers.normal(table.init_scale)
            weights = self.param(table.name, init, (table.rows, table.width))
            rows[table.name] = {part: weights[at] for part, at in ids[table.name].items()}
        return rows


def tokens(spec: ModelSpec, rows: Lookups) -> tuple[jax.Array, jax.Array]:
    """item ⊕ category ⊕ position (⊕ action), as (history_BLD, target_BD)."""
    history = [rows[table.name]["history"] for table in spec.token_tables]
    target = [rows[table.name]["target"][:, 0] for table in spec.token_tables]
    if spec.sinusoid_dim:
        waves_TF = sinusoids(history[0].shape[1], spec.sinusoid_dim)
        history.append(jnp.tile(waves_TF[:-1], (len(history[0]), 1, 1)))
        target.append(jnp.tile(waves_TF[-1], (len(target[0]), 1)))
    return jnp.concatenate(history, -1), jnp.concatenate(target, -1)


def sinusoids(history_length: int, width: int) -> np.ndarray:
    """Vaswani et al.'s encoding of how many events back a token lies; the target is at 0."""
    steps_back = np.arange(history_length, -1, -1)[:, None]
    column = np.arange(width)
    angle = steps_back / 10_000 ** (column // 2 * 2 / width)
    return np.where(column % 2, np.cos(angle), np.sin(angle)).astype(np.float32)


def pooled(tables: tuple[Table, ...], rows: Lookups, batch: Batch) -> list[jax.Array]:
    """One vector a feature: the mean of its values' rows, and zeros for an empty list."""
    return [
        masked_mean(rows[table.name]["target"], batch.target[table.field] != PADDING)
        for table in tables
    ]


def masked_mean(values_BKF: jax.Array, mask_BK: jax.Array) -> jax.Array:
    count_B1 = jnp.maximum(mask_BK.sum(1, keepdims=True), 1).astype(values_BKF.dtype)
    return jnp.where(mask_BK[..., None], values_BKF, 0).sum(1) / count_B1
