"""This module estimates how likely a user is to notice an item at each display position.

That chance is called the attention here, and elsewhere the examination propensity. It has nothing
to do with the Transformer's attention. The click lift in `click_lift.py` rests on it.

An item is familiar to a user who has clicked or viewed it before. They find such an item almost
wherever it is shown. One curve of attention by position for all rows would wrongly credit a ranker
for moving familiar items up, so these get a separate curve if there are enough of them.

A *request* is the list of items that a user was shown at one time. The *click lift* is the
estimated change in clicks if each request had been shown in another order.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.core.count_columns import EventKind, UserCountColumn
from bst_jax.data.batches.histories import Histories
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.store.list_layout import Impressions, detect_layout
from bst_jax.data.store.position_fit import FittedBias, fit_position_bias
from bst_jax.data.store.positions import impressions_at, sampled_rows
from bst_jax.data.store.schema import Schema

_ROWS_PER_CHUNK = 2**16


@dataclass(frozen=True)
class PositionAttention:
    """`PositionAttention` holds a log's curves of the attention by position."""

    new: FittedBias  # for the items that are new to their user
    familiar: FittedBias | None  # None if there are too few familiar items, which then count as new
    doubt: str  # why no click lift can be estimated, or "" if it can

    @classmethod
    def fit(cls, histories: Histories) -> Self | None:
        """Fits the curves to the training rows. Returns None if the log has no usable positions."""
        store = histories.store
        if not store.schema.position_column:
            return None
        rows = sampled_rows(store)
        impressions = impressions_at(store, rows)
        overall = fit_position_bias(impressions)
        if not overall:
            return None
        doubt = _doubt_about_requests(store.schema, impressions)
        is_familiar = are_familiar(histories, rows)
        familiar = fit_position_bias(impressions, is_familiar)
        # The familiar items' curve only has to be precise, and other doubts about it are ignored.
        # Even a plain click rate by position would describe them better than the new items' curve.
        if familiar and familiar.is_precise:
            new = fit_position_bias(impressions, ~is_familiar)
            # One curve stays if the new items alone would be too few for a click lift.
            if new and (overall.doubt or not new.doubt):
                return cls(new, familiar, doubt or new.doubt)
        return cls(overall, None, doubt or overall.doubt)

    def summary(self) -> dict:
        """Returns the entry `position_bias` of a run's metrics."""
        entry = _curve_entry(self.new) | {"falls": self.new.falls, "doubt": self.doubt}
        if self.familiar:
            entry["familiar"] = _curve_entry(self.familiar)
        return entry


def are_familiar(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """Returns whether each row's user had clicked or viewed the row's item before."""
    is_familiar = np.zeros(len(rows), bool)
    if not histories.timed:
        return is_familiar
    for chunk in row_chunks(len(rows), _ROWS_PER_CHUNK):
        with_item = user_counts(histories, rows[chunk])[..., UserCountColumn.EVENTS_WITH_ITEM]
        is_familiar[chunk] = with_item[:, EventKind.CLICKS] + with_item[:, EventKind.BEHAVIOUR] > 0
    return is_familiar


def user_counts(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """Returns the counts of each row's user before it, as [rows, EventKind, UserCountColumn]."""
    store = histories.store
    users = store.users.take(rows)
    items = store.items.take(rows)
    times = store.times.take(rows)
    return Repeats(store, users).by_kind(users, items, histories.history_stops(rows), times)


def _doubt_about_requests(schema: Schema, impressions: Impressions) -> str:
    """Returns why the log's requests cannot be put in another order, or "" if they can."""
    if not schema.tells_order:
        return (
            "This log's positions are repeated or missing within many requests. Give each row of a "
            "request a position of its own."
        )
    if schema.has_requests and detect_layout(impressions).lacks_rows:
        return (
            "Many rows are missing from this log's requests, as when negatives are sampled. Give "
            "every row that was shown."
        )
    return ""


def _curve_entry(fitted: FittedBias) -> dict:
    return {
        "positions": list(fitted.bias.positions),
        "attention": list(fitted.bias.attention),
        "intervals": fitted.intervals().tolist(),
    }
