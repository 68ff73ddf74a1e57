"""This module codes a log's events, sorts them by user and time, and writes the store's arrays.

One DuckDB query does the sorting, and spills to disk if it must. Its result is streamed to the
files in batches, so that memory does not grow with the log.

A *field* is one input of the model, and a *code* is a row of its embedding table. *Behaviour* is an
event that only enters histories. An *update* continues from an earlier model, and keeps the codes
of that model's store, the `parent`.
"""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from tqdm import tqdm

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.reading import sql
from bst_jax.data.reading.behaviour import DEFAULT_ACTIONS, event_kind_sql
from bst_jax.data.reading.labels import action_sql
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.store import coding
from bst_jax.data.store.earlier import STORED_KEY
from bst_jax.data.store.events import ArrayWriter, EventStore, open_table
from bst_jax.data.store.schema import FieldInfo
from bst_jax.data.store.splicing import SettledEvents
from bst_jax.data.store.vocabulary import FittedField, fit_feature, index_ids
from bst_jax.settings import DataSettings

_ROWS_PER_BATCH = 500_000
_ROWS_PER_BATCH_WITH_HISTORIES = 50_000  # Ready-made histories make each row much larger.
# This SQL gives a row's display position. A blank one becomes `NO_POSITION`.
POSITION_SQL = "coalesce(try_cast(shown_text AS FLOAT), 'Infinity')"
_UNREACHED_COUNT = 2**62  # No value occurs this often.
EXPECTED_CLICKS = 3  # See `_item_min_count`.


def write_columns(
    db: sql.Connection,
    log: Log,
    data: DataSettings,
    folder: Path,
    parent: EventStore | None,
    has_behaviour: bool,
    gives_new_codes: bool,
    settled: SettledEvents | None,
) -> dict[str, FieldInfo]:
    """Writes the events' arrays and the vocabularies, and returns the sizes of each field.

    Args:
        db: The database that holds the view `split_events`.
        log: What the reader understood of the log.
        data: The config's settings for the data.
        folder: The store's folder.
        parent: In an update, the store whose codes are kept.
        has_behaviour: Whether behaviour was joined to `split_events`.
        gives_new_codes: Whether values that training saw enough of get a code, if they have none.
        settled: The parent's events that `split_events` lacks, and that are copied from its arrays.
    """
    coding_data = data if gives_new_codes else replace(data, min_count=_UNREACHED_COUNT)
    with settled.standing_in(db, log) if settled else nullcontext():
        fields = _fit_fields(db, log, coding_data, folder, parent, has_behaviour)
    # This holds the SQL for each array, by the array's name.
    expressions = {name: field.sql for name, field in fields.items()}
    expressions |= _other_arrays_sql(log, data, parent is not None, has_behaviour)
    if "request" in log.extras:
        request = _request_sql(has_stored_keys=parent is not None)
        expressions["request"] = request.key
        _write_request_ids(db, folder, request)

    with settled.splicing(db, fields, folder) if settled else nullcontext(folder) as events_folder:
        _write_events(db, log, data, events_folder, fields, expressions)
    infos = {name: field.info for name, field in fields.items()}
    return _with_sizes_of(parent, infos, gives_new_codes) if parent else infos


def _write_events(
    db: sql.Connection,
    log: Log,
    data: DataSettings,
    folder: Path,
    fields: dict[str, FittedField],
    expressions: dict[str, str],
) -> None:
    """Writes an array for each expression, of `split_events` in the order of user and time."""
    history_fields = ready_made_fields(log)
    selected = [*expressions.values(), *(f"{field}_history_text" for field in history_fields)]
    joins = " ".join(field.join for field in fields.values())
    sorted_events = db.sql(f"""SELECT {", ".join(selected)} FROM split_events {joins}
        ORDER BY user_ids.index, time, row_index""")

    writer = ArrayWriter(folder)
    vocabularies = {field: coding.Vocabulary(open_table(folder, field)) for field in history_fields}
    batch_size = _ROWS_PER_BATCH_WITH_HISTORIES if history_fields else _ROWS_PER_BATCH
    with tqdm(desc="Writing", unit=" events", disable=None, leave=False, delay=2) as progress:
        for batch in sorted_events.to_arrow_reader(batch_size):
            array_columns = batch.columns[: len(expressions)]
            history_columns = batch.columns[len(expressions) :]
            for name, column in zip(expressions, array_columns, strict=True):
                values = column.to_numpy(zero_copy_only=False)
                writer.append(name, fields[name].encode(values) if name in fields else values)
            if history_fields:
                _append_histories(writer, history_columns, vocabularies, data)
            progress.update(len(batch))


def _with_sizes_of(
    parent: EventStore, infos: dict[str, FieldInfo], may_grow: bool
) -> dict[str, FieldInfo]:
    """Returns the fields' sizes, with those that shape the model taken from an earlier store.

    With `may_grow`, a size is the larger of the two.
    """
    infos = dict(infos)
    for name in infos.keys() & parent.schema.fields.keys():
        rows = parent.table_rows(name)
        longest = parent.schema.fields[name].longest_in_training
        if may_grow:
            rows = max(rows, infos[name].rows)
            longest = max(longest, infos[name].longest_in_training)
        infos[name] = replace(infos[name], rows=rows, longest_in_training=longest)
    return infos


def ready_made_fields(log: Log) -> list[str]:
    """Returns the fields whose histories come ready-made, as a list in each of the log's rows."""
    if "item_history" not in log.extras:
        return []
    has_category = any(feature.field == "category" for feature in log.feature_tables)
    if has_category and "category_history" in log.extras:
        return ["item", "category"]
    return ["item"]


def _fit_fields(
    db: sql.Connection,
    log: Log,
    data: DataSettings,
    folder: Path,
    parent: EventStore | None,
    has_behaviour: bool,
) -> dict[str, FittedField]:
    """Fits the coding of the user, the item, each feature and the action."""
    history_fields = ready_made_fields(log)
    item_data = replace(data, min_count=_item_min_count(db, log, data))
    fields = {
        "user": index_ids(db, "user", data, folder, ready_made=False, parent=parent),
        "item": index_ids(db, "item", item_data, folder, bool(history_fields), parent),
    }
    for feature in log.feature_tables:
        has_histories = feature.field in history_fields
        fields[feature.field] = fit_feature(db, feature, data, folder, has_histories, parent)
    if "action" in fields:
        return fields

    # The log has no column of actions, so the kind of event or its label stands in for one.
    if has_behaviour:
        info = FieldInfo(rows=FIRST_CODE + len(DEFAULT_ACTIONS))
        fields["action"] = FittedField(info, f"{event_kind_sql(data)} + {FIRST_CODE}")
    elif log.labelled and not history_fields:
        fields["action"] = FittedField(FieldInfo(rows=FIRST_CODE + 2), action_sql(data))
    return fields


def _item_min_count(db: sql.Connection, log: Log, data: DataSettings) -> int:
    """Returns how many training events an item needs to get an embedding of its own.

    That is `data.min_count`, or more in a log of shown lists with live counts. Those features count
    an item's earlier impressions and clicks, so they describe a rare item, whose embedding would
    only memorise its few rows. The item then needs enough events to expect EXPECTED_CLICKS clicks
    at the click rate of all training events, behaviour included. At a rate of 5%, that is 60
    events.
    """
    if not (data.counts_live and log.shows_lists) or ready_made_fields(log):
        return data.min_count
    query = "SELECT count(*), sum(label) FROM split_events WHERE split = 0"
    event_count, click_count = sql.first_row(db, query)
    return max(data.min_count, EXPECTED_CLICKS * event_count // click_count)


def _other_arrays_sql(
    log: Log, data: DataSettings, has_parent: bool, has_behaviour: bool
) -> dict[str, str]:
    """Returns the SQL for the arrays that are not fields. `EventArrays` says what they hold."""
    outcomes = [f"outcome_{number}" for number in range(len(data.columns.outcomes))]
    expressions = {name: name for name in ("time", "label", "split", *outcomes)}
    if has_parent:
        expressions["trained"] = "trained IS TRUE"
    if "true_probability" in log.extras:
        expressions["truth"] = "try_cast(true_probability_text AS FLOAT)"
    if "weight" in log.extras:
        expressions["weight"] = "coalesce(weight_text::FLOAT, 0)"
    if has_behaviour:
        expressions["behaviour"] = "behaviour"
    for timing in log.timings:
        expressions[timing] = f"coalesce({timing}, 0)"
    if "shown" in log.extras:
        expressions["shown"] = POSITION_SQL
    return expressions


class _RequestSql(NamedTuple):
    """These SQL expressions identify a row's request."""

    key: str  # the hash of its id
    text: str  # its id, or NULL if that is not known


def _request_sql(has_stored_keys: bool) -> _RequestSql:
    """Returns the SQL for a row's request.

    A row that an update carries over may have only the hash of its request's id, marked by
    STORED_KEY. That hash is kept as the key, and is not hashed again.
    """
    if not has_stored_keys:
        return _RequestSql(key="hash(request_text)", text="request_text")
    is_stored_key = f"starts_with(request_text, {sql.literal(STORED_KEY)})"
    stored_key = f"if({is_stored_key}, try_cast(request_text[2:] AS UBIGINT), NULL)"
    return _RequestSql(
        key=f"coalesce({stored_key}, hash(request_text))",
        text=f"if({is_stored_key}, NULL, request_text)",
    )


def _write_request_ids(db: sql.Connection, folder: Path, request: _RequestSql) -> None:
    """Saves the text of the held-out requests' ids, since only the rows that are scored need it."""
    db.execute(f"""COPY (
            SELECT DISTINCT {request.key} AS key, {request.text} AS value
            FROM split_events WHERE split > 0 ORDER BY key
        ) TO {sql.literal(folder / "requests.parquet")}""")


def _append_histories(
    writer: ArrayWriter,
    columns: list[pa.Array],
    vocabularies: dict[str, coding.Vocabulary],
    data: DataSettings,
) -> None:
    """Codes and writes a batch's ready-made histories. There is a column for each vocabulary."""
    texts = {field: column.to_pylist() for field, column in zip(vocabularies, columns, strict=True)}
    separator = Spelling.from_settings(data).parsed_separator
    histories = coding.ready_made_histories(texts, vocabularies, separator, data.max_history)
    for field, codes in histories.items():
        writer.append(f"past_{field}", codes.ravel())
