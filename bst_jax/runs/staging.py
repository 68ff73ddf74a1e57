"""Writing to a run's folder: one process at a time, and all of its results or none."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from bst_jax.core.errors import UserError
from bst_jax.core.files import DIGESTS, acquired, write_digests, writing
from bst_jax.data.store.events import EventStore

# In the order of their publishing. metrics.json marks a finished run, and config.json says which.
OUTPUTS = (
    "checkpoints",
    "weights",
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
    """Another process holds the folder."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder against other processes. The system frees the lock if this one dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = acquired(folder / ".lock", "--workdir", blocking=False)
    except Timeout:
        raise FolderInUse(
            f"{folder} is in use by another process. Give another --workdir."
        ) from None
    with lock:
        yield


def stage_of(folder: Path) -> Path:
    return folder / ".results"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a folder whose content replaces the run's results, once all of it is written."""
    stage = stage_of(folder)
    stage.mkdir(exist_ok=True)
    try:
        yield stage
        for name in (name for name in OUTPUTS if (stage / name).exists()):
            if (folder / name).is_dir():
                (folder / name).rename(stage / f"old_{name}")
            (stage / name).replace(folder / name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def keep_store(folder: Path, store: EventStore) -> None:
    """Puts the event store into the folder, as hard links where possible to save space."""
    kept = folder / "store"
    shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir()
    for path in store.folder.iterdir():
        try:
            (kept / path.name).hardlink_to(path)
        except OSError:
            with writing(kept):
                shutil.copyfile(path, kept / path.name)
    if not (kept / DIGESTS).exists():
        write_digests(kept)
