"""This module measures how well scores order the rows within each request.

A request is the list of items that a user was shown at one time. With its rows ranked from 1 by
their scores, its metrics are:

    AUC      the share of its (positive, negative) pairs in which the positive scores higher
    MRR      1 / the rank of its first positive
    NDCG@10  Σ label / log₂(1 + rank) over the first ten rows, divided by that of the best order

Rows with equal scores form a tie. Each metric is its expected value if every tie were shuffled.
"""

from typing import NamedTuple

import numpy as np
import scipy

from bst_jax.data.store.indexes import changes
from bst_jax.evaluation.row_metrics import group_aucs

CUTOFF = 10
NAMES = ("auc", "mrr", f"ndcg@{CUTOFF}")


class RequestMetrics(NamedTuple):
    """These are the metrics of each request that has both a positive and a negative row."""

    positive_rows: np.ndarray  # the index, among the given rows, of each request's first positive
    values: dict[str, np.ndarray]  # each request's value, for each of NAMES


def by_request(labels: np.ndarray, scores: np.ndarray, requests: np.ndarray) -> RequestMetrics:
    """Returns the metrics of each request that has both labels, in the order of their numbers.

    Args:
        labels: Each row's label. A row with −1 has none, and is left out.
        scores: Each row's score.
        requests: The number of each row's request.
    """
    labelled = np.flatnonzero(labels >= 0)
    if not len(labelled):
        return RequestMetrics(labelled, dict.fromkeys(NAMES, np.zeros(0)))
    order = labelled[np.lexsort((-scores[labelled], requests[labelled]))]
    ranked = _RankedRows(labels[order].astype(np.int64), scores[order], requests[order])

    aucs, _ = group_aucs(ranked.labels, ranked.scores, ranked.request)
    has_both_labels = ~np.isnan(aucs)
    columns = (aucs, ranked.reciprocal_ranks(), ranked.ndcgs())
    values = {name: column[has_both_labels] for name, column in zip(NAMES, columns, strict=True)}

    is_positive = ranked.labels == 1
    first_positives = np.full(len(aucs), order.max())
    np.minimum.at(first_positives, ranked.request[is_positive], order[is_positive])
    return RequestMetrics(first_positives[has_both_labels], values)


class _RankedRows:
    """These are rows that are sorted by request, and then from the highest score to the lowest."""

    def __init__(self, labels: np.ndarray, scores: np.ndarray, requests: np.ndarray) -> None:
        starts_request = changes(requests)
        starts_tie = changes(requests, scores)
        tie = starts_tie.cumsum() - 1

        # Each of these arrays has one value for each row.
        self.labels = labels
        self.scores = scores
        self.request = starts_request.cumsum() - 1  # numbered anew, from 0
        self._request_start = np.flatnonzero(starts_request)[self.request]
        self._tie_start = np.flatnonzero(starts_tie)[tie]
        self._rank = np.arange(len(labels)) - self._request_start  # from 0
        self._tie_size = np.bincount(tie)[tie]
        self._tie_positives = np.bincount(tie, labels)[tie]

        self._request_positives = np.bincount(self.request, labels).astype(np.int64)

    def ndcgs(self) -> np.ndarray:
        """Returns each request's NDCG. A row of a tie counts with the tie's mean label."""
        discounts = 1 / np.log2(2 + np.arange(CUTOFF))
        row_discounts = np.append(discounts, 0)[np.minimum(self._rank, CUTOFF)]
        mean_labels = self._tie_positives / self._tie_size
        dcgs = np.bincount(self.request, mean_labels * row_discounts)
        ideal_dcgs = discounts.cumsum()[np.minimum(self._request_positives, CUTOFF) - 1]
        return dcgs / ideal_dcgs

    def reciprocal_ranks(self) -> np.ndarray:
        """Returns each request's expected 1 / rank of its first positive.

        That positive lies in the first tie that has any. Say that tie has n rows and k positives.
        The first positive lands at its index i if the other k − 1 all lie behind it, which has the
        chance C(n − i − 1, k − 1) / C(n, k).
        """
        positives_before = self.labels.cumsum() - self.labels
        none_before_tie = positives_before[self._tie_start] == positives_before[self._request_start]
        index_in_tie = np.arange(len(self.labels)) - self._tie_start
        leaves_room = self._tie_size - index_in_tie >= self._tie_positives
        can_be_first = none_before_tie & (self._tie_positives > 0) & leaves_room

        n = self._tie_size[can_be_first]
        k = self._tie_positives[can_be_first]
        i = index_in_tie[can_be_first]
        chances = np.exp(_log_choose(n - i - 1, k - 1) - _log_choose(n, k))
        terms = chances / (self._rank[can_be_first] + 1)
        return np.bincount(self.request[can_be_first], terms, len(self._request_positives))


def sum_by_key(keys: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct keys in ascending order, and for each the sum of its rows of `table`."""
    distinct_keys, key_indices = np.unique(keys, return_inverse=True)
    sums = [np.bincount(key_indices, column) for column in table.T]
    return distinct_keys, np.column_stack(sums)


def _log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Returns the logarithm of the binomial coefficient C(n, k)."""
    log_gamma = scipy.special.gammaln
    return log_gamma(n + 1) - log_gamma(k + 1) - log_gamma(n - k + 1)
