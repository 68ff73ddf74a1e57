"""Training with rows held out, and measuring the weights that validation chose on them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from ml_collections import ConfigDict

from bst_jax.core import files
from bst_jax.data.batches.dataset import Dataset
from bst_jax.evaluation.attention import Attention
from bst_jax.evaluation.diagnostics import diagnose
from bst_jax.evaluation.input_worth import input_worth
from bst_jax.evaluation.pairing import PREDICTIONS, RANKINGS
from bst_jax.evaluation.ranking import RankingMeasure, Shown
from bst_jax.evaluation.rows import Evaluation, evaluate, prediction_tables
from bst_jax.families import family_of
from bst_jax.reports.data_summary import data_summary
from bst_jax.reports.log_checks import log_warnings
from bst_jax.runs import staging
from bst_jax.second_stage.interface import SecondStage
from bst_jax.training import checkpoints
from bst_jax.training.calibration import calibrated
from bst_jax.training.loop import Loop
from bst_jax.training.step import Params
from bst_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measured:
    metrics: dict
    tables: dict[str, Iterable[pa.Table]]  # in parts, by their files' names
    validations: list[dict]
    warnings: list[str]  # about the log
    report: dict  # further arguments of `render_run_report`
    shown: list[Shown]
    # What an update's earlier model is compared with:
    evaluations: dict[str, Evaluation]  # by split
    ranked_users: dict[str, pa.Table]  # by split
    attention: Attention | None


def scored_splits(config: ConfigDict, dataset: Dataset) -> tuple[str, ...]:
    tests = config.train.evaluate_test and "test" in dataset.splits
    return ("valid", "test") if tests else ("valid",)


def train_and_measure(
    config: ConfigDict,
    workdir: Path,
    trainer: Trainer,
    ranking: RankingMeasure,
    stage: SecondStage,
    validations: float,
) -> Measured | None:
    """It stages the chosen weights. A run that pauses after `validations` is not measured."""
    dataset, family = trainer.dataset, family_of(config)
    store, names = dataset.store, scored_splits(config, dataset)
    warnings = log_warnings(dataset) + ranking.warnings(names)
    _announce(config, dataset, family.key_warnings() + warnings)
    loop = Loop(trainer, family.train, workdir, ranking.selected)
    loop.run(validations)
    if not loop.ended:
        files.write_json(workdir / "validations.json", loop.progress.evaluations)
        return None

    params, progress, known = loop.best_params, loop.progress, {"valid": loop.best_logits}
    if trainer.model.compares_requests:
        params, known["valid"] = calibrated(trainer, params, known["valid"])
    network, batcher = cache(partial(ranking.network, params)), dataset.batcher
    stage, shown = stage.fitted(network, ranking), list[Shown]()
    evaluations, tables = dict[str, Evaluation](), dict[str, Iterable[pa.Table]]()
    attention = Attention.of(batcher.histories)
    ranked_users: dict[str, pa.Table] = {}
    for name in ("valid", "test"):
        if name == "test":  # Whether or not it is scored, the kept counts hold the validation rows.
            stage = stage.counting(partial(ranking.known, name), batcher)
        if name not in names:
            continue
        evaluations[name] = evaluate_split(
            trainer, params, stage, name, config, attention, known.get(name)
        )
        tables[PREDICTIONS[name]] = prediction_tables(store, evaluations[name])
        if ranking.can_measure(name):
            ranked = ranking.measure(*stage.rankers(network(), batcher, name), name)
            evaluations[name].metrics["ranking"], ranked_users[name], shown = ranked
            tables[RANKINGS[name]] = [ranked_users[name]]
    diagnostics = diagnose(dataset, partial(trainer.inspect, params))
    stage_weights(workdir, trainer, params, stage)
    metrics = {name: evaluation.metrics for name, evaluation in evaluations.items()} | {
        "train": progress.train_metrics,
        "diagnostics": diagnostics.metrics | _worth(trainer, params),
        "labelled": store.labelled,
        "predicts_labels": family.predicts_labels,
        "batch_size": dataset.batch_size,
        "steps": progress.step,
        "examples": round(progress.step * dataset.stream.rows_per_step),
        "best_step": progress.best["step"],
        "devices": jax.device_count(),
        "resumed_from_step": loop.resumed_from_step,
        "parameters": sum(x.size for x in jax.tree.leaves(trainer.state_shapes.params())),
        "train_seconds": progress.train_seconds,
        "waiting_share": progress.waiting_share,
        "checkpoint_seconds": progress.checkpoint_seconds,
    }
    if attention:
        metrics["position_bias"] = attention.summary()
    report = evaluations[names[-1]].main_outcome() | {
        "name": family.title,
        "data": data_summary(dataset),
        "attention": diagnostics.attention_by_gap,
        "curves": (progress.losses, progress.evaluations),
    }
    compared = evaluations, ranked_users, attention
    return Measured(metrics, tables, progress.evaluations, warnings, report, shown, *compared)


def stage_weights(workdir: Path, trainer: Trainer, params: Params, stage: SecondStage) -> None:
    path = staging.stage_of(workdir) / "weights"
    checkpoints.save(path, params, trainer.split_arrays(params), second_stage=stage.arrays())


def evaluate_split(
    trainer: Trainer,
    params: Params,
    stage: SecondStage,
    name: str,
    config: ConfigDict,
    attention: Attention | None,
    logits: Any = None,
) -> Evaluation:
    """Pass the `logits` of these `params` if they are known already."""
    split, batcher = trainer.dataset.splits[name], trainer.dataset.batcher
    logits = trainer.score(params, split) if logits is None else logits
    logits = stage.logits(logits, split, batcher)
    at_top = None
    schema = split.store.schema
    if (schema.position_bias or schema.top_codes) and family_of(config).predicts_labels:
        at_top = trainer.score(params, split, at_top=True)
    return evaluate(split, logits, batcher.histories, config.train.select_by, at_top, attention)


def _worth(trainer: Trainer, params: Params) -> dict:
    def logits_of(numbers: np.ndarray, change: Callable) -> np.ndarray:
        valid = trainer.dataset.splits["valid"]
        return trainer.inspect(params, valid, numbers, lambda x: x.logits_BN, change)[:, 0]

    tables = trainer.model.tables
    worth = input_worth(trainer.dataset, {*tables.raw, *(t.field for t in tables.all)}, logits_of)
    return {"input_worth": worth} if worth else {}


def _announce(config: ConfigDict, dataset: Dataset, warnings: list[str]) -> None:
    rows = ", ".join(f"{name} {len(split):,}" for name, split in dataset.splits.items())
    sampled = "" if dataset.store.labelled else "; the log has no labels, so negatives are sampled"
    logger.info("Rows: %s%s", rows, sampled)
    for warning in warnings:
        logger.warning("Warning: %s", warning)
    if dataset.batch_size != config.train.batch_size:
        logger.info("The log is small, so batches hold %d examples.", dataset.batch_size)
