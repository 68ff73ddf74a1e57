"""Reading a second log, of behaviour or of clicks, which may have its own names and time format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading import coarse_times, exclusions, labels, list_rows
from bst_jax.data.reading.column_roles import ColumnRole, roles_in
from bst_jax.data.reading.conventions import PLAIN, Conventions
from bst_jax.data.reading.id_spellings import respelt
from bst_jax.data.reading.log import Log, expected_columns, load_events
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.requests import request_columns
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.spelling import is_literal
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.times import describe
from bst_jax.settings import DataSettings, LabelRule

NAMED_ROLES = ("user", "item", "timestamp", "request", "action")
_YEAR = 365 * 86_400 * 10**6
_UNKNOWN_USER = "chr(30)"  # It keeps a click that only names its request from being dropped.


@dataclass(frozen=True)
class SecondLog:
    """A second log whose rows have been read.

    They have `position`, `user_id`, `item_id`, `time`, `label`, the `fields`, and `request_text` if
    the log `has_requests`.
    """

    name: str
    relation: str  # SQL
    fields: list[str]  # of the features that it brings
    has_requests: bool
    notes: tuple[str, ...]
    columns: list[ColumnRole]
    cut: coarse_times.Cut | None = None  # the unit of its times, if that is coarse


def read_second_log(
    reader: Reader, role: str, source: Source, data: DataSettings, main: Log, impressions: str
) -> SecondLog:
    """Reads the log of `behaviour` or `clicks`, and holds it against the `main` log's rows.

    `impressions` is SQL for those rows.
    """
    file = reader.scratch / f"{role}.parquet"
    try:
        log = _write_rows(role, source, _settings_for(role, source, data), main, file)
    except UserError as error:
        raise UserError(_with_keys_of(role, str(error))) from None
    notes = [*log.notes, *_check_period(reader, role, data, log, main, impressions)]
    notes += _check_ids(reader, role, data, log, main, impressions)
    relation = log.relation
    if cut := coarse_times.find_cut(reader.db, relation, impressions):
        time = coarse_times.end_sql(cut.unit, cut.offsets)
        relation = f"(SELECT * REPLACE ({time} AS time) FROM {relation})"
        notes.append(
            f"The times of {log.name} are cut to the {cut.name}, so its events count from the end "
            f"of their {cut.name}."
        )
    return replace(log, relation=relation, notes=tuple(notes), cut=cut)


def _settings_for(role: str, source: Source, data: DataSettings) -> DataSettings:
    """The settings under which the second log is read like a first."""
    stated = data[role]
    names = {key: stated[key] for key in NAMED_ROLES if stated[key]}
    columns = replace(data.columns, **names, shown_items="", position="", labels=())
    data = replace(
        data,
        columns=columns,
        label=replace(data.label, impression_values=()),
        time_format=stated.time_format or data.time_format,
        sheets=stated.sheets,
        drop_repeats=data.drop_repeats or source.overlapping,
        clicks_path="",
    )
    return _without_labels(data) if role == "behaviour" else data


def _without_labels(data: DataSettings) -> DataSettings:
    return replace(data, columns=replace(data.columns, label=""), label=LabelRule())


def _with_keys_of(role: str, message: str) -> str:
    """An error's message, which names the second log's keys in place of the first's."""
    shared = rf"data\.(?:columns\.({'|'.join(NAMED_ROLES)})|(time_format|sheets|column_names))\b"
    message, count = re.subn(shared, rf"data.{role}.\1\2", message)
    message = message.replace("data.path", f"data.{role}_path")
    message = message.replace("Check data.columns and", f"Check the names in data.{role} and")
    if count:
        message += (
            f" Both logs need the same column names, and data.time_format applies to both logs, "
            f"unless the keys of data.{role} say otherwise."
        )
    return message


def _write_rows(role: str, source: Source, data: DataSettings, main: Log, file: Path) -> SecondLog:
    """Reads the second log in a database of its own, and writes its rows to a Parquet file."""
    with reading(data, source.label(), file.parent) as reader:
        db = reader.db
        as_written = reader.open(source, expected_columns(data))
        if role == "clicks":
            data = click_label(db, as_written, data)
        conventions = list_rows.find_item_lists(db, as_written, data, PLAIN)
        table = list_rows.one_item_a_row(db, as_written, data, conventions).table
        table = labels.with_blanks_as_negatives(table, [labels.label_name(table, data)])
        extras = request_columns(table, data, required=bool(data[role].request))
        extras = extras if "request" in main.extras else {}
        timed = role == "behaviour" or not extras or bool(_time_column(table, data))
        if role == "clicks" and extras:
            table = _with_stand_ins(table, data, extras["request"])
        if not timed:
            data = replace(data, time_format="s", start="", end="")
        homes = _features_in(table, data, main.homes)
        excluded = [*exclusions.placeholders(db, table, data)]
        if role == "behaviour":
            excluded += main.conventions.exclusions
        # Under the name `request`, the rows of each would be moved to one time, as examples are.
        ids = {"request_id": extras["request"]} if extras else {}
        conventions = Conventions(exclusions=tuple(excluded))
        log = load_events(
            reader, {"events": table}, data, homes, ids, main.time_format, conventions
        )
        fields = [feature.field for feature in homes]
        select = ["position", f"nullif(user_id, {_UNKNOWN_USER}) AS user_id", "item_id", "label"]
        select.append("time" if timed else "NULL::BIGINT AS time")
        select += ["request_id_text AS request_text"] if extras else []
        # Another word is another action, but a 0 says that nothing happened.
        happened = "true" if data.label.positive_values else "label = 1"
        rows = f"SELECT {', '.join([*select, *fields])} FROM events WHERE {happened}"
        db.execute(f"COPY ({rows}) TO {literal(file)}")
    dropped = [f"Dropped {n} row(s) with {why} from {log.name}." for why, n in log.dropped.items()]
    columns = roles_in(role, as_written, source, data, replace(log, extras=[*extras]))
    relation = f"read_parquet({literal(file)})"
    return SecondLog(log.name, relation, fields, bool(extras), (*log.notes, *dropped), columns)


def click_label(db: Connection, table: Table, data: DataSettings) -> DataSettings:
    """The settings under which a log of clicks has a label, if only some of its rows are clicks."""
    key = "data.columns.label"
    names = [data.columns.label, data.columns.action if data.label != LabelRule() else ""]
    for name in names:
        if name and table.find(name, key):
            return replace(data, columns=replace(data.columns, label=name))
    unstated = replace(data, columns=replace(data.columns, label="label"), label=LabelRule())
    unstated = labels.settle_label(db, table, unstated)
    if labels.label_column(table, unstated):
        return unstated
    for column in labels.action_columns(table, data):
        query = f"SELECT {column.text} AS word FROM {table.relation} WHERE word NOT NULL"
        words = db.execute(f"{query} GROUP BY word ORDER BY count(*) DESC, word LIMIT 5").fetchall()
        if len(words) > 1 and not is_literal(column.name, data):
            raise UserError(
                f"{table.label} has {', '.join(repr(word[:40]) for (word,) in words)} in "
                f"{column.name!r}, so some of its rows may be no clicks. Say which are, with "
                f"data.clicks.action={column.name} and data.label.positive_values=click. If all "
                f"are, list {column.name} in data.literal_values."
            )
    return _without_labels(data)


def _time_column(table: Table, data: DataSettings) -> str | None:
    """The column of a log of clicks may be absent only if no other seems to hold their times."""
    key = "data.columns.timestamp"
    unused = (column.name for column in labels.unused_columns(table, data))
    if data.clicks.timestamp or any(re.search(r"(?i)time|date|(\b|_)(ts|at)$", n) for n in unused):
        return table.require(data.columns.timestamp, key)
    return table.find(data.columns.timestamp, key)


def _with_stand_ins(table: Table, data: DataSettings, request: str) -> Table:
    """A click that names its request needs no user and no time."""
    find = table.require if data.clicks.user else table.find
    user = find(data.columns.user, "data.columns.user") or "NULL"
    stand_in = f"CASE WHEN {request} IS NOT NULL THEN {_UNKNOWN_USER} END"
    table = table.with_column(data.columns.user, f"coalesce({user}, {stand_in})")
    if not _time_column(table, data):
        table = table.with_column(data.columns.timestamp, "'0'")
    return table


def _features_in(table: Table, data: DataSettings, homes: Mapping[Feature, str]) -> dict:
    """Those features of the main log's own rows that the table has too."""
    found = {}
    for feature in (feature for feature, home in homes.items() if home == "events"):
        if feature.field == "action":
            feature = replace(feature, column=data.columns.action)
        if table.find(feature.column, feature.key):
            found[feature] = "events"
    return found


def _check_period(
    reader: Reader, role: str, data: DataSettings, log: SecondLog, main: Log, impressions: str
) -> list[str]:
    start, end = first_row(reader.db, f"SELECT min(time), max(time) FROM {log.relation}")
    first, last = first_row(reader.db, f"SELECT min(time), max(time) FROM {impressions}")
    if start is None or (start <= last and end >= first - _YEAR):
        return []
    periods = (
        f"{log.name} runs from {describe(start)} to {describe(end)}, and {main.name} from "
        f"{describe(first)} to {describe(last)}."
    )
    if data.time_format and not data[role].time_format:
        raise UserError(
            f"{periods} data.time_format applies to both logs, unless data.{role}.time_format is "
            "set. Set that to the second log's own format."
        )
    return [f"{periods} Check data.{role}.time_format."]


def _check_ids(
    reader: Reader, role: str, data: DataSettings, log: SecondLog, main: Log, impressions: str
) -> list[str]:
    db = reader.db
    notes = []
    for field in ("user", "item"):
        key = f"{field}_id"
        column = data[role][field] or data.columns[field]
        if not is_literal(column, data) and (ids := respelt(db, key, log.relation, impressions)):
            raise UserError(
                f"Many {field} ids of {log.name} differ from those of {main.name} only in case, "
                f"punctuation, leading zeros or a prefix, such as {ids[0]!r} for {ids[1]!r}. Write "
                f"them alike in both logs. If they are other {field}s, list {column} in "
                "data.literal_values."
            )
        shared = first_row(db, f"FROM {log.relation} SEMI JOIN {impressions} USING ({key}) LIMIT 1")
        if role == "behaviour" and not shared:
            message = (
                f"{log.name} shares no {field} id with {main.name}. Ids are compared as text "
                "(007 is not 7); check data.behaviour_path."
            )
            if field == "user":
                raise UserError(message)
            # Other items, such as articles beside products, still say something of the user.
            notes.append(message)
    return notes
