"""Running the trials that a sweep's folder lacks, in one process or in several."""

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
from bst_jax.core.files import acquired
from bst_jax.runs.provenance import changed_code
from bst_jax.runs.stored import StoredRun
from bst_jax.sweeps.folder import claim
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import Setting, all_trials
from bst_jax.sweeps.worker import work

logger = logging.getLogger(__name__)


def run_shard(
    experiment: Experiment, workdir: Path, shard: Shard, workers: int = 1, tune_only: bool = False
) -> list[Setting]:
    """Runs the tuning stage, if any, and its winners. Trials that failed before are tried again."""
    _open_devices(workers)
    settings = plan(experiment, workdir)
    _refuse_changed_code(settings)
    workdir.mkdir(parents=True, exist_ok=True)
    with acquired(workdir / ".results.lock", "--workdir"):  # Without locks, every trial would fail.
        claim(workdir, experiment)
    for trial in shard.depends_on(settings):
        trial.failure_file.unlink(missing_ok=True)
    trials = shard.trials(settings)
    finished = sum(trial.finished for trial in trials)
    print(f"{finished} of {len(trials)} trials are finished.", file=sys.stderr)
    run_in_processes(partial(work, experiment, workdir, shard, tune_only), workers)
    return plan(experiment, workdir)


def _open_devices(workers: int) -> None:
    """Refuses devices that the workers cannot have, or every trial would be recorded as failed."""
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
    """A finished or stopped trial is never opened again, so the run's own check cannot see it."""
    trials = [trial for trial in all_trials(settings) if trial.has_results]
    changes = {t.folder: changed_code(StoredRun(t.folder), t.config, training=True) for t in trials}
    if stale := [folder for folder, names in changes.items() if names]:
        names = sorted({name for names in changes.values() for name in names})
        timed = (s for s in settings if s.trials and s.trials[0].folder in stale)
        paths = [*stale, *(s.timing_file for s in timed if s.timing_file.exists())]
        raise UserError(
            f"Your code has changed since {len(stale)} of the {len(trials)} finished trials were "
            f"made: {', '.join(names)}. Give another --workdir, undo the change, or delete these "
            "to run them again:" + "".join(f"\n  {path}" for path in paths)
        )


def run_in_processes(work: Callable[[], None], count: int) -> None:
    """Each sees all cores and devices, since a sum's rounding depends on how many share it."""
    if count == 1:
        return work()
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    processes = [context.Process(target=_child, args=(work,)) for _ in range(count)]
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
    for status in filter(None, (process.exitcode for process in processes)):
        if status < 0:  # Any other has said why it ended.
            logger.warning("Warning: signal %d ended a worker. Did memory run out?", -status)


def _child(work: Callable[[], None]) -> None:
    log_plainly()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        try:
            work()
        except (UserError, OSError) as error:
            sys.exit(f"Error: {error}")


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
