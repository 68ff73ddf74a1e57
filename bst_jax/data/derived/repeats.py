"""This module says whether, how often and how lately a user has had an item before.

The model reads only a user's latest events, but a *history* here is all of them up to some row.
These queries give the repeat features of the next-item model, the user counts of the timeline
model, and the seen items that rankings and negative samples leave out. `core/count_columns.py`
describes both features, and `user_events.py` does the searching.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bst_jax.core.batch import REPEATS
from bst_jax.data.derived.interface import Pairs
from bst_jax.data.derived.user_events import UserEvents
from bst_jax.data.draws import first_not_below, ranges
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.known_order import in_known_order
from bst_jax.data.store.splits import TRAIN

# The events of a user who has more than this many are sorted once for a store, and cached. Those of
# the other users are sorted anew for each batch.
LONG_HISTORY = 1024
# The cache takes the longest histories first, until it holds this many events. Each event needs up
# to 150 bytes.
MAX_CACHED_EVENTS = 2**23

_long_histories: WeakKeyDictionary[EventStore, UserEvents] = WeakKeyDictionary()


class DistinctItems(NamedTuple):
    """These are the distinct items of several histories, in one flat list."""

    history_indexes: np.ndarray  # which of the histories each item is from
    items: np.ndarray


class PositiveEvents(NamedTuple):
    """This is what a history says about each of some items that it holds."""

    counts: np.ndarray  # the item's positive events
    latest_rows: np.ndarray  # the row of its latest event, positive or not


class Repeats:
    """A `Repeats` answers queries about the histories of some users.

    The arguments of a query are arrays with one entry for each question:

    - `users` and `items` are indexes among the store's ids. −1 stands for an id that it lacks.
    - `stops` say where each history ends. A stop is the first row that the history does not hold.

    Rows and stops refer to `in_known_order(store)`, which has the events in the order of becoming
    known.
    """

    def __init__(self, store: EventStore, users: np.ndarray) -> None:
        """Prepares for queries about these users, who may be listed more than once."""
        store = in_known_order(store)
        if store not in _long_histories:
            _long_histories[store] = UserEvents(store, _users_with_long_histories(store))
        self._long = _long_histories[store]
        is_other = (users >= 0) & ~self._long.holds(users)
        other_users = np.sort(users[is_other])
        other_users = other_users[changes(other_users)]
        self._short = UserEvents(store, other_users)

    def count(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns how many events with the item each history holds."""
        return self._query(UserEvents.count, users, items, stops)

    def count_distinct(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns how many distinct items each history holds."""
        return self._query(UserEvents.count_distinct, users, stops)

    def nth_distinct(self, users: np.ndarray, indexes: np.ndarray) -> np.ndarray:
        """Returns the items at [B] or [B, K] indexes among each user's distinct items.

        Those are in the order in which the user first had them.
        """
        return self._query(UserEvents.nth_distinct, users, indexes)

    def distinct(self, users: np.ndarray, stops: np.ndarray) -> DistinctItems:
        """Returns all the distinct items of each history."""
        history_indexes, indexes = ranges(np.zeros_like(stops), self.count_distinct(users, stops))
        return DistinctItems(history_indexes, self.nth_distinct(users[history_indexes], indexes))

    def first_rows(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns the row of each user's first event with the item.

        Where there is none, the row is the store's length, which no history reaches.
        """
        return self._query(UserEvents.first_rows, users, items)

    def positives(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> PositiveEvents:
        """Returns each item's positive events and latest row. Its history must hold the item."""
        return PositiveEvents(*self._query(UserEvents.positives, users, items, stops).T)

    def describe(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the repeat features, as whole numbers in the shape [B, RepeatColumn].

        They are all 0 for an item that the history does not hold.
        """
        return self._query(UserEvents.describe, users, items, stops)

    def by_kind(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Returns the user counts, as whole numbers in the shape [B, EventKind, UserCountColumn].

        The ages in them are measured at `times`.
        """
        return self._query(UserEvents.by_kind, users, items, stops, times)

    def latest_positives(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the row of each history's latest positive example, or −1 if it has none."""
        return self._query(UserEvents.latest_positives, users, stops)

    def _query(
        self, method: Callable[..., np.ndarray], users: np.ndarray, *arguments: np.ndarray
    ) -> np.ndarray:
        """Calls a method of `UserEvents`, on `_long` or `_short`, whichever has each user."""
        is_long = self._long.holds(users)
        if not is_long.any():
            return method(self._short, users, *arguments)
        if is_long.all():
            return method(self._long, users, *arguments)

        def answer(events: UserEvents, is_asked: np.ndarray) -> np.ndarray:
            return method(events, users[is_asked], *(values[is_asked] for values in arguments))

        short_answers = answer(self._short, ~is_long)
        answers = np.empty((len(users), *short_answers.shape[1:]), short_answers.dtype)
        answers[~is_long] = short_answers
        answers[is_long] = answer(self._long, is_long)
        return answers


def _users_with_long_histories(store: EventStore) -> np.ndarray:
    """Returns the users whose sorted events are cached, in ascending order."""
    lengths = np.diff(store.user_offsets)
    users = np.flatnonzero(lengths > LONG_HISTORY)
    longest_first = users[np.argsort(-lengths[users], kind="stable")]
    events_ahead = np.cumsum(lengths[longest_first]) - lengths[longest_first]
    return np.sort(longest_first[events_ahead < MAX_CACHED_EVENTS])


class RepeatCounts:
    """This `PairFeature` puts the repeat features into a batch. See `RepeatColumn`."""

    field = REPEATS

    def values(self, pairs: Pairs) -> np.ndarray:
        """Returns the repeat features of each pair of a user and an item."""
        store, items = pairs.history
        return Repeats(store, pairs.users).describe(pairs.users, items, pairs.stops)

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {"kind": self.field}


def repeat_share(store: EventStore, max_users: int = 10_000) -> float:
    """Returns the share of the positive training events whose user had the item at an earlier time.

    It is measured on an evenly spaced sample of the users.
    """
    offsets = store.user_offsets
    sampled_users = np.arange(0, store.user_count, store.user_count // max_users + 1)
    rows = ranges(offsets[sampled_users], offsets[sampled_users + 1]).values
    rows = rows[(store.split_numbers.take(rows) == TRAIN) & (store.labels.take(rows) == 1)]
    users = store.users.take(rows)
    stops = first_not_below(store.times, offsets[users], rows, store.times.take(rows))
    earlier_events = UserEvents(store, sampled_users).count(users, store.items.take(rows), stops)
    return float(np.count_nonzero(earlier_events) / max(len(rows), 1))
