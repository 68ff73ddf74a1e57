"""EASE (Steck, arXiv 1905.03375): a ridge regression of each item on all the others."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

MOST_ITEMS = 8192  # It inverts a matrix of items by items, so it keeps the most frequent.
RIDGE = 60.0  # times the root of an item's mean number of users
_ROWS_AT_ONCE = 1024


class Ease(NamedTuple):
    items: np.ndarray  # ascending
    weights: np.ndarray  # from an item that a user had, to another; by their places in `items`


def ease_of(had: sparse.csr_array) -> Ease:
    """`had` is [users, items], and holds ones. An item of a single user has nothing to teach."""
    users = had.sum(0)
    items = np.argsort(-users, kind="stable")[:MOST_ITEMS]
    items = np.sort(items[users[items] > 1])
    if not len(items):
        return Ease(items, np.zeros((0, 0), np.float32))
    had, gram = had[:, items], np.empty((len(items), len(items)), np.float32)
    by_item = had.T.tocsr()
    for start in range(0, len(items), _ROWS_AT_ONCE):
        (by_item[start : start + _ROWS_AT_ONCE] @ had).toarray(out=gram[start:][:_ROWS_AT_ONCE])
    gram[np.diag_indices_from(gram)] += RIDGE * np.sqrt(users[items].mean())
    factor, _ = linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
    inverse = np.triu(linalg.lapack.spotri(factor, overwrite_c=True)[0])
    diagonal = inverse.diagonal().copy()
    weights = inverse + inverse.T
    weights /= -diagonal
    np.fill_diagonal(weights, 0)
    return Ease(items, np.ascontiguousarray(weights))
