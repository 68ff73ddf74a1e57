"""This module carries the events of an earlier run over into an update.

An *update* is a run that continues training an earlier run's model on a newer log. That log may
hold only the new events, but the users' histories need the old ones too. So the earlier run's
store, the *parent*, is decoded back into text and joined to the log in DuckDB. From there on, both
are split and coded together, and the text is chosen to give the same codes again.

In the SQL here, `row_index` is a row's number in its file. The parent's rows get negative numbers.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, PADDING
from bst_jax.core.chunks import row_chunks, row_numbers
from bst_jax.data.features import Feature
from bst_jax.data.reading.dropped import is_valid_sql
from bst_jax.data.reading.log import TIMINGS, Log
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.splits import TRAIN
from bst_jax.settings import DataSettings

# Some values have no text in the store. A control character and a number stand for each of them.
STORED_VECTOR = "\x1d"  # The number is a row of the parent's vectors.
STORED_KEY = "\x1d"  # The number is the key of a request, which is a hash of its id.
_DECODED_ROWS_PER_CHUNK = 500_000  # Text takes much more memory than codes do.


def side_tables(parent: EventStore, data: DataSettings) -> dict[str, pa.Table]:
    """Returns the parent's tables of users and items, with the column names of the log's files."""
    column_names = {"user_id": data.columns.user, "item_id": data.columns.item}
    column_names |= {feature.field: feature.column for feature in parent.features}
    tables = {}
    for name in parent.schema.side_tables:
        table = parent.side_table(name)
        tables[name] = pa.table({column_names[field]: table[field] for field in table.column_names})
    return tables


def load_earlier_events(db: Connection, log: Log, parent: EventStore) -> None:
    """Decodes the parent's events into the table `stored_events`.

    The view `earlier_events` has the examples, which were trained or scored on. The view
    `earlier_behaviour` has the events that only entered histories.
    """
    feature_texts = {feature.field: _texts_by_value(parent, feature) for feature in parent.features}
    for chunk in row_chunks(parent.event_count, _DECODED_ROWS_PER_CHUNK):
        db.register("decoded", _decode_events(parent, row_numbers(chunk), log, feature_texts))
        if chunk.start == 0:
            db.execute("CREATE TABLE stored_events AS FROM decoded")
        else:
            db.execute("INSERT INTO stored_events FROM decoded")
    db.execute("""CREATE VIEW earlier_events AS
        SELECT * EXCLUDE (behaviour) FROM stored_events WHERE NOT behaviour""")
    columns = ", ".join(["row_index, user_id, item_id, time", *feature_texts])
    db.execute(f"""CREATE VIEW earlier_behaviour AS
        SELECT {columns} FROM stored_events WHERE behaviour""")


def join_earlier_events(db: Connection, log: Log, parent: EventStore, data: DataSettings) -> None:
    """Adds `earlier_events` to the view `events`, except for those that the log repeats.

    Events are matched by user, item and time. If several have the same three, the log's first
    replaces the parent's first, its second the second, and so on. The new column `trained` marks
    the events that the earlier run has trained on.
    """
    (log_start,) = first_row(db, "SELECT min(time) FROM events")
    copy = "row_number() OVER (PARTITION BY user_id, item_id, time ORDER BY row_index) AS copy"
    db.execute(f"""CREATE TABLE repeated AS
        SELECT logged.row_index, earlier.row_index AS earlier_row_index, trained
        FROM (SELECT *, {copy} FROM events WHERE time <= {parent.times.max()}) AS logged
        JOIN (SELECT *, {copy} FROM earlier_events WHERE time >= {log_start}) AS earlier
        USING (user_id, item_id, time, copy)""")

    carried = f"""FROM earlier_events WHERE {is_valid_sql(data, log.time_format, 0)}
        AND row_index NOT IN (SELECT earlier_row_index FROM repeated)"""
    if parent.schema.ready_made:  # Each row brings its history, so no earlier event is needed.
        carried += " AND false"
    for side_table in set(log.feature_tables.values()) - {"events"}:
        carried = _with_side_table_sql(carried, side_table, log)
    db.execute("ALTER VIEW events RENAME TO logged_events")
    for scope in ("user", "item"):
        carried = _fill_unknown_values(db, carried, scope, log)
    db.execute(f"""CREATE VIEW events AS
        SELECT logged_events.*, coalesce(trained, false) AS trained
        FROM logged_events LEFT JOIN repeated USING (row_index)
        UNION ALL BY NAME ({carried})""")


def trained_until(db: Connection) -> int:
    """Returns the time of the latest event that the earlier run has trained on.

    A trained event that is later than all the new ones is wrongly dated, and does not count.
    """
    latest_new = "SELECT coalesce(max(time) FILTER (NOT trained), max(time)) FROM events"
    query = f"""SELECT coalesce(max(time) FILTER (trained), min(time)) FROM events
        WHERE time <= ({latest_new})"""
    return first_row(db, query)[0]


def _with_side_table_sql(events: str, side_table: str, log: Log) -> str:
    """Returns SQL for these events, with the values of a side table wherever it has any."""
    key = {"users": "user_id", "items": "item_id"}[side_table]
    fields = [feature.field for feature, table in log.feature_tables.items() if table == side_table]
    values = ", ".join(f"coalesce({side_table}.{field}, e.{field}) AS {field}" for field in fields)
    return f"""SELECT e.* REPLACE ({values})
        FROM ({events}) AS e LEFT JOIN {side_table} USING ({key})"""


def _fill_unknown_values(db: Connection, events: str, scope: str, log: Log) -> str:
    """Returns SQL for these earlier events, with the features of their user or item completed.

    A value may be missing, and a parent of formats 1 to 3 has lost the text of each value without a
    code. If the log has a row with the same user or item, its latest one gives the value.
    """
    fields = [
        feature.field
        for feature, table in log.feature_tables.items()
        if feature.scope == scope and table == "events"
    ]
    if not fields:
        return events
    latest = ", ".join(f"arg_max({field}, (time, row_index)) AS {field}" for field in fields)
    db.execute(f"""CREATE TABLE {scope}_values AS
        SELECT {scope}_id, {latest} FROM logged_events GROUP BY {scope}_id""")
    values = ", ".join(
        f"""CASE WHEN e.{field} != '' AND NOT contains(e.{field}, {literal(LIST_GAP)})
        THEN e.{field} ELSE coalesce(latest.{field}, e.{field}) END AS {field}"""
        for field in fields
    )
    return f"""SELECT e.* REPLACE ({values})
        FROM ({events}) AS e LEFT JOIN {scope}_values AS latest USING ({scope}_id)"""


def _decode_events(
    parent: EventStore, rows: np.ndarray, log: Log, feature_texts: dict[str, pa.Array]
) -> pa.Table:
    """Returns some of the parent's events, with the columns that the log's view `events` has."""
    columns = {"time": parent.times[rows], "label": parent.labels[rows]}
    for number in range(len(parent.outcomes)):
        columns[f"outcome_{number}"] = parent.outcome_labels(number)[rows]
    columns["row_index"] = rows - parent.event_count
    columns["trained"] = parent.split_numbers[rows] == TRAIN
    columns["user_id"] = parent.raw_ids("user", rows)
    columns["item_id"] = parent.raw_ids("item", rows)
    for field, texts in feature_texts.items():
        columns[field] = texts.take(parent.field_values(field)[rows])
    columns["behaviour"] = parent.is_behaviour(rows)
    for timing in TIMINGS:
        if timing in parent.arrays:
            columns[timing] = parent.arrays[timing][rows]

    # The optional columns are needed only if the log has them too.
    numbers = {"weight": parent.weights, "true_probability": parent.true_probabilities}
    for extra, array in numbers.items():
        if extra in log.extras:
            values = np.ones(len(rows)) if array is None else array[rows]
            columns[f"{extra}_text"] = _as_text(values)
    if "request" in log.extras and parent.schema.has_requests:
        columns["request_text"] = _request_texts(parent, rows)
    if "shown" in log.extras and parent.display_positions is not None:
        columns["shown_text"] = _as_text(parent.display_positions[rows])
    if "split" in log.extras:
        columns["split_text"] = pa.repeat("train", len(rows))
    return pa.table(columns)


def _as_text(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers).cast(pa.string())


def _request_texts(parent: EventStore, rows: np.ndarray) -> pa.ChunkedArray:
    """Returns the id of each row's request, or STORED_KEY and its hash if the id was not kept."""
    assert parent.request_keys is not None
    marked_keys = pc.binary_join_element_wise(STORED_KEY, _as_text(parent.request_keys[rows]), "")
    return pc.coalesce(parent.request_ids(rows), marked_keys)


def _texts_by_value(store: EventStore, feature: Feature) -> pa.Array:
    """Returns a text for each of a feature's `field_values`, which is coded as that value again.

    A missing value gets no text, and so stays missing.
    """
    field = feature.field
    if feature.kind == "vector":
        vector_rows = range(1, len(store.field_lists(field)))  # Row 0 is the missing vector.
        return pa.array([None, *(f"{STORED_VECTOR}{row}" for row in vector_rows)], pa.string())
    if feature.kind == "text":
        texts = store.field_texts(field).to_pylist()
        return pa.array([text or None for text in texts], pa.string())

    value_texts: list[str | None] = [None] * FIRST_CODE
    if feature.kind == "numeric":
        # Each bucket is represented by its lower edge, and the first by a number just below all.
        edges = store.schema.fields[field].edges
        below_edges = float(np.nextafter(edges[0], -np.inf)) if edges else 0.0
        value_texts += [repr(number) for number in (below_edges, *edges)]
    else:
        value_texts += store.field_texts(field).to_pylist()
    if feature.kind != "multi":
        return pa.array(value_texts, pa.string())

    def list_text(numbers: list[int]) -> str:
        values = [value_texts[number] or LIST_GAP for number in numbers if number != PADDING]
        return LIST_JOINER.join(values)

    return pa.array([list_text(row) for row in store.field_lists(field).tolist()], pa.string())
