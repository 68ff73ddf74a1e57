"""This module replays a run's held-out rows, which measures the model that goes on learning.

The *frozen* model has not seen the validation and test rows, which are the log's newest. The replay
takes them in the order of time, and scores each before it learns from it. Validation also chooses
its learning rate. With `train.refit`, the run delivers the model that the replay ends with.

A *second stage* is the next-item model's re-ranker. It keeps its weights, and it keeps the counts
that it has for the frozen model until the replay has ended.
"""

import logging
import shutil
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.reading.times import format_time
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.pairing import PREDICTIONS, RANKINGS
from bst_jax.evaluation.replay import evaluate_replay
from bst_jax.evaluation.replay_ranking import ReplayRanking
from bst_jax.evaluation.rows import prediction_tables
from bst_jax.evaluation.top import Ranker
from bst_jax.families import family_of
from bst_jax.families.family import Family
from bst_jax.learning.learner import Learner, Tally, with_room
from bst_jax.learning.periods import Period, Timetable, timetable
from bst_jax.learning.plan import SECOND, Plan
from bst_jax.learning.replay import (
    Arrays,
    ExampleScores,
    Measure,
    in_split_order,
    measure_nothing,
)
from bst_jax.learning.split_replays import SplitReplay, start_learner
from bst_jax.learning.state import LearningState
from bst_jax.runs.folder import replay_checkpoints
from bst_jax.runs.measuring import Measurements, reads_positions
from bst_jax.runs.trained import Trained
from bst_jax.second_stage.interface import SecondStage
from bst_jax.training import devices, hosts
from bst_jax.training.state import Params

logger = logging.getLogger(__name__)

_RANKING_PREFIX = "ranking_"  # It sets the arrays of ranking apart from the examples' scores.
# Compiling ahead briefly holds several copies of the weights, so larger models do without it.
_MAX_WEIGHTS_TO_COMPILE_AHEAD = 2**23


@dataclass(frozen=True)
class ReplayedModel:
    """This is the model that a replay ends with."""

    state: LearningState
    store: EventStore  # It has the model's codes, and all its examples are training rows.
    tally: Tally
    refit_entry: dict  # the entry `refit` of metrics.json, if the run delivers this model


def compile_replay_ahead(family: Family, dataset: Dataset, params: Params) -> None:
    """Lets other threads compile the replay's steps, while this one goes on.

    Call it within `reusing_steps`, through which the replay finds them, and only on a single
    host. Only the shapes of the stacked `params` matter.
    """
    weight_count = sum(array.size for array in jax.tree.leaves(params))
    # A GPU's kernels are chosen by timing them, which training would disturb.
    if devices.are_accelerators() or weight_count > _MAX_WEIGHTS_TO_COMPILE_AHEAD:
        return
    all_rows = _held_out_rows(dataset)
    state = LearningState.first(family, dataset.batcher, params, Plan.for_log(family, dataset))
    store, state = with_room(family, dataset.store, state, all_rows)
    learner = Learner(family, store, state, all_rows[: state.plan.shape.batch_size])
    learner.start_compiling_scores(dataset.splits["valid"])


def _held_out_rows(dataset: Dataset) -> np.ndarray:
    return np.concatenate([dataset.store.valid_rows, dataset.store.test_rows])


def replay_held_out(
    config: ConfigDict, trained: Trained, measurements: Measurements, workdir: Path
) -> ReplayedModel:
    """Replays the validation and test rows, and adds what it measures to `measurements`."""
    start_time = time.perf_counter()
    family = family_of(config)
    dataset = trained.trainer.dataset
    all_rows = _held_out_rows(dataset)
    state = trained.learning_state or LearningState.first(
        family, dataset.batcher, trained.params, Plan.for_log(family, dataset)
    )
    store, state = with_room(family, dataset.store, state, all_rows)
    logger.info("Replaying the held-out rows, with a round every %g s", state.plan.period / SECOND)

    folder = _checkpoint_folder(workdir, trained)

    def split_replay(name: str, schedule: Timetable) -> SplitReplay:
        measure = _measure_for(family, trained, measurements, name)
        subfolder = name if name in measurements.evaluations else f"unscored-{name}"
        return SplitReplay(dataset.splits[name], schedule.periods, measure, folder / subfolder)

    has_test = "test" in dataset.splits
    schedule = timetable(store, store.valid_rows, state.plan)
    valid = split_replay("valid", schedule if has_test else schedule.with_final_round())
    learner, valid_result = start_learner(family, store, state, all_rows, valid)
    results = {"valid": valid_result}
    if has_test:
        if store.schema.splits["valid"].end < store.schema.splits["test"].start:
            schedule = timetable(store, store.test_rows, state.plan, schedule.waiting_rows)
        else:
            # The splits overlap in time, as those by user do. This learner knows validation rows
            # from after some test rows, so a new one takes both splits together, in time order.
            start = replace(state, plan=learner.plan)
            learner = Learner(family, store, start, all_rows, family.train.max_steps)
            schedule = timetable(store, all_rows, state.plan)
        results["test"] = split_replay("test", schedule.with_final_round()).run(family, learner)
    for name in measurements.evaluations:
        _add_measurements(family, trained, measurements, name, results[name].arrays)

    tally = learner.tally
    learned_store = learner.learned_store()
    refit_entry = {
        "trained_until": format_time(learned_store.schema.end),
        "whole_pass": not learner.was_cut_short,
        "steps": tally.steps,
        "examples": tally.examples,
        "resumed_from_step": max(result.resumed_from_step for result in results.values()),
        "seconds": time.perf_counter() - start_time,
    }
    return ReplayedModel(learner.state(), learned_store, tally, refit_entry)


def learning_entry(plan: Plan, tallies: list[Tally]) -> dict:
    """Returns the entry `learning` of metrics.json, which sums up all of a run's rounds."""
    return {
        "learn_every": plan.period / SECOND,
        "rate_factor": plan.rate_factor,
        "rounds": sum(tally.rounds for tally in tallies),
        "steps": sum(tally.steps for tally in tallies),
        "examples": sum(tally.examples for tally in tallies),
        "unusual_rounds": sum(len(tally.unusual_times) for tally in tallies),
        "setbacks": [setback for tally in tallies for setback in tally.setbacks],
    }


def _checkpoint_folder(workdir: Path, trained: Trained) -> Path:
    """Returns the folder of this replay's checkpoints, and removes those of a shorter training."""
    folder = replay_checkpoints(workdir, trained.progress.step)
    # An update keeps its other folders, since one holds the rounds of its training rows.
    if hosts.is_lead() and not trained.learning_state:
        for other in set(folder.parent.glob("replay-*")) - {folder}:
            shutil.rmtree(other)
    return folder


def _measure_for(
    family: Family, trained: Trained, measurements: Measurements, split_name: str
) -> Measure:
    """Returns what measures a period of this split as the frozen model was measured."""
    if split_name not in measurements.evaluations:
        return measure_nothing
    split = trained.trainer.dataset.splits[split_name]
    scores = ExampleScores(split, also_at_top=reads_positions(family, split.store))
    if split_name not in measurements.user_rankings:
        return scores

    ranking = ReplayRanking(trained.ranking, split_name)
    second_stage = measurements.second_stages[split_name]

    def measure(learner: Learner, period: Period) -> Arrays:
        make_ranker = partial(_ranker, learner, second_stage, split_name)
        lists = ranking.measure_period(period.start, period.stop, learner.batcher, make_ranker)
        return scores(learner, period) | {_RANKING_PREFIX + name: x for name, x in lists.items()}

    return measure


def _ranker(learner: Learner, second_stage: SecondStage, split_name: str) -> Ranker:
    """Returns the whole model's ranker of the catalogue, with the learner's weights and codes."""
    batcher = learner.batcher
    network = learner.network_ranker()
    ranker, _ = second_stage.with_room(batcher.store).rankers(network, batcher, split_name)
    return ranker


def _add_measurements(
    family: Family, trained: Trained, measurements: Measurements, split_name: str, arrays: Arrays
) -> None:
    """Adds a split's replay to the metrics, and to the tables of predictions and rankings."""
    dataset = trained.trainer.dataset
    frozen = measurements.evaluations[split_name]
    second_stage = measurements.second_stages[split_name]
    logits = second_stage.logits(
        in_split_order(arrays), dataset.splits[split_name], dataset.batcher
    )
    at_top = in_split_order(arrays, "logits_at_top") if "logits_at_top" in arrays else None
    replay = evaluate_replay(frozen, logits, at_top)
    frozen.metrics["replay"] = replay.metrics
    measurements.tables[PREDICTIONS[split_name]] = prediction_tables(dataset.store, frozen, replay)
    if split_name not in measurements.user_rankings:
        return

    lists = {
        name.removeprefix(_RANKING_PREFIX): array
        for name, array in arrays.items()
        if name.startswith(_RANKING_PREFIX)
    }
    ranking = ReplayRanking(trained.ranking, split_name)
    ranked = ranking.join([lists], measurements.user_rankings[split_name])
    replay.metrics["ranking"] = ranked.metrics
    measurements.tables[RANKINGS[split_name]] = [ranked.by_user]
    if family.train.refit:
        measurements.example_lists[:] = ranked.shown
