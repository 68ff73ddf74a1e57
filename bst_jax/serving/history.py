"""The events that histories come from: the run's own, or another log coded like them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.batch import FIRST_CODE
from bst_jax.data.batches.batcher import Batcher, widened
from bst_jax.data.derived.interface import Past
from bst_jax.data.features import Feature
from bst_jax.data.reading.dropped import warn_of_dropped
from bst_jax.data.reading.log import load_events
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.data.store.coding import Texts, Vocabulary
from bst_jax.data.store.events import ArrayWriter, EventStore, open_table
from bst_jax.data.store.indexes import build_indexes
from bst_jax.data.store.vocabulary import index_ids
from bst_jax.errors import UserError
from bst_jax.serving.coder import Coder
from bst_jax.serving.doubts import Doubts
from bst_jax.serving.rows import CHUNK_ROWS, feature_columns, open_input
from bst_jax.settings import LabelRule


@dataclass(frozen=True)
class HistorySource:
    """A log in the run's codes, in which any user's events before a time can be looked up."""

    batcher: Batcher
    users: Vocabulary | None  # None: there are no events

    def past(self, user_ids: Texts, times: np.ndarray, doubts: Doubts) -> Past:
        return self.batcher.past_before(self.find(user_ids, doubts), times)

    def find(self, user_ids: Texts, doubts: Doubts) -> np.ndarray:
        """Each user's number in this log, or −1."""
        places = self._places(user_ids)
        if self.users and any(user != "" for user in user_ids):  # A request may name no user.
            doubts.count("user", user_ids, places < 0, self.users)
        return places

    def last_time(self, user_id: str | None, default: int) -> int:
        (place,), store = self._places([user_id]), self.batcher.store
        return int(store["time"][store["all_offsets"][place + 1] - 1]) if place >= 0 else default

    def events(self, user_id: str | None, time: int) -> tuple[pa.ChunkedArray, np.ndarray]:
        """The items and times of one history, oldest first."""
        places, store = self._places([user_id]), self.batcher.store
        rows, mask = self.batcher.rows_before(places, np.array([time]))
        rows = rows[mask][-self.batcher.max_history :]
        return store.own_ids("item", rows), store["time"][rows]

    def _places(self, user_ids: Texts) -> np.ndarray:
        return self.users.places(user_ids) if self.users else np.full(len(user_ids), -1)


@contextmanager
def open_history(
    coder: Coder, given: Any, name: str, doubts: Doubts, owner: str | None = None
) -> Iterator[HistorySource]:
    """The run's own events, or the `given` log. Without a user column, it belongs to `owner`."""
    if given is None:
        yield HistorySource(coder.batcher, coder.vocabularies["user"])
    else:
        with reading(coder.data, name) as reader:
            yield _read_history(reader, coder, given, name, doubts, owner)


def _read_history(
    reader: Reader, coder: Coder, given: Any, name: str, doubts: Doubts, owner: str | None
) -> HistorySource:
    if coder.batcher.ready_made:
        raise UserError("This run takes ready-made histories from each row. Give no history log.")
    if isinstance(given, list) and not given:
        return HistorySource(coder.batcher, None)
    table, data = open_input(reader, coder, given, name), coder.data
    if not first_row(reader.db, f"SELECT 1 FROM {table.relation} LIMIT 1"):
        return HistorySource(coder.batcher, None)
    if owner is not None and not (owner and table.find(data.columns.user, "data.columns.user")):
        table = _with_owner(reader, table, data.columns.user, owner)

    data = replace(data, end="")  # A history may go on past the log that was trained on.
    store, fields = coder.store, coder.batcher.token_fields
    features = [feature for feature in store.features if feature.field in fields]
    label_is_action = "action" in fields and all(f.field != "action" for f in features)
    needs_label = label_is_action or coder.batcher.positive_only
    if not needs_label:
        data = replace(data, columns=replace(data.columns, label=""), label=LabelRule())
    present = feature_columns(table, coder, need_context=False)
    homes = {f: "events" for f in features if f.field in present or f.scope == "context"}
    log = load_events(reader, {"events": table}, data, homes, {}, store.facts["time_format"])
    if needs_label and not log.labelled:
        table.require(data.columns.label, "data.columns.label")
    warn_of_dropped(log.dropped, [table.label_of(part) for part in log.dropped_from] or [log.name])
    return _stored(reader, coder, features, list(homes), label_is_action, doubts)


def _stored(
    reader: Reader,
    coder: Coder,
    features: list[Feature],
    given: list[Feature],
    label_is_action: bool,
    doubts: Doubts,
) -> HistorySource:
    """Writes the loaded events as a store of the token's fields, in the run's codes."""
    data, store = coder.data, coder.store
    folder, db = reader.scratch / "history", reader.db
    folder.mkdir()
    db.execute("CREATE VIEW split_events AS SELECT *, 0::TINYINT AS split FROM events")
    sizes = {f: index_ids(db, f, data, folder, False)["distinct"] for f in ("user", "item")}
    np.save(
        folder / "item_codes.npy",
        coder.vocabularies["item"].codes(open_table(folder, "item")["value"].to_pylist()),
    )
    texts = ["item_id", "user_id", *(feature.field for feature in given)]
    ordered = db.sql(f"""SELECT user_ids.index AS "user", item_ids.index AS item, time, label,
        split, {", ".join(texts)} FROM split_events JOIN user_ids ON user_id = user_ids.value
        JOIN item_ids ON item_id = item_ids.value ORDER BY user_ids.index, time, position""")
    writer = ArrayWriter(folder)
    coded: dict[Feature, list[np.ndarray]] = {feature: [] for feature in features}
    for batch in ordered.to_arrow_reader(16 * CHUNK_ROWS):
        for name in ("user", "item", "time", "label", "split"):
            writer.append(name, batch[name].to_numpy())
        columns = {name: batch[name].to_pylist() for name in texts}
        for feature in features:
            coded[feature].append(coder.feature(feature, columns, doubts))
        if label_is_action:
            writer.append("action", batch["label"].to_numpy().astype(np.int32) + FIRST_CODE)
    for feature, chunks in coded.items():
        width = max(chunk.shape[1] for chunk in chunks)
        codes = np.concatenate([widened(chunk, width) for chunk in chunks])
        if feature.kind == "multi":  # Each event gets a list of its own.
            np.save(folder / f"{feature.field}_lists.npy", codes)
        writer.append(
            feature.field, np.arange(len(codes)) if feature.kind == "multi" else codes[:, 0]
        )
    build_indexes(folder, sizes["user"], sizes["item"], labelled=True)
    events = EventStore(folder, store.facts)
    return HistorySource(
        Batcher(events, coder.data, context=coder.batcher.context),
        Vocabulary(events.tables["user"]),
    )


def _with_owner(reader: Reader, table: Table, name: str, owner: str) -> Table:
    if users := table.find(name, "data.columns.user"):
        (count,) = first_row(reader.db, f"SELECT count(DISTINCT {users}) FROM {table.relation}")
        if count > 1:
            raise UserError(f"The history holds {count:,} users. Say which is meant, with `user`.")
    others = [column for column in table.columns if plain_name(column.name) != plain_name(name)]
    return replace(table, columns=(*others, Column(name, literal(owner))))
