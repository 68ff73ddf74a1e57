"""The `KnownLog` holds the events that a loaded model knows: its run's, and those observed since.

Histories and live counts are read from it. It is an `EventStore` in memory, sorted by user and time
like any other. Each method here returns a changed copy, in which three things are kept in step: the
event arrays, the indexes by user, and the `ItemEvents` from which the live counts are read.
`merging.py` works out where new events go.

An *example* is an event that training would score, unlike *behaviour*, which only enters histories.
*Live counts* are the model's inputs that count each item's latest examples over all users. An id's
*number* is its index among all of a log's ids, and its *code* is its embedding row. The *present*
is the time of the latest known example (see `present.py`).
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from bst_jax.data.derived.interface import StoreItems
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import EVENT_ARRAYS, EventArrays, EventStore
from bst_jax.data.store.indexes import user_indexes
from bst_jax.data.store.item_events import ItemEvents, count_entries
from bst_jax.serving import merging, request_ids
from bst_jax.serving.present import advance_present


@dataclass(frozen=True)
class KnownLog:
    """A `KnownLog` never changes, so a request that has begun is not disturbed by `observe`.

    Attributes:
        store: The events.
        users: The users' ids, in the order of their numbers. New ones follow the run's.
        items: The items' ids, likewise.
        item_delay: The microseconds after which an example enters its item's live counts.
    """

    store: EventStore
    users: TextIndex
    items: TextIndex
    item_delay: int

    def locate_items(self, items: Texts) -> StoreItems:
        """Returns this log's store together with the numbers that some item ids have in it."""
        return StoreItems(self.store, self.items.lookup(items))

    def with_events(self, log: EventStore, fields: list[str]) -> "KnownLog":
        """Returns a copy that also holds the events of another log.

        The log's n-th event of a user, an item and a time replaces the n-th such event that is
        known. Any other is inserted.

        Args:
            log: The new events. Their features have the run's codes, but their users and items are
                numbered within this log.
            fields: The fields that a history's tokens are made of. Only these are extended.
        """
        users, user_numbers = _extend_ids(self.users, log.user_ids)
        items, item_numbers = _extend_ids(self.items, log.item_ids)
        store = merging.with_missing_lags(self.store, log)
        new = merging.conform_events(store, log, fields, user_numbers, item_numbers)

        arrays = merging.merge_events(store, new)
        arrays |= merging.concatenate_lists(store, log, fields)
        arrays["item_codes"] = _extend_item_codes(store, log, item_numbers, len(items.table()))
        arrays |= user_indexes(arrays, len(users.table()))
        merged = EventArrays(arrays)

        if ItemEvents.exist_in(store):
            # The counts weigh an example by its share of the user's attention in its list (the
            # rows of one user and time). A new row changes the shares, so whole lists are redone.
            item_events = self._recount(
                removed=self._count_entries(store, merging.list_rows(store, new.users, new.times)),
                added=self._count_entries(merged, merging.list_rows(merged, new.users, new.times)),
                items=items,
            )
            store = _with_counts_and_present(store, item_events, merged)
        tables = store.tables | {"user": users.table(), "item": items.table()}
        store = store.replacing(arrays=store.arrays | arrays, tables=tables)

        if request_ids.has_requests_and_behaviour(store):
            is_example = ~new.is_behaviour(np.arange(new.event_count))
            new_requests = request_ids.KeyedEvents.at_rows(new, is_example)
            store = request_ids.hide_behaviour(store, new_requests)
        return replace(self, store=store, users=users, items=items)

    def with_clicks(
        self, rows: np.ndarray, click_times: np.ndarray, actions: np.ndarray | None
    ) -> "KnownLog":
        """Returns a copy in which some known impressions are clicked.

        Of several clicks on one impression the earliest counts, even if it was observed earlier.

        Args:
            rows: The row of each click's impression.
            click_times: The time of each click.
            actions: The code of each impression's action once it is clicked, if the run has those.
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
        arrays |= user_indexes(arrays, len(self.users.table()))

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
        items, item_numbers = _extend_ids(self.items, log.item_ids)
        arrays = {name: log.arrays[name][newer_rows] for name in EVENT_ARRAYS if name in log.arrays}
        arrays["item"] = item_numbers[arrays["item"]]
        newer = EventArrays(arrays)
        # Known examples after the present may be in `log` too. They go, so that none counts twice.
        item_events = self._recount(
            removed=self._count_entries(store, _examples_after(store, present)),
            added=self._count_entries(newer, np.arange(len(newer_rows))),
            items=items,
        )
        return replace(self, store=_with_counts_and_present(store, item_events, newer), items=items)

    def _count_entries(self, events: EventArrays, rows: np.ndarray) -> pa.Table:
        """Returns the entries that some rows make in the items' live counts."""
        return count_entries(events.arrays, rows, self.item_delay, self.store.schema.position_bias)

    def _recount(self, removed: pa.Table, added: pa.Table, items: TextIndex) -> ItemEvents:
        """Returns the live counts of these items, without some entries and with some others."""
        return ItemEvents.from_store(self.store).changed(removed, added, len(items.table()))


def _extend_ids(known: TextIndex, ids: pa.ChunkedArray) -> tuple[TextIndex, np.ndarray]:
    """Returns the known ids followed by the new ones in `ids`, and the number of each of `ids`."""
    texts = ids.to_pylist()
    numbers = known.lookup(texts)
    new_indices = np.flatnonzero(numbers < 0)
    numbers[new_indices] = len(known.table()) + np.arange(len(new_indices))
    return known.extended([texts[index] for index in new_indices]), numbers


def _extend_item_codes(
    store: EventStore, log: EventStore, item_numbers: np.ndarray, item_count: int
) -> np.ndarray:
    """Returns the code of every item: the store's, and then those of the log's new items."""
    codes = np.resize(store.item_codes, item_count)
    is_new = item_numbers >= store.item_count
    codes[item_numbers[is_new]] = log.item_codes[is_new]
    return codes


def _examples_after(events: EventArrays, time: int) -> np.ndarray:
    """Returns the rows of the examples that are later than a time."""
    rows = np.flatnonzero(events.times > time)
    return rows[~events.is_behaviour(rows)]


def _with_counts_and_present(
    store: EventStore, item_events: ItemEvents, events: EventArrays
) -> EventStore:
    """Returns the store with other live counts, and with its present advanced by some events."""
    rows = _examples_after(events, store.schema.known_until)
    schema = advance_present(store.schema, events.users[rows], merging.logged_times(events, rows))
    return store.replacing(arrays=store.arrays | item_events.arrays(), schema=schema)
