"""This module finds a log's label columns, and gives the SQL that turns their cells into 0 and 1.

The label is the column that `data.columns.label` names, or the several that `data.columns.labels`
does. The first of those is the *main label*. The rule in `data.label` says which cells are
positive: numbers that reach a threshold, listed words such as `buy`, or by default 1 and `true`.
A log without a label has only positive rows. `label_checks` refuses the doubtful cases.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.features import declared_features
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import MISSING_NUMBERS_SQL, Column, Table
from bst_jax.settings import DataSettings, LabelRule

# These patterns match plain names, which have no case and no separators, such as `isclick`.
# A column with one of these names is the label of a log that has no column `label`.
CLICK_NAMES = r"(is|has|was|did|user)?(cli?c?k(ed|s|through)?)(flag|label)?|islabel|labels"
_ACTION_NAMES = (
    r"(user)?(action|event|behaviou?r|interaction|activity|feedback|reaction)(type|name|kind)?|type"
)
_MAX_UNUSED_COLUMNS = 200


def label_columns(events: Table, data: DataSettings) -> list[Column]:
    """Returns the column of each label, the main one first. A log without labels has none.

    Only the columns' names decide this, so a short history is read as the run's log was.
    """
    if data.columns.labels:
        key = "data.columns.labels"
        return [events.require_column(str(name), key) for name in data.columns.labels]

    name = data.columns.label
    key = "data.columns.label"
    is_stated = name not in ("", "label")
    if is_stated or (name and events.find(name, key)):
        return [events.require_column(name, key)]

    # The log has no column `label`. A rule, such as positive_values=buy, applies to the action.
    has_rule = data.label.threshold is not None or data.label.positive_values
    if has_rule and data.columns.action:
        return [events.require_column(data.columns.action, "data.columns.action")]
    if name:
        click_columns = unused_columns_named(events, data, CLICK_NAMES)
        if len(click_columns) == 1:
            return [events.require_column(click_columns[0].name, key)]
    if has_rule:
        return [events.require_column(name, key)]  # A rule needs a column, so this is an error.
    return []


def label_text_sql(events: Table, data: DataSettings) -> str | None:
    """Returns SQL for the text of the main label, or None if the log has no label."""
    column = _main_label(events, data)
    return column.text if column else None


def label_name(events: Table, data: DataSettings) -> str:
    """Returns the name of the main label's column, or '' if the log has no label."""
    column = _main_label(events, data)
    return column.name if column else ""


def _main_label(events: Table, data: DataSettings) -> Column | None:
    """Returns the main label's column. A history to score may lack the other labels."""
    if len(data.columns.labels) > 1:
        data = replace(data, columns=replace(data.columns, labels=data.columns.labels[:1]))
    columns = label_columns(events, data)
    return columns[0] if columns else None


def unused_columns(events: Table, data: DataSettings) -> list[Column]:
    """Returns the first columns that the config does not name, one of which may be a label."""
    return unused_columns_named(events, data, ".*")[:_MAX_UNUSED_COLUMNS]


def unused_columns_named(events: Table, data: DataSettings, pattern: str) -> list[Column]:
    """Returns the columns whose plain names match the pattern, and that have no role.

    The action does not count as a role here, since one column can be both action and label.
    """
    names = [name for role, name in vars(data.columns).items() if role not in ("action", "labels")]
    names += [feature.column for feature in declared_features(data)]
    used_names = {plain_name(name) for name in names}
    unused = [column for column in events.columns if plain_name(column.name) not in used_names]
    return [column for column in unused if re.fullmatch(pattern, plain_name(column.name))]


def action_columns(events: Table, data: DataSettings) -> list[Column]:
    """Returns the columns that say what happened in a row: the action, and any named like one."""
    pattern = f"{_ACTION_NAMES}|{re.escape(plain_name(data.columns.action))}"
    return [
        column
        for column in events.columns
        if column.name not in events.incomplete_columns
        and re.fullmatch(pattern, plain_name(column.name))
    ]


def columns_with_blank_negatives(db: Connection, events: Table, data: DataSettings) -> list[str]:
    """Returns the names of the label columns that have blanks, but no negative.

    A left join of impressions with their clicks writes such a column, and a blank there means 0.
    """

    def has_cell(column: Column, condition: str) -> bool:
        cells = f"(SELECT {column.text} AS cell FROM {events.relation})"
        return bool(first_row(db, f"SELECT 1 FROM {cells} WHERE {condition} LIMIT 1"))

    names = []
    for column in label_columns(events, data):
        has_negative = has_cell(column, f"{label_sql('cell', data.label)} = 0")
        if not has_negative and has_cell(column, "cell IS NULL"):
            names.append(column.name)
    return names


def with_blanks_as_negatives(events: Table, names: Sequence[str]) -> Table:
    """Returns the table with 0 in the blank cells of these columns, where it has them."""
    for name in names:
        text = events.find(name, "data.columns.label") if name else None
        if text:
            events = events.with_column(name, f"coalesce({text}, '0')")
    return events


def label_sql(column: str, rule: LabelRule) -> str:
    """Returns SQL that turns the SQL `column` into 0 or 1, or NULL if the rule cannot read it."""
    if rule.threshold is not None and rule.positive_values:
        raise UserError("data.label has both threshold and positive_values. Set only one.")
    number = f"nullif(try_cast({column} AS DOUBLE), 'NaN')"
    if rule.threshold is not None:
        return f"({number} >= {float(rule.threshold):.17e})::TINYINT"

    if rule.positive_values:
        # A cell is positive if it equals a value as text in any case, or else as a number.
        values = [literal(value) for value in rule.positive_values]
        as_texts = ", ".join(f"lower(nfc_normalize({value}))" for value in values)
        as_numbers = ", ".join(f"try_cast({value} AS DOUBLE)" for value in values)
        text = f"lower(nfc_normalize({column}))"
        return f"({text} IN ({as_texts}) OR ({number} IN ({as_numbers})) IS TRUE)::TINYINT"

    # The first two cases only save time. The last reads words such as `true` and `no`.
    return f"""CASE {column}
        WHEN '0' THEN 0
        WHEN '1' THEN 1
        ELSE CASE WHEN {number} IN (0, 1) THEN {number} ELSE try_cast({column} AS BOOLEAN)::INT END
        END::TINYINT"""


def label_columns_sql(events: Table, data: DataSettings, only_first: bool) -> dict[str, str]:
    """Returns SQL for the columns of `raw_events` that come from the labels, by name.

    `label` is 0, 1, or NULL where it is missing. `bad_label` is the text of a label that did not
    parse, and `bad_outcome` is the index of that label's column.

    With several labels, `outcome_N` holds each, and is −1 where it is missing. `label` is then 1
    where the main label is 1, and otherwise 0, so that no row is dropped for lack of one. With
    `only_first`, only the main label is read.
    """
    main_label = label_text_sql(events, data)
    if main_label is None:
        return {"label": "1::TINYINT", "bad_label": "NULL::VARCHAR", "bad_outcome": "0"}
    texts = [main_label]
    if not only_first:
        texts += [events.require(name, "data.columns.labels") for name in data.columns.outcomes[1:]]
    values = [label_sql(text, data.label) for text in texts]

    bad_label_cases = []
    bad_outcome_cases = []
    for index, (text, value) in enumerate(zip(texts, values, strict=True)):
        is_unparsed = f"{value} IS NULL AND lower({text}) NOT IN {MISSING_NUMBERS_SQL}"
        bad_label_cases.append(f"WHEN {is_unparsed} THEN {text}")
        bad_outcome_cases.append(f"WHEN {is_unparsed} THEN {index}")
    columns = {
        "label": values[0],
        "bad_label": f"CASE {' '.join(bad_label_cases)} END",
        # With one label the index is always 0, which spares parsing every cell once more.
        "bad_outcome": f"CASE {' '.join(bad_outcome_cases)} END" if len(texts) > 1 else "0",
    }
    if data.columns.outcomes:
        columns["label"] = f"coalesce({values[0]}, 0)::TINYINT"
        for index, value in enumerate(values):
            columns[f"outcome_{index}"] = f"coalesce({value}, -1)::TINYINT"
    return columns


def action_sql(data: DataSettings) -> str:
    """Returns SQL for the code of an event's action, in a log whose label serves as the action.

    A code is a row of an embedding table. A missing label is −1, which gives the code for an
    unknown value.
    """
    label = "outcome_0" if data.columns.outcomes else "label"
    return f"{label}::INT + {FIRST_CODE}"
