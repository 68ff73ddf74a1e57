"""Reading a log's tables into one checked relation of events."""

from dataclasses import dataclass

from ml_collections import ConfigDict

from bst_jax.data import times
from bst_jax.data.features import Feature, declared_features
from bst_jax.data.layouts import LogFiles
from bst_jax.data.sql import Connection, first_row, literal
from bst_jax.data.tables import Table, open_table, refuse_unread_lines
from bst_jax.errors import UserError

_MISSING_NUMBERS = "('na', 'n/a', 'nan', 'null', 'none', '\\n', '-')"


@dataclass(frozen=True)
class Log:
    """What was understood of a log.

    Its rows are in the view `events`, with the columns `position` (in the file), `user_id`,
    `item_id`, `time`, `label`, `truth`, and one for each feature.
    """

    name: str
    features: list[Feature]  # the category and the action too, where the log has them
    labelled: bool
    has_truth: bool
    time_format: str
    dropped: dict[str, int]  # rows, by reason


def read_log(db: Connection, files: LogFiles, data: ConfigDict) -> Log:
    columns = data.columns
    expected = [*columns.values(), *(feature.column for feature in declared_features(data))]
    tables = {
        role: open_table(db, source, data.encoding, [name for name in expected if name])
        for role, source in files.sources.items()
    }
    events = tables["events"]
    select = {
        "user_id": events.require(columns.user, "data.columns.user"),
        "item_id": events.require(columns.item, "data.columns.item"),
    }
    time = events.require(columns.timestamp, "data.columns.timestamp")
    where = f"{events.label}, column {columns.timestamp!r},"
    time_format = data.time_format or times.detect_format(db, events.relation, time, where)
    label = _label_column(events, data)
    truth = columns.true_probability
    if truth:
        truth = events.require(truth, "data.columns.true_probability")
    select |= {
        "time": times.parse_sql(time, time_format),
        "label": _label_rule(label, data.label) if label else "1::TINYINT",
        "truth": f"try_cast({truth or 'NULL'} AS FLOAT)",
    }
    # The text of what did not parse is kept for the messages.
    select["bad_time"] = f"CASE WHEN {select['time']} IS NULL THEN {time} END"
    select["bad_label"] = f"CASE WHEN {select['label']} IS NULL THEN {label or time} END"

    homes = _locate_features(tables, data)
    _load(db, "raw_events", events, select | _columns_in("events", events, homes))
    joins = ""
    for role, id_role in (("users", "user"), ("items", "item")):
        if role in tables:
            _load_side_table(db, role, tables[role], id_role, data, homes)
            joins += f" LEFT JOIN {role} USING ({id_role}_id)"
    complete = "user_id IS NOT NULL AND item_id IS NOT NULL AND time + label IS NOT NULL"
    db.execute(f"""CREATE VIEW events AS
        SELECT raw_events.rowid AS position, * FROM raw_events {joins} WHERE {complete}""")

    _refuse_odd_labels(db, events, columns.label)
    dropped = _count_dropped(db, events, data)
    for feature, role in homes.items():
        if feature.kind == "numeric":
            _refuse_non_numbers(db, tables[role], feature)
    return Log(events.label, list(homes), bool(label), bool(truth), time_format, dropped)


def _label_column(events: Table, data: ConfigDict) -> str | None:
    name, rule = data.columns.label, data.label
    has_rule = rule.threshold is not None or rule.positive_values
    if has_rule or name not in ("", "label"):
        return events.require(name, "data.columns.label")
    return events.find(name, "data.columns.label") if name else None


def _label_rule(column: str, rule: ConfigDict) -> str:
    if rule.threshold is not None and rule.positive_values:
        raise UserError("data.label has both threshold and positive_values. Set only one.")
    number = f"nullif(try_cast({column} AS DOUBLE), 'NaN')"
    if rule.threshold is not None:
        return f"({number} >= {float(rule.threshold):.17e})::TINYINT"
    if rule.positive_values:
        values = ", ".join(f"lower({literal(value)})" for value in rule.positive_values)
        return f"(lower({column}) IN ({values}))::TINYINT"
    return f"""CASE WHEN {number} IN (0, 1) THEN {number}::TINYINT
        ELSE try_cast({column} AS BOOLEAN)::TINYINT END"""


def _locate_features(tables: dict[str, Table], data: ConfigDict) -> dict[Feature, str]:
    """Each feature with the table that holds it: its own side table, or else the events."""
    columns = data.columns
    built_in = [
        Feature("category", columns.category, "item", "data.columns.category", in_token=True),
        Feature("action", columns.action, "context", "data.columns.action", in_token=True),
    ]
    homes = {}
    for feature in [f for f in built_in if f.column] + declared_features(data):
        roles = [role for role in (f"{feature.scope}s", "events") if role in tables]
        found = [role for role in roles if tables[role].find(feature.column, feature.key)]
        if found:
            homes[feature] = found[0]
        elif (feature.field, feature.column) != ("category", "category"):
            tables[roles[0]].require(feature.column, feature.key)
    return homes


def _columns_in(role: str, table: Table, homes: dict[Feature, str]) -> dict[str, str]:
    return {f.field: table.require(f.column, f.key) for f, home in homes.items() if home == role}


def _load(db: Connection, name: str, table: Table, select: dict[str, str]) -> None:
    columns = ", ".join(f"{sql} AS {alias}" for alias, sql in select.items())
    db.execute(f"CREATE TABLE {name} AS SELECT {columns} FROM {table.relation}")
    refuse_unread_lines(db)


def _load_side_table(
    db: Connection,
    role: str,
    table: Table,
    id_role: str,
    data: ConfigDict,
    homes: dict[Feature, str],
) -> None:
    key = f"{id_role}_id"
    ids = table.require(data.columns[id_role], f"data.columns.{id_role}")
    _load(db, f"raw_{role}", table, {key: ids} | _columns_in(role, table, homes))
    db.execute(f"CREATE TABLE {role} AS SELECT DISTINCT * FROM raw_{role} WHERE {key} IS NOT NULL")
    if twice := first_row(db, f"SELECT {key} FROM {role} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"):
        raise UserError(
            f"{table.label} has differing rows for the {id_role} {twice[0]!r}. Keep one row an id."
        )
    if not first_row(db, f"SELECT 1 FROM {role} SEMI JOIN raw_events USING ({key}) LIMIT 1"):
        raise UserError(
            f"{table.label} shares no {id_role} id with the events. Ids are compared as text "
            f"(007 is not 7); check data.{role}_path."
        )


def _refuse_odd_labels(db: Connection, events: Table, column: str) -> None:
    odd = first_row(db, "SELECT bad_label FROM raw_events WHERE bad_label IS NOT NULL LIMIT 1")
    if odd:
        raise UserError(
            f"{events.label}, column {column!r}, has values such as {odd[0][:40]!r}, which are not "
            "0 or 1. Give a rule: data.label.threshold for numbers (4 makes ratings of 4 and up "
            "positive), or data.label.positive_values for words (click,buy)."
        )


def _count_dropped(db: Connection, events: Table, data: ConfigDict) -> dict[str, int]:
    counts = db.execute("""
        SELECT CASE WHEN coalesce(user_id, item_id, bad_time) IS NULL AND time IS NULL THEN 'blank'
            WHEN user_id IS NULL THEN 'no user' WHEN item_id IS NULL THEN 'no item'
            WHEN time IS NULL THEN 'no valid time' WHEN label IS NULL THEN 'no label'
            ELSE 'kept' END AS reason, count(*), min(bad_time)
        FROM raw_events GROUP BY reason ORDER BY reason""").fetchall()
    rows = sum(count for reason, count, _ in counts if reason != "blank")
    if not rows:
        raise UserError(f"{events.label} has no rows. Set data.path to a log with events.")
    bad = [row for row in counts if row[0] not in ("blank", "kept")]
    summary = ", ".join(
        f"{count:,} with {reason}" + (f" (such as {text[:40]!r})" if text else "")
        for reason, count, text in bad
    )
    lost = sum(count for _, count, _ in bad)
    if lost > data.max_bad_fraction * rows or lost == rows:
        raise UserError(
            f"{events.label}: of {rows:,} rows, there are {summary}. Check data.columns and "
            "data.time_format, or raise data.max_bad_fraction to drop such rows."
        )
    return {reason: count for reason, count, _ in bad}


def _refuse_non_numbers(db: Connection, table: Table, feature: Feature) -> None:
    odd = first_row(
        db,
        f"""SELECT {feature.field} FROM events WHERE try_cast({feature.field} AS DOUBLE) IS NULL
        AND lower({feature.field}) NOT IN {_MISSING_NUMBERS} LIMIT 1""",
    )
    if odd:
        raise UserError(
            f"{table.label}, column {feature.column!r}, has {odd[0][:40]!r}, which is no number. "
            f"Write it like 1234.5, or declare the column as categorical in {feature.key}."
        )
