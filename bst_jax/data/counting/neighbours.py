"""An item's neighbours are the other items that its users are most likely to want.

Each (item, neighbour) pair has five measures of closeness. One is the weight of EASE, a linear
item-to-item model (see `ease.py`). The other four count how often a user had both items within a
few baskets, divided by the geometric mean of the two items' event counts:

    next      the neighbour is in the basket right after the item's
    after     it comes 2 or more baskets later, with a weight that decays with the distance
    before    it comes in an earlier basket, again with a decaying weight
    together  it is in the same basket

A *basket* is one user's positive events at one timestamp. An item's *number* is its index among all
the log's items, and its *code* is its row in the embedding table. Rare items have no code of their
own.
"""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import scipy

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.counting.ease import Ease
from bst_jax.data.counting.known_baskets import KnownBaskets

MAX_NEIGHBOURS = 128  # for one item
MAX_ENTRIES = 2**23  # for all items together
MAX_BASKET_SIZE = 1000  # A larger basket says little about its items, and has too many pairs.
MAX_DISTANCE = 12  # in baskets
_PAIRS_PER_CHUNK = 2**22

# How much a co-occurrence counts in each measure, by the baskets from the item to its neighbour.
_DISTANCES = np.arange(-MAX_DISTANCE, MAX_DISTANCE + 1)
_WEIGHTS_BY_DISTANCE = {
    "next": np.where(_DISTANCES == 1, 1.0, 0.0),
    "after": np.where(_DISTANCES > 1, 0.8**_DISTANCES, 0.0),
    "before": np.where(_DISTANCES < 0, 0.7**-_DISTANCES, 0.0),
    "together": np.where(_DISTANCES == 0, 1.0, 0.0),
}
MEASURES = ("ease", *_WEIGHTS_BY_DISTANCE)
# These weights merge the MEASURES into one closeness.
_MEASURE_WEIGHTS = np.array([4.0, 1.0, 0.3, 0.2, 0.3], np.float32)

# A run asks for the same neighbours twice: for its first embeddings, and for its second stage.
_found: WeakKeyDictionary[KnownBaskets, _Entries] = WeakKeyDictionary()


class Neighbours(NamedTuple):
    """`Neighbours` are a sparse matrix of item codes by item codes, in compressed-row form.

    The neighbours of the item with code c are `codes[starts[c] : starts[c + 1]]`.
    """

    starts: np.ndarray  # [table rows + 1]
    codes: np.ndarray  # [entries]
    values: np.ndarray  # [entries, MEASURES]

    def closeness(self) -> scipy.sparse.csr_array:
        """Returns one number for each pair of codes, which merges its MEASURES."""
        table_rows = len(self.starts) - 1
        entries = (self.values @ _MEASURE_WEIGHTS, self.codes, self.starts)
        return scipy.sparse.csr_array(entries, shape=(table_rows, table_rows))


class _Entries(NamedTuple):
    """These are some entries of that matrix."""

    item_codes: np.ndarray
    neighbour_codes: np.ndarray
    values: np.ndarray


def find_neighbours(known: KnownBaskets, table_rows: int) -> Neighbours:
    """Returns the neighbours of every item. `table_rows` is the size of the items' embedding table.

    Up to half of an item's neighbours are those with the largest weights of EASE. The other half
    are those that co-occur with it most often, relative to their popularity.
    """
    if known not in _found:
        _found[known] = _entries_by_code(known)
    entries = _found[known]
    starts = entries.item_codes.searchsorted(np.arange(table_rows + 1))
    return Neighbours(starts, entries.neighbour_codes, entries.values)


def _entries_by_code(known: KnownBaskets) -> _Entries:
    """Returns the entries of all items, in the order of their codes."""
    finder = _NeighbourFinder(known)
    no_codes = np.zeros(0, np.int32)
    chunks = [_Entries(no_codes, no_codes, np.zeros((0, len(MEASURES)), np.float32))]
    chunks += [finder.entries_for(items) for items in finder.item_chunks()]

    item_codes = np.concatenate([chunk.item_codes for chunk in chunks])
    neighbour_codes = np.concatenate([chunk.neighbour_codes for chunk in chunks])
    values = np.concatenate([chunk.values for chunk in chunks])
    order = np.argsort(item_codes, kind="stable")
    return _Entries(item_codes[order], neighbour_codes[order], values[order])


class _NeighbourFinder:
    """This class finds the neighbours of a chunk of items at a time, in bounded memory.

    Items are numbers in the store here. An item is eligible if it has a code and several events.
    """

    def __init__(self, known: KnownBaskets) -> None:
        self._known = known
        counts = known.counts()
        self._is_eligible = (known.codes >= FIRST_CODE) & (counts > 1)
        self._inverse_sqrt_counts = (counts.clip(min=1) ** -0.5).astype(np.float32)

        eligible_items = max(int(self._is_eligible.sum()), 1)
        neighbours_per_item = min(MAX_NEIGHBOURS, MAX_ENTRIES // eligible_items)
        self._neighbours_per_source = max(neighbours_per_item // 2, 1)

        in_small_basket = np.bincount(known.baskets).take(known.baskets) <= MAX_BASKET_SIZE
        is_counted = in_small_basket & self._is_eligible.take(known.items)
        self._items_by_basket = known.by_item(known.baskets, is_counted).sign()
        self._items_by_basket.eliminate_zeros()
        self._baskets_by_item = self._items_by_basket.T.tocsr()
        starts_basket = np.diff(known.baskets, prepend=-1) > 0
        self._user_by_basket = known.users[starts_basket]

    def item_chunks(self) -> list[np.ndarray]:
        """Splits the eligible items into chunks that have about _PAIRS_PER_CHUNK co-occurrences."""
        items = np.flatnonzero(self._is_eligible)
        if not len(items):
            return []
        # An item pairs with everything in the baskets around each of its own.
        basket_costs = self._items_by_basket.sum(1) + 1
        nearby_costs = np.convolve(basket_costs, np.ones(len(_DISTANCES)))
        pairs_by_item = self._baskets_by_item @ nearby_costs[MAX_DISTANCE:-MAX_DISTANCE]
        chunk_numbers = np.cumsum(pairs_by_item[items], dtype=np.float64) // _PAIRS_PER_CHUNK
        return np.split(items, np.flatnonzero(np.diff(chunk_numbers)) + 1)

    def entries_for(self, items: np.ndarray) -> _Entries:
        """Chooses the neighbours of these items, and computes their measures."""
        baskets_by_item = self._baskets_by_item[items]
        cooccurrences = [
            self._spread_to_nearby_baskets(baskets_by_item, weights) @ self._items_by_basket
            for weights in _WEIGHTS_BY_DISTANCE.values()
        ]
        rows, neighbours = self._choose_neighbours(items, sum(cooccurrences))
        pair_items = items[rows]

        normaliser = self._inverse_sqrt_counts[pair_items] * self._inverse_sqrt_counts[neighbours]
        measures = [_ease_weights(self._known.ease, pair_items, neighbours)]
        measures += [_values_at(counts, rows, neighbours) * normaliser for counts in cooccurrences]
        codes = self._known.codes
        return _Entries(codes[pair_items], codes[neighbours], np.stack(measures, 1))

    def _choose_neighbours(
        self, items: np.ndarray, cooccurrences: scipy.sparse.csr_array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the chosen pairs, each as an index into `items` and a neighbour."""
        count = self._neighbours_per_source
        relative_to_popularity = cooccurrences @ scipy.sparse.diags_array(self._inverse_sqrt_counts)
        by_counts = _mark_largest(relative_to_popularity, items, count)
        by_ease = _mark_largest_ease_weights(self._known, items, count)
        rows, neighbours = (by_counts + by_ease).nonzero()
        is_valid = self._is_eligible[neighbours] & (neighbours != items[rows])
        return rows[is_valid], neighbours[is_valid]

    def _spread_to_nearby_baskets(
        self, baskets_by_item: scipy.sparse.csr_array, weights_by_distance: np.ndarray
    ) -> scipy.sparse.csr_array:
        """Puts weights on the same user's baskets around each basket that holds an item.

        Both the argument and the result are matrices of [items, baskets].
        """
        rows, baskets = baskets_by_item.nonzero()
        is_used = weights_by_distance > 0
        weights = weights_by_distance[is_used].astype(np.float32)
        nearby = baskets[:, None] + _DISTANCES[is_used]

        users = self._user_by_basket
        exists = (nearby >= 0) & (nearby < len(users))
        has_same_user = users.take(nearby, mode="clip") == users[baskets, None]
        entries, distances = np.nonzero(exists & has_same_user)
        coordinates = (rows[entries], nearby[entries, distances])
        return scipy.sparse.csr_array((weights[distances], coordinates), baskets_by_item.shape)


def _mark_largest(
    matrix: scipy.sparse.csr_array, items: np.ndarray, count: int
) -> scipy.sparse.csr_array:
    """Marks the `count` largest entries in each item's row. The item's own column ranks last."""
    entries = matrix.tocoo()
    values = np.where(entries.col == items[entries.row], 0, entries.data)
    by_row_descending = np.lexsort((-values, entries.row))
    ranks = np.arange(len(values)) - matrix.indptr[entries.row]
    largest = by_row_descending[ranks < count]
    coordinates = (entries.row[largest], entries.col[largest])
    return scipy.sparse.csr_array((np.ones(len(largest), bool), coordinates), matrix.shape)


def _mark_largest_ease_weights(
    known: KnownBaskets, items: np.ndarray, count: int
) -> scipy.sparse.csr_array:
    """Marks the `count` largest weights of each item. One that EASE does not cover gets none."""
    ease = known.ease
    shape = (len(items), len(known.codes))
    rows = np.flatnonzero(np.isin(items, ease.items))
    if not len(rows):
        return scipy.sparse.csr_array(shape, dtype=bool)
    count = min(count, len(ease.items))
    weights = ease.weights[ease.items.searchsorted(items[rows])]
    neighbours = ease.items[np.argpartition(weights, -count, 1)[:, -count:]]
    coordinates = (rows.repeat(count), neighbours.ravel())
    return scipy.sparse.csr_array((np.ones(neighbours.size, bool), coordinates), shape)


def _ease_weights(ease: Ease, items: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Returns the weight from each item to its neighbour, or 0 unless EASE covers both."""
    is_covered = np.isin(items, ease.items) & np.isin(neighbours, ease.items)
    rows = ease.items.searchsorted(items[is_covered])
    columns = ease.items.searchsorted(neighbours[is_covered])
    weights = np.zeros(len(items), np.float32)
    weights[is_covered] = ease.weights[rows, columns]
    return weights


def _values_at(matrix: scipy.sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns the matrix's value at each pair of a row and a column."""
    if not len(rows):
        return np.zeros(0, np.float32)
    matrix.sum_duplicates()  # This sorts each row, so that SciPy can use a binary search.
    return matrix[rows, columns]
