"""EASE (Steck, arXiv 1905.03375) is a ridge regression of each item on all the other items.

With the users-by-items matrix X and P = (XᵀX + λI)⁻¹, its weights are B[i, j] = −P[i, j] / P[j, j],
with a diagonal of zeros. A user's score for item j is the sum of B[i, j] over the user's items i.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from bst_jax.core.chunks import row_chunks

MAX_ITEMS = 8192  # EASE inverts a matrix of items by items, so it keeps only the most popular.
RIDGE = 60.0  # λ is this times the square root of the mean number of users of an item.
_ROWS_PER_CHUNK = 1024


class Ease(NamedTuple):
    """An `Ease` holds the fitted weights among the items that it covers."""

    items: np.ndarray  # the covered items, as ascending columns of the users-by-items matrix
    weights: np.ndarray  # B, whose rows and columns are indices into `items`


def fit_ease(interactions: scipy.sparse.csr_array) -> Ease:
    """Fits EASE to a [users, items] matrix that holds a 1 where the user had the item."""
    users_by_item = interactions.sum(0)
    items = np.argsort(-users_by_item, kind="stable")[:MAX_ITEMS]
    items = np.sort(items[users_by_item[items] > 1])  # An item of a single user teaches nothing.
    if not len(items):
        return Ease(items, np.zeros((0, 0), np.float32))

    gram = _gram_matrix(interactions[:, items])
    gram[np.diag_indices_from(gram)] += RIDGE * np.sqrt(users_by_item[items].mean())

    # The matrix is symmetric, and its transpose has the layout that LAPACK inverts in place.
    cholesky, _ = scipy.linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
    inverse, _ = scipy.linalg.lapack.spotri(cholesky, overwrite_c=True)
    upper_triangle = np.triu(inverse)  # LAPACK fills only this half.
    diagonal = upper_triangle.diagonal().copy()
    weights = upper_triangle + upper_triangle.T
    weights /= -diagonal
    np.fill_diagonal(weights, 0)
    return Ease(items, np.ascontiguousarray(weights))


def _gram_matrix(interactions: scipy.sparse.csr_array) -> np.ndarray:
    """Returns XᵀX as a dense array. Each sparse product covers only a chunk, to save memory."""
    item_count = interactions.shape[1]
    by_item = interactions.T.tocsr()
    gram = np.empty((item_count, item_count), np.float32)
    for chunk in row_chunks(item_count, _ROWS_PER_CHUNK):
        (by_item[chunk] @ interactions).toarray(out=gram[chunk])
    return gram
