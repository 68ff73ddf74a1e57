"""Reading the display positions in a table that a trained model is given."""

import numpy as np

from bst_jax.data.reading.tables import Table
from bst_jax.data.store.coding import Texts
from bst_jax.data.store.position_bias import NO_POSITION
from bst_jax.data.store.schema import Schema
from bst_jax.settings import ColumnNames, DataSettings

SHOWN = "shown"  # the key of the positions among a chunk's columns and a store's arrays


def position_name(schema: Schema, data: DataSettings) -> str:
    """The column of the positions in a run's inputs, or '' if the run has none.

    The other usual names are not tried, since a column such as `rank` may be one of its features.
    """
    stated = data.columns.position
    is_default = stated == ColumnNames.position
    return schema.position_column if is_default or not schema.position_column else stated


def position_cells(table: Table, schema: Schema, data: DataSettings) -> str | None:
    """The table's cells of positions, if it has any and the run has learned their bias."""
    name = position_name(schema, data)
    return table.find(name, "data.columns.position") if name and schema.position_bias else None


def as_positions(texts: Texts) -> np.ndarray:
    """The cells as a store holds them. One that is no number has no position, as in training."""
    numbers = {text: _number(text) for text in set(texts)}
    return np.array([numbers[text] for text in texts], np.float32)


def _number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return NO_POSITION
