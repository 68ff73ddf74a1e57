"""A run's folder: whose it is, and whether a command may go on with it."""

import logging
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.identity import (
    ADDED_SINCE_V1,
    as_v1_dict,
    changed_keys,
    fits_v1,
    with_v1_defaults,
)
from bst_jax.config.overrides import flatten
from bst_jax.data.cache import digest
from bst_jax.data.store.events import EventStore
from bst_jax.errors import UserError
from bst_jax.files import read_json, write_json

logger = logging.getLogger(__name__)
FORMAT_VERSION = 2
OUTPUTS = (
    "config.json",
    "metrics.json",
    "predictions.parquet",
    "report.html",
    "checkpoints",
    "weights",
    "store",
)
# These change where things are and how work is cut up, but no result.
NEUTRAL_KEYS = (
    "data.path",
    "data.users_path",
    "data.items_path",
    "data.tfds.data_dir",
    "data.cache_dir",
    "train.checkpoint_every_steps",
)
_LENGTH_KEYS = ("train.num_epochs", "train.max_steps")


class FolderInUse(UserError):
    """Another process holds the folder."""


def default_folder(stem: str, config: ConfigDict, overridden: Iterable[str]) -> Path:
    """`runs/<stem>-<hash of the keys that differ from their defaults>`.

    Version 1 hashed every key. Its folder is used if it exists and the command could have made it.
    """
    old = Path("runs", f"{stem}-{digest(as_v1_dict(config))[:8]}")
    new = Path("runs", f"{stem}-{digest(changed_keys(config))[:8]}")
    same_command = ADDED_SINCE_V1.keys().isdisjoint(overridden) and fits_v1(config)
    return old if same_command and old.is_dir() and not new.is_dir() else new


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder against other processes. The system frees the lock if this one dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise FolderInUse(
            f"{folder} is in use by another process. Give another --workdir."
        ) from None
    with lock:
        yield


def check_version(stamp: Path, known: int) -> dict:
    try:
        facts = read_json(stamp)
        newer = facts["format_version"] > known
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{stamp} was not written by bst_jax. Give another folder.") from None
    if newer:
        raise UserError(
            f"{stamp.parent} has format version {facts['format_version']}, and this bst_jax knows "
            f"versions up to {known}. Upgrade bst_jax."
        )
    return facts


def finished_config(folder: Path) -> ConfigDict:
    if not (folder / "run.json").exists():
        raise UserError(f"{folder} is no run's folder. Give one that bst_jax.main has written.")
    check_version(folder / "run.json", FORMAT_VERSION)
    if not (folder / "metrics.json").exists():
        raise UserError(f"The run in {folder} has not finished. Repeat its training command.")
    return _stored_config(folder)


def _stored_config(folder: Path) -> ConfigDict:
    return resolve(ADDED_SINCE_V1 | flatten(read_json(folder / "config.json")))


def _holds_work(folder: Path) -> bool:
    return (folder / "metrics.json").exists() or any(folder.glob("checkpoints/*[0-9]"))


def _is_v1(folder: Path) -> bool:
    stamp = folder / "run.json"
    version = check_version(stamp, FORMAT_VERSION)["format_version"] if stamp.exists() else None
    return version == 1 and _holds_work(folder)


def as_begun(folder: Path, config: ConfigDict) -> ConfigDict:
    """The config to go on with. A run of format version 1 keeps the model that it began with."""
    begun = with_v1_defaults(config) if _is_v1(folder) else config
    if kept := changed_keys(begun, config):
        logger.warning(
            "Warning: an earlier release began %s, so it keeps %s. For today's model, give a new "
            "--workdir.",
            folder,
            ", ".join(f"{key}={value}" for key, value in kept.items()),
        )
    return begun


def keep_store(folder: Path, store: EventStore) -> None:
    """Puts the event store into the run's folder, as hard links where possible to save space."""
    kept = folder / "store"
    shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir()
    for path in store.folder.iterdir():
        try:
            (kept / path.name).hardlink_to(path)
        except OSError:
            shutil.copyfile(path, kept / path.name)


def claim(folder: Path, config: ConfigDict, store: EventStore) -> bool:
    """Readies the folder for this run. Returns whether it holds the finished run already."""
    stamp = folder / "run.json"
    events = sum(split["events"] for split in store.facts["splits"].values())
    data = {"data": store.facts["content"], "events": events}
    was = check_version(stamp, FORMAT_VERSION) if stamp.exists() else None
    stays_v1 = _is_v1(folder)
    if was is None:
        if taken := [name for name in OUTPUTS if (folder / name).exists()]:
            raise UserError(
                f"{folder} is no run's folder, yet has {taken[0]}. Give another --workdir."
            )
    elif _holds_work(folder):
        if was["data"] != data["data"]:
            raise UserError(
                f"{folder} holds a run on data that has changed since. Give another --workdir.\n"
                f"  data: was {was['events']:,} events (digest {was['data']}), "
                f"now {events:,} ({data['data']})"
            )
        if not extends(folder, config) and (folder / "metrics.json").exists():
            return True
        (folder / "metrics.json").unlink(missing_ok=True)  # It marks a finished run.
    write_json(stamp, {"format_version": 1 if stays_v1 else FORMAT_VERSION} | data)
    write_json(folder / "config.json", as_v1_dict(config) if stays_v1 else config.to_dict())
    return False


def extends(folder: Path, config: ConfigDict) -> bool:
    """Whether the config trains the folder's run longer or adds its test. Other changes raise."""
    old, new = flatten(_stored_config(folder)), flatten(config)
    old, new = ({key: side.get(key, "unset") for key in old | new} for side in (old, new))
    changed = [key for key in old if old[key] != new[key] and key not in NEUTRAL_KEYS]
    more = ["train.evaluate_test"] * new["train.evaluate_test"]
    if new["train.schedule"] == "constant":  # Any other schedule depends on the run's length.
        more += [key for key in _LENGTH_KEYS if (new[key] or math.inf) > (old[key] or math.inf)]
    if conflicts := [key for key in changed if key not in more]:
        lines = "".join(f"\n  {key}: was {old[key]!r}, now {new[key]!r}" for key in conflicts)
        raise UserError(f"{folder} holds a run with other settings. Give another --workdir.{lines}")
    return bool(changed)
