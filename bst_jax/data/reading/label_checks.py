"""This module checks that a log's label is what the user meant.

The worst misreading is silent: if the label column is overlooked, every row counts as a positive,
and the run still finishes. So a log is refused if it has no label, but has a column that looks like
one. `labels` finds and parses the label itself.
"""

import logging
from dataclasses import replace

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings, LabelRule

logger = logging.getLogger(__name__)

# These patterns match plain names, which have no case and no separators, such as `isorder`.
# A 0 in one of these may mark a negative, or a detail of a positive, such as a view without a like.
_OUTCOME_NAMES = (
    r"(is|has|was|did)?((convert|purchase|like|watch|buy)(ed|d|s)?|bought|ordered|conversion)"
    r"|rating|target|y|outcome|reward|isorder|ispositive"
)
_POSSIBLE_LABEL_NAMES = (
    rf".*(click|clk).*|islabel|label.*|({labels.CLICK_NAMES}|{_OUTCOME_NAMES})(flag|label|yn)?"
)
_GRADE_NAMES = r"(.*(relevan(ce|t)|judge?ments?)|grade|rel|gain)(grade|label|level|score)?"
_NO_YES_PAIRS = ({"0", "1"}, {"-1", "1"}, {"false", "true"}, {"no", "yes"}, {"n", "y"}, {"f", "t"})
_SAMPLE_ROWS = 10_000


def check_unstated_label(db: Connection, events: Table, data: DataSettings) -> DataSettings:
    """Checks a log that has no column `label`, and for which the user has named no other.

    A column with a name such as `clicks` is then the label, unless every row has a click. In that
    case it is a count, and the returned settings have no label. Without such a column, the log is
    refused if another one seems to mark some rows as negative.
    """
    is_unstated = data.columns.all_labels == ("label",) and data.label == LabelRule()
    if not is_unstated or events.find("label", "data.columns.label"):
        return data
    if clicks := labels.label_text_sql(events, data):
        if _has_negatives(db, events, clicks, blank_is_negative=True):
            return data
        return replace(data, columns=replace(data.columns, label=""))

    candidates = labels.unused_columns_named(events, data, _POSSIBLE_LABEL_NAMES)
    candidates = _binary_columns(db, events, candidates, min_values=1)
    names = [column.name for column in candidates if _has_negatives(db, events, column.text)]
    if names:
        raise UserError(
            f"{events.label} has no column 'label', but {' and '.join(map(repr, names[:5]))} may "
            f"be one. Set data.columns.label={names[0]} to predict it, or data.columns.label='' "
            "to count every row as a positive."
        )
    for column in labels.unused_columns_named(events, data, _GRADE_NAMES):
        if _has_negatives(db, events, column.text):
            raise UserError(
                f"{events.label} has no column 'label', but {column.name!r} may hold grades, and "
                f"some are 0. Set data.columns.label={column.name} and data.label.threshold=1 to "
                "predict those from 1 up, or data.columns.label='' to count every row as a "
                "positive."
            )
    return data


def refuse_unparsed_labels(db: Connection, events: Table, data: DataSettings) -> None:
    """Refuses a label in `raw_events` that the rule cannot read, such as 5 with no threshold."""
    # A row without an item may be a row of totals, and is dropped anyway.
    bad_row = first_row(
        db,
        """SELECT bad_label, part, bad_outcome FROM raw_events
        WHERE bad_label IS NOT NULL AND item_id IS NOT NULL LIMIT 1""",
    )
    if not bad_row:
        return
    text, part, label_index = bad_row
    column = data.columns.labels[label_index] if label_index else labels.label_name(events, data)
    expected = "0 or 1" if data.label.threshold is None else "numbers"
    raise UserError(
        f"{events.part_label(part)}, column {column!r}, has values such as "
        f"{text[:40]!r}, which are not {expected}. Give a rule: "
        "data.label.threshold for numbers (4 makes ratings of 4 and up positive), or "
        "data.label.positive_values for words (click,buy). If it is not a label, set "
        "data.columns.label=''."
    )


def warn_of_unmatched_values(db: Connection, events: Table, data: DataSettings) -> None:
    """Warns of each of several `data.label.positive_values` that no row has.

    A misspelt value among several would silently turn its rows into negatives. A single misspelt
    value leaves no positive at all, which is refused later.
    """
    column = labels.label_text_sql(events, data)
    if not column or len(data.label.positive_values) < 2:
        return
    for value in data.label.positive_values:
        label = labels.label_sql(column, LabelRule(positive_values=(value,)))
        if not first_row(db, f"SELECT 1 FROM {events.relation} WHERE {label} = 1 LIMIT 1"):
            logger.warning(
                "No row of %s has %r, of data.label.positive_values.", events.label, value
            )


def likely_label_columns(db: Connection, events: Table, data: DataSettings) -> tuple[str, ...]:
    """Returns the unused columns that the user may have meant as the label, for a warning.

    They are those named like an outcome, such as `rating`, or else those that hold a yes or a no.
    """
    columns = labels.unused_columns_named(events, data, _OUTCOME_NAMES)
    if not columns:
        columns = _binary_columns(db, events, labels.unused_columns(events, data), min_values=2)
    action = plain_name(data.columns.action)
    return tuple(column.name for column in columns if plain_name(column.name) != action)


def _has_negatives(
    db: Connection, events: Table, text: str, blank_is_negative: bool = False
) -> bool:
    """Says whether the SQL `text` is ever a number of at most 0, or a word such as `false`."""
    is_negative = f"""CASE WHEN {text} IS NULL THEN {blank_is_negative}
        ELSE try_cast({text} AS DOUBLE) <= 0 OR NOT try_cast({text} AS BOOLEAN) END"""
    return bool(first_row(db, f"SELECT 1 FROM {events.relation} WHERE {is_negative} LIMIT 1"))


def _binary_columns(
    db: Connection, events: Table, columns: list[Column], min_values: int
) -> list[Column]:
    """Returns the columns whose first rows hold only a yes or a no.

    With `min_values` of 2 both must occur, and with 1 either is enough.
    """
    if not columns:
        return []
    distinct_values = ", ".join(f"list(DISTINCT lower({column.text}))" for column in columns)
    query = f"SELECT {distinct_values} FROM (FROM {events.relation} LIMIT {_SAMPLE_ROWS})"
    binary = []
    for column, cells in zip(columns, first_row(db, query), strict=True):
        values = set(cells or ()) - {None}
        if len(values) >= min_values and any(values <= pair for pair in _NO_YES_PAIRS):
            binary.append(column)
    return binary
