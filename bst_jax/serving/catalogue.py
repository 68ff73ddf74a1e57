"""The users and items that a call names, in the run's codes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.derived.interface import Located
from bst_jax.data.reading.spelling import as_texts, is_list
from bst_jax.evaluation.top import UserBatch
from bst_jax.scoring.scorer import Catalogue
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.history import LogHistory
from bst_jax.serving.request import candidate_columns
from bst_jax.serving.rows import read_columns


def user_columns(coder: Coder, given: Any) -> Columns:
    """Distinct users, with the features that a table brings."""
    is_rows = isinstance(given, list) and bool(given) and isinstance(given[0], dict)
    if not (is_rows or isinstance(given, Path | dict) or hasattr(given, "columns")):
        spelling = coder.spelling.of_column(coder.data.columns.user)
        texts = spelling.values(as_texts(given if is_list(given) else [given]))
        return _distinct({"user_id": texts}, "user_id")
    columns = read_columns(coder, given, "users", "user")[1]
    own = columns.keys() & {"user_id", *coder.batcher.fields.user}
    return _distinct({name: columns[name] for name in own}, "user_id")


def _distinct(columns: Columns, key: str) -> Columns:
    """The first row of each id."""
    first = {text: at for at, text in reversed([*enumerate(columns[key])]) if text}
    return taken(columns, sorted(first.values()))


def taken(columns: Columns, places: Sequence[int]) -> Columns:
    return {name: [texts[at] for at in places] for name, texts in columns.items()}


def item_columns(coder: Coder, given: Any) -> Columns:
    columns = _distinct(candidate_columns(coder, given, "items")[0], "item_id")
    if not columns["item_id"]:
        raise UserError("items holds no item. Leave it out for every item of the log.")
    return columns


def catalogue_of(coder: Coder, columns: Columns) -> tuple[pa.Array, Catalogue]:
    """The ids and the codes of `item_columns`."""
    count = len(columns["item_id"])
    nobody: Columns = {"user_id": [None] * count}
    targets = coder.targets(columns | nobody, np.full(count, coder.store.schema.end))
    codes = {field: targets.codes[field] for field in coder.batcher.fields.item}
    return pa.array(columns["item_id"], pa.string()), Catalogue(codes, targets.items)


def user_batch(events: LogHistory, named: Columns, items: Any, whole: bool) -> UserBatch:
    ids, coder, store = named["user_id"], events.coder, events.events.store
    users = events.find(ids)
    columns = np.arange(len(store.item_codes))
    if not whole or store is not coder.store:
        found = events.items.places(items.to_pylist())
        columns.fill(-1)
        columns[found[found >= 0]] = np.flatnonzero(found >= 0)
    no_items: Columns = {"item_id": [None] * len(ids)}
    codes = {"user": coder.vocabularies["user"].codes(ids)[:, None]}
    for feature in (f for f in coder.store.features if f.scope == "user"):
        codes[feature.field] = coder.feature(feature, named | no_items)
    times = events.moments(ids)
    stops = events.events.pasts.stops_before(users, times)
    # The run's own items keep their numbers when others are observed.
    known = events.everyone
    everyone = (
        Located(known.store, np.arange(len(items))) if whole else known.located(items.to_pylist())
    )
    return UserBatch(events.events, columns, users, stops, times, codes, everyone)
