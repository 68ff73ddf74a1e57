"""This module starts a training for epochs from trained weights, as `train.init_rows=all` does.

The new log can have ids that the earlier one lacked, so its embedding tables can have more rows.
The trained rows are copied into the larger tables. The optimizer starts afresh. A table that was
split over several devices was padded with rows of zeros, so that it divided evenly among them. That
padding is left out.

A store is an encoded log, in which an id's *code* is its embedding row. A cross is a combination of
features with an embedding of its own.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.core.batch import UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.store.events import EventStore
from bst_jax.families.family import Family
from bst_jax.model.embedding import EmbeddingTable, InputTables
from bst_jax.training import checkpoints, devices
from bst_jax.training.state import FROZEN_ROWS, State
from bst_jax.training.trainer import Trainer


@dataclass(frozen=True)
class WarmStart:
    """A `WarmStart` says where trained weights lie."""

    weights: Path
    store: EventStore  # The weights were trained on it, so its codes index their tables.

    def second_stage(self) -> dict[str, np.ndarray]:
        """Returns the arrays of the second stage that was saved with the weights, if any."""
        return checkpoints.load_host_arrays(self.weights)

    def first_state(self, family: Family, trainer: Trainer) -> State:
        """Returns the trainer's first state, with the trained weights."""
        self.require_same_arrays(trainer)
        split = trainer.split_arrays(trainer.state_shapes)
        # The devices' random state is freed before the trained one is placed there.
        fresh = devices.to_host(trainer.random_state(), split, trainer.state_shapes)
        state = self._filled_state(family, trainer.model.tables, trainer.dataset.batcher, fresh)
        return devices.from_host(state, split)

    def _filled_state(
        self, family: Family, tables: InputTables, batcher: Batcher, fresh: State
    ) -> State:
        """Returns the new model's first state, filled with the trained weights.

        Args:
            family: The new model's family.
            tables: The new model's embedding tables.
            batcher: The batcher of the new log.
            fresh: The new model's randomly initialised state, which gives the shapes.
        """
        params = checkpoints.unflatten_by_name(
            fresh.params(), checkpoints.load_arrays(self.weights)
        )
        params = family.adapt_params(params, self.store, batcher.store)
        table_weights = {}
        for table in tables.all:
            rows = self._grown_table(table, params["tables"][table.name], batcher)
            frozen = params.get(FROZEN_ROWS, {}).get(table.name)
            if frozen is not None:
                frozen = _grown_mask(frozen, table.rows)
            table_weights[table.name] = fresh.tables[table.name].restarted_at(rows, frozen)
        return State(fresh.step, fresh.network.restarted_at(params["network"]), table_weights)

    def require_same_arrays(self, trainer: Trainer) -> None:
        """Refuses a model whose arrays have other names or shapes than the trained ones.

        A table may have more rows for new ids, and a trained one may have rows of padding.
        """
        params = trainer.state_shapes.params()
        tables = trainer.model.tables
        wanted = checkpoints.flatten_by_name(params)
        stored = checkpoints.stored_shapes(self.weights)
        if unmatched := sorted(stored.keys() ^ wanted.keys()):
            raise UserError(
                f"Only one of this model and that of train.init_from has the array {unmatched[0]}. "
                "Keep its data.history, train.request_weight, columns and code."
            )
        growing = {f"tables-{table.name}" for table in tables.all if self._can_grow(table)}
        growing |= {f"{FROZEN_ROWS}-{name}" for name in params.get(FROZEN_ROWS, {})}
        for table in tables.all:
            name = f"tables-{table.name}"
            stored_rows, width = stored[name]
            if name not in growing and self._is_padded(name, stored_rows, table.rows):
                stored[name] = (table.rows, width)
        for name, shape in stored.items():
            first_fixed_axis = 1 if name in growing else 0
            if shape[first_fixed_axis:] != wanted[name].shape[first_fixed_axis:]:
                raise UserError(
                    f"The model of train.init_from has an array of the shape {shape} where this "
                    f"one has {wanted[name].shape}. Keep its data.max_history, data.history and "
                    "code."
                )

    def _is_padded(self, name: str, stored_rows: int, rows: int) -> bool:
        """Returns whether a trained table has more than `rows` rows, and all the extra ones are 0.

        Padding stays zero, unlike any trained row.
        """
        return stored_rows > rows and not checkpoints.load_array(self.weights, name)[rows:].any()

    def _can_grow(self, table: EmbeddingTable) -> bool:
        is_stored_field = self.store.has(table.field) and not table.of_vectors
        return is_stored_field or table.init_deviation == 0  # The latter holds for a cross.

    def _grown_table(self, table: EmbeddingTable, trained: np.ndarray, batcher: Batcher) -> Any:
        """Returns a table with the trained rows in their new places."""
        if not self._can_grow(table):
            return trained[: table.rows]
        places = batcher.moved_rows(self.store, table.field)
        rows = np.zeros((table.rows, table.width), trained.dtype)
        if places is None:
            # A new id starts as the unknown one, which is how the trained model saw it.
            rows[:] = trained[UNKNOWN]
            is_vocabulary = table.field in self.store.vocabulary_fields
            known_rows = self.store.first_free_code(table.field) if is_vocabulary else table.rows
            places = np.arange(known_rows)
        rows[places] = trained[: len(places)]
        return rows


def _grown_mask(frozen: np.ndarray, rows: int) -> np.ndarray:
    """Returns the mask of a table's frozen rows for this many rows. No new one is frozen."""
    frozen = frozen[:rows]
    return np.pad(frozen, ((0, rows - len(frozen)), (0, 0)))
