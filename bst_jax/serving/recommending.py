"""Each user's best items of the whole catalogue, for the moment after their last event."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from bst_jax.core.errors import UserError
from bst_jax.data.derived.interface import Located
from bst_jax.data.reading.spelling import as_texts, is_list
from bst_jax.data.store.coding import Texts
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.evaluation.top import Ranker, Top, UserBatch, highest, top_items
from bst_jax.families.scorer import Catalogue
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_history import open_log
from bst_jax.serving.history import LogHistory
from bst_jax.serving.request import candidate_columns
from bst_jax.serving.rows import read_columns
from bst_jax.serving.saved import SavedRun
from bst_jax.serving.streaming import logits_of

SCHEMA = pa.schema({"user_id": pa.string(), "rank": pa.int32(), "item_id": pa.string()})
_RERANKED_AT_ONCE = 16_384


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

    def __post_init__(self) -> None:
        for name in ("k", "candidates"):
            if not isinstance(count := getattr(self, name), Integral) or count < 1:
                raise UserError(f"{name} is {count!r}. Give a whole number of at least 1.")
        if self.seen not in (None, "include", "exclude"):
            raise UserError(f"seen cannot be {self.seen!r}. Use include or exclude.")


def recommendations(
    run: SavedRun, options: RecommendOptions, progress: bool
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields rows of SCHEMA and their scores, for some of the users at a time."""
    coder = run.coder
    second = options.rerank and options.rerank.for_request(coder.warnings)
    for own in (run, second or run):
        own.coder.batcher.histories.of_events("It knows no user's past, so use `rank`.")
    named = {} if options.users is None else _user_columns(coder, options.users)
    owner = named["user_id"][0] if named and len(named["user_id"]) == 1 else None
    ids, ranker = _ranker(run, options.items)
    exclude = options.seen == "exclude" if options.seen else run.excludes_seen()
    with (
        open_log(coder, options.history, owner) as events,
        open_log((second or run).coder, options.history if second else None, owner) as later,
    ):
        named = named or {"user_id": events.users.values() if events.users else []}
        if not (users := named["user_id"]):
            return
        user_batch, done = _user_batch(events, named, ids, options.items is None), 0
        reranked = _Reranker(second, later, options, ids) if second else None
        first_k = max(options.k, options.candidates) if second else options.k
        with tqdm(total=len(users), unit="user", disable=not progress or None, leave=False) as bar:
            for top in top_items(ranker, user_batch, first_k, exclude):
                own = pa.array(users[done : (done := done + len(top.columns))], pa.string())
                if reranked:
                    top = reranked(top, np.arange(done - len(own), done), users)
                owners, ranks = np.nonzero(top.columns >= 0)
                rows = [own.take(owners), ranks + 1, ids.take(top.columns[owners, ranks])]
                yield pa.table(rows, schema=SCHEMA), probabilities(top.scores[owners, ranks, None])
                bar.update(len(own))


def _user_columns(coder: Coder, given: Any) -> Columns:
    """Distinct users, with the features that a table brings."""
    is_rows = isinstance(given, list) and bool(given) and isinstance(given[0], dict)
    if not (is_rows or isinstance(given, Path | dict) or hasattr(given, "columns")):
        spelling = coder.spelling.of_column(coder.data.columns.user)
        texts = spelling.values(as_texts(given if is_list(given) else [given]))
        return _distinct({"user_id": texts}, "user_id")
    columns = read_columns(coder, given, "users", "user")[1]
    own = columns.keys() & {"user_id", *coder.batcher.fields.user}
    return _distinct({name: columns[name] for name in own}, "user_id")


def _distinct(columns: Columns, key: str) -> Columns:
    """The first row of each id."""
    first = {text: at for at, text in reversed([*enumerate(columns[key])]) if text}
    return _taken(columns, sorted(first.values()))


def _taken(columns: Columns, places: Sequence[int]) -> Columns:
    return {name: [texts[at] for at in places] for name, texts in columns.items()}


def _item_columns(coder: Coder, given: Any) -> Columns:
    columns = _distinct(candidate_columns(coder, given, "items")[0], "item_id")
    if not columns["item_id"]:
        raise UserError("items holds no item. Leave it out to rank every item of the log.")
    return columns


def _ranker(run: SavedRun, given: Any) -> tuple[Any, Ranker]:
    """The allowed items' ids, and what ranks them."""
    coder = run.coder
    if given is None:
        return coder.store.tables["item"]["value"], run.ranker()
    count = len((columns := _item_columns(coder, given))["item_id"])
    nobody: Columns = {"user_id": [None] * count}
    targets = coder.targets(columns | nobody, np.full(count, coder.store.schema.end))
    codes = {field: targets.codes[field] for field in coder.batcher.fields.item}
    ranker = run.scorer.ranker(coder.batcher, Catalogue(codes, targets.items))
    return pa.array(columns["item_id"], pa.string()), ranker


def _user_batch(events: LogHistory, named: Columns, items: Any, whole: bool) -> UserBatch:
    ids, coder, store = named["user_id"], events.coder, events.events.store
    users = events.find(ids)
    columns = np.arange(len(store["item_codes"]))
    if not whole or store is not coder.store:
        found = events.items.places(items.to_pylist())
        columns.fill(-1)
        columns[found[found >= 0]] = np.flatnonzero(found >= 0)
    no_items: Columns = {"item_id": [None] * len(ids)}
    codes = {"user": coder.vocabularies["user"].codes(ids)[:, None]}
    for feature in (f for f in coder.store.features if f.scope == "user"):
        codes[feature.field] = coder.feature(feature, named | no_items)
    stops, times = store["all_offsets"].take(users + 1), events.moments(ids)
    # The run's own items keep their numbers when others are observed.
    known = events.everyone
    everyone = (
        Located(known.store, np.arange(len(items))) if whole else known.located(items.to_pylist())
    )
    return UserBatch(events.events, columns, users, stops, times, codes, everyone)


class _Reranker:
    """Orders the first stage's candidates by the scores of a second run."""

    def __init__(
        self, run: SavedRun, events: LogHistory, options: RecommendOptions, ids: Any
    ) -> None:
        self._run, self._events, self._k = run, events, options.k
        self._users = {} if options.users is None else _user_columns(run.coder, options.users)
        self._items: Columns = {"item_id": ids.to_pylist()}
        if options.items is not None:
            self._items = _item_columns(run.coder, options.items)

    def __call__(self, top: Top, places: np.ndarray, users: Texts) -> Top:
        """`places` are those of the top's rows among the `users`."""
        run, events, (owners, ranks) = self._run, self._events, np.nonzero(top.columns >= 0)
        logits = np.full(top.columns.shape, -np.inf, np.float32)
        for start in range(0, len(owners), _RERANKED_AT_ONCE):
            own = owners[start:][:_RERANKED_AT_ONCE], ranks[start:][:_RERANKED_AT_ONCE]
            columns = _taken(self._users or {"user_id": users}, places[own[0]].tolist())
            columns |= _taken(self._items, top.columns[own].tolist())
            times = events.moments(columns["user_id"])
            logits[own] = logits_of(run, columns, times, events)[:, 0]
        best, scores = highest(logits, self._k)
        return Top(np.where(best < 0, -1, np.take_along_axis(top.columns, best, 1)), scores)
