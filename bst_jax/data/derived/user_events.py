"""This module sorts some users' events by item, and answers the queries of `repeats.Repeats`.

`Repeats` documents the queries, and decides which users' events are sorted once and which for each
batch. Here, a *pair* is a user and an item, and the events are held in two orders:

- *Time order* is that of the store: by user, and then by when the event became known.
- *Pair order* is by user, then by item, and then as in the store. A pair's events before a stop are
  one span of it, so most queries are a binary search and a difference of two running sums.

A *stop* is the row of the store before which a history ends. A *basket* is all of a user's events
with one timestamp. Users and items are given as their indexes among the store's ids.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.core.clock import seconds_apart
from bst_jax.core.count_columns import (
    LATEST_REPEATS,
    MAX_AGE_SECONDS,
    REPEAT_WIDTH,
    USER_COUNTS_SHAPE,
    EventKind,
    RepeatColumn,
    UserCountColumn,
)
from bst_jax.core.threads import locked_cached_property
from bst_jax.data.draws import first_not_below, ranges
from bst_jax.data.store.events import EventArrays
from bst_jax.data.store.indexes import changes

# This term makes any sum negative. Negative sums are cut to 0, which stands for "never".
_NEVER = -(2**30)
_BASKET_COLUMNS = slice(RepeatColumn.BASKETS_SINCE_FIRST, None)
_LAST_KEY = np.array([np.iinfo(np.int64).max])


def ages(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """Returns 1 + the whole seconds between two times. That leaves 0 to stand for no event."""
    return 1 + np.minimum((now - then) // 10**6, MAX_AGE_SECONDS)


def _flags_before(flags_KN: np.ndarray) -> np.ndarray:
    """Returns [K, N + 1] counts of the flags before each place, those of earlier rows included."""
    shifted = np.zeros((len(flags_KN), flags_KN.shape[1] + 1), np.int64)
    shifted[:, 1:] = flags_KN
    return shifted.cumsum().reshape(shifted.shape)


class _PairIndex(NamedTuple):
    """This index finds a pair's events. Its last entry is a sentinel that lies after all pairs."""

    keys: np.ndarray  # each pair's key, in ascending order
    starts: np.ndarray  # where its events start in pair order


class _EventsByKind(NamedTuple):
    """These are the events of each of the K kinds of `EventKind`, out of N events.

    They are numbered from 0, by kind and then in time order. A click is an impression too, so it
    has two numbers.
    """

    times: np.ndarray  # by that number
    # [K, N + 1]: the number of the kind's first event from each index in time order on
    next_in_time_order: np.ndarray
    next_in_pair_order: np.ndarray  # the same, if each kind were numbered in pair order
    numbers_in_pair_order: np.ndarray  # It maps that second numbering to the first.


class UserEvents:
    """A `UserEvents` holds the events of some users. It sorts them when it is first asked.

    Each public method answers the query of the same name in `Repeats`, for these users alone.
    """

    def __init__(self, events: EventArrays, users: np.ndarray) -> None:
        """Takes all the events of a store, and the ascending numbers of the users to hold."""
        # It keeps the arrays without their store, so that a cache that is keyed weakly by the store
        # can let go of both.
        self._events = EventArrays(events.arrays)
        self.users = users

    def holds(self, users: np.ndarray) -> np.ndarray:
        """Returns True for each of these users that is among the held ones."""
        if not len(self.users):
            return np.zeros(users.shape, bool)
        return self.users.take(self.users.searchsorted(users), mode="clip") == users

    def count(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns how many events each pair has before its stop."""
        start, stop = self._pair_spans(users, items, stops)
        return stop - start

    def count_distinct(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns how many distinct items each user has before their stop."""
        first_rows = self._sorted_first_rows
        history_starts = self._history_starts(users, stops)
        return first_rows.searchsorted(stops) - first_rows.searchsorted(history_starts)

    def nth_distinct(self, users: np.ndarray, indexes: np.ndarray) -> np.ndarray:
        """Returns the items at [B] or [B, K] indexes among each user's distinct items."""
        first_rows = self._sorted_first_rows
        user_starts = first_rows.searchsorted(self._events.user_offsets.take(users))
        if indexes.ndim == 2:
            user_starts = user_starts[:, None]
        return self._events.items.take(first_rows[user_starts + indexes])

    def first_rows(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns the row of each pair's first event, or the store's length if it has none."""
        keys = self._pair_keys(users, items)
        pairs = self._pair_index.keys.searchsorted(keys)
        has_events = self._pair_index.keys.take(pairs) == keys
        sentinel = -1
        return self._first_row_by_pair.take(np.where(has_events, pairs, sentinel))

    def positives(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns two columns: each pair's number of positive events, and its latest row."""
        start, stop = self._pair_spans(users, items, stops)
        counts = self._positives_before[stop] - self._positives_before[start]
        return np.c_[counts, self._rows_in_pair_order[stop - 1]]

    def latest_positives(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the row of each user's latest positive example before their stop, or −1."""
        rows = self._positive_rows[self._positive_rows.searchsorted(stops) - 1]
        belongs_to_user = (users >= 0) & (rows >= self._events.user_offsets.take(users))
        return np.where(belongs_to_user, rows, -1)

    # The repeat features.

    def describe(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the columns of `RepeatColumn` for each pair.

        Each column is the sum of two terms. One depends only on the pair's latest event, and is
        computed once. The other depends only on the history, which adjacent pairs often share. For
        example, "baskets back" is (1 + the history's last basket) + (−the event's basket).
        """
        if not len(self._rows):
            return np.zeros((len(items), REPEAT_WIDTH), np.int32)
        start, stop = self._pair_spans(users, items, stops)
        has_events = stop > start
        features = self._event_terms.take(np.where(has_events, stop, 0), axis=0)

        first_of_history = np.flatnonzero(changes(users, stops))
        pairs_per_history = np.diff(first_of_history, append=len(users))
        history_terms = self._history_terms(users[first_of_history], stops[first_of_history])
        features += history_terms.repeat(pairs_per_history, axis=0)

        seconds = seconds_apart(features[:, RepeatColumn.SECONDS_SINCE_ITEM])
        features[:, RepeatColumn.SECONDS_SINCE_ITEM] = np.where(has_events, seconds, 0)
        return np.maximum(features, 0, out=features)

    def _history_terms(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the terms of `describe` that depend on the history alone."""
        first_rows = self._events.user_offsets.take(users)
        last_rows = stops - 1
        first_basket = self._basket_numbers.take(self._rows.searchsorted(first_rows), mode="clip")
        last_basket = self._basket_numbers.take(self._rows.searchsorted(last_rows), mode="clip")
        last_seconds = self._events.times.take(last_rows, mode="clip") // 10**6

        terms = np.zeros((len(users), REPEAT_WIDTH), np.int32)
        terms[:, RepeatColumn.USER_EVENTS] = np.where(users >= 0, stops - first_rows, 0)
        terms[:, RepeatColumn.USER_BASKETS] = last_basket + 1 - first_basket
        terms[:, RepeatColumn.SECONDS_SINCE_ITEM] = last_seconds
        terms[:, _BASKET_COLUMNS] = last_basket[:, None] + 1
        return terms

    @locked_cached_property
    def _event_terms(self) -> np.ndarray:
        """These are the terms of `describe` that depend on the pair's latest event alone.

        Row 0 is for a pair without events. Row i + 1 is for the event at index i in pair order.
        """
        indexes = np.arange(len(self._rows))
        pair_starts = self._pair_index.starts[:-1].repeat(np.diff(self._pair_index.starts))
        baskets = self._basket_numbers[self._pair_order]
        positives = self._positives_before[1:] - self._positives_before[pair_starts]
        seconds = self._events.times.take(self._rows_in_pair_order) // 10**6

        all_terms = np.zeros((1 + len(indexes), REPEAT_WIDTH), np.int32)
        all_terms[0] = _NEVER
        terms = all_terms[1:]
        terms[:, RepeatColumn.ITEM_EVENTS] = indexes + 1 - pair_starts
        terms[:, RepeatColumn.ITEM_POSITIVES] = positives
        terms[:, RepeatColumn.SECONDS_SINCE_ITEM] = -seconds
        terms[:, RepeatColumn.BASKETS_SINCE_FIRST] = -baskets[pair_starts]
        for column, nth in enumerate(LATEST_REPEATS, RepeatColumn.BASKETS_SINCE_LATEST):
            nth_latest = indexes + 1 - nth
            nth_basket = baskets.take(nth_latest, mode="clip")
            terms[:, column] = np.where(nth_latest < pair_starts, _NEVER, -nth_basket)
        return all_terms

    # The user counts.

    def by_kind(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Returns each pair's user counts, in the shape [B, EventKind, UserCountColumn]."""
        counts = np.zeros((len(items), *USER_COUNTS_SHAPE), np.int32)
        if not len(self._rows):
            return counts
        events = self._events_by_kind

        # The pairs of a request share all that does not depend on their item. R counts requests.
        starts_request = changes(users, stops, times)
        request_of_pair = starts_request.cumsum() - 1
        request_stops = stops[starts_request]
        request_starts = self._history_starts(users[starts_request], request_stops)
        # A history holds the events of a kind that have the numbers `first` to `end`.
        first_KR = events.next_in_time_order.take(self._rows.searchsorted(request_starts), axis=1)
        end_KR = events.next_in_time_order.take(self._rows.searchsorted(request_stops), axis=1)
        ages_KR = ages(times[starts_request], events.times.take(end_KR - 1)) * (end_KR > first_KR)
        counts[..., UserCountColumn.EVENTS] = (end_KR - first_KR).T.take(request_of_pair, axis=0)
        counts[..., UserCountColumn.LATEST_AGE] = ages_KR.T.take(request_of_pair, axis=0)

        # The same follows for the events with the item, in the P pairs that have any.
        pair_start, pair_stop = self._pair_spans(users, items, stops)
        (pairs,) = (pair_stop > pair_start).nonzero()
        if not len(pairs):
            return counts
        first_KP = events.next_in_pair_order.take(pair_start[pairs], axis=1)
        end_KP = events.next_in_pair_order.take(pair_stop[pairs], axis=1)
        has_kind_KP = end_KP > first_KP
        latest_KP = events.numbers_in_pair_order.take(end_KP - 1)
        ages_KP = ages(times[pairs], events.times.take(latest_KP))
        events_since_KP = end_KR.take(request_of_pair[pairs], axis=1) - latest_KP
        counts[pairs, :, UserCountColumn.EVENTS_WITH_ITEM] = (end_KP - first_KP).T
        counts[pairs, :, UserCountColumn.AGE_WITH_ITEM] = (ages_KP * has_kind_KP).T
        counts[pairs, :, UserCountColumn.EVENTS_SINCE_ITEM] = (events_since_KP * has_kind_KP).T
        return counts

    @locked_cached_property
    def _events_by_kind(self) -> _EventsByKind:
        is_behaviour = self._events.is_behaviour(self._rows)
        is_kind_KN = np.empty((len(EventKind), len(self._rows)), bool)
        is_kind_KN[EventKind.IMPRESSIONS] = ~is_behaviour
        is_kind_KN[EventKind.CLICKS] = self._events.labels.take(self._rows) == 1
        is_kind_KN[EventKind.BEHAVIOUR] = is_behaviour
        in_pair_order_KN = is_kind_KN.take(self._pair_order, axis=1)
        next_in_time_order = _flags_before(is_kind_KN)
        _, indexes = is_kind_KN.nonzero()
        numbers_KN = next_in_time_order.take(self._pair_order, axis=1)
        return _EventsByKind(
            times=self._events.times.take(self._rows.take(indexes)),
            next_in_time_order=next_in_time_order,
            next_in_pair_order=_flags_before(in_pair_order_KN),
            numbers_in_pair_order=numbers_KN[in_pair_order_KN],
        )

    # Finding a user's and a pair's events.

    def _history_starts(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns each user's first row. The user −1 gets their stop, and so an empty history."""
        return np.where(users < 0, stops, self._events.user_offsets.take(users))

    def _pair_keys(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns one number for each pair, which is −1 if the store lacks its user or its item."""
        keys = users.astype(np.int64) * self._events.item_count + items
        keys[(users < 0) | (items < 0)] = -1
        return keys

    def _pair_spans(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the span, in pair order, of each pair's events that lie before its stop."""
        index = self._pair_index
        keys = self._pair_keys(users, items)
        pairs = index.keys.searchsorted(keys)
        has_events = index.keys.take(pairs) == keys
        start = index.starts.take(pairs)
        end = index.starts.take(pairs + has_events)  # Without events, this is the start again.
        # Most pairs have one event or none, so only the others are searched.
        stop = start + (has_events & (self._first_row_by_pair.take(pairs) < stops))
        (several,) = (end - start > 1).nonzero()
        if len(several):
            stop[several] = first_not_below(
                self._rows_in_pair_order, stop[several], end[several], stops[several]
            )
        return start, stop

    @locked_cached_property
    def _rows(self) -> np.ndarray:
        """These are the store's rows of all the users' events, in time order."""
        offsets = self._events.user_offsets
        return ranges(offsets[self.users], offsets[self.users + 1]).values

    @locked_cached_property
    def _keys(self) -> np.ndarray:
        """These are the keys of the events' pairs, in time order."""
        events = self._events
        return self._pair_keys(events.users.take(self._rows), events.items.take(self._rows))

    @locked_cached_property
    def _pair_order(self) -> np.ndarray:
        """This permutation puts an array that is in time order into pair order."""
        return self._keys.argsort(kind="stable")

    @locked_cached_property
    def _rows_in_pair_order(self) -> np.ndarray:
        return self._rows[self._pair_order]

    @locked_cached_property
    def _pair_index(self) -> _PairIndex:
        keys = np.concatenate([self._keys[self._pair_order], _LAST_KEY])
        (starts,) = changes(keys).nonzero()
        return _PairIndex(keys[starts], starts)

    @locked_cached_property
    def _first_row_by_pair(self) -> np.ndarray:
        """These are the rows of the pairs' first events. The sentinel's lies after every stop."""
        first_rows = self._rows_in_pair_order[self._pair_index.starts[:-1]]
        return np.concatenate([first_rows, [self._events.event_count]])

    @locked_cached_property
    def _sorted_first_rows(self) -> np.ndarray:
        """These are the rows at which a user has an item for the first time, in time order."""
        return np.sort(self._first_row_by_pair[:-1])

    @locked_cached_property
    def _positives_before(self) -> np.ndarray:
        """This is the running sum of the labels in pair order, which starts at 0."""
        return np.r_[0, np.cumsum(self._events.labels.take(self._rows_in_pair_order))]

    @locked_cached_property
    def _positive_rows(self) -> np.ndarray:
        """These are the rows of the positive examples, after a −1 that stands for none."""
        return np.r_[-1, self._rows[self._events.labels.take(self._rows) == 1]]

    @locked_cached_property
    def _basket_numbers(self) -> np.ndarray:
        """These number each event's basket, in time order. They rise by 1 at each new timestamp."""
        return np.cumsum(np.diff(self._events.times.take(self._rows), prepend=0) != 0)
