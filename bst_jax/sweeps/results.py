"""Writing a sweep's results from whichever of its trials have finished."""

import csv
import io
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock
from ml_collections import ConfigDict

from bst_jax import files
from bst_jax.analysis import pages, sweep_plots, sweep_tables, text_tables
from bst_jax.analysis.findings import Findings, Result, find
from bst_jax.sweeps.trials import Setting, Trial

_SPLIT_METRICS = ("auc", "gauc", "logloss", "calibration", "rows")
_RUN_METRICS = ("steps", "best_step", "parameters", "train_seconds")


def write_results(experiment: ConfigDict, settings: list[Setting], workdir: Path) -> str:
    """Returns a summary for the terminal. Shards take turns, so the last one sees every trial."""
    with FileLock(workdir / ".results.lock"):
        trials = [_trial_row(setting, trial) for setting in settings for trial in setting.trials]
        results = [_result(s) for s in settings if all(trial.finished for trial in s.trials)]
        groups = list(dict.fromkeys(setting.group for setting in settings))
        reference = experiment.reference or groups[0]
        findings = find(results, groups, reference, complete=len(results) == len(settings))
        text = {
            "title": f"{experiment.title}: {Path(experiment.base).name}",
            "headline": sweep_tables.headline(experiment, findings),
            "scope": _scope(settings, trials) + sweep_tables.floor(findings),
            "method": sweep_tables.method(findings),
        }
        rows = sweep_tables.main_rows(experiment, findings)
        _write_csv(workdir / "results.csv", trials)
        _write_verdicts(workdir / "verdicts.json", experiment, findings)
        table, latex = (text_tables.markdown(rows), text_tables.latex(rows)) if rows else ("", "")
        parts = (f"# {text['title']}", text["headline"], text["scope"], table, text["method"])
        files.write_text(workdir / "results.md", "\n\n".join(parts) + "\n")
        files.write_text(workdir / "results.tex", latex + "\n")
        failed = [{"Trial": t["folder"], "Cause": t["error"]} for t in trials if t["error"]]
        others = sweep_tables.setting_rows(results) if len(results) > len(rows) else []
        report = pages.render(
            "sweep.html",
            **text,
            rows=rows,
            figures=_write_figures(workdir / "figures", experiment, findings),
            tables={"Failed trials": failed, "All settings": others},
        )
        files.write_text(workdir / "report.html", report)
    return "\n\n".join([text["scope"], text_tables.plain(rows) if rows else "", text["headline"]])


def _trial_row(setting: Setting, trial: Trial) -> dict[str, Any]:
    metrics = files.read_json(trial.folder / "metrics.json") if trial.finished else {}
    failed = not metrics and trial.failure_file.exists()
    row = setting.values | {"seed": trial.config.seed}
    for name in _SPLIT_METRICS:
        row |= {f"{split}_{name}": metrics.get(split, {}).get(name) for split in ("valid", "test")}
    row |= {name: metrics.get(name) for name in _RUN_METRICS}
    return row | {
        "response_ms": _response_ms(setting),
        "group": setting.group,
        "status": "finished" if metrics else "failed" if failed else "missing",
        "error": trial.failure_file.read_text(encoding="utf-8").splitlines()[0] if failed else "",
        "folder": f"trials/{trial.folder.name}",
    }


def _result(setting: Setting) -> Result:
    metrics = [files.read_json(trial.folder / "metrics.json") for trial in setting.trials]
    predictions = [trial.folder / "predictions.parquet" for trial in setting.trials]
    return Result(setting.group, setting.values, metrics, predictions, _response_ms(setting))


def _response_ms(setting: Setting) -> float | None:
    path = setting.timing_file
    return files.read_json(path)["response_ms"] if path.exists() else None


def _scope(settings: list[Setting], trials: list[dict]) -> str:
    statuses, first = [row["status"] for row in trials], settings[0].trials
    failed = f", {statuses.count('failed')} failed" * ("failed" in statuses)
    simulated = " The data is simulated, and proves nothing about the paper."
    return (
        f"{statuses.count('finished')} of {len(trials)} trials finished{failed}; {len(first)} "
        f"seed(s) a setting.{simulated * (first[0].config.data.layout == 'shop')}"
    )


def _write_csv(path: Path, rows: list[dict]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    files.write_text(path, text.getvalue())


def _write_verdicts(path: Path, experiment: ConfigDict, findings: Findings) -> None:
    differences = {
        group: {key: x if math.isfinite(x) else None for key, x in asdict(difference).items()}
        | {"verdict": difference.verdict}
        for group, difference in findings.differences.items()
    }
    verdicts = {
        "claim": findings.claim_verdict() if experiment.claim else None,
        "reference": findings.reference,
        "chosen": {group: result.values for group, result in findings.chosen.items()},
        "differences": differences,
    }
    files.write_json(path, verdicts)


def _write_figures(folder: Path, experiment: ConfigDict, findings: Findings) -> dict[str, str]:
    """Returns the figures for the report, by title."""
    grid_keys = list(experiment.grid) if findings.results else []
    figures = {
        "Heat map": sweep_plots.heat_map(findings, grid_keys),
        "Differences": sweep_plots.differences(findings, experiment.paper_auc),
        "AUC against cost": sweep_plots.auc_against_cost(findings),
    }
    folder.mkdir(exist_ok=True)
    sources = {}
    for title, axes in figures.items():
        path = folder / f"{title.lower().replace(' ', '_')}.svg"
        path.unlink(missing_ok=True)
        if axes:
            files.write_text(path, svg := pages.as_svg(axes))
            sources[title] = pages.as_image_source(svg)
    return sources
