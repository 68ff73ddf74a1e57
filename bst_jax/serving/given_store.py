"""Codes the events of a given log, and sorts them into a small `EventStore`.

A history's store holds only what histories and live counts read, and that of observed events also
what training reads. Its users and items are numbered among its own ids, and `item_codes` maps the
items to the run's codes. `given_features.py` says what its features' arrays hold.

A *given* log is one that a caller passes in. A *code* is a row of one of the run's embedding
tables. An *example* is an event that training scores. *Behaviour*, such as a page view, only enters
histories. *Live counts* are the model's inputs that count each item's latest examples over all
users.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.reading.behaviour import default_action_sql, event_kind_sql
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.sql import Connection
from bst_jax.data.store.columns import POSITION_SQL
from bst_jax.data.store.events import ArrayWriter, EventStore, open_table
from bst_jax.data.store.indexes import build_indexes, user_indexes
from bst_jax.data.store.vocabulary import index_ids
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.event_ids import EVENT_ID, id_arrays
from bst_jax.serving.given_features import FeatureArrays, feature_collector
from bst_jax.serving.given_positions import POSITIONS_KEY
from bst_jax.serving.given_supervision import supervision_sql
from bst_jax.serving.stored_arrays import GIVEN_ROW, LONE_CLICK

_ROWS_PER_CHUNK = 2**18


def store_in_memory(coder: Coder, columns: Columns, arrays: dict[str, np.ndarray]) -> EventStore:
    """Returns the store of a few events, without touching a disk.

    Args:
        coder: The coder of this call.
        columns: The events' ids and features, as text.
        arrays: Their `time`, `label`, `behaviour` and any further arrays of a store.
    """
    arrays = dict(arrays)
    distinct_ids = {}
    for field in ("user", "item"):
        texts = [str(text) for text in columns[f"{field}_id"]]
        distinct_ids[field] = sorted(set(texts))
        number_by_id = {text: number for number, text in enumerate(distinct_ids[field])}
        arrays[field] = np.array([number_by_id[text] for text in texts])

    collector = feature_collector(coder)
    collector.add(columns, arrays["behaviour"])
    features = collector.result()
    arrays |= features.values | {GIVEN_ROW: np.arange(len(arrays["time"]))}

    order = np.lexsort((arrays["behaviour"], arrays["time"], arrays["user"]))
    arrays = {name: array[order] for name, array in arrays.items()} | features.lists
    arrays["item_codes"] = coder.vocabularies["item"].codes(distinct_ids["item"])
    if not coder.is_observing:
        arrays |= user_indexes(arrays, len(distinct_ids["user"]))
    tables = {
        field: pa.table([pa.array(ids, pa.string())], ["value"])
        for field, ids in distinct_ids.items()
    }
    return coder.store.replacing(arrays=arrays, tables=tables | features.tables)


def store_on_disk(reader: Reader, coder: Coder, log: Log) -> EventStore:
    """Returns the store of the reader's view `events`, written into the reader's scratch folder."""
    db = reader.db
    folder = reader.scratch / "history"
    folder.mkdir()

    # `index_ids` reads the view `split_events`, and writes the tables `user_ids` and `item_ids`.
    db.execute(f"CREATE VIEW marked AS {_events_with_behaviour_sql(log)}")
    default_actions = ""
    if "behaviour" in log.extras and not coder.label_is_action:
        default_actions = f"REPLACE (coalesce(action, {default_action_sql(coder.data)}) AS action)"
    db.execute(
        f"CREATE VIEW split_events AS SELECT * {default_actions}, 0::TINYINT AS split FROM marked"
    )
    user_count = index_ids(db, "user", coder.data, folder, False).info.distinct
    item_count = index_ids(db, "item", coder.data, folder, False).info.distinct

    item_ids = open_table(folder, "item")["value"].to_pylist()
    np.save(folder / "item_codes.npy", coder.vocabularies["item"].codes(item_ids))
    features = _write_events(db, coder, log, folder)
    build_indexes(folder, user_count, item_count, labelled=True)
    store = EventStore(folder, coder.store.schema)
    arrays = store.arrays | features.values | features.lists
    return store.replacing(arrays=arrays, tables=store.tables | features.tables)


def _events_with_behaviour_sql(log: Log) -> str:
    """Returns SQL for `events` with the column `behaviour`, and LONE_CLICK if clicks are rows.

    A lone click has no impression in this log. `label_lag` is the time from a request's start to a
    click, and `lag` is the time from that start to the row's own logged time.
    """
    has_behaviour = "behaviour" in log.extras
    if "label_lag" not in log.timings:
        return (
            f"SELECT *, {'behaviour_text' if has_behaviour else 'false'} AS behaviour FROM events"
        )
    events = f"(SELECT *, label = 1 AND click_time IS NULL AS {LONE_CLICK} FROM events)"
    if not has_behaviour:
        return f"SELECT *, false AS behaviour FROM {events}"

    # As in training, a click without an impression is behaviour, at the time that it was logged.
    replacements = [f"if({LONE_CLICK}, 0, label)::TINYINT AS label"]
    if "lag" in log.timings:
        replacements.append(f"time + if({LONE_CLICK}, lag, 0) AS time")
        replacements.append(f"if({LONE_CLICK}, 0, lag) AS lag")
    return f"""SELECT * REPLACE ({", ".join(replacements)}),
        behaviour_text OR {LONE_CLICK} AS behaviour FROM {events}"""


def _array_sql(coder: Coder, log: Log) -> dict[str, str]:
    """Returns SQL for each array that needs no vocabulary, by the array's name."""
    arrays = {"user": "user_ids.index", "item": "item_ids.index", GIVEN_ROW: "row_index"}
    for name in ("time", "label", "split", "behaviour", *log.timings):
        arrays[name] = name
    if "label_lag" in log.timings:
        arrays[LONE_CLICK] = LONE_CLICK
    if coder.store.outcomes and log.labelled:
        arrays["outcome_0"] = "outcome_0"
    if coder.label_is_action:
        arrays["action"] = f"{event_kind_sql(coder.data)} + {FIRST_CODE}"
    if POSITIONS_KEY in log.extras:
        arrays[POSITIONS_KEY] = POSITION_SQL
    if coder.reads_request_ids:
        arrays["request"] = "hash(request_text)" if "request" in log.extras else "hash(NULL)"
    return arrays | supervision_sql(coder, log.extras)


def _write_events(db: Connection, coder: Coder, log: Log, folder: Path) -> FeatureArrays:
    """Writes the arrays of the events, sorted by user and time, and returns their features."""
    array_sql = _array_sql(coder, log)
    text_columns = ["item_id", "user_id", *(feature.field for feature in log.feature_tables)]
    if EVENT_ID in log.extras:
        text_columns.append(f"{EVENT_ID}_text")
    sorted_events = db.sql(f"""SELECT {", ".join([*array_sql.values(), *text_columns])}
        FROM split_events JOIN user_ids ON user_id = user_ids.value
        JOIN item_ids ON item_id = item_ids.value
        ORDER BY user_ids.index, time, behaviour, row_index""")

    writer = ArrayWriter(folder)
    collector = feature_collector(coder)
    for chunk in sorted_events.to_arrow_reader(_ROWS_PER_CHUNK):
        for index, name in enumerate(array_sql):
            writer.append(name, chunk.column(index).to_numpy(zero_copy_only=False))
        columns = {name: chunk[name].to_pylist() for name in text_columns}
        if EVENT_ID in log.extras:
            for name, array in id_arrays(columns[f"{EVENT_ID}_text"]).items():
                writer.append(name, array)
        collector.add(columns, chunk["behaviour"].to_numpy(zero_copy_only=False))
    return collector.result()
