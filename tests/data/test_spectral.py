"""The items' first embeddings, against a dense computation."""

import numpy as np
import pytest
from scipy import sparse

from bst_jax.data.counting import spectral
from bst_jax.data.counting.neighbours import MEASURES, Neighbours
from bst_jax.data.counting.spectral import DEGREE_SMOOTHING, spectral_embeddings


def neighbours_of(matrix):
    """The matrix becomes the measure `next`, whose weight in the closeness is 1."""
    entries = sparse.csr_array(matrix)
    values = np.zeros((entries.nnz, len(MEASURES)), np.float32)
    values[:, MEASURES.index("next")] = entries.data
    return Neighbours(entries.indptr, entries.indices, values)


def clustered(seed, items=60, clusters=4):
    """The first two codes have no neighbours, and some entries are negative, as EASE's can be."""
    rng = np.random.default_rng(seed)
    groups = np.arange(items) % clusters
    is_linked = rng.random((items, items)) < np.where(groups[:, None] == groups, 0.6, 0.05)
    matrix = is_linked * rng.uniform(-0.1, 1, (items, items))
    matrix[:2] = matrix[:, :2] = 0
    return matrix


@pytest.mark.parametrize("seed", range(5))
def test_the_embeddings_are_the_scaled_eigenvectors_after_the_first(seed):
    matrix = clustered(seed)
    codes, vectors = spectral_embeddings(neighbours_of(matrix), width=3)
    graph = (matrix.clip(0) + matrix.clip(0).T)[2:, 2:]
    degrees = graph.sum(1) + DEGREE_SMOOTHING * graph.sum(1).mean()
    values, expected = np.linalg.eigh(graph / np.sqrt(np.outer(degrees, degrees)))
    expected = (expected * values)[:, -4:-1]
    expected *= np.sqrt(3) / np.linalg.norm(expected, axis=1, keepdims=True)
    assert codes.tolist() == list(range(2, 60))
    np.testing.assert_allclose(vectors @ vectors.T, expected @ expected.T, atol=0.01)


def test_rounding_in_the_counts_hardly_moves_the_embeddings():
    matrix = clustered(0)
    noise = np.random.default_rng(1).normal(1, 1e-6, matrix.shape)
    first, second = (spectral_embeddings(neighbours_of(m), 3) for m in (matrix, matrix * noise))
    np.testing.assert_allclose(first.vectors, second.vectors, atol=0.01)


@pytest.mark.parametrize(
    "matrix",
    [
        np.zeros((40, 40)),
        np.ones((5, 5)),
        np.ones((40, 40)) - np.eye(40),
        np.kron(np.eye(20), [[0, 1], [1, 0]]),
        np.eye(40, k=1),
        np.pad(np.ones((1, 39)), ((0, 39), (1, 0))),
    ],
    ids=["no edges", "few items", "complete", "pairs", "chain", "star"],
)
def test_a_degenerate_graph_gives_the_same_finite_embeddings_each_time(matrix):
    codes, vectors = spectral_embeddings(neighbours_of(matrix), width=8)
    assert vectors.shape == (len(codes), 8) and np.isfinite(vectors).all()
    np.testing.assert_array_equal(vectors, spectral_embeddings(neighbours_of(matrix), 8).vectors)


def test_only_the_best_connected_items_are_embedded(monkeypatch):
    monkeypatch.setattr(spectral, "MAX_ITEMS", 20)
    matrix = clustered(0).clip(0)
    best = np.argsort(-(matrix + matrix.T).sum(1))[:20]
    assert spectral_embeddings(neighbours_of(matrix), 3).codes.tolist() == sorted(best)
