"""Each user's best items of the whole catalogue, for the moment after their last event."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from bst_jax.core.errors import UserError
from bst_jax.data.store.coding import Texts
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.evaluation.top import Top, highest_among, user_chunks
from bst_jax.scoring.scorer import Catalogue
from bst_jax.serving import list_rules
from bst_jax.serving.catalogue import catalogue_of, item_columns, taken, user_batch, user_columns
from bst_jax.serving.coder import Columns
from bst_jax.serving.details import Details
from bst_jax.serving.excluded import excluded_of
from bst_jax.serving.given_history import open_log
from bst_jax.serving.history import LogHistory
from bst_jax.serving.saved import SavedRun
from bst_jax.serving.streaming import logits_of

_SCHEMA = pa.schema({"user_id": pa.string(), "rank": pa.int32(), "item_id": pa.string()})
_RERANKED_AT_ONCE = 16_384
_THREADS, _STRETCHES_AT_ONCE = 2, 16  # Counting uses one core, and lets other threads run.


@dataclass(frozen=True)
class RecommendOptions:
    """The arguments of `TrainedModel.recommend`."""

    users: Any
    k: int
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
        for name in ("k", "candidates", *(["cap"] if self.cap is not None else [])):
            require_count(name, getattr(self, name))
        if self.seen not in (None, "include", "exclude"):
            raise UserError(f"seen cannot be {self.seen!r}. Use include or exclude.")
        if self.cap_by and not self.cap:
            raise UserError("cap_by needs cap, the most items of one value that a list may hold.")


def require_count(name: str, count: Any) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise UserError(f"{name} is {count!r}. Give a whole number of at least 1.")


def recommendations(
    run: SavedRun, options: RecommendOptions, progress: bool
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields rows and their scores, for some of the users at a time. The first are of none."""
    coder, whole = run.coder, options.items is None
    second = options.rerank and options.rerank.for_request(coder.warnings)
    for own in (run, second or run):
        own.coder.batcher.histories.of_events("It knows no user's past, so use `rank`.")
        for feature in own.coder.per_candidate:
            coder.warnings.left_out(feature.column, "Only `rank` and `score` take it.")
    named = {} if options.users is None else user_columns(coder, options.users)
    owner = named["user_id"][0] if named and len(named["user_id"]) == 1 else None
    given = {} if whole else item_columns(coder, options.items)
    if whole:
        ids, ranker = coder.store.tables["item"]["value"], run.ranker()
    else:
        ids, catalogue = catalogue_of(coder, given)
        ranker = run.scorer.ranker(coder.batcher, catalogue)
    details = Details(coder, options.details, ids)
    if options.cap:
        catalogue = Catalogue.of(coder.batcher, coder.store.item_rows) if whole else catalogue
        groups = list_rules.categories(coder, options.cap_by, details, given, catalogue)
    yield details.joined(_SCHEMA.empty_table(), np.zeros(0, int)), np.empty((0, 1))
    excludes_seen = options.seen == "exclude" if options.seen else run.excludes_seen()
    with (
        open_log(coder, options.history, owner) as events,
        open_log((second or run).coder, options.history if second else None, owner) as later,
    ):
        named = named or {"user_id": events.users.values() if events.users else []}
        if not (users := named["user_id"]):
            return
        everyone = user_batch(events, named, ids, whole)
        excluded = excluded_of(coder, options.exclude, users, ids)
        reranked = _Reranker(second, later, options, users, ids) if second else None

        def top_of(places: np.ndarray, some: np.ndarray, k: int, barred: np.ndarray) -> Top:
            if not reranked:
                return ranker.top(everyone[places[some]], k, barred)
            first = ranker.top(everyone[places[some]], max(k, options.candidates), barred)
            return reranked(first, places[some], k)

        def lists_of(stretch: slice) -> tuple[pa.Table, np.ndarray]:
            places, barred = np.arange(stretch.start, stretch.stop), excluded.mask(stretch)
            barred[everyone[stretch].with_pending().barred(excludes_seen)] = True
            if options.cap:
                best = partial(top_of, places)
                top = list_rules.capped(best, barred, options.k, groups, options.cap)
            else:
                top = top_of(places, places - stretch.start, options.k, barred)
            owners, ranks = np.nonzero(top.columns >= 0)
            own, columns = pa.array(users[stretch], pa.string()), top.columns[owners, ranks]
            rows = pa.table([own.take(owners), ranks + 1, ids.take(columns)], schema=_SCHEMA)
            return details.joined(rows, columns), probabilities(top.scores[owners, ranks, None])

        parts = user_chunks(len(users), ranker.users_at_once, ranker.items)
        with (
            ThreadPoolExecutor(1 if reranked else _THREADS) as pool,  # A reranker counts warnings.
            tqdm(total=len(users), unit="user", disable=not progress or None, leave=False) as bar,
        ):
            for start in range(0, len(parts), _STRETCHES_AT_ONCE):
                some = parts[start : start + _STRETCHES_AT_ONCE]
                for stretch, lists in zip(some, pool.map(lists_of, some), strict=True):
                    yield lists
                    bar.update(stretch.stop - stretch.start)


class _Reranker:
    """Orders one run's best items by the scores of a second."""

    def __init__(
        self, run: SavedRun, events: LogHistory, options: RecommendOptions, users: Texts, ids: Any
    ) -> None:
        self._run, self._events = run, events
        self._users: Columns = {"user_id": users}
        self._items: Columns = {"item_id": ids.to_pylist()}
        if options.users is not None:
            self._users = user_columns(run.coder, options.users)
        if options.items is not None:
            self._items = item_columns(run.coder, options.items)

    def __call__(self, top: Top, places: np.ndarray, k: int) -> Top:
        """`places` are those of the top's rows among the users."""
        run, events, (owners, ranks) = self._run, self._events, np.nonzero(top.columns >= 0)
        logits = np.full(top.columns.shape, -np.inf, np.float32)
        for start in range(0, len(owners), _RERANKED_AT_ONCE):
            own = owners[start:][:_RERANKED_AT_ONCE], ranks[start:][:_RERANKED_AT_ONCE]
            columns = taken(self._users, places[own[0]].tolist())
            columns |= taken(self._items, top.columns[own].tolist())
            times = events.moments(columns["user_id"])
            logits[own] = logits_of(run, columns, times, events)[:, 0]
        return highest_among(top.columns, logits, k)
