"""A `StoredState` points at the learning state in a run's folder, without reading it.

A loaded model keeps one until it first learns. The folder may be replaced or deleted meanwhile, so
it remembers which files it meant.
"""

import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bst_jax.core.errors import InputWarning
from bst_jax.core.files import DIGESTS, file_digest, first_damaged

FOLDER = "learner"  # the name of the state's folder within a run's


@dataclass(frozen=True)
class StoredState:
    """This is the folder of a `LearningState`, with a digest of what it held at first."""

    folder: Path
    digest: str

    @classmethod
    def in_run(cls, run_folder: Path) -> Self | None:
        """Returns a run's stored state, or None if its model has never learned in rounds."""
        folder = run_folder.absolute() / FOLDER
        if not folder.exists():
            return None
        return cls(folder, _digest(folder))

    def is_intact(self) -> bool:
        """Returns whether the folder still holds that state, undamaged."""
        return _digest(self.folder) == self.digest and not first_damaged(self.folder)

    def write(self, run_folder: Path) -> None:
        """Copies the state into another run's folder, or warns if it is no longer intact."""
        if self.is_intact():
            shutil.copytree(self.folder, run_folder / FOLDER)
        else:
            self.warn_of_loss(stacklevel=6)  # the caller of `save`

    def warn_of_loss(self, stacklevel: int) -> None:
        """Warns that the state is not intact. `stacklevel` counts from the caller."""
        warnings.warn(
            f"{self.folder} has changed or is damaged. The model keeps its weights, and will learn "
            "with a new optimizer's state.",
            InputWarning,
            stacklevel=stacklevel + 1,
        )


def _digest(folder: Path) -> str:
    return file_digest(folder / DIGESTS) if (folder / DIGESTS).is_file() else ""
