"""What users had before, over their whole past."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bst_jax.core.batch import REPEATS
from bst_jax.core.clock import seconds_apart
from bst_jax.core.threads import once
from bst_jax.data.derived.interface import Pairs
from bst_jax.data.draws import first_not_below, ranges
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.pasts import pasts_of

LATEST = (1, 2, 3)  # The events with an item whose age is told, counted from the latest.
# Pasts of more events are sorted once for a store, and the others for each batch. The longest come
# first, until they hold MOST_KEPT events, at up to 150 bytes each.
LONG_PAST, MOST_KEPT = 1024, 2**23
MOST_SECONDS = 2**31 - 2  # of an age
DESCRIBED = 6 + len(LATEST)  # The columns of `Repeats.describe`.
_SECONDS = 4  # its column of seconds
_NEVER = -(2**30)  # A term that makes its sum negative, which is then cut to 0.


class Repeats:
    """The events of some users, by item. A past ends at a `stop`: the first row that it lacks.

    Users and items are numbers in the store. −1 stands for one that it lacks. Rows and stops are
    places in `pasts_of(store)`.
    """

    def __init__(self, store: EventStore, users: np.ndarray) -> None:
        store = pasts_of(store)
        if store not in _long_pasts:
            _long_pasts[store] = _Pasts(store, _users_with_long_pasts(store))
        self._long, users = _long_pasts[store], np.unique(users[users >= 0])
        self._short = _Pasts(store, np.setdiff1d(users, self._long.users, assume_unique=True))

    def count(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._ask(_Pasts.count, users, items, stops)

    def count_distinct(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._ask(_Pasts.count_distinct, users, stops)

    def nth_distinct(self, users: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The items at [B] or [B, K] places among each user's, in the order of first having."""
        return self._ask(_Pasts.nth_distinct, users, places)

    def distinct(self, users: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each past's distinct items, as (the place in `users`, the item)."""
        owners, places = ranges(np.zeros_like(stops), self.count_distinct(users, stops))
        return owners, self.nth_distinct(users[owners], places)

    def first_rows(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Each user's first event with the item. Where there is none, it lies after every stop."""
        return self._ask(_Pasts.first_rows, users, items)

    def positives(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For items that the user had: the number of positive events, and the latest row."""
        counts, rows = self._ask(_Pasts.positives, users, items, stops).T
        return counts, rows

    def describe(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """[B, 9] whole numbers, which are all 0 for an item that the user never had.

        They are the item's events and its positive ones, the user's events and instants, the
        seconds from the item's latest event to the user's, and how many instants back the item's
        first event and its LATEST ones lie. The user's latest instant is 1 back.
        """
        return self._ask(_Pasts.describe, users, items, stops)

    def by_kind(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """[B, 3, 5] whole numbers about the examples, the positive ones and the behaviour.

        They are the user's count and the latest one's age, the same with this item, and how many
        events of that kind back the latter lies. An age is 1 + whole seconds, or 0 for no event.
        """
        return self._ask(_Pasts.by_kind, users, items, stops, times)

    def latest_positives(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The row of each past's latest positive example, or −1 if it has none."""
        return self._ask(_Pasts.latest_positives, users, stops)

    def _ask(self, method: Callable, users: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        long = np.isin(users, self._long.users)
        if long.all() and len(users):
            return method(self._long, users, *columns)
        if not long.any():
            return method(self._short, users, *columns)
        of_short = method(self._short, *(x[~long] for x in (users, *columns)))
        answers = np.empty((len(users), *of_short.shape[1:]), of_short.dtype)
        answers[~long] = of_short
        answers[long] = method(self._long, *(x[long] for x in (users, *columns)))
        return answers


class RepeatCounts:
    """The `PairFeature` of `Repeats.describe`."""

    field = REPEATS

    def values(self, pairs: Pairs) -> np.ndarray:
        store, items = pairs.own
        return Repeats(store, pairs.users).describe(pairs.users, items, pairs.stops)

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        return {"kind": self.field}


class _Pasts:
    """Answers `Repeats` for these ascending users, whose events it sorts when first asked."""

    def __init__(self, store: EventStore, users: np.ndarray) -> None:
        # It holds no store, or the store could never leave `_long_pasts`.
        names = ("all_offsets", "user", "item", "item_codes", "time", "label")
        self._store, self.users = {name: store[name] for name in names}, users
        self._behaviour = store.arrays.get("behaviour")

    def count(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        start, stop = self._span(users, items, stops)
        return stop - start

    def count_distinct(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        first = np.where(users < 0, stops, self._store["all_offsets"].take(users))
        return self._firsts.searchsorted(stops) - self._firsts.searchsorted(first)

    def nth_distinct(self, users: np.ndarray, places: np.ndarray) -> np.ndarray:
        start = self._firsts.searchsorted(self._store["all_offsets"].take(users))
        return self._store["item"].take(self._firsts[(start + places.T).T])

    def first_rows(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        keys = self._keys_of(users, items)
        places = self._pairs[0].searchsorted(keys)
        return self._first_rows.take(np.where(self._pairs[0].take(places) == keys, places, -1))

    def positives(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        start, stop = self._span(users, items, stops)
        return np.c_[self._positives[stop] - self._positives[start], self._by_pair[stop - 1]]

    def describe(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if not len(self._rows):
            return np.zeros((len(items), DESCRIBED), np.int32)
        start, stop = self._span(users, items, stops)
        # Each column is a term of the item's latest event plus one of the past, which pairs share.
        firsts = np.flatnonzero(changes(users, stops))
        described = self._event_terms.take(stop * (stop > start), axis=0)
        described += self._past_terms(users[firsts], stops[firsts]).repeat(
            np.diff(firsts, append=len(users)), axis=0
        )
        described[:, _SECONDS] = seconds_apart(described[:, _SECONDS]) * (stop > start)
        return np.maximum(described, 0, out=described)

    def _past_terms(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        first_rows = self._store["all_offsets"].take(users)
        first, last = (
            self._instants.take(self._rows.searchsorted(rows), mode="clip")
            for rows in (first_rows, stops - 1)
        )
        terms = np.zeros((len(users), DESCRIBED), np.int32)
        terms[:, 2], terms[:, 3] = (stops - first_rows) * (users >= 0), last + 1 - first
        terms[:, _SECONDS] = self._store["time"].take(stops - 1, mode="clip") // 10**6
        terms[:, _SECONDS + 1 :] = last[:, None] + 1
        return terms

    @once
    def _event_terms(self) -> np.ndarray:
        """A row for no event, and then one for each of `_by_pair`."""
        places, edges = np.arange(len(self._rows)), self._pairs[1]
        starts, instants = edges[:-1].repeat(np.diff(edges)), self._instants[self._order]
        terms = np.zeros((1 + len(places), DESCRIBED), np.int32)
        terms[0], own = _NEVER, terms[1:]
        own[:, 0], own[:, 1] = places + 1 - starts, self._positives[1:] - self._positives[starts]
        own[:, _SECONDS] = -(self._store["time"].take(self._by_pair) // 10**6)
        own[:, _SECONDS + 1] = -instants[starts]
        for column, back in enumerate(LATEST, _SECONDS + 2):
            earlier = places + 1 - back
            own[:, column] = np.where(
                earlier < starts, _NEVER, -instants.take(earlier, mode="clip")
            )
        return terms

    def by_kind(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        found = np.zeros((len(items), 3, 5), np.int32)
        start, stop = self._span(users, items, stops)
        had = np.flatnonzero(stop > start)
        # The rows of a request share what does not depend on their items.
        new = changes(users, stops, times)
        shared, users, stops, times = new.cumsum() - 1, users[new], stops[new], times[new]
        first_rows = np.where(users < 0, stops, self._store["all_offsets"].take(users))
        first, end = self._rows.searchsorted(first_rows), self._rows.searchsorted(stops)
        of_users = np.zeros((len(users), 3, 2), np.int32)
        for number, kind in enumerate(self._kinds):
            if not len(kind.times):
                continue
            before, last = kind.before[first], kind.before[end]
            age = ages(times, kind.times.take(last - 1))
            of_users[:, number] = np.c_[last - before, np.where(last > before, age, 0)]
            low, high = kind.before_pair[start[had]], kind.before_pair[stop[had]]
            own, latest = had[high > low], kind.by_pair[high[high > low] - 1]
            age = ages(times[shared[own]], kind.times[latest])
            found[own, number, 2:] = np.c_[
                (high - low)[high > low], age, last[shared[own]] - latest
            ]
        found[..., :2] = of_users[shared]
        return found

    def latest_positives(self, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        latest = self._positive_rows[self._positive_rows.searchsorted(stops) - 1]
        is_own = (users >= 0) & (latest >= self._store["all_offsets"].take(users))
        return np.where(is_own, latest, -1)

    def _keys_of(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        keys = users.astype(np.int64) * len(self._store["item_codes"]) + items
        keys[(users | items) < 0] = -1
        return keys

    def _keys_at(self, rows: np.ndarray) -> np.ndarray:
        return self._keys_of(self._store["user"].take(rows), self._store["item"].take(rows))

    def _span(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        keys = self._keys_of(users, items)
        pairs, edges = self._pairs
        places = pairs.searchsorted(keys)
        start, end = edges.take(places), edges.take(places + (pairs.take(places) == keys))
        # Most pairs have one event or none, so only the others are searched.
        several = np.flatnonzero(end - start > 1)
        stop = start + ((end > start) & (self._first_rows.take(places) < stops))
        stop[several] = first_not_below(self._by_pair, stop[several], end[several], stops[several])
        return start, stop

    @once
    def _rows(self) -> np.ndarray:
        offsets = self._store["all_offsets"]
        return ranges(offsets[self.users], offsets[self.users + 1])[1]

    @once
    def _order(self) -> np.ndarray:
        return np.argsort(self._keys_at(self._rows), kind="stable")

    @once
    def _by_pair(self) -> np.ndarray:
        return self._rows[self._order]

    @once
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's key and its start in `_by_pair`, and then a key past all, and the end."""
        keys = self._keys_at(self._by_pair)
        starts = np.flatnonzero(changes(keys))
        return np.append(keys[starts], np.iinfo(np.int64).max), np.append(starts, len(keys))

    @once
    def _first_rows(self) -> np.ndarray:
        return np.append(self._by_pair[self._pairs[1][:-1]], len(self._store["item"]))

    @once
    def _firsts(self) -> np.ndarray:
        return np.sort(self._first_rows[:-1])

    @once
    def _positives(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self._store["label"].take(self._by_pair))]

    @once
    def _positive_rows(self) -> np.ndarray:
        """They follow a −1, which stands for none."""
        return np.r_[-1, self._rows[self._store["label"].take(self._rows) == 1]]

    @once
    def _kinds(self) -> list["_Kind"]:
        rows, kinds = self._rows, []
        other = np.zeros(len(rows), bool) if self._behaviour is None else self._behaviour.take(rows)
        for chosen in (~other, self._store["label"].take(rows) == 1, other):
            before, in_pairs = np.r_[0, chosen.cumsum()], chosen[self._order]
            times, by_pair = self._store["time"].take(rows[chosen]), before[self._order[in_pairs]]
            kinds.append(_Kind(times, before, np.r_[0, in_pairs.cumsum()], by_pair))
        return kinds

    @once
    def _instants(self) -> np.ndarray:
        return np.cumsum(np.diff(self._store["time"].take(self._rows), prepend=0) != 0)


class _Kind(NamedTuple):
    """Some of the events of `_Pasts`, numbered in the order of user and time."""

    times: np.ndarray
    before: np.ndarray  # how many lie before each place of `_rows`
    before_pair: np.ndarray  # and of `_by_pair`
    by_pair: np.ndarray  # their numbers, in the order of user and item


def ages(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    return 1 + np.minimum((now - then) // 10**6, MOST_SECONDS)


_long_pasts: WeakKeyDictionary[EventStore, _Pasts] = WeakKeyDictionary()


def _users_with_long_pasts(store: EventStore) -> np.ndarray:
    sizes = np.diff(store["all_offsets"])
    users = np.flatnonzero(sizes > LONG_PAST)
    users = users[np.argsort(-sizes[users], kind="stable")]
    return np.sort(users[np.cumsum(sizes[users]) - sizes[users] < MOST_KEPT])


def repeat_share(store: EventStore, users: int = 10_000) -> float:
    """The share of positive training events whose user had the item before, on some users."""
    count, offsets = len(store["all_offsets"]) - 1, store["all_offsets"]
    sample = np.arange(0, count, count // users + 1)
    owners, rows = ranges(offsets[sample], offsets[sample + 1])
    kept = (store["split"].take(rows) == 0) & (store["label"].take(rows) == 1)
    owners, rows = sample[owners[kept]], rows[kept]
    stops = first_not_below(store["time"], offsets[owners], rows, store["time"].take(rows))
    earlier = _Pasts(store, sample).count(owners, store["item"].take(rows), stops)
    return float(np.count_nonzero(earlier) / max(len(rows), 1))
