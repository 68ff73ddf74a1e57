"""This module opens an update's parent: the finished run that `train.init_from` names.

An update starts from the parent's weights, and inherits most of its settings. The parent's folder
is only read.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.updates import FIRST_RUN_KEYS, as_update, keys_set_in_vain
from bst_jax.core.files import damaged_file_error, first_damaged
from bst_jax.core.imports import refuse_code_inside
from bst_jax.families import family_of
from bst_jax.families.family import Family
from bst_jax.learning.plan import Plan
from bst_jax.learning.state import LearningState
from bst_jax.learning.steps import learning_steps
from bst_jax.learning.stored import StoredState
from bst_jax.runs.provenance import changed_code, custom_code_references
from bst_jax.runs.stored import StoredRun
from bst_jax.runs.warm_start import WarmStart
from bst_jax.training import checkpoints
from bst_jax.training.trainer import Trainer

_HOW_TO_REPAIR = "Copy it again, or give another train.init_from."


class Parent(StoredRun):
    """A `Parent` is a finished run from which an update starts."""

    @cached_property
    def warm_start(self) -> WarmStart:
        """This says where the parent's delivered weights lie."""
        weights = self.folder / "weights"
        if damaged_file := first_damaged(weights):
            raise damaged_file_error(damaged_file, _HOW_TO_REPAIR)
        return WarmStart(weights, self.store)

    def learning_state(self, family: Family, trainer: Trainer) -> LearningState:
        """Returns the state from which an update learns its new rows.

        Args:
            family: The update's family.
            trainer: The update's trainer, whose tables have the parent's sizes and codes.
        """
        dataset = trainer.dataset
        batcher = dataset.batcher
        stored_state = StoredState.in_run(self.folder)
        if stored_state and (damaged_file := first_damaged(stored_state.folder)):
            raise damaged_file_error(damaged_file, _HOW_TO_REPAIR)
        model = trainer.model
        shapes = trainer.state_shapes.params()
        self.warm_start.require_same_arrays(trainer)

        if stored_state:
            state, _ = LearningState.read(
                stored_state.folder, learning_steps(family, model), shapes
            )
        else:
            own_family = family_of(self.config)
            plan = Plan.for_log(own_family, own_family.dataset(self.store))
            params, _ = checkpoints.load(
                self.warm_start.weights, shapes, trainer.split_arrays(shapes)
            )
            state = LearningState.first(family, batcher, params, plan.as_recorded(self.metrics))
        state = replace(state, plan=state.plan.for_update(family, dataset.store))
        return state.adapted(family, self.store, dataset.store)

    def record(self) -> dict[str, Any]:
        """Returns what an update's metrics.json says about its parent."""
        return {
            "folder": str(self.folder.absolute()),
            "data": self.store.schema.content,
            "weights": self.weights_digest,
            "first_run": self.first_run_settings(),
        }

    def warnings(self, config: ConfigDict) -> list[str]:
        """Returns what the user of an update with this final config should know before it runs."""
        batch_size = self.metrics["batch_size"]
        ignored_keys = keys_set_in_vain(config, self.config, self.first_run_settings(), batch_size)
        key_warnings = [
            f"{key} is {config[key]!r}, but an update learns its new rows once, in rounds, and "
            "ignores that key. Set train.init_rows=all to train for epochs."
            for key in ignored_keys
        ]
        return key_warnings + self._code_warnings()

    def _code_warnings(self) -> list[str]:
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

        An update takes these values for a repeated command, and hands them on to the next update.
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
