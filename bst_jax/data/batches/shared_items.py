"""The items that all the baskets of a step are told from, and which of them a basket has itself."""

from typing import Any

import numpy as np

from bst_jax.core.batch import Array
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.draws import first_not_below

_BITS = 32


class SharedItems:
    """Draws `size` training items, none twice, with chances that rise with their popularity."""

    def __init__(self, events_by_item: np.ndarray, size: int) -> None:
        self.size, self._chances = size, np.ones(max(len(events_by_item), size))
        self._items = len(events_by_item)
        if self._items > size:
            weights = np.sqrt(events_by_item)
            # The heaviest are always drawn, and the others share the remaining places.
            falling = np.sort(weights)[::-1]
            factors = (size - np.arange(size)) / np.cumsum(falling[::-1])[::-1][:size]
            self._chances = np.minimum(
                weights * factors[np.argmax(factors * falling[:size] <= 1)], 1
            )
        self._ends = np.cumsum(self._chances)

    def draw(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each offset from 0 to 1: ascending items, and how many items each stands for."""
        marks = offsets[:, None] + np.arange(self.size)
        drawn = np.minimum(self._ends.searchsorted(marks, "right"), len(self._ends) - 1)
        return np.minimum(drawn, self._items - 1), (drawn < self._items) / self._chances[drawn]


class OwnMarks:
    """A bit for each basket and shared item of its step: whether its own items stand for that one.

    Of W words in a row, item s has the bit s // W of word s % W, which a device unpacks quickly.
    """

    def __init__(self, shared: np.ndarray, baskets: int) -> None:
        self._shared, self._size = shared, shared.shape[1]
        self._keys = (np.arange(len(shared))[:, None] << 32 | shared).ravel()
        self._steps = np.arange(baskets) // (baskets // len(shared))
        self._words = -(-self._size // _BITS)

    def of(
        self, repeats: Repeats, users: np.ndarray, stops: np.ndarray, contents: np.ndarray
    ) -> np.ndarray:
        """For the items of the baskets' pasts, and for their `contents` [B, K]."""
        marks = self._of_pasts(repeats, users, stops)
        baskets, places = np.nonzero(np.diff(contents, prepend=-1))
        found, words, bits = self._bits(baskets, contents[baskets, places])
        np.bitwise_or.at(marks, (baskets[found], words), bits)
        return marks

    def _of_pasts(self, repeats: Repeats, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """In a run of baskets with one user and step, each past holds the one before it."""
        goes_on = (np.diff(users) == 0) & (np.diff(self._steps) == 0) & (np.diff(stops) >= 0)
        edges = np.flatnonzero(np.r_[True, ~goes_on, True])
        lasts = edges[1:] - 1
        # Short pasts are looked up among the shared items, and the shared items in long pasts.
        is_long = repeats.count_distinct(users[lasts], stops[lasts]) > self._size
        short, long = np.flatnonzero(~is_long), np.flatnonzero(is_long)
        owners, had = repeats.distinct(users[lasts[short]], stops[lasts[short]])
        shared = self._shared[self._steps[lasts[long]]]
        askers, places = np.nonzero(np.diff(shared, prepend=-1))
        runs, items = np.r_[short[owners], long[askers]], np.r_[had, shared[askers, places]]
        found, words, bits = self._bits(lasts[runs], items)
        runs, items = runs[found], items[found]
        first_rows = repeats.first_rows(users[lasts[runs]], items)
        start, end = edges[runs], edges[runs + 1]
        # A bit is added at the first basket whose past has its item, and taken off after the run.
        changes = np.zeros((self._words, len(users) + 1), np.uint32)
        np.add.at(changes, (words, first_not_below(stops, start, end, first_rows + 1)), bits)
        np.subtract.at(changes, (words, end), bits)
        return changes[:, :-1].cumsum(1, np.uint32).T

    def _bits(self, baskets: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, ...]:
        """Which of these items are shared in their basket's step, and those ones' word and bit."""
        wanted = self._steps[baskets] << 32 | items
        places = self._keys.searchsorted(wanted)
        found = np.flatnonzero(self._keys.take(places, mode="clip") == wanted)
        shifts, words = np.divmod(places[found] % self._size, self._words)
        return found, words, (1 << shifts).astype(np.uint32)


def unmarked(marks_BW: Array, size: int) -> Any:
    """[B, size]: False where `OwnMarks` has a bit."""
    bits_B32W = marks_BW[:, None] >> np.arange(_BITS, dtype=np.uint32)[:, None] & 1
    return bits_B32W.reshape(len(marks_BW), -1)[:, :size] == 0
