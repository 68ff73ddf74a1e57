"""Successive halving: in each round, the better half of the candidates trains twice as long.

A trial is paused, not shortened, so one that goes on ends as it would have without the pauses.
"""

import math

import numpy as np

from bst_jax.evaluation.metrics import AUTO, REQUEST_METRICS, best_validation, merit
from bst_jax.sweeps.trials import Candidate, Task, Trial


def rounds(candidates: list[Candidate]) -> list[tuple[int, float]]:
    """For each round, how many candidates train, and up to what share of their length."""
    shortest = min(trial.possible_stops for candidate in candidates for trial in candidate.trials)
    cuts = max(min(math.ceil(math.log2(len(candidates))) - 1, int(math.log2(shortest))), 0)
    return [(math.ceil(len(candidates) / 2**n), 2.0 ** (n - cuts)) for n in range(cuts + 1)]


def race(candidates: list[Candidate], metric: str) -> tuple[Candidate | None, list[Task]]:
    """The winner on validation, or else the tasks that the current round lacks.

    A candidate that fails, as by diverging, gives its place to the next best.
    """
    ranked = [c for c in candidates if not any(trial.failed for trial in c.trials)]
    for count, share in rounds(candidates):
        entries = [(c, [_task(trial, share) for trial in c.trials]) for c in ranked[:count]]
        if due := [task for _, tasks in entries for task in tasks if task.due]:
            return None, due
        entries.sort(key=lambda entry: -np.mean([_merit(task, metric) for task in entry[1]]))
        ranked = [candidate for candidate, _ in entries]
    return next(iter(ranked), None), []


def _task(trial: Trial, share: float) -> Task:
    return Task(trial, math.ceil(share * trial.possible_stops) if share < 1 else math.inf)


def _merit(task: Task, metric: str) -> float:
    """It ignores what a trial did later, so the order in which trials ran decides nothing."""
    trial = task.trial
    if task.validations == math.inf:
        return merit(trial.metrics()["valid"], metric) if trial.finished else -math.inf
    if not (seen := trial.validations()):  # It has failed in another process meanwhile.
        return -math.inf
    select_by = trial.config.train.select_by
    best = best_validation(seen[: int(task.validations)], select_by)
    return merit(best, metric if metric in (*best, AUTO, *REQUEST_METRICS) else select_by)
