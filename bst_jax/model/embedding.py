"""From ids to tokens and to the vector of other features."""

from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import PADDING, UNKNOWN, Batch

Lookups = dict[str, jax.Array]  # By table name: ids, or the embeddings that they pick.


@dataclass(frozen=True)
class EmbeddingTable:
    """The embeddings of one field of the batch."""

    name: str
    field: str
    rows: int
    width: int
    init_deviation: float = 0.01
    scale: float = 1.0  # multiplies the embeddings as they are read
    of_vectors: bool = False  # The field holds `rows` numbers, which weigh the table's rows.


@dataclass(frozen=True)
class InputTables:
    """A model's embedding tables, by where their embeddings go."""

    token: tuple[EmbeddingTable, ...]  # concatenated into each token
    other: tuple[EmbeddingTable, ...] = ()  # the paper's "other features", which join the MLP
    wide: tuple[EmbeddingTable, ...] = ()  # Wide & Deep's linear part, added to the logit
    sinusoid_dim: int = 0  # the width of a fixed position encoding at the end of each token
    raw: tuple[str, ...] = ()  # fields that are read without a table, where a batch has them

    @property
    def all(self) -> tuple[EmbeddingTable, ...]:
        return self.token + self.other + self.wide

    @property
    def token_dim(self) -> int:
        return sum(table.width for table in self.token) + self.sinusoid_dim

    def fields_read(self, batch: Batch) -> Batch:
        """The batch without the fields that the model does not read."""

        def read(codes: dict, tables: tuple[EmbeddingTable, ...]) -> dict:
            raw = [field for field in self.raw if field in codes]
            return {field: codes[field] for field in (*(t.field for t in tables), *raw)}

        return Batch(read(batch.history, self.token), read(batch.target, self.all), batch.mask)

    def ids(self, batch: Batch) -> Lookups:
        """The ids to look up. A shared history is looked up once, with every target after it."""
        whole = {table.name: jnp.arange(table.rows) for table in self.all if table.of_vectors}
        return self.inputs(batch) | whole

    def inputs(self, batch: Batch) -> Lookups:
        ids = {table.name: batch.target[table.field] for table in self.all}
        for table in self.token:
            history = batch.history[table.field]
            targets = ids[table.name].reshape(history.shape[0], -1, *history.shape[2:])
            ids[table.name] = jnp.hstack([history, targets])
        return ids


class Embeddings(nn.Module):
    """Holds the tables. Training looks up their rows itself, so that it can update only those."""

    tables: tuple[EmbeddingTable, ...]

    @nn.compact
    def __call__(self, ids: Lookups) -> Lookups:
        rows = {}
        for table in self.tables:
            init = nn.initializers.normal(table.init_deviation)
            weights = self.param(table.name, init, (table.rows, table.width), jnp.float32)
            rows[table.name] = jnp.asarray(weights)[ids[table.name]]
        return rows


def history_and_target(values_BTF: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """(history_BLF, target_BF). A shared history keeps its one row."""
    return values_BTF[:, :length], values_BTF[:, length:].reshape(-1, values_BTF.shape[2])


def with_vectors_projected(
    tables: InputTables, rows: Lookups, batch: Batch
) -> tuple[Lookups, Batch]:
    """Makes each vector look like an unknown id, whose embedding is the vector's projection."""
    rows, values, history, target = dict(rows), tables.inputs(batch), {}, {}
    for table in (table for table in tables.all if table.of_vectors):
        own = values[table.name] if table in tables.token else values[table.name][:, None]
        rows[table.name] = own @ rows[table.name] / table.rows**0.5
        target[table.field] = jnp.full((batch.target[table.field].shape[0], 1), UNKNOWN)
        if table in tables.token:
            history[table.field] = jnp.full(batch.mask.shape, UNKNOWN)
    return rows, Batch(batch.history | history, batch.target | target, batch.mask)


def masked_sum(values_BKF: jax.Array, mask_BK: jax.Array) -> jax.Array:
    return jnp.where(mask_BK[..., None], values_BKF, 0).sum(1)


def masked_mean(values_BKF: jax.Array, mask_BK: jax.Array) -> jax.Array:
    """The mean over the unmasked values of each row, or zeros if there are none."""
    count_B1 = jnp.maximum(mask_BK.sum(1, keepdims=True), 1).astype(values_BKF.dtype)
    return masked_sum(values_BKF, mask_BK) / count_B1


def with_lists_pooled(
    tables: InputTables, rows: Lookups, batch: Batch, pool: Callable = masked_mean
) -> tuple[Lookups, Batch]:
    """Gives each token one vector and one code a field: a list pooled, and its first code."""
    rows, read, ids = dict(rows), tables.fields_read(batch), tables.inputs(batch)
    for table in (table for table in tables.token if ids[table.name].ndim == 3):
        rows[table.name] = jax.vmap(pool)(rows[table.name], ids[table.name] != PADDING)
        read.history[table.field] = batch.history[table.field][..., 0]
        read.target[table.field] = batch.target[table.field][:, :1]
    return rows, read


def token_values(tables: InputTables, rows: Lookups, history_length: int) -> jax.Array:
    """item ⊕ category ⊕ position (⊕ action), for each past event and then the target."""
    parts = [rows[table.name] for table in tables.token]
    if tables.sinusoid_dim:
        batch_size, length, _ = parts[0].shape
        steps_back_T = np.maximum(history_length - np.arange(length), 0)
        parts.append(jnp.tile(sinusoids(steps_back_T, tables.sinusoid_dim), (batch_size, 1, 1)))
    return jnp.concatenate(parts, -1)


def sinusoids(steps_back_T: np.ndarray, width: int) -> np.ndarray:
    """Vaswani et al.'s encoding of how many events back a token lies."""
    column = np.arange(width)
    angle = steps_back_T[:, None] / 10_000 ** (column // 2 * 2 / width)
    return np.where(column % 2, np.cos(angle), np.sin(angle)).astype(np.float32)


def pooled(tables: tuple[EmbeddingTable, ...], rows: Lookups, batch: Batch) -> list[jax.Array]:
    """One vector for each feature: the mean of its values' embeddings, or zeros if it has none."""
    return [masked_mean(rows[table.name], batch.target[table.field] != PADDING) for table in tables]
