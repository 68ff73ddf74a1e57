"""Scoring rows that each have their own user and time."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.analysis.metrics import probabilities
from bst_jax.batch import UNKNOWN
from bst_jax.data.reading.reader import reading
from bst_jax.serving.history import HistorySource, open_history
from bst_jax.serving.rows import Rows, open_input
from bst_jax.serving.saved import SavedRun

logger = logging.getLogger(__name__)


@contextmanager
def open_rows(
    run: SavedRun, rows: Any, history: Any, names: tuple[str, str]
) -> Iterator[tuple[Rows, HistorySource]]:
    """Opens the rows to score and their history. `names` label the two in error messages."""
    with reading(run.coder.data, names[0]) as reader:
        loaded = Rows(reader, run.coder, open_input(reader, run.coder, rows, names[0]))
        with open_history(run.coder, history, names[1]) as events:
            yield loaded, events


def scored_chunks(
    run: SavedRun, rows: Rows, history: HistorySource
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields each chunk's input columns and scores, and then logs the share of unseen ids."""
    coder = run.coder
    unseen: Counter[str] = Counter()
    for columns, times, timed, originals in rows:
        target = coder.targets(columns, times)
        for field in ("user", "item", "category"):
            if field in target.codes:
                unseen[field] += int((target.codes[field] == UNKNOWN).sum())
        if coder.batcher.ready_made:
            past = coder.ready_made_past(columns)
        else:
            past = history.past(columns["user_id"], times)
        logits = run.scorer.logits(coder.batcher.complete(past, target))
        yield originals, np.where(timed, probabilities(logits), np.nan)
    if unseen:
        shares = ", ".join(f"{field} {count / rows.count:.1%}" for field, count in unseen.items())
        logger.info("Rows with an id unseen in training: %s.", shares)
