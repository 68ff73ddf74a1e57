"""Adding the events of behaviour to a log that has been split."""

from bst_jax.data.reading.behaviour import stand_in_sql
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.requests import hide_from_requests
from bst_jax.data.reading.second_log import SecondLog
from bst_jax.data.reading.sql import Connection
from bst_jax.settings import DataSettings

_AFTER_EXAMPLES = 2**50  # Within an instant, behaviour comes last.
_AFTER_SECOND_LOG = 2**40


def second_log_view(db: Connection, behaviour: SecondLog) -> str:
    """Makes a view of the second log's events for `join_behaviour`, and returns its name."""
    rows = behaviour.relation
    if behaviour.has_requests:
        db.execute(f"CREATE TABLE with_requests AS FROM {rows}")
        hide_from_requests(db, "with_requests", "true", "events")
        rows = "with_requests"
    columns = ", ".join(["position, user_id, item_id, time", *behaviour.fields])
    db.execute(f"CREATE VIEW second_behaviour AS SELECT {columns} FROM {rows}")
    return "second_behaviour"


def other_actions_view(db: Connection, log: Log) -> str:
    """Makes such a view of the log's own `other_actions`, and returns its name."""
    fields = [feature.field for feature, home in log.homes.items() if home == "events"]
    columns = ", ".join(
        [f"position + {_AFTER_SECOND_LOG} AS position, user_id, item_id, time", *fields]
    )
    db.execute(f"CREATE VIEW logged_behaviour AS SELECT {columns} FROM other_actions")
    return "logged_behaviour"


def join_behaviour(db: Connection, log: Log, data: DataSettings, views: list[str]) -> None:
    """Adds the events of these views to `split_events`, whose new column `behaviour` marks them.

    They have the label 0. Up to the last training row they have its split, so that their values
    enter the vocabularies. The n-th copy of an event in a view replaces that in a later view.
    """
    db.execute("ALTER VIEW split_events RENAME TO examples")
    events = f"FROM {views[0]}"
    if views[1:]:
        event = "user_id, item_id, time"
        copy = f"row_number() OVER (PARTITION BY {event} ORDER BY position) AS copy"
        both = " UNION ALL BY NAME ".join(f"SELECT *, {copy} FROM {view}" for view in views)
        events = f"""SELECT * EXCLUDE (copy) FROM ({both})
            QUALIFY row_number() OVER (PARTITION BY {event}, copy ORDER BY position DESC) = 1"""
    if data.split.period:
        events = f"FROM ({events}) WHERE time <= (SELECT max(time) FROM examples)"
    fields = ", ".join(feature.field for feature in log.homes)
    if fields:
        events = f"({events}) UNION ALL BY NAME (SELECT {fields} FROM examples LIMIT 0)"
    for scope in ("user", "item"):
        events = _described(scope, events, log)
    by = "user_id" if data.split.by == "user" else "true"
    blanks = [
        "0::TINYINT AS label",
        *(f"-1::TINYINT AS outcome_{n}" for n in range(len(data.columns.outcomes))),
    ]
    db.execute(f"""CREATE VIEW both_logs AS SELECT *, false AS behaviour FROM examples
        UNION ALL BY NAME
        SELECT e.* REPLACE (position + {_AFTER_EXAMPLES} AS position), true AS behaviour,
            {", ".join(blanks)}, coalesce(time > last, true)::TINYINT AS split
        FROM ({events}) AS e LEFT JOIN (
            SELECT {by} AS owner, max(time) AS last FROM examples WHERE split = 0 GROUP BY ALL
        ) ON owner = {by}""")
    has_action = any(feature.field == "action" for feature in log.homes)
    filled = f"REPLACE (coalesce(action, {stand_in_sql(data)}) AS action)" if has_action else ""
    db.execute(f"CREATE VIEW split_events AS SELECT * {filled} FROM both_logs")


def _described(scope: str, events: str, log: Log) -> str:
    """SQL for these events with the features of their side table, or of their user's last example.

    An item's examples describe none of them, since serving could not tell which had come before.
    """
    key = f"{scope}_id"
    for home in dict.fromkeys(home for f, home in log.homes.items() if f.scope == scope):
        if (scope, home) == ("item", "events"):
            continue
        fields = [f.field for f, own in log.homes.items() if (f.scope, own) == (scope, home)]
        join = f"LEFT JOIN {home} AS other USING ({key})"
        if home == "events":
            latest = ", ".join(f"arg_max({field}, position) AS {field}" for field in fields)
            join = f"""ASOF LEFT JOIN (SELECT {key}, time, {latest} FROM examples GROUP BY ALL)
                AS other ON e.{key} = other.{key} AND e.time >= other.time"""
        first, second = ("e", "other") if home == "events" else ("other", "e")
        values = ", ".join(f"coalesce({first}.{f}, {second}.{f}) AS {f}" for f in fields)
        events = f"SELECT e.* REPLACE ({values}) FROM ({events}) AS e {join}"
    return events
