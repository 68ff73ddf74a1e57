"""This file samples the items that all the baskets of a step share as negatives in their softmax.

A shared item may also be one of a basket's personal items, which are its contents and its user's
history (see `BasketGatherer`). The basket must then skip it, or it would count twice.
`PersonalItemMarks` finds these cases on the host, and `unmarked` reads them on the device.

A *basket* is one user's positive events at one timestamp. Its *stop* is the first row of the log
that its history does not include. In the shapes, B counts the baskets, and S the shared items of a
step.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bst_jax.core.batch import Array
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.draws import first_not_below

_WORD_BITS = 32


class SharedItems:
    """This sampler draws `size` distinct training items, and prefers the popular ones.

    An item's probability of being drawn is proportional to the square root of its number of events,
    but at most 1. The draw is systematic: the probabilities are laid end to end, and the items that
    lie at a random offset plus 0, 1, 2, ... are taken.

    Args:
        items: The numbers of the items to draw from, in the order in which they are laid out.
        events_by_item: The number of events of each of them.
        size: The number of items in a draw.
    """

    def __init__(self, items: np.ndarray, events_by_item: np.ndarray, size: int) -> None:
        self.size = size
        self._items = items
        self._catalogue_size = len(events_by_item)
        if self._catalogue_size > size:
            self._probabilities = _inclusion_probabilities(np.sqrt(events_by_item), size)
        else:  # Every item is drawn, and the entries beyond the catalogue are padding.
            self._probabilities = np.ones(size)
        self._cumulative = np.cumsum(self._probabilities)

    def draw(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draws one sample for each random offset from 0 to below 1.

        Returns:
            The items as [offsets, size], ascending in each row, and how many items each stands
            for. Padding repeats the item before it, and stands for none.
        """
        points = offsets[:, None] + np.arange(self.size)
        drawn = np.minimum(
            self._cumulative.searchsorted(points, "right"), len(self._cumulative) - 1
        )
        counts = np.where(drawn < self._catalogue_size, 1 / self._probabilities[drawn], 0)
        items = self._items.take(drawn, mode="clip")
        ascending = np.argsort(items, kind="stable")
        return np.take_along_axis(items, ascending, 1), np.take_along_axis(counts, ascending, 1)


def _inclusion_probabilities(weights: np.ndarray, size: int) -> np.ndarray:
    """Returns min(factor * weight, 1) for each weight, where the factor makes the sum `size`."""
    descending = np.sort(weights)[::-1]
    # If the k heaviest items are always drawn, the others share the size − k remaining draws.
    remaining_draws = size - np.arange(size)
    remaining_weight = np.cumsum(descending[::-1])[::-1][:size]
    factors = remaining_draws / remaining_weight
    # The right k is the first at which the next heaviest item needs no probability above 1.
    always_drawn = np.argmax(factors * descending[:size] <= 1)
    return np.minimum(weights * factors[always_drawn], 1)


class _Bits(NamedTuple):
    """These are the bits of the (basket, item) pairs whose item is shared in the basket's step."""

    pairs: np.ndarray  # the indices of those pairs
    words: np.ndarray  # the word that holds each one's bit
    masks: np.ndarray  # a word in which only that bit is set


class PersonalItemMarks:
    """This class sets a bit for each shared item that is also one of a basket's personal items.

    A basket has W words of 32 bits. Shared item s has bit s // W of word s % W, which is a layout
    that a device unpacks quickly.

    Args:
        shared: The shared items of some steps as [steps, S], ascending in each row.
        baskets: The number of baskets in all of those steps together.
    """

    def __init__(self, shared: np.ndarray, baskets: int) -> None:
        steps, self._items_per_step = shared.shape
        self._shared = shared
        self._sorted_keys = _step_item_keys(np.arange(steps)[:, None], shared).ravel()
        self._step_by_basket = np.arange(baskets) // (baskets // steps)
        self._words = math.ceil(self._items_per_step / _WORD_BITS)

    def compute(
        self, repeats: Repeats, users: np.ndarray, stops: np.ndarray, contents: np.ndarray
    ) -> np.ndarray:
        """Returns the marks, as [B, W] words.

        Args:
            repeats: The events of the baskets' users.
            users: The user of each basket.
            stops: The row at which each basket's history ends.
            contents: The baskets' items as [B, K], where padding repeats the item before it.
        """
        marks = self._mark_histories(repeats, users, stops)
        baskets, items = _without_padding(contents)
        bits = self._find_bits(baskets, items)
        np.bitwise_or.at(marks, (baskets[bits.pairs], bits.words), bits.masks)
        return marks

    def _mark_histories(self, repeats: Repeats, users: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the marks for the items in each basket's history.

        A *run* is a sequence of baskets with one user and one step, in which each history contains
        the one before it. So only the last history of a run is searched, and an item's bit is set
        from the first basket whose history holds the item to the end of the run.
        """
        continues_run = np.diff(users) == 0
        continues_run &= np.diff(self._step_by_basket) == 0
        continues_run &= np.diff(stops) >= 0
        run_edges = np.flatnonzero(np.r_[True, ~continues_run, True])
        last_baskets = run_edges[1:] - 1

        runs, items = self._items_to_check(repeats, users, stops, last_baskets)
        bits = self._find_bits(last_baskets[runs], items)
        runs = runs[bits.pairs]
        items = items[bits.pairs]

        # An item that the user never had has a first row after every stop, so it marks nothing.
        first_rows = repeats.first_rows(users[last_baskets[runs]], items)
        run_ends = run_edges[runs + 1]
        first_baskets = first_not_below(stops, run_edges[runs], run_ends, first_rows + 1)

        # A running sum over the baskets switches each bit on, and off again after the run.
        changes = np.zeros((self._words, len(users) + 1), np.uint32)
        np.add.at(changes, (bits.words, first_baskets), bits.masks)
        np.subtract.at(changes, (bits.words, run_ends), bits.masks)
        return changes[:, :-1].cumsum(1, np.uint32).T

    def _items_to_check(
        self, repeats: Repeats, users: np.ndarray, stops: np.ndarray, last_baskets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns (run, item) pairs that include every item that is both shared and in the history.

        Each run lists the smaller of the two sets, so a long history costs no more than S pairs.
        """
        run_users = users[last_baskets]
        run_stops = stops[last_baskets]
        is_long = repeats.count_distinct(run_users, run_stops) > self._items_per_step

        short_runs = np.flatnonzero(~is_long)
        short_ids, history_items = repeats.distinct(run_users[short_runs], run_stops[short_runs])

        long_runs = np.flatnonzero(is_long)
        long_steps = self._step_by_basket[last_baskets[long_runs]]
        long_ids, shared_items = _without_padding(self._shared[long_steps])

        runs = np.concatenate([short_runs[short_ids], long_runs[long_ids]])
        return runs, np.concatenate([history_items, shared_items])

    def _find_bits(self, baskets: np.ndarray, items: np.ndarray) -> _Bits:
        """Looks each item up among the shared items of its basket's step."""
        keys = _step_item_keys(self._step_by_basket[baskets], items)
        indices = self._sorted_keys.searchsorted(keys)
        pairs = np.flatnonzero(self._sorted_keys.take(indices, mode="clip") == keys)
        index_in_step = indices[pairs] % self._items_per_step
        bit_numbers, words = np.divmod(index_in_step, self._words)
        return _Bits(pairs, words, masks=(1 << bit_numbers).astype(np.uint32))


def _step_item_keys(steps: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Returns one integer for each pair, which sorts by the step and then by the item."""
    return (steps << 32) | items


def _without_padding(items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and the value of each entry that does not repeat the one to its left."""
    rows, columns = np.nonzero(np.diff(items, prepend=-1))
    return rows, items[rows, columns]


def unmarked(marks_BW: Array, size: int) -> Any:
    """Unpacks `PersonalItemMarks` into a mask [B, size] that is False where a bit is set."""
    bit_numbers = np.arange(_WORD_BITS, dtype=np.uint32)[:, None]
    bits_B32W = (marks_BW[:, None] >> bit_numbers) & 1
    return bits_B32W.reshape(len(marks_BW), -1)[:, :size] == 0
