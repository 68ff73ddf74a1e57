"""This module has a model's embedding tables, and prepares what is looked up in them.

A *field* is one input of the batch, such as "item" or "user", and each table embeds one field. A
*code* is a value's row in that table. A field holds a single code, a list of codes, or a vector of
numbers. The functions here turn each of these into one embedding, which bst.py then joins into
tokens or into the MLP's input.
"""

from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import PADDING, UNKNOWN, Batch
from bst_jax.model.layers import masked_mean

Lookups = dict[str, jax.Array]  # By table name: codes, or the embeddings that they pick.


@dataclass(frozen=True)
class EmbeddingTable:
    """An `EmbeddingTable` describes the embeddings of one field. It holds no weights itself."""

    name: str  # its key among the parameters
    field: str
    rows: int
    width: int
    init_deviation: float = 0.01  # the standard deviation of the initial weights
    scale: float = 1.0  # multiplies the embeddings as they are read
    # True if the field holds vectors of `rows` numbers. The table is then a projection matrix.
    of_vectors: bool = False


@dataclass(frozen=True)
class InputTables:
    """These are a model's embedding tables, grouped by where their embeddings go."""

    token: tuple[EmbeddingTable, ...]  # concatenated into each token
    other: tuple[EmbeddingTable, ...] = ()  # the paper's "other features", which join the MLP
    wide: tuple[EmbeddingTable, ...] = ()  # Wide & Deep's linear part, added to the logit
    sinusoid_dim: int = 0  # the width of a fixed position encoding at the end of each token
    raw: tuple[str, ...] = ()  # fields that are read without a table, where a batch has them

    @property
    def all(self) -> tuple[EmbeddingTable, ...]:
        """These are the tables of all three groups."""
        return self.token + self.other + self.wide

    @property
    def token_dim(self) -> int:
        """This is the width D of a token."""
        return sum(table.width for table in self.token) + self.sinusoid_dim

    def select_fields(self, batch: Batch) -> Batch:
        """Returns the batch without the fields that the model does not read."""

        def select(codes: dict, tables: tuple[EmbeddingTable, ...]) -> dict:
            embedded = [table.field for table in tables]
            raw = [field for field in self.raw if field in codes]
            return {field: codes[field] for field in embedded + raw}

        return Batch(select(batch.history, self.token), select(batch.target, self.all), batch.mask)

    def ids(self, batch: Batch) -> Lookups:
        """Returns the rows to look up in each table. A projection matrix is read whole."""
        ids = self.inputs(batch)
        for table in self.all:
            if table.of_vectors:
                ids[table.name] = jnp.arange(table.rows)
        return ids

    def inputs(self, batch: Batch) -> Lookups:
        """Returns the batch's codes, or its vectors, for each table.

        For a token's table, each row has the history and then the target. If several targets share
        a history, they all follow it in its one row, so that the history is looked up only once.
        """
        inputs = {table.name: batch.target[table.field] for table in self.all}
        for table in self.token:
            history = batch.history[table.field]
            targets = inputs[table.name].reshape(history.shape[0], -1, *history.shape[2:])
            inputs[table.name] = jnp.hstack([history, targets])
        return inputs


class Embeddings(nn.Module):
    """This module holds the weights of the tables, and looks up ids in them.

    The training step does its own lookups, so that it can update only the rows that it has read.
    """

    tables: tuple[EmbeddingTable, ...]

    @nn.compact
    def __call__(self, ids: Lookups) -> Lookups:
        embeddings = {}
        for table in self.tables:
            init = nn.initializers.normal(table.init_deviation)
            weights = self.param(table.name, init, (table.rows, table.width), jnp.float32)
            embeddings[table.name] = jnp.asarray(weights)[ids[table.name]]
        return embeddings


def split_history_and_target(
    values_BTF: jax.Array, history_length: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the histories [R, L, F] and the targets [B, F] that follow them in their rows."""
    history_RLF = values_BTF[:, :history_length]
    target_BF = values_BTF[:, history_length:].reshape(-1, values_BTF.shape[2])
    return history_RLF, target_BF


def project_vectors(
    tables: InputTables, embeddings: Lookups, batch: Batch
) -> tuple[Lookups, Batch]:
    """Returns the embeddings and the batch, with each vector feature made to look like an id.

    The feature's embedding becomes the vector's projection, and its code becomes UNKNOWN. So
    later steps treat it as a value that is present, and that matches no other.
    """
    inputs = tables.inputs(batch)
    embeddings = dict(embeddings)
    history = dict(batch.history)
    target = dict(batch.target)
    for table in tables.all:
        if not table.of_vectors:
            continue
        vectors = inputs[table.name]
        if table in tables.token:
            history[table.field] = jnp.full(batch.mask.shape, UNKNOWN)
        else:
            vectors = vectors[:, None]  # It becomes a list of one value.
        target[table.field] = jnp.full((batch.target[table.field].shape[0], 1), UNKNOWN)
        embeddings[table.name] = vectors @ embeddings[table.name] / table.rows**0.5
    return embeddings, Batch(history, target, batch.mask)


def pool_token_lists(
    tables: InputTables, embeddings: Lookups, batch: Batch, pool: Callable = masked_mean
) -> tuple[Lookups, Batch]:
    """Returns the embeddings and the batch, with one value for each field of each token.

    Where a token's field is a list, such as an item's genres, its embeddings are pooled, and its
    first code stands for it. The returned batch has only the fields that the model reads.
    """
    ids = tables.inputs(batch)
    embeddings = dict(embeddings)
    token_batch = tables.select_fields(batch)
    for table in tables.token:
        is_list = ids[table.name].ndim == 3
        if is_list:
            is_present_BTK = ids[table.name] != PADDING
            embeddings[table.name] = jax.vmap(pool)(embeddings[table.name], is_present_BTK)
            token_batch.history[table.field] = batch.history[table.field][..., 0]
            token_batch.target[table.field] = batch.target[table.field][:, :1]
    return embeddings, token_batch


def pool_features(tables: tuple[EmbeddingTable, ...], embeddings: Lookups, batch: Batch) -> Lookups:
    """Returns one vector [B, F] for each table: the mean embedding of the target's values.

    A row without a value gets zeros.
    """
    return {
        table.name: masked_mean(embeddings[table.name], batch.target[table.field] != PADDING)
        for table in tables
    }


def token_embeddings(
    tables: InputTables, embeddings: Lookups, history_length: int
) -> list[jax.Array]:
    """Returns the parts [B, T, F] of the tokens: each field's embedding, and any sinusoids."""
    parts = [embeddings[table.name] for table in tables.token]
    if tables.sinusoid_dim:
        rows, length, _ = parts[0].shape
        # Every target lies 0 steps back, even where several follow one shared history.
        steps_back_T = np.maximum(history_length - np.arange(length), 0)
        parts.append(jnp.tile(sinusoids(steps_back_T, tables.sinusoid_dim), (rows, 1, 1)))
    return parts


def sinusoids(steps_back_T: np.ndarray, width: int) -> np.ndarray:
    """Returns Vaswani et al.'s fixed encoding [T, width] of how many events back a token lies."""
    column = np.arange(width)
    angle = steps_back_T[:, None] / 10_000 ** (column // 2 * 2 / width)
    return np.where(column % 2, np.cos(angle), np.sin(angle)).astype(np.float32)
