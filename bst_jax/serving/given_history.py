"""Reading a log that is given as the history, and coding it like the run's own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import widened
from bst_jax.data.batches.histories import ReadyMadeHistories
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import (
    BEHAVIOUR,
    STAND_INS,
    kind_sql,
    stand_in_sql,
)
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.dropped import warn_of_dropped
from bst_jax.data.reading.labels import label_column
from bst_jax.data.reading.log import Log, load_events
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.requests import request_columns
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.data.store.coding import TextIndex
from bst_jax.data.store.columns import POSITION_SQL
from bst_jax.data.store.events import ArrayWriter, EventStore, open_table
from bst_jax.data.store.indexes import build_indexes, user_indexes
from bst_jax.data.store.vocabulary import index_ids
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_behaviour import plain_kinds, with_behaviour_marked
from bst_jax.serving.given_impressions import with_unclicked_impressions
from bst_jax.serving.given_lists import with_one_item_a_row
from bst_jax.serving.given_positions import SHOWN, as_positions, position_cells
from bst_jax.serving.history import HistorySource, LogHistory, RowHistory
from bst_jax.serving.later_clicks import LONE_CLICK, known_request_sql
from bst_jax.serving.plain import PlainTable, Unusual
from bst_jax.serving.present import refuse_far_future
from bst_jax.serving.request_ids import reads_request_ids, request_keys
from bst_jax.serving.rows import CHUNK_ROWS, feature_columns, open_input, require_feature
from bst_jax.serving.second_logs import as_clicks, time_format_of, with_first_logs_names
from bst_jax.settings import DataSettings, LabelRule


@contextmanager
def open_history(
    coder: Coder, given: Any, owner: str | None = None, name: str = "history"
) -> Iterator[HistorySource]:
    if given is None and isinstance(lists := coder.batcher.histories, ReadyMadeHistories):
        yield RowHistory(coder, lists)
    else:
        with open_log(coder, given, owner, name) as log:
            yield log


@contextmanager
def open_log(
    coder: Coder, given: Any, owner: str | None = None, name: str = "history"
) -> Iterator[LogHistory]:
    """The run's own events, or the `given` log. Without a user column, it belongs to `owner`."""
    remedy = "Give no history log: `rank` and `score` take ready-made histories from each row."
    own, known = coder.batcher.histories.of_events(remedy), coder.known
    if given is None:
        yield LogHistory(coder, own.over(known.store), known.users, known.items, known)
        return
    with coded_log(coder, given, owner, name) as store:
        if store is None:
            yield LogHistory(coder, own, None, coder.vocabularies["item"], known)
            return
        users, items = (TextIndex(store.tables[field]["value"]) for field in ("user", "item"))
        # One user's events tell nothing of how an item is doing with the others.
        if coder.has_live_counts and len(store.tables["user"]) > 1:
            known = known.counting(store)
        yield LogHistory(coder, own.over(store), users, items, known)


@contextmanager
def coded_log(
    coder: Coder,
    given: Any,
    owner: str | None,
    name: str,
    is_observed: bool = False,
    are_clicks: bool = False,
) -> Iterator[EventStore | None]:
    """A log's events in the run's codes, or None if it has none.

    The clicks of one that `is_observed` may be on impressions that the model already knows.
    Its rows `are_clicks` if it is like the run's `data.clicks_path`.
    """
    if (isinstance(given, list) and not given) or getattr(given, "shape", None) == (0, 0):
        yield None
        return
    with ExitStack() as stack:
        log = None if are_clicks else _plain_history(coder, given, name, owner)
        if log is None:
            reader = stack.enter_context(reading(coder.data, name))
            log = _read_history(reader, coder, given, name, owner, is_observed, are_clicks)
        if log is not None:
            refuse_far_future(log, coder.known.store.schema.known_until, name)
        yield log


def _conventions(coder: Coder, owner: str | None) -> Conventions:
    """Whoever is named as the owner is a user, even under a name such as `guest`."""
    conventions = coder.store.schema.conventions
    return conventions if owner is None else conventions.sparing(coder.data.columns.user)


def _plain_history(coder: Coder, given: Any, name: str, owner: str | None) -> EventStore | None:
    """None for a table that needs the reader."""
    data, conventions = coder.data, _conventions(coder, owner)
    has_behaviour = bool(coder.store.schema.behaviour_events)
    if data.start or data.drop_repeats or conventions.click_rows:
        return None
    if conventions.behaviour_unit or data.behaviour.time_format:
        return None
    try:
        plain = PlainTable(coder, given, name)
        for rule in conventions.exclusions:
            own = plain.table.find(rule.column, "data.columns")
            if own and rule.fits(plain.texts(own)):
                return None
        user = plain.column("user")
        columns = plain.features(coder.token_features, need_context=not has_behaviour) | {
            "user_id": plain.texts(user, True) if user or owner is None else [owner] * plain.rows,
            "item_id": plain.items(),
        }
        times, kinds = plain.times(), plain_kinds(coder, plain)
        request_ids = plain.request_ids()
        positions = as_positions(plain.positions())
    except Unusual:
        return None
    if owner == "":
        if len({*columns["user_id"]}) > 1:
            return None
        columns["user_id"] = [owner] * plain.rows
    arrays = {"time": times, "label": (kinds == 1).astype(np.int8), "behaviour": kinds == BEHAVIOUR}
    arrays |= {"outcome_0": arrays["label"]} if coder.store.outcomes else {}
    arrays[SHOWN] = positions
    if reads_request_ids(coder.store):
        arrays["request"] = request_keys(request_ids)
    if coder.label_is_action:
        arrays["action"] = kinds.astype(np.int32) + FIRST_CODE
    elif has_behaviour:
        actions = zip(columns.get("action", [None] * plain.rows), kinds, strict=True)
        columns["action"] = [text or STAND_INS[kind] for text, kind in actions]
    return store_in_memory(coder, columns, arrays)


def store_in_memory(coder: Coder, columns: Columns, arrays: dict[str, np.ndarray]) -> EventStore:
    """What `_stored` writes, for a few events."""
    ids, tables, wholes = {}, {}, dict[str, np.ndarray]()
    for field in ("user", "item"):
        texts = columns[f"{field}_id"]
        ids[field] = {text: number for number, text in enumerate(sorted({*map(str, texts)}))}
        arrays[field] = np.array([ids[field][str(text)] for text in texts])
        tables[field] = pa.table([pa.array(ids[field], pa.string())], ["value"])
    for feature in coder.token_features:
        codes = coder.past_feature(feature, columns, arrays["behaviour"])
        arrays[feature.field] = np.arange(len(codes)) if feature.holds_lists else codes[:, 0]
        wholes |= {f"{feature.field}_lists": codes} if feature.holds_lists else {}
    order = np.lexsort((arrays["behaviour"], arrays["time"], arrays["user"]))
    arrays = {name: column[order] for name, column in arrays.items()} | wholes
    arrays["item_codes"] = coder.vocabularies["item"].codes([*ids["item"]])
    arrays |= user_indexes(arrays, len(ids["user"]))
    return coder.store.replacing(arrays=arrays, tables=tables)


def _read_history(
    reader: Reader,
    coder: Coder,
    given: Any,
    name: str,
    owner: str | None,
    is_observed: bool,
    are_clicks: bool,
) -> EventStore | None:
    """None for a log without events."""
    table, data = open_input(reader, coder, given, name), coder.data
    conventions, needs_label = _conventions(coder, owner), coder.label_is_needed
    has_behaviour = bool(coder.store.schema.behaviour_events)
    table = with_first_logs_names(table, data, "clicks" if are_clicks else "behaviour")
    time_format = time_format_of(table, coder)
    if are_clicks:
        table = as_clicks(reader.db, table, coder)
        time_format = data.clicks.time_format or data.time_format
        conventions = replace(conventions, click_rows=True)
    table = with_one_item_a_row(reader.db, table, coder, conventions, has_behaviour)
    extras = request_columns(table, data, required=False) if coder.store.schema.has_requests else {}
    if coder.store.schema.position_bias:
        extras[SHOWN] = position_cells(table, coder.store.schema, data) or "NULL::VARCHAR"
    if is_observed and conventions.click_rows and "request" in extras:
        extras["known_request"] = known_request_sql(reader.db, table, extras["request"], coder)
    if has_behaviour:
        table, extras["behaviour"] = with_behaviour_marked(reader.db, table, coder)
    elif needs_label:
        table = with_unclicked_impressions(reader.db, table, coder)
    if _has_rows(reader, table.relation) and not conventions.order_lines:
        table = _complete_rows(reader, table, data, needs_label and not has_behaviour)
    if not _has_rows(reader, table.relation):
        return None
    if owner is not None and not (owner and table.find(data.columns.user, "data.columns.user")):
        table = _with_owner(reader, table, data.columns.user, owner)

    # A history may go on past the log that was trained on.
    data = replace(data, end="", time_format=time_format)
    if not needs_label:
        data = replace(data, columns=replace(data.columns, label="", labels=()), label=LabelRule())
    for feature in (f for f in coder.token_features if f.scope == "context" and not f.in_token):
        table = table.with_blank(feature.column)  # The config did not ask for it in histories.
    present = feature_columns(table, coder, need_context=False)
    homes = {
        f: "events" for f in coder.token_features if f.field in present or f.scope == "context"
    }
    for feature in homes:
        require_feature(table, feature)
    known = coder.store.schema.time_format
    log = load_events(
        reader, {"events": table}, data, homes, extras, known, conventions, is_history=True
    )
    if needs_label and not log.labelled:
        table.require(data.columns.label, "data.columns.label")
    parts = [table.label_of(part) for part in log.dropped_from] or [log.name]
    warn_of_dropped(log.dropped, parts, advise=False)  # The run has settled what is left out.
    if not _has_rows(reader, "events"):
        return None
    return _stored(reader, coder, log)


def _has_rows(reader: Reader, relation: str) -> bool:
    return bool(first_row(reader.db, f"SELECT 1 FROM {relation} LIMIT 1"))


def _complete_rows(reader: Reader, table: Table, data: DataSettings, needs_label: bool) -> Table:
    """A row without an item or a label is no event, however few the others are."""
    cells = {"no item": table.require(data.columns.item, "data.columns.item")}
    if needs_label and not data.columns.outcomes and (label := label_column(table, data)):
        cells["no label"] = label
    reason = f"CASE {' '.join(f'WHEN {x} IS NULL THEN {literal(r)}' for r, x in cells.items())} END"
    query = f"SELECT {reason} AS reason, count(*) FROM {table.relation} GROUP BY ALL ORDER BY ALL"
    counts = {own: count for own, count in reader.db.execute(query).fetchall() if own}
    warn_of_dropped(counts, [table.label])
    return replace(table, relation=f"(FROM {table.relation} WHERE {reason} IS NULL)")


def _marked_sql(log: Log) -> str:
    """SQL for the events with the column `behaviour`, and with LONE_CLICK if clicks are rows."""
    has_behaviour = "behaviour" in log.extras
    marks = "behaviour_text" if has_behaviour else "false"
    if "label_lag" not in log.timings:
        return f"SELECT *, {marks} AS behaviour FROM events"
    events = f"(SELECT *, label = 1 AND click_time IS NULL AS {LONE_CLICK} FROM events)"
    if not has_behaviour:
        return f"SELECT *, false AS behaviour FROM {events}"
    # As in training, a click without an impression is behaviour, at its own time.
    changed = [f"if({LONE_CLICK}, 0, label)::TINYINT AS label"]
    if "lag" in log.timings:
        changed += [f"time + if({LONE_CLICK}, lag, 0) AS time", f"if({LONE_CLICK}, 0, lag) AS lag"]
    columns = f"* REPLACE ({', '.join(changed)}), {marks} OR {LONE_CLICK} AS behaviour"
    return f"SELECT {columns} FROM {events}"


def _stored(reader: Reader, coder: Coder, log: Log) -> EventStore:
    """Writes the loaded events as a store of the token's fields, in the run's codes."""
    data, features, label_is_action = coder.data, coder.token_features, coder.label_is_action
    folder, db = reader.scratch / "history", reader.db
    folder.mkdir()
    db.execute(f"CREATE VIEW marked AS {_marked_sql(log)}")
    filled = ""
    if "behaviour" in log.extras and not label_is_action:
        filled = f"REPLACE (coalesce(action, {stand_in_sql(data)}) AS action)"
    db.execute(f"CREATE VIEW split_events AS SELECT * {filled}, 0::TINYINT AS split FROM marked")
    sizes = {f: index_ids(db, f, data, folder, False).info.distinct for f in ("user", "item")}
    items = open_table(folder, "item")["value"].to_pylist()
    np.save(folder / "item_codes.npy", coder.vocabularies["item"].codes(items))
    texts = ["item_id", "user_id", *(feature.field for feature in log.homes)]
    arrays = {"user": "user_ids.index", "item": "item_ids.index"}
    arrays |= {name: name for name in ("time", "label", "split", "behaviour")}
    arrays |= {name: name for name in log.timings}
    arrays |= {LONE_CLICK: LONE_CLICK} if "label_lag" in log.timings else {}
    arrays |= {"outcome_0": "outcome_0"} if coder.store.outcomes and log.labelled else {}
    arrays |= {"action": f"{kind_sql(data)} + {FIRST_CODE}"} if label_is_action else {}
    arrays |= {SHOWN: POSITION_SQL} if SHOWN in log.extras else {}
    if reads_request_ids(coder.store):
        arrays["request"] = "hash(request_text)" if "request" in log.extras else "hash(NULL)"
    ordered = db.sql(f"""SELECT {", ".join([*arrays.values(), *texts])}
        FROM split_events JOIN user_ids ON user_id = user_ids.value
        JOIN item_ids ON item_id = item_ids.value
        ORDER BY user_ids.index, time, behaviour, position""")
    writer = ArrayWriter(folder)
    coded: dict[Feature, list[np.ndarray]] = {feature: [] for feature in features}
    for batch in ordered.to_arrow_reader(16 * CHUNK_ROWS):
        for name, column in zip(arrays, batch.columns, strict=False):
            writer.append(name, column.to_numpy(zero_copy_only=False))
        columns = {name: batch[name].to_pylist() for name in texts}
        behaviour = batch["behaviour"].to_numpy(zero_copy_only=False)
        for feature in features:
            coded[feature].append(coder.past_feature(feature, columns, behaviour))
    for feature, chunks in coded.items():
        width = max(chunk.shape[1] for chunk in chunks)
        codes = np.concatenate([widened(chunk, width) for chunk in chunks])
        if feature.holds_lists:  # Each event gets a list of its own.
            np.save(folder / f"{feature.field}_lists.npy", codes)
        writer.append(feature.field, np.arange(len(codes)) if feature.holds_lists else codes[:, 0])
    build_indexes(folder, sizes["user"], sizes["item"], labelled=True)
    return EventStore(folder, coder.store.schema)


def _with_owner(reader: Reader, table: Table, name: str, owner: str) -> Table:
    if users := table.find(name, "data.columns.user"):
        (count,) = first_row(reader.db, f"SELECT count(DISTINCT {users}) FROM {table.relation}")
        if count > 1:
            raise UserError(f"The history holds {count:,} users. Say which is meant, with `user`.")
    others = [column for column in table.columns if plain_name(column.name) != plain_name(name)]
    return replace(table, columns=(*others, Column(name, literal(owner))))
