"""Scoring rows that each have their own user and time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from bst_jax.analysis.metrics import probabilities
from bst_jax.data.batches.windows import Windows, WindowShape, fitted, members, window_starts
from bst_jax.data.derived.interface import Targets
from bst_jax.data.reading.reader import reading
from bst_jax.model.interfaces import Traits
from bst_jax.serving.coder import Columns
from bst_jax.serving.doubts import Doubts
from bst_jax.serving.history import HistorySource, open_history
from bst_jax.serving.rows import Rows, open_input
from bst_jax.serving.saved import SavedRun

WINDOW_TARGETS = 64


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
    timeline = Traits.of(run.scorer.model.encoder).reads_timeline
    logits = _in_windows if timeline and run.coder.batcher.can_fill_windows else _row_by_row
    for columns, times, timed, originals in rows:
        targets = run.coder.targets(columns, times, doubts)
        scores = probabilities(logits(run, columns, targets, history, doubts))
        yield originals, np.where(timed, scores, np.nan)
    doubts.log_shares()


def _row_by_row(
    run: SavedRun, columns: Columns, targets: Targets, history: HistorySource, doubts: Doubts
) -> np.ndarray:
    if run.coder.batcher.ready_made:
        past = run.coder.ready_made_past(columns)
    else:
        past = history.past(columns["user_id"], targets.times, doubts)
    doubts.count_history(past)
    return run.scorer.logits(run.coder.batcher.complete(past, targets))


def _in_windows(
    run: SavedRun, columns: Columns, targets: Targets, history: HistorySource, doubts: Doubts
) -> np.ndarray:
    users = history.find(columns["user_id"], doubts)
    order = np.lexsort((targets.times, users))
    spans = history.batcher.spans_before(users[order], targets.times[order])
    shape, edges = fitted(
        lambda shape: np.append(window_starts(spans, shape), len(order)),
        WindowShape.holding(WINDOW_TARGETS, history.batcher.length),
    )
    places, real = members(edges, np.arange(len(edges) - 1), shape.targets)
    own = jax.tree.map(lambda x: x[places.ravel()], spans)
    windows = Windows.of(history.batcher, own, shape, training=False)
    doubts.count_history(windows.past)
    targets = jax.tree.map(lambda x: x[order[places.ravel()]], targets)
    batch = windows.marked(run.coder.batcher.complete(windows.past, targets))
    return run.scorer.window_logits(batch)[real.ravel()][np.argsort(order)]
