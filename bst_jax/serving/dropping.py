"""Takes events out of a known log: those that have expired, or those of users who are forgotten.

The result is the log as it would be had it never held them. A user or an item that is left without
events leaves the vocabulary, and so such an item leaves the catalogue. Its embedding stays under
its id in the table of *absent* ids, in case it comes back. A forgotten id is kept nowhere.

The *known log* is the run's log plus the events observed so far. An id's *number* is its index
among all of a log's ids, and its *code* is its embedding row.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import ID_FIELDS, EventStore
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.data.store.learned import summarised_splits
from bst_jax.data.store.recent_entries import RecentEntries
from bst_jax.serving.event_ids import ids_since
from bst_jax.serving.known_log import KnownLog
from bst_jax.serving.recent_events import reindexed
from bst_jax.serving.stored_arrays import events_at


def without_old_events(known: KnownLog, max_events: int) -> EventStore:
    """Returns the store of the newest events. Those of one time stay or go together."""
    store = known.store
    oldest_time = np.partition(store.times, -max_events)[-max_events]
    # A model takes the shapes of its inputs from a training row, so the latest ones stay.
    last_training_time = store.times.take(store.train_rows).max()
    is_kept = (store.times >= oldest_time) | (store.times == last_training_time)
    store = _only(known, is_kept)
    return store.replacing(arrays=store.arrays | ids_since(store, oldest_time))


def without_users(known: KnownLog, users: Texts) -> EventStore:
    """Returns the store without these users' events and ids, or a value that only they had."""
    whole = known.store
    is_kept = ~np.isin(whole.users, known.users.lookup(users))
    if not is_kept.take(whole.train_rows).any():
        raise UserError("These users have all of the model's training events. Delete the model.")
    store = _only(known, is_kept)

    tables = dict(store.tables)
    if absent := store.absent_ids("user"):
        # The row stays, so that no other user gets this embedding.
        tables["user_absent"] = _with_texts_erased(absent, TextIndex(absent["value"]).lookup(users))
    if "users" in store.schema.side_tables:
        side_table = store.side_table("users")
        rows = TextIndex(side_table.column(0)).lookup(users)
        tables["users"] = side_table.filter(~np.isin(np.arange(len(side_table)), rows))
    for feature in store.features:
        field = feature.field
        if field in tables and field != "action" and store.schema.homes[field] == "events":
            their_values = _vocabulary_rows(whole, field, np.flatnonzero(~is_kept))
            other_values = _vocabulary_rows(whole, field, np.flatnonzero(is_kept))
            only_theirs = np.setdiff1d(their_values, other_values)
            tables[field] = _with_texts_erased(tables[field], only_theirs)
    return store.replacing(tables=tables)


def _vocabulary_rows(store: EventStore, field: str, rows: np.ndarray) -> np.ndarray:
    """Returns the rows of a feature's vocabulary that some events use, or −1 for a blank."""
    if field in store.vocabulary_fields:
        return np.unique(store.value_numbers(field, rows)) - FIRST_CODE
    vector_rows = np.unique(store.field_values(field).take(rows))  # A text has its vector's row.
    return np.where(vector_rows == 0, -1, vector_rows)


def _with_texts_erased(vocabulary: pa.Table, rows: np.ndarray) -> pa.Table:
    """Returns a vocabulary in which some rows have a text that says nothing. −1 is no row."""
    is_erased = np.isin(np.arange(len(vocabulary)), rows)
    if not is_erased.any():
        return vocabulary
    codes = vocabulary["code"].to_numpy()
    blanks = [f"(forgotten {row} {codes[row]})" for row in np.flatnonzero(is_erased)]
    texts = vocabulary["value"].combine_chunks()
    texts = pc.replace_with_mask(texts, pa.array(is_erased), pa.array(blanks, texts.type))
    return vocabulary.set_column(vocabulary.column_names.index("value"), "value", texts)


def _only(known: KnownLog, is_kept: np.ndarray) -> EventStore:
    """Returns the known log's store with only some whole lists of events."""
    whole = known.store
    kept_rows = np.flatnonzero(is_kept)
    arrays = whole.arrays | events_at(whole, kept_rows)
    tables = dict(whole.tables)
    fields = dict(whole.schema.fields)

    stays = {}
    for field in ID_FIELDS:
        codes = whole.id_codes(field)
        stays[field] = np.bincount(arrays[field], minlength=len(codes)) > 0
        new_numbers = stays[field].cumsum() - 1
        arrays[field] = new_numbers.astype(arrays[field].dtype).take(arrays[field])
        arrays[f"{field}_codes"] = codes[stays[field]]
        tables[field] = whole.tables[field].filter(stays[field])
        leaving = whole.tables[field].filter(~stays[field] & (codes >= FIRST_CODE))
        earlier = [absent.cast(leaving.schema)] if (absent := whole.absent_ids(field)) else []
        tables[f"{field}_absent"] = pa.concat_tables([*earlier, leaving]).combine_chunks()
        learned_count = int(stays[field][: fields[field].distinct].sum())
        fields[field] = replace(fields[field], distinct=learned_count)
    arrays["item_rows"] = whole.item_rows[stays["item"]]

    if ItemEvents.exist_in(whole):
        removed = known.count_entries(whole.arrays, np.flatnonzero(~is_kept))
        counts = RecentEntries.none(ItemEvents.from_store(whole))
        counts = counts.changed(removed, added=removed.take(kept_rows[:0]))
        entries = counts.merged(whole.item_count)
        offsets = entries.offsets[np.append(stays["item"], True)]
        arrays |= entries._replace(offsets=offsets).arrays()
    if "requests" in tables:
        keys = tables["requests"]["key"].to_numpy()
        tables["requests"] = tables["requests"].filter(np.isin(keys, arrays["request"]))

    schema = replace(whole.schema, fields=fields, observed_until=whole.schema.known_until)
    store = whole.replacing(arrays=arrays, tables=tables, schema=schema)
    store = reindexed(store, whole, kept_rows)
    return store.replacing(schema=replace(schema, splits=summarised_splits(store)))
