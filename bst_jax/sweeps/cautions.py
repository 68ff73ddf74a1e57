"""Reasons to doubt a sweep's results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bst_jax.config.experiments import Experiment
from bst_jax.evaluation.findings import Findings
from bst_jax.reports.sweep_tables import describe
from bst_jax.runs.provenance import code_digest
from bst_jax.sweeps.folder import Begun
from bst_jax.sweeps.trials import Setting, all_trials


def cautions(
    experiment: Experiment, settings: list[Setting], findings: Findings, workdir: Path
) -> list[str]:
    found = []
    if edges := list(_winners_at_an_edge(experiment, settings, findings)):
        found.append(
            "A winner lies at the edge of its grid, so a better value may lie beyond it: "
            f"{'; '.join(edges)}."
        )
    trials = [trial for trial in all_trials(settings) if trial.finished]
    if stale := sum(trial.metrics()["code"] != code_digest(trial.config) for trial in trials):
        found.append(
            f"{stale} of the {len(trials)} finished trials were made by other code. If the change "
            "could move a score, run the sweep again in a new folder."
        )
    if kept := Begun.of(workdir).kept:
        found.append(
            f"An earlier release began this folder, so its trials keep {describe(kept)}. For "
            "today's model, give a new --workdir."
        )
    return found


def _winners_at_an_edge(
    experiment: Experiment, settings: list[Setting], findings: Findings
) -> Iterator[str]:
    for setting in settings:
        tried = {key: [c.values[key] for c in setting.candidates] for key in setting.tuned}
        if (chosen := findings.chosen.get(setting.group)) and chosen.values != setting.values:
            continue
        if chosen:
            rivals = [rival for rival in settings if rival.group == setting.group]
            tried |= {key: [rival.values[key] for rival in rivals] for key in experiment.grid}
        picked, group = setting.values | setting.tuned, setting.group
        if edge := {key: picked[key] for key in tried if _at_an_edge(picked[key], tried[key])}:
            yield f"{group} ({describe(edge)})" if group else describe(edge)


def _at_an_edge(value: Any, tried: list) -> bool:
    if not all(type(other) in (int, float) for other in tried) or len(set(tried)) < 2:
        return False
    least_possible = 1 if isinstance(value, int) else 0  # as one head, or no L2
    return value == max(tried) or value == min(tried) > least_possible
