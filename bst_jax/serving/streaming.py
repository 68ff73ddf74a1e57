"""Scoring rows that each have their own user and time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.analysis.metrics import probabilities
from bst_jax.data.reading.reader import reading
from bst_jax.serving.doubts import Doubts
from bst_jax.serving.history import HistorySource, open_history
from bst_jax.serving.rows import Rows, open_input
from bst_jax.serving.saved import SavedRun


@contextmanager
def open_rows(
    run: SavedRun, rows: Any, history: Any, names: tuple[str, str], doubts: Doubts
) -> Iterator[tuple[Rows, HistorySource]]:
    """Opens the rows to score and their history. `names` label the two in error messages."""
    with reading(run.coder.data, names[0]) as reader:
        loaded = Rows(reader, run.coder, open_input(reader, run.coder, rows, names[0]))
        with open_history(run.coder, history, names[1], doubts) as events:
            yield loaded, events


def scored_chunks(
    run: SavedRun, rows: Rows, history: HistorySource, doubts: Doubts
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields each chunk's input columns and scores."""
    coder = run.coder
    for columns, times, timed, originals in rows:
        target = coder.targets(columns, times, doubts)
        if coder.batcher.ready_made:
            past = coder.ready_made_past(columns)
        else:
            past = history.past(columns["user_id"], times, doubts)
        doubts.count_history(past)
        logits = run.scorer.logits(coder.batcher.complete(past, target))
        yield originals, np.where(timed, probabilities(logits), np.nan)
    doubts.log_shares()
