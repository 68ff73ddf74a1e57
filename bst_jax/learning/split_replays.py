"""This module replays the splits of a log, one after another, with one learner.

The first split that a model replays also chooses its learning rate, unless that is known. Each
*trial* replays the split at one rate, and the best trial's learner goes on.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bst_jax.data.batches.examples import Split
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.replay import SampleMetric
from bst_jax.families.family import Family
from bst_jax.learning.learner import Learner
from bst_jax.learning.periods import Period
from bst_jax.learning.rates import choose_rate
from bst_jax.learning.replay import ExampleScores, Measure, Replayed, in_split_order, replay
from bst_jax.learning.state import LearningState


class SplitReplay(NamedTuple):
    """A `SplitReplay` says how one split is replayed."""

    split: Split
    periods: list[Period]
    measure: Measure
    folder: Path  # for its checkpoints

    def run(self, family: Family, learner: Learner) -> Replayed:
        """Takes the learner through this split."""
        return replay(family, learner, self.periods, self.measure, self.folder)


def start_learner(
    family: Family,
    store: EventStore,
    state: LearningState,
    coming_rows: np.ndarray,
    first: SplitReplay,
) -> tuple[Learner, Replayed]:
    """Starts a learner at the right rate, and takes it through its first split.

    Args:
        family: The model's family.
        store: The log, with room for the coming rows.
        state: The state to start from.
        coming_rows: The examples of the first split and of all later ones.
        first: The first split's replay. That is validation, or an update's training rows.
    """

    def run(factor: float, split_replay: SplitReplay) -> tuple[Learner, Replayed]:
        plan = replace(state.plan, rate_factor=factor, rate_was_chosen=True)
        start = replace(state, plan=plan)
        learner = Learner(family, store, start, coming_rows, family.train.max_steps)
        return learner, split_replay.run(family, learner)

    if state.plan.rate_was_chosen:
        return run(state.plan.rate_factor, first)
    # Trials only score the examples. If nothing else is to be measured, the best trial is kept.
    if isinstance(first.measure, ExampleScores):
        return _best_trial(run, first)
    winner, _ = _best_trial(run, first._replace(measure=ExampleScores(first.split)))
    return run(winner.plan.rate_factor, first)


def _best_trial(
    run: Callable[[float, SplitReplay], tuple[Learner, Replayed]], trial: SplitReplay
) -> tuple[Learner, Replayed]:
    def run_trial(factor: float) -> tuple[np.ndarray, tuple[Learner, Replayed]]:
        folder = trial.folder.with_name(f"{trial.folder.name}-rate-{factor:.4f}")
        learner, replayed = run(factor, trial._replace(folder=folder))
        main_logits = in_split_order(replayed.arrays)[:, 0]
        return main_logits, (learner, replayed)

    return choose_rate(run_trial, SampleMetric(trial.split, np.arange(len(trial.split))))
