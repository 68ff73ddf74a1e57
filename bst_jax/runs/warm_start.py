"""This module starts a training from trained weights, as an update and a refit do.

The new log can have ids that the earlier one lacked, so its embedding tables can have more rows.
The trained rows are copied into the larger tables, and so is the optimizer's state.

An update is a run that starts from the weights of a finished run, its parent. A refit is a run's
last pass, over its held-out rows. A store is an encoded log, in which an id's *code* is its
embedding row. A cross is a combination of features with an embedding of its own.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from bst_jax.core.batch import UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.core.files import first_damaged
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.crosses import Crosses
from bst_jax.data.store.events import EventStore
from bst_jax.families.family import Family
from bst_jax.model.embedding import EmbeddingTable, InputTables
from bst_jax.training import checkpoints
from bst_jax.training.optimizer import Weights
from bst_jax.training.state import Params, State

logger = logging.getLogger(__name__)

# It takes a freshly initialised array and its trained counterpart, and returns the array to use.
_CopyArray = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class WarmStart:
    """A `WarmStart` says where trained weights and their optimizer's state lie."""

    weights: Path
    checkpoint_folder: Path  # Its newest checkpoint gives the optimizer's state.
    store: EventStore  # The weights were trained on it, so its codes index their tables.

    def second_stage(self) -> dict[str, np.ndarray]:
        """Returns the arrays of the second stage that was saved with the weights, if any."""
        return checkpoints.load_second_stage(self.weights)

    def initial_state(
        self, family: Family, tables: InputTables, batcher: Batcher, fresh: State
    ) -> State:
        """Returns the new model's first state, filled with the trained weights.

        Args:
            family: The new model's family.
            tables: The new model's embedding tables.
            batcher: The batcher of the new log.
            fresh: The new model's randomly initialised state, which gives the shapes.
        """
        params = self._load_params(fresh.params())
        params = family.adapt_params(params, self.store, batcher.store)
        last_state = self._load_last_state(fresh)

        table_weights = {}
        for table in tables.all:
            copy_rows = partial(_copy_table, table, self._new_row_indices(table, batcher))
            table_weights[table.name] = _warm_weights(
                fresh.tables[table.name],
                params["tables"][table.name],
                last_state.tables[table.name] if last_state else None,
                # A new id starts as the unknown one, which is how the trained model saw it.
                # The tables of crosses start at 0 instead.
                copy_value=partial(copy_rows, new_rows_as_unknown=table.init_deviation > 0),
                copy_moment=partial(copy_rows, new_rows_as_unknown=False),
            )
        network_weights = _warm_weights(
            fresh.network,
            params["network"],
            last_state.network if last_state else None,
            copy_value=_copy_same_shape,
            copy_moment=_copy_same_shape,
        )
        return State(fresh.step, network_weights, table_weights)

    def _load_params(self, fresh_params: Params) -> Params:
        """Returns the trained parameters in their own shapes, as a tree like `fresh_params`."""
        arrays = checkpoints.load_arrays(self.weights)
        if unmatched := sorted(arrays.keys() ^ checkpoints.flatten_by_name(fresh_params).keys()):
            raise UserError(
                f"Only one of this model and that of train.init_from has the array {unmatched[0]}. "
                "Keep its data.history, train.request_weight, columns and code."
            )
        return checkpoints.unflatten_by_name(fresh_params, arrays)

    def _load_last_state(self, fresh: State) -> State | None:
        """Returns the state in the newest intact checkpoint, or None if there is none."""
        for path in checkpoints.newest_first(self.checkpoint_folder):
            if not first_damaged(path):
                # An update may give the optimizer other options, whose state the checkpoint lacks.
                # Those arrays stay fresh.
                arrays = checkpoints.flatten_by_name({"state": fresh}) | checkpoints.load_arrays(
                    path
                )
                return checkpoints.unflatten_by_name({"state": fresh}, arrays)["state"]
        logger.warning(
            "Warning: %s has no checkpoint, so the optimizer starts afresh.", self.weights.parent
        )
        return None

    def _new_row_indices(self, table: EmbeddingTable, batcher: Batcher) -> np.ndarray | None:
        """Returns where each trained row goes in the new table, or None if it cannot grow."""
        if self.store.has(table.field) and not table.of_vectors:
            # New ids are appended to a vocabulary, so the known ones keep their rows.
            return np.arange(self.store.table_rows(table.field))
        # The row of a cross depends on the sizes of its parts' vocabularies, so it can move.
        for feature, fields in batcher.fields.by_feature.items():
            if isinstance(feature, Crosses) and any(field.name == table.field for field in fields):
                return feature.rows_after(Crosses(self.store, batcher.data), table.field)
        return None


def _warm_weights(
    fresh: Weights,
    trained_value: Any,
    last_saved: Weights | None,
    copy_value: _CopyArray,
    copy_moment: _CopyArray,
) -> Weights:
    """Returns the network's or one table's `Weights`, with trained values and optimizer moments."""
    value = jax.tree.map(copy_value, fresh.value, trained_value)

    def choose_moment(fresh_moment: Any, saved_moment: Any) -> Any:
        if _is_schedule_state(fresh_moment):  # The learning rate's schedule starts again.
            return fresh_moment
        return copy_moment(fresh_moment, saved_moment)

    moments = fresh.moments
    if last_saved is not None:
        moments = jax.tree.map(
            choose_moment, fresh.moments, last_saved.moments, is_leaf=_is_schedule_state
        )
    average = None if fresh.average is None else value
    return Weights(value, moments, average)


def _is_schedule_state(state: Any) -> bool:
    return isinstance(state, optax.ScaleByScheduleState)


def _copy_table(
    table: EmbeddingTable,
    row_indices: np.ndarray | None,
    fresh: Any,
    trained: Any,
    new_rows_as_unknown: bool,
) -> Any:
    """Returns an array of the fresh one's shape, with the trained rows at `row_indices`.

    The other rows copy the trained row of the unknown id, or else keep their fresh values.
    """
    # An optimizer's state also has arrays without a row for each id, such as its step count.
    if row_indices is None or np.shape(fresh) != (table.rows, table.width):
        return _copy_same_shape(fresh, trained)
    filler = np.broadcast_to(trained[UNKNOWN], fresh.shape) if new_rows_as_unknown else fresh
    rows = np.array(filler)
    # A table that was split over several devices was saved with padding rows at its end.
    rows[row_indices] = trained[: len(row_indices)]
    return rows


def _copy_same_shape(fresh: Any, trained: Any) -> Any:
    """Returns the trained array, which must have the fresh one's shape."""
    if np.shape(fresh) != np.shape(trained):
        raise UserError(
            f"The model of train.init_from has an array of the shape {np.shape(trained)} where "
            f"this one has {np.shape(fresh)}. Keep its data.max_history, data.history and code."
        )
    return trained
