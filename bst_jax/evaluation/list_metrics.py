"""This module measures each user's ranked list against the items of their next basket.

An argument named `top` is a [users, k] array of each user's best items, the best first. It holds
each item's column, which is its index in the catalogue, and −1 where too few items were left. A
metric's name ends in its cutoff, as in "recall@10". The formulas are in `metrics.py`.

A *basket* is one user's positive events at one timestamp.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from bst_jax.core.errors import UserError
from bst_jax.evaluation.metrics import metric_named
from bst_jax.evaluation.statistics import CONFIDENCE


class Truth(NamedTuple):
    """`Truth` lists the distinct items of each user's next basket, as (user, item) pairs."""

    user_indices: np.ndarray  # the index of the pair's user, which is their row in `top`
    columns: np.ndarray  # the index of its item in the catalogue
    repeated: np.ndarray  # whether the user had the item before

    def where(self, mask: np.ndarray) -> "Truth":
        """Returns the pairs at which the mask is True."""
        return Truth(self.user_indices[mask], self.columns[mask], self.repeated[mask])

    def of_users(self, mask: np.ndarray) -> "Truth":
        """Returns the pairs of the users at which the mask is True, who are numbered anew."""
        kept = self.where(mask[self.user_indices])
        new_indices = mask.cumsum() - 1
        return kept._replace(user_indices=new_indices[kept.user_indices])


def metrics_by_user(top: np.ndarray, truth: Truth, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns each named metric's value for each user who has any item in `truth`."""
    basket_sizes = np.bincount(truth.user_indices, minlength=len(top))
    has_basket = basket_sizes > 0
    basket_sizes = basket_sizes[has_basket]
    hit_pairs, hit_ranks = np.nonzero(top[truth.user_indices] == truth.columns[:, None])
    hit_users = truth.user_indices[hit_pairs]

    metrics = {}
    for name in names:
        k = _cutoff(name)
        is_within_cutoff = hit_ranks < k
        hits_UK = np.zeros((len(top), k), bool)
        hits_UK[hit_users[is_within_cutoff], hit_ranks[is_within_cutoff]] = True
        values = np.zeros(0)
        if has_basket.any():
            values = np.asarray(metric_named(name)(hits_UK[has_basket], basket_sizes), float)
        if values.shape != basket_sizes.shape or not np.isfinite(values).all():
            raise UserError(f"The metric {name} must return a finite number for each user.")
        metrics[name] = values
    return metrics


def interval(values: np.ndarray) -> list[float] | None:
    """Returns Student's interval of the mean of n values: mean ± t(n − 1) · deviation / √n.

    It is None for fewer than two values.
    """
    if len(values) < 2:
        return None
    standard_error = values.std(ddof=1) / np.sqrt(len(values))
    margin = scipy.special.stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * standard_error
    return [float(values.mean() - margin), float(values.mean() + margin)]


def mean_metrics(top: np.ndarray, truth: Truth, names: Sequence[str]) -> dict:
    """Returns each metric's mean over the users, with their number and the means' intervals."""
    metrics = metrics_by_user(top, truth, names)
    user_count = len(metrics[names[0]])
    means = {name: float(values.mean()) if user_count else None for name, values in metrics.items()}
    intervals = {name: interval(values) for name, values in metrics.items()}
    return means | {"users": user_count, "intervals": intervals}


def gini(counts: np.ndarray, item_count: int) -> float:
    """Returns the Gini coefficient of how often each item of the catalogue is listed.

    With the counts c of all n items in ascending order, it is Σ (2i + 1 − n) · c[i] / (n · Σ c).
    It is 0 if all items are listed equally often, and nears 1 if one item fills all lists.
    `counts` leaves out the items that are never listed.
    """
    ranks = np.arange(item_count - len(counts), item_count)
    weighted_sum = (2 * ranks + 1 - item_count) @ np.sort(counts)
    return float(weighted_sum / (item_count * max(counts.sum(), 1)))


def summarize(top: np.ndarray, truth: Truth, names: Sequence[str], item_count: int) -> dict:
    """Returns one ranker's entry in metrics.json.

    It holds the mean metrics. For each cutoff, it holds the coverage, which is the share of the
    catalogue that is in anyone's list, and the Gini coefficient. Under "repeat" and "new" it holds
    the mean metrics against only the items that the user had before, and against only the others.
    """
    summary = mean_metrics(top, truth, names)
    for k in dict.fromkeys(_cutoff(name) for name in names):
        listed = top[:, :k]
        _, counts = np.unique(listed[listed >= 0], return_counts=True)
        summary[f"coverage@{k}"] = len(counts) / item_count
        summary[f"gini@{k}"] = gini(counts, item_count)
    summary["repeat"] = mean_metrics(top, truth.where(truth.repeated), names)
    summary["new"] = mean_metrics(top, truth.where(~truth.repeated), names)
    return summary


def _cutoff(name: str) -> int:
    """Returns the 10 of "recall@10"."""
    return int(name.partition("@")[2])
