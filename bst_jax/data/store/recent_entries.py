"""This module keeps the latest changes to an `ItemEvents` apart, so that none has to copy it.

An *entry* is one example in an item's live counts (see `item_events.py`). The `ItemEvents` of a
whole log is the *base*. A change cuts an item's entries at the change's time. The earlier ones stay
in the base, and the later ones are kept here. New events come after nearly all known ones, so
little has to move. With a change at time 5:

    base     1 2 4 | 6 9     The entries after the cut no longer count.
    recent           5 6 9
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bst_jax.data.draws import ranges, spliced_order
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.item_events import Entries, ItemEvents

# This item comes after all others, and has one entry. So no array is empty, and every search ends.
_SENTINEL = np.iinfo(np.int32).max


class EntrySpans(NamedTuple):
    """These are the starts and the stops of some items' entries in one `ItemEvents`."""

    events: ItemEvents
    starts: np.ndarray
    stops: np.ndarray


def entries_before(store: EventStore, items: np.ndarray, times: np.ndarray) -> list[EntrySpans]:
    """Returns where each item's entries before a time lie, with the latest part first."""
    if store.recent_entries is not None:
        return store.recent_entries.before(items, times)
    events = ItemEvents.from_store(store)
    return [EntrySpans(events, *events.before(items, times))]


@dataclass(frozen=True)
class RecentEntries:
    """`RecentEntries` are a base with some changes. The methods return copies.

    Attributes:
        base: The entries before any change.
        items: The items that have changed, in ascending order.
        cuts: For each of those, the index of its first entry in the base that no longer counts.
        entries: Their entries from there on, sorted.
    """

    base: ItemEvents
    items: np.ndarray
    cuts: np.ndarray
    entries: Entries

    @classmethod
    def none(cls, base: ItemEvents) -> Self:
        """Returns a base without any change."""
        zero = np.zeros(1, np.int64)
        sentinel = Entries(items=zero + _SENTINEL, times=zero, labels=zero + 1, shares=zero)
        return cls(base, sentinel.items, zero, sentinel)

    def equals_base(self, item_count: int) -> bool:
        """Returns whether the base alone is right for a log that has this many items now."""
        return len(self.items) == 1 and item_count == len(self.base.offsets) - 1

    @cached_property
    def _events(self) -> ItemEvents:
        """These are the recent entries, in which an item's number is its index in `items`."""
        starts = self.entries.items.searchsorted(self.items)
        return ItemEvents.from_sorted(self.entries, np.append(starts, len(self.entries.items)))

    def before(self, items: np.ndarray, times: np.ndarray) -> list[EntrySpans]:
        """Returns what `entries_before` does."""
        indexes = self.items.searchsorted(items)
        has_changed = self.items[indexes] == items
        starts, stops = self.base.before(self._in_base(items), times)
        stops = np.where(has_changed, np.minimum(stops, self.cuts[indexes]), stops)
        recent_spans = self._events.before(np.where(has_changed, indexes, -1), times)
        return [EntrySpans(self._events, *recent_spans), EntrySpans(self.base, starts, stops)]

    def changed(self, removed: Entries, added: Entries) -> "RecentEntries":
        """Returns a copy without some entries, and with some new ones."""
        changing = Entries.joined(removed, added)
        if not len(changing.items):
            return self
        by_time = np.lexsort((changing.times, changing.items))
        earliest = by_time[changes(changing.items[by_time])]
        items = changing.items[earliest]

        # Move the cuts back to the earliest change, and take the entries after them.
        indexes = self.items.searchsorted(items)
        has_changed = self.items[indexes] == items
        base_items = self._in_base(items)
        old_cuts = np.where(has_changed, self.cuts[indexes], self.base.offsets[base_items + 1])
        _, cuts = self.base.before(base_items, changing.times[earliest])
        cuts = np.minimum(cuts, old_cuts)
        moved = ranges(cuts, old_cuts)
        from_base = self.base.entries(moved.values, items[moved.segment_ids])

        starts = self.entries.items.searchsorted(items, "left")
        stops = self.entries.items.searchsorted(items, "right")
        so_far = self.entries.take(ranges(starts, stops).values)
        new_entries = _difference(Entries.joined(from_base, so_far, added), removed)
        sizes = np.bincount(items.searchsorted(new_entries.items), minlength=len(items))
        entry_order = spliced_order(len(self.entries.items), starts, stops, sizes)
        item_order = spliced_order(
            len(self.items), indexes, indexes + has_changed, np.ones_like(indexes)
        )
        return RecentEntries(
            base=self.base,
            items=np.concatenate([self.items, items])[item_order],
            cuts=np.concatenate([self.cuts, cuts])[item_order],
            entries=Entries.joined(self.entries, new_entries).take(entry_order),
        )

    def merged(self, item_count: int) -> ItemEvents:
        """Returns the base with all changes made, for a log that has this many items now."""
        base = self.base
        offsets = np.pad(base.offsets, (0, item_count + 1 - len(base.offsets)), mode="edge")
        items = self.items[:-1]
        stops = offsets[items + 1]
        cuts = np.where(self._in_base(items) < 0, stops, self.cuts[:-1])
        sizes = np.diff(self._events.offsets)[:-1]
        order = spliced_order(len(base.times), cuts, stops, sizes)

        def spliced(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.concatenate([old, new]).take(order)

        growth = np.zeros(item_count + 1, np.int64)
        growth[items + 1] = sizes - (stops - cuts)
        offsets = offsets + growth.cumsum()
        entries = Entries(
            items=np.repeat(np.arange(item_count, dtype=np.int32), np.diff(offsets)),
            times=spliced(base.times, self.entries.times),
            labels=spliced(np.diff(base.clicks_before), self.entries.labels),
            shares=spliced(np.diff(base.shares_before), self.entries.shares),
        )
        return ItemEvents.from_sorted(entries, offsets)

    def _in_base(self, items: np.ndarray) -> np.ndarray:
        """Returns the items, with −1 for each that is newer than the base."""
        return np.where(items < len(self.base.offsets) - 1, items, -1)


def _difference(entries: Entries, removed: Entries) -> Entries:
    """Returns the entries in sorted order, less one copy for each of the removed ones."""
    both = Entries.joined(entries, removed)
    order = np.lexsort((both.shares, both.labels, both.times, both.items))
    if not len(removed.items):
        return both.take(order)
    firsts = np.flatnonzero(changes(*both.take(order)))
    signs = np.where(order < len(entries.items), 1, -1)
    copies = np.maximum(np.add.reduceat(signs, firsts), 0)
    return both.take(np.repeat(order[firsts], copies))
