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
    blank_negative_columns,
    main_label_name,
    plain_has_sign,
    with_unclicked_impressions,
)
from bst_jax.serving.plain import NeedsReader, PlainTable

NO_LABEL = -1  # the kind of an example without a label, in a run whose histories read none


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
    """Returns each row's *kind*: its label of 0 or 1, BEHAVIOUR, or NO_LABEL.

    It covers the common cases of `mark_behaviour`, and raises `NeedsReader` for the others.
    """
    schema = coder.store.schema
    stated = plain.table.find(IS_BEHAVIOUR, "history")
    stated_flags = plain.texts(stated) if stated else [None] * plain.row_count
    if not {None, "true", "false"} >= set(stated_flags):
        raise NeedsReader
    is_behaviour = np.array([flag == "true" for flag in stated_flags])
    if not coder.reads_labels:
        return np.where(is_behaviour & bool(schema.behaviour_events), BEHAVIOUR, 1).astype(np.int8)

    label_column = plain.table.find(main_label_name(plain.table, coder), "data.columns.label")
    has_label = plain.is_filled(label_column)
    if schema.outcomes and (schema.behaviour_events or not has_label.all()):
        raise NeedsReader
    kinds = np.full(plain.row_count, BEHAVIOUR if schema.behaviour_events else NO_LABEL, np.int8)
    if has_label.any():
        kinds[has_label] = plain.labels(label_column, skip_blanks=True)
    blank_negatives = [plain.table.find(name, "label") for name in blank_negative_columns(schema)]
    if label_column and label_column in blank_negatives:
        kinds[~has_label] = 0
    elif not has_label.all():
        is_undecided = ~has_label & ~plain.is_filled(stated)
        is_impression = plain.is_filled(stated) & ~is_behaviour
        if is_undecided.any():
            is_impression |= is_undecided & plain_has_sign(coder, plain)
        kinds[~has_label & is_impression] = 0
    if schema.behaviour_events:
        kinds[is_behaviour] = BEHAVIOUR
    if coder.label_is_needed and (kinds == NO_LABEL).any():
        raise NeedsReader
    return kinds
