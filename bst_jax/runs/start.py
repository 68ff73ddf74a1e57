"""Trained weights that an update or a refit starts from, in tables that have grown since."""

import logging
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
from bst_jax.training.step import State

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    weights: Path
    checkpoints: Path  # Its newest gives the optimizer's state.
    store: EventStore  # in whose codes the weights are

    def second_stage(self) -> dict[str, np.ndarray]:
        return checkpoints.second_stage_in(self.weights)

    def inherited(
        self, family: Family, tables: InputTables, batcher: Batcher, fresh: State
    ) -> State:
        """The weights in this model's tables, with the optimizer's state of the last step."""
        weights, saved = checkpoints.arrays_in(self.weights), self._last_checkpoint()
        if odd := sorted(weights.keys() ^ checkpoints.by_name(fresh.params()).keys()):
            raise UserError(
                f"Only one of this model and that of train.init_from has the array {odd[0]}. Keep "
                "its data.history, train.request_weight, columns and code."
            )
        chosen = checkpoints.filled(fresh.params(), weights)
        chosen = family.inherited(chosen, self.store, batcher.store)
        # An update may give the optimizer other options, whose state the checkpoint lacks.
        state_arrays = checkpoints.by_name({"state": fresh}) | saved
        moments = checkpoints.filled({"state": fresh}, state_arrays)["state"]

        def joined(own: Weights, value: Any, earlier: Weights, fit: Any) -> Weights:
            value = jax.tree.map(lambda new, old: fit(new, old, True), own.value, value)
            kept = jax.tree.map(
                lambda new, old: new if _is_schedule(new) or not saved else fit(new, old, False),
                own.moments,
                earlier.moments,
                is_leaf=_is_schedule,
            )
            return Weights(value, kept, None if own.average is None else value)

        rows = {
            t.name: joined(
                fresh.tables[t.name],
                chosen["tables"][t.name],
                moments.tables[t.name],
                partial(_grown, t, self._rows_now(t, batcher)),
            )
            for t in tables.all
        }
        return State(
            fresh.step, joined(fresh.network, chosen["network"], moments.network, _same), rows
        )

    def _last_checkpoint(self) -> dict[str, np.ndarray]:
        for path in checkpoints.newest_first(self.checkpoints):
            if not first_damaged(path):
                return checkpoints.arrays_in(path)
        logger.warning(
            "Warning: %s has no checkpoint, so the optimizer starts afresh.", self.weights.parent
        )
        return {}

    def _rows_now(self, table: EmbeddingTable, batcher: Batcher) -> np.ndarray | None:
        """Where the earlier table's rows go. None for a table that cannot grow."""
        if self.store.has(table.field) and not table.of_vectors:
            return np.arange(self.store.table_rows(table.field))
        for feature, fields in batcher.fields.by_feature.items():
            if isinstance(feature, Crosses) and any(own.name == table.field for own in fields):
                return feature.rows_after(Crosses(self.store, batcher.data), table.field)
        return None


def _grown(
    table: EmbeddingTable, places: np.ndarray | None, new: Any, old: Any, is_value: bool
) -> Any:
    if places is None or np.shape(new) != (table.rows, table.width):
        return _same(new, old, is_value)
    # A new id starts where the earlier run had it: as unknown. Crosses start at 0.
    as_unknown = is_value and table.init_deviation > 0
    rows = np.array(np.broadcast_to(old[UNKNOWN], new.shape) if as_unknown else new)
    rows[places] = old[: len(places)]  # A split table was saved with padding.
    return rows


def _same(new: Any, old: Any, is_value: bool) -> Any:
    if np.shape(new) != np.shape(old):
        raise UserError(
            f"The model of train.init_from has an array of the shape {np.shape(old)} where this "
            f"one has {np.shape(new)}. Keep its data.max_history, data.history and code."
        )
    return old


def _is_schedule(state: Any) -> bool:
    return isinstance(state, optax.ScaleByScheduleState)
