"""This module carries the events of an earlier run over into an update.

An *update* is a run that continues training an earlier run's model on a newer log. That log may
hold only the new events, but the users' histories need the old ones too. So the earlier run's
store, the *parent*, is decoded back into text and joined to the log in DuckDB. From there on, both
are split and coded together, and the text is chosen to give the same codes again. The events of
*settled* users, which the update cannot change, skip all of that (see `settled.py`).

In the SQL here, `row_index` is a row's number in its file. The parent's rows get negative numbers.
"""

from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, PADDING
from bst_jax.core.chunks import row_chunks
from bst_jax.data.features import Feature
from bst_jax.data.reading.dropped import is_valid_sql
from bst_jax.data.reading.log import TIMINGS, Log
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.store.events import ID_FIELDS, EventStore
from bst_jax.data.store.learned import UNLEARNED
from bst_jax.data.store.splits import OBSERVED, TRAIN
from bst_jax.settings import DataSettings

# Some values have no text in the store. A control character and a number stand for each of them.
STORED_VECTOR = "\x1d"  # The number is a row of the parent's vectors.
STORED_KEY = "\x1d"  # The number is the key of a request, which is a hash of its id.
_DECODED_ROWS_PER_CHUNK = 500_000  # Text takes much more memory than codes do.

_known_texts: WeakKeyDictionary[EventStore, dict[str, pa.Array]] = WeakKeyDictionary()


def side_tables(parent: EventStore, data: DataSettings) -> dict[str, pa.Table]:
    """Returns the parent's tables of users and items, with the column names of the log's files."""
    column_names = {"user_id": data.columns.user, "item_id": data.columns.item}
    column_names |= {feature.field: feature.column for feature in parent.features}
    tables = {}
    for name in parent.schema.side_tables:
        table = parent.side_table(name)
        tables[name] = pa.table({column_names[field]: table[field] for field in table.column_names})
    return tables


def describe_parent(db: Connection, parent: EventStore) -> None:
    """Makes the two relations by which the log is compared with all of the parent's examples.

    The view `parent_events` has the examples, and decodes only the columns that a query reads. The
    table `distinct_events` has a few of them, and tells as well whether something occurred: it has
    each id, each pair of an id and a value of its features, and each categorical value.
    """
    db.register("parent_rows", _main_columns(parent))
    db.execute("CREATE VIEW parent_events AS FROM parent_rows WHERE NOT behaviour")
    db.register("decoded", _main_columns(parent, _distinct_rows(parent)))
    db.execute("CREATE TABLE distinct_events AS FROM decoded")


def load_earlier_events(
    db: Connection, log: Log, parent: EventStore, is_settled_user: np.ndarray
) -> None:
    """Decodes the events of the parent's users who are not settled into the table `stored_events`.

    The view `earlier_events` has the examples, which were trained or scored on. The view
    `earlier_behaviour` has the events that only entered histories.
    """
    rows = np.flatnonzero(parent.user_flags_by_event(~is_settled_user))
    db.register("decoded", _decode_events(parent, rows[:_DECODED_ROWS_PER_CHUNK], log))
    db.execute("CREATE TABLE stored_events AS FROM decoded")
    for chunk in list(row_chunks(len(rows), _DECODED_ROWS_PER_CHUNK))[1:]:
        db.register("decoded", _decode_events(parent, rows[chunk], log))
        db.execute("INSERT INTO stored_events FROM decoded")
    db.execute("""CREATE VIEW earlier_events AS
        SELECT * EXCLUDE (behaviour) FROM stored_events WHERE NOT behaviour""")
    columns = ", ".join(["row_index, user_id, item_id, time", *(f.field for f in parent.features)])
    db.execute(f"""CREATE VIEW earlier_behaviour AS
        SELECT {columns} FROM stored_events WHERE behaviour""")


def load_stand_ins(db: Connection, log: Log, parent: EventStore, rows: np.ndarray) -> None:
    """Decodes the ids and features of some of the parent's events into the table `stand_ins`."""
    row_index = pa.array(rows - parent.event_count)
    db.register("decoded", _main_columns(parent, rows).append_column("row_index", row_index))
    # The other events take a side table's vectors from its text. These do too, so that the store
    # keeps each vector once.
    vectors = {f: table for f, table in log.feature_tables.items() if f.kind == "vector"}
    events = _with_side_tables_sql("FROM decoded", replace(log, feature_tables=vectors))
    db.execute(f"CREATE TABLE stand_ins AS {events}")


def has_value_sql(column: str) -> str:
    """Returns SQL for whether a decoded cell has a value, and no gap if it is a list."""
    return f"coalesce({column} != '' AND NOT contains({column}, {literal(LIST_GAP)}), false)"


def row_of_each_value(values: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
    """Returns a wanted row for each whole number up to the highest value, or −1 if none has it."""
    row_by_value = np.full(int(values.max()) + 1, -1)
    for chunk in row_chunks(len(values)):
        rows = chunk.start + np.flatnonzero(is_wanted[chunk])
        row_by_value[values.take(rows)] = rows
    return row_by_value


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
    carried = _with_side_tables_sql(carried, log)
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


def _with_side_tables_sql(events: str, log: Log) -> str:
    """Returns SQL for these events, with the values of the side tables wherever those have any."""
    for name in set(log.feature_tables.values()) - {"events"}:
        key = {"users": "user_id", "items": "item_id"}[name]
        fields = [feature.field for feature, table in log.feature_tables.items() if table == name]
        values = ", ".join(f"coalesce({name}.{field}, e.{field}) AS {field}" for field in fields)
        events = (
            f"SELECT e.* REPLACE ({values}) FROM ({events}) AS e LEFT JOIN {name} USING ({key})"
        )
    return events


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
        f"""CASE WHEN {has_value_sql(f"e.{field}")}
        THEN e.{field} ELSE coalesce(latest.{field}, e.{field}) END AS {field}"""
        for field in fields
    )
    return f"""SELECT e.* REPLACE ({values})
        FROM ({events}) AS e LEFT JOIN {scope}_values AS latest USING ({scope}_id)"""


def _are_examples(parent: EventStore, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Returns True for each of some rows, or of all, that an update may train on.

    A saved model may have observed events without a label, and clicks without their impressions.
    They count as behaviour, and so are left out if the model was trained without any.
    """
    is_example = parent.split_numbers[rows] != OBSERVED
    if UNLEARNED in parent.arrays:
        is_example |= parent.arrays[UNLEARNED][rows]
    if parent.behaviour_flags is not None:
        is_example &= ~parent.behaviour_flags[rows]
    return is_example


def _distinct_rows(parent: EventStore) -> np.ndarray:
    """Returns the rows of the table `distinct_events`, which `describe_parent` describes."""
    is_example = _are_examples(parent)
    id_rows = {name: row_of_each_value(parent.field_values(name), is_example) for name in ID_FIELDS}
    found = list(id_rows.values())
    for feature in parent.features:
        values = parent.field_values(feature.field)
        if feature.scope in id_rows:
            ids = parent.field_values(feature.scope)
            found += _rows_of_further_pairs(ids, values, id_rows[feature.scope], is_example)
        elif feature.has_vocabulary:
            found.append(row_of_each_value(values, is_example))
    rows = np.unique(np.concatenate(found))
    return rows[rows >= 0]


def _rows_of_further_pairs(
    ids: np.ndarray, values: np.ndarray, row_by_id: np.ndarray, is_wanted: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields wanted rows with each pair of an id and a value that the ids' own rows lack."""
    value_by_id = values.take(row_by_id)
    for chunk in row_chunks(len(ids)):
        differs = values[chunk] != value_by_id.take(ids[chunk])
        rows = chunk.start + np.flatnonzero(differs & is_wanted[chunk])
        pairs = values[rows].astype(np.int64) * len(row_by_id) + ids[rows]
        yield rows[np.unique(pairs, return_index=True)[1]]


def _main_columns(parent: EventStore, rows: np.ndarray | slice = slice(None)) -> pa.Table:
    """Returns the times, labels, ids and features of some of the parent's events, or of all.

    Its texts are dictionaries over the store's arrays, so that no text is copied for any row.
    """
    columns = {"time": parent.times[rows], "label": parent.labels[rows]}
    columns["behaviour"] = ~_are_examples(parent, rows)
    for field in ID_FIELDS:
        ids = parent.field_texts(field).combine_chunks()
        columns[f"{field}_id"] = _as_dictionary(parent.field_values(field)[rows], ids)
    for feature in parent.features:
        values = parent.field_values(feature.field)[rows]
        columns[feature.field] = _as_dictionary(values, _texts_by_value(parent)[feature.field])
    return pa.table(columns)


def _as_dictionary(indexes: np.ndarray, texts: pa.Array) -> pa.DictionaryArray:
    is_missing = np.array(texts.is_null()).take(indexes) if texts.null_count else None
    return pa.DictionaryArray.from_arrays(indexes, texts.fill_null(""), mask=is_missing, safe=False)


def _decode_events(parent: EventStore, rows: np.ndarray, log: Log) -> pa.Table:
    """Returns some of the parent's events, with the columns that the log's view `events` has."""
    main = _main_columns(parent, rows)
    columns = dict(zip(main.column_names, main.columns, strict=True))
    for number in range(len(parent.outcomes)):
        columns[f"outcome_{number}"] = parent.outcome_labels(number)[rows]
    columns["row_index"] = rows - parent.event_count
    columns["trained"] = parent.split_numbers[rows] == TRAIN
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


def _texts_by_value(store: EventStore) -> dict[str, pa.Array]:
    """Returns the `_value_texts` of each feature, by its field. They are computed only once."""
    if store not in _known_texts:
        _known_texts[store] = {f.field: _value_texts(store, f) for f in store.features}
    return _known_texts[store]


def _value_texts(store: EventStore, feature: Feature) -> pa.Array:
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
