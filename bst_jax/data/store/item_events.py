"""This module keeps a log's examples a second time, sorted by item and then by time.

An *example* is an event that is trained or scored on. Two kinds of feature ask what was known of an
item's examples before some time: the live counts (`derived/counts.py`) and the trends
(`derived/trends.py`). `ItemEvents` answers that with one binary search and running sums.

Its unit is an *entry*: an item, a time, a label and a share. An example gives one entry, and a
click that came late gives a second one (see `outcome_entries`). The *share* is the part of its
list's attention that the example had, in units of 1 / WHOLE_SHARE. A list is all of a user's
examples with one timestamp.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from bst_jax.core import chunks
from bst_jax.core.batch import WHOLE_SHARE
from bst_jax.data.draws import first_not_below
from bst_jax.data.reading import sql
from bst_jax.data.store.events import ArrayWriter, EventArrays, EventStore, open_arrays
from bst_jax.data.store.indexes import changes, timestamp_chunks
from bst_jax.data.store.position_bias import PositionBias

_FILE_PREFIX = "by_item_"


class Entries(NamedTuple):
    """These are some entries, with an array for each of their parts. They sort in that order."""

    items: np.ndarray
    times: np.ndarray
    labels: np.ndarray
    shares: np.ndarray

    @classmethod
    def joined(cls, *parts: "Entries") -> Self:
        """Returns the entries of all the parts, one part after the other."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, indexes: np.ndarray) -> "Entries":
        """Returns the entries at these indexes."""
        return Entries(*(column[indexes] for column in self))


class ItemEvents(NamedTuple):
    """An `ItemEvents` holds entries in the order of their item, and then of their time.

    The entries from `start` to `stop` have `clicks_before[stop] - clicks_before[start]` clicks. In
    a store, an item's entries with the same time are sorted by label and then by share.
    """

    offsets: np.ndarray  # Item i has the entries offsets[i] to offsets[i + 1].
    times: np.ndarray
    clicks_before: np.ndarray  # the running sum of the labels, which starts at 0
    click_times: np.ndarray  # the times of only those entries that have the label 1
    shares_before: np.ndarray  # the running sum of the shares, which starts at 0

    @classmethod
    def from_store(cls, store: EventStore) -> Self:
        """Returns the entries that a store keeps for its live counts, from all its splits."""
        return cls(*(store.arrays[_FILE_PREFIX + name] for name in cls._fields))

    @staticmethod
    def exist_in(store: EventStore) -> bool:
        """Returns whether the store keeps such entries. It does with requests or live counts."""
        return _FILE_PREFIX + "times" in store.arrays

    @classmethod
    def from_entries(
        cls, items: np.ndarray, times: np.ndarray, labels: np.ndarray, item_count: int
    ) -> Self:
        """Sorts entries in memory, and gives them shares of 0. Ties keep their order."""
        entries = Entries(items, times, labels, np.zeros(len(times), np.int64))
        entries = entries.take(np.lexsort((times, items)))
        return cls.from_sorted(entries, entries.items.searchsorted(np.arange(item_count + 1)))

    @classmethod
    def from_sorted(cls, entries: Entries, offsets: np.ndarray) -> Self:
        """Takes sorted entries, and the index at which those of each item start."""
        return cls(
            offsets=offsets,
            times=entries.times,
            clicks_before=_running_sum(entries.labels),
            click_times=entries.times[entries.labels > 0],
            shares_before=_running_sum(entries.shares),
        )

    def entries(self, indexes: np.ndarray, items: np.ndarray) -> Entries:
        """Returns the entries at some indexes, which belong to these items."""
        labels = self.clicks_before[1:][indexes] - self.clicks_before[indexes]
        shares = self.shares_before[1:][indexes] - self.shares_before[indexes]
        return Entries(items, self.times[indexes], labels, shares)

    def before(self, items: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start and the stop of each item's entries before the given time.

        The item −1, which stands for one that the store lacks, has no entries.
        """
        stop = self.offsets.take(items + 1)
        start = np.where(items < 0, stop, self.offsets.take(items))
        # A live request comes after most items' last entry, and then there is nothing to search.
        to_search = np.flatnonzero((stop > start) & (self.times.take(stop - 1) >= times))
        stop[to_search] = first_not_below(
            self.times, start[to_search], stop[to_search], times[to_search]
        )
        return start, stop

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays under the names that they have in a store."""
        return {_FILE_PREFIX + name: array for name, array in self._asdict().items()}

    def table(self, ids: pa.ChunkedArray) -> pa.Table:
        """Returns the entries as a table for an export. `ids` has each item's id as text."""
        entry_counts = np.diff(self.offsets)
        items = np.repeat(np.arange(len(entry_counts)), entry_counts)
        return pa.table(
            {
                "item": ids.take(items),
                "time": self.times,
                "label": np.diff(self.clicks_before).astype(np.int8),
                "share": np.diff(self.shares_before),
            }
        )


def _running_sum(values: np.ndarray) -> np.ndarray:
    """Returns the sums of the first 0, 1, ..., len(values) values."""
    sums = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=sums[1:])
    return sums


class Outcomes(NamedTuple):
    """These are the entries of some examples. Each one counts from a delay after its time."""

    examples: np.ndarray  # the index of the entry's example, among those that were given
    times: np.ndarray
    labels: np.ndarray


def outcome_entries(events: EventArrays, rows: np.ndarray, delay: int) -> Outcomes:
    """Returns an entry for each of these examples, and a second one for each late click.

    A click is late if it comes more than `delay` microseconds after its impression. The impression
    then counts as not clicked. Holding it back until its click would leak that a click is coming.
    The click's own entry is dated `delay` before the click, so that it counts from the moment at
    which it happened.

    With a delay of a minute, an impression at 10:00 that is clicked at 10:05 gives an entry with
    the label 0 at 10:00, and one with the label 1 at 10:04. They count from 10:01 and 10:05.
    """
    indexes = np.arange(len(rows))
    request_times = events.times[rows]
    labels = events.labels[rows]
    times = request_times
    if events.request_lags is not None:
        times = request_times + events.request_lags[rows]
    if events.click_lags is None:
        return Outcomes(indexes, times, labels)

    click_entry_times = request_times + events.click_lags[rows] - delay
    is_late = click_entry_times > times
    return Outcomes(
        examples=np.r_[indexes, indexes[is_late]],
        times=np.r_[times, click_entry_times[is_late]],
        labels=np.r_[np.where(is_late, 0, labels), labels[is_late]],
    )


def count_entries(
    columns: dict[str, np.ndarray], rows: np.ndarray, delay: int, bias: PositionBias | None
) -> Entries:
    """Returns the entries of some events.

    An event that only enters histories (behaviour) gives no entry. Neither does an example whose
    main label is missing.

    Args:
        columns: The arrays of events that are sorted by user and time.
        rows: The events to count. They must be whole lists, since a share depends on its list.
        delay: The microseconds after which an example's label is known.
        bias: The attention by display position. Without it, a list's rows get equal shares.
    """
    events = EventArrays(columns)
    if events.behaviour_flags is not None:
        rows = rows[~events.behaviour_flags[rows]]
    shares = _attention_shares(events, rows, bias)
    outcomes = outcome_entries(events, rows, delay)
    entry_rows = rows[outcomes.examples]
    entries = Entries(
        events.items[entry_rows], outcomes.times, outcomes.labels, shares[outcomes.examples]
    )
    if events.main_outcomes is not None:
        return entries.take(events.main_outcomes[entry_rows] >= 0)
    return entries


def _attention_shares(
    events: EventArrays, rows: np.ndarray, bias: PositionBias | None
) -> np.ndarray:
    """Returns each example's share of its list's attention, in units of 1 / WHOLE_SHARE."""
    list_numbers = changes(events.users[rows], events.times[rows]).cumsum()
    list_sizes = np.bincount(list_numbers)[list_numbers]
    if bias is None:
        return (WHOLE_SHARE * (1 / list_sizes)).astype(np.int32)
    assert events.display_positions is not None
    shares = bias.shares(events.display_positions[rows], list_sizes)
    # Even the deepest position gets one unit.
    return np.maximum(WHOLE_SHARE * shares, 1).astype(np.int32)


def index_items(folder: Path, item_count: int, delay: int, bias: PositionBias | None) -> None:
    """Writes the `ItemEvents` of all splits into a store's folder, in bounded memory."""
    writer = ArrayWriter(folder)

    def append(name: str, values: np.ndarray) -> None:
        writer.append(_FILE_PREFIX + name, values)

    events = EventArrays(open_arrays(folder))
    entry_counts = np.zeros(item_count, np.int64)
    clicks_before = np.zeros(1, np.int64)
    shares_before = np.zeros(1, np.int64)
    append("clicks_before", clicks_before)
    append("shares_before", shares_before)
    # DuckDB sorts the entries, and spills to the scratch folder if they do not fit in memory.
    with TemporaryDirectory(dir=folder) as scratch, sql.connect(Path(scratch)) as db:
        db.register("entries", _all_entries(events, delay, bias))
        for batch in db.sql("FROM entries ORDER BY ALL").to_arrow_reader(chunks.CHUNK_ROWS):
            items = batch["items"].to_numpy()
            times = batch["times"].to_numpy()
            labels = batch["labels"].to_numpy()
            entry_counts[items[0] : items[-1] + 1] += np.bincount(items - items[0])
            clicks_before = clicks_before[-1] + labels.cumsum()
            shares_before = shares_before[-1] + batch["shares"].to_numpy().cumsum()
            append("times", times)
            append("click_times", times[labels > 0])
            append("clicks_before", clicks_before)
            append("shares_before", shares_before)
    append("offsets", _running_sum(entry_counts))


def _all_entries(
    events: EventArrays, delay: int, bias: PositionBias | None
) -> pa.RecordBatchReader:
    """Returns a stream of the `count_entries` of all events, which are computed chunk by chunk."""

    def batch(rows: np.ndarray) -> pa.RecordBatch:
        return pa.record_batch(count_entries(events.arrays, rows, delay, bias)._asdict())

    batches = (batch(chunks.row_numbers(chunk)) for chunk in timestamp_chunks(events))
    return pa.RecordBatchReader.from_batches(batch(np.arange(0)).schema, batches)
