"""Finds each user's best items of the whole catalogue.

The run's `Ranker` scores the catalogue for a chunk of users at a time. This module reads the
options, leaves out the excluded items, lets a second run rerank, and turns the result into rows.

The *catalogue* is the items that a list may hold: all those of the run's log, or the argument
`items`. A `Top` holds each user's best items as `columns`, which are indices into the catalogue,
with −1 where a list is short.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from bst_jax.core.chunks import row_chunks, row_numbers
from bst_jax.core.errors import UserError
from bst_jax.data.store.coding import Texts
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.evaluation.top import Ranker, Top, UserBatch, top_k_among, user_chunks
from bst_jax.serving import category_cap
from bst_jax.serving.catalogue import (
    given_catalogue,
    read_items,
    read_users,
    take_rows,
    user_batch,
    whole_catalogue,
)
from bst_jax.serving.coder import Columns
from bst_jax.serving.details import Details
from bst_jax.serving.excluded import Excluded, read_excluded
from bst_jax.serving.given_history import open_log
from bst_jax.serving.history import LogHistory
from bst_jax.serving.output import ScoredRows
from bst_jax.serving.request import request_times, require_count
from bst_jax.serving.saved import SavedRun
from bst_jax.serving.streaming import row_logits

_SCHEMA = pa.schema({"user_id": pa.string(), "rank": pa.int32(), "item_id": pa.string()})
_RERANKED_ROWS_PER_CALL = 16_384
_THREADS = 2  # Computing count features uses one core, and lets other threads run meanwhile.
_MAX_CHUNKS_IN_FLIGHT = 16


@dataclass(frozen=True)
class RecommendOptions:
    """`RecommendOptions` are the arguments of `TrainedModel.recommend`, which describes them."""

    users: Any
    k: int
    time: Any
    history: Any
    seen: str | None
    items: Any
    rerank: SavedRun | None
    candidates: int
    exclude: Any
    details: Any
    cap: int | None
    cap_by: str | None

    def __post_init__(self) -> None:
        require_count("k", self.k)
        require_count("candidates", self.candidates)
        category_cap.check_cap(self.cap, self.cap_by)
        if self.seen not in (None, "include", "exclude"):
            raise UserError(f"seen cannot be {self.seen!r}. Use include or exclude.")


def recommendations(
    run: SavedRun, options: RecommendOptions, progress: bool
) -> Iterator[ScoredRows]:
    """Yields the lists of some users at a time. The first chunk is empty, and shows the columns."""
    coder = run.coder
    rerank_run = options.rerank.for_request(coder.warnings) if options.rerank else None
    _check_can_recommend(run)
    if rerank_run:
        _check_can_recommend(rerank_run)
    users = None if options.users is None else read_users(coder, options.users)
    items = _prepare_items(run, options)
    no_rows = items.details.add_to(_SCHEMA.empty_table(), np.zeros(0, int))
    yield ScoredRows(no_rows, np.empty((0, 1)))

    excludes_seen = options.seen == "exclude" if options.seen else run.excludes_seen()
    # If one user is named, a given history needs no user column.
    owner = users["user_id"][0] if users and len(users["user_id"]) == 1 else None
    open_histories = partial(
        open_log, given=options.history, owner=owner, users=users["user_id"] if users else None
    )
    with ExitStack() as stack:
        history = stack.enter_context(open_histories(coder))
        if rerank_run:  # The second run has other codes, so it reads the history again.
            rerank_history = stack.enter_context(open_histories(rerank_run.coder))
        if users is None:
            users = {"user_id": history.users.values() if history.users else []}
        user_ids = users["user_id"]
        if not user_ids:
            return
        batch = user_batch(
            history, users, items.ids, whole=options.items is None, time=options.time
        )
        excluded = read_excluded(coder, options.exclude, user_ids, items.ids)
        reranker = None
        if rerank_run:
            reranker = _Reranker(rerank_run, rerank_history, options, user_ids, items.ids)
        maker = _ListMaker(options, items, user_ids, batch, excluded, excludes_seen, reranker)
        yield from maker.all_lists(progress)


def _check_can_recommend(run: SavedRun) -> None:
    """Refuses a run without a log of events, and notes the features that a catalogue lacks."""
    run.coder.batcher.histories.require_events("It knows no user's past, so use `rank`.")
    for feature in run.coder.per_candidate:
        run.coder.warnings.note_missing_feature(feature.column, "Only `rank` and `score` take it.")


class _Items(NamedTuple):
    """`_Items` is what one call knows of its catalogue."""

    ids: pa.Array | pa.ChunkedArray
    ranker: Ranker
    details: Details
    groups: np.ndarray | None  # each item's group, if there is a cap


def _prepare_items(run: SavedRun, options: RecommendOptions) -> _Items:
    coder = run.coder
    given_items: Columns = {}
    catalogue = None
    if options.items is None:
        ids = coder.catalogue_ids
        ranker = run.ranker()
    else:
        given_items = read_items(coder, options.items)
        ids, catalogue = given_catalogue(coder, given_items)
        ranker = run.scorer.ranker(coder.batcher, catalogue)
    details = Details(coder, options.details, ids)
    if not options.cap:
        return _Items(ids, ranker, details, None)
    if catalogue is None:
        catalogue = whole_catalogue(coder)
    column = category_cap.group_column(coder, options.cap_by)
    stated = details.texts(column)
    advice = "Give a table with it as details"
    groups = category_cap.item_groups(coder, column, stated, given_items, catalogue, advice)
    return _Items(ids, ranker, details, groups)


class _Reranker:
    """A `_Reranker` orders one run's best items by the scores of a second run."""

    def __init__(
        self,
        run: SavedRun,
        history: LogHistory,
        options: RecommendOptions,
        user_ids: Texts,
        item_ids: pa.Array | pa.ChunkedArray,
    ) -> None:
        self._run = run
        self._history = history
        self._times = request_times(run.coder, history, user_ids, options.time)
        self._users: Columns = {"user_id": user_ids}
        self._items: Columns = {"item_id": item_ids.to_pylist()}
        # Given tables are read again, since the second run may use other columns of them.
        if options.users is not None:
            self._users = read_users(run.coder, options.users)
        if options.items is not None:
            self._items = read_items(run.coder, options.items)

    def rerank(self, top: Top, user_indices: np.ndarray, k: int) -> Top:
        """Returns the best `k` of each row of `top`. The rows are those of these users."""
        all_rows, all_ranks = np.nonzero(top.columns >= 0)
        logits = np.full(top.columns.shape, -np.inf, np.float32)
        for chunk in row_chunks(len(all_rows), _RERANKED_ROWS_PER_CALL):
            rows = all_rows[chunk]
            ranks = all_ranks[chunk]
            columns = take_rows(self._users, user_indices[rows].tolist())
            columns |= take_rows(self._items, top.columns[rows, ranks].tolist())
            times = self._times[user_indices[rows]]
            logits[rows, ranks] = row_logits(self._run, columns, times, self._history)[:, 0]
        return top_k_among(top.columns, logits, k)


@dataclass(frozen=True)
class _ListMaker:
    """A `_ListMaker` makes the lists of one call, for a chunk of its users at a time."""

    options: RecommendOptions
    items: _Items
    user_ids: Texts
    users: UserBatch
    excluded: Excluded
    excludes_seen: bool
    reranker: _Reranker | None

    def all_lists(self, progress: bool) -> Iterator[ScoredRows]:
        """Yields the lists of all the users, in their order."""
        ranker = self.items.ranker
        chunks = user_chunks(len(self.user_ids), ranker.users_per_call, ranker.items)
        threads = 1 if self.reranker else _THREADS  # A reranker counts warnings, without a lock.
        hide_bar = None if progress else True  # None shows the bar on a terminal only.
        with (
            ThreadPoolExecutor(threads) as pool,
            tqdm(total=len(self.user_ids), unit="user", disable=hide_bar, leave=False) as bar,
        ):
            # `pool.map` starts all the work that it gets, so it gets a little at a time.
            for part in row_chunks(len(chunks), _MAX_CHUNKS_IN_FLIGHT):
                results = pool.map(self._lists, chunks[part])
                for chunk, lists in zip(chunks[part], results, strict=True):
                    yield lists
                    bar.update(chunk.stop - chunk.start)

    def _lists(self, chunk: slice) -> ScoredRows:
        """Returns a row for each item in the lists of a chunk of the users."""
        user_indices = row_numbers(chunk)
        barred = self.excluded.mask(chunk)
        barred[self._with_pending(self.users[chunk]).barred(self.excludes_seen)] = True

        def find_top(rows: np.ndarray, k: int, barred_rows: np.ndarray) -> Top:
            return self._uncapped_top(user_indices[rows], k, barred_rows)

        k = self.options.k
        if self.options.cap and self.items.groups is not None:
            top = category_cap.capped_top(find_top, barred, k, self.items.groups, self.options.cap)
        else:
            top = self._uncapped_top(user_indices, k, barred)

        rows, ranks = np.nonzero(top.columns >= 0)
        item_indices = top.columns[rows, ranks]
        user_ids = pa.array(self.user_ids[chunk], pa.string()).take(rows)
        table = pa.table([user_ids, ranks + 1, self.items.ids.take(item_indices)], schema=_SCHEMA)
        scores = probabilities(top.scores[rows, ranks, None])
        return ScoredRows(self.items.details.add_to(table, item_indices), scores)

    def _with_pending(self, users: UserBatch) -> UserBatch:
        """Adds the events that are too recent to be in the histories, whose items count as seen."""
        if self.options.time is None:
            return users.with_pending()
        known_by = users.times + users.histories.store.schema.history_delay
        return replace(users, stops=users.histories.pasts.stops_before(users.users, known_by))

    def _uncapped_top(self, user_indices: np.ndarray, k: int, barred: np.ndarray) -> Top:
        users = self.users[user_indices]
        if self.reranker is None:
            return self.items.ranker.top(users, k, barred)
        candidates = self.items.ranker.top(users, max(k, self.options.candidates), barred)
        return self.reranker.rerank(candidates, user_indices, k)
