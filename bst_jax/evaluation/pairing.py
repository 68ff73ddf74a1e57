"""The difference between two settings' finished runs, from the predictions that they keep."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bst_jax.core.errors import UserError
from bst_jax.data.store.indexes import changes
from bst_jax.evaluation.metrics import REQUEST_METRICS, is_list_metric, metric_named, sign
from bst_jax.evaluation.request_metrics import by_request
from bst_jax.evaluation.row_metrics import mean_influence
from bst_jax.evaluation.statistics import Difference, Estimate, difference

Runs = Sequence[Sequence[Path]]  # folders, by period and then by seed
PREDICTIONS = {"test": "predictions.parquet", "valid": "valid_predictions.parquet"}
RANKINGS = {"test": "ranking.parquet", "valid": "valid_ranking.parquet"}
_ROW_COLUMNS = ["user_id", "timestamp", "item_id", "label"]
_REQUEST_COLUMNS = ["user_id", "timestamp", "request_id"]


class OtherRows(UserError):
    """Scores of different rows cannot be paired."""


def paired_runs(
    runs: Runs, reference: Runs, metric: str, split: str = "test", comparisons: int = 1
) -> Difference:
    estimate = _by_ranked_user if is_list_metric(metric) else _by_row
    if metric in REQUEST_METRICS:
        estimate = _by_request
    own, others = [], []
    for ours, theirs in zip(runs, reference, strict=True):
        values, users, by_user = estimate([*theirs, *ours], metric, split)
        others.append(Estimate(values[: len(theirs)], users, by_user[: len(theirs)]))
        own.append(Estimate(values[len(theirs) :], users, by_user[len(theirs) :]))
    sides = Estimate.over_periods(own), Estimate.over_periods(others)
    return difference(*sides, comparisons, sign(metric))


def _by_row(folders: list[Path], metric: str, split: str) -> Estimate:
    rows, scores = _common_rows(folders, split)
    users = rows["user_id"].combine_chunks().dictionary_encode()
    ids = users.dictionary.to_numpy(zero_copy_only=False)
    return metric_named(metric).estimate(
        rows["label"].to_numpy(), scores, users.indices.to_numpy(), ids
    )


def _by_request(folders: list[Path], metric: str, split: str) -> Estimate:
    rows, scores = _common_rows(folders, split, [*_REQUEST_COLUMNS, "item_id", "label"])
    codes = (rows[name].combine_chunks().dictionary_encode("encode") for name in _REQUEST_COLUMNS)
    requests = changes(*(own.indices.to_numpy() for own in codes)).cumsum()
    found = [by_request(rows["label"].to_numpy(), own, requests) for own in scores]
    values = (mean_influence(own[metric.partition(".")[2]]) for _, own in found)
    return Estimate.of(values, rows["user_id"].take(found[0][0]).to_numpy())


def _by_ranked_user(folders: list[Path], metric: str, split: str) -> Estimate:
    """On the users that all runs were measured on: a slow model ranks for a sample of them."""
    _common_rows(folders, split)
    tables = [_read(folder / RANKINGS[split], ["user_id", metric]) for folder in folders]
    users = tables[0]["user_id"].combine_chunks()
    for table in tables:
        users = users.filter(pc.is_in(users, table["user_id"]))
    values = (t[metric].take(pc.index_in(users, t["user_id"])).to_numpy() for t in tables)
    return Estimate.of(map(mean_influence, values), users.to_numpy(zero_copy_only=False))


def _common_rows(
    folders: list[Path], split: str, columns: list[str] = _ROW_COLUMNS
) -> tuple[pa.Table, list[np.ndarray]]:
    """The rows that have a label, and each run's scores of them."""
    first, scores = None, []
    for folder in folders:
        table = _read(folder / PREDICTIONS[split], [*columns, "score"])
        table = table.filter(pc.field("label").is_valid())
        table = table.sort_by([(name, "ascending") for name in columns])
        rows = table.select(columns)
        first = rows if first is None else first
        if rows != first:
            how = f"{len(rows):,} against {len(first):,}"
            if len(rows) == len(first):
                how = "they differ in " + ", ".join(n for n in columns if rows[n] != first[n])
            raise OtherRows(
                f"{folder} scored other {split} rows than {folders[0]} ({how}), so their scores "
                "cannot be paired. Compare runs of one log, split and label."
            )
        scores.append(table["score"].to_numpy())
    return first, scores


def _read(path: Path, columns: list[str]) -> pa.Table:
    try:
        with path.open("rb") as file:
            return pq.read_table(file, columns=columns)
    except (OSError, ValueError):
        raise UserError(
            f"{path} is missing or damaged. To write it, delete the run's metrics.json and repeat "
            "its command."
        ) from None
