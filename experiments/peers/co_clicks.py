"""These features count live co-clicks between a candidate and the user's latest items.

A *co-click* of (a, b) is a click on b by any user who had a among their latest items. A
*co-impression* is an impression of b to such a user. It counts as 1 / the length of its list, which
is the chance of a click if users chose at random. Categories are counted in the same way as items.

The counts are normalised by popularity in two ways:

    lift   = log((co-clicks + prior) / (co-impressions · b's clicks / b's impressions + prior))
    cosine = co-clicks in either order / √(a's clicks · b's clicks), with behaviour as clicks

Only the events that were known before a row are counted for it; see `known_events.py`.

The shapes' letters are B for the scored rows, K for a user's latest items (the newest first), and W
for the windows.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import IDENTITY, PADDING, WHOLE_SHARE
from experiments.peers.features import Columns
from experiments.peers.known_events import Entries, KnownEvents

WINDOW_SECONDS = {"30 min": 1800, "4 h": 4 * 3600, "ever": 10**10}
PRIOR_CLICKS = 2.0
RECENCY_DECAY = 0.7  # In a sum over the latest items, each weighs this much of the next newer one.


class Pairing(NamedTuple):
    """A `Pairing` says which pairs are counted, and which of them describe a scored row."""

    past_field: str  # IDENTITY, which tells all items apart, or "category"
    field: str  # the same, for the clicked item or the candidate
    counted: int  # An event is paired with this many of its user's latest items.
    read: int  # A candidate's pairs with this many of the latest items are looked up.


LIFTS = {
    "next item": Pairing(IDENTITY, IDENTITY, counted=1, read=3),
    "near item": Pairing(IDENTITY, IDENTITY, counted=10, read=10),
    "item after category": Pairing("category", IDENTITY, counted=3, read=10),
    "category after item": Pairing(IDENTITY, "category", counted=1, read=3),
    "category after category": Pairing("category", "category", counted=1, read=3),
}
COSINES = {
    "next cosine": Pairing(IDENTITY, IDENTITY, counted=1, read=3),
    "near cosine": Pairing(IDENTITY, IDENTITY, counted=5, read=5),
}


def window_sums(entries: Entries, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Returns [W, keys]: each key's sum of the entries with time − window ≤ known_at < time."""
    entry_times, entry_ranks = np.unique(entries.known_at, return_inverse=True)
    shape = (max(entries.keys.max(initial=0), keys.max(initial=0)) + 1, len(entry_times) + 1)
    # A place is one number that sorts by key and then by time. NumPy refuses any that overflows.
    entry_places = np.ravel_multi_index((entries.keys, entry_ranks), shape)
    entry_order = entry_places.argsort()
    entry_places = entry_places[entry_order]
    sums_before = np.r_[0, entries.weights[entry_order].cumsum()]

    # Searching in sorted order is several times as fast, since it seldom misses the cache.
    distinct_times, ranks = np.unique(times, return_inverse=True)
    order = np.ravel_multi_index((keys, ranks), (shape[0], len(distinct_times) + 1)).argsort()
    first_places = keys[order] * shape[1]
    ranks = ranks[order]

    def sums_until(seconds_back: int) -> np.ndarray:
        stops = entry_times.searchsorted(distinct_times - seconds_back * 10**6)
        return sums_before[entry_places.searchsorted(first_places + stops[ranks])]

    totals = sums_until(0)
    sums = np.empty((len(WINDOW_SECONDS), len(keys)), np.float32)
    for window, seconds in enumerate(WINDOW_SECONDS.values()):
        sums[window, order] = (totals - sums_until(seconds)) / WHOLE_SHARE
    return sums


class CoClicks:
    """`CoClicks` count what was known of a log's pairs at the times of some rows of its store."""

    def __init__(self, events: KnownEvents, rows: np.ndarray) -> None:
        self._events = events
        self._store = events.store
        self._rows = rows
        self._times_B = events.store.times[rows]
        self._fields = {IDENTITY, "category"} if events.store.has("category") else {IDENTITY}

    def columns(self) -> Columns:
        """Returns all the co-click features of the rows, by name."""
        columns: dict[str, np.ndarray] = {}
        for name, pairing in LIFTS.items():
            if {pairing.past_field, pairing.field} <= self._fields:
                columns |= self._lift_columns(name, pairing)
        for name, pairing in COSINES.items():
            columns |= self._cosine_columns(name, pairing)
        return {name: column.astype(np.float32) for name, column in columns.items()}

    def pair_sums(self, events: Entries, pairing: Pairing, any_order: bool = False) -> np.ndarray:
        """Returns [W, B, K]: the events' sums for the candidate with each of the latest items."""
        past_codes = self._events.latest(pairing.past_field, events.keys, pairing.counted)
        indices, slots = np.nonzero(past_codes != PADDING)
        firsts = past_codes[indices, slots]
        seconds = self._store.codes(pairing.field, events.keys)[indices]
        pairs = Entries(
            _pair_keys(firsts, seconds, any_order),
            events.known_at[indices],
            events.weights[indices],
        )

        latest_BK = self._events.latest(pairing.past_field, self._rows, pairing.read)
        indices, slots = np.nonzero(latest_BK != PADDING)
        candidates = self._store.codes(pairing.field, self._rows)[indices]
        keys = _pair_keys(latest_BK[indices, slots], candidates, any_order)
        sums_WBK = np.zeros((len(WINDOW_SECONDS), *latest_BK.shape), np.float32)
        sums_WBK[:, indices, slots] = window_sums(pairs, keys, self._times_B[indices])
        return sums_WBK

    @cached_property
    def _click_rates(self) -> dict[str, np.ndarray]:
        """These are [W, B, 1] by field: the candidate's clicks over its impressions, smoothed."""
        rates = {}
        for field in self._fields:
            candidates_B1 = self._store.codes(field, self._rows)[:, None]
            clicks_WB1 = self._single_sums(self._events.clicks, field, candidates_B1)
            shown_WB1 = self._single_sums(self._events.impressions, field, candidates_B1)
            rates[field] = (clicks_WB1 + 1) / (shown_WB1 + 1)
        return rates

    def _lift_columns(self, name: str, pairing: Pairing) -> Columns:
        """Returns how much more the candidate was clicked after the latest items than overall."""
        rates_WB1 = self._click_rates[pairing.field]
        clicks_WBK = self.pair_sums(self._events.clicks, pairing)
        expected_WBK = self.pair_sums(self._events.impressions, pairing) * rates_WB1
        lifts_WBK = np.log((clicks_WBK + PRIOR_CLICKS) / (expected_WBK + PRIOR_CLICKS))

        recency_K = _recency_weights(pairing.read)
        pooled_clicks_WB = (clicks_WBK * recency_K).sum(2)
        pooled_expected_WB = (expected_WBK * recency_K).sum(2)
        statistics = {
            "last clicks": clicks_WBK[..., 0],
            "last lift": lifts_WBK[..., 0],
            "summed lift": lifts_WBK.sum(2),
            "recent lift": (lifts_WBK * recency_K).sum(2),
            "pooled expected": pooled_expected_WB,
            "pooled lift": (pooled_clicks_WB + PRIOR_CLICKS) / (pooled_expected_WB + PRIOR_CLICKS),
        }
        return _by_window(name, statistics)

    def _cosine_columns(self, name: str, pairing: Pairing) -> Columns:
        """Returns the candidate's similarity to the latest items, which reads no impressions."""
        events = self._events.clicks_and_behaviour
        candidates_B1 = self._store.codes(pairing.field, self._rows)[:, None]
        latest_BK = self._events.latest(pairing.past_field, self._rows, pairing.read)
        candidate_clicks_WB1 = self._single_sums(events, pairing.field, candidates_B1) + 1
        latest_clicks_WBK = self._single_sums(events, pairing.past_field, latest_BK) + 1
        clicks_WBK = self.pair_sums(events, pairing, any_order=True)
        cosines_WBK = clicks_WBK / np.sqrt(candidate_clicks_WB1 * latest_clicks_WBK)
        # The share of the candidate's clicks discounts popularity more than the cosine does.
        shares_WBK = clicks_WBK / candidate_clicks_WB1

        recency_K = _recency_weights(pairing.read)
        statistics = {
            "last": cosines_WBK[..., 0],
            "recent": (cosines_WBK * recency_K).sum(2),
            "highest": cosines_WBK.max(2),
            "last share": shares_WBK[..., 0],
            "recent share": (shares_WBK * recency_K).sum(2),
        }
        return _by_window(name, statistics)

    def _single_sums(self, events: Entries, field: str, codes_BK: np.ndarray) -> np.ndarray:
        """Returns [W, B, K]: the events' sums for each of these codes, among all users."""
        entries = events._replace(keys=self._store.codes(field, events.keys))
        times = np.repeat(self._times_B, codes_BK.shape[1])
        sums = window_sums(entries, codes_BK.ravel().astype(np.int64), times)
        return sums.reshape(-1, *codes_BK.shape)


def _pair_keys(firsts: np.ndarray, seconds: np.ndarray, any_order: bool) -> np.ndarray:
    """Returns a distinct number for each pair of codes, by Szudzik's pairing function."""
    larger = np.maximum(firsts, seconds).astype(np.int64)
    keys = larger**2 + np.minimum(firsts, seconds)
    return keys if any_order else keys + larger * (firsts > seconds)


def _recency_weights(count: int) -> np.ndarray:
    return RECENCY_DECAY ** np.arange(count, dtype=np.float32)


def _by_window(name: str, statistics: dict[str, np.ndarray]) -> Columns:
    """Returns a column for each window of some [W, B] statistics."""
    return {
        f"{name}, {statistic}, {window}": column_B
        for statistic, values_WB in statistics.items()
        for window, column_B in zip(WINDOW_SECONDS, values_WB, strict=True)
    }
