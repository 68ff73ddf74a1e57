"""This module opens an update's parent: the finished run that `train.init_from` names.

An update starts from the parent's weights, and inherits most of its settings. The parent's folder
is only read.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.updates import FIRST_RUN_KEYS, as_update
from bst_jax.core.files import DIGESTS, damaged_file_error, file_digest, first_damaged
from bst_jax.core.imports import refuse_code_inside
from bst_jax.runs.folder import refit_checkpoints
from bst_jax.runs.provenance import changed_code, custom_code_references
from bst_jax.runs.stored import StoredRun
from bst_jax.runs.warm_start import WarmStart


class Parent(StoredRun):
    """A `Parent` is a finished run from which an update starts."""

    @cached_property
    def warm_start(self) -> WarmStart:
        """Returns where the parent's delivered weights and its optimizer's last state lie."""
        weights = self.folder / "weights"
        if damaged_file := first_damaged(weights):
            raise damaged_file_error(
                damaged_file, "Copy it again, or give another train.init_from."
            )
        if "refit" in self.metrics:
            checkpoint_folder = refit_checkpoints(self.folder, self.metrics["steps"])
        else:
            checkpoint_folder = self.folder / "checkpoints"
        return WarmStart(weights, checkpoint_folder, self.store)

    @cached_property
    def weights_digest(self) -> str:
        """Returns a digest that changes if the parent's weights are replaced."""
        return file_digest(self.warm_start.weights / DIGESTS)[:20]

    def record(self) -> dict[str, Any]:
        """Returns what an update's metrics.json says about its parent."""
        return {
            "folder": str(self.folder.absolute()),
            "data": self.store.schema.content,
            "weights": self.weights_digest,
            "first_run": self.first_run_settings(),
        }

    def code_warnings(self) -> list[str]:
        """Returns a warning if the model's code has changed since the parent was trained."""
        changed = changed_code(self, self.config, training=False)
        if not changed:
            return []
        return [
            f"The code has changed since {self.folder} was trained: {', '.join(changed)}. The "
            "earlier model is measured with the new code, so the gain over it may be wrong."
        ]

    def first_run_settings(self) -> dict[str, Any]:
        """Returns the learning rates, split dates and such of the first run in a chain of updates.

        An update trains at half the first run's rate. If it halved its parent's rate instead, the
        rate would fall with every update. So each update hands these values on to the next.
        """
        parent_settings = {key: self.config[key] for key in FIRST_RUN_KEYS}
        return self.metrics.get("parent", {}).get("first_run", parent_settings)


def inherit_from_parent(config: ConfigDict) -> tuple[ConfigDict, Parent | None]:
    """Opens the parent that a config names, and completes the config from the parent's.

    Returns:
        The update's final config and its parent. Without `train.init_from`, they are the given
        config and None.
    """
    if not config.train.init_from:
        return config, None
    parent = Parent.finished(Path(config.train.init_from).expanduser())
    refuse_code_inside(parent.folder, custom_code_references(parent.config, training=True))
    batch_size = parent.metrics["batch_size"]
    return as_update(config, parent.config, parent.first_run_settings(), batch_size), parent
