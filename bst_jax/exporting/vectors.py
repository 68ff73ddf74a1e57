"""The vectors format holds the next-item network's vector for each user and each item.

A vector index can retrieve a user's items from them by the dot product.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.core.chunks import row_chunks
from bst_jax.serving.catalogue import user_batch
from bst_jax.serving.given_history import open_log
from bst_jax.serving.saved import SavedRun

_ITEMS_PER_CHUNK = 2**16
_USERS_PER_CHUNK = 2**13

Chunk = tuple[Any, np.ndarray]  # some ids, and a vector for each of them


def write_vector_tables(run: SavedRun, folder: Path, metadata: dict[str, str]) -> None:
    """Writes `items.parquet` and `users.parquet` into a folder, each with this metadata.

    A user's vector is the one for the moment after their last event.
    """
    space = run.vector_space()
    item_ids = run.coder.catalogue_ids
    item_vectors = space.item_vectors()
    width = item_vectors.shape[1]

    def item_chunks() -> Iterator[Chunk]:
        for chunk in row_chunks(len(item_ids), _ITEMS_PER_CHUNK):
            yield item_ids[chunk], item_vectors[chunk]

    _write_table(folder / "items.parquet", "item_id", item_chunks(), width, metadata)

    with open_log(run.coder, None) as history:
        user_ids: list = run.coder.known.users.values()
        users = user_batch(history, {"user_id": user_ids}, item_ids, whole=True)

        def user_chunks() -> Iterator[Chunk]:
            for chunk in row_chunks(len(user_ids), _USERS_PER_CHUNK):
                yield user_ids[chunk], space.user_vectors(users[chunk])

        _write_table(folder / "users.parquet", "user_id", user_chunks(), width, metadata)


def _write_table(
    path: Path, id_column: str, chunks: Iterable[Chunk], width: int, metadata: dict[str, str]
) -> None:
    """Writes a Parquet file of ids and vectors, one chunk at a time."""
    schema = pa.schema({id_column: pa.string(), "vector": pa.list_(pa.float32(), width)}, metadata)
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for ids, vectors in chunks:
            lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
            writer.write_table(pa.table([ids, lists], schema=schema))
