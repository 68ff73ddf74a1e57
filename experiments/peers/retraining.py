"""This module retrains boosted trees while they score a log's held-out rows in time order.

Each row is scored before it is trained on. A retraining reads only the requests whose labels were
all known before the next row that it scores.
"""

import time
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from experiments.peers.tables import Table
from experiments.peers.trees import Trees, grow_trees


class Log(NamedTuple):
    """A `Log` is a table of requests in time order, with two times for each row."""

    table: Table
    times: np.ndarray
    known_at: np.ndarray  # The row's label is known after this time.

    def known_rows(self, row: int) -> int:
        """Returns how many of the first rows may be trained on when this row is scored."""
        first_unknown = int(np.argmax(self.known_at >= self.times[row]))
        return self.table.request_start(first_unknown)


class Way(NamedTuple):
    """A `Way` is one way to retrain."""

    # The new trees are added to nothing, to the frozen trees, or to those of the last retraining.
    base: Literal["nothing", "frozen", "latest"]
    rows: int | None  # They are trained on this many of the latest known rows, or on all.
    trees: int
    changes: dict[str, Any]  # to the frozen trees' setting


class Replay(NamedTuple):
    """A `Replay` holds the scores of some rows, and what the retrainings among them cost."""

    scores: np.ndarray
    retrainings: int
    cpu_seconds: float  # of binning and boosting; computing features and scoring are left out


class Retrainer:
    """A `Retrainer` replays the rows of a log from `start` on.

    Args:
        log: All the rows, with those of training.
        start: The first row to score.
        frozen: Trees that were trained on the rows before it.
        setting: Their setting.
    """

    def __init__(self, log: Log, start: int, frozen: Trees, setting: dict[str, Any]) -> None:
        self._log = log
        self._start = start
        self._frozen = frozen
        self._setting = setting
        self._frozen_scores = np.empty(0)  # of the last rows, as far back as any way has needed

    def replay(self, way: Way, retrain_at: list[int], stop: int) -> Replay:
        """Scores the rows up to `stop`, and retrains before each of the rows `retrain_at`."""
        table = self._log.table
        first_needed = (
            self._start if way.base == "nothing" else self._window(way, self._start).start
        )
        base_scores = self._frozen_scores_from(first_needed)
        scores = base_scores.copy()
        seconds = 0.0
        for row, next_row in pairwise([*retrain_at, stop]):
            window = self._window(way, row)
            window_scores = None if way.base == "nothing" else base_scores[window]
            start_time = time.process_time()
            trees = grow_trees(table[window], self._setting | way.changes, way.trees, window_scores)
            seconds += time.process_time() - start_time

            period = slice(row, next_row)
            if way.base == "latest":
                still_needed = slice(window.start, stop)
                base_scores[still_needed] += trees.scores(table[still_needed])
                scores[period] = base_scores[period]
            elif way.base == "frozen":
                scores[period] += trees.scores(table[period])
            else:
                scores[period] = trees.scores(table[period])
        return Replay(scores[self._start : stop], len(retrain_at), seconds)

    def evenly_spaced(self, count: int, stop: int) -> list[int]:
        """Returns `count` starts of requests that cut the rows up to `stop` into equal parts."""
        rows = np.linspace(self._start, stop, count + 2)[1:-1].astype(int)
        return sorted({self._log.table.request_start(row) for row in rows})

    def _window(self, way: Way, row: int) -> slice:
        """Returns the rows on which to retrain before scoring this row."""
        stop = self._log.known_rows(row)
        start = 0 if way.rows is None else max(stop - way.rows, 0)
        return slice(self._log.table.request_start(start), stop)

    def _frozen_scores_from(self, start: int) -> np.ndarray:
        """Returns a score for each row of the log. Those before `start` may be NaN."""
        table = self._log.table
        first_scored = len(table) - len(self._frozen_scores)
        if start < first_scored:
            earlier_scores = self._frozen.scores(table[start:first_scored])
            self._frozen_scores = np.r_[earlier_scores, self._frozen_scores]
        return np.r_[np.full(len(table) - len(self._frozen_scores), np.nan), self._frozen_scores]
