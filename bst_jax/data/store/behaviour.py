"""Adding the events of behaviour to a log that has been split."""

from dataclasses import replace
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.reading.behaviour import read_behaviour, stand_in_sql
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.times import describe
from bst_jax.settings import DataSettings

_DAY = 86_400 * 10**6
_YEAR = 365 * _DAY
_AFTER_EXAMPLES = 2**50  # Within an instant, behaviour comes last.


def load_behaviour(reader: Reader, source: Source, data: DataSettings, log: Log) -> Log:
    """Makes the view `own_behaviour`. Its `notes` tell all that a user should know of it."""
    db, file = reader.db, Path(reader.scratch, "behaviour.parquet")
    try:
        found, events = read_behaviour(source, data, log, file), f"read_parquet({literal(file)})"
    except UserError as error:
        raise UserError(str(error).replace("data.path", "data.behaviour_path")) from None
    notes = [
        f"Dropped {n} row(s) with {why} from {found.name}." for why, n in found.dropped.items()
    ]
    span = f"SELECT min(time), max(time), bool_and(time % {_DAY} = 0) FROM "
    (start, end, dated), (first, last, all_dated) = (
        first_row(db, span + own) for own in (events, "events")
    )
    if dated and not all_dated:
        events = f"(SELECT * REPLACE (time + {_DAY - 1} AS time) FROM {events})"
        notes.append(f"{found.name} has only dates, so its events count from the end of their day.")
    if start > last or end < first - _YEAR:
        notes.append(
            f"{found.name} runs from {describe(start)} to {describe(end)}, and {log.name} from "
            f"{describe(first)} to {describe(last)}. Check data.time_format."
        )
    db.execute(f"CREATE VIEW own_behaviour AS FROM {events}")
    for role in ("user", "item"):
        if not first_row(db, f"FROM own_behaviour SEMI JOIN events USING ({role}_id) LIMIT 1"):
            notes.append(
                f"{found.name} shares no {role} id with {log.name}. Ids are compared as text "
                "(007 is not 7); check data.behaviour_path."
            )
            if (
                role == "user"
            ):  # Other items, such as articles beside products, still tell something.
                raise UserError(notes[-1])
    return replace(found, notes=(*found.notes, *notes))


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
