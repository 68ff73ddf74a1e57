"""Telling behaviour from examples, among the events that a trained model is given."""

import numpy as np

from bst_jax.data.reading.behaviour import BEHAVIOUR, IS_BEHAVIOUR
from bst_jax.data.reading.item_lists import MARK
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_impressions import (
    main_label_name,
    signs_of_impressions,
    with_unclicked_impressions,
)
from bst_jax.serving.plain import PlainTable, Unusual


def plain_kinds(coder: Coder, plain: PlainTable) -> np.ndarray:
    """`kind_sql` of each row, for the common cases of `with_behaviour_marked`."""
    if not coder.store.schema.behaviour_events:
        if not coder.label_is_needed:
            return np.ones(plain.rows, np.int8)
        name = main_label_name(plain.table, coder)
        return plain.labels(plain.table.find(name, "data.columns.label"))
    column = plain.table.find(coder.store.schema.label_column, "data.columns.label")
    if not column or coder.store.outcomes or plain.table.find(IS_BEHAVIOUR, "history"):
        raise Unusual
    labelled = np.array([text is not None for text in plain.texts(column)])
    if not labelled.all() and signs_of_impressions(plain.filled_in(~labelled), coder):
        raise Unusual
    kinds = np.full(plain.rows, BEHAVIOUR, np.int8)
    kinds[labelled] = plain.labels(column, skip_blanks=True)
    return kinds


def with_behaviour_marked(db: Connection, table: Table, coder: Coder) -> tuple[Table, str]:
    """With blanks for the columns that behaviour lacks, and SQL for whether a row is behaviour.

    Such a row is marked, or else has no label and no sign of an impression.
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
        name = main_label_name(table, coder)
        if not (table.find(name, "data.columns.label") and coder.store.outcomes):
            table = with_unclicked_impressions(db, table, coder).with_blank(name)
            marks.append(f"{table.require(name, 'data.columns.label')} IS NULL")
    return table, f"({' OR '.join(marks)})"
