"""The event store: a log sorted by user and time, integer-coded and memory-mapped.

One `.npy` file a column: `user` and `item` (numbers among all the log's ids), `time`
(microseconds), `label`, `split`, each feature's code, ready-made histories (`past_*`), and in an
update or a refit `trained`. `shown` is the display position. A log of requests adds `request` (a
hash of the id), and perhaps `lag` (from its start to the row's own time). Where clicks were logged
apart, `label_lag` runs from a row's `time` to its click. `behaviour` marks the events of a second
log. Beside them lie indexes (see `indexes.py` and `item_events.py`), vocabularies and side tables
as Parquet, `facts.json` and `digests.json`. A run's folder keeps its store, so a change here needs
a new format version there.
"""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.core.batch import FIRST_CODE, IDENTITY
from bst_jax.core.chunks import map_in_chunks
from bst_jax.core.files import read_json
from bst_jax.data.draws import first_not_below
from bst_jax.data.store.schema import Schema

SAMPLE_ROWS = 1_000_000
# What histories and counts read of an event, beside its fields. A store may lack the later ones.
EVENT_ARRAYS = (
    *("user", "item", "time", "label"),
    *("behaviour", "outcome_0", "request", "shown", "lag", "label_lag"),
)
KNOWN_AT = "known_at"  # In the stores of `pasts.py`, this array orders a user's rows.
# Smaller arrays are copied, so that overwriting their files cannot touch them.
_MAPPED_BYTES = 2**24


class _Array:
    """An attribute of `EventStore` that stands for the array of one file."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name

    def __get__(self, store: "EventStore", owner: type) -> np.ndarray:
        return store.arrays[self._file_name]


class _OptionalArray:
    """An attribute of `EventStore` that stands for an array that only some logs have."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name

    def __get__(self, store: "EventStore", owner: type) -> np.ndarray | None:
        return store.arrays.get(self._file_name)


class EventStore:
    """A log as arrays with one row for each event, sorted by user and then by time.

    It opens all its files at once, so its folder can be moved or replaced afterwards.
    """

    # Every event has these.
    users = _Array("user")  # the user's number among all the log's users
    items = _Array("item")  # the item's number among all the log's items
    times = _Array("time")  # in microseconds; the rows of a request share the time of its start
    labels = _Array("label")  # 1 for a positive event, and otherwise 0
    split_numbers = _Array("split")  # the place of the event's split in SPLITS

    # The events of some logs have these.
    actions = _OptionalArray("action")  # the code of the action, such as a view or a purchase
    weights = _OptionalArray("weight")  # the example's weight in the loss
    request_keys = _OptionalArray("request")  # a hash of the request's id
    display_positions = _OptionalArray("shown")  # where in its list the item was shown
    request_lags = _OptionalArray("lag")  # from `times` to the row's logged time
    click_lags = _OptionalArray("label_lag")  # from `times` to a click that was logged apart
    behaviour_flags = _OptionalArray("behaviour")  # True for events that only enter histories
    trained_flags = _OptionalArray("trained")  # True if the starting weights have seen the row
    main_outcomes = _OptionalArray("outcome_0")  # the first of several labels, or −1 if missing

    # These map the number of a user or an item to the row of its embedding.
    user_codes = _Array("user_codes")
    item_codes = _Array("item_codes")

    # These are indexes, which `indexes.py` builds and describes.
    train_rows = _Array("train_rows")
    valid_rows = _Array("valid_rows")
    test_rows = _Array("test_rows")
    user_offsets = _Array("all_offsets")
    positive_rows = _Array("positive_rows")
    positive_offsets = _Array("positive_offsets")
    item_rows = _Array("item_rows")

    def __init__(self, folder: Path, schema: Schema | None = None) -> None:
        self.folder, self.schema = folder, schema or Schema.of(read_json(folder / "facts.json"))
        self.features, self.labelled = self.schema.features, self.schema.labelled
        self.outcomes = tuple(self.schema.outcomes)
        self.list_fields = {feature.field for feature in self.features if feature.holds_lists}
        arrays = {path.stem: open_array(folder, path.stem) for path in folder.glob("*.npy")}
        self.arrays = {k: x if x.nbytes > _MAPPED_BYTES else x.copy() for k, x in arrays.items()}
        self.tables = {p.stem: open_table(folder, p.stem) for p in folder.glob("*.parquet")}

    def replacing(self, **parts: Any) -> "EventStore":
        """A copy in memory, with other `arrays`, `tables` or another `schema`."""
        other = copy.copy(self)
        vars(other).update(parts)
        return other

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def split_rows(self, split: str) -> np.ndarray:
        """Returns the rows of the examples of "train", "valid" or "test"."""
        return self.arrays[f"{split}_rows"]

    def field_values(self, field: str) -> np.ndarray:
        """Returns each event's value in a field: a code, or a row of the field's `field_lists`."""
        return self.arrays[field]

    def field_lists(self, field: str) -> np.ndarray:
        """Returns the distinct lists of a field that holds lists, as a padded row of codes each."""
        return self.arrays[f"{field}_lists"]

    def field_basis(self, field: str) -> np.ndarray:
        """Returns the projection of a field that holds vectors."""
        return self.arrays[f"{field}_basis"]

    def column(self, name: str, rows: np.ndarray) -> np.ndarray:
        """An array's values at any number of rows, in bounded memory."""
        return map_in_chunks(self[name].take, rows)

    def at_rows(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The arrays that histories and counts read, at any number of rows."""
        names = dict.fromkeys((*EVENT_ARRAYS, *self.schema.fields))
        # Given and observed events bring only the fields that histories read.
        whole = [name for name in names if len(self.arrays.get(name, ())) == len(self.users)]
        return {name: self.column(name, rows) for name in whole}

    def has(self, field: str) -> bool:
        return field in self.schema.fields

    def table_rows(self, field: str) -> int:
        return self.schema.fields[field].rows

    def already_trained(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows the weights that a run starts from have trained on."""
        return self["trained"].take(rows) if "trained" in self.arrays else np.zeros(len(rows), bool)

    def is_behaviour(self, rows: np.ndarray) -> np.ndarray:
        marks = self.arrays.get("behaviour")
        return np.zeros(rows.shape, bool) if marks is None else marks.take(rows)

    def request_ids(self, rows: np.ndarray) -> pa.ChunkedArray:
        """The log's own text for the request of each held-out row. Others may have none."""
        table, wanted = self.tables["requests"], self["request"].take(rows)
        start, stop = (table["key"].to_numpy().searchsorted(wanted, s) for s in ("left", "right"))
        return table["value"].take(pa.array(start, mask=start == stop))

    def sample(self, split: str) -> np.ndarray:
        """Up to SAMPLE_ROWS evenly spaced rows of a split."""
        rows = self.split_rows(split)
        return rows[:: len(rows) // SAMPLE_ROWS + 1]

    def with_main_label(self, rows: np.ndarray) -> np.ndarray:
        """Of several labels, the main one may be missing."""
        return rows[self["outcome_0"].take(rows) >= 0] if self.outcomes else rows

    @property
    def ordering_times(self) -> np.ndarray:
        """The times by which each user's rows are sorted."""
        return self.arrays.get(KNOWN_AT, self.times)

    def stops_before(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Each user's first row that is not before the time."""
        start, end = (self.user_offsets.take(np.maximum(users, 0) + i) for i in (0, 1))
        return first_not_below(self.ordering_times, start, end, times)

    def codes(self, field: str, rows: np.ndarray, training: bool = False) -> np.ndarray:
        """Shaped like `rows`, with one more axis if the field holds lists."""
        if field == IDENTITY:
            return self.items.take(rows) + FIRST_CODE
        values = self[field].take(rows)
        if field in self.list_fields:
            width = self.schema.fields[field].longest_in_training if training else None
            return self.field_lists(field)[values, :width]
        return self[f"{field}_codes"].take(values) if field in ("user", "item") else values

    def target_codes(self, field: str, rows: np.ndarray, training: bool = False) -> np.ndarray:
        codes = self.codes(field, rows, training)
        return codes if field in self.list_fields else codes[:, None]

    def own_ids(self, field: str, rows: np.ndarray) -> pa.ChunkedArray:
        """The log's own text for the user or the item of each row."""
        return self.tables[field]["value"].take(self[field][rows])


def open_table(folder: Path, name: str) -> pa.Table:
    with (folder / f"{name}.parquet").open("rb") as file:
        return pq.ParquetFile(file).read(use_threads=False).combine_chunks()


def open_array(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))


def open_optional(folder: Path, name: str) -> np.ndarray | None:
    return open_array(folder, name) if (folder / f"{name}.npy").exists() else None


class ArrayWriter:
    """Appends to one-dimensional `.npy` files, without holding them in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lengths: dict[str, int] = {}

    def append(self, name: str, values: np.ndarray) -> None:
        mode = "r+b" if name in self._lengths else "wb"
        self._lengths[name] = self._lengths.get(name, 0) + len(values)
        header = {
            "descr": values.dtype.str,
            "fortran_order": False,
            "shape": (self._lengths[name],),
        }
        with (self._folder / f"{name}.npy").open(mode) as file:
            # NumPy pads the header, so a longer shape overwrites it in place.
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, 2)
            file.write(np.ascontiguousarray(values).data)
