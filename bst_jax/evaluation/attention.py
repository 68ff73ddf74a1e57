"""The attention by position that the estimate of the click lift rests on.

A user finds an item that they have clicked or viewed before almost wherever it is shown. One curve
for all rows would credit an order with moving such items up, so they get a curve of their own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bst_jax.core.batch import EVENTS_WITH_ITEM
from bst_jax.data.batches.histories import Histories
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.store.list_layout import Impressions, layout_of
from bst_jax.data.store.position_fit import FittedBias, fit_position_bias
from bst_jax.data.store.positions import impressions_at, sampled_rows
from bst_jax.data.store.schema import Schema

_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Attention:
    """A log's curves for the items that are new to their user, and for familiar ones."""

    new: FittedBias
    familiar: FittedBias | None  # None if there are too few, which then count as new
    doubt: str  # why no click lift can be estimated, or ''

    @classmethod
    def of(cls, histories: Histories) -> Self | None:
        """As the training rows show it. None for a log without display positions."""
        store = histories.store
        if not store.schema.position_column:
            return None
        rows = sampled_rows(store)
        impressions = impressions_at(store, rows)
        if not (whole := fit_position_bias(impressions)):
            return None
        doubt = _doubt_about_requests(store.schema, impressions)
        is_familiar = are_familiar(histories, rows)
        familiar = fit_position_bias(impressions, is_familiar)
        # Even the click rate by position describes familiar items better than the others' curve.
        if familiar and familiar.is_precise:
            new = fit_position_bias(impressions, ~is_familiar)
            # One curve stays if the new items alone would be too few for a click lift.
            if new and (whole.doubt or not new.doubt):
                return cls(new, familiar, doubt or new.doubt)
        return cls(whole, None, doubt or whole.doubt)

    def summary(self) -> dict:
        """The entry `position_bias` of a run's metrics."""
        familiar = {"familiar": _curve(self.familiar)} if self.familiar else {}
        return _curve(self.new) | {"falls": self.new.falls, "doubt": self.doubt} | familiar


def _doubt_about_requests(schema: Schema, rows: Impressions) -> str:
    """Why the log's requests cannot be put in another order, or '' if they can."""
    if not schema.tells_order:
        return (
            "This log's positions are repeated or missing within many requests. Give each row of a "
            "request a position of its own."
        )
    if schema.has_requests and layout_of(rows).lacks_rows:
        return (
            "Many rows are missing from this log's requests, as when negatives are sampled. Give "
            "every row that was shown."
        )
    return ""


def are_familiar(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """Whether each row's user had clicked or viewed its item before."""
    store = histories.store

    def of_chunk(own: np.ndarray) -> np.ndarray:
        users, items, times = (store[name].take(own) for name in ("user", "item", "time"))
        found = Repeats(store, users).by_kind(users, items, histories.stops_of(own), times)
        _, clicks, views = found[..., EVENTS_WITH_ITEM].T
        return clicks + views > 0

    if not histories.timed:
        return np.zeros(len(rows), bool)
    chunks = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
    return np.concatenate([of_chunk(chunk) for chunk in chunks])


def _curve(fitted: FittedBias) -> dict:
    return {
        "positions": list(fitted.bias.positions),
        "attention": list(fitted.bias.attention),
        "intervals": fitted.intervals().tolist(),
    }
