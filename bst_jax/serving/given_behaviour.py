"""Telling behaviour from examples, among the events that a trained model is given."""

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.reading.behaviour import BEHAVIOUR, IS_BEHAVIOUR
from bst_jax.data.reading.item_lists import MARK
from bst_jax.data.reading.labels import label_column
from bst_jax.data.reading.tables import Table
from bst_jax.serving.coder import Coder
from bst_jax.serving.plain import PlainTable, Unusual
from bst_jax.settings import ColumnNames


def plain_kinds(coder: Coder, plain: PlainTable) -> np.ndarray:
    """`kind_sql` of each row, for the common cases of `with_behaviour_marked`."""
    if not coder.store.schema.behaviour_events:
        if not coder.label_is_needed:
            return np.ones(plain.rows, np.int8)
        return plain.labels(label_column(plain.table, coder.data))
    column = plain.table.find(coder.store.schema.label_column, "data.columns.label")
    if not column or coder.store.outcomes or plain.table.find(IS_BEHAVIOUR, "history"):
        raise Unusual
    labelled = np.array([text is not None for text in plain.texts(column)])
    kinds = np.full(plain.rows, BEHAVIOUR, np.int8)
    kinds[labelled] = plain.labels(column, skip_blanks=True)
    return kinds


def with_behaviour_marked(table: Table, coder: Coder, has_requests: bool) -> tuple[Table, str]:
    """With blanks for the columns that behaviour lacks, and SQL for whether a row is behaviour.

    Such a row is marked, or has no label in a log where each example has one.
    """
    marks, data = ["false"], coder.data
    if marked := table.find(IS_BEHAVIOUR, "history"):
        marks.append(f"{marked}::BOOLEAN IS TRUE")
    for feature in (feature for feature in coder.token_features if feature.scope == "context"):
        table = table.with_blank(feature.column)
    schema = coder.store.schema
    if schema.conventions.marked_items and not table.find("label", "data.columns.label"):
        cell = table.require(data.columns.item, "data.columns.item")
        marks.append(f"NOT regexp_matches({cell}, '{MARK}')")
    elif coder.store.labelled:
        stated = data.columns.all_labels[0]
        name = coder.store.schema.label_column if stated in ("", ColumnNames.label) else stated
        seems_shown = has_requests and "request" not in schema.behaviour_columns
        if seems_shown and not marked and not table.find(name, "data.columns.label"):
            raise UserError(
                f"{table.label} has requests, but no column {name!r}. Add their labels, or mark "
                f"the rows as behaviour in a column {IS_BEHAVIOUR!r}."
            )
        if not (table.find(name, "data.columns.label") and coder.store.outcomes):
            table = table.with_blank(name)
            marks.append(f"{table.require(name, 'data.columns.label')} IS NULL")
    return table, f"({' OR '.join(marks)})"
