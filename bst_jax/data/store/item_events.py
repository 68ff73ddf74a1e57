"""Every split's examples by item and then by time, from which the items' live counts are read."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bst_jax.data.draws import first_not_below
from bst_jax.data.reading import sql
from bst_jax.data.store.events import ArrayWriter, EventStore, open_array

_ROWS_AT_ONCE = 1_000_000
_PREFIX = "by_item_"


class ItemEvents(NamedTuple):
    """Item i's rows are offsets[i] to offsets[i + 1]. Within an instant, the clicks come last."""

    offsets: np.ndarray
    times: np.ndarray
    clicks_before: np.ndarray  # the running sum of the labels, from 0
    click_times: np.ndarray

    @classmethod
    def of(cls, store: EventStore) -> Self:
        return cls(*(store[_PREFIX + name] for name in cls._fields))

    @staticmethod
    def exist_in(store: EventStore) -> bool:
        return _PREFIX + "times" in store.arrays

    def arrays(self) -> dict[str, np.ndarray]:
        return {_PREFIX + name: array for name, array in self._asdict().items()}

    def table(self, ids: pa.ChunkedArray) -> pa.Table:
        """For an export."""
        items = ids.take(np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets)))
        labels = np.diff(self.clicks_before).astype(np.int8)
        return pa.table({"item": items, "time": self.times, "label": labels})

    def before(self, items: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and the stop of each item's earlier rows. The item −1 has none."""
        stop = self.offsets.take(items + 1)
        start = np.where(items < 0, stop, self.offsets.take(items))
        # A live request comes after most items' last row, which needs no search.
        late = np.flatnonzero((stop > start) & (self.times.take(stop - 1) >= times))
        stop[late] = first_not_below(self.times, start[late], stop[late], times[late])
        return start, stop

    def changed(self, removed: pa.Table, added: pa.Table, items: int) -> "ItemEvents":
        """Without and with some rows, given as `counted_rows`, in a catalogue of this size."""
        sizes = np.pad(np.diff(self.offsets), (0, items + 1 - len(self.offsets)))
        offsets, labels = np.r_[0, sizes.cumsum()], np.diff(self.clicks_before).astype(np.int8)

        def places(rows: pa.Table) -> tuple[np.ndarray, ...]:
            rows = rows.sort_by([(name, "ascending") for name in rows.column_names])
            item, time, label = (column.to_numpy() for column in rows.columns)
            start, stop = (
                first_not_below(self.times, offsets[item], offsets[item + 1], time + after)
                for after in (0, 1)
            )
            return first_not_below(labels, start, stop, label), item, time, label

        gone, of_gone, _, _ = places(removed)
        gone += np.arange(len(gone)) - gone.searchsorted(gone)  # Copies follow each other.
        at, item, time, label = places(added)
        at -= gone.searchsorted(at)
        times, labels = (
            np.insert(np.delete(old, gone), at, new)
            for old, new in ((self.times, time), (labels, label))
        )
        sizes += np.bincount(item, minlength=items) - np.bincount(of_gone, minlength=items)
        return ItemEvents(
            np.r_[0, sizes.cumsum()], times, np.r_[0, labels.cumsum()], times[labels > 0]
        )


def counted_rows(columns: Mapping[str, np.ndarray], rows: np.ndarray | slice) -> pa.Table:
    """The item, own time and label of those among a store's rows that are labelled examples."""
    item, time, label = (columns[name][rows] for name in ("item", "time", "label"))
    kept = np.ones(len(item), bool)
    if "lag" in columns:
        time = time + columns["lag"][rows]
    if "behaviour" in columns:
        kept &= ~columns["behaviour"][rows]
    if "outcome_0" in columns:
        kept &= columns["outcome_0"][rows] >= 0
    return pa.table({"item": item[kept], "time": time[kept], "label": label[kept]})


def index_items(folder: Path, items: int) -> None:
    """Adds the `ItemEvents` to a store's folder. The sort spills to disk."""
    columns = {path.stem: open_array(folder, path.stem) for path in folder.glob("*.npy")}

    def chunks() -> Iterator[pa.RecordBatch]:
        for start in range(0, len(columns["item"]), _ROWS_AT_ONCE):
            yield from counted_rows(columns, slice(start, start + _ROWS_AT_ONCE)).to_batches()

    writer, sizes, clicks = ArrayWriter(folder), np.zeros(items, np.int64), np.zeros(1, np.int64)
    writer.append(_PREFIX + "clicks_before", clicks)
    with TemporaryDirectory(dir=folder) as scratch, sql.connect(Path(scratch)) as db:
        schema = counted_rows(columns, slice(0)).schema
        db.register("counted", pa.RecordBatchReader.from_batches(schema, chunks()))
        for batch in db.sql("FROM counted ORDER BY ALL").to_arrow_reader(_ROWS_AT_ONCE):
            item, time, label = (column.to_numpy() for column in batch.columns)
            sizes[item[0] : item[-1] + 1] += np.bincount(item - item[0])
            clicks = clicks[-1] + label.cumsum()
            writer.append(_PREFIX + "times", time)
            writer.append(_PREFIX + "clicks_before", clicks)
            writer.append(_PREFIX + "click_times", time[label > 0])
    writer.append(_PREFIX + "offsets", np.r_[0, sizes.cumsum()])
