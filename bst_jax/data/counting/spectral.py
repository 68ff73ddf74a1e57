"""This file gives the next-item model's items their first embeddings, from counts.

Most items have too few events for gradient descent to place them well from a random start. The
counts already say which items belong together (see `neighbours.py`). So each item starts at its
*spectral embedding*: its entries in the leading eigenvectors of the graph of neighbours.

An item's *code* is its row in the embedding table.
"""

from typing import NamedTuple

import numpy as np
import scipy

from bst_jax.data.counting.neighbours import Neighbours

MAX_ITEMS = 2**16  # Only this many of the best-connected items are embedded, to bound the time.
# This share of the mean degree is added to each item's. Without it, every small island of items
# would take one of the eigenvectors for itself.
DEGREE_SMOOTHING = 0.1
_TOLERANCE = 1e-3  # of the eigenvalues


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
    start = np.random.default_rng(0).normal(size=len(codes)).astype(np.float32)
    values, vectors = scipy.sparse.linalg.eigsh(
        normalised, width + 1, which="LA", v0=start, tol=_TOLERANCE
    )

    # An eigenvector's sign is arbitrary. It is fixed here, so that all hosts agree on it.
    signs = np.where(start @ vectors < 0, -1, 1)
    vectors = (vectors * signs * values)[:, :width]  # The eigenvalues ascend.
    sizes = np.sqrt(np.square(vectors).mean(1, keepdims=True))
    return SpectralEmbeddings(codes, (vectors / sizes.clip(min=1e-12)).astype(np.float32))
