"""Every split's examples by item and then by time, from which the items' live counts are read."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import WHOLE_SHARE
from bst_jax.core.chunks import row_numbers
from bst_jax.data.draws import first_not_below
from bst_jax.data.reading import sql
from bst_jax.data.store.events import ArrayWriter, EventStore, open_array
from bst_jax.data.store.indexes import changes, whole_instants
from bst_jax.data.store.position_bias import PositionBias

_ROWS_AT_ONCE = 1_000_000
_PREFIX = "by_item_"


class ItemEvents(NamedTuple):
    """Item i's rows are offsets[i] to offsets[i + 1]. Those of an instant go by label and share."""

    offsets: np.ndarray
    times: np.ndarray
    clicks_before: np.ndarray  # the running sum of the labels, from 0
    click_times: np.ndarray
    shares_before: np.ndarray  # the running sum of the rows' shares of their user's instant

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
        labels, shares = np.diff(self.clicks_before).astype(np.int8), np.diff(self.shares_before)
        return pa.table({"item": items, "time": self.times, "label": labels, "share": shares})

    def before(self, items: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and the stop of each item's earlier rows. The item −1 has none."""
        stop = self.offsets.take(items + 1)
        start = np.where(items < 0, stop, self.offsets.take(items))
        # A live request comes after most items' last row, which needs no search.
        late = np.flatnonzero((stop > start) & (self.times.take(stop - 1) >= times))
        stop[late] = first_not_below(self.times, start[late], stop[late], times[late])
        return start, stop

    def changed(self, removed: pa.Table, added: pa.Table, items: int) -> "ItemEvents":
        """Without and with some `counted_rows`, in a catalogue of this size."""
        sizes = np.pad(np.diff(self.offsets), (0, items + 1 - len(self.offsets)))
        offsets, click = np.r_[0, sizes.cumsum()], 2 * WHOLE_SHARE
        marks = np.diff(self.clicks_before) * click + np.diff(self.shares_before)

        def places(rows: pa.Table) -> tuple[np.ndarray, ...]:
            rows = rows.sort_by([(name, "ascending") for name in rows.column_names])
            item, time, label, share = (x.to_numpy().astype(np.int64) for x in rows.columns)
            start, stop = (
                first_not_below(self.times, offsets[item], offsets[item + 1], time + after)
                for after in (0, 1)
            )
            own = label * click + share
            return first_not_below(marks, start, stop, own), item, time, own

        gone, of_gone, _, _ = places(removed)
        gone += np.arange(len(gone)) - gone.searchsorted(gone)  # Copies follow each other.
        at, item, time, own = places(added)
        at -= gone.searchsorted(at)
        times, marks = (
            np.insert(np.delete(old, gone), at, new)
            for old, new in ((self.times, time), (marks, own))
        )
        sizes += np.bincount(item, minlength=items) - np.bincount(of_gone, minlength=items)
        labels, shares = np.divmod(marks, click)
        offsets, clicks_before, shares_before = (
            np.r_[0, x.cumsum()] for x in (sizes, labels, shares)
        )
        return ItemEvents(offsets, times, clicks_before, times[labels > 0], shares_before)


class Outcomes(NamedTuple):
    """What some examples tell of their items. Each entry counts from a delay after its time."""

    places: np.ndarray  # among the examples
    times: np.ndarray
    labels: np.ndarray


def outcomes_of(columns: Mapping[str, np.ndarray], rows: np.ndarray, delay: int) -> Outcomes:
    """An entry for each of these examples, at its own time, and one for each late click.

    A click is late if it comes after the delay. Its row then counts as not clicked, since a row
    that was missing until its click would give the click away. The click's own entry is dated so
    that it counts from when it happened.
    """
    places = np.arange(len(rows))
    starts = columns["time"][rows]
    times = starts + columns["lag"][rows] if "lag" in columns else starts
    labels = columns["label"][rows]
    if "label_lag" not in columns:
        return Outcomes(places, times, labels)
    click_times = starts + columns["label_lag"][rows] - delay
    is_late = click_times > times
    return Outcomes(
        np.r_[places, places[is_late]],
        np.r_[times, click_times[is_late]],
        np.r_[labels * ~is_late, labels[is_late]],
    )


def counted_rows(
    columns: Mapping[str, np.ndarray], rows: np.ndarray, delay: int, bias: PositionBias | None
) -> pa.Table:
    """The item, time, label and share of the `outcomes_of` the labelled examples among some rows.

    These must be all the rows of their users' instants.
    """
    if "behaviour" in columns:
        rows = rows[~columns["behaviour"][rows]]
    instants = changes(columns["user"][rows], columns["time"][rows]).cumsum()
    sizes = np.bincount(instants)[instants]
    shares = bias.shares(columns["shown"][rows], sizes) if bias else 1 / sizes
    shares = np.maximum(WHOLE_SHARE * shares, bool(bias)).astype(np.int32)
    places, times, labels = outcomes_of(columns, rows, delay)
    rows = rows[places]
    items = columns["item"][rows]
    table = pa.table({"item": items, "time": times, "label": labels, "share": shares[places]})
    return table.filter(columns["outcome_0"][rows] >= 0) if "outcome_0" in columns else table


def index_items(folder: Path, items: int, delay: int, bias: PositionBias | None) -> None:
    """Adds the `ItemEvents` to a store's folder. The sort spills to disk."""
    columns = {path.stem: open_array(folder, path.stem) for path in folder.glob("*.npy")}
    chunks = whole_instants(columns["user"], columns["time"], columns["all_offsets"])
    tables = (counted_rows(columns, row_numbers(chunk), delay, bias) for chunk in chunks)
    batches = (batch for table in tables for batch in table.to_batches())
    writer, sizes = ArrayWriter(folder), np.zeros(items, np.int64)
    sums = {"clicks_before": np.zeros(1, np.int64), "shares_before": np.zeros(1, np.int64)}
    for name, zero in sums.items():
        writer.append(_PREFIX + name, zero)
    with TemporaryDirectory(dir=folder) as scratch, sql.connect(Path(scratch)) as db:
        schema = counted_rows(columns, np.arange(0), delay, bias).schema
        db.register("counted", pa.RecordBatchReader.from_batches(schema, batches))
        for batch in db.sql("FROM counted ORDER BY ALL").to_arrow_reader(_ROWS_AT_ONCE):
            item, time, label, share = (column.to_numpy() for column in batch.columns)
            sizes[item[0] : item[-1] + 1] += np.bincount(item - item[0])
            sums = {
                k: x[-1] + own.cumsum()
                for (k, x), own in zip(sums.items(), (label, share), strict=True)
            }
            for name, array in (sums | {"times": time, "click_times": time[label > 0]}).items():
                writer.append(_PREFIX + name, array)
    writer.append(_PREFIX + "offsets", np.r_[0, sizes.cumsum()])
