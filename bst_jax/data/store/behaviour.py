"""This module adds behaviour to a log whose examples have been split.

*Examples* are the events that are trained or scored on. *Behaviour* is an event that only enters
its user's history. It comes from up to three sources: a second log (`data.behaviour_path`), the
main log's rows that are neither impressions nor their clicks (`other_actions`), and the store of an
earlier run whose training this run continues (an *update*). `find_behaviour` makes a DuckDB view of
each, and `join_behaviour` merges them into `split_events`.

In the SQL here, `row_index` is a row's number in its file.
"""

from typing import NamedTuple

from bst_jax.data.reading.behaviour import default_action_sql
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.requests import move_behaviour_to_requests
from bst_jax.data.reading.second_log import SecondLog
from bst_jax.data.reading.sql import Connection
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

# A user's events with one timestamp are sorted by `row_index`. Adding these offsets to it puts the
# examples first, then the second log's events, and then the main log's other actions.
_AFTER_EXAMPLES = 2**50
_AFTER_SECOND_LOG = 2**40


class BehaviourSources(NamedTuple):
    """These are the sources of a log's behaviour."""

    views: list[str]  # the names of their views; it is empty for a log without behaviour
    columns: list[str]  # as in `Schema.behaviour_columns`


def find_behaviour(
    db: Connection,
    log: Log,
    second_log: SecondLog | None,
    parent: EventStore | None,
    takes_other_actions: bool,
) -> BehaviourSources:
    """Makes a view of each source of behaviour that the log has.

    Args:
        db: The database into which the log was read.
        log: The main log.
        second_log: The log of behaviour, if one was given.
        parent: In an update, the earlier run's store, after `load_earlier_events` has loaded it.
        takes_other_actions: Whether the main log's other actions are kept, or else left out.
    """
    views = []
    columns = set(parent.schema.behaviour_columns) if parent else set()
    if second_log:
        views.append(_create_second_log_view(db, second_log))
        columns.update(second_log.fields)
        if second_log.has_requests:
            columns.add("request")
    if takes_other_actions and log.clicks and log.clicks.behaviour:
        fields = [
            feature.field for feature, table in log.feature_tables.items() if table == "events"
        ]
        views.append(_create_other_actions_view(db, fields))
        columns.update(fields)
    if parent and parent.schema.behaviour_events:
        views.append("earlier_behaviour")
    return BehaviourSources(views, sorted(columns))


def _create_second_log_view(db: Connection, second_log: SecondLog) -> str:
    """Makes a view of the second log's events, and returns its name."""
    relation = second_log.relation
    if second_log.has_requests:
        db.execute(f"CREATE TABLE with_requests AS FROM {relation}")
        move_behaviour_to_requests(db, "with_requests", "true", "events")
        relation = "with_requests"
    columns = ", ".join(["row_index, user_id, item_id, time", *second_log.fields])
    db.execute(f"CREATE VIEW second_behaviour AS SELECT {columns} FROM {relation}")
    return "second_behaviour"


def _create_other_actions_view(db: Connection, fields: list[str]) -> str:
    """Makes a view of the main log's `other_actions` with these fields, and returns its name."""
    row_index = f"row_index + {_AFTER_SECOND_LOG} AS row_index"
    columns = ", ".join([row_index, "user_id, item_id, time", *fields])
    db.execute(f"CREATE VIEW logged_behaviour AS SELECT {columns} FROM other_actions")
    return "logged_behaviour"


def join_behaviour(db: Connection, log: Log, data: DataSettings, views: list[str]) -> None:
    """Adds the events of these views to `split_events`, whose new column `behaviour` marks them.

    They get the label 0. Up to the time of the last training example they get the training split,
    so that their values enter the vocabularies. Later ones get the validation split.
    """
    db.execute("ALTER VIEW split_events RENAME TO examples")
    events = _merged_views_sql(views)
    if data.split.period:  # This setting has dropped the latest examples.
        events = f"FROM ({events}) WHERE time <= (SELECT max(time) FROM examples)"
    fields = ", ".join(feature.field for feature in log.feature_tables)
    if fields:  # This adds no row, but a column of nulls for each field that the behaviour lacks.
        events = f"({events}) UNION ALL BY NAME (SELECT {fields} FROM examples LIMIT 0)"
    for scope in ("user", "item"):
        events = _with_features_sql(events, scope, log)

    # With a split by user, training ends at another time for each user.
    group = "user_id" if data.split.by == "user" else "true"
    training_ends = f"""SELECT {group} AS training_group, max(time) AS training_end
        FROM examples WHERE split = 0 GROUP BY ALL"""
    labels = ["0::TINYINT AS label"]
    labels += [f"-1::TINYINT AS outcome_{number}" for number in range(len(data.columns.outcomes))]
    db.execute(f"""CREATE VIEW both_logs AS
        SELECT *, false AS behaviour FROM examples
        UNION ALL BY NAME
        SELECT e.* REPLACE (row_index + {_AFTER_EXAMPLES} AS row_index), true AS behaviour,
            {", ".join(labels)}, coalesce(time > training_end, true)::TINYINT AS split
        FROM ({events}) AS e LEFT JOIN ({training_ends}) ON training_group = {group}""")

    columns = "*"
    if any(feature.field == "action" for feature in log.feature_tables):
        columns = f"* REPLACE (coalesce(action, {default_action_sql(data)}) AS action)"
    db.execute(f"CREATE VIEW split_events AS SELECT {columns} FROM both_logs")


def _merged_views_sql(views: list[str]) -> str:
    """Returns SQL for the events of all these views. An event in several of them counts once.

    An event may truly happen twice, so its copies in each view are numbered. Of the n-th copies,
    the one with the highest `row_index` is kept. The earlier run's rows have negative ones, so
    the new log's copy replaces theirs.
    """
    if len(views) == 1:
        return f"FROM {views[0]}"
    event = "user_id, item_id, time"
    copy = f"row_number() OVER (PARTITION BY {event} ORDER BY row_index) AS copy"
    all_copies = " UNION ALL BY NAME ".join(f"SELECT *, {copy} FROM {view}" for view in views)
    return f"""SELECT * EXCLUDE (copy) FROM ({all_copies})
        QUALIFY row_number() OVER (PARTITION BY {event}, copy ORDER BY row_index DESC) = 1"""


def _with_features_sql(events: str, scope: str, log: Log) -> str:
    """Returns SQL for these events, with the features of their user or of their item filled in.

    A feature of a side table comes from that table. A user's feature that is a column of the main
    log comes from their latest example so far, unless the event has a value itself. An item's
    feature is not filled in from its examples, since serving could not tell which of them had come
    before.
    """
    key = f"{scope}_id"
    fields_by_table: dict[str, list[str]] = {}
    for feature, table in log.feature_tables.items():
        if feature.scope == scope:
            fields_by_table.setdefault(table, []).append(feature.field)

    for table, fields in fields_by_table.items():
        if table != "events":
            join = f"LEFT JOIN {table} AS other USING ({key})"
            values = [f"coalesce(other.{field}, e.{field}) AS {field}" for field in fields]
        elif scope == "user":
            latest = ", ".join(f"arg_max({field}, row_index) AS {field}" for field in fields)
            join = f"""ASOF LEFT JOIN (SELECT {key}, time, {latest} FROM examples GROUP BY ALL)
                AS other ON e.{key} = other.{key} AND e.time >= other.time"""
            values = [f"coalesce(e.{field}, other.{field}) AS {field}" for field in fields]
        else:
            continue
        events = f"SELECT e.* REPLACE ({', '.join(values)}) FROM ({events}) AS e {join}"
    return events
