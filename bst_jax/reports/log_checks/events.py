"""These checks look at a log's labels, its times and its repeated rows.

The store is the encoded log. Its behaviour rows are events that only enter histories, and are never
scored.
"""

import re
import time
from collections.abc import Iterator

import numpy as np

from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.reading.times import format_time
from bst_jax.data.store.events import SAMPLE_ROWS

_MAX_REPEATED_SHARE = 0.02  # of all rows
_MAX_LEAKED_SHARE = 0.005  # of the held-out rows
_YEAR_1990 = 631_152_000 * 10**6  # 1 January 1990, in microseconds since 1970
_DAY = 86_400 * 10**6


def missing_labels(dataset: Dataset) -> Iterator[str]:
    """Warns if the log is read without labels, although one of its columns looks like a label."""
    label = dataset.data.columns.label
    likely = dataset.store.schema.likely_labels
    if likely:
        yield (
            f"The log has no column {label!r}, so every row counts as a positive. If "
            f"{' or '.join(map(repr, likely[:5]))} is its label, set data.columns.label to that; "
            "if not, set data.columns.label=''."
        )


def file_order(dataset: Dataset) -> Iterator[str]:
    """Warns if histories hold events with the same timestamp as the row being scored."""
    if dataset.batcher.histories.in_file_order:
        yield (
            "Under data.same_time=file_order, a history holds the earlier rows of its own instant, "
            "such as the rest of a basket. The metrics then count on an order that a live service "
            "may not know. It is meant for comparing with published tables."
        )


def implausible_times(dataset: Dataset) -> Iterator[str]:
    """Warns of times before 1990 or in the future. If all are, it suspects their format."""
    start = dataset.store.schema.start
    end = dataset.store.schema.end
    column = dataset.data.columns.timestamp
    span = f"The times of {column!r} run from {format_time(start)} to {format_time(end)}"
    now = time.time() * 1e6 + 2 * _DAY  # The margin allows for time zones.
    if end < _YEAR_1990 or start > now:
        if not dataset.data.time_format and dataset.batcher.histories.timed:
            yield (
                f"{span}. Check data.columns.timestamp, and set data.time_format: to a pattern "
                "such as '%y%m%d%H' for dates, or to s or ms for a count from some other start."
            )
    elif start < _YEAR_1990 or end > now:
        yield f"{span}. If some are wrong, leave them out with data.start or data.end."


def repeated_rows(dataset: Dataset) -> Iterator[str]:
    """Warns if many rows are copies of others, or if held-out rows have a copy in training."""
    store = dataset.store
    rows = np.arange(min(len(store.users), SAMPLE_ROWS))
    rows = rows[~store.is_behaviour(rows)]
    if len(rows) < 2:
        return
    label_names = [name for name in store.arrays if re.fullmatch(r"label|action|outcome_\d+", name)]
    labels = [store.field_values(name) for name in sorted(label_names)]
    keys = np.stack([array[rows] for array in (*labels, store.items, store.times, store.users)])
    splits = store.split_numbers[rows]

    # Sorting puts the copies of a row next to each other, in the order of their splits.
    order = np.lexsort((splits, *keys))
    is_copy = ~np.diff(keys[:, order]).any(axis=0)
    is_in_another_split = np.diff(splits[order]) != 0
    leaked = int((is_copy & is_in_another_split).sum())
    held_out = (splits > 0).sum()
    if is_copy.mean() > _MAX_REPEATED_SHARE or leaked > _MAX_LEAKED_SHARE * held_out:
        leak = f"{leaked:,} have a copy in an earlier split, which raises the AUC. "
        yield (
            f"{is_copy.mean():.1%} of the rows repeat another's user, item, time and label. "
            f"{leak if leaked else ''}Unless they are separate events, set "
            "data.drop_repeats=True."
        )
