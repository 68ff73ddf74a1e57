"""This module brings a model to the end of its training rows, where its weights are measured.

A new model trains for epochs, and validation picks its weights. An *update* starts from the weights
of a finished run, its *parent*, and learns the rows that are new to it once, in rounds. Either way,
the result has seen no validation or test row, and is called the *frozen* model.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.families import family_of
from bst_jax.learning.learner import Tally, with_room
from bst_jax.learning.periods import timetable
from bst_jax.learning.replay import measure_nothing
from bst_jax.learning.split_replays import SplitReplay, start_learner
from bst_jax.learning.state import LearningState
from bst_jax.runs.building import build_trainer
from bst_jax.runs.folder import replay_checkpoints
from bst_jax.runs.parent import Parent
from bst_jax.runs.ranking import build_ranking
from bst_jax.training.calibration import calibrate
from bst_jax.training.loop import Loop
from bst_jax.training.progress import Progress
from bst_jax.training.state import Params
from bst_jax.training.trainer import Trainer
from bst_jax.training.validation import Validator


@dataclass(frozen=True)
class Trained:
    """This is a frozen model, with the record of how it came about."""

    trainer: Trainer  # It scores the model, on a data set with the codes that the weights have.
    ranking: RankingMeasure  # It measures how the model ranks that data set's catalogue.
    params: Params
    valid_logits: np.ndarray | None  # if they are known
    progress: Progress
    examples: int  # the number of examples in all steps
    resumed_from_step: int
    # Only an update has these two, since a new model has not learned in rounds yet.
    learning_state: LearningState | None = None
    tally: Tally | None = None


def after_epochs(trainer: Trainer, ranking: RankingMeasure, loop: Loop) -> Trained:
    """Returns the weights that validation chose in a loop that has ended, calibrated if need be."""
    params = loop.best_params
    valid_logits = loop.best_logits
    if trainer.model.compares_requests:
        params, valid_logits = calibrate(trainer, params, valid_logits)
    progress = loop.progress
    examples = round(progress.step * trainer.dataset.stream.rows_per_step)
    return Trained(
        trainer, ranking, params, valid_logits, progress, examples, loop.resumed_from_step
    )


def learn_new_rows(config: ConfigDict, trainer: Trainer, parent: Parent, workdir: Path) -> Trained:
    """Lets a parent's model learn an update's training rows, in the order of time.

    Nothing is fitted on the update's validation rows. They may be few, and a calibration on them
    would undo what the model has learned from all earlier rows.
    """
    start_time = time.perf_counter()
    family = family_of(config)
    dataset = trainer.dataset
    split = dataset.splits["train"]
    state = parent.learning_state(family, trainer)
    # The held-out rows get room now too, so that the tables grow only once.
    all_rows = np.concatenate([each.events for each in dataset.splits.values()])
    store, state = with_room(family, dataset.store, state, all_rows)

    periods = timetable(store, split.events, state.plan).with_final_round().periods
    new_rows = SplitReplay(
        split, periods, measure_nothing, replay_checkpoints(workdir, 0) / "train"
    )
    learner, replayed = start_learner(family, store, state, split.events, new_rows)
    state = learner.state()
    seconds = time.perf_counter() - start_time

    trainer = build_trainer(config, family.dataset(learner.coded_store()))
    ranking = build_ranking(config, trainer)
    validator = Validator(trainer.dataset.splits["valid"], family.train.select_by)
    valid_logits = trainer.score(state.params(), validator.split)
    validation = validator.metrics(valid_logits[:, 0]) | validator.custom_metric(valid_logits[:, 0])
    validation |= ranking.selection_metrics(state.params())

    tally = learner.tally
    progress = Progress(
        step=tally.steps,
        losses=tally.losses,
        evaluations=[validation | {"step": tally.steps}],
        train_metrics={"loss": tally.losses[-1][1]} if tally.losses else {},
        train_seconds=seconds,
        select_by=family.train.select_by,
    )
    return Trained(
        trainer=trainer,
        ranking=ranking,
        params=state.params(),
        valid_logits=valid_logits,
        progress=progress,
        examples=tally.examples,
        resumed_from_step=replayed.resumed_from_step,
        learning_state=state,
        tally=tally,
    )
