"""The events that a loaded model knows: its run's, and those that it has observed since."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from bst_jax.data.batches.batcher import widened
from bst_jax.data.derived.interface import Located
from bst_jax.data.draws import first_not_below, ranges
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import EVENT_ARRAYS, EventStore
from bst_jax.data.store.indexes import changes, user_indexes
from bst_jax.data.store.item_events import ItemEvents, counted_rows
from bst_jax.data.store.position_bias import NO_POSITION, is_position
from bst_jax.serving.present import advanced
from bst_jax.serving.request_ids import (
    Tagged,
    can_hide,
    hidden_from,
    hidden_times,
    tagged_behaviour,
)

_OPTIONAL_ARRAYS = ("lag", "label_lag")  # They are 0 in a log that lacks them.


@dataclass(frozen=True)
class KnownLog:
    """It never changes, so a request that has begun keeps its own."""

    store: EventStore
    users: TextIndex
    items: TextIndex
    item_delay: int  # in microseconds, as in `ItemCounts`

    def located(self, items: Texts) -> Located:
        return Located(self.store, self.items.places(items))

    def counting(self, log: EventStore) -> "KnownLog":
        """With the newer events of another log in the items' counts, but in no history."""
        store = self.store
        newer = _rows_after(log.arrays, store.schema.known_until)
        if not (len(newer) and ItemEvents.exist_in(store)):
            return self
        items, numbers = _numbered(self.items, log, "item")
        added = {name: log[name][newer] for name in EVENT_ARRAYS if name in log.arrays}
        added["item"] = numbers[added["item"]]
        # The log may hold those of the known events that are dated ahead, so it replaces them.
        ahead = _rows_after(store.arrays, store.schema.known_until)
        events = ItemEvents.of(store).changed(
            self._counted_rows(store.arrays, ahead),
            self._counted_rows(added, np.arange(len(newer))),
            len(items.table()),
        )
        return replace(self, store=_counted(store, events, added), items=items)

    def with_clicks(
        self, rows: np.ndarray, times: np.ndarray, actions: np.ndarray | None
    ) -> "KnownLog":
        """With a click at each of these times on a known row, of which the first one counts."""
        store = self.store
        lags = np.maximum(times - store.times[rows], 0)
        by_lag = np.argsort(lags, kind="stable")
        first = by_lag[np.unique(rows[by_lag], return_index=True)[1]]
        was_clicked = store.labels[rows[first]] == 1
        first = first[~was_clicked | (lags[first] < store["label_lag"][rows[first]])]
        rows = rows[first]
        values = {"label": 1, "label_lag": lags[first]}
        if actions is not None:
            values["action"] = actions[first]
        arrays = store.arrays | {name: store[name].copy() for name in values}
        for name, value in values.items():
            arrays[name][rows] = value
        arrays |= user_indexes(arrays, len(self.users.table()))
        if ItemEvents.exist_in(store):
            _, lists = _instants(arrays, {name: arrays[name][rows] for name in ("user", "time")})
            removed = self._counted_rows(store.arrays, lists)
            added = self._counted_rows(arrays, lists)
            arrays |= ItemEvents.of(store).changed(removed, added, len(self.items.table())).arrays()
        return replace(self, store=store.replacing(arrays=arrays))

    def with_events(self, log: EventStore, fields: list[str]) -> "KnownLog":
        """With those of a log in the run's codes, whose tokens have these `fields`.

        Its n-th event of a user, an item and a time replaces the n-th that is known.
        """
        store, count = self.store, len(log["user"])
        users, user_numbers = _numbered(self.users, log, "user")
        items, item_numbers = _numbered(self.items, log, "item")
        for name in _OPTIONAL_ARRAYS:
            if name in log.arrays and name not in store.arrays:
                store = store.replacing(arrays=store.arrays | {name: np.zeros_like(store.times)})
        names = [name for name in dict.fromkeys((*EVENT_ARRAYS, *fields)) if name in store.arrays]
        new = {name: log.arrays.get(name, np.zeros(count, store[name].dtype)) for name in names}
        if "shown" in new and "shown" not in log.arrays:
            new["shown"] = np.full_like(new["shown"], NO_POSITION)
        new |= {"user": user_numbers[log["user"]], "item": item_numbers[log["item"]]}
        new |= _as_known(store, new) if "lag" in new else {}
        if can_hide(store):
            tagged = tagged_behaviour(new, np.arange(count))
            new["time"] = new["time"].copy()
            new["time"][tagged] = hidden_times(store, Tagged.at(new, tagged))
        arrays = {}
        for field in store.list_fields.intersection(fields):
            lists = store.field_lists(field), log[f"{field}_lists"]
            width, new[field] = max(x.shape[1] for x in lists), new[field] + len(lists[0])
            arrays[f"{field}_lists"] = np.concatenate([widened(x, width) for x in lists])
        kinds = log.is_behaviour(np.arange(count))
        order = np.lexsort((kinds, new["time"], new["user"]))
        new, kinds = {name: column[order] for name, column in new.items()}, kinds[order]

        at, replaced = _places(store, new, kinds)
        fresh = replaced < 0
        replaces = ~fresh
        if "label_lag" in store.arrays:  # An impression that is sent again lacks its click's row.
            replaces &= new["label"] >= store.labels[replaced]
        gone = replaced[replaces]
        if "shown" in new:  # A row that brings its label later need not repeat its position.
            lacks_position = replaces & ~is_position(new["shown"])
            new["shown"][lacks_position] = store["shown"][replaced[lacks_position]]
        for name, column in new.items():
            arrays[name] = np.insert(store[name], at[fresh], column[fresh])
            arrays[name][gone + at[fresh].searchsorted(gone, "right")] = column[replaces]
        arrays["item_codes"] = np.resize(store.item_codes, len(items.table()))
        is_new = item_numbers >= len(store.item_codes)
        arrays["item_codes"][item_numbers[is_new]] = log["item_codes"][is_new]
        arrays |= user_indexes(arrays, len(users.table()))
        if ItemEvents.exist_in(store):
            # A row's share changes with the others of its instant, so those are counted anew.
            removed, added = (
                self._counted_rows(columns, _instants(columns, new)[1])
                for columns in (store.arrays, arrays)
            )
            events = ItemEvents.of(store).changed(removed, added, len(items.table()))
            store = _counted(store, events, arrays)
        tables = store.tables | {"user": users.table(), "item": items.table()}
        store = store.replacing(arrays=store.arrays | arrays, tables=tables)
        if can_hide(store):
            store = hidden_from(store, Tagged.at(new, ~kinds))
        return replace(self, store=store, users=users, items=items)

    def _counted_rows(self, columns: dict, rows: np.ndarray) -> pa.Table:
        return counted_rows(columns, rows, self.item_delay, self.store.schema.position_bias)


def _numbered(known: TextIndex, log: EventStore, field: str) -> tuple[TextIndex, np.ndarray]:
    """The known ids and then the log's new ones, and the place among them of each of the log's."""
    texts = log.tables[field]["value"].to_pylist()
    numbers = known.places(texts)
    (new,) = np.nonzero(numbers < 0)
    numbers[new] = len(known.table()) + np.arange(len(new))
    return known.extended([texts[at] for at in new]), numbers


def _rows_after(arrays: dict, time: int) -> np.ndarray:
    """The examples that are later than this time."""
    rows = np.flatnonzero(arrays["time"] > time)
    return rows[~arrays["behaviour"][rows]] if "behaviour" in arrays else rows


def _counted(store: EventStore, events: ItemEvents, arrays: dict) -> EventStore:
    """The store with these counts, and with the present that the rows in `arrays` show."""
    rows = _rows_after(arrays, store.schema.known_until)
    times = arrays["time"][rows] + (arrays["lag"][rows] if "lag" in arrays else 0)
    schema = advanced(store.schema, arrays["user"][rows], times)
    return store.replacing(arrays=store.arrays | events.arrays(), schema=schema)


def _as_known(store: EventStore, new: dict) -> dict[str, np.ndarray]:
    """The times and lags of new events, where the store has moved them to their request's start."""
    users = np.unique(new["user"])
    start, stop = (store.user_offsets.take(users + i, mode="clip") for i in (0, 1))
    rows = ranges(start, stop)[1]
    user, item, time, lag = (
        store[name][rows[store["lag"][rows] > 0]] for name in ("user", "item", "time", "lag")
    )
    known, own = (
        dict(zip(zip(user, item, time + lag, strict=True), lag, strict=True)),
        new["time"] + new["lag"],
    )
    events = zip(new["user"], new["item"], own, strict=True)
    lags = np.array([*map(known.get, events, new["lag"])], np.int64)
    moved = {"time": own - lags, "lag": lags}
    if "label_lag" in new:  # A click keeps its time.
        since_start = new["label_lag"] + new["time"] - moved["time"]
        moved["label_lag"] = np.where(new["label_lag"] > 0, since_start.clip(0), 0)
    return moved


def _spans(arrays: dict, new: dict) -> tuple[np.ndarray, np.ndarray]:
    """Where a store's arrays hold the rows that share each new event's user and time."""
    low, high = (arrays["all_offsets"].take(new["user"] + i, mode="clip") for i in (0, 1))
    start, stop = (first_not_below(arrays["time"], low, high, new["time"] + i) for i in (0, 1))
    return start, stop


def _instants(arrays: dict, new: dict) -> tuple[np.ndarray, np.ndarray]:
    """Those rows, each once, as (the number of its instant among the new ones, the row)."""
    first = changes(new["user"], new["time"])
    return ranges(*_spans(arrays, {name: new[name][first] for name in ("user", "time")}))


def _places(store: EventStore, new: dict, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each new event: the row before which it goes, and the row that it replaces, or −1."""
    start, stop = _spans(store.arrays, new)
    at = stop
    if "behaviour" in store.arrays:  # It comes last in its instant.
        at = first_not_below(store["behaviour"], start, stop, 1 + kinds)
    instants, rows = _instants(store.arrays, new)
    known: dict[tuple, list[int]] = {}
    for *event, row in zip(
        instants, store.items[rows], store.is_behaviour(rows), rows, strict=True
    ):
        known.setdefault(tuple(event), []).append(row)
    replaced, instant = np.full(len(at), -1), changes(new["user"], new["time"]).cumsum() - 1
    for place in np.flatnonzero(stop > start):
        if copies := known.get((instant[place], new["item"][place], kinds[place])):
            replaced[place] = copies.pop(0)
    return at, replaced
