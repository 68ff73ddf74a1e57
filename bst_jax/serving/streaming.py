"""Scores rows that each have a user and a time of their own, for `score` and `predict`.

A table in memory is read directly if its values are plain. Anything else is loaded into DuckDB.
Many rows go through the model chunk by chunk, so that the batches' memory does not grow with them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from bst_jax.core.chunks import row_chunks
from bst_jax.core.threads import THREADS, prefetch
from bst_jax.data.batches.batcher import PartOfTargets
from bst_jax.data.reading.reader import reading
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.encoded_texts import distinct_rows, take_texts
from bst_jax.serving.given_history import open_history
from bst_jax.serving.given_lists import with_one_item_a_row
from bst_jax.serving.given_positions import POSITIONS_KEY
from bst_jax.serving.history import HistorySource
from bst_jax.serving.large_table import open_plain_rows
from bst_jax.serving.output import ScoredRows
from bst_jax.serving.plain import NeedsReader
from bst_jax.serving.rows import ROWS_PER_CHUNK, Chunk, Rows, open_input
from bst_jax.serving.saved import SavedRun

Part = TypeVar("Part")
# The model's operations are too small to fill several cores, so two chunks are scored at once. More
# would each hold a chunk's batches in memory.
_SCORING_THREADS = min(THREADS, 2)
# Compiling the model for a further shape of batch takes as long as it saves on this many rows.
_ROWS_WORTH_A_COMPILATION = 400_000


def score_table(run: SavedRun, rows: Any, history: Any) -> np.ndarray:
    """Returns the probabilities of a given table's rows, as [rows, labels]."""
    try:
        columns, times = _read_plain_rows(run.coder, rows)
    except NeedsReader:
        pass
    else:
        with open_history(run.coder, history, users=columns["user_id"]) as source:
            scores = probabilities(_plain_logits(run, columns, times, source))
        run.coder.warnings.log_unknown_shares()
        return scores

    score_chunks = [np.empty((0, len(run.scorer.model.labels)))]
    with open_rows(run, rows, history, "rows", "history") as (loaded_rows, source):
        score_chunks += [chunk.scores for chunk in scored_chunks(run, loaded_rows, source)]
    return np.concatenate(score_chunks)


def _read_plain_rows(coder: Coder, rows: Any) -> tuple[Columns, np.ndarray]:
    """Returns the columns and the times of a table in memory, or raises `NeedsReader`."""
    if coder.batcher.histories.columns:  # Each row lists its own history in a column.
        raise NeedsReader
    plain = open_plain_rows(coder, rows, "rows")
    columns = {
        "user_id": plain.texts(plain.column("user"), allow_blanks=False),
        "item_id": plain.items(),
        "request_text": plain.request_ids(),
        POSITIONS_KEY: plain.positions(),
    }
    columns |= plain.features(coder.target_features, need_context=True)
    return columns, plain.times()


def _plain_logits(
    run: SavedRun, columns: Columns, times: np.ndarray, history: HistorySource
) -> np.ndarray:
    """Returns the `row_logits` of any number of rows in memory."""
    _, users = distinct_rows({"user_id": columns["user_id"]})
    if users is None or len(times) <= ROWS_PER_CHUNK:
        return row_logits(run, columns, times, history)
    # If a chunk has all the rows of its users, each user's events are read only once.
    by_user = users.argsort(kind="stable")
    chunks = [by_user[chunk] for chunk in row_chunks(len(times), ROWS_PER_CHUNK)]

    def build(rows: np.ndarray) -> list[PartOfTargets]:
        chunk_columns = {name: take_texts(texts, rows) for name, texts in columns.items()}
        return _build_batches(run.coder, chunk_columns, times[rows], history)

    logits = np.empty((len(times), len(run.scorer.model.labels)), np.float32)
    for rows, chunk_logits in _score_in_turn(run, chunks, build):
        logits[rows] = chunk_logits
    return logits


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
    run: SavedRun, rows: Rows, history: HistorySource, is_command: bool = False
) -> Iterator[ScoredRows]:
    """Yields the input's rows with their probabilities. A row without a valid time gets NaN.

    A command shows its progress. It also compiles no more than pays off within this one table.
    """
    hide_bar = None if is_command else True  # None shows the bar on a terminal only.
    in_one_batch = is_command and rows.count < _ROWS_WORTH_A_COMPILATION

    def build(chunk: Chunk) -> list[PartOfTargets]:
        return _build_batches(run.coder, chunk.columns, chunk.times, history, in_one_batch)

    with tqdm(total=rows.count, unit="row", disable=hide_bar, leave=False) as bar:
        for chunk, logits in _score_in_turn(run, rows, build):
            scores = np.where(chunk.has_time[:, None], probabilities(logits), np.nan)
            yield ScoredRows(chunk.originals, scores)
            bar.update(len(scores))
    run.coder.warnings.log_unknown_shares()


def row_logits(
    run: SavedRun, columns: Columns, times: np.ndarray, history: HistorySource
) -> np.ndarray:
    """Returns the logits of rows that were read as text, as [rows, labels]."""
    return _score_batches(run, _build_batches(run.coder, columns, times, history))


def _score_in_turn(
    run: SavedRun, chunks: Iterable[Part], build: Callable[[Part], list[PartOfTargets]]
) -> Iterator[tuple[Part, np.ndarray]]:
    """Yields each chunk with its logits. The model scores a chunk while the next is built."""

    def score(built: tuple[Part, list[PartOfTargets]]) -> tuple[Part, np.ndarray]:
        chunk, batches = built
        return chunk, _score_batches(run, batches)

    built_chunks = ((chunk, build(chunk)) for chunk in chunks)
    with closing(prefetch(score, built_chunks, threads=_SCORING_THREADS)) as futures:
        for future in futures:
            yield future.result()


def _score_batches(run: SavedRun, parts: list[PartOfTargets]) -> np.ndarray:
    """Returns the logits of all the targets that some batches hold, in the targets' order."""
    part_logits = [run.scorer.logits(part.batch)[part.rows] for part in parts]
    logits = np.concatenate(part_logits)
    for part, values in zip(parts, part_logits, strict=True):
        logits[part.targets] = values
    return logits


def _build_batches(
    coder: Coder,
    columns: Columns,
    times: np.ndarray,
    history: HistorySource,
    in_one_batch: bool = False,
) -> list[PartOfTargets]:
    """Codes rows of text, and adds their histories."""
    targets = coder.targets(columns, times)
    if in_one_batch:
        parts = [PartOfTargets(*history.batch(columns["user_id"], columns, targets))]
    else:
        parts = history.batches(columns["user_id"], columns, targets)
    for part in parts:
        coder.warnings.count_history_items(part.batch)
    return parts
