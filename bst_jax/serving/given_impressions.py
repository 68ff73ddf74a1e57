"""Finds the impressions that have no click yet, among the events that a trained model is given.

A service reports an impression (an item shown to a user) before its label is known. Such a row has
to count as not clicked. Any other row without a label is *behaviour*: an event, such as a page
view, that only enters histories. A request id or a display position is a *sign* that a row is an
impression.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.reading.behaviour import DEFAULT_ACTIONS, IS_BEHAVIOUR
from bst_jax.data.reading.labels import label_name, with_blanks_as_negatives
from bst_jax.data.reading.requests import position_column, request_sql
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Table
from bst_jax.data.store.schema import Schema
from bst_jax.serving.coder import Coder
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.settings import ColumnNames, LabelRule


def impression_signs(table: Table, coder: Coder) -> dict[str, str]:
    """Returns SQL for a table's signs, under the keys "request" and "shown" (the position)."""
    schema = coder.store.schema
    if not (schema.has_requests or schema.behaviour_events):
        return {}  # In such a run, a missing label is a mistake.
    signs = {}
    request = request_sql(table, coder.data, required=False)
    if request:
        signs["request"] = request
    position = position_column(table, coder.data, required=False)
    if position:
        signs["shown"] = position.text
    return signs


def main_label_name(table: Table, coder: Coder) -> str:
    """Returns the name of the table's column for the main label, or the name that it would have."""
    with suppress(UserError):
        name = label_name(table, coder.data)
        if name:
            return name
    stated = coder.data.columns.all_labels[0]
    return coder.store.schema.label_column if stated in ("", ColumnNames.label) else stated


def blank_negative_columns(schema: Schema) -> list[str]:
    """Returns the label columns in which a blank stands for 0, as it did in the run's log.

    A run with one label, requests and behaviour has none, since a blank may mark behaviour there.
    """
    if schema.behaviour_events and schema.has_requests and not schema.outcomes:
        return []
    return [name for name in schema.conventions.blank_negatives if name]


def with_unclicked_impressions(db: Connection, table: Table, coder: Coder) -> Table:
    """Returns the table with a negative label in each impression that has none.

    The column `is_behaviour` says whether a row is an impression. Where it does not, a sign makes
    the row one, unless the run's behaviour had that sign too.
    """
    name = main_label_name(table, coder)
    schema = coder.store.schema
    table = with_blanks_as_negatives(table, blank_negative_columns(schema))
    label_column = table.column(name, "data.columns.label")
    if label_column and schema.outcomes:  # Of several labels any may be missing, as in training.
        return table
    signs = impression_signs(table, coder)
    is_behaviour = table.find(IS_BEHAVIOUR, "history")
    if not (signs or is_behaviour):
        return table

    label = label_column.text if label_column else "NULL::VARCHAR"
    stated_impression = f"NOT {is_behaviour}::BOOLEAN" if is_behaviour else "NULL::BOOLEAN"
    ambiguous = _signs_in_behaviour(table, coder, signs)
    has_clear_sign = _any_not_null([sql for sign, sql in signs.items() if sign not in ambiguous])
    if ambiguous:
        undecided = f"{label} IS NULL AND ({stated_impression}) IS NULL AND NOT {has_clear_sign}"
        has_ambiguous_sign = _any_not_null([signs[sign] for sign in ambiguous])
        _refuse_ambiguous_rows(db, table, coder, f"{undecided} AND {has_ambiguous_sign}")
    is_impression = f"coalesce({stated_impression}, {has_clear_sign})"
    negative = literal(negative_label(coder.data.label))
    return table.with_column(name, f"coalesce({label}, if({is_impression}, {negative}, NULL))")


def plain_has_sign(coder: Coder, plain: PlainTable) -> np.ndarray:
    """Returns True for each row of a small table that has a sign, or raises `NeedsReader`."""
    signs = impression_signs(plain.table, coder)
    has_sign = {}
    if "request" in signs:
        has_sign["request"] = plain.is_filled(plain.column("request"))
        if not coder.reads_request_ids:  # Nothing else would notice a placeholder.
            raise NeedsReader
    if "shown" in signs:
        has_sign["shown"] = plain.is_filled(signs["shown"])
    if any(has_sign[sign].any() for sign in _signs_in_behaviour(plain.table, coder, signs)):
        raise NeedsReader
    return np.any([np.zeros(plain.row_count, bool), *has_sign.values()], axis=0)


def _any_not_null(cells: list[str]) -> str:
    conditions = ["false", *(f"{cell} IS NOT NULL" for cell in cells)]
    return f"({' OR '.join(conditions)})"


def negative_label(rule: LabelRule) -> str:
    """Returns a text that the run's rule for labels reads as no click."""
    if rule.impression_values:
        return str(rule.impression_values[0])
    if rule.threshold is not None:
        return repr(rule.threshold - 1)
    return DEFAULT_ACTIONS[0] if rule.positive_values else "0"


def positive_label(rule: LabelRule) -> Any:
    """Returns a value that the run's rule for labels reads as a click."""
    return rule.threshold or next(iter(rule.positive_values), 1)


def _signs_in_behaviour(table: Table, coder: Coder, signs: dict[str, str]) -> set[str]:
    """Returns the signs that the run's log of behaviour had too, whether it used them or not."""
    schema = coder.store.schema
    names = {plain_name(name) for source, name, _ in schema.columns if source == "behaviour"}
    cells = {column.text for column in table.columns if plain_name(column.name) in names}
    return {sign for sign, sql in signs.items() if sign in schema.behaviour_columns or sql in cells}


def _refuse_ambiguous_rows(db: Connection, table: Table, coder: Coder, undecided: str) -> None:
    """Refuses the rows for which the SQL `undecided` holds, unless they must be behaviour.

    A row must be behaviour if no impression of the run is like it: it lacks a sign that they had,
    or it has an action while they had none.
    """
    signs = impression_signs(table, coder)
    conditions = [undecided]
    if coder.store.request_keys is not None:
        conditions.append(f"{signs.get('request', 'NULL')} IS NOT NULL")
    if coder.store.display_positions is not None:
        conditions.append(f"{signs.get('shown', 'NULL')} IS NOT NULL")
    action = table.find(coder.data.columns.action, "data.columns.action")
    if action and _only_behaviour_has_actions(coder):
        conditions.append(f"{action} IS NULL")
    query = f"SELECT count(*) FROM {table.relation} WHERE {' AND '.join(conditions)}"
    (count,) = first_row(db, query)
    if count:
        raise UserError(
            f"{table.label} has {count:,} row(s) with a request id or a position, and no label. "
            "The run's behaviour has those too, so each may be behaviour, or an impression with "
            f"no click yet. Add a column {IS_BEHAVIOUR!r} that is true for behaviour and false for "
            "an impression."
        )


def _only_behaviour_has_actions(coder: Coder) -> bool:
    """Returns whether the run's behaviour stated actions, and its examples had only stand-ins.

    A stand-in, such as "(label 0)", is the action of an event that states none.
    """
    store = coder.store
    if "action" not in store.schema.behaviour_columns:
        return False
    example_actions = store.field_values("action").take(store.sample("train"))
    stand_ins = coder.vocabularies["action"].feature_numbers(DEFAULT_ACTIONS)
    return bool(np.isin(example_actions, stand_ins).all())
