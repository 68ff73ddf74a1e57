"""The metrics that can select a checkpoint or decide a sweep, shipped or a user's own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.core.imports import imported
from bst_jax.evaluation.request_metrics import CUTOFF
from bst_jax.evaluation.row_metrics import (
    Influence,
    auc_influence,
    logloss_influence,
    probabilities,
)
from bst_jax.evaluation.statistics import Estimate

GROUPS = 50  # of users, for the jackknife


class Metric:
    title = ""  # in reports, if the class's name will not do
    higher_is_better = True


class RowMetric(Metric):
    """One number for a split's scored rows."""

    def __call__(self, labels: np.ndarray, scores: np.ndarray, users: np.ndarray) -> float:
        """`scores` are probabilities, and `users` numbers each row's user."""
        raise NotImplementedError

    def estimate(
        self, labels: np.ndarray, seeds: list[np.ndarray], users: np.ndarray, ids: np.ndarray
    ) -> Estimate:
        """From each seed's scores. It leaves out one group of users at a time: a jackknife."""
        groups = np.array([crc32(name.encode()) % GROUPS for name in ids])[users]
        kept = [groups != group for group in np.unique(groups)]
        without = np.array([[self(labels[k], own[k], users[k]) for k in kept] for own in seeds])
        # For a mean, this is each group's deviation over the number of groups, as a user's
        # influence is. `statistics` corrects the sum of the squares for that number.
        influence = (without.mean(1, keepdims=True) - without) * (1 - 1 / len(kept))
        values = np.array([self(labels, own, users) for own in seeds])
        return Estimate(values, np.unique(groups), influence)


class ListMetric(Metric):
    """A number for each user's best K items of the catalogue."""

    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        """`hits_UK` marks the items that are in the user's next basket, which has `sizes_U`."""
        raise NotImplementedError


@dataclass
class _WithInfluence(RowMetric):
    influence: Callable[[np.ndarray, np.ndarray], Influence]
    title: str
    higher_is_better: bool = True

    def estimate(
        self, labels: np.ndarray, seeds: list[np.ndarray], users: np.ndarray, ids: np.ndarray
    ) -> Estimate:
        found = Estimate.of((self.influence(labels, own) for own in seeds), users)
        return found._replace(users_U=ids)


@dataclass
class _OfRequests(Metric):
    title: str


class HitRate(ListMetric):
    title = "hit rate"

    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        return hits_UK.max(1).astype(float)


class Recall(ListMetric):
    title = "recall"

    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        return hits_UK.sum(1) / sizes_U


class NDCG(ListMetric):
    def __call__(self, hits_UK: np.ndarray, sizes_U: np.ndarray) -> np.ndarray:
        gains_K = 1 / np.log2(2 + np.arange(hits_UK.shape[1]))
        return hits_UK @ gains_K / gains_K.cumsum()[np.minimum(sizes_U, len(gains_K)) - 1]


ROW_METRICS: dict[str, Metric] = {
    "auc": _WithInfluence(auc_influence, "AUC"),
    "logloss": _WithInfluence(logloss_influence, "log loss", higher_is_better=False),
}
LIST_METRICS: dict[str, Metric] = {"hit_rate": HitRate(), "recall": Recall(), "ndcg": NDCG()}

AUTO, REQUEST_AUC = "auto", "requests.auc"
REQUEST_METRICS: dict[str, Metric] = {
    REQUEST_AUC: _OfRequests("request AUC"),
    "requests.mrr": _OfRequests("request MRR"),
    f"requests.ndcg@{CUTOFF}": _OfRequests("request NDCG"),
}


def is_list_metric(name: str) -> bool:
    return "@" in name and name not in REQUEST_METRICS


def settled(name: str, valid: dict) -> str:
    """What `auto` stands for in a run with these validation metrics."""
    if name != AUTO:
        return name
    return REQUEST_AUC if "requests" in valid else "auc"


def metric_named(name: str) -> Any:
    """A shipped name or `module:Class`. That of a list metric ends in its cutoff, as in @10."""
    if name in REQUEST_METRICS or name == AUTO:
        return REQUEST_METRICS.get(name, ROW_METRICS["auc"])
    stem = name.partition("@")[0]
    shipped, base = (LIST_METRICS, ListMetric) if is_list_metric(name) else (ROW_METRICS, RowMetric)
    return shipped.get(stem) or imported(stem, "The metric", base)()


def check_metric(key: str, name: str, cutoffs: tuple[int, ...]) -> None:
    """It imports nothing, since a stored config may come from anyone."""
    known = [
        AUTO,
        *ROW_METRICS,
        *REQUEST_METRICS,
        *(f"{metric}@{k}" for k in cutoffs for metric in LIST_METRICS),
    ]
    stem, _, k = name.partition("@")
    if name not in known and not (":" in stem and k in ("", *map(str, cutoffs))):
        raise UserError(
            f"{key} cannot be {name!r}. Use one of: {', '.join(known)}; or change train.ranking_k; "
            "or name a metric of your own as module:Class."
        )


def is_custom_row_metric(name: str) -> bool:
    return ":" in name and not is_list_metric(name)


def custom_row_metric(
    name: str, labels: np.ndarray, logits: np.ndarray, users: np.ndarray
) -> float:
    return own_row_metric(name, labels, logits, users)[name]


def own_row_metric(name: str, labels: np.ndarray, logits: np.ndarray, users: np.ndarray) -> dict:
    """Its value by its name, if `name` is a row metric of the user's own."""
    if ":" not in name or is_list_metric(name):
        return {}
    known = labels >= 0
    value = float(metric_named(name)(labels[known], probabilities(logits[known]), users[known]))
    if not math.isfinite(value):
        raise UserError(f"The metric {name} returned {value}. Return a finite number.")
    return {name: value}


def title(name: str) -> str:
    metric, (_, at, k) = metric_named(name), name.partition("@")
    return (metric.title or type(metric).__name__) + at + k


def sign(name: str) -> int:
    """The factor that makes higher values better."""
    return 1 if metric_named(name).higher_is_better else -1


def metric_in(metrics: dict, name: str) -> float:
    """The named metric, from the metrics of one split."""
    if (name := settled(name, metrics)) in REQUEST_METRICS:
        if "requests" not in metrics:
            raise UserError(
                f"{name} has no value, since no held-out request has both labels. Check "
                "data.columns.request, or use another metric."
            )
        return metrics["requests"][name.partition(".")[2]]
    if name not in (known := metrics | metrics.get("ranking", {})):
        raise UserError(
            f"A run has no {name}. Train it with train.select_by={name} to have that measured."
        )
    return known[name]


def merit(metrics: dict, name: str) -> float:
    return sign(name) * metric_in(metrics, name)


def best_validation(validations: Sequence[dict], select_by: str) -> dict:
    return max(validations, key=lambda metrics: merit(metrics, select_by))
