"""The attention by position that the estimate of the click lift rests on.

A user finds an item that they have clicked or viewed before almost wherever it is shown. One curve
for all rows would credit an order with moving such items up, so they get a curve of their own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bst_jax.data.batches.histories import Histories
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.store.position_fit import FittedBias, fit_position_bias
from bst_jax.data.store.positions import impressions_at, sampled_rows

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
        doubt = "" if store.schema.tells_order else "its positions repeat within a request"
        is_familiar = are_familiar(histories, rows)
        familiar = fit_position_bias(impressions, is_familiar)
        if familiar and familiar.is_precise:
            new = fit_position_bias(impressions, ~is_familiar)
            # Two curves need more rows than one, and must not cost a log its estimate.
            if new and (whole.doubt or not new.doubt):
                return cls(new, familiar, doubt or new.doubt)
        return cls(whole, None, doubt or whole.doubt)

    def summary(self) -> dict:
        """The entry `position_bias` of a run's metrics."""
        familiar = {"familiar": _curve(self.familiar)} if self.familiar else {}
        return _curve(self.new) | {"falls": self.new.falls, "doubt": self.doubt} | familiar


def are_familiar(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """Whether each row's user had clicked its item before, or had it in their behaviour."""
    store = histories.store

    def of_chunk(own: np.ndarray) -> np.ndarray:
        users, items, times = (store[name].take(own) for name in ("user", "item", "time"))
        found = Repeats(store, users).by_kind(users, items, histories.stops_of(own), times)
        clicks_and_behaviour = found[:, 1:, 2]
        return clicks_and_behaviour.any(1)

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
