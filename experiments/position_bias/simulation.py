"""This module makes logs with real tastes and simulated attention, from RankLens's lists of films.

RankLens showed its lists shuffled, so its likes do not depend on any ranker. Here a simulated *old
ranker* sorts each list, and a like becomes a click only if the user notices its position. The likes
stay known, so the true worth of any order can be computed.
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
JUDGED_SHARE = 0.2  # This share of the users is kept out of the log, to judge the model.


class Lists(NamedTuple):
    """`Lists` are displayed lists of films, with what their users liked.

    Each array has a row for each list, in the order of time, and a column for each position.
    """

    requests: np.ndarray
    users: np.ndarray
    items: np.ndarray
    categories: np.ndarray
    popularities: np.ndarray
    ratings: np.ndarray
    likes: np.ndarray

    def select(self, chosen: np.ndarray) -> "Lists":
        """Returns the lists that a mask or an array of indices picks."""
        return Lists(*(array[chosen] for array in self))

    def sorted_by(self, scores: np.ndarray) -> "Lists":
        """Returns the same lists, each sorted from its highest score to its lowest."""
        order = np.argsort(-scores, axis=1, kind="stable")
        return Lists(*(np.take_along_axis(array, order, 1) for array in self))

    def table(self, labels: np.ndarray) -> pa.Table:
        """Returns the lists as an impression log with these labels."""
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
    """A `Site` is a simulated service: an old ranker, and how its users' attention falls."""

    old_score: Callable[[Lists], np.ndarray]
    film_noise: float  # the standard deviation of noise that is drawn once for each film
    row_noise: float  # the standard deviation of noise that is drawn anew in each list
    attention_at: Callable[[np.ndarray], np.ndarray]  # It takes positions, of which the top is 1.

    @property
    def attention(self) -> np.ndarray:
        """This is the chance that a user notices each position."""
        return self.attention_at(np.arange(1.0, LIST_LENGTH + 1))


def by_popularity(lists: Lists) -> np.ndarray:
    """Returns the scores of an old ranker that prefers popular films."""
    return 0.7 * np.log1p(lists.popularities)


def by_rating(lists: Lists) -> np.ndarray:
    """Returns the scores of an old ranker that prefers films with a high mean rating."""
    return 2 * lists.ratings


def by_like_rate(lists: Lists) -> np.ndarray:
    """Returns the scores of a strong old ranker, which knows how often each film is liked."""
    likes = np.bincount(lists.items.ravel(), lists.likes.ravel())
    impressions = np.bincount(lists.items.ravel())
    smoothed_rates = (likes + 1) / (impressions + 5)
    return 2 * np.log(smoothed_rates)[lists.items]


def by_personal_taste(lists: Lists) -> np.ndarray:
    """Returns the scores of an old ranker that knows something of each user's taste.

    The log does not show what it knows. That breaks an assumption of the estimate, on purpose.
    """
    return by_popularity(lists) + 0.25 * lists.likes


SITES = {
    "popular": Site(by_popularity, 1.0, 0.5, lambda position: 1 / position),
    "rated": Site(by_rating, 0.5, 0.5, lambda position: position**-0.5),
    "strong": Site(by_like_rate, 0.3, 0.3, lambda position: 1 / np.log2(1 + position)),
    "scrolling": Site(by_popularity, 1.0, 0.5, lambda position: 0.87 ** (position - 1)),
    "fold": Site(by_rating, 1.0, 1.0, lambda position: np.where(position <= 6, 1, 0.2)),
    "personal": Site(by_personal_taste, 1.0, 0.5, lambda position: 1 / position),
    "no_bias": Site(by_popularity, 1.0, 0.5, np.ones_like),
    "fixed": Site(by_popularity, 1.0, 0.0, lambda position: 1 / position),
}


class Simulated(NamedTuple):
    """`Simulated` holds a site's lists in the old order, and their clicks, split by user."""

    logged: Lists  # The run trains on these.
    logged_clicks: np.ndarray
    judged: Lists  # These are of other users, on whom the model is judged.
    judged_clicks: np.ndarray


def read_lists(folder: Path) -> Lists:
    """Reads RankLens from a folder with impressions.parquet and items.parquet."""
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
    """Sorts the lists as the site would, draws the clicks, and sets the judged users aside."""
    rng = np.random.default_rng(seed)
    film_noise = site.film_noise * rng.normal(size=lists.items.max() + 1)[lists.items]
    row_noise = site.row_noise * rng.normal(size=lists.items.shape)
    lists = lists.sorted_by(site.old_score(lists) + film_noise + row_noise)

    is_noticed = rng.random(lists.likes.shape) < site.attention
    clicks = lists.likes * is_noticed

    user_is_judged = rng.random(lists.users.max() + 1) < JUDGED_SHARE
    is_judged = user_is_judged[lists.users[:, 0]]
    return Simulated(
        lists.select(~is_judged), clicks[~is_judged], lists.select(is_judged), clicks[is_judged]
    )
