"""The `KnownLog` holds the events that a loaded model knows: its run's, and those observed since.

Histories and live counts are read from it. It is an `EventStore` in memory, sorted by user and time
like any other, so training batches can be read from it too. Each method here returns a changed
copy, in which the event arrays, the vocabularies, the indexes, and the `ItemEvents` of the live
counts are kept in step. `merging.py` works out where new events go.

An *example* is an event that training would score, unlike *behaviour*, which only enters histories.
*Live counts* are the model's inputs that count each item's latest examples over all users. An id's
*number* is its index among all of a log's ids, and its *code* is its embedding row. The *present*
is the time of the latest known example (see `present.py`).
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.data.derived.interface import StoreItems
from bst_jax.data.store.coding import Texts, Vocabulary
from bst_jax.data.store.events import EVENT_ARRAYS, ID_FIELDS, EventArrays, EventStore, first_number
from bst_jax.data.store.indexes import describing_rows, user_indexes
from bst_jax.data.store.item_events import ItemEvents, count_entries
from bst_jax.data.store.learned import unlearned_rows
from bst_jax.data.store.schema import Schema
from bst_jax.serving import merging, request_ids
from bst_jax.serving.present import advance_present
from bst_jax.serving.stored_arrays import GIVEN_ROW


@dataclass(frozen=True)
class KnownLog:
    """A `KnownLog` never changes, so a request that has begun is not disturbed by `observe`.

    Attributes:
        store: The events.
        vocabularies: The store's vocabularies by field. Observed values follow the run's.
        item_delay: The microseconds after which an example enters its item's live counts.
    """

    store: EventStore
    vocabularies: dict[str, Vocabulary]
    item_delay: int

    @property
    def users(self) -> Vocabulary:
        """These are the users' ids, in the order of their numbers."""
        return self.vocabularies["user"]

    @property
    def items(self) -> Vocabulary:
        """These are the items' ids, in the order of their numbers."""
        return self.vocabularies["item"]

    def unlearned_rows(self) -> np.ndarray:
        """Returns the examples that were observed and not learned yet, in the order of a split.

        A held-out row of the run is among them once it is observed, and a learned row never is.
        """
        return unlearned_rows(self.store)

    def locate_items(self, items: Texts) -> StoreItems:
        """Returns this log's store together with the numbers that some item ids have in it."""
        return StoreItems(self.store, self.items.lookup(items))

    def with_arrays(self, arrays: dict[str, np.ndarray]) -> "KnownLog":
        """Returns a copy whose store has these arrays in place of those with their names."""
        return replace(self, store=self.store.replacing(arrays=self.store.arrays | arrays))

    def with_vocabulary(self, field: str, vocabulary: Vocabulary) -> "KnownLog":
        """Returns a copy that has a field's vocabulary with further values at its end."""
        if vocabulary is self.vocabularies[field]:
            return self
        store = self.store
        table = vocabulary.table()
        tables = store.tables | {field: table}
        arrays = dict(store.arrays)
        if field in ID_FIELDS:
            arrays[f"{field}_codes"] = table["code"].to_numpy()
        elif field in store.vocabulary_fields:
            arrays[f"{field}_codes"] = vocabulary.feature_codes()
        if absent := store.absent_ids(field):  # An id that comes back takes its code along.
            new_codes = table["code"][len(store.tables[field]) :]
            is_back = pc.is_in(absent["code"], new_codes)
            tables[f"{field}_absent"] = absent.filter(pc.invert(is_back))
        store = store.replacing(arrays=arrays, tables=tables)
        return replace(self, store=store, vocabularies=self.vocabularies | {field: vocabulary})

    def with_learned(self, store: EventStore) -> "KnownLog":
        """Returns a copy with this store, which is its own with further codes and training rows."""
        vocabularies = dict(self.vocabularies)
        for field in store.vocabulary_fields:
            codes = store.id_codes(field)[first_number(field) :]
            vocabularies[field] = vocabularies[field].with_codes(codes)
        return replace(self, store=store, vocabularies=vocabularies)

    def with_events(self, log: EventStore) -> "KnownLog":
        """Returns a copy that also holds the events of another log.

        The log's n-th event of a user, an item and a time replaces the n-th such event that is
        known. Any other is inserted.

        Args:
            log: The new events. Their features have this log's values, as `numbering.py` gives
                them, but their users and items are numbered among themselves.
        """
        users, user_numbers = _extend_ids(self.users, log, "user")
        items, item_numbers = _extend_ids(self.items, log, "item")
        known = self.with_vocabulary("user", users).with_vocabulary("item", items)
        store, new = merging.conform_events(known.store, log, user_numbers, item_numbers)

        arrays = merging.merge_events(store, new)
        arrays |= user_indexes(arrays, users.value_count())
        merged = EventArrays(arrays)

        if ItemEvents.exist_in(store):
            # The counts weigh an example by its share of the user's attention in its list (the
            # rows of one user and time). A new row changes the shares, so whole lists are redone.
            item_events = self._recount(
                removed=self._count_entries(store, merging.list_rows(store, new.users, new.times)),
                added=self._count_entries(merged, merging.list_rows(merged, new.users, new.times)),
                items=items,
            )
            arrays = arrays | item_events.arrays()
        schema = _advanced_schema(store.schema, merged)
        if merged.behaviour_flags is not None:
            schema = replace(schema, behaviour_events=int(np.count_nonzero(merged.behaviour_flags)))
        store = store.replacing(arrays=store.arrays | arrays, schema=schema)
        store = _with_rows_of_new_items(store)

        if request_ids.has_requests_and_behaviour(store):
            is_example = ~new.is_behaviour(np.arange(new.event_count))
            new_requests = request_ids.KeyedEvents.at_rows(new, is_example)
            store = request_ids.hide_known_behaviour(store, new_requests)
        return replace(known, store=store)

    def with_clicks(
        self, rows: np.ndarray, click_times: np.ndarray, actions: np.ndarray | None
    ) -> "KnownLog":
        """Returns a copy in which some known impressions are clicked.

        Of several clicks on one impression the earliest counts, even if it was observed earlier.

        Args:
            rows: The row of each click's impression.
            click_times: The time of each click.
            actions: Each impression's stored action once it is clicked, if the run has those.
        """
        store = self.store
        assert store.click_lags is not None
        lags = np.maximum(click_times - store.times[rows], 0)
        by_lag = np.argsort(lags, kind="stable")
        _, first_occurrences = np.unique(rows[by_lag], return_index=True)
        clicks = by_lag[first_occurrences]  # the earliest click on each row, in the rows' order
        was_clicked = store.labels[rows[clicks]] == 1
        is_earlier = lags[clicks] < store.click_lags[rows[clicks]]
        clicks = clicks[~was_clicked | is_earlier]
        rows = rows[clicks]

        new_values = {"label": 1, "label_lag": lags[clicks]}
        if actions is not None:
            new_values["action"] = actions[clicks]
        arrays = dict(store.arrays)
        for name, values in new_values.items():
            arrays[name] = arrays[name].copy()
            arrays[name][rows] = values
        arrays |= user_indexes(arrays, self.users.value_count())

        if ItemEvents.exist_in(store):
            list_rows = merging.list_rows(store, store.users[rows], store.times[rows])
            item_events = self._recount(
                removed=self._count_entries(store, list_rows),
                added=self._count_entries(EventArrays(arrays), list_rows),
                items=self.items,
            )
            arrays |= item_events.arrays()
        return replace(self, store=store.replacing(arrays=arrays))

    def with_counts_from(self, log: EventStore) -> "KnownLog":
        """Returns a copy whose live counts also hold another log's examples after the present.

        It is used when a caller's `history` has many users. Only the counts take up its events, and
        the histories of the known log stay as they are.
        """
        store = self.store
        present = store.schema.known_until
        newer_rows = _examples_after(log, present)
        if not (len(newer_rows) and ItemEvents.exist_in(store)):
            return self
        items, item_numbers = _extend_ids(self.items, log, "item")
        arrays = {name: log.arrays[name][newer_rows] for name in EVENT_ARRAYS if name in log.arrays}
        arrays["item"] = item_numbers[arrays["item"]]
        newer = EventArrays(arrays)
        # Known examples after the present may be in `log` too. They go, so that none counts twice.
        item_events = self._recount(
            removed=self._count_entries(store, _examples_after(store, present)),
            added=self._count_entries(newer, np.arange(len(newer_rows))),
            items=items,
        )
        schema = _advanced_schema(store.schema, newer)
        store = store.replacing(arrays=store.arrays | item_events.arrays(), schema=schema)
        return replace(self, store=store, vocabularies=self.vocabularies | {"item": items})

    def _count_entries(self, events: EventArrays, rows: np.ndarray) -> pa.Table:
        """Returns the entries that some rows make in the items' live counts."""
        return count_entries(events.arrays, rows, self.item_delay, self.store.schema.position_bias)

    def _recount(self, removed: pa.Table, added: pa.Table, items: Vocabulary) -> ItemEvents:
        """Returns the live counts of these items, without some entries and with some others."""
        return ItemEvents.from_store(self.store).changed(removed, added, items.value_count())


def _extend_ids(known: Vocabulary, log: EventStore, field: str) -> tuple[Vocabulary, np.ndarray]:
    """Returns the known users or items followed by a log's new ones, and the log's ids' numbers.

    New ids are numbered in the order of their first events. So their numbers are the same however
    a stream of events is cut into logs.
    """
    texts = log.field_texts(field).to_pylist()
    numbers = known.lookup(texts)
    log_numbers = log.field_values(field)
    rows = np.flatnonzero(numbers.take(log_numbers) < 0)
    rows = rows[np.lexsort((log.arrays[GIVEN_ROW][rows], log.logged_times(rows)))]
    new_ids = list(dict.fromkeys(log_numbers[rows].tolist()))
    numbers[new_ids] = known.value_count() + np.arange(len(new_ids))
    return known.extended([texts[index] for index in new_ids]), numbers


def _with_rows_of_new_items(store: EventStore) -> EventStore:
    """Returns the store with `item_rows` for the items that were observed and not learned.

    Training reads an item's features there if the log has no labels.
    """
    first_new = store.schema.fields["item"].distinct
    if store.item_count == first_new:
        return store
    rows = np.flatnonzero(store.items >= first_new)
    arrays = store.event_arrays_at(rows) | {"split": store.split_numbers[rows]}
    arrays["item"] = arrays["item"] - first_new
    chosen = describing_rows(EventArrays(arrays), store.item_count - first_new, store.labelled)
    item_rows = np.r_[store.item_rows[:first_new], rows[chosen]]
    return store.replacing(arrays=store.arrays | {"item_rows": item_rows})


def _examples_after(events: EventArrays, time: int) -> np.ndarray:
    """Returns the rows of the examples that are later than a time."""
    rows = np.flatnonzero(events.times > time)
    return rows[~events.is_behaviour(rows)]


def _advanced_schema(schema: Schema, events: EventArrays) -> Schema:
    """Returns the schema with its present advanced by some events."""
    rows = _examples_after(events, schema.known_until)
    return advance_present(schema, events.users[rows], events.logged_times(rows))
