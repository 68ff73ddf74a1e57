"""Checks of a log's labels, times and rows."""

import re
import time
from collections.abc import Iterator

import numpy as np

from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.reading.times import describe
from bst_jax.data.store.events import SAMPLE_ROWS

REPEATED_SHARE = 0.02
_YEAR_1990, _DAY = 631_152_000 * 10**6, 86_400 * 10**6


def missing_labels(dataset: Dataset) -> Iterator[str]:
    label = dataset.data.columns.label
    if likely := dataset.store.schema.likely_labels:
        yield (
            f"The log has no column {label!r}, so every row counts as a positive. If "
            f"{' or '.join(map(repr, likely[:5]))} is its label, set data.columns.label to that; "
            "if not, set data.columns.label=''."
        )


def file_order(dataset: Dataset) -> Iterator[str]:
    if dataset.batcher.histories.in_file_order:
        yield (
            "Under data.same_time=file_order, a history holds the earlier rows of its own instant, "
            "such as the rest of a basket. The metrics then count on an order that a live service "
            "may not know. It is meant for comparing with published tables."
        )


def odd_times(dataset: Dataset) -> Iterator[str]:
    start, end = dataset.store.schema.start, dataset.store.schema.end
    column = dataset.data.columns.timestamp
    span = f"The times of {column!r} run from {describe(start)} to {describe(end)}"
    now = time.time() * 1e6 + 2 * _DAY
    if end < _YEAR_1990 or start > now:
        if not dataset.data.time_format and dataset.batcher.histories.timed:
            yield (
                f"{span}. Check data.columns.timestamp, and set data.time_format: to a pattern "
                "such as '%y%m%d%H' for dates, or to s or ms for a count from some other start."
            )
    elif start < _YEAR_1990 or end > now:
        yield f"{span}. If some are wrong, leave them out with data.start or data.end."


def repeated_rows(dataset: Dataset) -> Iterator[str]:
    store = dataset.store
    labels = [name for name in store.arrays if re.fullmatch(r"label|action|outcome_\d+", name)]
    names = ["split", *sorted(labels), "item", "time", "user"]
    rows = np.arange(min(len(store.users), SAMPLE_ROWS))
    rows = rows[~store.is_behaviour(rows)]
    columns = np.stack([store[name][rows] for name in names])
    if columns.shape[1] < 2:
        return
    steps = np.diff(columns[:, np.lexsort(columns)])
    repeats = ~steps[1:].any(0)
    leaked = int((repeats & (steps[0] != 0)).sum())
    if repeats.mean() > REPEATED_SHARE or leaked > REPEATED_SHARE / 4 * (columns[0] > 0).sum():
        across = f"{leaked:,} have a copy in an earlier split, which raises the AUC. "
        yield (
            f"{repeats.mean():.1%} of the rows repeat another's user, item, time and label. "
            f"{across if leaked else ''}Unless they are separate events, set "
            "data.drop_repeats=True."
        )
