"""The event store: a log sorted by user and time, integer-coded and memory-mapped.

One `.npy` file a column: `user` and `item` (numbers among all the log's ids), `time`
(microseconds), `label`, `split`, each feature's code, ready-made histories (`past_*`), and in an
update or a refit `trained`. Beside them lie indexes (see `indexes.py`), vocabularies and side
tables as Parquet, `facts.json` and `digests.json`. A run's folder keeps its store, so a change here
needs a new format version there.
"""

import copy
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.core.files import read_json
from bst_jax.data.features import Feature

SAMPLE_ROWS = 1_000_000
_MAPPED_BYTES = (
    2**24
)  # Smaller arrays are copied, so that overwriting their files cannot touch them.


class EventStore:
    """Opens all its files at once, so that its folder can be moved or replaced afterwards."""

    def __init__(self, folder: Path, facts: dict | None = None) -> None:
        self.folder = folder
        self.facts = facts or read_json(folder / "facts.json")
        self.features = [Feature(**feature) for feature in self.facts["features"]]
        self.labelled: bool = self.facts["labelled"]
        self.outcomes: tuple[str, ...] = tuple(self.facts.get("outcomes", ()))  # if several
        arrays = {path.stem: open_array(folder, path.stem) for path in folder.glob("*.npy")}
        self._arrays = {k: x if x.nbytes > _MAPPED_BYTES else x.copy() for k, x in arrays.items()}
        self.tables = {
            path.stem: open_table(folder, path.stem) for path in folder.glob("*.parquet")
        }

    def holding(self, arrays: dict[str, np.ndarray], tables: dict[str, pa.Table]) -> "EventStore":
        """A store in memory of other events, in this one's codes."""
        other = copy.copy(self)
        other._arrays, other.tables = arrays, tables
        return other

    def replacing(self, arrays: dict[str, np.ndarray], facts: dict) -> "EventStore":
        other = self.holding(self._arrays | arrays, self.tables)
        other.facts = self.facts | facts
        return other

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    @property
    def end(self) -> int:
        """The time of the last event."""
        return max(split["end"] for split in self.facts["splits"].values())

    def already_trained(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows the weights that a run starts from have trained on."""
        if "trained" in self:
            return self["trained"].take(rows)
        until = self.facts.get("trained_until")  # All that format version 2 has.
        return np.zeros(len(rows), bool) if until is None else self["time"].take(rows) <= until

    def has(self, field: str) -> bool:
        return field in self.facts["fields"]

    def table_rows(self, field: str) -> int:
        return self.facts["fields"][field]["rows"]

    @property
    def generations(self) -> list[dict[str, int]]:
        """Each field's table rows in the runs that this one trains on from, and then in its own."""
        own = {field: facts["rows"] for field, facts in self.facts["fields"].items()}
        return [*self.facts.get("earlier_rows", ()), own]

    def sample(self, split: str) -> np.ndarray:
        """Up to SAMPLE_ROWS evenly spaced rows of a split."""
        rows = self[f"{split}_rows"]
        return rows[:: len(rows) // SAMPLE_ROWS + 1]

    def with_main_label(self, rows: np.ndarray) -> np.ndarray:
        """Of several labels, the main one may be missing."""
        return rows[self["outcome_0"].take(rows) >= 0] if self.outcomes else rows

    def codes(self, field: str, rows: np.ndarray) -> np.ndarray:
        values = self[field].take(rows)
        return self[f"{field}_codes"].take(values) if field in ("user", "item") else values

    def own_ids(self, field: str, rows: np.ndarray) -> pa.ChunkedArray:
        """The log's own text for the user or the item of each row."""
        return self.tables[field]["value"].take(self[field][rows])


def open_table(folder: Path, name: str) -> pa.Table:
    with (folder / f"{name}.parquet").open("rb") as file:
        return pq.ParquetFile(file).read(use_threads=False).combine_chunks()


def open_array(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))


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
