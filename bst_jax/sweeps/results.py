"""Writing a sweep's results from whichever of its trials have finished."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.core.files import acquired
from bst_jax.evaluation.findings import Findings, Result, find
from bst_jax.evaluation.metrics import settled
from bst_jax.evaluation.statistics import Needs
from bst_jax.reports import latex, pages, sweep_plots, sweep_tables, text_tables
from bst_jax.reports.latex import paper_table
from bst_jax.sweeps.cautions import cautions
from bst_jax.sweeps.trial_tables import status, write_trial_tables
from bst_jax.sweeps.trials import Setting, Trial, all_trials

_SIMULATED_LAYOUTS = ("shop", "control")


def write_results(experiment: Experiment, settings: list[Setting], workdir: Path) -> str:
    """Writes the tables, figures and report, and returns a summary for the terminal.

    Shards write one at a time, so the last one sees every trial.
    """
    with acquired(workdir / ".results.lock", "--workdir"):
        experiment = _with_metric_settled(experiment, settings)
        results = [_result(s, experiment) for s in settings if s.finished]
        groups = list(dict.fromkeys(setting.group for setting in settings))
        reference = experiment.reference or groups[0]
        findings = find(results, groups, reference, complete=len(results) == len(settings))
        trial_rows = write_trial_tables(settings, workdir)
        warnings = cautions(experiment, settings, findings, workdir)
        needs = findings.needs(experiment.paper_auc, experiment.equivalence_margin)
        _write_verdicts(workdir / "verdicts.json", experiment, findings, needs, warnings)

        text = {
            "title": f"{experiment.title}: {Path(experiment.base).name}",
            "headline": sweep_tables.headline(experiment, findings),
            "scope": _scope(experiment, settings) + sweep_tables.floor(findings),
            "method": sweep_tables.method(experiment, findings) + _origin(settings),
        }
        rows, bounds = sweep_tables.main_rows(experiment, findings), sweep_tables.bounds(findings)
        bounds += [sweep_tables.remedy(group, own) for group, own in needs.items()]
        bounds += [_picked(s) for s in settings if s.tuned and not s.finished]
        table = text_tables.markdown(rows) if rows else ""
        escaped = {name: text_tables.markdown_text(words) for name, words in text.items()}
        parts = (
            f"# {escaped['title']}",
            escaped["headline"],
            escaped["scope"],
            table,
            *_notes(bounds, warnings, text_tables.markdown_text),
            escaped["method"],
        )
        files.write_text(workdir / "results.md", _paragraphs(*parts) + "\n")
        for_paper = paper_table(experiment, findings, _is_simulated(settings)) if rows else ""
        files.write_text(workdir / "table.tex", for_paper + "\n")
        files.write_text(workdir / "results.tex", (latex.tabular(rows) if rows else "") + "\n")
        failed = [{"Trial": t["folder"], "Cause": t["error"]} for t in trial_rows if t["error"]]
        others = sweep_tables.setting_rows(results) if len(results) > len(rows) else []
        report = pages.render(
            "sweep.html",
            **text,
            rows=rows,
            bounds=bounds,
            warnings=warnings,
            figures=_write_figures(workdir / "figures", experiment, findings),
            tables={"Failed trials": failed, "All settings": others},
        )
        files.write_text(workdir / "report.html", report)
    table = text_tables.plain(rows) if rows else ""
    return _paragraphs(text["scope"], table, *_notes(bounds, warnings, str), text["headline"])


def _with_metric_settled(experiment: Experiment, settings: list[Setting]) -> Experiment:
    """Requests decide if every setting has them. The paper's figures are pooled AUCs."""
    firsts = [setting.trials[0].metrics()["valid"] for setting in settings if setting.finished]
    names = {settled(experiment.metric, valid) for valid in firsts or [{}]}
    metric = names.pop() if len(names) == 1 else "auc"
    return replace(
        experiment, metric=metric, paper_auc=experiment.paper_auc if metric == "auc" else {}
    )


def _notes(bounds: list[str], warnings: list[str], escape: Callable[[str], str]) -> list[str]:
    listed = "\n".join(f"- {escape(bound)}" for bound in bounds)
    return [listed, *(f"Warning: {escape(warning)}" for warning in warnings)]


def _picked(setting: Setting) -> str:
    name = setting.group or sweep_tables.describe(setting.values) or "the base config"
    return f"Tuning picked {sweep_tables.describe(setting.tuned)} for {name}."


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _result(setting: Setting, experiment: Experiment) -> Result:
    seeds = len(setting.trials) // experiment.periods
    by_period = [setting.trials[at : at + seeds] for at in range(0, len(setting.trials), seeds)]
    metrics = [[trial.metrics() for trial in trials] for trials in by_period]
    folders = [[trial.folder for trial in trials] for trials in by_period]
    further = (setting.response_ms, setting.tuned, experiment.metric)
    return Result(setting.group, setting.values, metrics, folders, *further)


def _scope(experiment: Experiment, settings: list[Setting]) -> str:
    tuning = [trial for setting in settings for trial in setting.tuning_trials]
    trials = [trial for setting in settings for trial in setting.trials]
    seeds = len(set(experiment.seeds))
    planned = len(settings) * seeds * experiment.periods
    scope = f"{_progress(trials, planned)}; {seeds} seed(s) a setting"
    scope += f", in each of {experiment.periods} test periods." if experiment.periods > 1 else "."
    if tuning:
        scope += (
            f" Each setting is the best of {len(settings[0].candidates)} on validation, tuned with "
            f"other seeds ({_progress(tuning, len(tuning))})."
        )
    if _is_simulated(settings):
        scope += " The data is simulated, and proves nothing about the paper."
    return scope


def _is_simulated(settings: list[Setting]) -> bool:
    return all_trials(settings)[0].config.data.layout in _SIMULATED_LAYOUTS


def _progress(trials: list[Trial], planned: int) -> str:
    counts = Counter(map(status, trials))
    others = [f"{counts[name]} {name}" for name in ("stopped early", "failed") if counts[name]]
    return ", ".join([f"{counts['finished']} of {planned} trials finished", *others])


def _origin(settings: list[Setting]) -> str:
    commits = {trial.metrics()["commit"] for trial in all_trials(settings) if trial.finished}
    if not any(commits):
        return ""
    listed = " and ".join(sorted(commit or "unknown" for commit in commits))
    return f" The trials were made at commit{'s' if len(commits) > 1 else ''} {listed} of bst_jax."


def _write_verdicts(
    path: Path,
    experiment: Experiment,
    findings: Findings,
    needs: dict[str, Needs],
    warnings: list[str],
) -> None:
    differences = {
        group: {
            "mean": difference.mean,
            "margin": difference.margin if difference.bounded else None,
            "detectable": difference.detectable if difference.bounded else None,
            "verdict": difference.verdict(experiment.equivalence_margin),
            "needs": needs[group]._asdict() if group in needs else None,
        }
        for group, difference in findings.differences.items()
    }
    verdicts = {
        "claim": sweep_tables.claim_verdict(experiment, findings) if experiment.claim else None,
        "metric": experiment.metric,
        "reference": findings.reference,
        "chosen": {
            group: result.values | result.tuned for group, result in findings.chosen.items()
        },
        "differences": differences,
        "equivalence_margin": experiment.equivalence_margin,
        "warnings": warnings,
    }
    files.write_json(path, verdicts)


def _write_figures(folder: Path, experiment: Experiment, findings: Findings) -> dict[str, str]:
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
            sources[title.replace("AUC", findings.metric_title)] = pages.as_image_source(svg)
    return sources
