"""A service keeps its state in one folder, which no other service may use at the same time.

    state.json         the format's version
    journal.sqlite     the journal, with SQLite's own files beside it
    snapshots/NAME/    a saved model, which opens like a run

The journal says which snapshot counts. Any other is a leftover, so a kill can leave nothing that is
half done.
"""

import os
import shutil
import uuid
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

import filelock

from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.service.journal import JournalReader, StateError
from bst_jax.serving.trained import TrainedModel

FORMAT_VERSION = 1
_STAMP = "state.json"
_LOCK = ".lock"
# A folder with only these is empty: a start that was killed leaves them, or a new volume has them.
_NO_CONTENT = (_LOCK, f".{_STAMP}.*.partial", "lost+found")


@dataclass(frozen=True)
class StateFolder:
    """A `StateFolder` is the folder that `--state` names."""

    path: Path

    @classmethod
    def existing(cls, path: Path) -> Self:
        """Opens a state for reading. It takes no lock, so a service may be using it."""
        folder = cls(path)
        if not (path / _STAMP).is_file():
            raise UserError(
                f"{path} is not a service's state: it has no {_STAMP}. Give the folder that "
                "bst_jax.serve had as its --state."
            )
        folder._check_format()
        return folder

    @property
    def journal_path(self) -> Path:
        """This is the journal's file."""
        return self.path / "journal.sqlite"

    def snapshot(self) -> Path:
        """Returns the newest snapshot's folder. A running service replaces it now and then."""
        snapshot = JournalReader(self.journal_path).snapshot()
        if snapshot is None:
            raise UserError(f"{self.path} holds nothing yet: its service has never been ready.")
        return self.snapshot_path(snapshot.name)

    def snapshot_path(self, name: str) -> Path:
        """Returns the folder of the snapshot with this name."""
        return self._snapshots / name

    def claim(self) -> AbstractContextManager:
        """Creates the state if it is new, and locks it. Returns what releases the lock."""
        self._refuse_other_content()  # Taking the lock would leave a file in the folder.
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not (self.path / _STAMP).exists():
            with suppress(PermissionError):  # A mounted volume may belong to someone else.
                self.path.chmod(0o700)
            files.write_json(self.path / _STAMP, {"format_version": FORMAT_VERSION})
            _flush(self.path / _STAMP)
        self._check_format()
        try:
            return files.acquire_lock(self.path / _LOCK, "--state", blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another service is using {self.path}. Stop it, or give another --state."
            ) from None

    def refuse_overlap(self, workdir: Path) -> None:
        """Refuses a run that lies in the state or around it, since only the state is written."""
        run = workdir.resolve()
        state = self.path.resolve()
        if state.is_relative_to(run):
            raise UserError(f"{self.path} lies in the run {workdir}. Give a --state outside it.")
        if run.is_relative_to(state):
            raise UserError(f"{workdir} lies in the state {self.path}. Copy it out, and give that.")

    def write_snapshot(self, model: TrainedModel) -> str:
        """Saves a model under a new name, and returns that once all of it is on the disk."""
        folder = self.snapshot_path(uuid.uuid4().hex[:12])
        try:
            model.save(folder)
            for path in folder.glob("store/*"):
                _unshare(path)
            for path in (*folder.rglob("*"), folder, self._snapshots, self.path):
                _flush(path)
        except (OSError, ValueError) as error:  # The weights' writer raises the latter.
            shutil.rmtree(folder, ignore_errors=True)
            raise StateError(f"A snapshot could not be written: {error}") from error
        return folder.name

    def delete_other_snapshots(self) -> None:
        """Deletes all snapshots, whole or not, but the one that the journal names."""
        snapshot = JournalReader(self.journal_path).snapshot()
        try:
            for folder in self._snapshots.glob("*/"):
                if snapshot is None or folder.name != snapshot.name:
                    shutil.rmtree(folder)
        except OSError as error:
            raise StateError(f"An old snapshot could not be deleted: {error}") from error

    @property
    def _snapshots(self) -> Path:
        return self.path / "snapshots"

    def _refuse_other_content(self) -> None:
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give a new or empty folder as --state.")
        names = [path.name for path in self.path.glob("*")]
        content = [name for name in names if not any(fnmatch(name, own) for own in _NO_CONTENT)]
        if content and _STAMP not in content:
            raise UserError(
                f"{self.path} holds other files, such as {min(content)}. Give a new or empty "
                "folder as --state."
            )

    def _check_format(self) -> None:
        remedy = "Restore the state from a copy, or give another --state."
        stamp = files.read_json(self.path / _STAMP, remedy)
        version = stamp.get("format_version") if isinstance(stamp, dict) else None
        if not isinstance(version, int):
            raise files.damaged_file_error(self.path / _STAMP, remedy)
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {version}, and this version of bst_jax reads formats up "
                f"to {FORMAT_VERSION}. Upgrade bst_jax."
            )
        if self._snapshots.exists() and not self.journal_path.exists():
            raise files.damaged_file_error(self.journal_path, remedy)


def _unshare(path: Path) -> None:
    """Replaces a hard link by a copy, or overwriting a run's file would damage the snapshot too."""
    if path.stat().st_nlink > 1:
        with files.atomic(path) as partial:
            shutil.copyfile(path, partial)


def _flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, would outlast a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
