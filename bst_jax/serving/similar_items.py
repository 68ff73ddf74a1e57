"""Finds similar items, by the cosine of the item vectors that a next-item model has learned."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE
from bst_jax.evaluation.top import user_chunks
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.serving.catalogue import given_catalogue, read_items, whole_catalogue
from bst_jax.serving.details import Details
from bst_jax.serving.output import ScoredRows
from bst_jax.serving.request import require_count
from bst_jax.serving.saved import SavedRun

_SCHEMA = pa.schema({"item_id": pa.string(), "rank": pa.int32(), "similar_item_id": pa.string()})
_QUERIES_PER_CHUNK = 1024


def similar_items(run: SavedRun, given: Any, k: int, given_details: Any) -> Iterator[ScoredRows]:
    """Yields the `k` most similar items of the run's log, for some query items at a time.

    The first chunk is empty, and shows the columns.

    Args:
        run: The run.
        given: The query items, as `TrainedModel.similar` takes them. None stands for all items.
        k: The number of similar items for each.
        given_details: A table of items, whose columns are added, or None.
    """
    require_count("k", k)
    coder = run.coder
    space = run.vector_space()
    item_ids = coder.catalogue_ids
    catalogue = whole_catalogue(coder)
    if given is None:
        query_ids = item_ids
        queries = catalogue
        query_vectors = space.item_vectors()
    else:
        is_one_id = isinstance(given, str | int | np.integer)
        query_columns = read_items(coder, [given] if is_one_id else given)
        query_ids, queries = given_catalogue(coder, query_columns)
        query_vectors = run.scorer.vector_space(coder.batcher, queries).item_vectors()
    details = Details(coder, given_details, item_ids)
    yield ScoredRows(details.add_to(_SCHEMA.empty_table(), np.zeros(0, int)), np.empty((0, 1)))

    # Items that the network knows nothing of share one vector, which does not make them similar.
    is_unknown_item = ~_has_known_input(catalogue)
    is_unknown_query = ~_has_known_input(queries)
    for chunk in user_chunks(len(query_vectors), _QUERIES_PER_CHUNK, len(item_ids)):
        is_hidden = np.tile(is_unknown_item, (chunk.stop - chunk.start, 1))
        is_hidden[is_unknown_query[chunk]] = True
        query_numbers = queries.numbers[chunk]
        is_in_log = (query_numbers >= 0) & (query_numbers < len(item_ids))
        is_hidden[is_in_log, query_numbers[is_in_log]] = True  # An item is not its own neighbour.

        top = space.nearest_items(query_vectors[chunk], k, is_hidden)
        rows, ranks = np.nonzero(top.columns >= 0)
        neighbours = top.columns[rows, ranks]
        columns = [query_ids.take(chunk.start + rows), ranks + 1, item_ids.take(neighbours)]
        table = details.add_to(pa.table(columns, schema=_SCHEMA), neighbours)
        yield ScoredRows(table, top.scores[rows, ranks, None].astype(np.float64))


def _has_known_input(items: Catalogue) -> np.ndarray:
    """Returns True for each item that has a known code, or a vector feature that is not zero."""
    has_known_input = np.zeros(len(items.numbers), bool)
    for codes in items.codes.values():
        is_vector_feature = codes.dtype.kind == "f"
        is_known = (codes != 0) if is_vector_feature else (codes >= FIRST_CODE)
        has_known_input |= is_known.any(1)
    return has_known_input
