"""How well scores order the rows of each request. Tied rows count as if they were shuffled."""

import numpy as np
from scipy.special import gammaln

from bst_jax.data.store.indexes import changes
from bst_jax.evaluation.row_metrics import group_aucs

CUTOFF = 10
NAMES = ("auc", "mrr", f"ndcg@{CUTOFF}")


def by_request(
    labels: np.ndarray, scores: np.ndarray, requests: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """For the requests that have both labels: the place of a positive row of each, and NAMES.

    The MRR is that of the first positive. Rows with the label −1 have none, and are left out.
    """
    if not len(known := np.flatnonzero(labels >= 0)):
        return known, dict.fromkeys(NAMES, np.zeros(0))
    order = known[np.lexsort((-scores[known], requests[known]))]
    labels, scores, requests = labels[order].astype(np.int64), scores[order], requests[order]
    new_request, new_score = changes(requests), changes(requests, scores)
    request, tie = new_request.cumsum() - 1, new_score.cumsum() - 1
    places, earlier = np.arange(len(order)), labels.cumsum() - labels
    rank, in_tie = places - places[new_request][request], places - places[new_score][tie]
    tied, hits = np.bincount(tie)[tie], np.bincount(tie, labels)[tie]
    positives = np.bincount(request, labels).astype(np.int64)

    gains = 1 / np.log2(2 + np.arange(CUTOFF))
    gained = np.bincount(request, hits / tied * np.r_[gains, 0][np.minimum(rank, CUTOFF)])
    # The chance that a row is the first positive: the others of its tie must lie behind it.
    first = (earlier[new_score][tie] == earlier[new_request][request]) & (hits > 0)
    first &= tied - in_tie >= hits
    n, k, before = tied[first], hits[first], in_tie[first]
    chance = np.exp(_log_choose(n - before - 1, k - 1) - _log_choose(n, k))
    reciprocal = np.bincount(request[first], chance / (rank[first] + 1), len(positives))

    aucs = group_aucs(labels, scores, request)[0]
    both = ~np.isnan(aucs)
    ndcg = gained / gains.cumsum()[np.minimum(positives, CUTOFF) - 1]
    clicked = np.full(len(positives), order.max())
    np.minimum.at(clicked, request[labels == 1], order[labels == 1])
    return clicked[both], dict(zip(NAMES, (aucs[both], reciprocal[both], ndcg[both]), strict=True))


def summed_by(keys: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, and for each the sums of its rows."""
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.column_stack([np.bincount(places, column) for column in columns.T])


def _log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
