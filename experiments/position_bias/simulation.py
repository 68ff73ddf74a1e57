"""Logs with real tastes and simulated attention, made from RankLens's shuffled lists.

An old ranker sorts each list, and a like becomes a click only if the user notices its position.
The likes themselves stay known, so the true worth of any order can be computed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

LIST_LENGTH = 24
START = 1_637_000_000  # seconds since 1970
SECONDS_APART = 300  # The real lists all lie within 20 minutes, too close for live counts.
JUDGED_SHARE = 0.2  # of the users, who are kept out of the log


class Lists(NamedTuple):
    """Each array has a row for each list, in time's order, and a column for each position."""

    requests: np.ndarray
    users: np.ndarray
    items: np.ndarray
    categories: np.ndarray
    popularities: np.ndarray
    ratings: np.ndarray
    likes: np.ndarray

    def where(self, chosen: np.ndarray) -> "Lists":
        return Lists(*(array[chosen] for array in self))

    def sorted_by(self, scores: np.ndarray) -> "Lists":
        order = np.argsort(-scores, axis=1, kind="stable")
        return Lists(*(np.take_along_axis(array, order, 1) for array in self))

    def table(self, labels: np.ndarray) -> pa.Table:
        """The lists as an impression log with these labels."""
        columns = {
            "request_id": self.requests,
            "user_id": self.users,
            "item_id": self.items,
            "category": self.categories,
            "timestamp": START + SECONDS_APART * self.requests,
            "position": np.broadcast_to(np.arange(1, LIST_LENGTH + 1), labels.shape),
            "label": labels.astype(np.int8),
        }
        return pa.table({name: array.ravel() for name, array in columns.items()})


@dataclass(frozen=True)
class Site:
    """An old ranker, and how its users' attention falls."""

    old_score: Callable[[Lists], np.ndarray]
    film_noise: float  # the deviation of a draw that is added to all of a film's scores
    row_noise: float  # and of one that is new in each list
    attention_at: Callable[[np.ndarray], np.ndarray]

    @property
    def attention(self) -> np.ndarray:
        return self.attention_at(np.arange(1.0, LIST_LENGTH + 1))


def by_popularity(lists: Lists) -> np.ndarray:
    return 0.7 * np.log1p(lists.popularities)


def by_rating(lists: Lists) -> np.ndarray:
    return 2 * lists.ratings


def by_like_rate(lists: Lists) -> np.ndarray:
    """A strong old ranker, which knows the share of the users who like each film."""
    likes = np.bincount(lists.items.ravel(), lists.likes.ravel())
    rows = np.bincount(lists.items.ravel())
    return 2 * np.log((likes + 1) / (rows + 5))[lists.items]


def by_own_likes(lists: Lists) -> np.ndarray:
    """An old ranker that knows something of each user's taste which the log does not show.

    That breaks an assumption of the estimate, on purpose.
    """
    return by_popularity(lists) + 0.25 * lists.likes


SITES = {
    "popular": Site(by_popularity, 1.0, 0.5, lambda position: 1 / position),
    "rated": Site(by_rating, 0.5, 0.5, lambda position: position**-0.5),
    "strong": Site(by_like_rate, 0.3, 0.3, lambda position: 1 / np.log2(1 + position)),
    "scrolling": Site(by_popularity, 1.0, 0.5, lambda position: 0.87 ** (position - 1)),
    "fold": Site(by_rating, 1.0, 1.0, lambda position: np.where(position <= 6, 1, 0.2)),
    "personal": Site(by_own_likes, 1.0, 0.5, lambda position: 1 / position),
    "no_bias": Site(by_popularity, 1.0, 0.5, np.ones_like),
    "fixed": Site(by_popularity, 1.0, 0.0, lambda position: 1 / position),
}


class Simulated(NamedTuple):
    """The lists in the old order with their clicks, for the log's users and for the others."""

    logged: Lists
    logged_clicks: np.ndarray
    judged: Lists
    judged_clicks: np.ndarray


def read_lists(folder: Path) -> Lists:
    db = duckdb.connect()
    for name in ("impressions", "items"):
        db.read_parquet(str(folder / f"{name}.parquet")).create_view(name)
    columns = db.sql("""
        SELECT request_id, user_id, item_id, impressions.category, coalesce(popularity, 0),
            coalesce(vote_avg, 6), label
        FROM impressions LEFT JOIN items USING (item_id) ORDER BY request_id, position
    """).fetchnumpy()
    return Lists(*(np.asarray(column).reshape(-1, LIST_LENGTH) for column in columns.values()))


def simulate(lists: Lists, site: Site, seed: int) -> Simulated:
    rng = np.random.default_rng(seed)
    film_noise = site.film_noise * rng.normal(size=lists.items.max() + 1)[lists.items]
    row_noise = site.row_noise * rng.normal(size=lists.items.shape)
    lists = lists.sorted_by(site.old_score(lists) + film_noise + row_noise)
    clicks = lists.likes * (rng.random(lists.likes.shape) < site.attention)
    is_judged = (rng.random(lists.users.max() + 1) < JUDGED_SHARE)[lists.users[:, 0]]
    return Simulated(
        lists.where(~is_judged), clicks[~is_judged], lists.where(is_judged), clicks[is_judged]
    )
