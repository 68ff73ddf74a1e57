"""Reading the log that a model trains on: finding its shape, loading it, and checking it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, built_in_features, declared_features
from bst_jax.data.reading import exclusions, labels, list_rows, shape_checks
from bst_jax.data.reading.click_rows import CLICKS_FILE
from bst_jax.data.reading.column_roles import ColumnRole, roles_in
from bst_jax.data.reading.conventions import PLAIN, Conventions
from bst_jax.data.reading.display_positions import (
    find_positions,
    notes_on_dropped,
    position_features,
)
from bst_jax.data.reading.kinds import with_kinds
from bst_jax.data.reading.list_rows import Unlisted
from bst_jax.data.reading.log import Log, expected_columns, load_events, refuse_non_numbers
from bst_jax.data.reading.order_shown import (
    doubt_about_order,
    repeats_positions,
    unreadable_positions,
)
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.requests import position_column, request_columns
from bst_jax.data.reading.second_log import SecondLog, read_second_log
from bst_jax.data.reading.sources import LogFiles
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

# Columns that may be absent while their key holds their own name.
_OPTIONAL = ("category", "split", "item_history", "category_history")
_SECOND_LOGS = ("behaviour", "clicks")


@dataclass(frozen=True)
class Earlier:
    """What an update knows from its earlier run, since a short log may not show it."""

    kinds: Mapping[str, str] = field(default_factory=dict)  # of the features, by field
    conventions: Conventions = PLAIN
    time_format: str = ""
    tables: Mapping[str, pa.Table] = field(default_factory=dict)  # as a store keeps them
    behaviour_fields: Sequence[str] = ()


@dataclass(frozen=True)
class Reading:
    """A log that has been read, with its behaviour and the roles of all its files' columns."""

    log: Log
    behaviour: SecondLog | None
    columns: list[ColumnRole]


def read_log(
    reader: Reader, files: LogFiles, data: DataSettings, earlier: Earlier = Earlier()
) -> Reading:
    """Reads all of a log's files. The rows are then in the views that `Log` describes."""
    db = reader.db
    # The clicks may have come as a table in memory, for which the key is empty.
    data = replace(data, clicks_path=files.clicks.label() if files.clicks else "")
    as_written = {
        role: reader.open(source, expected_columns(data), role)
        for role, source in files.sources.items()
        if role not in _SECOND_LOGS
    }
    data, unlisted = _one_labelled_item_a_row(db, as_written["events"], data, earlier.conventions)
    events = unlisted.table
    lacks_action = bool(data.columns.action) and not events.find(
        data.columns.action, "data.columns.action"
    )
    if files.behaviour or files.clicks or "action" in earlier.behaviour_fields:
        events = events.with_blank(data.columns.action)
    tables = as_written | {"events": events}
    homes = _locate_features(tables, data)
    extras = _extras(events, files, data, unlisted)
    positions = None
    if labels.label_column(events, data):
        # The order in a list is a position only if the list is a request, and no basket.
        has_requests = "request" in extras
        table = events if has_requests else as_written["events"]
        positions = find_positions(db, table, data, [*homes], has_requests)
    if positions:
        extras.setdefault("shown", events.require(positions.name, "data.columns.position"))
    dropped = (
        position_features([*homes], positions.name) if positions and data.position_bias else []
    )
    homes = {feature: home for feature, home in homes.items() if feature not in dropped}

    second_logs: list[SecondLog] = []

    def add_clicks(log: Log, impressions: str) -> None:
        assert files.clicks
        clicks = read_second_log(reader, "clicks", files.clicks, data, log, impressions)
        db.execute(f"""INSERT INTO raw_events BY NAME
            SELECT * EXCLUDE (position), false AS is_impression, {CLICKS_FILE} AS part
            FROM {clicks.relation} ORDER BY position""")
        second_logs.append(clicks)

    log = load_events(
        reader,
        tables,
        data,
        homes,
        extras,
        earlier.time_format,
        unlisted.conventions,
        earlier.tables,
        sets_clock=True,
        add_clicks=add_clicks if files.clicks else None,
    )
    log = replace(
        log,
        position_column=positions.name if positions else "",
        notes=(*log.notes, *notes_on_dropped(dropped, data)),
    )
    if "weight" in extras:
        _refuse_bad_weights(db, events, data.columns.weight)
    if not (log.conventions.marked_items or files.clicks):
        labels.warn_of_unmatched_values(db, events, data)
    if not log.labelled and data.columns.label:
        log = replace(log, likely_labels=labels.likely(db, events, data))
    log = replace(log, homes=with_kinds(db, homes, data, earlier.kinds))
    refuse_non_numbers(db, tables, {f: t for f, t in log.homes.items() if f not in homes})
    if "request" in extras:
        log = _with_order_checked(db, as_written["events"], data, log, extras, unlisted)

    behaviour = None
    if files.behaviour:
        if "item_history" in extras:
            raise UserError(f"{log.name} has ready-made histories: unset data.behaviour_path.")
        behaviour = read_second_log(reader, "behaviour", files.behaviour, data, log, "events")
        second_logs.append(behaviour)
        if cut := behaviour.cut:
            conventions = replace(
                log.conventions, behaviour_unit=cut.unit, behaviour_offsets=cut.offsets
            )
            log = replace(log, conventions=conventions)
    brought = [*earlier.behaviour_fields, *(f for second in second_logs for f in second.fields)]
    if lacks_action and "action" not in brought:
        raise UserError(
            f"Neither {log.name} nor {second_logs[-1].name} has the column "
            f"{data.columns.action!r}. Set data.columns.action to a column of either, or unset it."
        )
    columns = [
        column
        for role, table in as_written.items()
        for column in roles_in(role, table, files.sources[role], data, log)
    ]
    columns += [column for second in second_logs for column in second.columns]
    notes = (*unlisted.notes, *log.notes, *(n for second in second_logs for n in second.notes))
    return Reading(replace(log, notes=notes), behaviour, columns)


def _one_labelled_item_a_row(
    db: Connection, events: Table, data: DataSettings, earlier: Conventions
) -> tuple[DataSettings, Unlisted]:
    """The settings with the label settled, and the events with their lists split."""
    _refuse_conflicting_keys(data)
    events = list_rows.with_shown_items(events, data)
    if data.clicks_path:
        events = events.with_blank(data.columns.label)
    position = position_column(events, data, required=False)  # before a basket's list gives one
    conventions = list_rows.find_item_lists(db, events, data, earlier)
    unlisted = list_rows.one_item_a_row(db, events, data, conventions)
    events = unlisted.table
    if any(data.columns.all_labels):
        if not (unlisted.has_lists_at_one_time and unlisted.conventions.lists_have_labels):
            shape_checks.refuse_unnamed_requests(db, events, data)
        if not labels.label_column(events, data):
            shape_checks.refuse_unlabelled_impressions(db, events, data, position)
    data = labels.settle_label(db, events, data)
    blank = tuple(
        dict.fromkeys([*earlier.blank_negatives, *labels.only_positive_or_blank(db, events, data)])
    )
    excluded = [*exclusions.placeholders(db, events, data)]
    if not labels.label_column(events, data):
        excluded += exclusions.non_positives(events, data)
    conventions = replace(
        unlisted.conventions,
        exclusions=tuple(excluded),
        blank_negatives=blank,
        click_file=bool(data.clicks_path),
    )
    events = labels.with_blanks_as_negatives(events, blank)
    return data, replace(unlisted, table=events, conventions=conventions)


def _refuse_conflicting_keys(data: DataSettings) -> None:
    stated = {
        "data.clicks_path": data.clicks_path,
        "data.label.impression_values": data.label.impression_values,
    }
    for key in (key for key, value in stated.items() if value):
        if data.columns.labels or not data.columns.label or data.columns.item_history:
            raise UserError(
                f"{key} gives each impression one label, so it cannot go with data.columns.labels, "
                f"data.columns.item_history or an empty data.columns.label. Unset {key}, or those."
            )


def _extras(
    events: Table, files: LogFiles, data: DataSettings, unlisted: Unlisted
) -> dict[str, str]:
    """SQL for the columns that `Log.extras` names."""
    extras = {
        role: column
        for role in ("true_probability", "weight", "split", "item_history", "category_history")
        if (column := _optional_column(events, data, role))
    }
    if files.split_column:
        extras.setdefault("split", events.require(files.split_column, "data.layout"))
    for role in {"item_history", "category_history"}.intersection(extras):
        extras[role] = events.list_sql(data.columns[role], f"data.columns.{role}", keep_gaps=True)
    if not labels.label_column(events, data):
        return extras
    has_click_rows = files.clicks or data.label.impression_values
    is_shown = unlisted.conventions.lists_have_labels or data.columns.shown_items or has_click_rows
    each_row = list_rows.ROW_NUMBER_SQL if unlisted.has_lists_at_one_time and is_shown else ""
    return extras | request_columns(events, data, otherwise=each_row)


def _with_order_checked(
    db: Connection,
    as_written: Table,
    data: DataSettings,
    log: Log,
    extras: dict[str, str],
    unlisted: Unlisted,
) -> Log:
    if not data.columns.position:
        return replace(log, tells_order=False)
    doubt = doubt_about_order(db, as_written, data, extras, unlisted.has_lists_at_one_time)
    if not doubt:
        notes = unreadable_positions(db) if "shown" in extras else []
        return replace(log, notes=(*log.notes, *notes))
    note = f"The model is not compared with the order shown, since {doubt}."
    # Positions that start again on each page still say where on its page a row was shown.
    column = log.position_column if repeats_positions(db) else ""
    return replace(log, tells_order=False, position_column=column, notes=(*log.notes, note))


def _optional_column(events: Table, data: DataSettings, role: str) -> str | None:
    name, key = data.columns[role], f"data.columns.{role}"
    if not name:
        return None
    may_be_absent = role in _OPTIONAL and name == role
    return events.find(name, key) if may_be_absent else events.require(name, key)


def _locate_features(tables: dict[str, Table], data: DataSettings) -> dict[Feature, str]:
    """Each feature with the table that holds it: its own side table, or else the events."""
    homes = {}
    for feature in built_in_features(data) + declared_features(data):
        roles = [role for role in (f"{feature.scope}s", "events") if role in tables]
        found = [role for role in roles if tables[role].find(feature.column, feature.key)]
        if found:
            homes[feature] = found[0]
        elif not (feature.field in _OPTIONAL and feature.column == feature.field):
            tables[roles[0]].require(feature.column, feature.key)
    return homes


def _refuse_bad_weights(db: Connection, events: Table, column: str) -> None:
    valid = "try_cast(weight_text AS FLOAT) BETWEEN 0 AND 1e30"
    if odd := first_row(db, f"SELECT weight_text FROM events WHERE ({valid}) IS NOT TRUE LIMIT 1"):
        what = f"the weight {odd[0][:40]!r}" if odd[0] else "a missing weight"
        raise UserError(
            f"{events.label}, column {column!r}, has {what}. Give "
            "every row a number of at least 0, written like 2.5, or unset data.columns.weight."
        )
