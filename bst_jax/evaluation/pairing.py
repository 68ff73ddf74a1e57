"""This module compares two settings' finished runs, from the predictions in their folders.

The comparison is paired: both sides scored the same rows, so whatever makes a user easy or hard for
both cancels out. That gives a much narrower interval than comparing two separate figures would.

A *setting* is one choice of config values. It may be run with several seeds, and on several
*periods*, whose test splits are separate stretches of the log. `metrics.py` describes the three
kinds of metric: by row, by request and by list.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bst_jax.core.errors import UserError
from bst_jax.data.store.indexes import changes
from bst_jax.evaluation.metrics import (
    REQUEST_METRICS,
    frozen_name,
    is_list_metric,
    is_replay_metric,
    metric_named,
    sign,
)
from bst_jax.evaluation.request_metrics import by_request
from bst_jax.evaluation.row_metrics import mean_influence
from bst_jax.evaluation.statistics import Difference, Estimate, difference

Runs = Sequence[Sequence[Path]]  # the runs' folders, by period and then by seed

# These are the names of a run's files, by split: each row's score, and each user's list metrics.
PREDICTIONS = {"test": "predictions.parquet", "valid": "valid_predictions.parquet"}
RANKINGS = {"test": "ranking.parquet", "valid": "valid_ranking.parquet"}

_ROW_COLUMNS = ["user_id", "timestamp", "item_id", "label"]  # They identify a row.
_REQUEST_COLUMNS = ["user_id", "timestamp", "request_id"]  # They identify a request.


class DifferentRowsError(UserError):
    """This error says that two runs scored different rows, so their scores cannot be paired."""


def paired_runs(
    runs: Runs, reference: Runs, metric: str, split: str = "test", comparisons: int = 1
) -> Difference:
    """Returns the metric of `runs` minus that of `reference`, as a mean over periods and seeds.

    Args:
        runs: One setting's folders.
        reference: The other setting's folders, for the same periods.
        metric: The name of any metric.
        split: "test" or "valid".
        comparisons: How many comparisons share the confidence level.
    """
    if frozen_name(metric) in REQUEST_METRICS:
        estimate = _estimate_request_metric
    elif is_list_metric(metric):
        estimate = _estimate_list_metric
    else:
        estimate = _estimate_row_metric

    periods = []
    reference_periods = []
    for folders, reference_folders in zip(runs, reference, strict=True):
        # Both sides are read together, which checks that they scored the same rows.
        both = estimate([*reference_folders, *folders], metric, split)
        reference_periods.append(both.for_seeds(slice(None, len(reference_folders))))
        periods.append(both.for_seeds(slice(len(reference_folders), None)))
    return difference(
        Estimate.over_periods(periods),
        Estimate.over_periods(reference_periods),
        comparisons,
        sign(metric),
    )


def paired_change(
    before: tuple[Runs, Runs], after: tuple[Runs, Runs], metric: str, comparisons: int = 1
) -> Difference:
    """Returns by how much a difference from the reference changes, as with more training data.

    The change is the sum of two paired differences: the setting's after − before, and the
    reference's before − after. `paired_runs` averages over the periods of its `Runs`, and keeps
    each seed and each user together across them. So it gives half the change if the periods of
    the two differences are joined into one list.

    Args:
        before: A setting's folders and its reference's, before the change.
        after: The same after the change, for the same periods.
        metric: The name of any metric.
        comparisons: How many comparisons share the confidence level.
    """
    runs_before, reference_before = before
    runs_after, reference_after = after
    added = [*runs_after, *reference_before]
    subtracted = [*runs_before, *reference_after]
    half = paired_runs(added, subtracted, metric, comparisons=comparisons)
    variances = tuple(variance._replace(value=4 * variance.value) for variance in half.variances)
    return replace(half, mean=2 * half.mean, variances=variances)


def _estimate_row_metric(folders: list[Path], metric: str, split: str) -> Estimate:
    rows, scores_by_run = _common_rows(folders, split, metric)
    users = rows["user_id"].combine_chunks().dictionary_encode()
    user_ids = users.dictionary.to_numpy(zero_copy_only=False)
    labels = rows["label"].to_numpy()
    return metric_named(metric).estimate(labels, scores_by_run, users.indices.to_numpy(), user_ids)


def _estimate_request_metric(folders: list[Path], metric: str, split: str) -> Estimate:
    columns = [*_REQUEST_COLUMNS, "item_id", "label"]
    rows, scores_by_run = _common_rows(folders, split, metric, columns)
    # The argument "encode" gives a missing request id a code like any other value.
    key_codes = [
        rows[name].combine_chunks().dictionary_encode("encode").indices.to_numpy()
        for name in _REQUEST_COLUMNS
    ]
    requests = changes(*key_codes).cumsum()
    labels = rows["label"].to_numpy()
    by_run = [by_request(labels, scores, requests) for scores in scores_by_run]

    name = frozen_name(metric).removeprefix("requests.")
    influences = (mean_influence(measured.values[name]) for measured in by_run)
    users = rows["user_id"].take(by_run[0].positive_rows).to_numpy()
    return Estimate.from_rows(influences, users)


def _estimate_list_metric(folders: list[Path], metric: str, split: str) -> Estimate:
    """Uses the users that all runs were measured on, since a slow model ranks for a sample."""
    _common_rows(folders, split, metric)  # It only checks that the runs share their log and split.
    tables = [_read_columns(folder / RANKINGS[split], ["user_id", metric]) for folder in folders]
    users = tables[0]["user_id"].combine_chunks()
    for table in tables:
        users = users.filter(pc.is_in(users, table["user_id"]))

    influences = []
    for table in tables:
        values = table[metric].take(pc.index_in(users, table["user_id"]))
        influences.append(mean_influence(values.to_numpy()))
    return Estimate.from_rows(influences, users.to_numpy(zero_copy_only=False))


def _common_rows(
    folders: list[Path], split: str, metric: str, columns: list[str] = _ROW_COLUMNS
) -> tuple[pa.Table, list[np.ndarray]]:
    """Returns the rows that have a label, sorted by these columns, and each run's scores of them.

    The scores are the replay's or the frozen weights', whichever the `metric` is about.

    Raises:
        DifferentRowsError: If the runs did not all score the same rows.
    """
    score_column = "replay_score" if is_replay_metric(metric) else "score"
    first_rows = None
    scores_by_run = []
    for folder in folders:
        table = _read_columns(folder / PREDICTIONS[split], [*columns, score_column])
        table = table.filter(pc.field("label").is_valid())
        table = table.sort_by([(name, "ascending") for name in columns])
        rows = table.select(columns)
        if first_rows is None:
            first_rows = rows
        if rows != first_rows:
            raise DifferentRowsError(
                f"{folder} scored other {split} rows than {folders[0]} "
                f"({_describe_mismatch(rows, first_rows)}), so their scores cannot be paired. "
                "Compare runs of one log, split and label."
            )
        scores_by_run.append(table[score_column].to_numpy())
    return first_rows, scores_by_run


def _describe_mismatch(rows: pa.Table, expected: pa.Table) -> str:
    if len(rows) != len(expected):
        return f"{len(rows):,} against {len(expected):,}"
    differing = [name for name in rows.column_names if rows[name] != expected[name]]
    return "they differ in " + ", ".join(differing)


def _read_columns(path: Path, columns: list[str]) -> pa.Table:
    try:
        with path.open("rb") as file:
            return pq.read_table(file, columns=columns)
    except (OSError, ValueError):
        raise UserError(
            f"{path} is missing or damaged. To write it, delete the run's metrics.json and repeat "
            "its command."
        ) from None
