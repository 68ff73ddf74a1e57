"""This file measures how the items' popularity has changed over the training period.

A network that is trained on a year of baskets learns the year's mean popularity, and would offer
garden chairs at Christmas. So training adds a *drift* to each logit:

    drift = log(the item's popularity at the basket's time / its popularity at the end of training)

The drift explains what was in fashion at the time. What is left for the network to learn is the
user's taste, under the popularity at the end. Scoring adds nothing, so this costs nothing to serve.
It is a logit adjustment for label shift.

An *era* is one of the spans of the training period that have equally many rows, as far as the
timestamps allow. If those are whole days, an era holds at least a day.
"""

from typing import NamedTuple, Self

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.learned_items import training_events_by_item
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.training_period import era_edges

MAX_ITEMS = 2**16  # Only this many of the most frequent items are followed one by one.
HALF_LIFE = 1 / 32  # An event's weight halves each time this share of all events has followed it.
PRIOR_EVENTS = 1.0  # Each item gets this many further events, so no popularity is 0.


class PopularityDrift(NamedTuple):
    """A `PopularityDrift` holds the drift of every item in every era."""

    edges: np.ndarray  # the times at which one era ends and the next begins
    table: np.ndarray  # [rows, eras]; the last row is that of all the items that are not followed
    # Each item's row of `table`. An item number past its end takes the last entry, so that `none`
    # needs just one.
    rows_by_item: np.ndarray

    @classmethod
    def none(cls) -> Self:
        """Returns a single era, in which no item has a drift."""
        return cls(np.zeros(0, np.int64), np.zeros((1, 1), np.float32), np.zeros(1, np.int32))

    @classmethod
    def in_training(cls, store: EventStore) -> Self:
        """Returns the drifts that the positive training events show."""
        # Rows with equal times give equal edges, and an era between those would be empty.
        edges = np.unique(era_edges(store))
        edges = edges[edges > store.schema.splits["train"].start]
        events_by_item = training_events_by_item(store)
        followed = np.argsort(-events_by_item, kind="stable")[:MAX_ITEMS]
        followed = followed[events_by_item[followed] > 0]
        rows_by_item = np.full(len(events_by_item), len(followed), np.int32)
        rows_by_item[followed] = np.arange(len(followed))

        counts = np.zeros((len(followed) + 1, len(edges) + 1))
        for chunk in row_chunks(len(store.train_rows)):
            rows = store.train_rows[chunk]
            rows = rows[store.labels.take(rows) == 1]
            eras = edges.searchsorted(store.times.take(rows), "right")
            np.add.at(counts, (rows_by_item.take(store.items.take(rows)), eras), 1)
        era_shares = counts.sum(0) / counts.sum()
        counts[-1] = 0  # These items are too rare to have a trend, and only get the prior.

        log_popularity = _log_popularity_after_each_era(counts, era_shares)
        # An era's own events hold the labels, so it takes the popularity at its start. The first
        # era has no earlier one, and takes its own.
        at_start = np.hstack([log_popularity[:, :1], log_popularity[:, :-1]])
        drifts = at_start - log_popularity[:, -1:]
        return cls(edges, drifts.astype(np.float32), rows_by_item)

    def eras(self, times: np.ndarray) -> np.ndarray:
        """Returns the era in which each time lies."""
        return self.edges.searchsorted(times, "right").astype(np.int32)

    def in_all_eras(self, items: np.ndarray) -> np.ndarray:
        """Returns the drifts of some items, as [items, eras]."""
        return self.table[self.rows_by_item.take(items, mode="clip")]

    def in_era(self, items: np.ndarray, eras: np.ndarray) -> np.ndarray:
        """Returns the drift of each item in its era. The two arrays are broadcast together."""
        return self.table[self.rows_by_item.take(items, mode="clip"), eras]


def _log_popularity_after_each_era(counts: np.ndarray, era_shares: np.ndarray) -> np.ndarray:
    """Returns the log of each item's share of the faded events, given [items, eras] counts."""
    faded = counts.copy()
    for era in range(1, counts.shape[1]):
        faded[:, era] += 0.5 ** (era_shares[era] / HALF_LIFE) * faded[:, era - 1]
    faded += PRIOR_EVENTS
    return np.log(faded / faded.sum(0))
