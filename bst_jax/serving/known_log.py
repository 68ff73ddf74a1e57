"""The `KnownLog` holds the events that a loaded model knows: its run's, and those observed since.

Histories and live counts are read from it. A *store* is a log as arrays, sorted by user and time,
so adding one event to it would copy all. The known log therefore has two parts. The *base* is a
store that changes seldom. Beside it lie the events of the users who were active since
(`recent_events.py`), and the changes to the items' counts (`data/store/recent_entries.py`).

A request reads both parts. Whatever needs the whole log, such as learning, gets them merged as one
`store`.

An *example* is an event that training would score, unlike *behaviour*, which only enters histories.
*Live counts* are the model's inputs that count each item's latest examples over all users. An id's
*number* is its index among all of a log's ids, and its *code* is its embedding row. The *present*
is the time of the latest example whose date the model believes (see `present.py`).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow.compute as pc

from bst_jax.core.batch import UNKNOWN
from bst_jax.data.derived.interface import StoreItems
from bst_jax.data.store.coding import Texts, Vocabulary
from bst_jax.data.store.events import EVENT_ARRAYS, ID_FIELDS, EventArrays, EventStore, first_number
from bst_jax.data.store.indexes import user_indexes
from bst_jax.data.store.item_events import Entries, ItemEvents, count_entries
from bst_jax.data.store.known_order import ACTION_WITHOUT_CLICK, action_without_click
from bst_jax.data.store.learned import UNLEARNED, unlearned_rows
from bst_jax.data.store.recent_entries import RecentEntries
from bst_jax.data.store.schema import Schema
from bst_jax.data.store.splits import OBSERVED
from bst_jax.serving import merging, recent_events
from bst_jax.serving.event_ids import EventIds
from bst_jax.serving.merging.events import NewEvents, Rules
from bst_jax.serving.present import Examples, advance_present
from bst_jax.serving.recent_events import RecentEvents
from bst_jax.serving.stored_arrays import CLICK, GIVEN_ROW, LONE_CLICK, Arrays

# The recent part is merged into the base once it has more users, new events, entries or ids than
# this. A merge takes time in proportion to the log, and each `observe` a little in proportion to
# the recent part.
MAX_RECENT = 2**14


@dataclass(frozen=True)
class KnownLog:
    """A `KnownLog` never changes, so a request that has begun is not disturbed by `observe`.

    Attributes:
        base: The events as of the last merge. Its vocabularies and its schema are current.
        vocabularies: The vocabularies by field. Observed values follow the run's.
        item_delay: The microseconds after which an example enters its item's live counts.
        recent: The events of the users who have changed since that merge.
        recent_entries: The live counts with the changes since then, if the run keeps any.
        event_ids: The ids of the observed events.
        ahead: The examples that are later than the present, which has not followed them.
        unclicked_action: The base's `action_without_click`, if clicks are rows of their own.
    """

    base: EventStore
    vocabularies: dict[str, Vocabulary]
    item_delay: int
    recent: RecentEvents
    recent_entries: RecentEntries | None
    event_ids: EventIds
    ahead: Examples
    unclicked_action: int | None

    @classmethod
    def of(cls, store: EventStore, vocabularies: dict[str, Vocabulary], item_delay: int) -> Self:
        """Returns a known log that has all its events in this store."""
        recent_entries = None
        if ItemEvents.exist_in(store):
            recent_entries = RecentEntries.none(ItemEvents.from_store(store))
        observed_rows = np.zeros(0, np.int64)
        if UNLEARNED in store.arrays:
            observed_rows = np.flatnonzero(store.split_numbers == OBSERVED)
        return cls(
            base=store,
            vocabularies=vocabularies,
            item_delay=item_delay,
            recent=RecentEvents(),
            recent_entries=recent_entries,
            event_ids=EventIds.in_store(store),
            ahead=_later_examples(store.schema, store, observed_rows),
            unclicked_action=None if store.click_lags is None else action_without_click(store),
        )

    @property
    def users(self) -> Vocabulary:
        """These are the users' ids, in the order of their numbers."""
        return self.vocabularies["user"]

    @property
    def items(self) -> Vocabulary:
        """These are the items' ids, in the order of their numbers."""
        return self.vocabularies["item"]

    @property
    def schema(self) -> Schema:
        """This is the log's schema, which has the present."""
        return self.base.schema

    @property
    def event_count(self) -> int:
        """This is the number of events, with behaviour included."""
        return self.base.event_count + self.recent.added_count

    # Reading.

    @cached_property
    def store(self) -> EventStore:
        """This store has all the events. Making it takes time in proportion to the whole log."""
        if not self.recent.by_user:
            return self.base
        return self._merged(self.recent.all_events(self.base))

    @cached_property
    def item_store(self) -> EventStore:
        """This store has the items' current codes and live counts, though not all the events."""
        if self.recent_entries is None or self.recent_entries.equals_base(self.base.item_count):
            return self.base
        return self.base.replacing(recent_entries=self.recent_entries)

    def store_of_users(self, users: np.ndarray) -> EventStore:
        """Returns a store with only the events of some ascending users, who are numbered from 0."""
        events = self.recent.of_users(self.base, users)
        arrays = events | {"user": users.searchsorted(events["user"]).astype(np.int32)}
        arrays |= user_indexes(arrays, len(users))
        if self.unclicked_action is not None:
            arrays[ACTION_WITHOUT_CLICK] = np.array(self.unclicked_action)
        return self.base.replacing(arrays=self.base.lookup_arrays() | arrays)

    def unlearned_rows(self) -> np.ndarray:
        """Returns the examples that were observed and not learned yet, in the order of a split.

        A held-out row of the run is among them once it is observed, and a learned row never is.
        """
        return unlearned_rows(self.store)

    def locate_items(self, items: Texts) -> StoreItems:
        """Returns `item_store` together with the numbers that some item ids have in it."""
        return StoreItems(self.item_store, self.items.lookup(items))

    def count_entries(self, events: Arrays, rows: np.ndarray) -> Entries:
        """Returns the entries that some whole lists make in the items' live counts."""
        return count_entries(events, rows, self.item_delay, self.schema.position_bias)

    # Changing.

    def with_arrays(self, arrays: Arrays) -> Self:
        """Returns a copy with other arrays for the values of list or vector features."""
        return replace(self, base=self.base.replacing(arrays=self.base.arrays | arrays))

    def with_vocabulary(self, field: str, vocabulary: Vocabulary) -> Self:
        """Returns a copy that has a field's vocabulary with further values at its end."""
        if vocabulary is self.vocabularies[field]:
            return self
        base = self.base
        table = vocabulary.table()
        tables = base.tables | {field: table}
        arrays = dict(base.arrays)
        if field in ID_FIELDS:
            codes = table["code"].to_numpy()
            arrays[f"{field}_codes"] = codes
            new_codes = codes[len(base.tables[field]) :]
            if (new_codes != UNKNOWN).any():  # An id that comes back takes its code along.
                absent = base.tables[f"{field}_absent"]
                is_back = pc.is_in(absent["code"], table["code"][-len(new_codes) :])
                tables[f"{field}_absent"] = absent.filter(pc.invert(is_back))
        elif field in base.vocabulary_fields:
            arrays[f"{field}_codes"] = vocabulary.feature_codes()
        base = base.replacing(arrays=arrays, tables=tables)
        return replace(self, base=base, vocabularies=self.vocabularies | {field: vocabulary})

    def with_learned(self, store: EventStore) -> Self:
        """Returns a copy after learning. `store` has the same events, and further codes."""
        vocabularies = dict(self.vocabularies)
        for field in store.vocabulary_fields:
            codes = store.id_codes(field)[first_number(field) :]
            vocabularies[field] = vocabularies[field].with_codes(codes)
        return self.of(store, vocabularies, self.item_delay)

    def with_events(self, log: EventStore, click_window: int) -> "KnownLog":
        """Returns a copy that also holds the events of another log, as `merging` describes.

        Args:
            log: The new events. Their features have this log's values, as `numbering.py` gives
                them, but their users and items are numbered among themselves.
            click_window: For how many microseconds a click can be matched to an impression by time.
        """
        users, user_numbers = _extend_ids(self.users, log, "user")
        items, item_numbers = _extend_ids(self.items, log, "item")
        known = self.with_vocabulary("user", users).with_vocabulary("item", items)
        base = known.base
        ids = {"user": user_numbers[log.users], "item": item_numbers[log.items]}
        before = known.recent.of_users(base, np.unique(ids["user"]))
        new = NewEvents.like(before, base, log, ids)
        rules = Rules.of(base, known.vocabularies.get("action"), click_window)
        after, earlier_rows = merging.merge_events(before, new, rules)

        recent_entries = known.recent_entries
        if recent_entries is not None:
            # The counts weigh an example by its share of the user's attention in its list (the
            # rows of one user and time). A new row changes the shares, so whole lists are redone.
            rows_before, rows_after = merging.changed_rows(before, after, earlier_rows)
            recent_entries = recent_entries.changed(
                removed=known.count_entries(before, rows_before),
                added=known.count_entries(after, rows_after),
            )
        known = replace(
            known._advanced(EventArrays(new.arrays)),
            recent=known.recent.replacing(after, len(after["user"]) - len(before["user"])),
            recent_entries=recent_entries,
        )
        if known._recent_size() <= MAX_RECENT:
            return known
        # A large table often brings all the recent events, and gathering them again would be slow.
        is_all_recent = not self.recent.by_user
        store = known._merged(after) if is_all_recent else known.store
        return self.of(store, known.vocabularies, known.item_delay)

    def with_counts_from(self, log: EventStore) -> "KnownLog":
        """Returns a copy whose live counts also hold another log's examples after the present.

        It is used when a caller's `history` has many users. Only the counts take up its events, and
        the copy's histories must not be read.
        """
        present = self.schema.known_until
        newer_rows = _rows_after(log, present)
        if self.recent_entries is None or not len(newer_rows):
            return self
        items, item_numbers = _extend_ids(self.items, log, "item")
        arrays = {name: log.arrays[name][newer_rows] for name in EVENT_ARRAYS if name in log.arrays}
        arrays["item"] = item_numbers[arrays["item"]]
        rows = np.arange(len(newer_rows))
        # Known examples after the present may be in `log` too. They go, so that none counts twice.
        ahead = EventArrays(self.recent.of_users(self.base, np.unique(self.ahead.users)))
        recent_entries = self.recent_entries.changed(
            removed=self.count_entries(ahead.arrays, _rows_after(ahead, present)),
            added=self.count_entries(arrays, rows),
        )
        schema = advance_present(self.schema, *Examples.after(present, EventArrays(arrays), rows))
        known = self.with_vocabulary("item", items)
        base = known.base.replacing(schema=schema)
        return replace(known, base=base, recent_entries=recent_entries)

    def _advanced(self, new: EventArrays) -> Self:
        """Returns a copy whose present has followed some new events."""
        later = _later_examples(self.schema, new, np.arange(new.event_count))
        if not len(later.times):
            return self
        users = np.concatenate([self.ahead.users, later.users])
        times = np.concatenate([self.ahead.times, later.times])
        schema = advance_present(self.schema, users, times)
        is_ahead = times > schema.known_until
        ahead = Examples(users[is_ahead], times[is_ahead])
        return replace(self, base=self.base.replacing(schema=schema), ahead=ahead)

    def _recent_size(self) -> int:
        entry_count = len(self.recent_entries.entries.items) if self.recent_entries else 0
        id_count = len(self.event_ids.recent.keys)
        return max(len(self.recent.by_user), self.recent.added_count, entry_count, id_count)

    def _merged(self, recent: Arrays) -> EventStore:
        """Returns the base with the recent part merged into it. `recent` has that part's events."""
        store = recent_events.merged(self.base, recent)
        arrays = store.arrays | self.event_ids.arrays()
        if self.recent_entries is not None:
            arrays |= self.recent_entries.merged(store.item_count).arrays()
        schema = store.schema
        if store.behaviour_flags is not None:
            # A count of 0 would mean that the run cannot hold behaviour, so expiry leaves it at 1.
            count = int(np.count_nonzero(store.behaviour_flags))
            schema = replace(schema, behaviour_events=max(count, min(schema.behaviour_events, 1)))
        tables = {name: table.combine_chunks() for name, table in store.tables.items()}
        return store.replacing(arrays=arrays, tables=tables, schema=schema)


def _extend_ids(known: Vocabulary, log: EventStore, field: str) -> tuple[Vocabulary, np.ndarray]:
    """Returns the known users or items followed by a log's new ones, and the log's ids' numbers.

    New ids are numbered in the order of their first events. So their numbers are the same however
    a stream of events is cut into logs.
    """
    texts = log.field_texts(field).to_pylist()
    numbers = known.lookup(texts)
    log_numbers = log.field_values(field)
    rows = np.flatnonzero(numbers.take(log_numbers) < 0)
    if not len(rows):
        return known, numbers
    rows = rows[np.lexsort((log.arrays[GIVEN_ROW][rows], log.logged_times(rows)))]
    new_ids = list(dict.fromkeys(log_numbers[rows].tolist()))
    numbers[new_ids] = known.value_count() + np.arange(len(new_ids))
    return known.extended([texts[index] for index in new_ids]), numbers


def _later_examples(schema: Schema, events: EventArrays, rows: np.ndarray) -> Examples:
    """Returns the examples among some rows that are later than the present, without any click."""
    if LONE_CLICK in events.arrays:
        rows = rows[events.arrays[LONE_CLICK][rows] != CLICK]
    return Examples.after(schema.known_until, events, rows)


def _rows_after(events: EventArrays, time: int) -> np.ndarray:
    """Returns the rows of the examples that are later than a time."""
    rows = np.flatnonzero(events.times > time)
    return rows[~events.is_behaviour(rows)]
