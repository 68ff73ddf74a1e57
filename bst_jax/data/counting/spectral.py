"""This file gives the next-item model's items their first embeddings, from counts.

Most items have too few events for gradient descent to place them well from a random start. The
counts already say which items belong together (see `neighbours.py`). So each item starts at its
*spectral embedding*: its entries in the leading eigenvectors of the graph of neighbours.

An item's *code* is its row in the embedding table.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from bst_jax.data.counting.neighbours import Neighbours

MAX_ITEMS = 2**16  # Only this many of the best-connected items are embedded, to bound the time.
# This share of the mean degree is added to each item's. Without it, every small island of items
# would take one of the eigenvectors for itself.
DEGREE_SMOOTHING = 0.1
_TOLERANCE = 5e-4  # of the eigenvalues
_JITTER = 1e-3


class SpectralEmbeddings(NamedTuple):
    """These are the embeddings of the items that have neighbours."""

    codes: np.ndarray  # [items]
    vectors: np.ndarray  # [items, width], each with a root mean square of 1


def spectral_embeddings(neighbours: Neighbours, width: int) -> SpectralEmbeddings:
    """Returns embeddings whose cosine is high for items that are close in the graph.

    With the symmetric closeness A and its row sums D, they are the leading eigenvectors of
    D^-½ A D^-½, each times its eigenvalue. The very first is left out, since it only follows D.
    A graph with too few items to fill the width gives no embeddings.
    """
    closeness = neighbours.closeness().maximum(0)
    graph = closeness + closeness.T
    degrees = graph.sum(1)
    codes = np.sort(np.argsort(-degrees, kind="stable")[:MAX_ITEMS])
    codes = codes[degrees[codes] > 0]
    if len(codes) <= 2 * width:
        return SpectralEmbeddings(codes[:0], np.zeros((0, width), np.float32))

    smoothed_degrees = degrees[codes] + DEGREE_SMOOTHING * degrees[codes].mean()
    scaling = scipy.sparse.diags_array(smoothed_degrees**-0.5)
    normalised = scaling @ graph[codes][:, codes] @ scaling
    values, vectors = _leading_eigenvectors(normalised, width + 1)
    vectors = (vectors * values)[:, :width]
    sizes = np.sqrt(np.square(vectors).mean(1, keepdims=True))
    return SpectralEmbeddings(codes, (vectors / sizes.clip(min=1e-12)).astype(np.float32))


def _leading_eigenvectors(
    matrix: scipy.sparse.csr_array, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the largest eigenvalues in ascending order, and their eigenvectors as columns.

    Every call gives the same result, so that all hosts and all repeats of a run agree.
    """
    rng = np.random.default_rng(0)
    start = rng.normal(size=matrix.shape[0]).astype(np.float32)
    # Where eigenvalues are equal, the solver restarts from a vector that it draws without a seed.
    # The jitter parts them. The 1 moves them away from 0, since the tolerance is a relative one.
    diagonal = 1 + _JITTER * rng.uniform(-1, 1, len(start)).astype(np.float32)
    shifted = matrix + scipy.sparse.diags_array(diagonal)
    values, vectors = scipy.sparse.linalg.eigsh(
        shifted, count, which="LA", v0=start, tol=_TOLERANCE
    )
    signs = np.where(start @ vectors < 0, -1, 1)  # An eigenvector's sign is arbitrary.
    return values - 1, vectors * signs
