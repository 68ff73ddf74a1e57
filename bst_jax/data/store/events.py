"""The event store is a log that was integer-coded, sorted by user and time, and saved as arrays.

`prepare.py` builds a store once. Everything that makes batches, counts or reports reads it through
`EventStore`. These terms are used throughout the package:

- An *example* is an event that the model is trained or scored on. *Behaviour* is any other event,
  such as a view from a second log. It only enters histories.
- A *field* is one input of the model, such as the item or a declared feature.
- A *number* identifies a user, an item or a categorical value among all those of the log. A *code*
  is a row of an embedding table. Rare values have their own numbers, but share the code UNKNOWN.
  Events hold numbers, so a value can get a code later without a change to any event.
- A *request* is one list of items that was shown to a user at once.
- An *update* continues training an earlier run's model on a newer log.

A store's folder holds these files:

    <name>.npy        an array; the attributes of `EventArrays` say what each one holds
    <field>.parquet   a vocabulary: each value's text and code, in the order of their numbers
    users.parquet, items.parquet    the side tables, if the log came with them
    requests.parquet  the text of the held-out requests' ids
    facts.json        the `Schema`
    digests.json      a digest of each file, by which damage is detected

A run's folder keeps its store, so a change to these files needs a new format version there.
"""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bst_jax.core.batch import FIRST_CODE, IDENTITY, UNKNOWN
from bst_jax.core.chunks import map_in_chunks
from bst_jax.core.files import read_json
from bst_jax.data.draws import first_not_below
from bst_jax.data.store.schema import Schema

if TYPE_CHECKING:
    from bst_jax.data.store.recent_entries import RecentEntries

SAMPLE_ROWS = 1_000_000
# These are the arrays that histories and counts read, besides those of the fields.
EVENT_ARRAYS = (
    *("user", "item", "time", "label"),  # Every store has these.
    *("behaviour", "outcome_0", "request", "shown", "lag", "label_lag"),
)
ID_FIELDS = ("user", "item")
KNOWN_AT = "known_at"  # the name of `EventArrays.known_at`
# Larger arrays are memory-mapped. Smaller ones are copied, so that overwriting their files cannot
# change them.
_MAX_COPIED_BYTES = 2**24


class _Array:
    """This attribute of `EventArrays` stands for the array of one file."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name

    def __get__(self, events: "EventArrays", owner: type) -> np.ndarray:
        return events.arrays[self._file_name]


class _OptionalArray:
    """This attribute of `EventArrays` stands for an array that only some logs have, or is None."""

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name

    def __get__(self, events: "EventArrays", owner: type) -> np.ndarray | None:
        return events.arrays.get(self._file_name)


class EventArrays:
    """An `EventArrays` gives typed names to a dict of arrays that have one row for each event.

    It copies nothing. Use it for events that are not in a store yet: `EventArrays(arrays).times`.
    All times and lags are in microseconds, and times count from 1970, UTC.
    """

    # Every event has these.
    users = _Array("user")  # the user's number
    items = _Array("item")  # the item's number
    times = _Array("time")  # The rows of a request all have the time at which it started.
    labels = _Array("label")  # 1 for a positive event, and otherwise 0
    split_numbers = _Array("split")  # the index of the event's split in SPLITS

    # The events of some logs have these.
    actions = _OptionalArray("action")  # the number of the action, such as a view or a purchase
    weights = _OptionalArray("weight")  # the example's weight in the loss
    request_keys = _OptionalArray("request")  # a hash of the request's id
    display_positions = _OptionalArray("shown")  # where in its list the item was shown
    request_lags = _OptionalArray("lag")  # from `times` to the time that the log gives the row
    click_lags = _OptionalArray("label_lag")  # from `times` to the click, if clicks are log rows
    behaviour_flags = _OptionalArray("behaviour")  # True for behaviour, False for an example
    trained_flags = _OptionalArray("trained")  # True if the starting weights have seen the row
    main_outcomes = _OptionalArray("outcome_0")  # the first of several labels, or −1 if missing
    true_probabilities = _OptionalArray("truth")  # the chance of a click, in a simulated log
    known_at = _OptionalArray(KNOWN_AT)  # when the event became known; see `known_order.py`

    # These map the number of a user or an item to its code.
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

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays

    @property
    def event_count(self) -> int:
        """This is the number of events, with behaviour included."""
        return len(self.users)

    @property
    def user_count(self) -> int:
        """This is the number of distinct users."""
        return len(self.user_offsets) - 1

    @property
    def item_count(self) -> int:
        """This is the number of distinct items."""
        return len(self.item_codes)

    @property
    def ordering_times(self) -> np.ndarray:
        """These are the times by which each user's rows are sorted."""
        known_at = self.known_at
        return self.times if known_at is None else known_at

    def split_rows(self, split: str) -> np.ndarray:
        """Returns the rows of the examples of "train", "valid" or "test"."""
        return self.arrays[f"{split}_rows"]

    def outcome_labels(self, number: int) -> np.ndarray:
        """Returns each event's label for one of several outcomes: 0, 1, or −1 if it is missing."""
        return self.arrays[f"outcome_{number}"]

    def field_values(self, field: str) -> np.ndarray:
        """Returns each event's value in a field.

        That is a number for the user, the item and a categorical feature, a row of `field_lists`
        for a field that holds lists or vectors, and a code for any other field.
        """
        return self.arrays[field]

    def field_lists(self, field: str) -> np.ndarray:
        """Returns a field's distinct lists, as a padded row of numbers each, or its vectors."""
        return self.arrays[f"{field}_lists"]

    def field_basis(self, field: str) -> np.ndarray:
        """Returns the projection of a field that holds vectors. See `vectors.fitted_basis`."""
        return self.arrays[f"{field}_basis"]

    def id_codes(self, field: str) -> np.ndarray:
        """Returns the code of each number, for one of a store's `vocabulary_fields`.

        A value without an embedding has UNKNOWN. In a feature, the numbers PADDING and UNKNOWN
        stand for no value and for a missing one, and are their own codes.
        """
        return self.arrays[f"{field}_codes"]

    def ready_made_histories(self, field: str, length: int) -> np.ndarray:
        """Returns the histories that came with the log's rows, as codes of shape [events, length].

        They are padded on the left. `length` is the `data.max_history` that built the store.
        """
        return self.arrays[f"past_{field}"].reshape(-1, length)

    def logged_times(self, rows: np.ndarray) -> np.ndarray:
        """Returns the times that the log gave some rows, which may be later than a request's."""
        times = self.times.take(rows)
        return times if self.request_lags is None else times + self.request_lags.take(rows)

    def is_behaviour(self, rows: np.ndarray) -> np.ndarray:
        """Returns True for each row that is behaviour, and False for each example."""
        flags = self.behaviour_flags
        return np.zeros(rows.shape, bool) if flags is None else flags.take(rows)

    def example_flags(self) -> np.ndarray:
        """Returns True for each of all the events that is an example, and False for behaviour."""
        flags = self.behaviour_flags
        return np.ones(self.event_count, bool) if flags is None else ~flags

    def user_flags_by_event(self, flags: np.ndarray) -> np.ndarray:
        """Returns each event's user's flag, given one flag for each user."""
        return np.repeat(flags, np.diff(self.user_offsets))

    def already_trained(self, rows: np.ndarray) -> np.ndarray:
        """Returns True for each row on which the weights that a run starts from were trained."""
        flags = self.trained_flags
        return np.zeros(len(rows), bool) if flags is None else flags.take(rows)

    def stops_before(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns each user's first row that is not before the given time.

        If all of the user's rows are before it, that is the row after their last one.
        """
        users = np.maximum(users, 0)
        starts = self.user_offsets.take(users)
        ends = self.user_offsets.take(users + 1)
        return first_not_below(self.ordering_times, starts, ends, times)


class EventStore(EventArrays):
    """An `EventStore` is a prepared log: its arrays, its vocabularies and its `Schema`.

    The events are sorted by user and then by time. The store opens all its files at once, so its
    folder can be moved or replaced afterwards.

    Code that reads events uses the named attributes. `arrays` and `tables`, which are keyed by file
    name, are for code that copies or writes all of them.
    """

    # Only serving sets this, on a copy in memory. It has the changes that the live counts' arrays
    # do not hold yet.
    recent_entries: "RecentEntries | None" = None

    def __init__(self, folder: Path, schema: Schema | None = None) -> None:
        """Opens the store in a folder. A `schema` takes the place of the folder's facts.json."""
        self.folder = folder
        self.schema = schema or Schema.from_json(read_json(folder / "facts.json"))
        self.features = self.schema.features
        self.labelled = self.schema.labelled
        self.outcomes = tuple(self.schema.outcomes)
        self.list_fields = {feature.field for feature in self.features if feature.holds_lists}
        self.tables = {
            path.stem: open_table(folder, path.stem) for path in folder.glob("*.parquet")
        }
        arrays = {
            name: array if array.nbytes > _MAX_COPIED_BYTES else array.copy()
            for name, array in open_arrays(folder).items()
        }
        for field in self.vocabulary_fields:
            if f"{field}_codes" not in arrays:  # The events hold codes, as in formats 1 to 3.
                arrays[f"{field}_codes"] = np.arange(self.table_rows(field), dtype=np.int32)
        super().__init__(arrays)

    def replacing(self, **parts: Any) -> "EventStore":
        """Returns a copy in memory that has other `arrays`, other `tables` or another `schema`."""
        other = copy.copy(self)
        vars(other).update(parts)
        return other

    # The fields.

    def has(self, field: str) -> bool:
        """Returns whether the store has this field."""
        return field in self.schema.fields

    @property
    def vocabulary_fields(self) -> list[str]:
        """These fields' values have numbers: the user, the item, and categorical features or lists.

        The action is among them if the log has a column for it.
        """
        features = (feature for feature in self.features if feature.has_vocabulary)
        return [*ID_FIELDS, *(feature.field for feature in features)]

    def table_rows(self, field: str) -> int:
        """Returns the number of rows of the field's embedding table, with any spare ones."""
        return self.schema.fields[field].rows

    def first_free_code(self, field: str) -> int:
        """Returns the code after the highest one in use, for one of the `vocabulary_fields`."""
        highest = int(self.id_codes(field).max(initial=UNKNOWN))
        absent = self.absent_ids(field)
        if absent:
            highest = max(highest, pc.max(absent["code"]).as_py())
        return highest + 1

    def with_codes(self, field: str, codes: np.ndarray) -> "EventStore":
        """Returns a copy whose `id_codes` are this very array, and whose vocabulary agrees."""
        listed_codes = codes[first_number(field) :].astype(np.int32)
        table = pa.table({"value": self.field_texts(field), "code": listed_codes})
        arrays = self.arrays | {f"{field}_codes": codes}
        return self.replacing(arrays=arrays, tables=self.tables | {field: table})

    def value_numbers(self, field: str, rows: np.ndarray) -> np.ndarray:
        """Returns the numbers of the rows' values, with one more axis if the field holds lists."""
        values = self.field_values(field).take(rows)
        return self.field_lists(field)[values] if field in self.list_fields else values

    def codes(self, field: str, rows: np.ndarray, training: bool = False) -> np.ndarray:
        """Returns a field's codes in the shape of `rows`, with one more axis if it holds lists.

        With `training`, lists are only as wide as the longest one in the training rows.
        """
        if field == IDENTITY:
            return self.items.take(rows) + FIRST_CODE
        values = self.field_values(field).take(rows)
        if field in self.list_fields:
            width = self.schema.fields[field].longest_in_training if training else None
            values = self.field_lists(field)[values, :width]
        code_by_number = self.arrays.get(f"{field}_codes")
        return values if code_by_number is None else code_by_number.take(values)

    def target_codes(self, field: str, rows: np.ndarray, training: bool = False) -> np.ndarray:
        """Returns a field's codes as [rows, K] for a batch's targets. K is 1 except for lists."""
        codes = self.codes(field, rows, training)
        return codes if field in self.list_fields else codes[:, None]

    # The texts behind the numbers and the codes.

    @property
    def user_ids(self) -> pa.ChunkedArray:
        """These are the log's ids of the users, in the order of their numbers."""
        return self.field_texts("user")

    @property
    def item_ids(self) -> pa.ChunkedArray:
        """These are the log's ids of the items, in the order of their numbers."""
        return self.field_texts("item")

    def vocabulary_table(self, field: str) -> pa.Table | None:
        """Returns the table of a field's `value` and `code`, or None without a vocabulary."""
        return self.tables.get(field)

    def coded_values(self, field: str) -> pa.Table:
        """Returns the rows of a field's vocabulary whose values have an embedding."""
        table = self.tables[field]
        return table.filter(pc.greater_equal(table["code"], FIRST_CODE))

    def absent_ids(self, field: str) -> pa.Table | None:
        """Returns the users or items that an earlier run knew and this log lacks, with their codes.

        Only the store of an update has such a table.
        """
        return self.tables.get(f"{field}_absent")

    def field_texts(self, field: str) -> pa.ChunkedArray:
        """Returns the text of each value in a field's vocabulary, from its `first_number` on."""
        return self.tables[field]["value"]

    def side_table(self, name: str) -> pa.Table:
        """Returns the side table "users" or "items": the id, and then a column for each field."""
        return self.tables[name]

    def raw_ids(self, field: str, rows: np.ndarray) -> pa.ChunkedArray:
        """Returns the log's id of each row's user or item, as text."""
        return self.field_texts(field).take(self.field_values(field)[rows])

    def request_ids(self, rows: np.ndarray) -> pa.ChunkedArray:
        """Returns the log's id of each row's request, as text.

        The store keeps the ids of held-out requests only, so a training row may get a null.
        """
        assert self.request_keys is not None
        table = self.tables["requests"]
        sorted_keys = table["key"].to_numpy()
        row_keys = self.request_keys.take(rows)
        starts = sorted_keys.searchsorted(row_keys, "left")
        stops = sorted_keys.searchsorted(row_keys, "right")
        return table["value"].take(pa.array(starts, mask=starts == stops))

    # Selections of rows.

    def sample(self, split: str) -> np.ndarray:
        """Returns up to SAMPLE_ROWS evenly spaced rows of a split."""
        return evenly_sampled(self.split_rows(split))

    def rows_with_main_label(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows that have the main label. It can be missing where a log has several."""
        if not self.outcomes:
            return rows
        return rows[self.outcome_labels(0).take(rows) >= 0]

    def lookup_arrays(self) -> dict[str, np.ndarray]:
        """Returns the codes and the lists that events refer to. No order of events changes them."""
        suffixes = ("_codes", "_lists")
        return {name: array for name, array in self.arrays.items() if name.endswith(suffixes)}

    def event_arrays_at(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns a copy of some rows of every array that histories and counts read."""
        copies = {}
        for name in dict.fromkeys((*EVENT_ARRAYS, *self.schema.fields)):
            # Events that were given to a loaded model bring only the fields that histories read.
            # The other fields' arrays are then missing or too short, and are left out.
            if len(self.arrays.get(name, ())) == self.event_count:
                copies[name] = map_in_chunks(self.arrays[name].take, rows)
        return copies


def first_number(field: str) -> int:
    """Returns the number of the first value in a field's vocabulary.

    An event always has a user and an item. A feature keeps two numbers for PADDING and UNKNOWN.
    """
    return 0 if field in ID_FIELDS else FIRST_CODE


def evenly_sampled(rows: np.ndarray) -> np.ndarray:
    """Returns up to SAMPLE_ROWS of these rows, evenly spaced."""
    return rows[:: len(rows) // SAMPLE_ROWS + 1]


def open_table(folder: Path, name: str) -> pa.Table:
    """Reads one of a store's Parquet tables into memory."""
    with (folder / f"{name}.parquet").open("rb") as file:
        return pq.ParquetFile(file).read(use_threads=False).combine_chunks()


def write_table(folder: Path, name: str, table: pa.Table) -> None:
    """Writes one of a store's Parquet tables."""
    with (folder / f"{name}.parquet").open("wb") as file:
        pq.write_table(table, file)


def open_array(folder: Path, name: str) -> np.ndarray:
    """Maps one of a store's arrays into memory, for reading only."""
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))


def open_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Maps all the arrays in a folder into memory. The store may still be under construction."""
    return {path.stem: open_array(folder, path.stem) for path in folder.glob("*.npy")}


class ArrayWriter:
    """An `ArrayWriter` appends to one-dimensional `.npy` files, without holding them in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lengths: dict[str, int] = {}

    def append(self, name: str, values: np.ndarray) -> None:
        """Appends values to `<name>.npy`. The first call for a name starts the file anew."""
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
            file.seek(0, os.SEEK_END)
            file.write(np.ascontiguousarray(values).data)
