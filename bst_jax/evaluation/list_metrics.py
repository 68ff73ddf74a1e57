"""Metrics of each user's ranked list, against the items of their next basket."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from bst_jax.evaluation.statistics import CONFIDENCE


class Truth(NamedTuple):
    """The distinct items of each user's next basket, as pairs."""

    owners: np.ndarray
    columns: np.ndarray
    repeated: np.ndarray  # whether the user had the item before

    def where(self, kept: np.ndarray) -> "Truth":
        return Truth(*(x[kept] for x in self))


def by_user(top: np.ndarray, truth: Truth, cutoffs: Sequence[int]) -> dict[str, np.ndarray]:
    """Each metric for the users who have any item in `truth`. `top` is [users, k] columns."""
    sizes = np.bincount(truth.owners, minlength=len(top))
    pairs, ranks = np.nonzero(top[truth.owners] == truth.columns[:, None])
    gains, metrics = 1 / np.log2(2 + np.arange(max(top.shape[1], sizes.max()))), {}
    for k in cutoffs:
        owners = truth.owners[pairs[ranks < k]]
        hits = np.bincount(owners, minlength=len(top))[sizes > 0]
        gained = np.bincount(owners, gains[ranks[ranks < k]], len(top))[sizes > 0]
        metrics[f"hit_rate@{k}"] = (hits > 0).astype(float)
        metrics[f"recall@{k}"] = hits / sizes[sizes > 0]
        metrics[f"ndcg@{k}"] = gained / gains.cumsum()[np.minimum(sizes[sizes > 0], k) - 1]
    return metrics


def interval(values: np.ndarray) -> list[float] | None:
    """Of the mean over the users."""
    if len(values) < 2:
        return None
    error = values.std(ddof=1) / np.sqrt(len(values))
    margin = stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * error
    return [float(values.mean() - margin), float(values.mean() + margin)]


def summarize(top: np.ndarray, truth: Truth, cutoffs: Sequence[int], items: int) -> dict:
    def means(own: Truth) -> dict:
        metrics = by_user(top, own, cutoffs)
        users = len(next(iter(metrics.values())))
        return {name: float(x.mean()) if users else None for name, x in metrics.items()} | {
            "users": users,
            "intervals": {name: interval(x) for name, x in metrics.items()},
        }

    coverage = {f"coverage@{k}": len(np.setdiff1d(top[:, :k], -1)) / items for k in cutoffs}
    parts = {"repeat": truth.where(truth.repeated), "new": truth.where(~truth.repeated)}
    return means(truth) | coverage | {name: means(own) for name, own in parts.items()}
