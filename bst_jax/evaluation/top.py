"""Each user's best items, by any ranker."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.histories import EventHistories, Spans
from bst_jax.data.counting.latest import Latest, latest_of
from bst_jax.data.derived.interface import Located
from bst_jax.data.derived.repeats import Repeats

MOMENT = 10**6  # Items are ranked for this many microseconds after a user's latest event.
_MOST_SCORES = 2**26  # that are held at once
_GROUP = 128


class SeenItems(NamedTuple):
    """The distinct items of the catalogue that some users have had, as pairs."""

    owners: np.ndarray  # places in the batch of users
    columns: np.ndarray  # places in the catalogue
    pairs: tuple[np.ndarray, np.ndarray, np.ndarray]  # what the methods of `Repeats` take


@dataclass(frozen=True)
class UserBatch:
    """The users to rank for, with their pasts in the store of `histories`."""

    histories: EventHistories
    columns: np.ndarray  # the place in the catalogue of each of that store's items, or −1
    users: np.ndarray  # −1 for a user without events
    stops: np.ndarray
    times: np.ndarray
    codes: dict[str, np.ndarray]  # of the users' own fields
    everyone: Located  # the catalogue's items, in the log of all users' events

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, part: slice | np.ndarray) -> "UserBatch":
        own = {name: getattr(self, name)[part] for name in ("users", "stops", "times")}
        return replace(self, **own, codes={field: x[part] for field, x in self.codes.items()})

    @cached_property
    def spans(self) -> Spans:
        return self.histories.spans_until(self.users, self.stops)

    @cached_property
    def repeats(self) -> Repeats:
        return Repeats(self.histories.store, self.users)

    @cached_property
    def seen(self) -> SeenItems:
        owners, items = self.repeats.distinct(self.users, self.stops)
        owners, items = (x[self.columns[items] >= 0] for x in (owners, items))
        return SeenItems(
            owners, self.columns[items], (self.users[owners], items, self.stops[owners])
        )

    @cached_property
    def latest(self) -> Latest:
        return latest_of(self.histories.store, self.users, self.stops, self.histories.in_file_order)

    def with_pending(self) -> "UserBatch":
        """The same users with all their events, also those whose label is not yet known."""
        return replace(self, stops=self.histories.pasts["all_offsets"].take(self.users + 1))

    def barred(self, exclude_seen: bool) -> tuple[np.ndarray, np.ndarray]:
        none = np.zeros(0, np.int64)
        return (self.seen.owners, self.seen.columns) if exclude_seen else (none, none)


class Top(NamedTuple):
    """[users, k], best first. Where too few items are left, the column is −1."""

    columns: np.ndarray
    scores: np.ndarray


# Pairs of a place in a batch of users and a column, or a mask of users by columns.
Barred = tuple[np.ndarray, np.ndarray] | np.ndarray


class Ranker(Protocol):
    items: int  # in its catalogue
    users_at_once: int

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top: ...


class DenseRanker(ABC):
    """It scores every item for every user."""

    items: int
    users_at_once: int

    @abstractmethod
    def scores(self, users: UserBatch) -> np.ndarray:
        """A new array of [users, items] floats."""

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top:
        scores = self.scores(users)
        scores[barred] = -np.inf
        return highest(scores, k)


def user_chunks(count: int, most: int, items: int) -> list[slice]:
    """Splits `count` users into chunks of at most `most`, or fewer if the catalogue is large."""
    size = min(most, max(_MOST_SCORES // items, 1))
    return list(row_chunks(count, size))


def top_columns(ranker: Ranker, users: UserBatch, k: int, exclude_seen: bool) -> np.ndarray:
    parts = (
        users[stretch] for stretch in user_chunks(len(users), ranker.users_at_once, ranker.items)
    )
    return np.concatenate(
        [ranker.top(part, k, part.barred(exclude_seen)).columns for part in parts]
    )


def highest(scores: np.ndarray, k: int) -> Top:
    """Of equal scores, the earlier column wins.

    The k best lie in the k groups of columns with the highest maxima, so only those are searched.
    """
    users, items = scores.shape
    columns, whole = np.broadcast_to(np.arange(items), scores.shape), items - items % _GROUP
    if whole > k * _GROUP:
        groups = _best(scores[:, :whole].reshape(users, -1, _GROUP).max(2), k)
        inside = groups[..., None] * _GROUP + np.arange(_GROUP)
        columns = np.hstack([inside.reshape(users, -1), columns[:, whole:]])
        scores = np.take_along_axis(scores, columns, 1)
    places = _best(scores, min(k, items))
    places = np.take_along_axis(places, _falling(np.take_along_axis(scores, places, 1)), 1)
    columns, scores = (np.take_along_axis(x, places, 1) for x in (columns, scores))
    return Top(np.where(scores > -np.inf, columns, -1), scores)


def highest_among(columns: np.ndarray, scores: np.ndarray, k: int) -> Top:
    """`highest`, where each user's scores are those of their own `columns`."""
    best, scores = highest(scores, k)
    return Top(np.where(best < 0, -1, np.take_along_axis(columns, best, 1)), scores)


def _falling(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, axis=1, kind="stable")


def _best(scores: np.ndarray, k: int) -> np.ndarray:
    """The places of each row's k highest, in ascending order of place."""
    least = np.partition(scores, -k, axis=1)[:, -k, None]
    picked = scores >= least
    tied = np.flatnonzero(np.count_nonzero(picked, axis=1) > k)
    above, equal = scores[tied] > least[tied], scores[tied] == least[tied]
    picked[tied] = above | (equal & (equal.cumsum(1) <= k - above.sum(1, keepdims=True)))
    return np.flatnonzero(picked).reshape(-1, k) % scores.shape[1]
