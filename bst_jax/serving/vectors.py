"""The network's vectors of users and items: similar items, and tables for a vector index."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.core.batch import FIRST_CODE
from bst_jax.evaluation.top import highest, user_chunks
from bst_jax.scoring.scorer import Catalogue
from bst_jax.serving.catalogue import catalogue_of, item_columns, user_batch
from bst_jax.serving.details import Details
from bst_jax.serving.given_history import open_log
from bst_jax.serving.recommending import require_count
from bst_jax.serving.saved import SavedRun

SIMILAR = pa.schema({"item_id": pa.string(), "rank": pa.int32(), "similar_item_id": pa.string()})
_AT_ONCE = 1024


def similar_items(
    run: SavedRun, given: Any, k: int, details: Any
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields rows and their cosines, for some of the items at a time. The first are of none."""
    require_count("k", k)
    coder, vectors = run.coder, run.vector_space().item_vectors()
    ids, whole = (
        coder.store.tables["item"]["value"],
        Catalogue.of(coder.batcher, coder.store.item_rows),
    )
    own_ids, own, queries = ids, whole, vectors
    if given is not None:
        listed = [given] if isinstance(given, str | int | np.integer) else given
        own_ids, own = catalogue_of(coder, item_columns(coder, listed))
        queries = run.scorer.vector_space(coder.batcher, own).item_vectors()
    columns, unknown, asked = Details(coder, details, ids), ~_described(whole), _described(own)
    yield columns.joined(SIMILAR.empty_table(), np.zeros(0, int)), np.empty((0, 1))
    for stretch in user_chunks(len(queries), _AT_ONCE, len(vectors)):
        cosines, numbers = queries[stretch] @ vectors.T, own.numbers[stretch]
        cosines[:, unknown] = cosines[~asked[stretch]] = -np.inf
        cosines[numbers >= 0, numbers[numbers >= 0]] = -np.inf
        top = highest(cosines, k)
        owners, ranks = np.nonzero(top.columns >= 0)
        found = top.columns[owners, ranks]
        rows = [own_ids.take(stretch.start + owners), ranks + 1, ids.take(found)]
        scores = top.scores[owners, ranks, None].astype(np.float64)
        yield columns.joined(pa.table(rows, schema=SIMILAR), found), scores


def _described(items: Catalogue) -> np.ndarray:
    """The items of which the network knows nothing all have one vector."""
    known = ((x != 0) if x.dtype.kind == "f" else (x >= FIRST_CODE) for x in items.codes.values())
    return np.any([own.any(1) for own in known], 0)


def write_vector_tables(run: SavedRun, folder: Path, metadata: dict[str, str]) -> None:
    """Each user's is for the moment after their last event."""
    space, items = run.vector_space(), run.coder.store.tables["item"]["value"]
    vectors = space.item_vectors()

    def write(role: str, parts: Iterable[tuple[Any, np.ndarray]]) -> None:
        kinds = {f"{role}_id": pa.string(), "vector": pa.list_(pa.float32(), vectors.shape[1])}
        schema, path = pa.schema(kinds, metadata), folder / f"{role}s.parquet"
        with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            for ids, own in parts:
                lists = pa.FixedSizeListArray.from_arrays(own.ravel(), own.shape[1])
                writer.write_table(pa.table([ids, lists], schema=schema))

    write("item", ((items[at], vectors[at]) for at in user_chunks(len(items), 64 * _AT_ONCE, 1)))
    with open_log(run.coder, None) as events:
        users: list = run.coder.known.users.values()
        batch = user_batch(events, {"user_id": users}, items, whole=True)
        parts = user_chunks(len(users), 8 * _AT_ONCE, 1)
        write("user", ((users[at], space.user_vectors(batch[at])) for at in parts))
