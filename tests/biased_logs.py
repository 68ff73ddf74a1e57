"""Simulated logs in which an old ranker put its best items first, and users noticed those most."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.data.store.list_layout import Impressions
from tests.helpers import START

LENGTH = 8
POSITIONS = np.arange(1, LENGTH + 1)


class BiasedLog(NamedTuple):
    """Each array but `appeal` has a row for each request, and a column for each position."""

    appeal: np.ndarray  # by item
    items: np.ndarray
    clicks: np.ndarray

    def impressions(self):
        requests = np.indices(self.items.shape)[0].ravel()
        positions = np.tile(POSITIONS, len(self.items)).astype(np.float32)
        labels = self.clicks.ravel()
        weights = np.ones(len(labels))
        return Impressions(self.items.ravel(), requests, requests, positions, labels, weights)

    def table(self):
        rows = self.impressions()
        columns = {
            "request_id": rows.requests,
            "user_id": rows.requests % 400,
            "item_id": rows.items,
            "timestamp": START + 300 * rows.times,
            "position": rows.positions.astype(int),
            "label": rows.labels,
        }
        return pa.table(columns)

    def true_lift(self, scores, attention):
        """The change in the expected clicks if items with these scores were shown best first."""
        reordered = np.take_along_axis(self.items, np.argsort(-scores[self.items]), 1)
        new, old = (np.sum(self.appeal[items] @ attention) for items in (reordered, self.items))
        return new / old - 1


def biased_log(attention=1 / POSITIONS, requests=4000, row_noise=1.0, seed=0):
    """The old ranker knows half of each item's appeal, and is wrong about it for good."""
    rng = np.random.default_rng(seed)
    quality, mistake = rng.normal(size=(2, 40))
    appeal = 1 / (1 + np.exp(1 - quality))
    items = np.argsort(rng.random((requests, len(appeal))))[:, :LENGTH]
    old_scores = (quality + 2 * mistake)[items] + row_noise * rng.normal(size=items.shape)
    items = np.take_along_axis(items, np.argsort(-old_scores), 1)
    clicks = rng.random(items.shape) < appeal[items] * attention
    return BiasedLog(appeal, items, clicks.astype(np.int8))
