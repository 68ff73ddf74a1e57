"""This module goes through the stages of one run, from a config to a folder of results.

`train_until` lists the stages in order. The modules beside this one do the work of each stage.
"""

import contextlib
import logging
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from bst_jax.config.checks import resolve, with_absolute_encoder_path
from bst_jax.config.recipes import changed_keys
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.data.cache import cache_root
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.prepare import prepare_tables, prepare_with_refit
from bst_jax.evaluation.metrics import metric_named
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.families import family_of
from bst_jax.families.family import Family
from bst_jax.reports.log_checks import log_warnings
from bst_jax.reports.run_report import model_warnings
from bst_jax.runs import folder as run_folder
from bst_jax.runs import migrations, provenance, staging
from bst_jax.runs.building import build_ranking, build_trainer, given_tables
from bst_jax.runs.measuring import measure_model, scored_splits
from bst_jax.runs.parent import Parent, inherit_from_parent
from bst_jax.runs.parent_metrics import measure_parent
from bst_jax.runs.publishing import ResultFiles, publish_results, render_report, stage_weights
from bst_jax.runs.refit import refit_staged_weights
from bst_jax.runs.stored import Stamp, StoredRun
from bst_jax.training import checkpoints, hosts
from bst_jax.training.compilation import cache_compilations
from bst_jax.training.loop import Loop
from bst_jax.training.memory import explain_out_of_memory
from bst_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train_and_evaluate(
    config: ConfigDict,
    workdir: str | Path,
    *,
    events: Any = None,
    users: Any = None,
    items: Any = None,
    behaviour: Any = None,
    clicks: Any = None,
) -> dict:
    """Trains a model, measures it on held-out rows, and writes the results to a folder.

    The same call on the same folder resumes from the last checkpoint. If the run has finished
    there already, the call returns the stored metrics and trains nothing.

    Each table is a pandas, Polars or Arrow table, and replaces a file that the config names.

    Args:
        config: The run's settings, as `load_config` returns them.
        workdir: The run's folder. It is created if it does not exist.
        events: The log, in place of `data.path`.
        users: The users' side table, in place of `data.users_path`.
        items: The items' side table, in place of `data.items_path`.
        behaviour: Events that only enter histories, in place of `data.behaviour_path`.
        clicks: Clicks that label the log's impressions, in place of `data.clicks_path`.

    Returns:
        The content of `metrics.json`. For example, `metrics["test"]["auc"]` is the test AUC.

    Raises:
        UserError: If the config or the log cannot be used, or if the folder holds a run with
            other settings, data or code, or one of an earlier format.
    """
    tables = given_tables(events, users, items, behaviour, clicks)
    return train_until(math.inf, config, Path(workdir).expanduser(), tables)


@explain_out_of_memory()
def train_until(
    max_validations: float,
    config: ConfigDict,
    workdir: Path,
    tables: dict[str, Any],
    already_locked: bool = False,
) -> dict:
    """Does what `train_and_evaluate` does, but can pause, which a sweep's tuning needs.

    On several hosts, every host calls this function, and the lead host writes the results.

    Args:
        max_validations: The run pauses with a checkpoint once it has been validated this often.
        config: The run's settings.
        workdir: The run's folder.
        tables: Tables in memory, by the path keys that they replace.
        already_locked: Whether the caller holds the folder's lock. It may do so only for a run
            that has not finished.

    Returns:
        The content of `metrics.json`, or an empty dict if the run has paused.
    """
    start_time = time.perf_counter()

    # 1. Complete the config, and refuse what cannot work before any log is read.
    config, parent = _check_and_complete(config, workdir)
    family = family_of(config)

    # 2. Prepare the log, and build the model with its training step.
    stores = _prepare_stores(family, tables, parent)
    dataset = family.dataset(stores.for_training)
    cache_compilations(cache_root(config.data.cache_dir) / "compiled")
    trainer = build_trainer(config, dataset, parent.warm_start if parent else None)

    # 3. If this very run has finished in the folder, return its stored results.
    stamp = _make_stamp(config, stores.for_training, parent)
    finished = hosts.is_lead() and run_folder.holds_finished(
        workdir, config, stamp, stores.delivered
    )
    if hosts.from_lead(finished):
        logger.info("This run is finished already.")
        _log_model_warnings(StoredRun(workdir).metrics, config)
        return files.read_json(workdir / "metrics.json")

    code_version = {"code": provenance.code_digest(config), "commit": provenance.commit()}
    ranking = build_ranking(config, trainer)
    parent_warnings = parent.code_warnings() if parent else []
    takes_lock = hosts.is_lead() and not already_locked
    with staging.locked(workdir) if takes_lock else contextlib.nullcontext():
        # 4. Claim the folder, and train from its last checkpoint, if it has one.
        if hosts.is_lead():
            run_folder.claim(workdir, config, stamp)
            checkpoints.remove_unfinished(workdir / "checkpoints")
        hosts.wait_for_all("claimed")
        second_stage = family.second_stage(parent.warm_start.second_stage() if parent else None)
        data_warnings = _announce_training(config, family, trainer, ranking, parent_warnings)
        loop = Loop(trainer, family.train, workdir, ranking.selection_metrics)
        loop.run(max_validations)
        if not loop.ended:
            files.write_json(workdir / "validations.json", loop.progress.evaluations)
            return {}

        # 5. Measure the weights that validation chose, and put them aside for publishing.
        model, measurements = measure_model(config, trainer, loop, ranking, second_stage)
        stage_weights(workdir, trainer, model.params, model.second_stage)
        metrics = measurements.metrics | code_version
        del trainer, loop, ranking, second_stage, model  # The next models need their memory.

        # 6. In an update, measure the parent's model on the same rows.
        if parent:
            parent_metrics = measure_parent(parent, config, dataset, measurements)
            metrics["parent"] = parent.record() | parent_metrics

        # 7. Refit: let the weights learn from the held-out rows too.
        if config.train.refit:
            metrics["refit"] = refit_staged_weights(
                config, workdir, stores.for_training, stores.delivered, metrics
            )

        # 8. Write the results, all of them or none.
        if hosts.is_lead():
            report = render_report(
                config, metrics, measurements, data_warnings, stores.for_training, tables
            )
            result_files = ResultFiles(metrics, measurements, report, stores.delivered)
            publish_results(workdir, config, stamp, result_files, start_time)
        hosts.wait_for_all("results")

    _log_model_warnings(metrics, config)
    return metrics


def _check_and_complete(config: ConfigDict, workdir: Path) -> tuple[ConfigDict, Parent | None]:
    """Returns the run's final config and its parent. It refuses a folder that it cannot use."""
    checkpoints.refuse_unusable_path(workdir)
    migrations.refuse_training_in_earlier_format(workdir)

    given_config = with_absolute_encoder_path(resolve(config))
    config, parent = inherit_from_parent(given_config)
    if parent:
        if workdir.resolve().is_relative_to(parent.folder.resolve()):
            raise UserError(
                f"{parent.folder} is train.init_from, which stays as it is. Give another --workdir."
            )
        if inherited := changed_keys(config, given_config):
            listed = ", ".join(f"{key}={value}" for key, value in inherited.items())
            logger.info("As an update of %s, this run has %s.", parent.folder, listed)

    metric_named(config.train.select_by)  # This refuses a custom metric that cannot be imported.
    run_folder.refuse_changed_code(workdir, config)
    return config, parent


class _Stores(NamedTuple):
    """These are a run's two event stores. Without a refit, they are one and the same."""

    for_training: EventStore  # holds out rows for validation and test
    delivered: EventStore  # is kept in the run's folder; with a refit, it holds out no row


def _prepare_stores(family: Family, tables: dict[str, Any], parent: Parent | None) -> _Stores:
    parent_store = parent.store if parent else None
    if family.train.refit:
        return _Stores(*prepare_with_refit(family.data, tables, parent_store))
    store = prepare_tables(family.data, tables, parent_store)
    return _Stores(for_training=store, delivered=store)


def _make_stamp(config: ConfigDict, store: EventStore, parent: Parent | None) -> Stamp:
    return Stamp(
        data=store.schema.content,
        events=len(store.users),
        own_code=provenance.custom_code_record(config),
        parent=parent.weights_digest if parent else None,
        package_code=provenance.package_code_record(),
    )


def _announce_training(
    config: ConfigDict,
    family: Family,
    trainer: Trainer,
    ranking: RankingMeasure,
    parent_warnings: list[str],
) -> list[str]:
    """Logs the splits' sizes and all warnings. Returns those that the report repeats."""
    dataset = trainer.dataset
    data_warnings = log_warnings(dataset) + ranking.warnings(scored_splits(config, dataset))
    data_warnings += parent_warnings
    sizes = ", ".join(f"{name} {len(split):,}" for name, split in dataset.splits.items())
    note = "" if dataset.store.labelled else "; the log has no labels, so negatives are sampled"
    logger.info("Rows: %s%s", sizes, note)
    for warning in family.key_warnings() + data_warnings:
        logger.warning("Warning: %s", warning)
    if dataset.batch_size != config.train.batch_size:
        logger.info("The log is small, so batches hold %d examples.", dataset.batch_size)
    return data_warnings


def _log_model_warnings(metrics: dict, config: ConfigDict) -> None:
    for warning in model_warnings(metrics, config.model.even_attention):
        logger.warning("Warning: %s", warning)
