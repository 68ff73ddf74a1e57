"""The run that `train.init_from` names. It is only read."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.updates import FIRST_RUN_KEYS, as_update
from bst_jax.core.files import DIGESTS, damaged, file_digest, first_damaged
from bst_jax.core.imports import refuse_code_inside
from bst_jax.runs import folder as run_folder
from bst_jax.runs.provenance import own_code
from bst_jax.runs.start import Start
from bst_jax.runs.stored import StoredRun


class Parent(StoredRun):
    @classmethod
    def of(cls, config: ConfigDict) -> "Parent | None":
        return cls.finished(Path(path).expanduser()) if (path := config.train.init_from) else None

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
            "data": self.store.schema.content,
            "weights": file_digest(self.start.weights / DIGESTS)[:20],
            "first_run": self.first_run(),
        }

    def first_run(self) -> dict[str, Any]:
        """The rates and dates of the run that began this line of updates."""
        own = {key: self.config[key] for key in FIRST_RUN_KEYS}
        return self.metrics.get("parent", {}).get("first_run", own)


def completed(config: ConfigDict) -> ConfigDict:
    """The config, with what an update takes from its earlier run."""
    if not (parent := Parent.of(config)):
        return config
    refuse_code_inside(parent.folder, own_code(parent.config, training=True))
    return as_update(config, parent.config, parent.first_run(), parent.metrics["batch_size"])
