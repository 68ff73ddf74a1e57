"""This module finds each user's best items in the catalogue, by any ranker.

The catalogue is the items that may be recommended. An item's column is its index in the catalogue,
and so in a [users, items] array of scores. Both measuring and serving rank through this module.

A *store* is a prepared log, sorted by user and time. It has its own numbers for its items, which
`UserBatch.columns` maps to columns. A *seen* item is one that the user has had before.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.histories import EventHistories, Spans
from bst_jax.data.counting.latest import LatestEvents, latest_events
from bst_jax.data.derived.interface import StoreItems
from bst_jax.data.derived.repeats import Repeats

# Items are ranked as if they were shown one second after the user's latest event.
MICROSECONDS_AFTER_LATEST_EVENT = 10**6
_MAX_SCORES_PER_CHUNK = 2**26
_COLUMNS_PER_GROUP = 128  # See `top_k`.


class SeenItems(NamedTuple):
    """These are the distinct catalogue items in some users' histories, as (user, item) pairs."""

    user_indices: np.ndarray  # the index of the pair's user in the `UserBatch`, in ascending order
    columns: np.ndarray  # the index of its item in the catalogue
    # The same pairs as the methods of `Repeats` take them: the store's users, items and stops.
    pairs: tuple[np.ndarray, np.ndarray, np.ndarray]

    def select(self, selection: np.ndarray) -> "SeenItems":
        """Returns some of the pairs."""
        users, items, stops = self.pairs
        pairs = (users[selection], items[selection], stops[selection])
        return SeenItems(self.user_indices[selection], self.columns[selection], pairs)


@dataclass(frozen=True)
class UserBatch:
    """A `UserBatch` holds the users to rank for. Their events are in the store of `histories`."""

    histories: EventHistories
    columns: np.ndarray  # the column of each of that store's items, or −1 if it has none
    users: np.ndarray  # each user's number in that store, or −1 for a user without events
    stops: np.ndarray  # for each user, the first row that their history does not include
    times: np.ndarray  # for each user, the time at which the items would be shown
    codes: dict[str, np.ndarray]  # the embedding rows of the users' ids and features, by field
    everyone: StoreItems  # the catalogue's items, in the log that holds all users' events

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, selection: slice | np.ndarray) -> "UserBatch":
        """Returns a batch of some of the users."""
        return replace(
            self,
            users=self.users[selection],
            stops=self.stops[selection],
            times=self.times[selection],
            codes={field: codes[selection] for field, codes in self.codes.items()},
        )

    @cached_property
    def spans(self) -> Spans:
        """Where each user's history lies in the store."""
        return self.histories.spans_until(self.users, self.stops)

    @cached_property
    def repeats(self) -> Repeats:
        """An index of these users' events by item."""
        return Repeats(self.histories.store, self.users)

    @cached_property
    def seen(self) -> SeenItems:
        """The catalogue items that each user has had."""
        user_indices, items = self.repeats.distinct(self.users, self.stops)
        in_catalogue = self.columns[items] >= 0
        user_indices = user_indices[in_catalogue]
        items = items[in_catalogue]
        pairs = (self.users[user_indices], items, self.stops[user_indices])
        return SeenItems(user_indices, self.columns[items], pairs)

    @cached_property
    def latest(self) -> LatestEvents:
        """Each user's latest positive events."""
        return latest_events(
            self.histories.store, self.users, self.stops, self.histories.in_file_order
        )

    def with_pending(self) -> "UserBatch":
        """Returns the same users with all their events, even those with a label still unknown."""
        return replace(self, stops=self.histories.pasts.user_offsets.take(self.users + 1))

    def barred(self, exclude_seen: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (user index, column) pairs that may not be listed: the seen ones, or none."""
        if exclude_seen:
            return self.seen.user_indices, self.seen.columns
        return np.zeros(0, np.int64), np.zeros(0, np.int64)


class Top(NamedTuple):
    """`Top` holds each user's best k items as two [users, k] arrays, the best item first."""

    columns: np.ndarray  # −1 where too few items are left
    scores: np.ndarray


# `Barred` indexes the entries of a [users, items] array that may not be listed. It is a pair of
# arrays (user indices, columns), or a boolean mask.
Barred = tuple[np.ndarray, np.ndarray] | np.ndarray


class Ranker(Protocol):
    """A `Ranker` is anything that can list each user's best items."""

    items: int  # the number of items in its catalogue
    users_per_call: int  # the largest number of users for one call of `top`

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top:
        """Returns each user's best k items, without the barred ones."""


class Allowed(NamedTuple):
    """`Allowed` says which items some users' lists may hold, with the seen ones set apart."""

    is_hidden: np.ndarray  # [users, items]: True for an item that is seen or barred
    seen: SeenItems  # the seen items that are not barred

    @classmethod
    def of(cls, users: UserBatch, item_count: int, barred: Barred) -> "Allowed":
        """Returns what is left of a catalogue without the barred items."""
        if isinstance(barred, np.ndarray):
            is_hidden = barred.copy()
        else:
            is_hidden = np.zeros((len(users), item_count), bool)
            is_hidden[barred] = True
        seen = users.seen
        allowed_seen = seen.select(~is_hidden[seen.user_indices, seen.columns])
        is_hidden[seen.user_indices, seen.columns] = True
        return cls(is_hidden, allowed_seen)


class Shortlist(NamedTuple):
    """A `Shortlist` holds the few of some users' scores that their lists can be made from."""

    unseen: Top  # the best items that are not hidden
    seen_scores: np.ndarray  # one for each pair of `Allowed.seen`
    asked_scores: np.ndarray  # [users, A], of the columns that were asked for

    def with_seen(self, seen: SeenItems) -> Top:
        """Returns the best of the unseen and the seen items together."""
        user_count, k = self.unseen.columns.shape
        is_contender = self.seen_scores >= self.unseen.scores[seen.user_indices, -1]
        if not is_contender.any():
            return self.unseen
        seen_columns, seen_scores = pad_by_user(
            seen.user_indices[is_contender],
            seen.columns[is_contender],
            self.seen_scores[is_contender],
            user_count,
            min_width=0,
        )
        columns = np.hstack([self.unseen.columns, seen_columns])
        scores = np.hstack([self.unseen.scores, seen_scores])
        by_column = np.argsort(columns, axis=1)  # This lets the earlier of two equal items win.
        return top_k_among(
            np.take_along_axis(columns, by_column, 1), np.take_along_axis(scores, by_column, 1), k
        )


class FullRanker(ABC):
    """A `FullRanker` is a `Ranker` that scores every item for every user, wherever it does so."""

    items: int
    users_per_call: int

    @abstractmethod
    def shortlist(
        self, users: UserBatch, k: int, allowed: Allowed, asked: np.ndarray | None = None
    ) -> Shortlist:
        """Returns each user's best k unseen items, and the scores of some other items.

        `asked` holds columns, as [users, A]. The score of a hidden one, or of −1, means nothing.
        """

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top:
        """Returns each user's best k items, without the barred ones."""
        allowed = Allowed.of(users, self.items, barred)
        return self.shortlist(users, k, allowed).with_seen(allowed.seen)

    def vector_index(self) -> Ranker | None:
        """Returns a ranker by the plain dot product of this one's vectors, if it has vectors.

        That is what a vector index makes of them. The two rankers differ only on the seen items.
        """
        return None


class DenseRanker(FullRanker):
    """A `DenseRanker` is a `FullRanker` that has all the scores on the host."""

    @abstractmethod
    def scores(self, users: UserBatch) -> np.ndarray:
        """Returns a new [users, items] array of floats, which the caller may overwrite."""

    def shortlist(
        self, users: UserBatch, k: int, allowed: Allowed, asked: np.ndarray | None = None
    ) -> Shortlist:
        scores = self.scores(users)
        seen_scores = scores[allowed.seen.user_indices, allowed.seen.columns]
        asked_scores = scores[:, :0] if asked is None else np.take_along_axis(scores, asked, 1)
        np.copyto(scores, -np.inf, where=allowed.is_hidden)
        return Shortlist(top_k(scores, k), seen_scores, asked_scores)

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top:
        scores = self.scores(users)
        scores[barred] = -np.inf
        return top_k(scores, k)


def users_that_fit(item_count: int) -> int:
    """Returns for how many users at a time the host may hold a value for each item."""
    return max(_MAX_SCORES_PER_CHUNK // item_count, 1)


def user_chunks(user_count: int, max_users: int, item_count: int) -> list[slice]:
    """Splits the users into chunks of `max_users`, or smaller ones if the catalogue is large."""
    return list(row_chunks(user_count, min(max_users, users_that_fit(item_count))))


def top_columns(ranker: Ranker, users: UserBatch, k: int, exclude_seen: bool) -> np.ndarray:
    """Returns the columns of the best k items of any number of users, as [users, k]."""
    lists = []
    for chunk in user_chunks(len(users), ranker.users_per_call, ranker.items):
        batch = users[chunk]
        lists.append(ranker.top(batch, k, batch.barred(exclude_seen)).columns)
    return np.concatenate(lists)


def top_columns_with_and_without_seen(
    ranker: Ranker, users: UserBatch, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `top_columns` with the seen items, and without them. A `FullRanker` scores once."""
    if not isinstance(ranker, FullRanker):
        # It may pick its candidates among the items that are allowed, so it has to rank twice.
        return top_columns(ranker, users, k, False), top_columns(ranker, users, k, True)
    with_seen = []
    without_seen = []
    for chunk in user_chunks(len(users), ranker.users_per_call, ranker.items):
        batch = users[chunk]
        allowed = Allowed.of(batch, ranker.items, batch.barred(exclude_seen=False))
        shortlist = ranker.shortlist(batch, k, allowed)
        with_seen.append(shortlist.with_seen(allowed.seen).columns)
        without_seen.append(shortlist.unseen.columns)
    return np.concatenate(with_seen), np.concatenate(without_seen)


def top_k(scores: np.ndarray, k: int) -> Top:
    """Returns the k highest of each row of scores. Of equal scores, the earlier column wins.

    A score of −inf is never listed. To save time in a large catalogue, the columns are cut into
    groups. The k best scores lie in the k groups with the highest maxima, so only those groups are
    searched, together with the columns that are left over at the end.
    """
    user_count, item_count = scores.shape
    columns = np.broadcast_to(np.arange(item_count), scores.shape)
    grouped_count = item_count - item_count % _COLUMNS_PER_GROUP
    if grouped_count > k * _COLUMNS_PER_GROUP:
        group_maxima = scores[:, :grouped_count].reshape(user_count, -1, _COLUMNS_PER_GROUP).max(2)
        best_groups = _indices_of_highest(group_maxima, k)
        group_columns = best_groups[..., None] * _COLUMNS_PER_GROUP + np.arange(_COLUMNS_PER_GROUP)
        columns = np.hstack([group_columns.reshape(user_count, -1), columns[:, grouped_count:]])
        scores = np.take_along_axis(scores, columns, 1)

    indices = _indices_of_highest(scores, min(k, item_count))
    best_first = np.argsort(-np.take_along_axis(scores, indices, 1), axis=1, kind="stable")
    indices = np.take_along_axis(indices, best_first, 1)
    best_columns = np.take_along_axis(columns, indices, 1)
    best_scores = np.take_along_axis(scores, indices, 1)
    return Top(np.where(best_scores > -np.inf, best_columns, -1), best_scores)


def top_k_among(columns: np.ndarray, scores: np.ndarray, k: int) -> Top:
    """Returns the k best of each user's candidates, where `scores[u, i]` is for `columns[u, i]`."""
    indices, best_scores = top_k(scores, k)
    best_columns = np.take_along_axis(columns, indices, 1)
    return Top(np.where(indices < 0, -1, best_columns), best_scores)


def pad_by_user(
    user_indices: np.ndarray,
    columns: np.ndarray,
    scores: np.ndarray,
    user_count: int,
    min_width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Arranges scored pairs, which are sorted by user, in matrices with a row for each user.

    Returns:
        The columns, padded with −1, and the scores, padded with −∞.
    """
    first_pairs = user_indices.searchsorted(np.arange(user_count))
    slots = np.arange(len(user_indices)) - first_pairs.take(user_indices)
    shape = (user_count, max(slots.max(initial=0) + 1, min_width))
    padded_columns = np.full(shape, -1, columns.dtype)
    padded_columns[user_indices, slots] = columns
    padded_scores = np.full(shape, -np.inf, scores.dtype)
    padded_scores[user_indices, slots] = scores
    return padded_columns, padded_scores


def _indices_of_highest(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns the indices of each row's k highest scores, in ascending order of index."""
    thresholds = np.partition(scores, -k, axis=1)[:, -k, None]
    is_picked = scores >= thresholds

    # In a row where several scores equal the threshold, only the first few of them have room.
    tied_rows = np.flatnonzero(np.count_nonzero(is_picked, axis=1) > k)
    is_above = scores[tied_rows] > thresholds[tied_rows]
    is_equal = scores[tied_rows] == thresholds[tied_rows]
    room = k - is_above.sum(1, keepdims=True)
    is_picked[tied_rows] = is_above | (is_equal & (is_equal.cumsum(1) <= room))
    return np.flatnonzero(is_picked).reshape(-1, k) % scores.shape[1]
