"""Scoring rows that each have their own user and time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from bst_jax.data.reading.reader import reading
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_history import open_history
from bst_jax.serving.given_lists import with_one_item_a_row
from bst_jax.serving.given_positions import SHOWN
from bst_jax.serving.history import HistorySource
from bst_jax.serving.plain import PlainTable, Unusual
from bst_jax.serving.rows import Rows, open_input
from bst_jax.serving.saved import SavedRun


@contextmanager
def open_rows(
    run: SavedRun, rows: Any, history: Any, rows_name: str, history_name: str
) -> Iterator[tuple[Rows, HistorySource]]:
    """Opens the rows to score and their history. `names` label the two in error messages."""
    with reading(run.coder.data, rows_name) as reader:
        table = open_input(reader, run.coder, rows, rows_name)
        if _lists_are_requests(run.coder):
            conventions = run.coder.store.schema.conventions
            table = with_one_item_a_row(
                reader.db, table, run.coder, conventions, beside_behaviour=False
            )
        loaded = Rows(reader, run.coder, table)
        with open_history(run.coder, history, name=history_name) as events:
            yield loaded, events


def scores_of(run: SavedRun, rows: Any, history: Any) -> np.ndarray:
    """A column for each label."""
    if plain := _plain_rows(run.coder, rows):
        with open_history(run.coder, history) as events:
            scores = probabilities(logits_of(run, *plain, events))
        run.coder.warnings.log_shares()
        return scores
    with open_rows(run, rows, history, "rows", "history") as opened:
        chunks = [scores for _, scores in scored_chunks(run, *opened)]
    return np.concatenate([np.empty((0, len(run.scorer.model.labels))), *chunks])


def _lists_are_requests(coder: Coder) -> bool:
    """Whether a row to score may hold a whole request, as the rows of the run's log did."""
    schema = coder.store.schema
    return schema.has_requests and bool(schema.conventions.item_separator)


def _plain_rows(coder: Coder, rows: Any) -> tuple[Columns, np.ndarray] | None:
    if not coder.batcher.histories.columns:
        with suppress(Unusual):
            plain = PlainTable(coder, rows, "rows")
            ids = {"user_id": plain.texts(plain.column("user"), True), "item_id": plain.items()}
            ids["request_text"] = plain.request_ids()
            ids[SHOWN] = plain.positions()
            return ids | plain.features(coder.target_features, need_context=True), plain.times()
    return None


def scored_chunks(
    run: SavedRun, rows: Rows, history: HistorySource, progress: bool = False
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields each chunk's input columns and scores."""
    with tqdm(total=rows.count, unit="row", disable=not progress or None, leave=False) as bar:
        for columns, times, timed, originals in rows:
            scores = probabilities(logits_of(run, columns, times, history))
            yield originals, np.where(timed[:, None], scores, np.nan)
            bar.update(len(scores))
    run.coder.warnings.log_shares()


def logits_of(
    run: SavedRun, columns: Columns, times: np.ndarray, history: HistorySource
) -> np.ndarray:
    targets = run.coder.targets(columns, times)
    batch, places = history.batch(columns["user_id"], columns, targets)
    run.coder.warnings.count_history(batch)
    return run.scorer.logits(batch)[places]
