"""This module picks a setting's best tuning candidate by successive halving.

A setting is one combination of the swept config values. A candidate adds values for the tuned keys,
such as the learning rate, and has one trial (a run) for each tuning seed. A task is to train a
trial up to a given validation, or to its end.

After each round, the better half of the candidates goes on, until it has trained twice as long.
For example, 12 candidates with 8 validations each go through these rounds: all 12 train up to the
first validation, 6 up to the second, 3 up to the fourth, and 2 to the end.

A trial is paused, not shortened, so one that goes on ends as it would have without the pauses.

A paused trial has not replayed its held-out rows, and its frozen weights say little about how well
it would go on learning. So under a replay's metric all candidates train to the end.
"""

import math
from typing import NamedTuple

import numpy as np

from bst_jax.evaluation.metrics import (
    AUTO,
    REQUEST_METRICS,
    best_validation,
    is_replay_metric,
    signed_metric,
)
from bst_jax.sweeps.trials import Candidate, Task, Trial


class Round(NamedTuple):
    """A `Round` says how many candidates train, and how far."""

    num_candidates: int
    share: float  # of a trial's whole length, from its start


def rounds(candidates: list[Candidate], metric: str) -> list[Round]:
    """Returns the rounds for these candidates. The last round trains to the end."""
    if is_replay_metric(metric):
        return [Round(num_candidates=len(candidates), share=1.0)]
    trials = [trial for candidate in candidates for trial in candidate.trials]
    fewest_validations = min(trial.max_validations for trial in trials)
    # At least two candidates reach the last round, and each round ends at a validation of its own.
    cuts_by_candidates = math.ceil(math.log2(len(candidates))) - 1
    cuts_by_validations = int(math.log2(fewest_validations))
    num_cuts = max(min(cuts_by_candidates, cuts_by_validations), 0)
    return [
        Round(num_candidates=math.ceil(len(candidates) / 2**cuts), share=2.0 ** (cuts - num_cuts))
        for cuts in range(num_cuts + 1)
    ]


def pick_winner(candidates: list[Candidate], metric: str) -> tuple[Candidate | None, list[Task]]:
    """Goes through the rounds, as far as the trials have trained. It trains nothing itself.

    A candidate that fails, as by diverging, gives its place to the next best.

    Returns:
        The winner on validation and no tasks, if all rounds are complete. Otherwise None, and the
        current round's pending tasks. If every candidate has failed, None and no tasks.
    """
    remaining = [
        candidate for candidate in candidates if not any(trial.failed for trial in candidate.trials)
    ]
    for num_candidates, share in rounds(candidates, metric):
        remaining = remaining[:num_candidates]
        tasks = [_task(trial, share) for candidate in remaining for trial in candidate.trials]
        if pending := [task for task in tasks if task.pending]:
            return None, pending
        remaining = _best_first(remaining, share, metric)
    return (remaining[0] if remaining else None), []


def _task(trial: Trial, share: float) -> Task:
    """Returns the task of training this share of a trial."""
    if share < 1:
        return Task(trial, validations=math.ceil(share * trial.max_validations))
    return Task(trial)


def _best_first(candidates: list[Candidate], share: float, metric: str) -> list[Candidate]:
    """Sorts candidates by their mean over the tuning seeds, after this share of their training."""

    def mean_score(candidate: Candidate) -> float:
        return float(np.mean([_score(_task(trial, share), metric) for trial in candidate.trials]))

    return sorted(candidates, key=lambda candidate: -mean_score(candidate))


def _score(task: Task, metric: str) -> float:
    """Returns how good a trial was at the end of this task. Higher is better.

    It ignores what the trial did later, so the order in which trials ran decides nothing. A trial
    that has meanwhile failed in another process gets the worst score.
    """
    trial = task.trial
    if task.validations == math.inf:
        return signed_metric(trial.metrics()["valid"], metric) if trial.finished else -math.inf

    validations = trial.validations()[: int(task.validations)]
    if not validations:
        return -math.inf
    select_by = trial.config.train.select_by
    best = best_validation(validations, select_by)
    # Some metrics are measured only at a run's end. Until then, the one that picks its checkpoint
    # stands in for them.
    is_measured = metric in (*best, AUTO, *REQUEST_METRICS)
    return signed_metric(best, metric if is_measured else select_by)
