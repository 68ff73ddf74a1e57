"""This module names the metrics that can select a checkpoint or decide a sweep.

There are three kinds, and a metric's name tells its kind:

- A row metric, such as "auc", is one number for all of a split's scored rows.
- A request metric, such as "requests.auc", is a mean over the requests (see `request_metrics.py`).
- A list metric, such as "recall@10", is a mean over the users, for their best items of the whole
  catalogue.

A custom metric is a subclass of `RowMetric` or `ListMetric`, and is named as `module:Class` or as
`module:Class@10`. The name "auto" means the request AUC if there is one, and otherwise the AUC.

A built-in metric with the prefix "replay.", such as "replay.auc", is that of the model that went on
learning from the held-out rows. Without the prefix, a metric is that of the frozen weights.

A *request* is the list of items that a user was shown at one time. A *basket* is one user's
positive events at one timestamp. A *sweep* trains and compares several configs. It may test on
several *periods*, which are separate stretches of the log.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.core.imports import import_reference
from bst_jax.evaluation.request_metrics import CUTOFF
from bst_jax.evaluation.row_metrics import (
    Influence,
    auc_influence,
    logloss_influence,
    probabilities,
)
from bst_jax.evaluation.statistics import Estimate

JACKKNIFE_GROUPS = 50  # The jackknife divides the users into this many groups.


class Metric:
    """A `Metric` says what it is called, and which direction is better."""

    title = ""  # its name in reports; the default is the name of its class
    higher_is_better = True


class RowMetric(Metric):
    """A `RowMetric` gives one number for a split's scored rows. A subclass defines `__call__`."""

    def __call__(self, labels: np.ndarray, scores: np.ndarray, users: np.ndarray) -> float:
        """Returns the metric, from each row's label, predicted probability and user's number."""
        raise NotImplementedError

    def estimate(
        self, labels: np.ndarray, seeds: list[np.ndarray], users: np.ndarray, ids: np.ndarray
    ) -> Estimate:
        """Returns the metric of each seed, and each group of users' influence on it.

        A group's influence is about how far the metric would fall without it. It comes from a
        jackknife, which works for any metric. With G groups, and m[g] for the metric without group
        g, it is (mean(m) − m[g]) · (1 − 1 / G).

        Args:
            labels: Each row's label.
            seeds: For each seed, its scores of the rows.
            users: Each row's user, as an index into `ids`.
            ids: The users' ids. Their hash gives a user the same group in every period.
        """
        group_of_user = np.array([crc32(user_id.encode()) % JACKKNIFE_GROUPS for user_id in ids])
        group_of_row = group_of_user[users]
        groups = np.unique(group_of_row)
        masks = [group_of_row != group for group in groups]

        def without_each_group(scores: np.ndarray) -> list[float]:
            return [self(labels[mask], scores[mask], users[mask]) for mask in masks]

        left_out_SG = np.array([without_each_group(scores) for scores in seeds])
        # If the metric is a mean, this gives (the group's mean − the overall mean) / G for equal
        # groups. So `statistics.py` can treat each group as one user.
        influence_SG = (left_out_SG.mean(1, keepdims=True) - left_out_SG) * (1 - 1 / len(groups))
        values_S = np.array([self(labels, scores, users) for scores in seeds])
        return Estimate(values_S, groups, influence_SG)


class ListMetric(Metric):
    """A `ListMetric` gives a number for each user's best K items. A subclass defines `__call__`."""

    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        """Returns the metric of each of U users.

        Args:
            hits_UK: Whether each listed item, from the best, is in the user's next basket.
            sizes_U: The number of items in that basket, which is at least 1.
        """
        raise NotImplementedError


@dataclass
class _AnalyticRowMetric(RowMetric):
    """This is a row metric with a formula for each row's influence, so it needs no jackknife."""

    influence: Callable[[np.ndarray, np.ndarray], Influence]
    title: str
    higher_is_better: bool = True

    def estimate(
        self, labels: np.ndarray, seeds: list[np.ndarray], users: np.ndarray, ids: np.ndarray
    ) -> Estimate:
        by_seed = (self.influence(labels, scores) for scores in seeds)
        return Estimate.from_rows(by_seed, users)._replace(users_U=ids)


@dataclass
class _RequestMetric(Metric):
    """This only gives a request metric its title. `request_metrics.py` computes them all."""

    title: str


class HitRate(ListMetric):
    """The hit rate is 1 if any listed item is in the basket, and otherwise 0."""

    title = "hit rate"

    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        return hits_UK.max(1).astype(float)


class Recall(ListMetric):
    """The recall is the share of the basket that is listed: hits / basket size."""

    title = "recall"

    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        return hits_UK.sum(1) / sizes_U


class NDCG(ListMetric):
    """The NDCG is Σ hit / log₂(1 + rank), with ranks from 1, over that sum for a perfect list."""

    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        k = hits_UK.shape[1]
        discounts_K = 1 / np.log2(2 + np.arange(k))
        ideal_U = discounts_K.cumsum()[np.minimum(sizes_U, k) - 1]
        return hits_UK @ discounts_K / ideal_U


AUTO = "auto"
REQUEST_AUC = "requests.auc"
REPLAY = "replay."

ROW_METRICS: dict[str, Metric] = {
    "auc": _AnalyticRowMetric(auc_influence, "AUC"),
    "logloss": _AnalyticRowMetric(logloss_influence, "log loss", higher_is_better=False),
}
LIST_METRICS: dict[str, Metric] = {"hit_rate": HitRate(), "recall": Recall(), "ndcg": NDCG()}
REQUEST_METRICS: dict[str, Metric] = {
    REQUEST_AUC: _RequestMetric("request AUC"),
    "requests.mrr": _RequestMetric("request MRR"),
    f"requests.ndcg@{CUTOFF}": _RequestMetric("request NDCG"),
}


def is_replay_metric(name: str) -> bool:
    """Returns whether the name is that of a replay's metric. "replay.py:Gain" is a custom one."""
    return name.startswith(REPLAY) and ":" not in name


def frozen_name(name: str) -> str:
    """Returns the name of the same metric of the frozen weights, such as "auc" for "replay.auc"."""
    return name.removeprefix(REPLAY) if is_replay_metric(name) else name


def is_list_metric(name: str) -> bool:
    """Returns whether the name is that of a list metric, built-in or custom."""
    return "@" in name and frozen_name(name) not in REQUEST_METRICS


def is_custom_row_metric(name: str) -> bool:
    """Returns whether the name is that of a user-defined `RowMetric`."""
    return ":" in name and not is_list_metric(name)


def resolve_auto(name: str, valid: dict) -> str:
    """Returns the name, with "auto" resolved for a run that has these validation metrics."""
    if frozen_name(name) != AUTO:
        return name
    return name.replace(AUTO, REQUEST_AUC if "requests" in valid else "auc")


def metric_named(name: str) -> Any:
    """Returns the `Metric` of a name. It imports a custom one, and "auto" gives the AUC."""
    name = frozen_name(name)
    if name == AUTO:
        return ROW_METRICS["auc"]
    if name in REQUEST_METRICS:
        return REQUEST_METRICS[name]
    if is_list_metric(name):
        without_cutoff = name.partition("@")[0]
        built_in = LIST_METRICS.get(without_cutoff)
        return built_in or import_reference(without_cutoff, "The metric", ListMetric)()
    return ROW_METRICS.get(name) or import_reference(name, "The metric", RowMetric)()


def check_metric(key: str, name: str, cutoffs: tuple[int, ...], of_replay: bool = False) -> None:
    """Refuses a `name` that is no metric, or whose cutoff is not among `cutoffs`.

    `key` is the config key that holds the name. A custom metric is not imported here, since a
    stored config may come from anyone. A replay's metric is allowed only with `of_replay`.
    """
    built_in = [AUTO, *ROW_METRICS, *REQUEST_METRICS]
    for k in cutoffs:
        built_in += [f"{metric}@{k}" for metric in LIST_METRICS]
    without_cutoff, _, cutoff = name.partition("@")
    is_custom = ":" in without_cutoff and (not cutoff or cutoff in map(str, cutoffs))
    if (frozen_name(name) if of_replay else name) not in built_in and not is_custom:
        prefixed = f", or one of them after {REPLAY!r}" if of_replay else ""
        raise UserError(
            f"{key} cannot be {name!r}. Use one of: {', '.join(built_in)}{prefixed}; or change "
            "train.ranking_k; or name a metric of your own as module:Class."
        )


def custom_row_metric(
    name: str, labels: np.ndarray, logits: np.ndarray, users: np.ndarray
) -> float:
    """Returns the value of a user-defined row metric, over the rows that have a label."""
    has_label = labels >= 0
    metric = metric_named(name)
    value = float(metric(labels[has_label], probabilities(logits[has_label]), users[has_label]))
    if not math.isfinite(value):
        raise UserError(f"The metric {name} returned {value}. Return a finite number.")
    return value


def title(name: str) -> str:
    """Returns a metric's name as reports show it, such as "hit rate@10" for "hit_rate@10"."""
    metric = metric_named(name)
    _, at_sign, cutoff = name.partition("@")
    prefix = "replay " if is_replay_metric(name) else ""
    return prefix + (metric.title or type(metric).__name__) + at_sign + cutoff


def sign(name: str) -> int:
    """Returns 1 if higher values of the metric are better, and −1 if lower ones are."""
    return 1 if metric_named(name).higher_is_better else -1


def metric_value(metrics: dict, name: str) -> float:
    """Returns the named metric's value, from one split's entry in metrics.json."""
    if is_replay_metric(name):
        if "replay" not in metrics:
            raise UserError(
                f"A run has no {name}, since it did not replay its held-out rows. Train it with "
                "train.replay=True."
            )
        return metric_value(metrics["replay"], frozen_name(name))

    name = resolve_auto(name, metrics)
    if name in REQUEST_METRICS:
        if "requests" not in metrics:
            raise UserError(
                f"{name} has no value, since no held-out request has both labels. Check "
                "data.columns.request, or use another metric."
            )
        return metrics["requests"][name.removeprefix("requests.")]
    measured = metrics | metrics.get("ranking", {})
    if name not in measured:
        raise UserError(
            f"A run has no {name}. Train it with train.select_by={name} to have that measured."
        )
    return measured[name]


def signed_metric(metrics: dict, name: str) -> float:
    """Returns the named metric's value, negated if lower is better. So higher is always better."""
    return sign(name) * metric_value(metrics, name)


def best_validation(validations: Sequence[dict], select_by: str) -> dict:
    """Returns the validation that is best by the metric `select_by`. The earliest wins a tie."""
    return max(validations, key=lambda metrics: signed_metric(metrics, select_by))
