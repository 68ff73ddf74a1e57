"""This file samples the items that the next-item model learns to predict for each basket.

A *basket* is one user's positive events at one timestamp, and its *contents* are the items to
predict. Each of them has a *share* of the basket's loss.

With soft labels, the contents also hold an item of each of the user's next few baskets. Such an
item would have been a good recommendation too, since the order of nearby events is partly chance.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.data.batches.baskets import Baskets

MAX_CONTENT_ITEMS = 16  # At most this many of a basket's own items are sampled.
FOLLOWING_BASKETS = 3  # Soft labels reach this many baskets ahead.


class Contents(NamedTuple):
    """These are the sampled contents of B baskets."""

    items: np.ndarray  # [B, slots]
    shares: np.ndarray  # [B, slots]
    is_real: np.ndarray  # [B, slots]: False at padding, whose share is 0


class Sample(NamedTuple):
    """A `Sample` holds sampled items, or their indices, and how many items each stands for."""

    values: np.ndarray
    counts: np.ndarray


class ContentSampler:
    """A `ContentSampler` draws the contents of any of some baskets.

    Args:
        baskets: The baskets that may be learned from. Soft labels come from these alone.
        largest_basket: The most events that a basket has.
        following_share: The item from k baskets later weighs this to the power of k, beside 1 for
            each of the basket's own items. 0 gives no soft labels.
    """

    def __init__(self, baskets: Baskets, largest_basket: int, following_share: float) -> None:
        self._baskets = baskets
        self._own_slots = min(largest_basket, MAX_CONTENT_ITEMS)
        steps_ahead = range(1, FOLLOWING_BASKETS + 1) if following_share else ()
        self._following_weights = {ahead: following_share**ahead for ahead in steps_ahead}

    def sample(self, numbers: np.ndarray, offsets: np.ndarray) -> Contents:
        """Samples the contents of the baskets with these numbers, each by its random offset."""
        store = self._baskets.store
        rows, weights = self._sample_rows(numbers, offsets, self._own_slots)
        users = store.users.take(rows[:, :1])
        for ahead, weight in self._following_weights.items():
            later_numbers = np.minimum(numbers + ahead, len(self._baskets) - 1)
            later_rows = self._sample_rows(later_numbers, offsets, slots=1).values
            exists = (numbers + ahead == later_numbers)[:, None]
            exists = exists & (store.users.take(later_rows) == users)
            # Padding repeats the event before it.
            rows = np.hstack([rows, np.where(exists, later_rows, rows[:, -1:])])
            weights = np.hstack([weights, weight * exists])

        shares = weights / weights.sum(1, keepdims=True)
        if store.schema.weighted:
            assert store.weights is not None
            shares *= store.weights.take(rows)
        contents = Contents(store.items.take(rows), shares, is_real=weights > 0)
        _merge_equal_items(contents, first_slot=self._own_slots)
        return contents

    def _sample_rows(self, numbers: np.ndarray, offsets: np.ndarray, slots: int) -> Sample:
        """Samples the store's rows of up to `slots` distinct items of each of these baskets."""
        # A window is padded with copies of its last basket, which need to be read only once.
        distinct_numbers, distinct_index = np.unique(numbers, return_inverse=True)
        basket_ids, content_rows = self._baskets.contents(distinct_numbers)
        sizes = np.bincount(basket_ids)[distinct_index]
        starts = basket_ids.searchsorted(distinct_index)
        indices, counts = systematic_sample(sizes, offsets, slots)
        return Sample(content_rows[starts[:, None] + indices], counts)


def _merge_equal_items(contents: Contents, first_slot: int) -> None:
    """Moves each share from `first_slot` on to its item's earliest slot, in place.

    An item that stood in two slots would count twice in the softmax's total.
    """
    baskets = np.arange(len(contents.items))
    for slot in range(first_slot, contents.items.shape[1]):
        earliest = np.argmax(contents.items == contents.items[:, slot, None], axis=1)
        shares = contents.shares[:, slot].copy()
        contents.shares[:, slot] = 0
        contents.shares[baskets, earliest] += shares
        contents.is_real[:, slot] &= earliest == slot


def systematic_sample(sizes: np.ndarray, offsets: np.ndarray, slots: int) -> Sample:
    """Picks `slots` evenly spaced indices into each of several lists, from a random offset on.

    With 2 slots and the offset 0.5, a list of 8 gives the indices 2 and 6, which count 4 times
    each. A list that is shorter than `slots` is taken whole, and then repeats its last index with
    the count 0.

    Args:
        sizes: The length of each list.
        offsets: A random number from 0 to below 1 for each list.
        slots: The number of indices to pick from each list.
    """
    sizes = sizes[:, None]
    slot_numbers = np.arange(slots)
    strides = np.maximum(sizes / slots, 1)
    indices = np.minimum((offsets[:, None] + slot_numbers) * strides, sizes - 1).astype(np.int64)
    return Sample(indices, counts=np.where(slot_numbers < sizes, strides, 0))
