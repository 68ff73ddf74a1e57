"""Each item's closest items, with several measures of how close they are."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.counting.known_baskets import KnownBaskets

MOST_NEIGHBOURS, MOST_ENTRIES = 128, 2**23  # of one item, and of all
LARGEST_BASKET = 1000  # A larger one says little about its items, and has too many pairs.
REACH = 12  # baskets
# How much a pair counts, by the number of baskets from the user's item to its neighbour.
_STEPS = np.arange(-REACH, REACH + 1)
SPANS = {
    "next": 1.0 * (_STEPS == 1),
    "after": 0.8**_STEPS * (_STEPS > 1),
    "before": 0.7**-_STEPS * (_STEPS < 0),
    "together": 1.0 * (_STEPS == 0),
}
MEASURES = ("ease", *SPANS)
_PAIRS_AT_ONCE = 2**22


class Neighbours(NamedTuple):
    """A sparse matrix of item codes by item codes, whose entries hold each of the MEASURES."""

    starts: np.ndarray  # of each code's entries, and then their end
    codes: np.ndarray
    values: np.ndarray


def neighbours_of(known: KnownBaskets, table_rows: int) -> Neighbours:
    """Half are chosen by EASE, and half by how often they came near the item, for their size."""
    counts = known.counts()
    kept = (known.codes >= FIRST_CODE) & (counts > 1)
    half = max(min(MOST_NEIGHBOURS, MOST_ENTRIES // max(int(kept.sum()), 1)) // 2, 1)
    usual = np.bincount(known.baskets).take(known.baskets) <= LARGEST_BASKET
    contents = known.by_item(known.baskets, usual & kept.take(known.items)).sign()
    contents.eliminate_zeros()
    users = known.users[np.diff(known.baskets, prepend=-1) > 0]  # of each basket
    by_item, shrink = contents.T.tocsr(), (counts.clip(1) ** -0.5).astype(np.float32)
    pairs = by_item @ np.convolve(contents.sum(1) + 1, np.ones(len(_STEPS)))[REACH:-REACH]
    entries = [(np.zeros(0, np.int32),) * 2 + (np.zeros((0, len(MEASURES)), np.float32),)]
    for items in _blocks(np.flatnonzero(kept), pairs):
        held = by_item[items]
        near = [_shifted(held, users, weights) @ contents for weights in SPANS.values()]
        of_ease = _largest_weights(known, items, half)
        chosen = _largest(sum(near) @ sparse.diags_array(shrink), half, items) + of_ease
        rows, others = chosen.nonzero()
        rows, others = (x[kept[others] & (others != items[rows])] for x in (rows, others))
        sizes = shrink[items[rows]] * shrink[others]
        measures = [
            _weights(known, items[rows], others),
            *(_at(x, rows, others) * sizes for x in near),
        ]
        entries.append((known.codes[items[rows]], known.codes[others], np.stack(measures, 1)))
    own, others, values = map(np.concatenate, zip(*entries, strict=True))
    order = np.argsort(own, kind="stable")
    starts = own[order].searchsorted(np.arange(table_rows + 1))
    return Neighbours(starts, others[order], values[order])


def _shifted(held: sparse.csr_array, users: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """[items, baskets]: these weights, at a user's baskets around each one that `held` an item."""
    (rows, baskets), steps = held.nonzero(), _STEPS[weights > 0]
    others = baskets[:, None] + steps
    same = users.take(others, mode="clip") == users[baskets, None]
    entries, at = np.nonzero(same & (others >= 0) & (others < len(users)))
    values = weights[weights > 0].astype(np.float32)[at]
    return sparse.csr_array((values, (rows[entries], others[entries, at])), held.shape)


def _blocks(items: np.ndarray, pairs: np.ndarray) -> list[np.ndarray]:
    """Runs of these items that have about _PAIRS_AT_ONCE of the `pairs`."""
    block = np.cumsum(pairs[items], dtype=np.float64) // _PAIRS_AT_ONCE
    return np.split(items, np.flatnonzero(np.diff(block)) + 1) if len(items) else []


def _largest(matrix: sparse.csr_array, most: int, items: np.ndarray) -> sparse.csr_array:
    """Ones at the `most` largest entries of each item's row. Its own column comes last."""
    entries = matrix.tocoo()
    order = np.lexsort((-entries.data * (entries.col != items[entries.row]), entries.row))
    order = order[np.arange(len(order)) - matrix.indptr[entries.row] < most]
    places = entries.row[order], entries.col[order]
    return sparse.csr_array((np.ones(len(order), bool), places), matrix.shape)


def _largest_weights(known: KnownBaskets, items: np.ndarray, most: int) -> sparse.csr_array:
    """The same for these items' rows of EASE, which are dense."""
    ease = known.ease
    (rows,), most = np.isin(items, ease.items).nonzero(), min(most, len(ease.items))
    weights = ease.weights[ease.items.searchsorted(items[rows])]
    best = ease.items[np.argpartition(weights, -most, 1)[:, -most:]] if len(rows) else rows
    places = rows.repeat(most), best.ravel()
    return sparse.csr_array((np.ones(best.size, bool), places), (len(items), len(known.codes)))


def _weights(known: KnownBaskets, items: np.ndarray, others: np.ndarray) -> np.ndarray:
    ease, weights = known.ease, np.zeros(len(items), np.float32)
    both = np.isin(items, ease.items) & np.isin(others, ease.items)
    weights[both] = ease.weights[tuple(ease.items.searchsorted([items[both], others[both]]))]
    return weights


def _at(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    matrix.sum_duplicates()  # Sorted rows are searched by halving.
    return matrix[rows, columns] if len(rows) else np.zeros(0, np.float32)
