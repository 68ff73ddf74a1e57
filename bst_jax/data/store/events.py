"""The event store: a log sorted by user and time, integer-coded and memory-mapped.

One `.npy` file a column: `user` and `item` (numbers among all the log's ids), `time`
(microseconds), `label`, `split`, each feature's code, and ready-made histories (`past_*`). Beside
them lie indexes (see `indexes.py`), vocabularies and side tables as Parquet, and `facts.json`.
A run's folder keeps its store, so a change here needs a new format version there.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.data.features import Feature

SAMPLE_ROWS = 1_000_000


class EventStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts = json.loads((folder / "facts.json").read_text(encoding="utf-8"))
        self.features = [Feature(**feature) for feature in self.facts["features"]]
        self.labelled: bool = self.facts["labelled"]
        self._arrays = {path.stem: open_array(folder, path.stem) for path in folder.glob("*.npy")}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def has(self, field: str) -> bool:
        return field in self.facts["fields"]

    def table_rows(self, field: str) -> int:
        return self.facts["fields"][field]["rows"]

    def sample(self, split: str) -> np.ndarray:
        """Up to SAMPLE_ROWS evenly spaced rows of a split."""
        rows = self[f"{split}_rows"]
        return rows[:: len(rows) // SAMPLE_ROWS + 1]

    def codes(self, field: str, rows: np.ndarray) -> np.ndarray:
        values = self[field].take(rows)
        return self[f"{field}_codes"].take(values) if field in ("user", "item") else values

    def own_ids(self, field: str, rows: np.ndarray) -> pa.ChunkedArray:
        """The log's own text for the user or the item of each row."""
        with (self.folder / f"{field}.parquet").open("rb") as file:
            return pq.read_table(file)["value"].take(self[field][rows])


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
