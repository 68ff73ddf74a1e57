"""This module makes writing to a run's folder safe: one process at a time, and all results or none.

Results are first written to a hidden staging folder inside the run's folder. Only when all of them
are complete are they moved into place.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from bst_jax.core.errors import UserError
from bst_jax.core.files import acquire_lock

# These are a run's files and folders, in the order in which they are moved into place. The last
# two must stay last: metrics.json marks a run as finished, and config.json says which run that is.
OUTPUTS = (
    "checkpoints",
    "weights",
    "learner",
    "store",
    "run.json",
    "predictions.parquet",
    "ranking.parquet",
    "valid_predictions.parquet",
    "valid_ranking.parquet",
    "validations.json",
    "report.html",
    "metrics.json",
    "config.json",
)


class FolderInUse(UserError):
    """Another process holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder if needed, and locks it against other processes for the block.

    It raises `FolderInUse` rather than wait. The system frees the lock if this process dies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = acquire_lock(folder / ".lock", "--workdir", blocking=False)
    except Timeout:
        raise FolderInUse(
            f"{folder} is in use by another process. Give another --workdir."
        ) from None
    with lock:
        yield


def staging_folder(folder: Path) -> Path:
    """Returns where a run's results wait until all of them are written."""
    return folder / ".results"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields the staging folder. If the block succeeds, its content replaces the run's results.

    That includes what was staged before the block. The staging folder is removed either way.
    """
    staging = staging_folder(folder)
    staging.mkdir(exist_ok=True)
    try:
        yield staging
        for name in OUTPUTS:
            if not (staging / name).exists():
                continue
            if (folder / name).is_dir():  # A rename cannot replace a folder that holds files.
                (folder / name).rename(staging / f"old_{name}")
            (staging / name).replace(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
