"""A run's folder: whose it is, and whether a command may go on with it."""

import logging
import math
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import pyarrow.parquet as pq
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve, with_encoder_located
from bst_jax.config.identity import (
    ADDED_SINCE_V1,
    CHANGED_BY_DEFAULT,
    as_stored_by,
    changed_keys,
    fits_v1,
)
from bst_jax.config.overrides import flatten
from bst_jax.core.files import digest
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.integrity import damaged_file
from bst_jax.core.errors import UserError
from bst_jax.core.files import damaged
from bst_jax.core.files import first_damaged
from bst_jax.core.files import read_json
from bst_jax.core.files import write_json
from bst_jax.runs.staging import OUTPUTS
from bst_jax.runs.staging import keep_store
from bst_jax.runs.staging import locked
from bst_jax.runs.staging import stage_of
from bst_jax.runs.staging import staged

logger = logging.getLogger(__name__)
FORMAT_VERSION = 3
# These change where things are and how work is cut up, but no result.
NEUTRAL_KEYS = (
    "data.path",
    "data.users_path",
    "data.items_path",
    "data.tfds.data_dir",
    "data.cache_dir",
    "train.checkpoint_every_steps",
)
_REPAIR = "Copy it again, or repeat the run's training command, which rebuilds it."
_LENGTH_KEYS = ("train.num_epochs", "train.max_steps")


def default_folder(stem: str, config: ConfigDict, overridden: Collection[str]) -> Path:
    """`runs/<stem>-<hash of the keys that differ from their defaults>`.

    Version 1 hashed every key. Its folder is used if it exists and the command could have made it.
    """
    old = Path("runs", f"{stem}-{digest(as_stored_by(1, config))[:8]}")
    unnamed = [key for key in CHANGED_BY_DEFAULT[2] if key not in overridden]
    named = {key: value for key, value in changed_keys(config).items() if key not in unnamed}
    new = Path("runs", f"{stem}-{digest(named)[:8]}")
    same_command = ADDED_SINCE_V1.keys().isdisjoint(overridden) and fits_v1(config)
    return old if same_command and old.is_dir() and not new.is_dir() else new


def check_version(stamp: Path, known: int) -> dict:
    try:
        facts = read_json(stamp)
        newer = facts["format_version"] > known
    except (ValueError, LookupError, TypeError):
        raise UserError(
            f"{stamp} is damaged, or was not written by bst_jax. Copy it again, or give another "
            "folder."
        ) from None
    if newer:
        raise UserError(
            f"{stamp.parent} has format version {facts['format_version']}, and this bst_jax knows "
            f"versions up to {known}. Upgrade bst_jax."
        )
    return facts


def finished_config(folder: Path) -> ConfigDict:
    if not (folder / "run.json").exists():
        raise UserError(
            f"{folder} is no run's folder: it has no run.json. Give one that bst_jax.main has "
            "written."
        )
    check_version(folder / "run.json", FORMAT_VERSION)
    if not (folder / "metrics.json").exists():
        raise UserError(
            f"The run in {folder} has not finished: it has no metrics.json. Repeat its training "
            "command."
        )
    trained_as = read_json(folder / "metrics.json", _REPAIR).get("settings")
    config = _stored_config(folder)
    if trained_as not in (None, settings_digest(folder)):
        raise UserError(
            f"{folder / 'config.json'} is not the config that this run was trained with. Copy it "
            "again, or train in a new folder."
        )
    return config


def settings_digest(folder: Path) -> str:
    """Of the keys in config.json that decide a score. The user's code may be renamed or moved."""
    stored = flatten(read_json(folder / "config.json"))
    free = (*NEUTRAL_KEYS, "model.name", "data.features.derived", "train.")
    return digest({key: value for key, value in stored.items() if not key.startswith(free)})


def _stored_config(folder: Path) -> ConfigDict:
    stored = read_json(folder / "config.json", "Copy it again, or train in a new folder.")
    return resolve(ADDED_SINCE_V1 | flatten(stored))


def holds_work(folder: Path) -> bool:
    return (folder / "metrics.json").exists() or any(folder.glob("checkpoints/*[0-9]"))


def version_of(folder: Path) -> int:
    """A folder keeps the format version in which its training began."""
    stamp = folder / "run.json"
    if not stamp.exists():
        return FORMAT_VERSION
    version = check_version(stamp, FORMAT_VERSION)["format_version"]
    return version if holds_work(folder) else FORMAT_VERSION


def as_begun(folder: Path, config: ConfigDict) -> ConfigDict:
    """The config to go on with. A run of an older format keeps the defaults that it began with."""
    if not (keys := CHANGED_BY_DEFAULT.get(version_of(folder))):
        return config
    stored = _stored_config(folder)
    begun = resolve(flatten(config) | {key: stored[key] for key in keys})
    if kept := changed_keys(begun, config):
        logger.warning(
            "Warning: an earlier release began %s, so it keeps %s. For today's model, give a new "
            "--workdir.",
            folder,
            ", ".join(f"{key}={value}" for key, value in kept.items()),
        )
    return begun


def store_as_begun(
    folder: Path, config: ConfigDict, content: Callable[[], str]
) -> EventStore | None:
    """The store of a run of an older format, since today's reader may read its log otherwise."""
    if version_of(folder) == FORMAT_VERSION:
        return None
    if not (folder / "store").exists() or _damage_in_store(folder):
        if config.train.init_from:
            raise UserError(
                f"An earlier release began the update in {folder}, and split its log otherwise. "
                "Finish it with that release, or give a new --workdir."
            )
        return None
    extends(folder, config)
    store = kept_store(folder)
    return store if store.facts["content"] == content() else None


def refit_checkpoints(folder: Path, steps: int) -> Path:
    """Named by the length of the training before it, since a run can be made longer."""
    return folder / "checkpoints" / f"refit-{steps}"


def kept_store(folder: Path) -> EventStore:
    if file := _damage_in_store(folder):
        raise damaged(file, _REPAIR)
    return EventStore(folder / "store")


def _damage_in_store(folder: Path) -> Path | None:
    stamp, facts = read_json(folder / "run.json"), folder / "store" / "facts.json"
    if file := damaged_file(folder / "store", may_lack_digests=stamp["format_version"] == 1):
        return file
    return None if read_json(facts)["content"] == stamp["data"] else facts  # Another run's store.


def _has_finished(folder: Path, config: ConfigDict, inputs: dict) -> bool:
    """Whether this very run has finished there. It refuses another run's folder."""
    stamp = folder / "run.json"
    if not stamp.exists():
        if taken := [name for name in OUTPUTS if (folder / name).exists()]:
            raise UserError(
                f"{folder} is no run's folder: it has {taken[0]}, but no run.json. Give another "
                "--workdir."
            )
        return False
    was = check_version(stamp, FORMAT_VERSION)
    if not holds_work(folder):
        return False
    if was["data"] != inputs["data"]:
        raise UserError(
            f"{folder} holds a run on data that has changed since. Give another --workdir.\n"
            f"  data: was {was['events']:,} events (digest {was['data']}), "
            f"now {inputs['events']:,} ({inputs['data']})"
        )
    if was.get("parent", inputs["parent"]) != inputs["parent"]:
        raise UserError(
            f"{folder} holds an update of other weights: the earlier run, "
            f"{config.train.init_from}, has changed since. Give another --workdir."
        )
    return not extends(folder, config) and (folder / "metrics.json").exists()


def holds_finished(folder: Path, config: ConfigDict, inputs: dict, delivered: EventStore) -> bool:
    """Whether the run has finished there and is whole. It writes only to restore the store."""
    if not _has_finished(folder, config, inputs):
        return False
    if file := _damage_in_store(folder):
        logger.warning("%s is missing or damaged. Restoring the run's store.", file)
        with locked(folder), staged(folder) as stage:
            keep_store(stage, delivered)
    try:
        read_json(folder / "metrics.json")
        file = first_damaged(folder / "weights")
    except UserError:
        file = folder / "metrics.json"
    if file:
        logger.warning("%s is missing or damaged. Going on from the last checkpoint.", file)
    elif lost := list(_lost_results(folder)):
        logger.warning(
            "Missing or damaged: %s. To write the results again from the last checkpoint, delete "
            "metrics.json and repeat the command.",
            ", ".join(map(str, lost)),
        )
    return not file


def _lost_results(folder: Path) -> Iterator[Path]:
    if not (folder / "report.html").exists():
        yield folder / "report.html"
    if "test" in read_json(folder / "metrics.json"):
        try:
            with (folder / "predictions.parquet").open("rb") as file:
                pq.read_metadata(file)
        except (OSError, ValueError):
            yield folder / "predictions.parquet"


def claim(folder: Path, config: ConfigDict, inputs: dict) -> None:
    """Readies the folder for this run. A finished run keeps its config until it is replaced."""
    shutil.rmtree(stage_of(folder), ignore_errors=True)
    if not _has_finished(folder, config, inputs) and not (folder / "metrics.json").exists():
        write_json(folder / "run.json", {"format_version": version_of(folder)} | inputs)
        write_config(folder, folder, config)


def write_config(target: Path, folder: Path, config: ConfigDict) -> None:
    write_json(target / "config.json", as_stored_by(version_of(folder), config))


def inputs_of(store: EventStore, own_code: dict[str, str], parent_weights: str | None) -> dict:
    """What decides a run beside its config, for run.json."""
    events = sum(split["events"] for split in store.facts["splits"].values())
    data = {"data": store.facts["content"], "events": events}
    return data | {"own_code": own_code, "parent": parent_weights}


def extends(folder: Path, config: ConfigDict) -> bool:
    """Whether the config trains the run longer, or adds its test or refit. Other changes raise."""
    old, new = (flatten(with_encoder_located(own)) for own in (_stored_config(folder), config))
    old, new = ({key: side.get(key, "unset") for key in old | new} for side in (old, new))
    changed = [key for key in old if old[key] != new[key] and key not in NEUTRAL_KEYS]
    more = [key for key in ("train.evaluate_test", "train.refit") if new[key]]
    if new["train.schedule"] == "constant":  # Any other schedule depends on the run's length.
        more += [key for key in _LENGTH_KEYS if (new[key] or math.inf) > (old[key] or math.inf)]
    if conflicts := [key for key in changed if key not in more]:
        lines = "".join(f"\n  {key}: was {old[key]!r}, now {new[key]!r}" for key in conflicts)
        raise UserError(f"{folder} holds a run with other settings. Give another --workdir.{lines}")
    return bool(changed)
