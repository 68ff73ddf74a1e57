"""Scores rows that each have a user and a time of their own, for `score` and `predict`.

A small table in memory is scored at once. Anything else is loaded into DuckDB and streamed through
the model chunk by chunk, so memory does not grow with the table.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm import tqdm

from bst_jax.data.reading.reader import reading
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_history import open_history
from bst_jax.serving.given_lists import with_one_item_a_row
from bst_jax.serving.given_positions import POSITIONS_KEY
from bst_jax.serving.history import HistorySource, build_batch
from bst_jax.serving.output import ScoredRows
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.serving.rows import Rows, open_input
from bst_jax.serving.saved import SavedRun


def score_table(run: SavedRun, rows: Any, history: Any) -> np.ndarray:
    """Returns the probabilities of a given table's rows, as [rows, labels]."""
    try:
        columns, times = _read_plain_rows(run.coder, rows)
    except NeedsReader:
        pass
    else:
        with open_history(run.coder, history, users=columns["user_id"]) as source:
            scores = probabilities(row_logits(run, columns, times, source))
        run.coder.warnings.log_unknown_shares()
        return scores

    score_chunks = [np.empty((0, len(run.scorer.model.labels)))]
    with open_rows(run, rows, history, "rows", "history") as (loaded_rows, source):
        score_chunks += [chunk.scores for chunk in scored_chunks(run, loaded_rows, source)]
    return np.concatenate(score_chunks)


def _read_plain_rows(coder: Coder, rows: Any) -> tuple[Columns, np.ndarray]:
    """Returns the columns and the times of a small table in memory, or raises `NeedsReader`."""
    if coder.batcher.histories.columns:  # Each row lists its own history in a column.
        raise NeedsReader
    plain = PlainTable(coder, rows, "rows")
    columns = {
        "user_id": plain.texts(plain.column("user"), allow_blanks=False),
        "item_id": plain.items(),
        "request_text": plain.request_ids(),
        POSITIONS_KEY: plain.positions(),
    }
    columns |= plain.features(coder.target_features, need_context=True)
    return columns, plain.times()


@contextmanager
def open_rows(
    run: SavedRun, rows: Any, history: Any, rows_name: str, history_name: str
) -> Iterator[tuple[Rows, HistorySource]]:
    """Yields the rows to score, and the source of their histories. The names are for errors."""
    coder = run.coder
    schema = coder.store.schema
    with reading(coder.data, rows_name) as reader:
        table = open_input(reader, coder, rows, rows_name)
        # If a row of the run's log listed a whole request, a row to score may do so too.
        if schema.has_requests and schema.conventions.item_separator:
            table = with_one_item_a_row(
                reader.db, table, coder, schema.conventions, beside_behaviour=False
            )
        loaded_rows = Rows(reader, coder, table)
        with open_history(coder, history, name=history_name) as source:
            yield loaded_rows, source


def scored_chunks(
    run: SavedRun, rows: Rows, history: HistorySource, progress: bool = False
) -> Iterator[ScoredRows]:
    """Yields the input's rows with their probabilities. A row without a valid time gets NaN."""
    hide_bar = None if progress else True  # None shows the bar on a terminal only.
    with tqdm(total=rows.count, unit="row", disable=hide_bar, leave=False) as bar:
        for chunk in rows:
            scores = probabilities(row_logits(run, chunk.columns, chunk.times, history))
            yield ScoredRows(chunk.originals, np.where(chunk.has_time[:, None], scores, np.nan))
            bar.update(len(scores))
    run.coder.warnings.log_unknown_shares()


def row_logits(
    run: SavedRun, columns: Columns, times: np.ndarray, history: HistorySource
) -> np.ndarray:
    """Returns the logits of rows that were read as text, as [rows, labels]."""
    batch, batch_rows = build_batch(run.coder, history, columns["user_id"], columns, times)
    return run.scorer.logits(batch)[batch_rows]
