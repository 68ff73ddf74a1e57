"""Reads the display positions of a given table: where in its list each item was shown.

A *given* table is one that a caller passes in, as opposed to the log that the run trained on.
"""

import numpy as np

from bst_jax.data.reading.tables import Table
from bst_jax.data.store.coding import Texts
from bst_jax.data.store.position_bias import NO_POSITION
from bst_jax.data.store.schema import Schema
from bst_jax.settings import ColumnNames, DataSettings

POSITIONS_KEY = "shown"  # the key of the display positions, in `Columns` and among a store's arrays


def position_name(schema: Schema, data: DataSettings) -> str:
    """Returns the name of the positions' column in a run's inputs, or "" if the run has none.

    It is the name in the run's log, unless `data.columns.position` states another. The other usual
    names are not tried, since a column such as `rank` may be one of the run's features.
    """
    if not schema.position_column:
        return ""
    is_stated = data.columns.position != ColumnNames.position
    return data.columns.position if is_stated else schema.position_column


def position_cells(table: Table, schema: Schema, data: DataSettings) -> str | None:
    """Returns SQL for a table's positions, if it has any and the run has learned their bias."""
    name = position_name(schema, data)
    if not (name and schema.position_bias):
        return None
    return table.find(name, "data.columns.position")


def as_positions(texts: Texts) -> np.ndarray:
    """Parses cells as positions. As in training, one that is not a number gets NO_POSITION."""
    position_by_text = {text: _parse_position(text) for text in set(texts)}
    return np.array([position_by_text[text] for text in texts], np.float32)


def _parse_position(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return NO_POSITION
