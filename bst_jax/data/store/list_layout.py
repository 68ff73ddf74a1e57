"""This module works out how a log's display positions are laid out in its requests.

Before `position_fit.py` can estimate the attention by position, it must know which position is the
top, whether the lists are pages of a longer one, whether rows are missing, and whether items ever
change places.

A *request* is one list of items that was shown to a user at once, and a *display position* is an
item's place in it. The *attention* is the chance that a user notices a position, relative to the
top. A *layout* here is the arrangement of the positions, not a file format.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.data.store.indexes import changes
from bst_jax.data.store.position_bias import is_position

# The top position has at least this share of the rows of the commonest one. A lower number with
# fewer rows is a stray, such as a 0 for "unknown" in a log that counts from 1.
_MIN_TOP_SHARE = 0.25
# A position starts a page if this share of its rows, and at least this many, start a list.
_PAGE_START_SHARE = 0.9
_MIN_PAGES = 5
_MAX_MISSING_SHARE = 0.2  # A complete log may lack this share of the rows that were shown.
# To judge whether the order is fixed, the same pairs of items must recur as neighbours this many
# times in all.
_MIN_REPEATED_NEIGHBOURS = 100
_MIN_SWAP_SHARE = 0.01  # It is fixed if they swap in less than this share of those times.


class Impressions(NamedTuple):
    """These are some training rows, with those of each request next to each other."""

    items: np.ndarray
    times: np.ndarray
    requests: np.ndarray  # the number of each row's request, in ascending order
    positions: np.ndarray  # the display positions
    labels: np.ndarray
    weights: np.ndarray

    def where(self, is_chosen: np.ndarray) -> "Impressions":
        """Returns the rows that a mask chooses."""
        return Impressions(*(column[is_chosen] for column in self))


class Layout(NamedTuple):
    """A `Layout` holds the positions that a log uses, and says how its requests fill them."""

    positions: np.ndarray  # in ascending order, from the top
    # For each of them, this is the position at the same height on the first page. If every page is
    # a request with ten items, position 13 is the third of its page, and has 3 here.
    on_first_page: np.ndarray
    lacks_rows: bool  # whether many rows that were shown are missing, as when negatives are sampled

    @property
    def has_pages(self) -> bool:
        """This is True if the positions count on from one request to the next."""
        return bool((self.on_first_page != self.positions).any())

    def moved_to_first_page(self, positions: np.ndarray) -> np.ndarray:
        """Returns, for each of these positions, the one at the same height on the first page."""
        return self.on_first_page[_ranks(self.positions, positions)]


def detect_layout(rows: Impressions) -> Layout:
    """Returns the layout of these rows. At least one of them must have a position."""
    rows = rows.where(is_position(rows.positions))
    positions = np.unique(rows.positions[rows.positions >= top_position(rows.positions)])
    # A rank is an index into `positions`, so it counts 0, 1, 2 even if the log counts 10, 20, 30.
    ranks = _ranks(positions, rows.positions)
    request_starts = np.flatnonzero(changes(rows.requests))
    first_ranks = np.minimum.reduceat(ranks, request_starts)
    last_ranks = np.maximum.reduceat(ranks, request_starts)

    # A page starts at a rank at which nearly every row is the first of a list.
    is_list = last_ranks > first_ranks
    lists_by_first_rank = np.bincount(first_ranks[is_list], minlength=len(positions))
    rows_by_rank = np.bincount(ranks)
    starts_page = lists_by_first_rank >= np.maximum(_PAGE_START_SHARE * rows_by_rank, _MIN_PAGES)
    all_ranks = np.arange(len(positions))
    page_start_by_rank = np.maximum.accumulate(np.where(starts_page, all_ranks, 0))

    # A request must have shown every rank from its page's start to its last logged row.
    rows_shown = np.sum(last_ranks - page_start_by_rank[first_ranks] + 1)
    if len(ranks) < (1 - _MAX_MISSING_SHARE) * rows_shown:
        return Layout(positions, on_first_page=positions, lacks_rows=True)
    on_first_page = positions[all_ranks - page_start_by_rank]
    return Layout(positions, on_first_page, lacks_rows=False)


def top_position(positions: np.ndarray) -> float:
    """Returns the lowest position that many rows have, such as 0 or 1, or NaN if no row has any."""
    values, counts = np.unique(positions[is_position(positions)], return_counts=True)
    if not len(values):
        return np.nan
    return values[counts >= _MIN_TOP_SHARE * counts.max()][0]


def has_fixed_order(rows: Impressions) -> bool:
    """Returns whether two items that are neighbours in several requests nearly always keep order.

    An item then moves only when its rivals change, so the effects of its position and of its
    competition cannot be told apart.
    """
    order = np.lexsort((rows.positions, rows.requests))
    items = rows.items[order].astype(np.int64)
    are_neighbours = (np.diff(rows.requests[order]) == 0) & (np.diff(items) != 0)
    upper_items = items[:-1][are_neighbours]
    lower_items = items[1:][are_neighbours]

    # A pair of items has the same key in either order.
    smaller_items = np.minimum(upper_items, lower_items)
    larger_items = np.maximum(upper_items, lower_items)
    pair_keys = smaller_items * (items.max() + 1) + larger_items
    _, pairs, times_adjacent = np.unique(pair_keys, return_inverse=True, return_counts=True)
    times_smaller_on_top = np.bincount(pairs, upper_items < lower_items, len(times_adjacent))
    # Each time that a pair has its rarer order counts as a swap.
    swaps = np.minimum(times_smaller_on_top, times_adjacent - times_smaller_on_top).sum()
    repeats = (times_adjacent - 1).sum()
    return bool(repeats >= _MIN_REPEATED_NEIGHBOURS and swaps < _MIN_SWAP_SHARE * repeats)


def _ranks(known_positions: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns each position's index among the known ones. A stray lower one counts as the top."""
    return np.searchsorted(known_positions[1:], positions, "right")
