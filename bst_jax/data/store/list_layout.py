"""How a log's positions are laid out in its requests: where lists start, and what they lack."""

from typing import NamedTuple

import numpy as np

from bst_jax.data.store.indexes import changes
from bst_jax.data.store.position_bias import is_position

# A number below the top position, such as a 0 for "unknown" in a log that counts from 1, has less
# than this share of the rows of the commonest position.
_STRAY_SHARE = 0.25
_PAGE_START_SHARE = 0.9  # of a position's rows, which must be the first of their request
_FEWEST_PAGES = 5  # requests that start at a position, before it counts as the start of a page
_MOST_MISSING = 0.2  # the share of the shown rows that a complete log may lack
_FEWEST_MEETINGS = 100  # times that two items are neighbours again, to judge their order by
_FEWEST_SWAPS = 0.01  # as a share of those times


class Impressions(NamedTuple):
    """Some training rows, with those of each request next to each other."""

    items: np.ndarray
    times: np.ndarray
    requests: np.ndarray  # numbered in ascending order
    positions: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def where(self, chosen: np.ndarray) -> "Impressions":
        return Impressions(*(column[chosen] for column in self))


class Layout(NamedTuple):
    """The positions that a log uses, and how its requests fill them."""

    positions: np.ndarray  # ascending from the top
    # For each, the position at the same height on the first page. If every page is a request and
    # holds ten items, position 13 is the third of its page, and has 3 here.
    on_first_page: np.ndarray
    lacks_rows: bool  # whether many rows that were shown are missing, as sampled negatives are

    @property
    def has_pages(self) -> bool:
        return bool((self.on_first_page != self.positions).any())

    def moved_to_first_page(self, positions: np.ndarray) -> np.ndarray:
        return self.on_first_page[_ranks(self.positions, positions)]


def layout_of(rows: Impressions) -> Layout:
    """The layout of these rows, of which at least one has a position."""
    rows = rows.where(is_position(rows.positions))
    positions = np.unique(rows.positions[rows.positions >= top_position(rows.positions)])
    ranks = _ranks(positions, rows.positions)
    request_starts = np.flatnonzero(changes(rows.requests))
    first_ranks = np.minimum.reduceat(ranks, request_starts)
    last_ranks = np.maximum.reduceat(ranks, request_starts)

    is_list = last_ranks > first_ranks
    lists_begun = np.bincount(first_ranks[is_list], minlength=len(positions))
    starts_page = lists_begun >= np.maximum(_PAGE_START_SHARE * np.bincount(ranks), _FEWEST_PAGES)
    all_ranks = np.arange(len(positions))
    page_starts = np.maximum.accumulate(all_ranks * starts_page)

    shown = np.sum(last_ranks - page_starts[first_ranks] + 1)
    if len(ranks) < (1 - _MOST_MISSING) * shown:
        return Layout(positions, positions, lacks_rows=True)
    return Layout(positions, positions[all_ranks - page_starts], lacks_rows=False)


def top_position(positions: np.ndarray) -> float:
    """The lowest position that many rows have, such as 0 or 1. It is NaN if no row has any."""
    values, counts = np.unique(positions[is_position(positions)], return_counts=True)
    return values[counts >= _STRAY_SHARE * counts.max()][0] if len(values) else np.nan


def has_fixed_order(rows: Impressions) -> bool:
    """Whether two items that are neighbours in several requests nearly always keep their order.

    An item then moves only when its rivals change, so its position and its competition cannot be
    told apart.
    """
    order = np.lexsort((rows.positions, rows.requests))
    items = rows.items[order].astype(np.int64)
    are_neighbours = (np.diff(rows.requests[order]) == 0) & (np.diff(items) != 0)
    upper = items[:-1][are_neighbours]
    lower = items[1:][are_neighbours]
    keys = np.minimum(upper, lower) * (items.max() + 1) + np.maximum(upper, lower)
    _, pairs, meetings = np.unique(keys, return_inverse=True, return_counts=True)
    ascending = np.bincount(pairs, upper < lower, len(meetings))
    swaps = np.minimum(ascending, meetings - ascending).sum()
    repeats = (meetings - 1).sum()
    return bool(repeats >= _FEWEST_MEETINGS and swaps < _FEWEST_SWAPS * repeats)


def _ranks(known: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each position's index among the known ones. A stray lower number counts as the top."""
    return np.searchsorted(known[1:], positions, "right")
