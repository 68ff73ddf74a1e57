"""From ids to tokens and to the vector of other features."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.batch import PADDING, Batch
from bst_jax.model.spec import ModelSpec, Table

Lookups = dict[str, jax.Array]  # By table: ids, or the rows that they pick.


def table_ids(spec: ModelSpec, batch: Batch) -> Lookups:
    """The rows that a batch reads. A shared history is read once, with every target after it."""
    ids = {table.name: batch.target[table.field] for table in spec.tables}
    for table in spec.token_tables:
        history = batch.history[table.field]
        ids[table.name] = jnp.hstack([history, ids[table.name].reshape(history.shape[0], -1)])
    return ids


class Embeddings(nn.Module):
    """Holds the tables. Training reads their rows itself, so that it can update only those."""

    tables: tuple[Table, ...]

    @nn.compact
    def __call__(self, ids: Lookups) -> Lookups:
        rows = {}
        for table in self.tables:
            init = nn.initializers.normal(table.init_deviation)
            weights = self.param(table.name, init, (table.rows, table.width), jnp.float32)
            rows[table.name] = weights[ids[table.name]]
        return rows


def scaled(spec: ModelSpec, rows: Lookups) -> Lookups:
    return {table.name: rows[table.name] * table.scale for table in spec.tables}


def history_and_target(values_BTF: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """(history_BLF, target_BF). A shared history keeps its one row."""
    return values_BTF[:, :length], values_BTF[:, length:].reshape(-1, values_BTF.shape[2])


def tokens(spec: ModelSpec, rows: Lookups, history_length: int) -> jax.Array:
    """item ⊕ category ⊕ position (⊕ action), for each past event and then the target."""
    parts = [rows[table.name] for table in spec.token_tables]
    if spec.sinusoid_dim:
        batch_size, length, _ = parts[0].shape
        steps_back_T = np.maximum(history_length - np.arange(length), 0)
        parts.append(jnp.tile(sinusoids(steps_back_T, spec.sinusoid_dim), (batch_size, 1, 1)))
    return jnp.concatenate(parts, -1)


def sinusoids(steps_back_T: np.ndarray, width: int) -> np.ndarray:
    """Vaswani et al.'s encoding of how many events back a token lies."""
    column = np.arange(width)
    angle = steps_back_T[:, None] / 10_000 ** (column // 2 * 2 / width)
    return np.where(column % 2, np.cos(angle), np.sin(angle)).astype(np.float32)


def pooled(tables: tuple[Table, ...], rows: Lookups, batch: Batch) -> list[jax.Array]:
    """One vector a feature: the mean of its values' rows, and zeros for an empty list."""
    return [masked_mean(rows[table.name], batch.target[table.field] != PADDING) for table in tables]


def masked_mean(values_BKF: jax.Array, mask_BK: jax.Array) -> jax.Array:
    count_B1 = jnp.maximum(mask_BK.sum(1, keepdims=True), 1).astype(values_BKF.dtype)
    return jnp.where(mask_BK[..., None], values_BKF, 0).sum(1) / count_B1
