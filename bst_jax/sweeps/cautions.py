"""This module finds reasons to doubt a sweep's results, which its report shows as warnings.

A setting is one combination of the swept config values, and a trial is one run of a setting. A
group is one of the things that the sweep compares, such as "num_blocks=2". It can hold several
settings, of which validation picks one.
"""

from typing import Any

from bst_jax.config.experiments import Experiment
from bst_jax.evaluation.findings import Findings
from bst_jax.reports.sweep_tables import describe
from bst_jax.runs.provenance import code_digest
from bst_jax.sweeps.trials import Setting, all_trials


def sweep_warnings(
    experiment: Experiment, settings: list[Setting], findings: Findings
) -> list[str]:
    """Returns the warnings about a sweep's results, each as a sentence or two."""
    warnings = []
    if winners := _winners_at_an_edge(experiment, settings, findings):
        warnings.append(
            "A winner lies at the edge of its grid, so a better value may lie beyond it: "
            f"{'; '.join(winners)}."
        )

    # A sweep that starts refuses trials that other code has trained. But shards, which share a
    # sweep among machines, can run side by side with different code.
    finished = [trial for trial in all_trials(settings) if trial.finished]
    stale = [trial for trial in finished if trial.metrics()["code"] != code_digest(trial.config)]
    if stale:
        warnings.append(
            f"{len(stale)} of the {len(finished)} finished trials were made by other code. If the "
            "change could move a score, run the sweep again in a new folder."
        )
    return warnings


def _winners_at_an_edge(
    experiment: Experiment, settings: list[Setting], findings: Findings
) -> list[str]:
    """Describes each winner whose value of a key is the lowest or highest that was tried.

    A winner is the tuning candidate, or the setting of a group, that was best on validation.
    """
    descriptions = []
    for setting in settings:
        group_winner = findings.chosen.get(setting.group)
        if group_winner and group_winner.values != setting.values:
            continue

        tried_values = {}
        for key in setting.tuned:
            tried_values[key] = [candidate.values[key] for candidate in setting.candidates]
        if group_winner:
            group_settings = [other for other in settings if other.group == setting.group]
            for key in experiment.grid:
                tried_values[key] = [other.values[key] for other in group_settings]

        winning_values = setting.values | setting.tuned
        edge_values = {
            key: winning_values[key]
            for key, tried in tried_values.items()
            if _is_at_an_edge(winning_values[key], tried)
        }
        if edge_values:
            description = describe(edge_values)
            descriptions.append(
                f"{setting.group} ({description})" if setting.group else description
            )
    return descriptions


def _is_at_an_edge(value: Any, tried: list) -> bool:
    """Returns whether the value is the largest or smallest number tried, with room beyond it."""
    are_numbers = all(type(other) in (int, float) for other in tried)
    if not are_numbers or len(set(tried)) < 2:
        return False
    # Nothing lies below a whole number of 1, such as one head, or below a rate of 0, such as no L2.
    min_possible = 1 if isinstance(value, int) else 0
    return value == max(tried) or (value == min(tried) and value > min_possible)
