"""An update's events: those of its own log, and those of the earlier run that the log lacks."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, PADDING
from bst_jax.data.features import Feature
from bst_jax.data.reading.dropped import kept_sql
from bst_jax.data.reading.log import TIMINGS, Log
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

STORED_VECTOR = "\x1d"  # Followed by a row of the earlier store's vectors, it stands for that row.
_ROWS_AT_ONCE = 500_000


def side_tables(parent: EventStore, data: DataSettings) -> dict[str, pa.Table]:
    """The earlier run's tables of users and items, under their columns' own names."""
    names = {f"{role}_id": data.columns[role] for role in ("user", "item")}
    names |= {feature.field: feature.column for feature in parent.features}
    tables = {home: parent.tables[home] for home in parent.schema.side_tables}
    return {
        home: pa.table({names[name]: table[name] for name in table.column_names})
        for home, table in tables.items()
    }


def load_earlier_events(db: Connection, log: Log, parent: EventStore) -> None:
    """Makes `earlier_events` and `earlier_behaviour`, as text that is coded back to the store's."""
    for number, events in enumerate(_decoded(log, parent)):
        db.register("decoded", events)
        verb = "INSERT INTO stored_events" if number else "CREATE TABLE stored_events AS"
        db.execute(f"{verb} FROM decoded")
    own = ", ".join(["position, user_id, item_id, time", *(f.field for f in parent.features)])
    db.execute(f"""CREATE VIEW earlier_events AS
            SELECT * EXCLUDE (behaviour) FROM stored_events WHERE NOT behaviour;
        CREATE VIEW earlier_behaviour AS SELECT {own} FROM stored_events WHERE behaviour""")


def join_earlier_events(db: Connection, log: Log, parent: EventStore, data: DataSettings) -> None:
    """Adds them to `events`, whose new column `trained` marks what the earlier run trained on.

    The log's n-th event of a user, an item and a time is the earlier run's n-th, and replaces it.
    """
    (start,) = first_row(db, "SELECT min(time) FROM events")
    copy = "row_number() OVER (PARTITION BY user_id, item_id, time ORDER BY position) AS copy"
    db.execute(f"""CREATE TABLE shared AS SELECT own.position, earlier.position AS was, trained
        FROM (SELECT *, {copy} FROM events WHERE time <= {parent.schema.end}) AS own
        JOIN (SELECT *, {copy} FROM earlier_events WHERE time >= {start}) AS earlier
        USING (user_id, item_id, time, copy)""")
    carried = f"FROM earlier_events WHERE {kept_sql(data, log.time_format, 0)}"
    carried += " AND position NOT IN (SELECT was FROM shared)"
    if parent.schema.ready_made:  # Each row brings all that it needs.
        carried += " AND false"
    for table in set(log.homes.values()) - {"events"}:
        carried = _described_by(table, carried, log)
    db.execute("ALTER VIEW events RENAME TO own_events")
    for scope in ("user", "item"):
        carried = _completed(db, scope, carried, log)
    db.execute(f"""CREATE VIEW events AS
        SELECT own_events.*, coalesce(trained, false) AS trained
        FROM own_events LEFT JOIN shared USING (position) UNION ALL BY NAME ({carried})""")


def trained_until(db: Connection) -> int:
    """The time of the latest trained event. One after all the new events has a stray time."""
    query = """SELECT coalesce(max(time) FILTER (trained), min(time)) FROM events
        WHERE time <= (SELECT coalesce(max(time) FILTER (NOT trained), max(time)) FROM events)"""
    return first_row(db, query)[0]


def _completed(db: Connection, scope: str, events: str, log: Log) -> str:
    """SQL for these events with the log's values where the earlier run did not keep its own."""
    fields = [f.field for f, home in log.homes.items() if (f.scope, home) == (scope, "events")]
    if not fields:
        return events
    latest = ", ".join(f"arg_max({field}, (time, position)) AS {field}" for field in fields)
    db.execute(f"""CREATE TABLE {scope}_values AS
        SELECT {scope}_id, {latest} FROM own_events GROUP BY {scope}_id""")
    values = ", ".join(
        f"""CASE WHEN e.{field} != '' AND NOT contains(e.{field}, {literal(LIST_GAP)})
        THEN e.{field} ELSE coalesce(new.{field}, e.{field}) END AS {field}"""
        for field in fields
    )
    return f"""SELECT e.* REPLACE ({values})
        FROM ({events}) AS e LEFT JOIN {scope}_values AS new USING ({scope}_id)"""


def _described_by(table: str, events: str, log: Log) -> str:
    """SQL for these events with the features of a side table."""
    key, fields = f"{table[:-1]}_id", [f.field for f, home in log.homes.items() if home == table]
    values = ", ".join(f"coalesce({table}.{field}, e.{field}) AS {field}" for field in fields)
    return f"SELECT e.* REPLACE ({values}) FROM ({events}) AS e LEFT JOIN {table} USING ({key})"


def _decoded(log: Log, parent: EventStore) -> Iterator[pa.Table]:
    count, texts = len(parent["user"]), {f.field: _texts(parent, f) for f in parent.features}
    for start in range(0, count, _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, count))
        names = ("time", "label", *(f"outcome_{n}" for n in range(len(parent.outcomes))))
        columns = {name: parent[name][rows] for name in names}
        columns |= {"position": rows - count, "trained": parent["split"][rows] == 0}
        columns |= {f"{field}_id": parent.own_ids(field, rows) for field in ("user", "item")}
        columns |= {field: own.take(parent[field][rows]) for field, own in texts.items()}
        for extra, array in (("weight", "weight"), ("true_probability", "truth")):
            if extra in log.extras:
                values = parent[array][rows] if array in parent.arrays else np.ones(len(rows))
                columns[f"{extra}_text"] = pa.array(values).cast(pa.string())
        columns["behaviour"] = parent.is_behaviour(rows)
        if "request" in log.extras and parent.schema.has_requests:
            keys = pa.array(parent["request"][rows]).cast(pa.string())
            columns["request_text"] = pc.coalesce(parent.request_ids(rows), keys)
        if "shown" in log.extras and "shown" in parent.arrays:
            columns["shown_text"] = pa.array(parent["shown"][rows]).cast(pa.string())
        columns |= {name: parent[name][rows] for name in TIMINGS if name in parent.arrays}
        if "split" in log.extras:
            columns["split_text"] = pa.repeat("train", len(rows))
        yield pa.table(columns)


def _texts(store: EventStore, feature: Feature) -> pa.Array:
    """A text for each of the feature's stored codes. An unknown value stays unknown."""
    field, texts = feature.field, list[str | None]([None] * FIRST_CODE)
    if feature.kind == "numeric":
        edges = store.schema.fields[field].edges
        texts += map(repr, [float(np.nextafter(edges[0], -np.inf)) if edges else 0.0, *edges])
    elif feature.kind == "vector":
        texts = [None, *(f"{STORED_VECTOR}{n}" for n in range(1, len(store.field_lists(field))))]
    elif feature.kind == "text":
        texts = [text or None for text in store.tables[field]["value"].to_pylist()]
    else:
        texts += store.tables[field]["value"].to_pylist()
    if feature.kind == "multi":
        texts = [
            LIST_JOINER.join(texts[code] or LIST_GAP for code in codes if code != PADDING)
            for codes in store.field_lists(field).tolist()
        ]
    return pa.array(texts, pa.string())
