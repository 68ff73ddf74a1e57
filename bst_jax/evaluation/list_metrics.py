"""Metrics of each user's ranked list, against the items of their next basket."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from bst_jax.core.errors import UserError
from bst_jax.evaluation.metrics import metric_named
from bst_jax.evaluation.statistics import CONFIDENCE


class Truth(NamedTuple):
    """The distinct items of each user's next basket, as pairs."""

    owners: np.ndarray
    columns: np.ndarray
    repeated: np.ndarray  # whether the user had the item before

    def where(self, kept: np.ndarray) -> "Truth":
        return Truth(*(x[kept] for x in self))


def by_user(top: np.ndarray, truth: Truth, names: Sequence[str]) -> dict[str, np.ndarray]:
    """These metrics for the users who have any item in `truth`. `top` is [users, k] columns."""
    sizes, metrics = np.bincount(truth.owners, minlength=len(top)), {}
    pairs, ranks = np.nonzero(top[truth.owners] == truth.columns[:, None])
    for name in names:
        k = int(name.partition("@")[2])
        hits = np.zeros((len(top), k), bool)
        hits[truth.owners[pairs[ranks < k]], ranks[ranks < k]] = True
        hits, own = hits[sizes > 0], sizes[sizes > 0]
        metrics[name] = np.asarray(metric_named(name)(hits, own) if len(own) else own, float)
        if metrics[name].shape != own.shape or not np.isfinite(metrics[name]).all():
            raise UserError(f"The metric {name} must return a finite number for each user.")
    return metrics


def interval(values: np.ndarray) -> list[float] | None:
    """Of the mean over the users."""
    if len(values) < 2:
        return None
    error = values.std(ddof=1) / np.sqrt(len(values))
    margin = stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * error
    return [float(values.mean() - margin), float(values.mean() + margin)]


def means(top: np.ndarray, truth: Truth, names: Sequence[str]) -> dict:
    metrics = by_user(top, truth, names)
    users = len(next(iter(metrics.values())))
    return {name: float(x.mean()) if users else None for name, x in metrics.items()} | {
        "users": users,
        "intervals": {name: interval(x) for name, x in metrics.items()},
    }


def gini(counts: np.ndarray, items: int) -> float:
    """Of how often each of so many items is listed. `counts` leaves out those that never are."""
    ranks = np.arange(items - len(counts), items)
    return float((2 * ranks + 1 - items) @ np.sort(counts) / (items * max(counts.sum(), 1)))


def summarize(top: np.ndarray, truth: Truth, names: Sequence[str], items: int) -> dict:
    spread: dict = {}
    for k in dict.fromkeys(int(name.partition("@")[2]) for name in names):
        counts = np.unique(top[:, :k][top[:, :k] >= 0], return_counts=True)[1]
        spread |= {f"coverage@{k}": len(counts) / items, f"gini@{k}": gini(counts, items)}
    parts = {"repeat": truth.where(truth.repeated), "new": truth.where(~truth.repeated)}
    return means(top, truth, names) | spread | {n: means(top, x, names) for n, x in parts.items()}
