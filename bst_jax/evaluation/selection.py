"""The metrics that can select a checkpoint or decide a sweep, and which way each is better."""

from collections.abc import Sequence

from bst_jax.core.errors import UserError
from bst_jax.settings import RANKING_METRICS, ROW_METRICS


def title(metric: str) -> str:
    name, _, k = metric.partition("@")
    return f"{RANKING_METRICS[name]}@{k}" if k else ROW_METRICS[name]


def sign(metric: str) -> int:
    """The factor that makes higher values better."""
    return -1 if metric == "logloss" else 1


def metric_in(metrics: dict, name: str) -> float:
    """The named metric, from the metrics of one split."""
    if name not in (known := metrics | metrics.get("ranking", {})):
        raise UserError(
            f"A run has no {name}. On a log with labels, a click model ranks the catalogue only "
            f"under train.select_by={name}."
        )
    if known[name] is None:
        raise UserError(f"{name} has no value, since no user has both labels. Use another metric.")
    return known[name]


def merit(metrics: dict, name: str) -> float:
    return sign(name) * metric_in(metrics, name)


def best_validation(validations: Sequence[dict], select_by: str) -> dict:
    return max(validations, key=lambda metrics: merit(metrics, select_by))
