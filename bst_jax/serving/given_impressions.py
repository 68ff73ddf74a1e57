"""Finding the impressions that have no click yet, among the events that a model is given."""

from contextlib import suppress

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.reading.behaviour import IS_BEHAVIOUR, STAND_INS
from bst_jax.data.reading.labels import label_name, with_blanks_as_negatives
from bst_jax.data.reading.requests import position_column, request_sql
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Table
from bst_jax.serving.coder import Coder
from bst_jax.settings import ColumnNames, LabelRule


def signs_of_impressions(table: Table, coder: Coder) -> dict[str, str]:
    """The table's cells for the request id and the position, as `request` and `shown`."""
    signs: dict[str, str] = {}
    schema = coder.store.schema
    if not (schema.has_requests or schema.behaviour_events):  # There a missing label is a mistake.
        return signs
    if request := request_sql(table, coder.data, required=False):
        signs["request"] = request
    if position := position_column(table, coder.data, required=False):
        signs["shown"] = position.text
    return signs


def main_label_name(table: Table, coder: Coder) -> str:
    """The table's column for the main label, or else the name that it would have."""
    with suppress(UserError):
        if name := label_name(table, coder.data):
            return name
    stated = coder.data.columns.all_labels[0]
    return coder.store.schema.label_column if stated in ("", ColumnNames.label) else stated


def with_unclicked_impressions(db: Connection, table: Table, coder: Coder) -> Table:
    """The table with a negative label in each row that has none and is an impression.

    The column `is_behaviour` says what a row is. Where it does not, a request id or a position
    makes the row an impression, unless the run's behaviour has those too.
    """
    name = main_label_name(table, coder)
    schema = coder.store.schema
    # In a run with requests and behaviour, a blank label may be behaviour, so it is no 0.
    if schema.outcomes or not (schema.behaviour_events and schema.has_requests):
        table = with_blanks_as_negatives(table, schema.conventions.blank_negatives)
    column = table.column(name, "data.columns.label")
    if column and schema.outcomes:  # Of several labels any may be missing, as in training.
        return table
    signs = signs_of_impressions(table, coder)
    mark = table.find(IS_BEHAVIOUR, "history")
    if not (signs or mark):
        return table

    label = column.text if column else "NULL::VARCHAR"
    stated = f"NOT {mark}::BOOLEAN" if mark else "NULL::BOOLEAN"
    shared = _signs_in_behaviour(table, coder, signs)
    is_shown = _any_given([cell for role, cell in signs.items() if role not in shared])
    if shared:
        undecided = f"{label} IS NULL AND ({stated}) IS NULL AND NOT {is_shown}"
        _refuse_doubtful_rows(db, table, coder, undecided, [signs[role] for role in shared])
    negative = literal(_negative_label(coder.data.label))
    filled = f"coalesce({label}, if(coalesce({stated}, {is_shown}), {negative}, NULL))"
    return table.with_column(name, filled)


def _any_given(cells: list[str]) -> str:
    return f"({' OR '.join(['false', *(f'{cell} IS NOT NULL' for cell in cells)])})"


def _negative_label(rule: LabelRule) -> str:
    """A text that the rule reads as no click."""
    if rule.impression_values:
        return str(rule.impression_values[0])
    if rule.threshold is not None:
        return repr(rule.threshold - 1)
    return STAND_INS[0] if rule.positive_values else "0"


def _signs_in_behaviour(table: Table, coder: Coder, signs: dict[str, str]) -> set[str]:
    """Those of the signs that the run's log of behaviour had too, whether it used them or not."""
    schema = coder.store.schema
    names = {plain_name(name) for source, name, _ in schema.columns if source == "behaviour"}
    cells = {column.text for column in table.columns if plain_name(column.name) in names}
    return {
        role for role, cell in signs.items() if role in schema.behaviour_columns or cell in cells
    }


def _refuse_doubtful_rows(
    db: Connection, table: Table, coder: Coder, undecided: str, shared_cells: list[str]
) -> None:
    """A row that either log could hold is behaviour only if no impression of the run is like it."""
    doubtful = f"{undecided} AND {_any_given(shared_cells)}"
    signs = signs_of_impressions(table, coder)
    for role in ("request", "shown"):
        if role in coder.store.arrays:  # The run's impressions have it.
            doubtful += f" AND {signs.get(role, 'NULL')} IS NOT NULL"
    action = table.find(coder.data.columns.action, "data.columns.action")
    if action and _only_behaviour_has_actions(coder):
        doubtful += f" AND {action} IS NULL"
    (count,) = first_row(db, f"SELECT count(*) FROM {table.relation} WHERE {doubtful}")
    if count:
        raise UserError(
            f"{table.label} has {count:,} row(s) with a request id or a position, and no label. "
            "The run's behaviour has those too, so each may be behaviour, or an impression with "
            f"no click yet. Add a column {IS_BEHAVIOUR!r} that is true for behaviour and false for "
            "an impression."
        )


def _only_behaviour_has_actions(coder: Coder) -> bool:
    if "action" not in coder.store.schema.behaviour_columns:
        return False
    of_examples = coder.store["action"].take(coder.store.sample("train"))
    return bool(np.isin(of_examples, coder.vocabularies["action"].codes([*STAND_INS])).all())
