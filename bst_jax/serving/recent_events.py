"""Keeps the events of recently active users apart, so that a new event need not copy the whole log.

The *base* is a store with all users' events as they were at some moment. Once a user has a newer
event, all of their events are kept here, and their rows in the base no longer count. `merged`
writes them back, and its cost is shared among many calls of `observe`.
"""

from dataclasses import dataclass, field

import numpy as np

from bst_jax.data.draws import ranges, spliced_order
from bst_jax.data.store.events import EventArrays, EventStore
from bst_jax.data.store.indexes import changes, describing_rows, split_indexes, user_indexes
from bst_jax.data.store.learned import UNLEARNED
from bst_jax.serving.stored_arrays import Arrays, joined, known_events_at, take

BASE_ROW = "base_row"  # the array of each event's row in the base, or −1 if it is newer


@dataclass(frozen=True)
class RecentEvents:
    """`RecentEvents` hold all the events of some users. The methods return copies.

    Attributes:
        by_user: For each user's number, some sorted arrays and that user's rows in them.
        added_count: How many more events these users have here than in the base.
    """

    by_user: dict[int, tuple[Arrays, slice]] = field(default_factory=dict)
    added_count: int = 0

    def of_users(self, base: EventStore, users: np.ndarray) -> Arrays:
        """Returns the events of some ascending users, from here or else from the base."""
        parts = [take(*self.by_user[user]) for user in users.tolist() if user in self.by_user]
        if len(parts) < len(users) or not parts:
            is_in_base = [user not in self.by_user for user in users.tolist()]
            rows = ranges(*_rows_in_base(base, users[is_in_base])).values
            parts.append(known_events_at(base, rows) | {BASE_ROW: rows})
        if len(parts) == 1:
            return parts[0]
        events = joined(*parts)
        return take(events, np.argsort(events["user"], kind="stable"))

    def replacing(self, events: Arrays, added_count: int) -> "RecentEvents":
        """Returns a copy in which some users have these events, which are sorted by user."""
        users = events["user"]
        starts = np.flatnonzero(changes(users)).tolist()
        slices = map(slice, starts, [*starts[1:], len(users)])
        by_user = {
            user: (events, rows) for user, rows in zip(users[starts].tolist(), slices, strict=True)
        }
        return RecentEvents(self.by_user | by_user, self.added_count + added_count)

    def all_events(self, base: EventStore) -> Arrays:
        """Returns the events of all the users that are kept here."""
        return self.of_users(base, np.array(sorted(self.by_user), np.int64))


def _rows_in_base(base: EventStore, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the stop of each user's rows."""
    # A new user's number lies beyond the offsets. Clipping gives an empty range after all rows.
    offsets = base.user_offsets
    return offsets.take(users, mode="clip"), offsets.take(users + 1, mode="clip")


def merged(base: EventStore, events: Arrays) -> EventStore:
    """Returns the base with some users' events in place of their rows, and with new indexes."""
    user_starts = np.flatnonzero(changes(events["user"]))
    sizes = np.diff(user_starts, append=len(events["user"]))
    starts, stops = _rows_in_base(base, events["user"][user_starts])
    order = spliced_order(base.event_count, starts, stops, sizes)

    arrays = {}
    for name, values in events.items():
        is_needed = name in base.arrays or name == UNLEARNED or (name != BASE_ROW and values.any())
        if is_needed:
            old_values = base.arrays.get(name, np.zeros(base.event_count, values.dtype))
            arrays[name] = np.concatenate([old_values, values]).take(order)
    base_rows = np.concatenate([np.arange(base.event_count), events[BASE_ROW]]).take(order)
    return reindexed(base.replacing(arrays=base.arrays | arrays), base, base_rows)


def reindexed(store: EventStore, earlier: EventStore, earlier_rows: np.ndarray) -> EventStore:
    """Returns a store whose events have changed, with indexes that fit them again.

    Args:
        store: The store. Its `item_rows` still point into the earlier one, and may be too few.
        earlier: The store before the change.
        earlier_rows: The row that each event had there, or −1.
    """
    arrays = store.arrays | user_indexes(store.arrays, len(store.user_codes))
    arrays |= split_indexes(EventArrays(arrays))

    # An item keeps the event that describes it, if it still has that and the model has learned it.
    new_rows = np.full(earlier.event_count + 1, -1)
    new_rows[earlier_rows] = np.arange(len(earlier_rows))
    learned_count = store.schema.fields["item"].distinct
    item_rows = np.full(store.item_count, -1)
    item_rows[:learned_count] = new_rows[store.item_rows[:learned_count]]
    rows = np.flatnonzero(item_rows[store.items] < 0)
    if len(rows):
        candidates = EventArrays(known_events_at(store, rows))
        chosen = describing_rows(candidates, store.item_count, store.labelled)
        item_rows = np.where(item_rows < 0, rows[chosen], item_rows)
    return store.replacing(arrays=arrays | {"item_rows": item_rows})
