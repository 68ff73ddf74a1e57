"""These functions list the latest positive events of some users, with the age of each.

An age is counted in baskets here: the events of a user's latest basket have the age 0, those of the
basket before it the age 1, and so on.

A *basket* is one user's positive events at one timestamp. The *store* is the prepared log, with one
row for each event, sorted by user and time. *Behaviour* is events, such as views, that only enter
histories and are never scored.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.data.draws import ranges
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.known_order import in_known_order

MAX_EVENTS_PER_HISTORY = 256


class LatestEvents(NamedTuple):
    """This holds the events of several histories in flat arrays, each history oldest first."""

    history_ids: np.ndarray  # the index of the history that each event belongs to, ascending
    items: np.ndarray  # the item's index among all the store's items
    ages: np.ndarray  # in baskets


def latest_events(
    store: EventStore, users: np.ndarray, stops: np.ndarray, in_file_order: bool
) -> LatestEvents:
    """Returns each user's latest positive events before a stop. Behaviour counts as positive.

    Args:
        store: The log.
        users: The user of each history. −1 stands for a user without events.
        stops: The first row that each history must not include. It is a row of
            `in_known_order(store)`, which sorts a user's events by when they became known.
        in_file_order: Whether each event is a basket by itself, whatever its timestamp.
    """
    store = in_known_order(store)
    starts = np.where(users < 0, stops, store.user_offsets.take(users))
    if store.labelled:
        # Count among the positive rows, and then map back to the rows of the store.
        starts = store.positive_rows.searchsorted(starts)
        stops = store.positive_rows.searchsorted(stops)
    history_ids, rows = ranges(np.maximum(starts, stops - MAX_EVENTS_PER_HISTORY), stops)
    if store.labelled:
        rows = store.positive_rows.take(rows)

    basket_keys = rows if in_file_order else store.times.take(rows)
    baskets = changes(history_ids, basket_keys).cumsum()
    return LatestEvents(history_ids, store.items.take(rows), basket_ages(history_ids, baskets))


def basket_ages(history_ids: np.ndarray, baskets: np.ndarray) -> np.ndarray:
    """Returns how many baskets each event lies before the latest basket of its history.

    Both arrays ascend. The histories [0, 0, 0, 1] and baskets [1, 2, 2, 3] give [1, 0, 0, 0].
    """
    last_events = history_ids.searchsorted(history_ids, "right") - 1
    return baskets[last_events] - baskets
