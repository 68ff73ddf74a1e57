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


class Stage(NamedTuple):
    """A `Stage` is the replay of one split."""

    split: Split
    periods: list[Period]
    measure: Measure
    folder: Path  # for its checkpoints

    def run(self, family: Family, learner: Learner) -> Replayed:
        """Takes the learner through this stage."""
        return replay(family, learner, self.periods, self.measure, self.folder)


def first_stage(
    family: Family,
    store: EventStore,
    state: LearningState,
    coming_rows: np.ndarray,
    stage: Stage,
) -> tuple[Learner, Replayed]:
    """Starts a learner at the right rate, and takes it through a stage.

    Args:
        family: The model's family.
        store: The log, with room for the coming rows.
        state: The state to start from.
        coming_rows: The examples of this stage and of all later ones.
        stage: The stage.
    """

    def run(factor: float, some_stage: Stage) -> tuple[Learner, Replayed]:
        plan = replace(state.plan, rate_factor=factor, rate_was_chosen=True)
        learner = Learner(
            family, store, replace(state, plan=plan), coming_rows, family.train.max_steps
        )
        return learner, some_stage.run(family, learner)

    if state.plan.rate_was_chosen:
        return run(state.plan.rate_factor, stage)
    # Trials need only the examples' scores. If the stage measures no more, a trial stands for it.
    is_like_trial = isinstance(stage.measure, ExampleScores)
    trial = stage if is_like_trial else stage._replace(measure=ExampleScores(stage.split))
    learner, replayed = _best_trial(run, trial)
    return (learner, replayed) if is_like_trial else run(learner.plan.rate_factor, stage)


def _best_trial(
    run: Callable[[float, Stage], tuple[Learner, Replayed]], stage: Stage
) -> tuple[Learner, Replayed]:
    def run_trial(factor: float) -> tuple[np.ndarray, tuple[Learner, Replayed]]:
        folder = stage.folder.with_name(f"{stage.folder.name}-rate-{factor:.4f}")
        learner, replayed = run(factor, stage._replace(folder=folder))
        main_logits = in_split_order(replayed.arrays)[:, 0]
        return main_logits, (learner, replayed)

    return choose_rate(run_trial, SampleMetric(stage.split, np.arange(len(stage.split))))
