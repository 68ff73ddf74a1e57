"""This module copies the events of settled users from an earlier store into an update's store.

An *update* is a run that continues training an earlier run's model on a newer log, and that run's
store is the *parent*. A user is *settled* if the update changes none of their events, and is
otherwise *open* (see `settled.py`). Only the open users' events are coded and sorted in DuckDB.

The new store numbers its ids, values and lists anew. So a few settled events go through the coding
as *stand-ins*: one for each distinct value of each field. They put those values into the
vocabularies, and show which new number each of the parent's has become.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.data.draws import ranges
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.sql import Connection
from bst_jax.data.store.earlier import load_stand_ins, row_of_each_value
from bst_jax.data.store.events import ID_FIELDS, ArrayWriter, EventStore, open_arrays
from bst_jax.data.store.schema import SplitInfo
from bst_jax.data.store.vocabulary import FittedField


class SettledEvents:
    """These are the events of a parent's settled users. They are all in the training split."""

    def __init__(self, parent: EventStore, is_settled_user: np.ndarray) -> None:
        self._parent = parent
        self._users = np.flatnonzero(is_settled_user)
        self._is_settled = parent.user_flags_by_event(is_settled_user)
        self._fields = [*ID_FIELDS, *(feature.field for feature in parent.features)]

    def added_to(self, splits: dict[str, SplitInfo]) -> dict[str, SplitInfo]:
        """Returns the open users' splits, with the settled examples counted too."""
        is_example = self._is_settled & self._parent.example_flags()
        train = splits["train"]
        events = train.events + int(np.count_nonzero(is_example))
        positives = train.positives + int(self._parent.labels.sum(where=is_example))
        return splits | {"train": replace(train, events=events, positives=positives)}

    @contextmanager
    def standing_in(self, db: Connection, log: Log) -> Iterator[None]:
        """Makes the table `stand_ins`, and adds it to `split_events` until the context ends."""
        load_stand_ins(db, log, self._parent, self._stand_in_rows)
        # The fitting reads the events many times, and the open ones are few enough to keep.
        db.execute("CREATE TABLE open_events AS FROM split_events")
        db.execute("""CREATE OR REPLACE VIEW split_events AS
            FROM open_events UNION ALL BY NAME SELECT *, 0::TINYINT AS split FROM stand_ins""")
        yield
        db.execute("CREATE OR REPLACE VIEW split_events AS FROM open_events")

    @contextmanager
    def splicing(
        self, db: Connection, fields: dict[str, FittedField], folder: Path
    ) -> Iterator[Path]:
        """Yields a folder for the open users' arrays, and then writes all users' into `folder`."""
        new_values = self._new_values(db, fields)
        with TemporaryDirectory(dir=folder) as open_folder:
            yield Path(open_folder)
            self._merge(open_arrays(Path(open_folder)), new_values, ArrayWriter(folder))

    @cached_property
    def _stand_in_rows(self) -> np.ndarray:
        is_stand_in = np.zeros(self._parent.event_count, bool)
        for field in self._fields:
            rows = row_of_each_value(self._parent.field_values(field), self._is_settled)
            is_stand_in[rows[rows >= 0]] = True
        return np.flatnonzero(is_stand_in)

    def _new_values(self, db: Connection, fields: dict[str, FittedField]) -> dict[str, np.ndarray]:
        """Returns, for each field, the new store's value for each of the parent's."""
        selected = ", ".join(f"{fields[name].sql} AS new_{name}" for name in self._fields)
        joins = " ".join(fields[name].join for name in self._fields)
        coded = db.sql(f"SELECT row_index, {selected} FROM stand_ins {joins}").to_arrow_table()
        rows = coded["row_index"].to_numpy() + self._parent.event_count
        new_values = {}
        for name in self._fields:
            old = self._parent.field_values(name).take(rows)
            new = fields[name].encode(coded[f"new_{name}"].to_numpy())
            new_values[name] = np.zeros(old.max() + 1, new.dtype)
            new_values[name][old] = new
        return new_values

    def _merge(
        self, opened: dict[str, np.ndarray], new_values: dict[str, np.ndarray], writer: ArrayWriter
    ) -> None:
        """Writes the open and the settled events in the order of their users' new numbers."""
        new_users = new_values["user"][self._users]
        order = np.argsort(new_users)
        starts = self._parent.user_offsets[self._users[order]]
        stops = self._parent.user_offsets[self._users[order] + 1]
        # Among the settled events alone, and among the open ones, each such user starts here.
        settled_offsets = np.r_[0, np.cumsum(stops - starts)]
        open_offsets = opened["user"].searchsorted(new_users[order])
        open_offsets = np.r_[0, open_offsets[1:], len(opened["user"])]

        def user_end(row: int) -> int:
            return settled_offsets[settled_offsets.searchsorted(row, "right")]

        for chunk in row_chunks(int(settled_offsets[-1]), group_end=user_end):
            first, stop = settled_offsets.searchsorted([chunk.start, chunk.stop])
            _, rows = ranges(starts[first:stop], stops[first:stop])
            open_rows = slice(open_offsets[first], open_offsets[stop])
            users_before = new_users[order[first:stop]].searchsorted(opened["user"][open_rows])
            insert_before = settled_offsets[first + users_before] - chunk.start
            for name, array in opened.items():
                settled = self._settled_values(name, rows, new_values).astype(array.dtype)
                writer.append(name, np.insert(settled, insert_before, array[open_rows]))

    def _settled_values(
        self, name: str, rows: np.ndarray, new_values: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Returns what one of the new store's arrays holds for some of the parent's rows."""
        if name == "trained":
            return ~self._parent.is_behaviour(rows)
        values = self._parent.arrays[name].take(rows)
        return new_values[name].take(values) if name in new_values else values
