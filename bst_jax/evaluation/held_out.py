"""This module picks the users for whom the catalogue is ranked, and the baskets that they took.

A *basket* is a user's positive events at one timestamp. A user is *returning* if they have an event
before their first basket in a held-out split, and *new* if they have none.
"""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from bst_jax.core.batch import UNKNOWN
from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import StoreItems
from bst_jax.data.draws import shuffled
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.known_order import delayed_times
from bst_jax.evaluation.list_metrics import Truth
from bst_jax.evaluation.top import MICROSECONDS_AFTER_LATEST_EVENT, UserBatch


class HeldOutBaskets:
    """These are the first baskets in a split of a random sample of its users.

    The sample is the same in every run, and a larger sample contains a smaller one. Its returning
    users come first, and are the same however many new users follow them.

    A new user is ranked as an unknown one is served: with an empty history, without an embedding of
    their id, and with the user features of their basket's row. They keep their number in the store,
    so that they can be told apart.

    Args:
        batcher: The batcher of the log.
        split: The split's name.
        max_returning: The largest number of returning users.
        max_new: The largest number of new users.

    Attributes:
        users: The sampled users, each with their history up to the basket.
        times: The time of each of those users' baskets.
        truth: The items in those baskets.
        earlier_events: The number of events that each of those users has before their basket.
        earlier_events_of_all: The same for all the users with a basket in the split, whether
            sampled or not.
    """

    def __init__(self, batcher: Batcher, split: str, max_returning: int, max_new: int = 0) -> None:
        store = batcher.store
        histories = batcher.histories.require_events("It cannot be ranked.")
        baskets = Baskets(batcher, _earliest_positives(store, store.split_rows(split)))
        basket_rows = baskets.rows(np.arange(len(baskets)))
        first_baskets = np.flatnonzero(changes(store.users.take(basket_rows)))

        first_rows = basket_rows[first_baskets]
        all_users = store.users.take(first_rows)
        all_stops = histories.history_stops(first_rows)
        self.earlier_events_of_all = all_stops - histories.pasts.user_offsets.take(all_users)
        returning = _sample(np.flatnonzero(self.earlier_events_of_all > 0), max_returning)
        new = _sample(np.flatnonzero(self.earlier_events_of_all == 0), max_new)
        sampled = np.concatenate([returning, new])

        users = all_users[sampled]
        stops = all_stops[sampled]
        self._rows = first_rows[sampled]
        self.earlier_events = self.earlier_events_of_all[sampled]
        self.times = store.times.take(self._rows)

        # A new user has no latest event to follow, so their list is for the moment that they come.
        shown_at = self.times.copy()
        latest_times = delayed_times(histories.pasts, stops[~self.is_new] - 1)
        shown_at[~self.is_new] = latest_times + MICROSECONDS_AFTER_LATEST_EVENT
        all_items = np.arange(store.item_count)
        self.users = UserBatch(
            histories,
            all_items,  # The catalogue is all of the store's items, in their order.
            users,
            stops,
            shown_at,
            _user_codes(batcher, self._rows, stops, self.is_new),
            StoreItems(store, all_items),
        )

        user_indices, rows = baskets.contents(first_baskets[sampled])
        items = store.items.take(rows)
        repeats = self.users.repeats.count(users[user_indices], items, stops[user_indices])
        self.truth = Truth(user_indices, items, repeats > 0)

    @property
    def is_new(self) -> np.ndarray:
        """This is True for each sampled user who has no earlier event."""
        return self.earlier_events == 0

    @property
    def returning(self) -> int:
        """This is the number of returning users in the split, whether sampled or not."""
        return int(np.count_nonzero(self.earlier_events_of_all))

    def where(self, mask: np.ndarray) -> Self:
        """Returns the baskets of the sampled users at which the mask is True."""
        part = copy.copy(self)
        part.users = self.users[mask]
        part.times = self.times[mask]
        part.truth = self.truth.of_users(mask)
        part.earlier_events = self.earlier_events[mask]
        part._rows = self._rows[mask]
        return part

    def users_as_coded_by(self, batcher: Batcher, indices: np.ndarray) -> UserBatch:
        """Returns some of the users, with the codes that a batcher of the same rows has now."""
        users = self.users[indices]
        return replace(
            users,
            histories=batcher.histories.require_events("It cannot be ranked."),
            codes=_user_codes(batcher, self._rows[indices], users.stops, self.is_new[indices]),
            everyone=StoreItems(batcher.store, users.everyone.items),
        )


def _sample(candidates: np.ndarray, max_count: int) -> np.ndarray:
    """Returns a fixed random sample of the candidates, in their order."""
    draws = shuffled(np.arange(min(max_count, len(candidates))), len(candidates), "users")
    return candidates[np.sort(draws)]


def _user_codes(
    batcher: Batcher, basket_rows: np.ndarray, stops: np.ndarray, is_new: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the codes of the users' ids and features.

    A returning user's are those of their latest event. The row before a new user's stop belongs to
    another user, so a new user's features are those of their basket.
    """
    latest_events = stops[~is_new] - 1
    codes = {}
    for field in batcher.fields.user:
        codes[field] = batcher.store.target_codes(field, basket_rows)
        codes[field][~is_new] = batcher.histories.pasts.target_codes(field, latest_events)
    codes["user"][is_new] = UNKNOWN
    return codes


def _earliest_positives(store: EventStore, rows: np.ndarray) -> np.ndarray:
    """Returns each user's positive rows of their earliest timestamp, within each chunk of rows.

    These hold every user's first basket. A user who spans two chunks gets a later basket as well.
    """
    earliest = []
    for chunk in row_chunks(len(rows)):
        positives = rows[chunk][store.labels.take(rows[chunk]) == 1]
        times = store.times.take(positives)
        starts_user = changes(store.users.take(positives))
        user_first_times = times[starts_user][starts_user.cumsum() - 1]
        earliest.append(positives[times == user_first_times])
    return np.concatenate(earliest)
