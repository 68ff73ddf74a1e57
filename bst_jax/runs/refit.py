"""This module makes the model that a run delivers, by refitting the one that was measured.

The measured model has never seen the validation and test rows, which are the log's newest. The
refit makes one more pass over them, as an update (`train.init_from`) does over a log's new rows.

A store is a log that has been read, split and encoded. A second stage is the next-item model's
re-ranker, which uses counts from the log.
"""

import logging
import shutil
import time
from functools import partial
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.overrides import flatten
from bst_jax.config.updates import one_pass_settings
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.reading.times import format_time
from bst_jax.data.store.events import EventStore
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer
from bst_jax.runs.folder import refit_checkpoints
from bst_jax.runs.publishing import stage_weights
from bst_jax.runs.staging import staging_folder
from bst_jax.runs.warm_start import WarmStart
from bst_jax.training import checkpoints, hosts
from bst_jax.training.loop import Loop

logger = logging.getLogger(__name__)


def refit_staged_weights(
    config: ConfigDict,
    workdir: Path,
    training_store: EventStore,
    whole_store: EventStore,
    metrics: dict,
) -> dict:
    """Replaces the weights in the staging folder by ones that have learned the held-out rows too.

    Args:
        config: The run's final config.
        workdir: The run's folder.
        training_store: The store that the staged weights were trained on.
        whole_store: The store of the same log in which every row is a training row.
        metrics: The metrics of the staged weights.

    Returns:
        The entry `refit` of metrics.json.
    """
    logger.info("Refitting on the whole log")
    checkpoint_folder = refit_checkpoints(workdir, metrics["steps"])
    if hosts.is_lead():
        # A run that was extended still has the checkpoints of the refit after its earlier end.
        for folder in set(checkpoint_folder.parent.glob("refit-*")) - {checkpoint_folder}:
            shutil.rmtree(folder)
        checkpoints.remove_unfinished(checkpoint_folder)
    hosts.wait_for_all("refit")

    keys = flatten(config)
    # An update on the new rows has the settings of one pass already.
    is_one_pass = config.train.init_from and config.train.init_rows == "new"
    if not is_one_pass:
        keys |= one_pass_settings(keys, metrics["batch_size"])
    keys["train.init_rows"] = "new"

    warm_start = WarmStart(
        weights=staging_folder(workdir) / "weights",
        checkpoint_folder=workdir / "checkpoints",
        store=training_store,
    )
    second_stage_arrays = warm_start.second_stage()
    return refit(
        resolve(keys), whole_store, warm_start, second_stage_arrays, workdir, checkpoint_folder
    )


def refit(
    config: ConfigDict,
    whole_store: EventStore,
    warm_start: WarmStart | None,
    second_stage_arrays: dict,
    workdir: Path,
    checkpoint_folder: Path,
) -> dict:
    """Trains on a store that holds out no row, and puts the last weights in the staging folder.

    Args:
        config: The settings of this training.
        whole_store: The store in which every row is a training row.
        warm_start: The weights to start from, or None for random ones.
        second_stage_arrays: The fitted second stage, if the model has one. It keeps its weights,
            since fitting them needs held-out rows. Its counts are taken anew, from all rows.
        workdir: The run's folder.
        checkpoint_folder: Where this training saves its checkpoints, and resumes from.

    Returns:
        The entry `refit` of metrics.json.
    """
    start_time = time.perf_counter()
    family = family_of(config)
    dataset = family.dataset(whole_store)
    trainer = build_trainer(config, dataset, warm_start)
    second_stage = family.second_stage(second_stage_arrays)

    loop = Loop(trainer, family.train, workdir, saved_in=checkpoint_folder)
    loop.run()

    # `KnownBaskets` holds the users' positive events before a split. This store has no test rows,
    # so the events before "test" are the whole log.
    all_baskets = partial(KnownBaskets, dataset.batcher.histories, "test")
    second_stage = second_stage.with_counts(all_baskets, dataset.batcher)
    stage_weights(workdir, trainer, loop.best_params, second_stage)

    steps = loop.progress.step
    return {
        "trained_until": format_time(whole_store.schema.end),
        "whole_pass": steps >= dataset.stream.steps_per_epoch,
        "steps": steps,
        "examples": round(steps * dataset.stream.rows_per_step),
        "resumed_from_step": loop.resumed_from_step,
        "seconds": time.perf_counter() - start_time,
    }
