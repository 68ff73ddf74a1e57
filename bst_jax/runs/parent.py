"""The run that `train.init_from` names. It is only read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.runs import folder as run_folder
from bst_jax.runs.start import Start
from bst_jax.config.updates import FIRST_RUN_KEYS, as_update
from bst_jax.data.store.events import EventStore
from bst_jax.core.files import DIGESTS
from bst_jax.core.files import damaged
from bst_jax.core.files import file_digest
from bst_jax.core.files import first_damaged
from bst_jax.core.files import read_json


@dataclass(frozen=True)
class Parent:
    folder: Path
    config: ConfigDict
    metrics: dict

    @classmethod
    def of(cls, config: ConfigDict) -> "Parent | None":
        if not config.train.init_from:
            return None
        folder = Path(config.train.init_from).expanduser()
        return cls(folder, run_folder.finished_config(folder), read_json(folder / "metrics.json"))

    @cached_property
    def store(self) -> EventStore:
        return run_folder.kept_store(self.folder)

    @cached_property
    def start(self) -> Start:
        if file := first_damaged(self.folder / "weights"):
            raise damaged(file, "Copy it again, or give another train.init_from.")
        saved = self.folder / "checkpoints"
        if "refit" in self.metrics:
            saved = run_folder.refit_checkpoints(self.folder, self.metrics["steps"])
        return Start(self.folder / "weights", saved, self.store)

    def record(self) -> dict[str, Any]:
        """For the new run's run.json and metrics.json."""
        return {
            "folder": str(self.folder.absolute()),
            "data": self.store.facts["content"],
            "weights": file_digest(self.start.weights / DIGESTS)[:20],
            "first_run": self._first_run(),
        }

    def update_config(self, config: ConfigDict) -> ConfigDict:
        batch_size = self.metrics.get("batch_size", self.config.train.batch_size)
        return as_update(config, self.config, self._first_run(), batch_size)

    def _first_run(self) -> dict[str, Any]:
        """The rates and dates of the run that began this line of updates."""
        own = {key: self.config[key] for key in FIRST_RUN_KEYS}
        return self.metrics.get("parent", {}).get("first_run", own)
