"""Reading a run's folder, of any format, as one of today's."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.core.files import damaged, digest, read_json, write_json
from bst_jax.data.store.events import EventStore
from bst_jax.runs import migrations
from bst_jax.settings import PATH_KEYS

# These change where things are and how work is cut up, but no result.
NEUTRAL_KEYS = (
    *(f"data.{key}" for key in PATH_KEYS),
    *("data.tfds.data_dir", "data.cache_dir", "train.checkpoint_every_steps"),
)
SCORING_CODE_KEYS = ("model.name", "model.block", "model.head", "data.features.derived")
_REPAIR = "Copy it again, or repeat the run's training command, which rebuilds it."


@dataclass(frozen=True)
class Stamp:
    """run.json: what decides a run beside its config."""

    data: str  # the digest of its log
    events: int
    own_code: dict[str, str] | None = None  # None: it was not recorded
    parent: str | None = None  # the digest of the weights that an update starts from
    kept: Sequence[str] = ()  # keys that keep their stored values, since their defaults are newer
    spelling: str = "composed"  # in which its log is read

    def write(self, folder: Path) -> None:
        stamp = {"format_version": migrations.FORMAT_VERSION} | asdict(self)
        write_json(folder / "run.json", stamp)


@dataclass(frozen=True)
class StoredRun:
    """It reads each file once, and writes none."""

    folder: Path

    @classmethod
    def finished(cls, folder: Path) -> Self:
        if not (run := cls(folder)).exists:
            raise UserError(
                f"{folder} is no run's folder: it has no run.json. Give one that bst_jax.main has "
                "written."
            )
        if run.stamp and not run.has_finished:
            raise UserError(
                f"The run in {folder} has not finished: it has no metrics.json. Repeat its "
                "training command."
            )
        trained_as = run.metrics.get("settings")
        if run.config and trained_as not in (None, settings_digest(folder)):
            raise UserError(
                f"{folder / 'config.json'} is not the config that this run was trained with. Copy "
                "it again, or train in a new folder."
            )
        return run

    @property
    def exists(self) -> bool:
        return (self.folder / "run.json").exists()

    @property
    def has_finished(self) -> bool:
        return (self.folder / "metrics.json").exists()

    @property
    def begun(self) -> Stamp | None:
        """The stamp, if there is training to go on with."""
        stamp = self.stamp if self.exists else None
        return stamp if self.has_finished or any(self.folder.glob("checkpoints/*[0-9]")) else None

    @property
    def kept(self) -> Sequence[str]:
        return begun.kept if (begun := self.begun) else ()

    @cached_property
    def stamp(self) -> Stamp:
        try:
            return Stamp(**migrations.stamp_of(self.folder))
        except TypeError:
            raise damaged(self.folder / "run.json", "Copy it again.") from None

    @cached_property
    def config(self) -> ConfigDict:
        return resolve(migrations.config_of(self.folder))

    @cached_property
    def metrics(self) -> dict:
        return migrations.metrics_of(self.folder, _REPAIR)

    @cached_property
    def store(self) -> EventStore:
        if file := self.damage_in_store():
            raise damaged(file, _REPAIR)
        return migrations.store_of(self.folder)

    def damage_in_store(self) -> Path | None:
        """Another run's store counts as damaged too."""
        facts = self.folder / "store/facts.json"
        if file := migrations.damage_in_store(self.folder):
            return file
        return None if read_json(facts)["content"] == self.stamp.data else facts


def settings_digest(folder: Path) -> str:
    """Of the keys in config.json that decide a score. The user's code may be renamed or moved."""
    stored = flatten(read_json(folder / "config.json"))
    free = (*NEUTRAL_KEYS, *SCORING_CODE_KEYS, "train.")
    return digest({key: value for key, value in stored.items() if not key.startswith(free)})
