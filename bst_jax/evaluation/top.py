"""Each user's best items, by any ranker."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from bst_jax.data.batches.histories import EventHistories, Spans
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


class Ranker(Protocol):
    items: int  # in its catalogue
    users_at_once: int

    def scores(self, users: UserBatch) -> np.ndarray:
        """A new array of [users, items] floats."""


class Top(NamedTuple):
    """[users, k], best first. Where too few items are left, the column is −1."""

    columns: np.ndarray
    scores: np.ndarray


def top_items(ranker: Ranker, users: UserBatch, k: int, exclude_seen: bool) -> Iterator[Top]:
    """For a stretch of the users at a time."""
    size = min(ranker.users_at_once, max(_MOST_SCORES // ranker.items, 1))
    for start in range(0, len(users), size):
        part = users[start : start + size]
        scores = ranker.scores(part)
        if exclude_seen:
            scores[part.seen.owners, part.seen.columns] = -np.inf
        yield highest(scores, k)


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
