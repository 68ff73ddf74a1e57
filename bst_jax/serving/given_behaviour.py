"""Telling behaviour from examples, among the events that a trained model is given."""

import numpy as np

from bst_jax.data.reading.behaviour import BEHAVIOUR, IS_BEHAVIOUR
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
    if not labelled.all():
        signs = signs_of_impressions(plain.filled_in(~labelled), coder)
        if signs or coder.store.schema.conventions.blank_negatives:
            raise Unusual
    kinds = np.full(plain.rows, BEHAVIOUR, np.int8)
    kinds[labelled] = plain.labels(column, skip_blanks=True)
    return kinds


def with_behaviour_marked(db: Connection, table: Table, coder: Coder) -> tuple[Table, str]:
    """With blanks for the columns that behaviour lacks, and SQL for whether a row is behaviour.

    Such a row is marked, or else has no label and no sign of an impression.
    """
    marks = ["false"]
    if marked := table.find(IS_BEHAVIOUR, "history"):
        marks.append(f"{marked}::BOOLEAN IS TRUE")
    for feature in (feature for feature in coder.token_features if feature.scope == "context"):
        table = table.with_blank(feature.column)
    if coder.store.labelled:
        name = main_label_name(table, coder)
        may_be_missing = coder.store.outcomes and table.find(name, "data.columns.label")
        table = with_unclicked_impressions(db, table, coder).with_blank(name)
        if not may_be_missing:
            marks.append(f"{table.require(name, 'data.columns.label')} IS NULL")
    return table, f"({' OR '.join(marks)})"
