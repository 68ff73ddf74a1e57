"""From a log's label column to 0 and 1."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.features import declared_features
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import MISSING_SQL, Column, Table
from bst_jax.settings import DataSettings, LabelRule

logger = logging.getLogger(__name__)
_CLICKS = r"(is|has|was|did|user)?(cli?c?k(ed|s|through)?)(flag|label)?|islabel|labels"
# A 0 in one of these may mark a negative, or a detail of a positive, such as a view without a like.
_OUTCOMES = (
    r"(is|has|was|did)?((convert|purchase|like|watch|buy)(ed|d|s)?|bought|ordered|conversion)"
    r"|rating|target|y|outcome|reward|isorder|ispositive"
)
_PERHAPS_LABELS = rf".*(click|clk).*|islabel|label.*|({_CLICKS}|{_OUTCOMES})(flag|label|yn)?"
_GRADES = r"(.*(relevan(ce|t)|judge?ments?)|grade|rel|gain)(grade|label|level|score)?"
_ACTIONS = (
    r"(user)?(action|event|behaviou?r|interaction|activity|feedback|reaction)(type|name|kind)?|type"
)
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 10_000, 200


def label_column(events: Table, data: DataSettings) -> str | None:
    """SQL for the main label. Names alone tell it, so a short history is read as the log was."""
    columns = label_columns(events, _with_main_label(data))
    return columns[0].text if columns else None


def label_columns(events: Table, data: DataSettings) -> list[Column]:
    """The column of each label, the main one first. A log without labels has none."""
    if data.columns.labels:
        return [events.require_column(str(n), "data.columns.labels") for n in data.columns.labels]
    name = data.columns.label
    key = "data.columns.label"
    if name not in ("", "label") or (name and events.find(name, key)):
        return [events.require_column(name, key)]
    has_rule = data.label.threshold is not None or data.label.positive_values
    if has_rule and data.columns.action:
        return [events.require_column(data.columns.action, "data.columns.action")]
    if name and len(clicks := _named(events, data, _CLICKS)) == 1:
        return [events.require_column(clicks[0].name, key)]
    return [events.require_column(name, key)] if has_rule else []


def label_name(events: Table, data: DataSettings) -> str:
    columns = label_columns(events, _with_main_label(data))
    return columns[0].name if columns else ""


def _with_main_label(data: DataSettings) -> DataSettings:
    """A given history needs none of the further labels."""
    return replace(data, columns=replace(data.columns, labels=data.columns.labels[:1]))


def unused_columns(events: Table, data: DataSettings) -> list[Column]:
    return _named(events, data, ".*")[:_SAMPLE_COLUMNS]


def action_columns(events: Table, data: DataSettings) -> list[Column]:
    """The columns that the key or their names show to say what happened in a row."""
    pattern = f"{_ACTIONS}|{re.escape(plain_name(data.columns.action))}"
    columns = (column for column in events.columns if column.name not in events.gaps)
    return [column for column in columns if re.fullmatch(pattern, plain_name(column.name))]


def _named(events: Table, data: DataSettings, pattern: str) -> list[Column]:
    """The columns with such names that have no other role, save that of the action."""
    taken = [name for role, name in vars(data.columns).items() if role not in ("action", "labels")]
    used = {plain_name(name) for name in (*taken, *(f.column for f in declared_features(data)))}
    names = ((column, plain_name(column.name)) for column in events.columns)
    return [column for column, name in names if name not in used and re.fullmatch(pattern, name)]


def settle_label(db: Connection, events: Table, data: DataSettings) -> DataSettings:
    """For a log without a stated label: its clicks are none if no row lacks one, as with counts.

    A log whose 0s would all count as positives is refused.
    """
    unstated = data.columns.all_labels == ("label",) and data.label == LabelRule()
    if not unstated or events.find("label", "data.columns.label"):
        return data

    def has_negatives(text: str, blank: str) -> bool:
        negative = f"try_cast({text} AS DOUBLE) <= 0 OR NOT try_cast({text} AS BOOLEAN)"
        where = f"CASE WHEN {text} IS NULL THEN {blank} ELSE {negative} END"
        return bool(first_row(db, f"SELECT 1 FROM {events.relation} WHERE {where} LIMIT 1"))

    if clicks := label_column(events, data):
        if has_negatives(clicks, blank="true"):
            return data
        return replace(data, columns=replace(data.columns, label=""))
    named = _named(events, data, _PERHAPS_LABELS)
    if found := [c.name for c in _binary(db, events, named) if has_negatives(c.text, "false")]:
        raise UserError(
            f"{events.label} has no column 'label', but {' and '.join(map(repr, found[:5]))} may "
            f"be one. Set data.columns.label={found[0]} to predict it, or data.columns.label='' "
            "to count every row as a positive."
        )
    if graded := [c.name for c in _named(events, data, _GRADES) if has_negatives(c.text, "false")]:
        raise UserError(
            f"{events.label} has no column 'label', but {graded[0]!r} may hold grades, and some "
            f"are 0. Set data.columns.label={graded[0]} and data.label.threshold=1 to predict "
            "those from 1 up, or data.columns.label='' to count every row as a positive."
        )
    return data


def only_positive_or_blank(db: Connection, events: Table, data: DataSettings) -> Iterator[str]:
    """The label columns with blanks and no negative, as a left join with the clicks writes them."""

    def has_row(column: Column, condition: str) -> bool:
        rows = f"(SELECT {column.text} AS cell FROM {events.relation})"
        return bool(first_row(db, f"SELECT 1 FROM {rows} WHERE {condition} LIMIT 1"))

    for column in label_columns(events, data):
        if not has_row(column, f"{label_sql('cell', data.label)} = 0") and has_row(
            column, "cell IS NULL"
        ):
            yield column.name


def with_blanks_as_negatives(events: Table, names: Sequence[str]) -> Table:
    """The table with 0 in the blank cells of these columns, as far as it has them."""
    for name in names:
        if name and (text := events.find(name, "data.columns.label")):
            events = events.with_column(name, f"coalesce({text}, '0')")
    return events


def _binary(db: Connection, events: Table, columns: list[Column], least: int = 1) -> list[Column]:
    """Those whose first rows hold at least so many values, all of them a yes or a no."""
    values = ", ".join(f"list(DISTINCT lower({column.text}))" for column in columns)
    query = f"SELECT {values} FROM (FROM {events.relation} LIMIT {_SAMPLE_ROWS})"
    found = [{*(own or ())} - {None} for own in (first_row(db, query) if columns else ())]
    pairs = ({"0", "1"}, {"-1", "1"}, {"false", "true"}, {"no", "yes"}, {"n", "y"}, {"f", "t"})
    return [
        column
        for column, own in zip(columns, found, strict=True)
        if len(own) >= least and any(own <= pair for pair in pairs)
    ]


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
        values = ", ".join(f"lower(nfc_normalize({literal(v)}))" for v in rule.positive_values)
        numbers = ", ".join(f"try_cast({literal(v)} AS DOUBLE)" for v in rule.positive_values)
        text = f"lower(nfc_normalize({column}))"
        return f"({text} IN ({values}) OR ({number} IN ({numbers})) IS TRUE)::TINYINT"
    return f"""CASE {column} WHEN '0' THEN 0 WHEN '1' THEN 1 ELSE
        CASE WHEN {number} IN (0, 1) THEN {number} ELSE try_cast({column} AS BOOLEAN)::INT END
        END::TINYINT"""


def refuse_odd_labels(db: Connection, events: Table, data: DataSettings) -> None:
    # A row of totals has no item.
    query = """SELECT bad_label, part, bad_outcome FROM raw_events
        WHERE bad_label IS NOT NULL AND item_id IS NOT NULL LIMIT 1"""
    odd = first_row(db, query)
    if odd:
        column = data.columns.labels[odd[2]] if odd[2] else label_name(events, data)
        expected = "0 or 1" if data.label.threshold is None else "numbers"
        raise UserError(
            f"{events.label_of(odd[1])}, column {column!r}, has values such as "
            f"{odd[0][:40]!r}, which are not {expected}. Give a rule: "
            "data.label.threshold for numbers (4 makes ratings of 4 and up positive), or "
            "data.label.positive_values for words (click,buy). If it is no label, set "
            "data.columns.label=''."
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


def likely(db: Connection, events: Table, data: DataSettings) -> tuple[str, ...]:
    """The unused columns that are named like labels, or else those that hold a yes or a no."""
    unused = unused_columns(events, data)
    found = _named(events, data, _OUTCOMES) or _binary(db, events, unused, least=2)
    action = plain_name(data.columns.action)
    return tuple(column.name for column in found if plain_name(column.name) != action)
