"""This module lists a log's clicks and impressions with the times at which they may be counted.

The rules are those of our model. An event enters anything that is summed over all users only after
the delay of the item counts. A user's own latest items are those of the history.
"""

from typing import NamedTuple

import numpy as np

from bst_jax import Dataset
from bst_jax.core.batch import PADDING, WHOLE_SHARE
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.item_events import outcome_entries


class Entries(NamedTuple):
    """`Entries` are events as they enter a sum."""

    keys: np.ndarray  # what is counted: a row of the store, a code, or a pair of codes
    known_at: np.ndarray  # the microsecond after which the entry counts
    weights: np.ndarray  # in whole units of 1 / WHOLE_SHARE, so that running sums are exact

    def joined(self, other: "Entries") -> "Entries":
        """Returns these entries, followed by the others."""
        return Entries(*map(np.concatenate, zip(self, other, strict=True)))

    def known_between(self, start: int, stop: int) -> "Entries":
        """Returns the entries with start ≤ known_at < stop."""
        is_inside = (self.known_at >= start) & (self.known_at < stop)
        return Entries(*(column[is_inside] for column in self))


class KnownEvents:
    """`KnownEvents` are the entries of all of a dataset's splits. Their keys are rows of its store.

    Attributes:
        impressions: An entry for each example. It weighs 1 / the length of its list, which is the
            chance of a click if users chose at random.
        clicks: An entry of weight 1 for each clicked example.
        clicks_and_behaviour: Those, and one for each event of behaviour.
    """

    def __init__(self, dataset: Dataset) -> None:
        store = dataset.store
        self.store = store
        self._histories = dataset.batcher.histories.require_events("Co-clicks need events.")
        delay = round(dataset.data.item_delay * 10**6)
        is_behaviour = store.is_behaviour(np.arange(store.event_count))
        examples = np.flatnonzero(~is_behaviour)
        behaviour = np.flatnonzero(is_behaviour)

        outcomes = outcome_entries(store, examples, delay)
        lists = changes(store.users[examples], store.times[examples]).cumsum()
        shares = WHOLE_SHARE // np.bincount(lists)[lists]
        # Any entries beyond one for each example are those of late clicks.
        self.impressions = Entries(examples, outcomes.times[: len(examples)] + delay, shares)

        def whole_entries(rows: np.ndarray, times: np.ndarray) -> Entries:
            return Entries(rows, times + delay, np.full(len(rows), WHOLE_SHARE))

        clicked = outcomes.labels > 0
        self.clicks = whole_entries(examples[outcomes.examples[clicked]], outcomes.times[clicked])
        behaviour_entries = whole_entries(behaviour, store.times[behaviour])
        self.clicks_and_behaviour = self.clicks.joined(behaviour_entries)

    def labels_known_at(self, rows: np.ndarray) -> np.ndarray:
        """Returns the microsecond after which each of these examples' final label is known."""
        known_at = np.zeros(self.store.event_count, np.int64)
        known_at[self.impressions.keys] = self.impressions.known_at
        known_at[self.clicks.keys] = self.clicks.known_at
        return known_at[rows]

    def latest(self, field: str, rows: np.ndarray, count: int) -> np.ndarray:
        """Returns [rows, count]: a field's codes in the history, the newest first, or PADDING."""
        spans = self._histories.spans_for_rows(rows)
        steps_back = np.arange(1, count + 1)
        mask = steps_back <= spans.length[:, None]
        past_rows = self._histories.rows_at(spans.stop[:, None] - steps_back, mask)
        return np.where(mask, self._histories.pasts.codes(field, past_rows), PADDING)
