"""This module writes a sweep's results.csv and tuning.csv, which have one row for each trial.

A trial is one run of a sweep. tuning.csv lists the trials that try candidate values for a setting,
which is one combination of the swept keys. results.csv lists the settings' final trials.
"""

import csv
import io
from pathlib import Path
from typing import Any

from bst_jax.core import files
from bst_jax.evaluation.metrics import REPLAY, REQUEST_METRICS, best_validation, metric_value
from bst_jax.reports import text_tables
from bst_jax.reports.ranking_table import best_rule, main_recall
from bst_jax.sweeps.trials import Setting, Trial

_SPLITS = ("valid", "test")
_SPLIT_METRICS = ("auc", "logloss", "calibration", "rows")
_RUN_METRICS = ("steps", "best_step", "parameters", "train_seconds")


def write_trial_tables(settings: list[Setting], workdir: Path) -> list[dict[str, Any]]:
    """Writes both files, and returns the tuning trials' rows followed by the final ones."""
    final_rows = []
    tuning_rows = []
    for setting in settings:
        final_rows += [_row(trial, setting, setting.tuned) for trial in setting.trials]
        for candidate in setting.candidates:
            tuning_rows += [_row(trial, setting, candidate.values) for trial in candidate.trials]
    _write_csv(workdir / "results.csv", final_rows)
    _write_csv(workdir / "tuning.csv", tuning_rows)
    return tuning_rows + final_rows


def status(trial: Trial) -> str:
    """Returns "finished", "failed", "stopped early" (by tuning) or "missing"."""
    if trial.finished:
        return "finished"
    if trial.failed:
        return "failed"
    return "stopped early" if trial.has_results else "missing"


def _row(trial: Trial, setting: Setting, tuned_values: dict[str, Any]) -> dict[str, Any]:
    """Returns a trial's cells by column. A metric that the trial lacks is None, or has no entry."""
    metrics = trial.metrics() or _metrics_so_far(trial)
    split_metrics = {split: metrics.get(split, {}) for split in _SPLITS}

    row = setting.values | tuned_values | {"seed": trial.config.seed}
    # A custom metric is named `module:name`. One with "@k" is a ranking metric, and is added below.
    custom_metrics = [name for name in split_metrics["valid"] if ":" in name and "@" not in name]
    for name in (*_SPLIT_METRICS, *custom_metrics):
        for split in _SPLITS:
            row[f"{split}_{name}"] = split_metrics[split].get(name)
    for name in _RUN_METRICS:
        row[name] = metrics.get(name)

    failure = trial.failure_file.read_text(encoding="utf-8") if trial.failed else ""
    row |= {
        "response_ms": setting.response_ms,
        "group": setting.group,
        "status": status(trial),
        "error": failure.partition("\n")[0],
        "folder": f"trials/{trial.folder.name}",
        "period": trial.config.data.split.period,
        "attention_distance": metrics.get("diagnostics", {}).get("attention_distance"),
    }

    for split in _SPLITS:
        for name, value in _ranking_cells(split_metrics[split].get("ranking", {})).items():
            row[f"{split}_{name}"] = value
    for split in _SPLITS:
        for name, value in _request_cells(split_metrics[split]).items():
            row[f"{split}_{name}"] = value
    return row | _replay_cells(metrics)


def _request_cells(split_metrics: dict) -> dict[str, float]:
    """Returns the metrics of ordering requests, by names like "requests.auc", if there are any."""
    if "requests" not in split_metrics:
        return {}
    return {name: metric_value(split_metrics, name) for name in REQUEST_METRICS}


def _replay_cells(metrics: dict) -> dict[str, Any]:
    """Returns the cells of a trial's replay, by names like "test_replay.auc", if it has one."""
    cells: dict[str, Any] = {}
    for split in _SPLITS:
        if replay := metrics.get(split, {}).get("replay"):
            values = {name: replay[name] for name in _SPLIT_METRICS if name != "rows"}
            values |= _ranking_cells(replay.get("ranking", {})) | _request_cells(replay)
            cells |= {f"{split}_{REPLAY}{name}": value for name, value in values.items()}
    if learning := metrics.get("learning"):
        cells["learn_every"] = learning["learn_every"]
        cells["rate_factor"] = learning["rate_factor"]
        cells["setbacks"] = len(learning["setbacks"])
    return cells


def _ranking_cells(ranking: dict) -> dict[str, float]:
    """Returns the metrics of ranking the catalogue, by names like "new_only_ndcg@10"."""
    metrics_by_prefix = {"": ranking, "new_only_": ranking.get("new_only", {})}
    for stage, metrics in ranking.get("stages", {}).items():
        metrics_by_prefix[f"{stage}_alone_"] = metrics

    cells: dict[str, float] = {}
    for prefix, metrics in metrics_by_prefix.items():
        cells |= {prefix + name: value for name, value in metrics.items() if "@" in name}
    for name, figures in ranking.get("slices", {}).items():
        cells |= {f"{name}_{column}": value for column, value in _slice_cells(figures).items()}
    return cells


def _slice_cells(figures: dict) -> dict[str, float]:
    """Returns the recall of the model and of its main rivals on one slice of the users."""
    recall = main_recall(figures)
    rules = figures["baselines"]
    figures_by_prefix = {"": figures}
    if "network" in figures["stages"]:
        figures_by_prefix["network_alone_"] = figures["stages"]["network"]
    figures_by_prefix["best_rule_"] = rules[best_rule(rules, recall)]
    figures_by_prefix["recently_popular_"] = rules["recently_popular"]
    return {prefix + recall: one[recall] for prefix, one in figures_by_prefix.items()}


def _metrics_so_far(trial: Trial) -> dict:
    """Returns the best validation of an unfinished trial, in the shape of a metrics.json."""
    validations = trial.validations()
    if not validations:
        return {}
    best = best_validation(validations, trial.config.train.select_by)
    return {
        "valid": best | {"ranking": best},  # A validation holds its ranking metrics at the top.
        "steps": validations[-1]["step"],
        "best_step": best["step"],
    }


def _write_csv(path: Path, rows: list[dict]) -> None:
    """Writes the rows under the union of their columns. Without rows, it removes the file."""
    if not rows:
        path.unlink(missing_ok=True)
        return
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(text_tables.spreadsheet_cell(column) for column in columns)
    for row in rows:
        writer.writerow(text_tables.spreadsheet_cell(row.get(column)) for column in columns)
    files.write_text(path, text.getvalue())
