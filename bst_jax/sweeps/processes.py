"""Running one function in several processes, which stop when this one does."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from bst_jax.console import log_plainly
from bst_jax.errors import UserError

logger = logging.getLogger(__name__)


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
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share a GPU's memory.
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
