"""One run, from a config to its folder of results."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import jax
import pyarrow.parquet as pq
from ml_collections import ConfigDict

from bst_jax import files, run_folder, staging
from bst_jax.analysis.run_report import render_run_report
from bst_jax.build.data import load_dataset
from bst_jax.build.model import build_encoder, ignored_key_warnings
from bst_jax.build.parent import Parent, update_warnings
from bst_jax.build.trainer import build_trainer
from bst_jax.config.checks import resolve
from bst_jax.data.cache import cache_root
from bst_jax.data.checks import log_warnings
from bst_jax.data.summary import data_summary
from bst_jax.diagnostics import diagnose, model_warnings
from bst_jax.errors import UserError
from bst_jax.evaluation import evaluate, predictions_table
from bst_jax.model.interfaces import Traits
from bst_jax.provenance import code_digest
from bst_jax.ranking.measure import RankingMeasure
from bst_jax.settings import DataSettings, TrainSettings
from bst_jax.training import checkpoints, hosts
from bst_jax.training.compilation import cache_compilations
from bst_jax.training.loop import Loop
from bst_jax.training.memory import explaining_exhaustion
from bst_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


@explaining_exhaustion()
def train_and_evaluate(
    config: ConfigDict,
    workdir: str | Path,
    *,
    events: Any = None,
    users: Any = None,
    items: Any = None,
) -> dict:
    """Trains, or goes on from the folder's last checkpoint. Returns what `metrics.json` holds.

    `events`, `users` and `items` are pandas, Polars or Arrow tables, in place of files.
    """
    started = time.perf_counter()
    workdir = Path(workdir).expanduser()
    checkpoints.refuse_unusable_path(workdir)
    config = run_folder.as_begun(workdir, resolve(config))
    if (earlier := config.train.init_from) and workdir.resolve().is_relative_to(
        Path(earlier).expanduser().resolve()
    ):
        raise UserError(
            f"{earlier} is train.init_from, which stays as it is. Give another --workdir."
        )
    build_encoder(config.model)  # A wrong name or option is refused before the log is read.
    dataset = load_dataset(config, events=events, users=users, items=items)
    cache_compilations(cache_root(config.data.cache_dir) / "compiled")
    trainer, store = build_trainer(config, dataset), dataset.store
    code, train = code_digest(config), TrainSettings.of(config.train)
    if hosts.from_lead(hosts.is_lead() and run_folder.holds_finished(workdir, config, store)):
        logger.info("This run is finished already.")
        return _with_warnings(files.read_json(workdir / "metrics.json"), config)
    ranking = RankingMeasure(trainer, train)
    with staging.locked(workdir) if hosts.is_lead() else contextlib.nullcontext():
        if hosts.is_lead():
            run_folder.claim(workdir, config, store)
            checkpoints.remove_unfinished(workdir / "checkpoints")
        hosts.wait_for_all("claimed")
        rows = " / ".join(f"{len(split):,}" for split in dataset.splits.values())
        negatives = "" if store.labelled else "; the log has no labels, so negatives are sampled"
        logger.info("Rows for training / validation / test: %s%s", rows, negatives)
        of_log = log_warnings(dataset, DataSettings.of(config.data))
        of_log += ranking.warnings(_scored_splits(config))
        for warning in ignored_key_warnings(config) + update_warnings(train) + of_log:
            logger.warning("Warning: %s", warning)
        if dataset.batch_size != config.train.batch_size:
            logger.info("The log is small, so batches hold %d examples.", dataset.batch_size)
        loop = Loop(trainer, train, workdir, ranking.selected)
        loop.run()
        metrics = _write_results(config, workdir, trainer, loop, ranking, of_log, started, code)
        hosts.wait_for_all("results")
        return _with_warnings(metrics, config)


def _scored_splits(config: ConfigDict) -> tuple[str, ...]:
    return ("valid", "test") if config.train.evaluate_test else ("valid",)


def _with_warnings(metrics: dict, config: ConfigDict) -> dict:
    for warning in model_warnings(metrics, config.model.even_attention):
        logger.warning("Warning: %s", warning)
    return metrics


def _write_results(
    config: ConfigDict,
    workdir: Path,
    trainer: Trainer,
    loop: Loop,
    ranking: RankingMeasure,
    of_log: list[str],
    started: float,
    code: str,
) -> dict:
    names, by_user = _scored_splits(config), {}
    known = {"valid": loop.best_logits}
    evaluations = {
        name: evaluate(trainer, loop.best_params, name, known.get(name)) for name in names
    }
    for name in filter(ranking.can_measure, names):
        evaluations[name].metrics["ranking"], by_user[name] = ranking.measure(
            loop.best_params, name
        )
    diagnostics = diagnose(trainer, loop.best_params)
    weights = staging.stage_of(workdir) / "weights"
    checkpoints.save(weights, loop.best_params, trainer.split_arrays(loop.best_params))
    progress, store = loop.progress, trainer.dataset.store
    metrics = {name: evaluation.metrics for name, evaluation in evaluations.items()} | {
        "train": progress.train_metrics,
        "diagnostics": diagnostics.metrics,
        "code": code,
        "labelled": store.labelled,
        "predicts_labels": not Traits.of(trainer.model.encoder).picks_from_catalogue,
        "batch_size": trainer.dataset.batch_size,
        "steps": progress.step,
        "examples": round(progress.step * trainer.dataset.stream.rows_per_step),
        "best_step": progress.best["step"],
        "devices": jax.device_count(),
        "resumed_from_step": loop.resumed_from_step,
        "parameters": sum(x.size for x in jax.tree.leaves(trainer.state_shapes.params())),
        "train_seconds": progress.train_seconds,
        "checkpoint_seconds": progress.checkpoint_seconds,
    }
    if parent := Parent.of(config):
        metrics["parent"] = parent.record()
    if not hosts.is_lead():
        return metrics
    shown = evaluations[names[-1]]
    report = render_run_report(
        config=config.to_dict(),
        metrics=metrics,
        data=data_summary(trainer.dataset, DataSettings.of(config.data)),
        warnings=of_log + model_warnings(metrics, config.model.even_attention),
        attention=diagnostics.attention_by_gap,
        curves=(progress.losses, progress.evaluations),
        **shown.main_outcome(),
    )
    with staging.staged(workdir) as stage, files.writing(workdir):
        staging.keep_store(stage, store)
        if "test" in evaluations:
            with (stage / "predictions.parquet").open("wb") as file:
                pq.write_table(predictions_table(store, evaluations["test"]), file)
        if "test" in by_user:
            with (stage / "ranking.parquet").open("wb") as file:
                pq.write_table(by_user["test"], file)
        files.write_text(stage / "report.html", report)
        run_folder.write_config(stage, workdir, config)
        metrics["settings"] = run_folder.settings_digest(stage)
        metrics["total_seconds"] = time.perf_counter() - started
        files.write_json(stage / "metrics.json", metrics)
    return metrics
