"""This module loads a table with one item in each row, and makes the view `events` of it.

`load_events` is shared by the main log, the second logs, and the histories that a trained model is
given. It fills the table `raw_events`, has the neighbouring modules mend that table in place, and
returns a `Log` that describes the result. The package's docstring lists the columns.

A *second log* is a file of clicks, or of *behaviour*: events that only enter users' histories, and
are never scored. A *request* is the impressions that were shown together. An *update* trains an
earlier run's model further, on a newer log. A *role* says what a table or a column is for, such as
`users` or `weight`. A *field* is a feature's name in SQL, such as `feature_2`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, declared_features
from bst_jax.data.reading import (
    click_detection,
    click_rows,
    coarse_times,
    dropped,
    label_checks,
    labels,
    order_lines,
    requests,
    side_tables,
    strays,
    times,
)
from bst_jax.data.reading.conventions import PLAIN, Conventions
from bst_jax.data.reading.exclusions import Exclusion
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import MISSING_NUMBERS_SQL, Table
from bst_jax.settings import DataSettings

# These optional columns count microseconds from a request's start: `lag` to the row's logged time,
# and `label_lag` to its click.
TIMINGS = ("lag", "label_lag")

# For each feature, the table that holds its column: "events", "users" or "items".
FeatureTables = dict[Feature, str]


@dataclass(frozen=True)
class Log:
    """A `Log` describes a loaded log, whose rows are in the views `events` and `other_actions`.

    Attributes:
        name: What messages call the log, which is usually its path.
        feature_tables: The table that holds each feature, including the category and the action.
        extras: The optional columns that it has, such as `weight`, `request`, and `shown`, which is
            the display position.
        labelled: Whether it has labels. If not, every row is a positive.
        time_format: The format of its times, as `data.time_format` would state it.
        dropped: The number of dropped rows, by reason.
        dropped_from: The indexes of the files that hold those rows.
        label_column: The name of the main label's column.
        likely_labels: In a log that is read without labels, the columns that may be labels.
        conventions: What was inferred about how the log is written.
        notes: Sentences for the user, such as on the cells that were split or filled.
        shows_lists: Whether its training requests have at least two rows on average.
            `bst_jax.data.store` sets this, once it has split the rows.
        timings: Those of TIMINGS that its rows have.
        clicks: What became of the clicks, if they are rows of their own.
        tells_order: Whether the display positions in `shown_text`, or else the files' order of
            rows, give the order in which users saw a request's items.
        position_column: The name of the column behind `shown_text`, if that says where on the page
            users saw each row.
    """

    name: str
    feature_tables: FeatureTables
    extras: list[str]
    labelled: bool
    time_format: str
    dropped: dict[str, int]
    dropped_from: list[int]
    label_column: str = ""
    likely_labels: tuple[str, ...] = ()
    conventions: Conventions = PLAIN
    notes: tuple[str, ...] = ()
    shows_lists: bool = False
    timings: tuple[str, ...] = ()
    clicks: click_rows.ClickCounts | None = None
    tells_order: bool = True
    position_column: str = ""

    def with_notes(self, notes: Iterable[str]) -> Self:
        """Returns a copy with these notes after those that it has."""
        return replace(self, notes=(*self.notes, *notes))


# Given a log and a relation of its impressions, this adds a file of clicks to `raw_events`.
AddClicks = Callable[[Log, str], None]


def expected_columns(data: DataSettings) -> list[str]:
    """Returns every column name that the settings mention. They help to find a file's header."""
    names = list(vars(data.columns).values())
    names += [feature.column for feature in declared_features(data)]
    names += data.columns.labels
    return [name for name in names if name and isinstance(name, str)]


def load_events(
    reader: Reader,
    tables: dict[str, Table],
    data: DataSettings,
    feature_tables: FeatureTables,
    extras: dict[str, str],
    known_time_format: str = "",
    conventions: Conventions = PLAIN,
    earlier_tables: Mapping[str, pa.Table] = {},
    is_history: bool = False,
    joins_rows: bool = True,
    drop_late_strays: bool = False,
    add_clicks: AddClicks | None = None,
) -> Log:
    """Loads and checks a log's rows, and makes the views `events` and `other_actions`.

    Args:
        reader: The reader that opened the tables.
        tables: The table `events`, with one item in each row, and perhaps `users` and `items`.
        data: The settings.
        feature_tables: The features to load, each with the table that holds it.
        extras: SQL for each optional column, by role. The role `x` becomes the column `x_text`.
            A history may also have the boolean role `behaviour`, which marks such rows.
        known_time_format: The time format of the log that the model was trained on, if any.
        conventions: What is known so far about how the log is written.
        earlier_tables: In an update, the earlier run's tables `users` and `items`. They describe
            the ids that the new side tables lack. It is empty in any other run.
        is_history: Whether a trained model is given these events. They may then be too few to infer
            anything from, so the `conventions` are taken as they are.
        joins_rows: Whether to match clicks to impressions, and to date requests at their start. A
            model does both itself for the events that it observes, since it knows further rows.
        drop_late_strays: Whether to drop a few rows that lie far after the rest. This is for the
            main log, whose latest row tells the model what time it is.
        add_clicks: Adds the rows of `data.clicks_path`, once the impressions are loaded.
    """
    db = reader.db
    events = tables["events"]
    # A row that lists its user's earlier items itself, in `item_history`, needs no time.
    untimed = "item_history" in extras and not events.find(data.columns.timestamp, "timestamp")
    time_format = "s"
    if not untimed:
        events, time_format = times.with_times(
            db, events, data, known_time_format, binding=is_history
        )

    # Load the rows.
    columns = _event_columns(events, data, extras, untimed, is_history)
    columns |= _feature_columns("events", events, feature_tables)
    rules = _applicable_exclusions(events, data, conventions)
    # Only an update reads the side tables' features from the events as well.
    helper_columns = _helper_columns(events, data, rules, feature_tables if earlier_tables else {})
    reader.load("raw_events", events, columns | helper_columns)
    label_checks.refuse_unparsed_labels(db, events, data)

    # A shop may state the user and the time only on the first line of a purchase order. Such blanks
    # are filled before any row is dropped for a blank.
    filling = order_lines.fill_orders(
        db,
        [*columns, *helper_columns],
        [dropped.exclusion_column(index) for index in range(len(rules))],
        known_order_lines=conventions.order_lines,
        may_infer=not is_history,
    )
    conventions = replace(conventions, order_lines=filling.has_order_lines)
    if "request" in extras and filling.incomplete_rows:
        click_rows.fill_in_users(db)
    if "behaviour" in extras and conventions.behaviour_unit:
        # A rounded time, such as a bare date, counts from the end of its unit, as in training.
        time = coarse_times.unit_end_sql(conventions.behaviour_unit, conventions.behaviour_offsets)
        db.execute(f"UPDATE raw_events SET time = {time} WHERE behaviour_text")

    # Decide which rows count. The others stay in `raw_events`, and the views leave them out.
    is_valid = dropped.is_valid_sql(data, time_format, len(rules))
    drop_counts, drop_parts = dropped.count_dropped(db, is_valid, events, data, rules, is_history)
    if data.drop_repeats:
        compared = [name for name in columns if name.startswith("outcome_") or name == "action"]
        drop_counts |= dropped.drop_repeats(db, is_valid, compared)
    if drop_late_strays and not (data.end or untimed):
        late_strays = strays.find_late_strays(db, is_valid)
        if late_strays:
            drop_counts[strays.REASON] = late_strays.rows
            is_valid += f" AND time < {late_strays.start}"

    side_joins = _load_side_tables(
        reader, tables, data, feature_tables, rules, earlier_tables, helper_columns, is_valid
    )
    if untimed:  # The rows' order stands in for time, with a second for each row.
        db.execute("UPDATE raw_events SET time = rowid * 1000000 WHERE time IS NOT NULL")

    label_name = labels.label_name(events, data)
    log = Log(
        name=events.label,
        feature_tables=feature_tables,
        extras=list(extras),
        labelled=bool(label_name),
        time_format=time_format,
        dropped=drop_counts,
        dropped_from=drop_parts,
        label_column=label_name,
        conventions=conventions,
        notes=filling.notes,
    )
    # A click row sets a single label, and matching it to its impression can need real times. So a
    # log with several labels (`outcomes`), or without times, is taken as it is.
    if log.labelled and not (untimed or data.columns.outcomes):
        log = _join_clicks(db, events, data, log, is_valid, is_history, joins_rows, add_clicks)
    if "request" in extras and joins_rows:
        log = _align_request_times(db, data, log, untimed, is_history)
    if "label_lag" in log.timings:  # This has to wait until the requests' times are aligned.
        db.execute("UPDATE raw_events SET label_lag = greatest(click_time - time, 0)")

    _create_views(db, helper_columns, side_joins, is_valid)
    refuse_non_numbers(db, tables, feature_tables)
    return log


def feature_sql(table: Table, feature: Feature, column: str) -> str:
    """Returns SQL for a feature's text: the SQL `column` itself, or its parsed list of values."""
    if feature.kind == "multi":
        return table.list_sql(feature.column, feature.key)
    return column


def non_number_error(label: str, feature: Feature, text: str) -> UserError:
    """Returns the error for a non-numeric text in a numeric feature. `label` names its table."""
    return UserError(
        f"{label}, column {feature.column!r}, has {text[:40]!r}, which is not a number. "
        f"Write it like 1234.5, list {feature.column}={text[:40]} in data.missing_values, or "
        f"declare the column as categorical in {feature.key}."
    )


def refuse_non_numbers(
    db: Connection, tables: dict[str, Table], feature_tables: FeatureTables
) -> None:
    """Refuses a value of a numeric feature that is neither a number nor missing."""
    for feature, role in feature_tables.items():
        if feature.kind != "numeric":
            continue
        bad_row = first_row(
            db,
            f"""SELECT {feature.field}, part FROM events
            WHERE try_cast({feature.field} AS DOUBLE) IS NULL
                AND lower({feature.field}) NOT IN {MISSING_NUMBERS_SQL}
            LIMIT 1""",
        )
        if bad_row:
            text, part = bad_row
            table = tables[role]
            label = table.part_label(part) if role == "events" else table.label
            raise non_number_error(label, feature, text)


def _event_columns(
    events: Table, data: DataSettings, extras: dict[str, str], untimed: bool, is_history: bool
) -> dict[str, str]:
    """Returns SQL for each column of the view `events` that is not a feature, by name."""
    user = events.require(data.columns.user, "data.columns.user")
    item = events.require(data.columns.item, "data.columns.item")
    columns = {"user_id": user, "item_id": item}
    if untimed:
        columns["time"] = f"CASE WHEN {item} IS NOT NULL THEN 0::BIGINT END"
        columns["bad_time"] = "NULL::VARCHAR"
    else:
        columns["time"] = "time"
        columns["bad_time"] = "CASE WHEN time IS NULL THEN time_text END"
    columns |= labels.label_columns_sql(events, data, only_first=is_history)
    if is_behaviour := extras.get("behaviour"):  # Behaviour needs no label.
        columns["label"] = f"if({is_behaviour}, 0, {columns['label']})::TINYINT"
        columns["bad_label"] = f"if({is_behaviour}, NULL, {columns['bad_label']})"
    for role, text in extras.items():
        columns[f"{role}_text"] = text
    columns["part"] = events.part_sql
    return columns


def _feature_columns(role: str, table: Table, feature_tables: FeatureTables) -> dict[str, str]:
    """Returns SQL for each feature that the table of this role holds, by field."""
    return {
        feature.field: feature_sql(table, feature, table.require(feature.column, feature.key))
        for feature, feature_role in feature_tables.items()
        if feature_role == role
    }


def _applicable_exclusions(
    events: Table, data: DataSettings, conventions: Conventions
) -> list[Exclusion]:
    """Returns the rules for leaving rows out, such as refunds, whose column the table has."""
    rules = []
    for rule in conventions.exclusions:
        if rule.column in (data.columns.user, data.columns.item):
            # With a history, `data.literal_values` may name ids that it did not name in training.
            rule = rule.exempting(map(str, data.literal_values))
        if events.column(rule.column, "data.columns"):
            rules.append(rule)
    return rules


def _helper_columns(
    events: Table, data: DataSettings, rules: list[Exclusion], feature_tables: FeatureTables
) -> dict[str, str]:
    """Returns SQL for each column that `raw_events` needs and the views leave out, by name.

    The features in `feature_tables` that belong to a side table are loaded from the events too, if
    the events have their columns. In an update, they describe the ids that the side table lacks.
    """
    columns = {
        "order_key": order_lines.order_key_sql(events),
        "is_impression": click_rows.is_impression_sql(events, data),
    }
    for index, rule in enumerate(rules):
        column = events.require_column(rule.column, "data.columns")
        columns[dropped.exclusion_column(index)] = rule.sql(column)
    for feature, role in feature_tables.items():
        if role == "events":
            continue
        if text := events.find(feature.column, feature.key):
            columns[side_tables.logged_column(feature.field)] = feature_sql(events, feature, text)
    return columns


def _load_side_tables(
    reader: Reader,
    tables: dict[str, Table],
    data: DataSettings,
    feature_tables: FeatureTables,
    rules: list[Exclusion],
    earlier_tables: Mapping[str, pa.Table],
    helper_columns: dict[str, str],
    is_valid: str,
) -> str:
    """Makes the tables `users` and `items`, if the log has them, and returns SQL to join them."""
    joins = []
    for scope in ("user", "item"):
        role = f"{scope}s"
        if role not in tables:
            continue
        table = tables[role]
        features = _feature_columns(role, table, feature_tables)
        side_tables.load_side_table(reader, scope, table, data, features, rules)
        if earlier_tables:
            earlier = earlier_tables.get(role)
            side_tables.add_missing_ids(reader.db, scope, earlier, helper_columns, is_valid)
        else:
            side_tables.require_shared_ids(reader.db, scope, table)
        joins.append(f"LEFT JOIN {role} USING ({scope}_id)")
    return " ".join(joins)


def _join_clicks(
    db: Connection,
    events: Table,
    data: DataSettings,
    log: Log,
    is_valid: str,
    is_history: bool,
    joins_rows: bool,
    add_clicks: AddClicks | None,
) -> Log:
    """Labels the impressions with the clicks that are rows of their own, if there are any."""
    known_click_rows = log.conventions.click_rows
    if data.label.impression_values:
        has_click_rows = True
    elif is_history and (known_click_rows or not log.conventions.click_file):
        # A history has click rows if the training log had them. If training instead took its clicks
        # from a second file, a history may have click rows or labelled impressions, so the next
        # branch finds out which.
        has_click_rows = known_click_rows
    else:
        has_click_rows = click_detection.has_click_rows(
            db, events, data, is_valid, log.extras, known_click_rows
        )
    log = replace(log, conventions=replace(log.conventions, click_rows=has_click_rows))
    if not (has_click_rows or add_clicks):
        return log

    has_behaviour = "behaviour" in log.extras
    if has_click_rows:
        click_rows.mark_click_rows(db, has_behaviour)
    if add_clicks:
        add_clicks(log, f"(FROM raw_events WHERE {is_valid} AND is_impression)")
    has_action = any(feature.field == "action" for feature in log.feature_tables)
    db.execute("ALTER TABLE raw_events ADD COLUMN click_time BIGINT")
    counts = None
    if joins_rows:
        counts = click_rows.label_impressions(db, data, is_valid, log.extras, has_action)
    db.execute("ALTER TABLE raw_events ADD COLUMN label_lag BIGINT")
    if is_history:
        click_rows.keep_unmatched_clicks(db, has_behaviour)
    return replace(log, timings=("label_lag",), clicks=counts)


def _align_request_times(
    db: Connection, data: DataSettings, log: Log, untimed: bool, is_history: bool
) -> Log:
    """Gives all of a request's rows the time of its first row.

    Clicks and behaviour that carry a request's id, but are dated before it, get its time too. The
    request caused them, so they must not appear in the history from which it is scored.
    """
    has_behaviour = "behaviour" in log.extras
    is_shown = "is_impression AND NOT behaviour_text" if has_behaviour else "is_impression"
    moved_rows = requests.align_request_times(db, "raw_events", timed=not untimed, shown=is_shown)
    if moved_rows and not untimed:
        if not is_history:
            requests.refuse_placeholder_ids(db, log.name, data)
        # `requests.align_request_times` has left the table `moved`, with each moved row's shift.
        db.execute("ALTER TABLE raw_events ADD COLUMN lag BIGINT DEFAULT 0")
        db.execute("""
            UPDATE raw_events SET lag = moved.shift
            FROM moved WHERE raw_events.rowid = moved.row_index""")
        log = replace(log, timings=("lag", *log.timings))
        log = log.with_notes([f"Gave {moved_rows:,} row(s) the time of their request's first row."])
    if log.clicks or has_behaviour:
        impressions = f"(FROM raw_events WHERE {is_shown})"
        requests.move_behaviour_to_requests(db, "raw_events", f"NOT ({is_shown})", impressions)
    return log


def _create_views(
    db: Connection, helper_columns: Iterable[str], side_joins: str, is_valid: str
) -> None:
    """Makes the view `events` of the valid impressions, and `other_actions` of the other rows."""
    rows = f"""
        SELECT raw_events.rowid AS row_index, * EXCLUDE ({", ".join(helper_columns)})
        FROM raw_events"""
    db.execute(f"CREATE VIEW events AS {rows} {side_joins} WHERE {is_valid} AND is_impression")
    db.execute(f"CREATE VIEW other_actions AS {rows} WHERE {is_valid} AND NOT is_impression")
