"""Reading a log's tables into one checked relation of events."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, built_in_features, declared_features
from bst_jax.data.reading import dropped, exclusions, item_lists, labels, order_lines, times
from bst_jax.data.reading.exclusions import Exclusion
from bst_jax.data.reading.kinds import with_kinds
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.requests import request_columns, start_together
from bst_jax.data.reading.sources import LogFiles
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import MISSING_SQL, Column, Table
from bst_jax.settings import DataSettings

# Columns that may be absent while their key holds their own name.
_OPTIONAL = ("category", "split", "item_history", "category_history")


@dataclass(frozen=True)
class Conventions:
    """What a log was found to mean by its cells. A history that is given later means the same."""

    item_separator: str = ""  # between the items of a cell
    marked_items: bool = False  # whether each of them ends in its label
    order_lines: bool = False
    exclusions: tuple[Exclusion, ...] = ()

    def sparing(self, column: str) -> Self:
        return replace(self, exclusions=tuple(e for e in self.exclusions if e.column != column))


@dataclass(frozen=True)
class Log:
    """What was understood of a log.

    Its rows are in the view `events`, with the columns `position` (in the file), `user_id`,
    `item_id`, `time`, `label`, one for each feature, and the `extras`.
    """

    name: str
    homes: dict[Feature, str]  # each feature's table; the category and the action too
    extras: list[str]  # of true_probability, weight, split, request, shown and the histories
    labelled: bool
    time_format: str
    dropped: dict[str, int]  # rows, by reason
    dropped_from: list[int]  # the parts of the table that hold those rows
    label_column: str = ""  # the name of the main label's column
    likely_labels: tuple[str, ...] = ()  # columns, in a log that seems to have no labels
    conventions: Conventions = Conventions()
    notes: tuple[str, ...] = ()  # on the cells that were split or filled
    shows_lists: bool = False  # as in the store's schema; known once the log is split
    has_lags: bool = False  # whether `lag` says how long after its request's start a row was logged


def expected_columns(data: DataSettings) -> list[str]:
    names = [*vars(data.columns).values(), *(feature.column for feature in declared_features(data))]
    return [name for name in (*names, *data.columns.labels) if name and isinstance(name, str)]


def read_log(
    reader: Reader,
    files: LogFiles,
    data: DataSettings,
    kinds: Mapping[str, str] | None = None,
    earlier: Conventions = Conventions(),
    known_time_format: str = "",
    earlier_tables: Mapping[str, pa.Table] = {},
    actions_elsewhere: bool = False,
) -> Log:
    """A short log may not show its `kinds` (by field), conventions and order of day and month.

    So an update gives them, and the `earlier_tables` of users and items, as a store keeps them.
    With `actions_elsewhere`, in a log of behaviour, this one may lack that column.
    """
    tables = {
        role: reader.open(source, expected_columns(data), role)
        for role, source in files.sources.items()
        if role != "behaviour"
    }
    if actions_elsewhere:
        tables["events"] = tables["events"].with_blank(data.columns.action)
    db, events = reader.db, tables["events"]
    extras = {
        role: column
        for role in ("true_probability", "weight", "split", "item_history", "category_history")
        if (column := _optional_column(events, data, role))
    }
    if files.split_column:
        extras.setdefault("split", events.require(files.split_column, "data.layout"))
    for role in {"item_history", "category_history"}.intersection(extras):
        extras[role] = events.list_sql(data.columns[role], f"data.columns.{role}", keep_gaps=True)
    homes = _locate_features(tables, data)
    data, conventions = _find_conventions(db, events, data, earlier)
    if conventions.marked_items or labels.label_column(events, data):
        extras |= request_columns(events, data)
    if conventions.marked_items and data.columns.request:  # Each cell lists one request's items.
        extras.setdefault("request", "NULL::VARCHAR")
    log = load_events(
        reader, tables, data, homes, extras, known_time_format, conventions, earlier_tables
    )
    if "weight" in extras:
        _refuse_bad_weights(db, events, data.columns.weight)
    if not conventions.marked_items:
        labels.warn_of_unmatched_values(db, events, data)
    if not log.labelled and data.columns.label:
        log = replace(log, likely_labels=labels.likely(db, events, data))
    log = replace(log, homes=with_kinds(db, homes, data, kinds or {}))
    _refuse_non_numbers(db, tables, {f: t for f, t in log.homes.items() if f not in homes})
    return log


def _find_conventions(
    db: Connection, events: Table, data: DataSettings, earlier: Conventions
) -> tuple[DataSettings, Conventions]:
    excluded = [*exclusions.placeholders(db, events, data)]
    separator, marked = earlier.item_separator, earlier.marked_items
    if not separator:
        separator, marked = item_lists.find_lists(db, events, data)
    if separator:
        events = item_lists.one_item_a_row(events, data, separator, marked)
    data = labels.settle_label(db, events, data)
    if not labels.label_column(events, data):
        excluded += exclusions.non_positives(events, data)
    return data, Conventions(separator, marked, earlier.order_lines, tuple(excluded))


def load_events(
    reader: Reader,
    tables: dict[str, Table],
    data: DataSettings,
    homes: dict[Feature, str],
    extras: dict[str, str],
    known_time_format: str = "",
    conventions: Conventions = Conventions(),
    earlier_tables: Mapping[str, pa.Table] = {},
    is_history: bool = False,
) -> Log:
    """A history is given to a run that has been trained, and may be short."""
    db, events = reader.db, tables["events"]
    notes = []
    if separator := conventions.item_separator:
        if not is_history and (split := item_lists.count_split(db, events, data, separator)):
            notes.append(
                f"Split {split:,} cell(s) of {data.columns.item!r} into an event for each item. If "
                "each cell is one id, list that column in data.literal_values."
            )
        events = item_lists.one_item_a_row(events, data, separator, conventions.marked_items)
    select = {
        f"{r}_id": events.require(data.columns[r], f"data.columns.{r}") for r in ("user", "item")
    }
    untimed = "item_history" in extras and not events.find(data.columns.timestamp, "timestamp")
    if untimed:
        time_format = "s"
        select |= {
            "time": f"CASE WHEN {select['item_id']} IS NOT NULL THEN 0::BIGINT END",
            "bad_time": "NULL::VARCHAR",
        }
    else:
        events, time_format = times.with_times(db, events, data, known_time_format, is_history)
        select |= {"time": "time", "bad_time": "CASE WHEN time IS NULL THEN time_text END"}
    select |= labels.label_columns_sql(events, data, only_first=is_history)
    if is_behaviour := extras.get("behaviour"):
        select["label"] = f"if({is_behaviour}, 0, {select['label']})::TINYINT"
        select["bad_label"] = f"if({is_behaviour}, NULL, {select['bad_label']})"
    select |= {f"{role}_text": column for role, column in extras.items()}
    select |= {"part": events.part_sql} | _columns_in("events", events, homes)
    rules: list[Exclusion] = []
    working = {"order_key": order_lines.order_sql(events)}
    for rule in conventions.exclusions:
        if rule.column in (data.columns.user, data.columns.item):  # A history may exempt more ids.
            rule = rule._replace(but=[*rule.but, *map(str, data.literal_values)])
        if column := events.column(rule.column, "data.columns"):
            working[f"excluded_{len(rules)}"] = rule.sql(column)
            rules.append(rule)
    for feature, home in homes.items() if earlier_tables else ():
        if home != "events" and (text := events.find(feature.column, feature.key)):
            working[f"own_{feature.field}"] = feature_sql(events, feature, text)
    reader.load("raw_events", events, select | working)
    labels.refuse_odd_labels(db, events, data)
    if not (is_history or conventions.order_lines):
        conventions = replace(conventions, order_lines=order_lines.has_order_lines(db))
    lacking = order_lines.count_lacking(db)
    if conventions.order_lines:
        order_lines.fill_down(db, [*select, *working])
    order_lines.fill_within_orders(db, [f"excluded_{n}" for n in range(len(rules))])
    if filled := lacking - order_lines.count_lacking(db):
        notes.append(f"Gave {filled:,} row(s) the user or the time of their order's first line.")
    kept = dropped.kept_sql(data, time_format, len(rules))
    counts, parts = dropped.count_dropped(db, kept, events, data, rules, is_history)
    if data.drop_repeats:
        further = [name for name in select if name.startswith("outcome_") or name == "action"]
        counts |= dropped.drop_repeats(db, kept, further)

    joins = ""
    for role in ("user", "item"):
        if table := tables.get(f"{role}s"):
            _load_side_table(reader, role, table, data, homes, rules)
            if earlier_tables:
                _add_lacking_ids(db, role, earlier_tables.get(f"{role}s"), working, kept)
            else:
                _require_shared_ids(db, role, table)
            joins += f" LEFT JOIN {role}s USING ({role}_id)"
    if untimed:
        db.execute("UPDATE raw_events SET time = rowid * 1000000 WHERE time IS NOT NULL")
    lags, shown = "", "NOT behaviour_text" if is_behaviour else "true"
    moved = "request" in extras and start_together(db, "raw_events", not untimed, shown)
    if moved and not untimed:
        notes.append(f"Gave {moved:,} row(s) the time of their request's first row.")
        lags = ", coalesce((SELECT lag FROM moved WHERE line = raw_events.rowid), 0) AS lag"
    db.execute(f"""CREATE VIEW events AS SELECT raw_events.rowid AS position,
        * EXCLUDE ({", ".join(working)}) {lags} FROM raw_events {joins} WHERE {kept}""")
    _refuse_non_numbers(db, tables, homes)
    label = labels.label_name(events, data)
    log = Log(events.label, homes, list(extras), bool(label), time_format, counts, parts, label)
    return replace(log, conventions=conventions, notes=tuple(notes), has_lags=bool(lags))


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
    reader: Reader,
    role: str,
    table: Table,
    data: DataSettings,
    homes: dict[Feature, str],
    rules: list[Exclusion],
) -> None:
    db, name, key = reader.db, f"{role}s", f"{role}_id"
    ids = table.require(data.columns[role], f"data.columns.{role}")
    reader.load(f"raw_{name}", table, {key: ids} | _columns_in(name, table, homes))
    placeholders = (own.sql(Column(key, key)) for own in rules if own.column == data.columns[role])
    real = " AND ".join([f"{key} IS NOT NULL", *(f"({x}) IS NOT TRUE" for x in placeholders)])
    db.execute(f"CREATE TABLE {name} AS SELECT DISTINCT * FROM raw_{name} WHERE {real}")
    if twice := first_row(db, f"SELECT {key} FROM {name} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"):
        raise UserError(
            f"{table.label} has differing rows for the {role} {twice[0]!r}. Keep one row an id."
        )


def _add_lacking_ids(
    db: Connection, role: str, earlier: pa.Table | None, loaded: Container[str], kept: str
) -> None:
    """An update's side table gets them from the earlier one, or else from their latest events."""
    name, key = f"{role}s", f"{role}_id"
    columns, lacking = db.table(name).columns, f"ANTI JOIN {name} USING ({key})"
    if earlier is not None:
        db.register(
            "earlier_table", earlier.select([c for c in earlier.column_names if c in columns])
        )
        db.execute(f"INSERT INTO {name} BY NAME FROM earlier_table {lacking}")
    latest = [f"arg_max(own_{c}, (time, line)) AS {c}" for c in columns if f"own_{c}" in loaded]
    if latest:
        db.execute(f"""INSERT INTO {name} BY NAME SELECT {key}, {", ".join(latest)}
            FROM (SELECT rowid AS line, * FROM raw_events WHERE {kept}) {lacking}
            GROUP BY {key} ORDER BY {key}""")


def _require_shared_ids(db: Connection, role: str, table: Table) -> None:
    if not first_row(db, f"SELECT 1 FROM {role}s SEMI JOIN raw_events USING ({role}_id) LIMIT 1"):
        raise UserError(
            f"{table.label} shares no {role} id with the events. Ids are compared as text "
            f"(007 is not 7); check data.{role}s_path."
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


def _refuse_non_numbers(
    db: Connection, tables: dict[str, Table], homes: dict[Feature, str]
) -> None:
    for feature, role in homes.items():
        text, table = feature.field, tables[role]
        query = f"""SELECT {text}, part FROM events WHERE try_cast({text} AS DOUBLE) IS NULL
            AND lower({text}) NOT IN {MISSING_SQL} LIMIT 1"""
        if feature.kind == "numeric" and (odd := first_row(db, query)):
            label = table.label_of(odd[1]) if role == "events" else table.label
            raise non_number(label, feature, odd[0])
