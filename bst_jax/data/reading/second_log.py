"""This module reads a second log: the file of `data.behaviour_path`, or of `data.clicks_path`.

A second log may have its own column names and time format, under the keys `data.behaviour.*` or
`data.clicks.*`. It is read like a main log, but in a database of its own, and its rows are handed
over as a Parquet file. It is then compared with the main log, since the two often come from systems
with other clocks or other ways of writing an id.

Throughout, `role` is "behaviour" or "clicks". Behaviour is events that only enter users' histories,
and are never scored. Clicks label the main log's impressions.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.reading import coarse_times, exclusions, label_checks, labels, list_rows
from bst_jax.data.reading.column_roles import ColumnRole, column_roles
from bst_jax.data.reading.conventions import PLAIN, Conventions
from bst_jax.data.reading.id_spellings import find_respelt_id
from bst_jax.data.reading.log import FeatureTables, Log, expected_columns, load_events
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.requests import request_columns
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.spelling import is_literal
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.time_formats import YEAR
from bst_jax.data.reading.times import format_time
from bst_jax.settings import DataSettings, LabelRule

# A second log can have its own name for each of these columns.
NAMED_ROLES = ("user", "item", "timestamp", "request", "action")
# This stands in for the user of a click that only names its request, so that it is not dropped.
_UNKNOWN_USER = "chr(30)"
_TIME_COLUMN_NAME = r"(?i)time|date|(\b|_)(ts|at)$"


@dataclass(frozen=True)
class SecondLog:
    """A `SecondLog` describes a log of behaviour or of clicks whose rows have been read.

    Attributes:
        name: What messages call the log.
        relation: SQL for its rows. They have `row_index`, `user_id`, `item_id`, `time`, `label`,
            the `fields`, and `request_text` if the log `has_requests`.
        fields: The main log's features that it has too, by their names in SQL, such as `action`.
        has_requests: Whether its rows name the request that caused them.
        notes: Sentences for the user.
        columns: What each of its columns was used for.
        resolution: The unit to which its times are rounded, if that is coarser than the main log's.
    """

    name: str
    relation: str
    fields: list[str]
    has_requests: bool
    notes: tuple[str, ...]
    columns: list[ColumnRole]
    resolution: coarse_times.Resolution | None = None


def read_second_log(
    reader: Reader, role: str, source: Source, data: DataSettings, main: Log, impressions: str
) -> SecondLog:
    """Reads a second log, and checks that its times and ids go with those of the main log.

    Args:
        reader: The main log's reader.
        role: "behaviour" or "clicks".
        source: The second log's files.
        data: The main log's settings.
        main: The main log.
        impressions: A relation of the main log's impressions.
    """
    db = reader.db
    file = reader.scratch / f"{role}.parquet"
    try:
        log = _convert_to_parquet(
            role, source, _second_log_settings(role, source, data), main, file
        )
    except UserError as error:
        raise UserError(_rename_keys_in_message(role, str(error))) from None
    notes = list(log.notes)
    notes += _check_period(db, role, data, log, main, impressions)
    notes += _check_ids(db, role, data, log, main, impressions)

    relation = log.relation
    resolution = coarse_times.find_resolution(db, relation, impressions)
    if resolution:
        time = coarse_times.unit_end_sql(resolution.unit, resolution.offsets)
        relation = f"(SELECT * REPLACE ({time} AS time) FROM {relation})"
        notes.append(
            f"The times of {log.name} are cut to the {resolution.name}, so its events count from "
            f"the end of their {resolution.name}."
        )
    return replace(log, relation=relation, notes=tuple(notes), resolution=resolution)


def click_label_settings(db: Connection, table: Table, data: DataSettings) -> DataSettings:
    """Returns the settings under which exactly the clicks in a table of clicks are positive.

    If the table has no column that could be a label, all of its rows are clicks, and the settings
    have no label. A table with several actions, and no rule for which is a click, is refused.
    """
    has_label_rule = data.label != LabelRule()
    candidates = [data.columns.label, data.columns.action if has_label_rule else ""]
    for name in candidates:
        if name and table.find(name, "data.columns.label"):
            return replace(data, columns=replace(data.columns, label=name))

    # Under the default label, a column with a name such as `clicked` is recognised.
    defaults = replace(data, columns=replace(data.columns, label="label"), label=LabelRule())
    defaults = label_checks.check_unstated_label(db, table, defaults)
    if labels.label_text_sql(table, defaults):
        return defaults
    _refuse_several_actions(db, table, data)
    return _without_labels(data)


def _refuse_several_actions(db: Connection, table: Table, data: DataSettings) -> None:
    """Refuses a table of clicks whose column of actions has several values, such as `hover`."""
    for column in labels.action_columns(table, data):
        rows = db.execute(f"""
            SELECT {column.text} AS word FROM {table.relation}
            WHERE word IS NOT NULL
            GROUP BY word
            ORDER BY count(*) DESC, word
            LIMIT 5""").fetchall()
        if len(rows) > 1 and not is_literal(column.name, data):
            words = ", ".join(repr(word[:40]) for (word,) in rows)
            raise UserError(
                f"{table.label} has {words} in "
                f"{column.name!r}, so some of its rows may be no clicks. Say which are, with "
                f"data.clicks.action={column.name} and data.label.positive_values=click. If all "
                f"are, list {column.name} in data.literal_values."
            )


def _second_log_settings(role: str, source: Source, data: DataSettings) -> DataSettings:
    """Returns the settings under which the second log can be read like a main log."""
    overrides = data[role]
    names = {key: overrides[key] for key in NAMED_ROLES if overrides[key]}
    data = replace(
        data,
        columns=replace(data.columns, **names, shown_items="", position="", labels=()),
        label=replace(data.label, impression_values=()),
        time_format=overrides.time_format or data.time_format,
        sheets=overrides.sheets,
        drop_repeats=data.drop_repeats or source.overlapping,
        clicks_path="",
    )
    return _without_labels(data) if role == "behaviour" else data


def _without_labels(data: DataSettings) -> DataSettings:
    """Returns the settings under which every row is a positive."""
    return replace(data, columns=replace(data.columns, label=""), label=LabelRule())


def _rename_keys_in_message(role: str, message: str) -> str:
    """Makes an error name the second log's keys: `data.columns.user` becomes `data.clicks.user`."""
    main_keys = rf"data\.(?:columns\.({'|'.join(NAMED_ROLES)})|(time_format|sheets|column_names))\b"
    message, renamed_keys = re.subn(main_keys, rf"data.{role}.\1\2", message)
    message = message.replace("data.path", f"data.{role}_path")
    message = message.replace("Check data.columns and", f"Check the names in data.{role} and")
    if renamed_keys:
        message += (
            f" Both logs need the same column names, and data.time_format applies to both logs, "
            f"unless the keys of data.{role} say otherwise."
        )
    return message


def _convert_to_parquet(
    role: str, source: Source, data: DataSettings, main: Log, file: Path
) -> SecondLog:
    """Reads the second log in a database of its own, and writes its rows to the Parquet `file`."""
    with reading(data, source.label(), file.parent) as reader:
        db = reader.db
        file_table = reader.open(source, expected_columns(data))
        if role == "clicks":
            data = click_label_settings(db, file_table, data)
        list_conventions = list_rows.find_item_lists(db, file_table, data, PLAIN)
        table = list_rows.split_item_lists(db, file_table, data, list_conventions).table
        table = labels.with_blanks_as_negatives(table, [labels.label_name(table, data)])

        request = request_columns(table, data, required=bool(data[role].request)).get("request")
        if "request" not in main.extras:
            request = None
        has_times = True
        if role == "clicks" and request:
            # The request is enough to find a click's impression, so the user and time are optional.
            has_times = _has_time_column(table, data)
            table = _with_optional_user(table, data, request)
        if not has_times:
            table = table.with_column(data.columns.timestamp, "'0'")
            data = replace(data, time_format="s", start="", end="")

        feature_tables = _shared_features(table, data, main.feature_tables)
        rules = exclusions.placeholder_exclusions(db, table, data)
        if role == "behaviour":
            rules += main.conventions.exclusions
        # This extra is not called `request`, since `load_events` would then give all rows of a
        # request one time. That is right for impressions, but these rows must keep their own times.
        extras = {"request_id": request} if request else {}
        conventions = Conventions(exclusions=tuple(rules))
        log = load_events(
            reader, {"events": table}, data, feature_tables, extras, main.time_format, conventions
        )
        fields = [feature.field for feature in feature_tables]
        _write_events(db, file, data, fields, has_times, has_requests=bool(request))

    notes = list(log.notes)
    for reason, count in log.dropped.items():
        notes.append(f"Dropped {count} row(s) with {reason} from {log.name}.")
    log = replace(log, extras=["request"] if request else [])
    return SecondLog(
        name=log.name,
        relation=f"read_parquet({literal(file)})",
        fields=fields,
        has_requests=bool(request),
        notes=tuple(notes),
        columns=column_roles(role, file_table, source, data, log),
    )


def _write_events(
    db: Connection,
    file: Path,
    data: DataSettings,
    fields: list[str],
    has_times: bool,
    has_requests: bool,
) -> None:
    """Writes the view `events` to the file, with the columns that `SecondLog` describes."""
    columns = ["row_index", f"nullif(user_id, {_UNKNOWN_USER}) AS user_id", "item_id", "label"]
    columns.append("time" if has_times else "NULL::BIGINT AS time")
    if has_requests:
        columns.append("request_id_text AS request_text")
    columns += fields
    # If the labels are words, a negative row is another action, such as `hover`, and is kept. If
    # they are numbers, a 0 says that nothing happened.
    has_happened = "true" if data.label.positive_values else "label = 1"
    rows = f"SELECT {', '.join(columns)} FROM events WHERE {has_happened}"
    db.execute(f"COPY ({rows}) TO {literal(file)}")


def _has_time_column(table: Table, data: DataSettings) -> bool:
    """Says whether a log of clicks has times. It refuses one that has them under another name."""
    key = "data.columns.timestamp"
    unused_names = [column.name for column in labels.unused_columns(table, data)]
    if data.clicks.timestamp or any(re.search(_TIME_COLUMN_NAME, name) for name in unused_names):
        table.require(data.columns.timestamp, key)
    return bool(table.find(data.columns.timestamp, key))


def _with_optional_user(table: Table, data: DataSettings, request: str) -> Table:
    """Gives _UNKNOWN_USER to each click that has no user, but has an id in the SQL `request`."""
    key = "data.columns.user"
    if data.clicks.user:
        user = table.require(data.columns.user, key)
    else:
        user = table.find(data.columns.user, key) or "NULL"
    stand_in = f"CASE WHEN {request} IS NOT NULL THEN {_UNKNOWN_USER} END"
    return table.with_column(data.columns.user, f"coalesce({user}, {stand_in})")


def _shared_features(table: Table, data: DataSettings, main: FeatureTables) -> FeatureTables:
    """Returns those features of the main log's events that the second log's table has too."""
    shared = {}
    for feature, role in main.items():
        if role != "events":
            continue
        if feature.field == "action":  # The second log may have its own name for this one.
            feature = replace(feature, column=data.columns.action)
        if table.find(feature.column, feature.key):
            shared[feature] = "events"
    return shared


def _check_period(
    db: Connection, role: str, data: DataSettings, log: SecondLog, main: Log, impressions: str
) -> list[str]:
    """Returns a note if the second log starts after the main log, or ends over a year before it.

    If it was read under a time format that the user stated for the main log, it is refused instead.
    """
    start, end = first_row(db, f"SELECT min(time), max(time) FROM {log.relation}")
    main_start, main_end = first_row(db, f"SELECT min(time), max(time) FROM {impressions}")
    if start is None or (start <= main_end and end >= main_start - YEAR):
        return []
    periods = (
        f"{log.name} runs from {format_time(start)} to {format_time(end)}, and {main.name} from "
        f"{format_time(main_start)} to {format_time(main_end)}."
    )
    if data.time_format and not data[role].time_format:
        raise UserError(
            f"{periods} data.time_format applies to both logs, unless data.{role}.time_format is "
            "set. Set that to the second log's own format."
        )
    return [f"{periods} Check data.{role}.time_format."]


def _check_ids(
    db: Connection, role: str, data: DataSettings, log: SecondLog, main: Log, impressions: str
) -> list[str]:
    """Refuses ids that the two logs spell differently, and behaviour that shares no user.

    It returns a note if the behaviour shares no item.
    """
    notes = []
    for scope in ("user", "item"):
        id_column = f"{scope}_id"
        name = data[role][scope] or data.columns[scope]
        example = None
        if not is_literal(name, data):
            example = find_respelt_id(db, id_column, log.relation, impressions)
        if example:
            second_id, main_id = example
            raise UserError(
                f"Many {scope} ids of {log.name} differ from those of {main.name} only in case, "
                f"punctuation, leading zeros or a prefix, such as {second_id!r} for {main_id!r}. "
                f"Write them alike in both logs. If they are other {scope}s, list {name} in "
                "data.literal_values."
            )

        shared_row = f"FROM {log.relation} SEMI JOIN {impressions} USING ({id_column}) LIMIT 1"
        if role == "behaviour" and not first_row(db, shared_row):
            message = (
                f"{log.name} shares no {scope} id with {main.name}. Ids are compared as text "
                "(007 is not 7); check data.behaviour_path."
            )
            if scope == "user":
                raise UserError(message)
            # Other items, such as articles beside products, still say something of the user.
            notes.append(message)
    return notes
