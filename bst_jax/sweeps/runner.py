"""This module checks a sweep's folder, and starts the workers that train its missing trials.

A setting is one combination of the swept config values, and a trial is one run of a setting. A
shard is the share of the trials that one command trains (`--shard`). Tuning trials pick values such
as the learning rate, which the final trials then use.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax

from bst_jax.config.experiments import Experiment
from bst_jax.core.console import log_plainly
from bst_jax.core.errors import UserError
from bst_jax.runs.provenance import changed_code
from bst_jax.runs.stored import StoredRun
from bst_jax.sweeps.folder import claim
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import Setting, all_trials
from bst_jax.sweeps.worker import Worker, work
from bst_jax.training.compilation import speed_up_tracing

logger = logging.getLogger(__name__)


def run_shard(
    experiment: Experiment, workdir: Path, shard: Shard, workers: int = 1, tune_only: bool = False
) -> list[Setting]:
    """Trains a shard's missing trials: first any tuning, and then the final trials.

    Trials that failed in an earlier call are tried again.

    Args:
        experiment: What to sweep.
        workdir: The sweep's folder.
        shard: The share of the trials to train.
        workers: How many processes train at a time.
        tune_only: Whether to stop after tuning, so that no test row is scored.

    Returns:
        The settings of the whole sweep, as far as tuning has decided them afterwards.
    """
    _open_devices(workers)
    settings = plan(experiment, workdir)
    _refuse_changed_code(settings)
    claim(workdir, experiment)
    for trial in shard.required_trials(settings):
        trial.failure_file.unlink(missing_ok=True)

    trials = shard.trials(settings)
    finished = [trial for trial in trials if trial.finished]
    print(f"{len(finished)} of {len(trials)} trials are finished.", file=sys.stderr)
    run_in_processes(partial(work, experiment, workdir, shard, tune_only), workers)
    return plan(experiment, workdir)


def _open_devices(workers: int) -> None:
    """Fails early if the workers could not use the devices, which would fail every trial."""
    if workers > 1:
        # The workers inherit this. They share each GPU's memory, with this process too.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        platform = jax.default_backend()
    except RuntimeError as error:
        raise UserError(
            f"JAX cannot open this machine's devices. If another process holds its TPU, wait for "
            f"that one, or give this shard another machine. ({error!s:.300})"
        ) from None
    if platform == "tpu" and workers > 1:
        raise UserError(
            f"--workers is {workers}, but a TPU serves one process at a time. Use --workers=1, "
            "and --shard to spread the trials over several machines."
        )


def _refuse_changed_code(settings: list[Setting]) -> None:
    """Refuses to go on if any planned trial was trained by code that has since changed.

    A run checks its own folder too. But a sweep only reads the results of a trial that has finished
    or was stopped early, so that check would never see it.
    """
    trained = [trial for trial in all_trials(settings) if StoredRun(trial.folder).has_progress]
    stale_folders = []
    changed_names = set()
    for trial in trained:
        if names := changed_code(StoredRun(trial.folder), trial.config, training=True):
            stale_folders.append(trial.folder)
            changed_names.update(names)
    if not stale_folders:
        return

    stale_timings = [
        setting.timing_file
        for setting in settings
        if setting.trials
        and setting.trials[0].folder in stale_folders
        and setting.timing_file.exists()
    ]
    listing = "".join(f"\n  {path}" for path in dict.fromkeys(stale_folders + stale_timings))
    raise UserError(
        f"The code has changed since {len(stale_folders)} of the {len(trained)} existing trials "
        f"were trained: {', '.join(sorted(changed_names))}. Give another --workdir, undo the "
        f"change, or delete these to run them again:{listing}"
    )


def run_in_processes(work: Callable[[Worker], None], count: int) -> None:
    """Calls `work` in `count` processes at once, and waits for them. With 1, it calls it here.

    Each process sees all cores and devices. A sum's rounding depends on how many cores share it, so
    dividing the cores would make a trial's scores depend on the number of workers.
    """
    if count == 1:
        work(Worker())
        return

    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    shares = [partial(work, Worker(index, count)) for index in range(count)]
    processes = [context.Process(target=_run_child, args=(share,)) for share in shares]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    finally:
        running = [process for process in processes if process.is_alive()]
        for process in running:
            process.terminate()
        for process in running:
            process.join()

    for process in processes:
        # A negative exit code is a signal's number. Any other worker has said why it ended.
        if process.exitcode and process.exitcode < 0:
            logger.warning(
                "Warning: signal %d ended a worker. Did memory run out?", -process.exitcode
            )


def _run_child(work: Callable[[], None]) -> None:
    """Calls `work` in a new process, and reports expected errors without a traceback."""
    log_plainly()
    speed_up_tracing()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        try:
            work()
        except (UserError, OSError) as error:
            sys.exit(f"Error: {error}")


def _stop_with_parent() -> None:
    """Waits for the parent process to end, and then stops this one, so that no orphan trains on."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
