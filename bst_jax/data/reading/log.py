"""Loading a log's tables into one checked relation of events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, declared_features
from bst_jax.data.reading import (
    click_rows,
    coarse_times,
    dropped,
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
from bst_jax.data.reading.tables import MISSING_SQL, Table
from bst_jax.settings import DataSettings

# The microseconds from a request's start to a row's own time, and to its click.
TIMINGS = ("lag", "label_lag")


@dataclass(frozen=True)
class Log:
    """What was understood of a log.

    Its rows are in the view `events`, with the columns `position` (in the file), `user_id`,
    `item_id`, `time`, `label`, one for each feature, the `extras` and the `timings`. Clicks that
    label no impression, and other actions among the impressions, are in the view `other_actions`.
    """

    name: str
    homes: dict[Feature, str]  # each feature's table; the category and the action too
    extras: list[str]  # the optional columns that it has, such as weight, request and shown
    labelled: bool
    time_format: str
    dropped: dict[str, int]  # rows, by reason
    dropped_from: list[int]  # the parts of the table that hold those rows
    label_column: str = ""  # the name of the main label's column
    likely_labels: tuple[str, ...] = ()  # columns, in a log that seems to have no labels
    conventions: Conventions = PLAIN
    notes: tuple[str, ...] = ()  # on the cells that were split or filled
    shows_lists: bool = False  # as in the store's schema; known once the log is split
    timings: tuple[str, ...] = ()  # those of TIMINGS that its rows have
    clicks: click_rows.ClickCounts | None = None  # if they are rows of their own
    tells_order: bool = True  # whether `shown`, or else `position`, is the order that users saw
    position_column: str = ""  # the name of `shown`, if that is where users saw each row


# Given a log and SQL for its impressions, it adds the rows of a file of clicks to `raw_events`.
AddClicks = Callable[[Log, str], None]


def expected_columns(data: DataSettings) -> list[str]:
    names = [*vars(data.columns).values(), *(feature.column for feature in declared_features(data))]
    return [name for name in (*names, *data.columns.labels) if name and isinstance(name, str)]


def load_events(
    reader: Reader,
    tables: dict[str, Table],
    data: DataSettings,
    homes: dict[Feature, str],
    extras: dict[str, str],
    known_time_format: str = "",
    conventions: Conventions = PLAIN,
    earlier_tables: Mapping[str, pa.Table] = {},
    is_history: bool = False,
    sets_clock: bool = False,
    add_clicks: AddClicks | None = None,
) -> Log:
    """Makes the view `events` of a table that has one item a row.

    With `is_history`, a trained model is given or observes the table, which may be short.
    The log that `sets_clock` is the one whose latest row says what time it is.
    """
    db = reader.db
    events = tables["events"]
    untimed = "item_history" in extras and not events.find(data.columns.timestamp, "timestamp")
    time_format = "s"
    if not untimed:
        events, time_format = times.with_times(db, events, data, known_time_format, is_history)
    select = _event_columns(events, data, extras, untimed, is_history)
    select |= _feature_columns("events", events, homes)
    rules = _exclusions_in(events, data, conventions)
    working = _working_columns(events, data, rules, homes if earlier_tables else {})
    reader.load("raw_events", events, select | working)
    labels.refuse_odd_labels(db, events, data)

    if not (is_history or conventions.order_lines):
        conventions = replace(conventions, order_lines=order_lines.has_order_lines(db))
    notes = _fill_orders(db, conventions, [*select, *working], len(rules))
    if "request" in extras and order_lines.count_lacking(db):
        click_rows.fill_in_users(db)
    if "behaviour" in extras and conventions.behaviour_unit:
        time = coarse_times.end_sql(conventions.behaviour_unit, conventions.behaviour_offsets)
        db.execute(f"UPDATE raw_events SET time = {time} WHERE behaviour_text")
    kept = dropped.kept_sql(data, time_format, len(rules))
    counts, parts = dropped.count_dropped(db, kept, events, data, rules, is_history)
    if data.drop_repeats:
        further = [name for name in select if name.startswith("outcome_") or name == "action"]
        counts |= dropped.drop_repeats(db, kept, further)
    if sets_clock and not (data.end or untimed) and (late := strays.late_strays(db, kept)):
        first_stray, counts[strays.REASON] = late
        kept += f" AND time < {first_stray}"

    joins = ""
    for role in ("user", "item"):
        if table := tables.get(f"{role}s"):
            features = _feature_columns(f"{role}s", table, homes)
            side_tables.load_side_table(reader, role, table, data, features, rules)
            if earlier_tables:
                side_tables.add_lacking_ids(db, role, earlier_tables.get(f"{role}s"), working, kept)
            else:
                side_tables.require_shared_ids(db, role, table)
            joins += f" LEFT JOIN {role}s USING ({role}_id)"
    if untimed:
        db.execute("UPDATE raw_events SET time = rowid * 1000000 WHERE time IS NOT NULL")

    label = labels.label_name(events, data)
    log = Log(events.label, homes, list(extras), bool(label), time_format, counts, parts, label)
    log = replace(log, conventions=conventions, notes=notes)
    if log.labelled and not (untimed or data.columns.outcomes):
        log = _join_clicks(db, events, data, log, kept, is_history, add_clicks)
    if "request" in extras:
        log = _start_requests_together(db, data, log, untimed, is_history)
    if "label_lag" in log.timings:
        db.execute("UPDATE raw_events SET label_lag = greatest(click_time - time, 0)")
    rows = f"SELECT raw_events.rowid AS position, * EXCLUDE ({', '.join(working)}) FROM raw_events"
    db.execute(f"CREATE VIEW events AS {rows} {joins} WHERE {kept} AND is_impression")
    db.execute(f"CREATE VIEW other_actions AS {rows} WHERE {kept} AND NOT is_impression")
    refuse_non_numbers(db, tables, homes)
    return log


def _event_columns(
    events: Table, data: DataSettings, extras: dict[str, str], untimed: bool, is_history: bool
) -> dict[str, str]:
    """SQL for the columns of `events`, other than the features."""
    select = {
        f"{r}_id": events.require(data.columns[r], f"data.columns.{r}") for r in ("user", "item")
    }
    if untimed:
        select["time"] = f"CASE WHEN {select['item_id']} IS NOT NULL THEN 0::BIGINT END"
        select["bad_time"] = "NULL::VARCHAR"
    else:
        select |= {"time": "time", "bad_time": "CASE WHEN time IS NULL THEN time_text END"}
    select |= labels.label_columns_sql(events, data, only_first=is_history)
    if is_behaviour := extras.get("behaviour"):
        select["label"] = f"if({is_behaviour}, 0, {select['label']})::TINYINT"
        select["bad_label"] = f"if({is_behaviour}, NULL, {select['bad_label']})"
    select |= {f"{role}_text": column for role, column in extras.items()}
    return select | {"part": events.part_sql}


def _exclusions_in(events: Table, data: DataSettings, conventions: Conventions) -> list[Exclusion]:
    """Those of the exclusions whose column the table has."""
    rules = []
    for rule in conventions.exclusions:
        if rule.column in (data.columns.user, data.columns.item):  # A history may exempt more ids.
            rule = rule._replace(but=[*rule.but, *map(str, data.literal_values)])
        if events.column(rule.column, "data.columns"):
            rules.append(rule)
    return rules


def _working_columns(
    events: Table, data: DataSettings, rules: list[Exclusion], homes: dict[Feature, str]
) -> dict[str, str]:
    """SQL for the columns that `raw_events` needs, and that `events` leaves out.

    In an update, ids that a side table lacks take the features among `homes` from their events.
    """
    working = {"order_key": order_lines.order_sql(events)}
    working["is_impression"] = click_rows.is_impression_sql(events, data)
    for number, rule in enumerate(rules):
        working[f"excluded_{number}"] = rule.sql(events.require_column(rule.column, "data.columns"))
    for feature, home in homes.items():
        if home != "events" and (text := events.find(feature.column, feature.key)):
            working[f"own_{feature.field}"] = feature_sql(events, feature, text)
    return working


def _fill_orders(
    db: Connection, conventions: Conventions, columns: list[str], exclusions: int
) -> tuple[str, ...]:
    """Gives an order's further lines what only its first line has, and returns a note on that."""
    lacking = order_lines.count_lacking(db)
    if conventions.order_lines:
        order_lines.fill_down(db, columns)
    order_lines.fill_within_orders(db, [f"excluded_{n}" for n in range(exclusions)])
    if filled := lacking - order_lines.count_lacking(db):
        return (f"Gave {filled:,} row(s) the user or the time of their order's first line.",)
    return ()


def _join_clicks(
    db: Connection,
    events: Table,
    data: DataSettings,
    log: Log,
    kept: str,
    is_history: bool,
    add_clicks: AddClicks | None,
) -> Log:
    """Lets the clicks that are rows of their own label their impressions, if there are any."""
    known = log.conventions.click_rows
    if data.label.impression_values:
        in_log = True
    elif is_history and (known or not log.conventions.click_file):
        in_log = known
    else:
        in_log = click_rows.has_click_rows(db, events, data, kept, log.extras, known)
    log = replace(log, conventions=replace(log.conventions, click_rows=in_log))
    if not (in_log or add_clicks):
        return log
    if in_log:
        examples = "NOT behaviour_text" if "behaviour" in log.extras else "true"
        db.execute(
            f"UPDATE raw_events SET is_impression = is_impression AND label = 0 AND {examples}"
        )
    if add_clicks:
        add_clicks(log, f"(FROM raw_events WHERE {kept} AND is_impression)")
    has_action = any(feature.field == "action" for feature in log.homes)
    counts = click_rows.label_impressions(db, data, kept, log.extras, has_action)
    db.execute("ALTER TABLE raw_events ADD COLUMN label_lag BIGINT")
    log = replace(log, timings=("label_lag",))
    if is_history:
        click_rows.keep_lone_clicks(db, "behaviour" in log.extras)
    return replace(log, clicks=counts)


def _start_requests_together(
    db: Connection, data: DataSettings, log: Log, untimed: bool, is_history: bool
) -> Log:
    """Gives a request's rows one time, and hides from it the behaviour that carries its id."""
    shown = "is_impression AND NOT behaviour_text" if "behaviour" in log.extras else "is_impression"
    moved = requests.start_together(db, "raw_events", not untimed, shown)
    if moved and not untimed:
        if not is_history:
            requests.refuse_shared_id(db, log.name, data)
        db.execute("ALTER TABLE raw_events ADD COLUMN lag BIGINT DEFAULT 0")
        db.execute(
            "UPDATE raw_events SET lag = moved.shift FROM moved WHERE raw_events.rowid = line"
        )
        note = f"Gave {moved:,} row(s) the time of their request's first row."
        log = replace(log, notes=(*log.notes, note), timings=("lag", *log.timings))
    if log.clicks or "behaviour" in log.extras:
        requests.hide_from_requests(
            db, "raw_events", f"NOT ({shown})", f"(FROM raw_events WHERE {shown})"
        )
    return log


def _feature_columns(role: str, table: Table, homes: dict[Feature, str]) -> dict[str, str]:
    return {
        feature.field: feature_sql(table, feature, table.require(feature.column, feature.key))
        for feature, home in homes.items()
        if home == role
    }


def feature_sql(table: Table, feature: Feature, column: str) -> str:
    return table.list_sql(feature.column, feature.key) if feature.kind == "multi" else column


def non_number(label: str, feature: Feature, text: str) -> UserError:
    return UserError(
        f"{label}, column {feature.column!r}, has {text[:40]!r}, which is no number. "
        f"Write it like 1234.5, list {feature.column}={text[:40]} in data.missing_values, or "
        f"declare the column as categorical in {feature.key}."
    )


def refuse_non_numbers(db: Connection, tables: dict[str, Table], homes: dict[Feature, str]) -> None:
    for feature, role in homes.items():
        text, table = feature.field, tables[role]
        query = f"""SELECT {text}, part FROM events WHERE try_cast({text} AS DOUBLE) IS NULL
            AND lower({text}) NOT IN {MISSING_SQL} LIMIT 1"""
        if feature.kind == "numeric" and (odd := first_row(db, query)):
            label = table.label_of(odd[1]) if role == "events" else table.label
            raise non_number(label, feature, odd[0])
