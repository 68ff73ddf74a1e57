"""Tells behaviour from examples, among the events that a trained model is given.

An *example* is an event that training scores. *Behaviour*, such as a page view, only enters
histories. In training the two come from different files, but a caller's table may mix them. A row
is behaviour if the column `is_behaviour` says so, or else if it has no label and is not an
impression that still waits for its click (see `given_impressions.py`).
"""

import numpy as np

from bst_jax.data.reading.behaviour import BEHAVIOUR, IS_BEHAVIOUR
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_impressions import (
    impression_signs,
    main_label_name,
    with_unclicked_impressions,
)
from bst_jax.serving.plain import NeedsReader, PlainTable


def mark_behaviour(db: Connection, table: Table, coder: Coder) -> tuple[Table, str]:
    """Finds the behaviour in a table.

    Returns:
        The table, with blanks for the columns that behaviour may lack, and SQL that is true for a
        row of behaviour.
    """
    conditions = ["false"]
    stated = table.find(IS_BEHAVIOUR, "history")
    if stated:
        conditions.append(f"{stated}::BOOLEAN IS TRUE")
    for feature in coder.token_features:
        if feature.scope == "context":
            table = table.with_blank(feature.column)
    if coder.store.labelled:
        label_name = main_label_name(table, coder)
        # In a run with several labels (`outcomes`), an example may lack the main one. A blank
        # there does not make the row behaviour.
        label_may_be_blank = coder.store.outcomes and table.find(label_name, "data.columns.label")
        table = with_unclicked_impressions(db, table, coder).with_blank(label_name)
        if not label_may_be_blank:
            conditions.append(f"{table.require(label_name, 'data.columns.label')} IS NULL")
    return table, f"({' OR '.join(conditions)})"


def plain_event_kinds(coder: Coder, plain: PlainTable) -> np.ndarray:
    """Returns each row's *kind*: its label of 0 or 1, or BEHAVIOUR.

    It covers the common cases of `mark_behaviour`, and raises `NeedsReader` for the others.
    """
    schema = coder.store.schema
    if not schema.behaviour_events:
        if not coder.reads_labels:
            return np.ones(plain.row_count, np.int8)
        label_name = main_label_name(plain.table, coder)
        return plain.labels(plain.table.find(label_name, "data.columns.label"))

    label_column = plain.table.find(schema.label_column, "data.columns.label")
    if not label_column or coder.store.outcomes or plain.table.find(IS_BEHAVIOUR, "history"):
        raise NeedsReader
    has_label = np.array([text is not None for text in plain.texts(label_column)])
    if not has_label.all():
        may_be_impressions = impression_signs(plain.columns_filled_in(~has_label), coder)
        if may_be_impressions or schema.conventions.blank_negatives:
            raise NeedsReader
    kinds = np.full(plain.row_count, BEHAVIOUR, np.int8)
    kinds[has_label] = plain.labels(label_column, skip_blanks=True)
    return kinds
