"""Takes events out of a known log: those that have expired, or those of users who are forgotten.

The result is the log as it would be had it never held them. A user or an item that is left without
events leaves the vocabulary, and so such an item leaves the catalogue. After an expiry, its
embedding stays under its id in the table of *absent* ids, in case it comes back. After forgetting,
no text that only those users had is kept.

The *known log* is the run's log plus the events observed so far. A value's *number* is its place in
the vocabulary, and its *code* is its embedding row. A *side table* is a separate file of users or
items with their features.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import ID_FIELDS, EventStore
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.data.store.learned import as_learned, summarised_splits
from bst_jax.data.store.recent_entries import RecentEntries
from bst_jax.serving.event_ids import ids_since
from bst_jax.serving.known_log import KnownLog
from bst_jax.serving.recent_events import reindexed
from bst_jax.serving.stored_arrays import events_at


def without_old_events(known: KnownLog, max_events: int) -> EventStore:
    """Returns the store of the newest events. Those of one time stay or go together."""
    store = known.store
    oldest_time = np.partition(store.times, -max_events)[-max_events]
    last_example_time = store.times[store.example_flags()].max()
    is_kept = (store.times >= oldest_time) | (store.times == last_example_time)
    store = _with_only_events(known, is_kept)
    return store.replacing(arrays=store.arrays | ids_since(store, oldest_time))


def without_users(known: KnownLog, users: Texts) -> EventStore:
    """Returns the store without these users' events, ids and rows of the table of users.

    An item or a feature's value that only they had is erased too, since it could identify them.
    """
    whole = known.store
    is_kept = ~np.isin(whole.users, known.users.lookup(users))
    if not (is_kept & whole.example_flags()).any():
        raise UserError("These users have all of the model's examples. Delete the model.")
    store = _with_only_events(known, is_kept)

    # The rows of the erased texts stay, so that no other value gets their embeddings.
    tables = dict(store.tables)
    absent_users = tables["user_absent"]
    their_rows = TextIndex(absent_users["value"]).lookup(users)
    tables["user_absent"] = _with_texts_erased(absent_users, their_rows)
    their_rows = np.arange(len(whole.absent_ids("item") or ()), len(tables["item_absent"]))
    tables["item_absent"] = _with_texts_erased(tables["item_absent"], their_rows)
    if "users" in store.schema.side_tables:
        side_table = store.side_table("users")
        their_rows = TextIndex(side_table.column(0)).lookup(users)
        tables["users"] = side_table.filter(~np.isin(np.arange(len(side_table)), their_rows))
    store = store.replacing(tables=tables)

    for field in _prunable_features(store):
        numbers = np.unique(whole.value_numbers(field, np.flatnonzero(~is_kept)))
        their_texts = whole.field_texts(field).take(numbers[numbers >= FIRST_CODE] - FIRST_CODE)
        is_theirs = np.array(pc.is_in(store.field_texts(field), their_texts.combine_chunks()))
        is_only_theirs = is_theirs & ~_is_in_use(store, field)
        tables[field] = _with_texts_erased(tables[field], np.flatnonzero(is_only_theirs))
    return store.replacing(tables=tables)


def _prunable_features(store: EventStore) -> list[str]:
    """Returns the features with a vocabulary, except the action.

    An action stays even if no event has it, since merging looks the default actions up by name.
    """
    return [field for field in store.vocabulary_fields if field not in (*ID_FIELDS, "action")]


def _is_in_use(store: EventStore, field: str) -> np.ndarray:
    """Returns True for each row of a feature's vocabulary that an event or a side table has."""
    numbers = store.field_lists(field) if field in store.list_fields else store.field_values(field)
    counts = np.bincount(numbers.ravel(), minlength=len(store.id_codes(field)))
    is_in_use = counts[FIRST_CODE:] > 0
    home = store.schema.homes[field]
    if home != "events":
        values = pc.list_flatten(pc.split_pattern(store.side_table(home)[field], LIST_JOINER))
        is_in_use |= np.array(pc.is_in(store.field_texts(field), values.combine_chunks()))
    return is_in_use


def _with_texts_erased(vocabulary: pa.Table, rows: np.ndarray) -> pa.Table:
    """Returns a vocabulary in which some rows have a text that says nothing. −1 is no row."""
    is_erased = np.isin(np.arange(len(vocabulary)), rows)
    if not is_erased.any():
        return vocabulary
    codes = vocabulary["code"].to_numpy()
    blanks = [f"(forgotten {code})" for code in codes[is_erased]]
    texts = vocabulary["value"].combine_chunks()
    texts = pc.replace_with_mask(texts, pa.array(is_erased), pa.array(blanks, texts.type))
    return vocabulary.set_column(vocabulary.column_names.index("value"), "value", texts)


def _with_only_events(known: KnownLog, is_kept: np.ndarray) -> EventStore:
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
        arrays[field] = _renumbered(arrays[field], stays[field])
        arrays[f"{field}_codes"] = codes[stays[field]]
        tables[field] = whole.tables[field].filter(stays[field])
        leaving = whole.tables[field].filter(~stays[field] & (codes >= FIRST_CODE))
        earlier = [absent.cast(leaving.schema)] if (absent := whole.absent_ids(field)) else []
        tables[f"{field}_absent"] = pa.concat_tables([*earlier, leaving]).combine_chunks()
        learned_count = int(stays[field][: fields[field].distinct].sum())
        fields[field] = replace(fields[field], distinct=learned_count)
    arrays["item_rows"] = whole.item_rows[stays["item"]]

    if ItemEvents.exist_in(whole):
        arrays |= _remaining_counts(known, is_kept, stays["item"]).arrays()
    if "requests" in tables:
        keys = tables["requests"]["key"].to_numpy()
        tables["requests"] = tables["requests"].filter(np.isin(keys, arrays["request"]))

    schema = replace(whole.schema, fields=fields, observed_until=whole.schema.known_until)
    store = whole.replacing(arrays=arrays, tables=tables, schema=schema)
    store = _without_unused_values(reindexed(store, whole, kept_rows))
    if not len(store.train_rows):
        # A model takes the shapes of its inputs from a training row, so the oldest example is one.
        examples = np.flatnonzero(store.example_flags())
        store = as_learned(store, examples[[store.times.take(examples).argmin()]])
    splits = summarised_splits(store)
    schema = replace(store.schema, splits=splits, longest_silence=schema.longest_silence)
    return store.replacing(schema=schema)


def _remaining_counts(known: KnownLog, is_kept: np.ndarray, item_stays: np.ndarray) -> ItemEvents:
    """Returns the live counts of the events that are kept, for the items that stay."""
    whole = known.store
    removed = known.count_entries(whole.arrays, np.flatnonzero(~is_kept))
    no_entries = removed.take(np.arange(0))
    counts = RecentEntries.none(ItemEvents.from_store(whole)).changed(removed, added=no_entries)
    entries = counts.merged(whole.item_count)
    return entries._replace(offsets=entries.offsets[np.append(item_stays, True)])


def _without_unused_values(store: EventStore) -> EventStore:
    """Returns the store without the lists, vectors and values that nothing refers to.

    A value with an embedding stays.
    """
    arrays = dict(store.arrays)
    tables = dict(store.tables)
    for field in store.list_fields:
        lists = store.field_lists(field)
        stays = np.bincount(arrays[field], minlength=len(lists)) > 0
        if field not in store.vocabulary_fields:
            stays[0] = True  # Row 0 is the missing vector.
            if field in tables:  # The code of a text is the row of its vector.
                codes = np.arange(np.count_nonzero(stays), dtype=np.int32)
                texts = store.field_texts(field).filter(stays)
                tables[field] = pa.table({"value": texts, "code": codes})
        arrays[field] = _renumbered(arrays[field], stays)
        arrays[f"{field}_lists"] = lists[stays]

    with_fewer_lists = store.replacing(arrays=dict(arrays))
    for field in _prunable_features(store):
        codes = store.id_codes(field)
        stays = codes >= FIRST_CODE
        stays[:FIRST_CODE] = True
        stays[FIRST_CODE:] |= _is_in_use(with_fewer_lists, field)
        name = f"{field}_lists" if field in store.list_fields else field
        arrays[name] = _renumbered(arrays[name], stays)
        arrays[f"{field}_codes"] = codes[stays]
        tables[field] = tables[field].filter(stays[FIRST_CODE:])
    return store.replacing(arrays=arrays, tables=tables)


def _renumbered(numbers: np.ndarray, stays: np.ndarray) -> np.ndarray:
    """Returns what some numbers become once all those that do not stay are gone."""
    return (stays.cumsum() - 1).astype(numbers.dtype).take(numbers)
