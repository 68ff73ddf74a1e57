"""results.csv and tuning.csv, which have a row for each trial."""

import csv
import io
from pathlib import Path
from typing import Any

from bst_jax.core import files
from bst_jax.evaluation.metrics import REQUEST_METRICS, best_validation, metric_in
from bst_jax.reports import text_tables
from bst_jax.sweeps.trials import Setting, Trial

_SPLIT_METRICS = ("auc", "logloss", "calibration", "rows")
_RUN_METRICS = ("steps", "best_step", "parameters", "train_seconds")


def write_trial_tables(settings: list[Setting], workdir: Path) -> list[dict[str, Any]]:
    """Returns the rows of both."""
    final = [_row(s, s.tuned, trial) for s in settings for trial in s.trials]
    tuning = [_row(s, c.values, t) for s in settings for c in s.candidates for t in c.trials]
    _write_csv(workdir / "results.csv", final)
    _write_csv(workdir / "tuning.csv", tuning)
    return tuning + final


def status(trial: Trial) -> str:
    if trial.finished:
        return "finished"
    if trial.failed:
        return "failed"
    return "stopped early" if trial.validations() else "missing"


def _row(setting: Setting, tuned: dict[str, Any], trial: Trial) -> dict[str, Any]:
    metrics = trial.metrics() or _so_far(trial)
    row = setting.values | tuned | {"seed": trial.config.seed}
    own = (name for name in metrics.get("valid", ()) if ":" in name and "@" not in name)
    stored = {"gauc"}.intersection(metrics.get("valid", ()))  # Earlier releases measured it.
    for name in (*_SPLIT_METRICS, *stored, *own):
        row |= {f"{split}_{name}": metrics.get(split, {}).get(name) for split in ("valid", "test")}
    row |= {name: metrics.get(name) for name in _RUN_METRICS}
    cause = trial.failure_file.read_text(encoding="utf-8") if trial.failed else ""
    return row | {
        "response_ms": setting.response_ms,
        "group": setting.group,
        "status": status(trial),
        "error": cause.partition("\n")[0],
        "folder": f"trials/{trial.folder.name}",
        "period": trial.config.data.split.period,
        "attention_distance": metrics.get("diagnostics", {}).get("attention_distance"),
        **{
            f"{split}_{name}": value
            for split in ("valid", "test")
            for name, value in _list_metrics(metrics.get(split, {}).get("ranking", {})).items()
        },
        **{
            f"{split}_{name}": metric_in(metrics[split], name)
            for split in ("valid", "test")
            for name in REQUEST_METRICS
            if "requests" in metrics.get(split, ())
        },
    }


def _list_metrics(ranking: dict) -> dict:
    own = {"": ranking, "new_only_": ranking.get("new_only", {})}
    own |= {f"{stage}_alone_": x for stage, x in ranking.get("stages", {}).items()}
    return {part + name: x[name] for part, x in own.items() for name in x if "@" in name}


def _so_far(trial: Trial) -> dict:
    if not (seen := trial.validations()):
        return {}
    best = best_validation(seen, trial.config.train.select_by)
    return {"valid": best | {"ranking": best}, "steps": seen[-1]["step"], "best_step": best["step"]}


def _write_csv(path: Path, rows: list[dict]) -> None:
    if not rows:
        return path.unlink(missing_ok=True)
    text = io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([row.get(name) for name in names] for row in rows)]
    cells = (map(text_tables.spreadsheet_cell, line) for line in lines)
    csv.writer(text, lineterminator="\n").writerows(cells)
    files.write_text(path, text.getvalue())
