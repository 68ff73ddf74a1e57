"""Reads what a model needs of observed events only in order to learn: labels and weights.

A history reads at most the main label. So an observed table may lack any of these columns:

- Without one of a run's further labels, the event has no say in that label's loss.
- Without a weight, it gets the training rows' mean weight (see `merging/events.py`).
- Without the main label, it enters the histories and is not learned from. That can happen only in
  a run whose histories and counts read no label.

*Behaviour*, such as a page view, only enters histories.
"""

import numpy as np

from bst_jax.data.reading.labels import label_sql
from bst_jax.data.reading.sql import literal
from bst_jax.data.reading.tables import MISSING_NUMBERS_SQL, Table
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_impressions import main_label_name, negative_label
from bst_jax.serving.given_positions import as_positions
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.serving.stored_arrays import UNLABELLED


def supervision_columns(table: Table, coder: Coder) -> tuple[Table, dict[str, str]]:
    """Returns the table with a main label in each row, and SQL for the reader's further columns."""
    extras = {name: cells or "NULL::VARCHAR" for name, cells in _find_columns(table, coder).items()}
    if coder.label_is_needed or not coder.store.labelled:
        return table, extras
    name = main_label_name(table, coder)
    table = table.with_blank(name)
    label = table.require(name, "data.columns.label")
    if not coder.store.outcomes:  # The reader would drop a row that lacks the only label.
        is_blank = f"coalesce(lower({label}) IN {MISSING_NUMBERS_SQL}, true)"
        negative = literal(negative_label(coder.data.label))
        extras[UNLABELLED] = is_blank
        table = table.with_column(name, f"if({is_blank}, {negative}, {label})")
    return table, extras


def supervision_sql(coder: Coder, extras: list[str]) -> dict[str, str]:
    """Returns SQL for the array of each of the `supervision_columns` that a loaded log has."""
    arrays = {}
    for name in extras:
        if name == UNLABELLED:
            arrays[name] = f"{name}_text"
        elif name == "weight":
            arrays[name] = "coalesce(try_cast(weight_text AS FLOAT), 'Infinity')"
        elif name.startswith("outcome_"):
            label = label_sql(f"{name}_text", coder.data.label)
            arrays[name] = f"if(behaviour, -1, coalesce({label}, -1))::TINYINT"
    return arrays


def plain_supervision(coder: Coder, plain: PlainTable) -> dict[str, np.ndarray]:
    """Returns the further labels and the weights of a small table, or raises `NeedsReader`."""
    arrays = {}
    for name, column in _find_columns(plain.table, coder).items():
        cells = plain.texts(column) if column else [None] * plain.row_count
        if name == "weight":
            arrays[name] = as_positions(cells)  # A cell that is no number becomes infinity.
            continue
        has_label = np.array([cell is not None for cell in cells])
        arrays[name] = np.full(plain.row_count, -1, np.int8)
        if column:
            if coder.store.schema.conventions.blank_negatives and not has_label.all():
                raise NeedsReader
            arrays[name][has_label] = plain.labels(column, skip_blanks=True)
    return arrays


def _find_columns(table: Table, coder: Coder) -> dict[str, str | None]:
    """Returns the cells of each further label and of the weight, or None, by the array's name."""
    names = coder.data.columns
    columns = {
        f"outcome_{number}": table.find(str(name), "data.columns.labels")
        for number, name in enumerate(names.outcomes[1:], 1)
    }
    if coder.store.schema.weighted:
        columns["weight"] = table.find(names.weight, "data.columns.weight")
    return columns
