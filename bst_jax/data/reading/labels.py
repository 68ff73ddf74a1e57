"""From a log's label column to 0 and 1."""

import logging
import re

from bst_jax.batch import FIRST_CODE
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import MISSING_SQL, Table
from bst_jax.errors import UserError
from bst_jax.settings import DataSettings, LabelRule

logger = logging.getLogger(__name__)
_USUAL_NAMES = r"(is|has|was)?(cli?c?k|convert|purchase|like)(ed|d|s)?|conversion|rating|target|y"
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 10_000, 200


def label_column(events: Table, data: DataSettings) -> str | None:
    if data.columns.labels:
        return events.require(str(data.columns.labels[0]), "data.columns.labels")
    name, rule = data.columns.label, data.label
    has_rule = rule.threshold is not None or rule.positive_values
    if has_rule and name == "label" and data.columns.action and not events.find(name, "label"):
        return events.require(data.columns.action, "data.columns.action")
    if has_rule or name not in ("", "label"):
        return events.require(name, "data.columns.label")
    return events.find(name, "data.columns.label") if name else None


def label_columns_sql(events: Table, data: DataSettings, only_first: bool) -> dict[str, str]:
    """`label`, and the text of a label that did not parse with the number of its column.

    With several labels, `outcome_N` holds each, and −1 where it is missing. `label` is then 1 where
    the first is, and no row is dropped for lack of one.
    """
    first, outcomes = label_column(events, data), data.columns.outcomes
    if first is None:
        return {"label": "1::TINYINT", "bad_label": "NULL::VARCHAR", "bad_outcome": "0"}
    others = () if only_first else outcomes[1:]
    texts = [first, *(events.require(name, "data.columns.labels") for name in others)]
    values = [label_sql(text, data.label) for text in texts]
    odd = [
        f"WHEN {v} IS NULL AND lower({t}) NOT IN {MISSING_SQL}"
        for t, v in zip(texts, values, strict=True)
    ]
    select = {"label": values[0]}
    for name, results in (("bad_label", texts), ("bad_outcome", range(len(texts)))):
        cases = (f"{case} THEN {result}" for case, result in zip(odd, results, strict=True))
        select[name] = f"CASE {' '.join(cases)} END"
    if outcomes:
        select |= {f"outcome_{n}": f"coalesce({v}, -1)::TINYINT" for n, v in enumerate(values)}
        select["label"] = f"coalesce({values[0]}, 0)::TINYINT"
    return select


def action_sql(data: DataSettings) -> str:
    """The code of an event's action, where the label stands for it. −1 gives the unknown code."""
    return f"{'outcome_0' if data.columns.outcomes else 'label'}::INT + {FIRST_CODE}"


def label_sql(column: str, rule: LabelRule) -> str:
    """SQL that turns the label column into 0 or 1, and into NULL where the rule does not apply."""
    if rule.threshold is not None and rule.positive_values:
        raise UserError("data.label has both threshold and positive_values. Set only one.")
    number = f"nullif(try_cast({column} AS DOUBLE), 'NaN')"
    if rule.threshold is not None:
        return f"({number} >= {float(rule.threshold):.17e})::TINYINT"
    if rule.positive_values:
        values = ", ".join(f"lower({literal(value)})" for value in rule.positive_values)
        numbers = ", ".join(f"try_cast({literal(v)} AS DOUBLE)" for v in rule.positive_values)
        return f"(lower({column}) IN ({values}) OR ({number} IN ({numbers})) IS TRUE)::TINYINT"
    return f"""CASE {column} WHEN '0' THEN 0 WHEN '1' THEN 1 ELSE
        CASE WHEN {number} IN (0, 1) THEN {number} ELSE try_cast({column} AS BOOLEAN)::INT END
        END::TINYINT"""


def refuse_odd_labels(db: Connection, events: Table, data: DataSettings) -> None:
    query = (
        "SELECT bad_label, part, bad_outcome FROM raw_events WHERE bad_label IS NOT NULL LIMIT 1"
    )
    odd = first_row(db, query)
    if odd:
        column = data.columns.all_labels[odd[2]]
        expected = "0 or 1" if data.label.threshold is None else "numbers"
        raise UserError(
            f"{events.label_of(odd[1])}, column {column!r}, has values such as "
            f"{odd[0][:40]!r}, which are not {expected}. Give a rule: "
            "data.label.threshold for numbers (4 makes ratings of 4 and up positive), or "
            "data.label.positive_values for words (click,buy)."
        )


def warn_of_unmatched_values(db: Connection, events: Table, data: DataSettings) -> None:
    """A misspelt value among several would silently turn its rows into negatives."""
    values, column = data.label.positive_values, label_column(events, data)
    for value in values if column and len(values) > 1 else ():
        matches = label_sql(str(column), LabelRule(positive_values=(value,)))
        if not first_row(db, f"SELECT 1 FROM {events.relation} WHERE {matches} = 1 LIMIT 1"):
            logger.warning(
                "No row of %s has %r, of data.label.positive_values.", events.label, value
            )


def likely(db: Connection, events: Table, used: list[str]) -> tuple[str, ...]:
    """The unused columns that are named like labels, or else those that hold 0 and 1 alone."""
    unused = [c for c in events.columns if plain_name(c.name) not in map(plain_name, used)]
    if named := [c.name for c in unused if re.fullmatch(_USUAL_NAMES, plain_name(c.name))]:
        return tuple(named)
    unused = unused[:_SAMPLE_COLUMNS]
    values = ", ".join(f"list(DISTINCT {column.text})" for column in unused)
    query = f"SELECT {values} FROM (FROM {events.relation} LIMIT {_SAMPLE_ROWS})"
    found = zip(unused, first_row(db, query) if unused else (), strict=True)
    return tuple(c.name for c, own in found if {*own} - {None} in ({"0", "1"}, {"false", "true"}))
