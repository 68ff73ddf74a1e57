"""One run, from a config to its folder of results."""

import contextlib
import logging
import time
from pathlib import Path

import jax
import pyarrow.parquet as pq
from ml_collections import ConfigDict

from bst_jax import files, run_folder
from bst_jax.analysis.run_report import render_run_report
from bst_jax.config.checks import resolve
from bst_jax.data.cache import cache_root
from bst_jax.data.prepare import prepare_store
from bst_jax.data.summary import data_summary
from bst_jax.evaluation import evaluate, predictions_table
from bst_jax.training import checkpoints, hosts
from bst_jax.training.compilation import cache_compilations
from bst_jax.training.loop import Loop
from bst_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, workdir: str | Path) -> dict:
    """Trains, or goes on from the folder's last checkpoint. Returns what `metrics.json` holds."""
    started = time.perf_counter()
    config, workdir = resolve(config), Path(workdir).expanduser()
    store = prepare_store(config.data)
    trainer = Trainer(config, store)
    cache_compilations(cache_root(config.data.cache_dir) / "compiled")
    with run_folder.locked(workdir) if hosts.is_lead() else contextlib.nullcontext():
        finished = hosts.is_lead() and run_folder.claim(workdir, config, store.facts["content"])
        if hosts.is_lead() and not finished:
            checkpoints.remove_unfinished(workdir)
        if hosts.leads_answer(finished):
            logger.info("This run is finished already.")
            return files.read_json(workdir / "metrics.json")
        rows = " / ".join(f"{len(split):,}" for split in trainer.splits.values())
        negatives = "" if store.labelled else "; the log has no labels, so negatives are sampled"
        logger.info("Rows for training / validation / test: %s%s", rows, negatives)
        loop = Loop(trainer, config.train, workdir)
        loop.run()
        return _write_results(config, workdir, trainer, loop, started)


def _write_results(
    config: ConfigDict, workdir: Path, trainer: Trainer, loop: Loop, started: float
) -> dict:
    names = ("valid", "test") if config.train.evaluate_test else ("valid",)
    evaluations = {name: evaluate(trainer, loop.best_params, name) for name in names}
    history, store = loop.history, trainer.batcher.store
    metrics = {name: evaluation.metrics for name, evaluation in evaluations.items()} | {
        "steps": history.step,
        "best_step": history.best["step"],
        "devices": jax.device_count(),
        "resumed_from_step": loop.resumed_from_step,
        "parameters": sum(x.size for x in jax.tree.leaves(trainer.state_shapes().params())),
        "train_seconds": history.train_seconds,
        "checkpoint_seconds": history.checkpoint_seconds,
    }
    if not hosts.is_lead():
        return metrics
    if "test" in evaluations:
        with files.whole(workdir / "predictions.parquet") as partial, partial.open("wb") as file:
            pq.write_table(predictions_table(store, evaluations["test"]), file)
    shown = evaluations[names[-1]]
    report = render_run_report(
        config=config.to_dict(),
        metrics=metrics,
        data=data_summary(trainer.splits),
        curves=(history.losses, history.evaluations),
        labels=shown.examples.labels,
        scores={"model": shown.scores} | shown.references,
        history_lengths=shown.history_lengths,
    )
    files.write_text(workdir / "report.html", report)
    metrics["total_seconds"] = time.perf_counter() - started
    files.write_json(workdir / "metrics.json", metrics)  # Last, since it marks a finished run.
    return metrics
