"""This module reads the log that a model trains on, and is the entry point of the package.

`read_log` opens the files, works out the log's shape, loads the events through `log.load_events`,
checks them, and reads any second logs, which are files of clicks or of behaviour (events that only
enter histories). The package's docstring defines the terms, and lists the views that are left in
the database.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.features import built_in_features, declared_features
from bst_jax.data.reading import (
    display_positions,
    exclusions,
    label_checks,
    labels,
    list_rows,
    order_shown,
    shape_checks,
)
from bst_jax.data.reading.click_rows import CLICKS_FILE_PART
from bst_jax.data.reading.column_roles import ColumnRole, column_roles
from bst_jax.data.reading.conventions import PLAIN, Conventions
from bst_jax.data.reading.kinds import infer_kinds
from bst_jax.data.reading.list_rows import ItemRows
from bst_jax.data.reading.log import (
    FeatureTables,
    Log,
    expected_columns,
    load_events,
    refuse_non_numbers,
)
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.requests import position_column, request_columns
from bst_jax.data.reading.second_log import SecondLog, read_second_log
from bst_jax.data.reading.sources import LogFiles
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings

# A log may lack these columns, unless the user has renamed one, as in data.columns.split=fold.
_OPTIONAL_COLUMNS = ("category", "split", "item_history", "category_history")
_HISTORY_COLUMNS = ("item_history", "category_history")
_SECOND_LOGS = ("behaviour", "clicks")


@dataclass(frozen=True)
class EarlierRun:
    """`EarlierRun` is what an update takes from its earlier run, since a short log may not show it.

    An update trains an earlier run's model further, on a newer log. A run's store holds its
    prepared events, and a field is a feature's name there, such as `feature_2`.

    Attributes:
        kinds: The kind of each feature, such as `numeric`, by its field.
        conventions: The conventions of the earlier log.
        time_format: The format of the earlier log's times.
        tables: The earlier store's tables, of which `users` and `items` are read.
        behaviour_fields: The earlier store's fields, if it has any behaviour.
    """

    kinds: Mapping[str, str] = field(default_factory=dict)
    conventions: Conventions = PLAIN
    time_format: str = ""
    tables: Mapping[str, pa.Table] = field(default_factory=dict)
    behaviour_fields: Sequence[str] = ()


@dataclass(frozen=True)
class LoadedLog:
    """A `LoadedLog` is the result of `read_log`.

    Attributes:
        log: The description of the main log.
        behaviour: The log of behaviour, if there is one.
        columns: What each column of each file was used for.
    """

    log: Log
    behaviour: SecondLog | None
    columns: list[ColumnRole]


def read_log(
    reader: Reader, files: LogFiles, data: DataSettings, earlier: EarlierRun = EarlierRun()
) -> LoadedLog:
    """Reads all of a log's files, and leaves its rows in the views `events` and `other_actions`."""
    db = reader.db
    # The clicks may have come as a table in memory, and `data.clicks_path` is then empty.
    data = replace(data, clicks_path=files.clicks.label() if files.clicks else "")
    file_tables = {
        role: reader.open(source, expected_columns(data), role)
        for role, source in files.sources.items()
        if role not in _SECOND_LOGS
    }
    file_events = file_tables["events"]

    # Work out the log's shape, and which column is what.
    data, item_rows = _one_labelled_item_a_row(db, file_events, data, earlier.conventions)
    events = item_rows.table
    action = data.columns.action
    lacks_action = bool(action) and not events.find(action, "data.columns.action")
    if files.behaviour or files.clicks or "action" in earlier.behaviour_fields:
        events = events.with_blank(action)  # It is enough that a second log has the column.
    tables = file_tables | {"events": events}
    feature_tables = _locate_features(tables, data)
    extras = _extras_sql(events, files, data, item_rows)

    # A position that is learned as a bias must not be a feature as well.
    position = _find_position(db, events, file_events, data, feature_tables, "request" in extras)
    position_features = []
    if position:
        extras.setdefault("shown", events.require(position.name, "data.columns.position"))
        if data.position_bias:
            position_features = display_positions.position_features(
                list(feature_tables), position.name
            )
    for feature in position_features:
        del feature_tables[feature]

    # Load the rows.
    second_logs: list[SecondLog] = []

    def add_clicks(log: Log, impressions: str) -> None:
        assert files.clicks
        clicks = read_second_log(reader, "clicks", files.clicks, data, log, impressions)
        _append_clicks(db, clicks)
        second_logs.append(clicks)

    log = load_events(
        reader,
        tables,
        data,
        feature_tables,
        extras,
        known_time_format=earlier.time_format,
        conventions=item_rows.conventions,
        earlier_tables=earlier.tables,
        drop_late_strays=True,
        add_clicks=add_clicks if files.clicks else None,
    )
    log = replace(log, position_column=position.name if position else "")
    log = log.with_notes(display_positions.notes_on_dropped_features(position_features, data))

    # Check them.
    if "weight" in extras:
        _refuse_bad_weights(db, events, data.columns.weight)
    if not (log.conventions.marked_items or files.clicks):
        label_checks.warn_of_unmatched_values(db, events, data)
    if not log.labelled and data.columns.label:
        log = replace(log, likely_labels=label_checks.likely_label_columns(db, events, data))
    log = _infer_feature_kinds(db, tables, data, log, earlier.kinds)
    if "request" in extras:
        log = _check_order_shown(db, file_events, data, log, extras, item_rows)

    behaviour = None
    if files.behaviour:
        if "item_history" in extras:
            raise UserError(f"{log.name} has ready-made histories: unset data.behaviour_path.")
        behaviour = read_second_log(reader, "behaviour", files.behaviour, data, log, "events")
        second_logs.append(behaviour)
        log = _record_behaviour_resolution(log, behaviour)
    if lacks_action:
        _require_action_elsewhere(log, second_logs, data, earlier)

    # Collect what the user is told about the files.
    columns = []
    for role, table in file_tables.items():
        columns += column_roles(role, table, files.sources[role], data, log)
    notes = [*item_rows.notes, *log.notes]
    for second_log in second_logs:
        columns += second_log.columns
        notes += second_log.notes
    return LoadedLog(replace(log, notes=tuple(notes)), behaviour, columns)


def _one_labelled_item_a_row(
    db: Connection, events: Table, data: DataSettings, earlier: Conventions
) -> tuple[DataSettings, ItemRows]:
    """Splits the log's lists of items, and decides which column is its label.

    Returns:
        The settings, in which the label is unset if the log turns out to have none, and the table
        with one item in each row.
    """
    _refuse_conflicting_keys(data)
    events = list_rows.with_shown_items(events, data)
    if data.clicks_path:
        events = events.with_blank(data.columns.label)
    # This is looked up before the lists are split, since that gives positions even to a purchase's
    # items.
    position = position_column(events, data, required=False)
    conventions = list_rows.find_item_lists(db, events, data, earlier)
    item_rows = list_rows.split_item_lists(db, events, data, conventions)
    events = item_rows.table

    if any(data.columns.all_labels):
        lists_are_requests = (
            item_rows.has_lists_at_one_time and item_rows.conventions.lists_have_labels
        )
        if not lists_are_requests:
            shape_checks.refuse_unnamed_requests(db, events, data)
        if not labels.label_text_sql(events, data):
            shape_checks.refuse_unlabelled_impressions(db, events, data, position)
    data = label_checks.check_unstated_label(db, events, data)

    blank_negatives = [
        *earlier.blank_negatives,
        *labels.columns_with_blank_negatives(db, events, data),
    ]
    rules = exclusions.placeholder_exclusions(db, events, data)
    if not labels.label_text_sql(events, data):
        rules += exclusions.refund_exclusions(events, data)
    conventions = replace(
        item_rows.conventions,
        exclusions=tuple(rules),
        blank_negatives=tuple(dict.fromkeys(blank_negatives)),
        click_file=bool(data.clicks_path),
    )
    events = labels.with_blanks_as_negatives(events, conventions.blank_negatives)
    return data, replace(item_rows, table=events, conventions=conventions)


def _refuse_conflicting_keys(data: DataSettings) -> None:
    """Refuses clicks as rows of their own, unless the log has exactly one label and real times."""
    click_keys = {
        "data.clicks_path": data.clicks_path,
        "data.label.impression_values": data.label.impression_values,
    }
    conflicts = data.columns.labels or not data.columns.label or data.columns.item_history
    for key, value in click_keys.items():
        if value and conflicts:
            raise UserError(
                f"{key} gives each impression one label, so it cannot go with data.columns.labels, "
                f"data.columns.item_history or an empty data.columns.label. Unset {key}, or those."
            )


def _locate_features(tables: dict[str, Table], data: DataSettings) -> FeatureTables:
    """Returns the table that holds each feature: its scope's side table, or else the events."""
    feature_tables = {}
    for feature in built_in_features(data) + declared_features(data):
        candidates = [role for role in (f"{feature.scope}s", "events") if role in tables]
        holders = [role for role in candidates if tables[role].find(feature.column, feature.key)]
        may_be_absent = feature.field in _OPTIONAL_COLUMNS and feature.column == feature.field
        if holders:
            feature_tables[feature] = holders[0]
        elif not may_be_absent:
            tables[candidates[0]].require(feature.column, feature.key)  # This raises the error.
    return feature_tables


def _extras_sql(
    events: Table, files: LogFiles, data: DataSettings, item_rows: ItemRows
) -> dict[str, str]:
    """Returns SQL for each optional column that the log has, by its role."""
    extras = {}
    for role in ("true_probability", "weight", "split", *_HISTORY_COLUMNS):
        if column := _optional_column_sql(events, data, role):
            extras[role] = column
    if files.split_column:
        extras.setdefault("split", events.require(files.split_column, "data.layout"))
    for role in _HISTORY_COLUMNS:
        if role in extras:
            key = f"data.columns.{role}"
            extras[role] = events.list_sql(data.columns[role], key, keep_gaps=True)
    if not labels.label_text_sql(events, data):
        return extras  # Only a log with labels has requests.

    # Without a column of request ids, each file row that lists shown items is a request.
    has_click_rows = files.clicks or data.label.impression_values
    lists_were_shown = (
        item_rows.conventions.lists_have_labels or data.columns.shown_items or has_click_rows
    )
    default_request = ""
    if item_rows.has_lists_at_one_time and lists_were_shown:
        default_request = list_rows.LIST_ID_SQL
    return extras | request_columns(events, data, default_request=default_request)


def _optional_column_sql(events: Table, data: DataSettings, role: str) -> str | None:
    """Returns SQL for the column that `data.columns.<role>` names, if it is set and present."""
    name = data.columns[role]
    if not name:
        return None
    key = f"data.columns.{role}"
    may_be_absent = role in _OPTIONAL_COLUMNS and name == role
    return events.find(name, key) if may_be_absent else events.require(name, key)


def _find_position(
    db: Connection,
    events: Table,
    file_events: Table,
    data: DataSettings,
    feature_tables: FeatureTables,
    has_requests: bool,
) -> Column | None:
    """Returns the column of display positions, which only a log with labels can have."""
    if not labels.label_text_sql(events, data):
        return None
    # An item's index in a list is a position only if the list was shown, and is not a purchase.
    table = events if has_requests else file_events
    return display_positions.find_positions(db, table, data, list(feature_tables), has_requests)


def _append_clicks(db: Connection, clicks: SecondLog) -> None:
    """Adds the rows of a file of clicks to `raw_events`, where they await their matching."""
    db.execute(f"""
        INSERT INTO raw_events BY NAME
        SELECT * EXCLUDE (row_index), false AS is_impression, {CLICKS_FILE_PART} AS part
        FROM {clicks.relation}
        ORDER BY row_index""")


def _refuse_bad_weights(db: Connection, events: Table, column: str) -> None:
    """Refuses a weight that is missing, negative or not a number."""
    is_valid = "try_cast(weight_text AS FLOAT) BETWEEN 0 AND 1e30"
    query = f"SELECT weight_text FROM events WHERE ({is_valid}) IS NOT TRUE LIMIT 1"
    if bad_row := first_row(db, query):
        (text,) = bad_row
        problem = f"the weight {text[:40]!r}" if text else "a missing weight"
        raise UserError(
            f"{events.label}, column {column!r}, has {problem}. Give "
            "every row a number of at least 0, written like 2.5, or unset data.columns.weight."
        )


def _infer_feature_kinds(
    db: Connection,
    tables: dict[str, Table],
    data: DataSettings,
    log: Log,
    known_kinds: Mapping[str, str],
) -> Log:
    """Returns the log with a kind for each feature, and checks those that turn out numeric."""
    inferred = infer_kinds(db, log.feature_tables, data, known_kinds)
    # `load_events` has checked the features whose kind stays as it was.
    changed = {
        feature: role for feature, role in inferred.items() if feature not in log.feature_tables
    }
    refuse_non_numbers(db, tables, changed)
    return replace(log, feature_tables=inferred)


def _check_order_shown(
    db: Connection,
    file_events: Table,
    data: DataSettings,
    log: Log,
    extras: dict[str, str],
    item_rows: ItemRows,
) -> Log:
    """Returns the log with `tells_order` decided, and with a note if the order is in doubt."""
    if not data.columns.position:
        return replace(log, tells_order=False)
    doubt = order_shown.doubt_about_order(
        db, file_events, data, extras, item_rows.has_lists_at_one_time
    )
    if not doubt:
        if "shown" in extras:
            return log.with_notes(order_shown.notes_on_unreadable_positions(db))
        return log
    # Positions that start again on each page still say where on its page a row was shown.
    column = log.position_column if order_shown.repeats_positions(db) else ""
    log = replace(log, tells_order=False, position_column=column)
    return log.with_notes([f"The model is not compared with the order shown, since {doubt}."])


def _record_behaviour_resolution(log: Log, behaviour: SecondLog) -> Log:
    """Adds to the log's conventions the unit to which its behaviour's times are rounded down."""
    resolution = behaviour.resolution
    if not resolution:
        return log
    conventions = replace(
        log.conventions, behaviour_unit=resolution.unit, behaviour_offsets=resolution.offsets
    )
    return replace(log, conventions=conventions)


def _require_action_elsewhere(
    log: Log, second_logs: list[SecondLog], data: DataSettings, earlier: EarlierRun
) -> None:
    """Refuses a log without its action column, unless a second log or the earlier run has it."""
    if "action" in earlier.behaviour_fields:
        return
    if not any("action" in second_log.fields for second_log in second_logs):
        raise UserError(
            f"Neither {log.name} nor {second_logs[-1].name} has the column "
            f"{data.columns.action!r}. Set data.columns.action to a column of either, or unset it."
        )
