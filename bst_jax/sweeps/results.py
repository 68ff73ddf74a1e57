"""This module writes a sweep's tables, figures and report, from whichever trials have finished.

`evaluation/findings.py` computes the comparisons, and `reports/` puts them into words and plots.
This module gathers their inputs from the trials' folders, and writes their output to files.

A setting is one combination of the swept config values, and a trial is one run of a setting. A
group is one of the things that the sweep compares, such as "num_blocks=2". It can hold several
settings, of which validation picks one. The other groups are compared with the reference group.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.evaluation.findings import Findings, Result, compare_groups
from bst_jax.evaluation.metrics import resolve_auto
from bst_jax.evaluation.statistics import Needs
from bst_jax.reports import latex, pages, sweep_plots, sweep_tables, text_tables
from bst_jax.sweeps.cautions import sweep_warnings
from bst_jax.sweeps.folder import results_lock
from bst_jax.sweeps.trial_tables import status, write_trial_tables
from bst_jax.sweeps.trials import Setting, Trial, all_trials

_SIMULATED_LAYOUTS = ("shop", "control")


@dataclass(frozen=True)
class _Summary:
    """A `_Summary` is the content that the terminal, results.md and report.html share."""

    title: str
    headline: str  # the main finding
    scope: str  # how many trials and seeds it rests on
    rows: list[dict[str, str]]  # the main table, with one row for each group
    bounds: list[str]  # what each comparison rules out, and what would settle an undecided one
    warnings: list[str]
    method: str  # how the intervals were computed, and by which code the trials were made


def write_results(experiment: Experiment, settings: list[Setting], workdir: Path) -> str:
    """Writes the tables, figures and report, and returns a summary for the terminal.

    Machines that share the sweep write one at a time, so the last one sees every trial.
    """
    with results_lock(workdir):
        experiment = _with_concrete_metric(experiment, settings)
        results = [_result(setting, experiment) for setting in settings if setting.finished]
        groups = list(dict.fromkeys(setting.group for setting in settings))
        reference = experiment.reference or groups[0]
        findings = compare_groups(
            results, groups, reference, complete=len(results) == len(settings)
        )
        needs = findings.needs(experiment.paper_auc, experiment.equivalence_margin)
        summary = _summarize(experiment, settings, findings, needs)

        trial_rows = write_trial_tables(settings, workdir)
        _write_verdicts(workdir / "verdicts.json", experiment, findings, needs, summary.warnings)
        files.write_text(workdir / "results.md", _as_markdown(summary) + "\n")
        _write_latex(workdir, experiment, findings, summary, _is_simulated(settings))
        figures = _write_figures(workdir / "figures", experiment, findings)
        files.write_text(workdir / "report.html", _as_html(summary, figures, results, trial_rows))
    return _as_plain_text(summary)


def _with_concrete_metric(experiment: Experiment, settings: list[Setting]) -> Experiment:
    """Replaces the metric "auto" by the request AUC if every setting has one, or else by the AUC.

    The paper's figures are pooled AUCs, so they are dropped under any other metric.
    """
    valid_metrics = [
        setting.trials[0].metrics()["valid"] for setting in settings if setting.finished
    ]
    names = {resolve_auto(experiment.metric, valid) for valid in valid_metrics or [{}]}
    metric = names.pop() if len(names) == 1 else resolve_auto(experiment.metric, {})
    paper_auc = experiment.paper_auc if metric == "auc" else {}
    return replace(experiment, metric=metric, paper_auc=paper_auc)


def _result(setting: Setting, experiment: Experiment) -> Result:
    """Returns the metrics and folders of a finished setting's trials, by period and by seed."""
    num_seeds = len(setting.trials) // experiment.periods
    metrics = []
    folders = []
    for period in range(experiment.periods):
        trials = setting.trials[period * num_seeds : (period + 1) * num_seeds]
        metrics.append([trial.metrics() for trial in trials])
        folders.append([trial.folder for trial in trials])
    return Result(
        group=setting.group,
        values=setting.values,
        metrics=metrics,
        folders=folders,
        response_ms=setting.response_ms,
        tuned=setting.tuned,
        metric=experiment.metric,
    )


def _summarize(
    experiment: Experiment, settings: list[Setting], findings: Findings, needs: dict[str, Needs]
) -> _Summary:
    bounds = sweep_tables.bounds(findings)
    bounds += [sweep_tables.remedy(group, group_needs) for group, group_needs in needs.items()]
    # A setting without results has no row in the table, which would show its tuned values.
    bounds += [
        _describe_tuning(setting) for setting in settings if setting.tuned and not setting.finished
    ]
    return _Summary(
        title=f"{experiment.title}: {Path(experiment.base).name}",
        headline=sweep_tables.headline(experiment, findings),
        scope=_describe_scope(experiment, settings) + sweep_tables.floor(findings),
        rows=sweep_tables.main_rows(experiment, findings),
        bounds=bounds,
        warnings=sweep_warnings(experiment, settings, findings),
        method=sweep_tables.method(experiment, findings) + _describe_commits(settings),
    )


def _describe_tuning(setting: Setting) -> str:
    name = setting.group or sweep_tables.describe(setting.values) or "the base config"
    return f"Tuning picked {sweep_tables.describe(setting.tuned)} for {name}."


def _describe_scope(experiment: Experiment, settings: list[Setting]) -> str:
    """Returns a few sentences on the trials, the seeds, the tuning and the data."""
    tuning_trials = [trial for setting in settings for trial in setting.tuning_trials]
    final_trials = [trial for setting in settings for trial in setting.trials]
    num_seeds = len(set(experiment.seeds))
    num_planned = len(settings) * num_seeds * experiment.periods

    scope = f"{_describe_progress(final_trials, num_planned)}; {num_seeds} seed(s) a setting"
    scope += f", in each of {experiment.periods} test periods." if experiment.periods > 1 else "."
    if tuning_trials:
        scope += (
            f" Each setting is the best of {len(settings[0].candidates)} on validation, tuned with "
            f"other seeds ({_describe_progress(tuning_trials, len(tuning_trials))})."
        )
    if _is_simulated(settings):
        scope += " The data is simulated, and proves nothing about the paper."
    return scope


def _describe_progress(trials: list[Trial], num_planned: int) -> str:
    """Returns a phrase such as "4 of 6 trials finished, 2 failed"."""
    counts = Counter(status(trial) for trial in trials)
    phrases = [f"{counts['finished']} of {num_planned} trials finished"]
    phrases += [f"{counts[name]} {name}" for name in ("stopped early", "failed") if counts[name]]
    return ", ".join(phrases)


def _describe_commits(settings: list[Setting]) -> str:
    """Returns a sentence that names the trials' Git commits, or "" if none is known."""
    commits = {trial.metrics()["commit"] for trial in all_trials(settings) if trial.finished}
    if not any(commits):
        return ""
    noun = "commits" if len(commits) > 1 else "commit"
    listed = " and ".join(sorted(commit or "unknown" for commit in commits))
    return f" The trials were made at {noun} {listed} of bst_jax."


def _is_simulated(settings: list[Setting]) -> bool:
    return all_trials(settings)[0].config.data.layout in _SIMULATED_LAYOUTS


def _as_plain_text(summary: _Summary) -> str:
    """Returns the summary for the terminal, where the headline is easiest to see at the end."""
    table = text_tables.plain(summary.rows) if summary.rows else ""
    notes = _note_paragraphs(summary, escape=str)
    return _join_paragraphs([summary.scope, table, *notes, summary.headline])


def _as_markdown(summary: _Summary) -> str:
    escape = text_tables.markdown_text
    paragraphs = [
        f"# {escape(summary.title)}",
        escape(summary.headline),
        escape(summary.scope),
        text_tables.markdown(summary.rows) if summary.rows else "",
        *_note_paragraphs(summary, escape),
        escape(summary.method),
    ]
    return _join_paragraphs(paragraphs)


def _note_paragraphs(summary: _Summary, escape: Callable[[str], str]) -> list[str]:
    """Returns the bounds as one list, and then a paragraph for each warning."""
    bound_list = "\n".join(f"- {escape(bound)}" for bound in summary.bounds)
    return [bound_list, *(f"Warning: {escape(warning)}" for warning in summary.warnings)]


def _join_paragraphs(paragraphs: list[str]) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _as_html(
    summary: _Summary, figures: dict[str, str], results: list[Result], trial_rows: list[dict]
) -> str:
    failed_rows = [
        {"Trial": row["folder"], "Cause": row["error"]} for row in trial_rows if row["error"]
    ]
    # The main table shows only the best setting of each group.
    has_further_settings = len(results) > len(summary.rows)
    setting_rows = sweep_tables.setting_rows(results) if has_further_settings else []
    tables = {"Failed trials": failed_rows, "All settings": setting_rows}
    return pages.render("sweep.html", **vars(summary), figures=figures, tables=tables)


def _write_latex(
    workdir: Path, experiment: Experiment, findings: Findings, summary: _Summary, is_simulated: bool
) -> None:
    """Writes table.tex, a float with the main columns, and results.tex, the whole table."""
    paper_table = latex.paper_table(experiment, findings, is_simulated) if summary.rows else ""
    files.write_text(workdir / "table.tex", paper_table + "\n")
    whole_table = latex.tabular(summary.rows) if summary.rows else ""
    files.write_text(workdir / "results.tex", whole_table + "\n")


def _write_verdicts(
    path: Path,
    experiment: Experiment,
    findings: Findings,
    needs: dict[str, Needs],
    warnings: list[str],
) -> None:
    """Writes verdicts.json, which holds the findings for programs to read."""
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
    chosen = {group: result.values | result.tuned for group, result in findings.chosen.items()}
    verdicts = {
        "claim": sweep_tables.claim_verdict(experiment, findings) if experiment.claim else None,
        "metric": experiment.metric,
        "reference": findings.reference,
        "chosen": chosen,
        "differences": differences,
        "equivalence_margin": experiment.equivalence_margin,
        "warnings": warnings,
    }
    files.write_json(path, verdicts)


def _write_figures(folder: Path, experiment: Experiment, findings: Findings) -> dict[str, str]:
    """Writes each figure that can be drawn as SVG. Returns them for the report, by their titles."""
    grid_keys = list(experiment.grid) if findings.results else []
    figures = {
        "Heat map": sweep_plots.heat_map(findings, grid_keys),
        "Differences": sweep_plots.differences(findings, experiment.paper_auc),
        "AUC against cost": sweep_plots.auc_against_cost(findings),
    }
    folder.mkdir(exist_ok=True)
    image_sources = {}
    for title, axes in figures.items():
        path = folder / f"{title.lower().replace(' ', '_')}.svg"
        path.unlink(missing_ok=True)  # An earlier experiment in this folder may have drawn it.
        if axes:
            svg = pages.as_svg(axes)
            files.write_text(path, svg)
            image_sources[title.replace("AUC", findings.metric_title)] = pages.as_image_source(svg)
    return image_sources
