"""Reading a log's tables into one checked relation of events."""

from dataclasses import dataclass, replace

from bst_jax.data.features import Feature, built_in_features, declared_features
from bst_jax.data.reading import dropped, labels, times
from bst_jax.data.reading.categories import pooling_categories
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.sources import LogFiles
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import MISSING_SQL, Table
from bst_jax.errors import UserError
from bst_jax.settings import DataSettings

# Columns that may be absent while their key holds their own name.
_OPTIONAL = ("category", "split", "item_history", "category_history")


@dataclass(frozen=True)
class Log:
    """What was understood of a log.

    Its rows are in the view `events`, with the columns `position` (in the file), `user_id`,
    `item_id`, `time`, `label`, one for each feature, and the `extras`.
    """

    name: str
    homes: dict[Feature, str]  # each feature's table; the category and the action too
    extras: list[str]  # of true_probability, weight, split, item_history and category_history
    labelled: bool
    time_format: str
    dropped: dict[str, int]  # rows, by reason
    dropped_from: list[int]  # the parts of the table that hold those rows
    label_column: str = ""  # the name of the main label's column
    likely_labels: tuple[str, ...] = ()  # columns, in a log that seems to have no labels


def expected_columns(data: DataSettings) -> list[str]:
    names = [*vars(data.columns).values(), *(feature.column for feature in declared_features(data))]
    return [name for name in (*names, *data.columns.labels) if name and isinstance(name, str)]


def read_log(reader: Reader, files: LogFiles, data: DataSettings) -> Log:
    tables = {
        role: reader.open(source, expected_columns(data), role)
        for role, source in files.sources.items()
    }
    events = tables["events"]
    extras = {
        role: column
        for role in ("true_probability", "weight", "split", "item_history", "category_history")
        if (column := _optional_column(events, data, role))
    }
    if files.split_column:
        extras.setdefault("split", events.require(files.split_column, "data.layout"))
    for role in {"item_history", "category_history"}.intersection(extras):
        extras[role] = events.list_sql(data.columns[role], f"data.columns.{role}", keep_gaps=True)
    log = load_events(reader, tables, data, _locate_features(tables, data), extras)
    if "weight" in extras:
        _refuse_bad_weights(reader.db, events, data.columns.weight)
    labels.warn_of_unmatched_values(reader.db, events, data)
    if not log.labelled and data.columns.label:
        log = replace(log, likely_labels=labels.likely(reader.db, events, expected_columns(data)))
    if data.reader_version == 1:
        return log
    return replace(log, homes=dict(pooling_categories(reader.db, log.homes, events.spelling)))


def load_events(
    reader: Reader,
    tables: dict[str, Table],
    data: DataSettings,
    homes: dict[Feature, str],
    extras: dict[str, str],
    known_time_format: str = "",
) -> Log:
    db, events = reader.db, tables["events"]
    select = {
        f"{r}_id": events.require(data.columns[r], f"data.columns.{r}") for r in ("user", "item")
    }
    untimed = "item_history" in extras and not events.find(data.columns.timestamp, "timestamp")
    if untimed:
        time_format = "s"
        select |= {
            "time": f"CASE WHEN {select['item_id']} IS NOT NULL THEN 0 END",
            "bad_time": "NULL::VARCHAR",
        }
    else:
        events, time_format = times.with_times(db, events, data, known_time_format)
        select |= {"time": "time", "bad_time": "CASE WHEN time IS NULL THEN time_text END"}
    label = labels.label_column(events, data)
    select |= labels.label_columns_sql(events, data, only_first=bool(known_time_format))
    select |= {f"{role}_text": column for role, column in extras.items()}
    select["part"] = events.part_sql
    reader.load("raw_events", events, select | _columns_in("events", events, homes))
    labels.refuse_odd_labels(db, events, data)
    kept = dropped.kept_sql(data, time_format)
    counts, parts = dropped.count_dropped(db, kept, events, data)
    if data.drop_repeats:
        has_action = any(f.field == "action" for f in homes)
        counts |= dropped.drop_repeats(
            db, kept, has_action, [name for name in select if name.startswith("outcome_")]
        )

    joins = ""
    for role in ("user", "item"):
        if f"{role}s" in tables:
            _load_side_table(reader, role, tables[f"{role}s"], data, homes)
            joins += f" LEFT JOIN {role}s USING ({role}_id)"
    in_file_order = "REPLACE (raw_events.rowid * 1000000 AS time)" if untimed else ""
    db.execute(f"""CREATE VIEW events AS SELECT raw_events.rowid AS position, * {in_file_order}
        FROM raw_events {joins} WHERE {kept}""")
    for feature, role in homes.items():
        if feature.kind == "numeric":
            _refuse_non_numbers(db, tables[role], feature, "part" if role == "events" else "0")
    named = next((column.name for column in events.columns if column.text == label), "")
    return Log(events.label, homes, list(extras), bool(label), time_format, counts, parts, named)


def _optional_column(events: Table, data: DataSettings, role: str) -> str | None:
    name, key = data.columns[role], f"data.columns.{role}"
    if not name:
        return None
    return events.find(name, key) if name == role in _OPTIONAL else events.require(name, key)


def _locate_features(tables: dict[str, Table], data: DataSettings) -> dict[Feature, str]:
    """Each feature with the table that holds it: its own side table, or else the events."""
    homes = {}
    for feature in built_in_features(data) + declared_features(data):
        roles = [role for role in (f"{feature.scope}s", "events") if role in tables]
        found = [role for role in roles if tables[role].find(feature.column, feature.key)]
        if found:
            homes[feature] = found[0]
        elif not feature.column == feature.field in _OPTIONAL:
            tables[roles[0]].require(feature.column, feature.key)
    return homes


def _columns_in(role: str, table: Table, homes: dict[Feature, str]) -> dict[str, str]:
    return {
        feature.field: feature_sql(table, feature, table.require(feature.column, feature.key))
        for feature, home in homes.items()
        if home == role
    }


def feature_sql(table: Table, feature: Feature, column: str) -> str:
    return table.list_sql(feature.column, feature.key) if feature.kind == "multi" else column


def _load_side_table(
    reader: Reader, role: str, table: Table, data: DataSettings, homes: dict[Feature, str]
) -> None:
    db, name, key = reader.db, f"{role}s", f"{role}_id"
    ids = table.require(data.columns[role], f"data.columns.{role}")
    reader.load(f"raw_{name}", table, {key: ids} | _columns_in(name, table, homes))
    db.execute(f"CREATE TABLE {name} AS SELECT DISTINCT * FROM raw_{name} WHERE {key} IS NOT NULL")
    if twice := first_row(db, f"SELECT {key} FROM {name} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"):
        raise UserError(
            f"{table.label} has differing rows for the {role} {twice[0]!r}. Keep one row an id."
        )
    if not first_row(db, f"SELECT 1 FROM {name} SEMI JOIN raw_events USING ({key}) LIMIT 1"):
        raise UserError(
            f"{table.label} shares no {role} id with the events. Ids are compared as text "
            f"(007 is not 7); check data.{name}_path."
        )


def _refuse_bad_weights(db: Connection, events: Table, column: str) -> None:
    valid = "try_cast(weight_text AS FLOAT) BETWEEN 0 AND 1e30"
    if odd := first_row(db, f"SELECT weight_text FROM events WHERE ({valid}) IS NOT TRUE LIMIT 1"):
        what = f"the weight {odd[0][:40]!r}" if odd[0] else "a missing weight"
        raise UserError(
            f"{events.label}, column {column!r}, has {what}. Give "
            "every row a number of at least 0, written like 2.5, or unset data.columns.weight."
        )


def non_number(label: str, feature: Feature, text: str) -> UserError:
    return UserError(
        f"{label}, column {feature.column!r}, has {text[:40]!r}, which is no number. "
        f"Write it like 1234.5, list {feature.column}={text[:40]} in data.missing_values, or "
        f"declare the column as categorical in {feature.key}."
    )


def _refuse_non_numbers(db: Connection, table: Table, feature: Feature, part: str) -> None:
    text = feature.field
    odd = first_row(
        db,
        f"""SELECT {text}, {part} FROM events
        WHERE try_cast({text} AS DOUBLE) IS NULL AND lower({text}) NOT IN {MISSING_SQL} LIMIT 1""",
    )
    if odd:
        raise non_number(table.label if part == "0" else table.label_of(odd[1]), feature, odd[0])
