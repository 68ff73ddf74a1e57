"""Reads the arguments `users` and `items` of `recommend` and `similar`, and codes them.

The *catalogue* is the items that a list may hold: all those of the run's log, or the given ones.

An id's *number* is its index among all of a log's ids, and its *code* is its embedding row.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.derived.interface import StoreItems
from bst_jax.data.reading.spelling import as_texts, is_list
from bst_jax.evaluation.top import UserBatch
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.history import LogHistory
from bst_jax.serving.request import read_candidates, request_times
from bst_jax.serving.rows import read_columns


def read_users(coder: Coder, given: Any) -> Columns:
    """Returns the distinct users of an id, a list of ids or a table, with the table's features."""
    is_list_of_rows = isinstance(given, list) and bool(given) and isinstance(given[0], dict)
    if is_list_of_rows or isinstance(given, Path | dict) or hasattr(given, "columns"):
        _, table_columns = read_columns(coder, given, "users", "user")
        wanted = {"user_id", *coder.batcher.fields.user}
        columns = {name: texts for name, texts in table_columns.items() if name in wanted}
    else:
        ids = given if is_list(given) else [given]
        spelling = coder.spelling.for_column(coder.data.columns.user)
        columns = {"user_id": spelling.values(as_texts(ids))}
    return _first_row_of_each_id(columns, "user_id")


def read_items(coder: Coder, given: Any) -> Columns:
    """Returns the distinct items of a list of ids or a table, with the table's features."""
    columns = _first_row_of_each_id(read_candidates(coder, given, "items").columns, "item_id")
    if not columns["item_id"]:
        raise UserError("items holds no item. Leave it out for every item of the log.")
    return columns


def _first_row_of_each_id(columns: Columns, id_name: str) -> Columns:
    """Leaves out each row whose id is blank or has occurred before."""
    first_rows: dict[str, int] = {}
    for row, text in enumerate(columns[id_name]):
        if text:
            first_rows.setdefault(text, row)
    return take_rows(columns, list(first_rows.values()))


def take_rows(columns: Columns, rows: Sequence[int]) -> Columns:
    """Returns some rows of the columns."""
    return {name: [texts[row] for row in rows] for name, texts in columns.items()}


def whole_catalogue(coder: Coder) -> Catalogue:
    """Returns the codes of the items that the coder's `catalogue_ids` lists."""
    return Catalogue.from_store(coder.batcher, coder.store.item_rows[: coder.catalogue_size])


def given_catalogue(coder: Coder, items: Columns) -> tuple[pa.Array, Catalogue]:
    """Returns the ids and the codes of the items that `read_items` has read."""
    count = len(items["item_id"])
    no_users: Columns = {"user_id": [None] * count}
    targets = coder.targets(items | no_users, np.full(count, coder.store.schema.end))
    codes = {field: targets.codes[field] for field in coder.batcher.fields.item}
    return pa.array(items["item_id"], pa.string()), Catalogue(codes, targets.items)


def user_batch(
    history: LogHistory,
    users: Columns,
    item_ids: pa.Array | pa.ChunkedArray,
    whole: bool,
    time: Any = None,
) -> UserBatch:
    """Returns what a ranker needs of some users.

    Args:
        history: The log that holds the users' events.
        users: Their ids, and any of their features.
        item_ids: The ids of the catalogue's items.
        whole: Whether the catalogue is all the items of the run's log, in order of their numbers.
        time: The argument `time`. By default each user gets the moment after their last event.
    """
    coder = history.coder
    user_ids = users["user_id"]
    user_numbers = history.find_users(user_ids)
    times = request_times(coder, history, user_ids, time)
    coder.warnings.check_times(times)

    codes = {"user": coder.vocabularies["user"].codes(user_ids)[:, None]}
    no_items: Columns = {"item_id": [None] * len(user_ids)}
    for feature in coder.store.features:
        if feature.scope == "user":
            codes[feature.field] = coder.feature_codes(feature, users | no_items)

    known = history.everyone
    if whole:  # The run's items keep their numbers when others are observed.
        catalogue_in_known_log = StoreItems(known.item_store, np.arange(len(item_ids)))
    else:
        catalogue_in_known_log = known.locate_items(item_ids.to_pylist())
    return UserBatch(
        history.events,
        _catalogue_indices(history, item_ids, whole),
        user_numbers,
        history.events.pasts.stops_before(user_numbers, times),
        times,
        codes,
        catalogue_in_known_log,
    )


def _catalogue_indices(
    history: LogHistory, item_ids: pa.Array | pa.ChunkedArray, whole: bool
) -> np.ndarray:
    """Returns the index in the catalogue of each item of the history's log, or −1."""
    store = history.events.store
    if whole and history.items is history.everyone.items:  # The catalogue's items come first.
        numbers = np.arange(store.item_count)
        return np.where(numbers < len(item_ids), numbers, -1)
    numbers = history.items.lookup(item_ids.to_pylist())
    is_in_log = numbers >= 0
    indices = np.full(store.item_count, -1)
    indices[numbers[is_in_log]] = np.flatnonzero(is_in_log)
    return indices
