"""Each user's best items of the whole catalogue, for the moment after their last event."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from bst_jax.analysis.metrics import probabilities
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.spelling import as_texts, is_list
from bst_jax.data.store.coding import Texts
from bst_jax.errors import UserError
from bst_jax.ranking.models import Catalogue, model_ranker
from bst_jax.ranking.top import Audience, Top, highest, top_items
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.doubts import Doubts
from bst_jax.serving.given_history import open_history
from bst_jax.serving.history import HistorySource
from bst_jax.serving.request import candidate_columns
from bst_jax.serving.rows import open_input
from bst_jax.serving.saved import SavedRun
from bst_jax.serving.streaming import logits_of

SCHEMA = pa.schema({"user_id": pa.string(), "rank": pa.int32(), "item_id": pa.string()})
_RERANKED_AT_ONCE = 16_384


@dataclass(frozen=True)
class Wish:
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
    run: SavedRun, wish: Wish, doubts: Doubts, progress: bool
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yields rows of SCHEMA and their scores, for some of the users at a time."""
    coder, second = run.coder, wish.rerank
    if any(own.coder.batcher.ready_made for own in (run, second or run)):
        raise UserError("A run on ready-made histories knows no user's past. Use `rank`.")
    named = None if wish.users is None else _user_ids(coder, wish.users)
    owner = named[0] if named and len(named) == 1 else None
    ids, catalogue = _catalogue(coder, wish.items, doubts)
    exclude = wish.seen == "exclude" if wish.seen else excludes_seen(coder.batcher)
    with (
        open_history(coder, wish.history, "history", doubts, owner) as events,
        open_history(
            (second or run).coder, wish.history if second else None, "history", doubts, owner
        ) as later,
    ):
        users = (events.users.values() if events.users else []) if named is None else named
        if not users:
            return
        audience, done = _audience(coder, events, users, ids, wish.items is None, doubts), 0
        ranker = model_ranker(run.scorer, coder.batcher, catalogue)
        first_k = max(wish.k, wish.candidates) if second else wish.k
        with tqdm(total=len(users), unit="user", disable=not progress or None, leave=False) as bar:
            for top in top_items(ranker, audience, first_k, exclude):
                own = pa.array(users[done : (done := done + len(top.columns))], pa.string())
                if second:
                    top = _reranked(second, later, own, ids, top, wish.k, doubts)
                owners, ranks = np.nonzero(top.columns >= 0)
                rows = [own.take(owners), ranks + 1, ids.take(top.columns[owners, ranks])]
                yield pa.table(rows, schema=SCHEMA), probabilities(top.scores[owners, ranks, None])
                bar.update(len(own))


def _user_ids(coder: Coder, given: Any) -> list[str]:
    if isinstance(given, Path | dict) or hasattr(given, "columns"):
        with reading(coder.data, "users") as reader:
            table = open_input(reader, coder, given, "users")
            column = table.require(coder.data.columns.user, "data.columns.user")
            reader.load("input", table, {"user_id": column})
            texts = reader.db.sql("FROM input").to_arrow_table()["user_id"].to_pylist()
    else:
        spelling = coder.spelling.of_column(coder.data.columns.user)
        texts = spelling.values(as_texts(given if is_list(given) else [given]))
    return [text for text in dict.fromkeys(texts) if text is not None]


def _catalogue(coder: Coder, given: Any, doubts: Doubts) -> tuple[Any, Catalogue]:
    """The items' ids and codes."""
    if given is None:
        return coder.store.tables["item"]["value"], Catalogue.of(coder.batcher)
    columns = candidate_columns(coder, given, doubts, "items")[0]
    first = {item: at for at, item in reversed([*enumerate(columns["item_id"])]) if item}
    if not first:
        raise UserError("items holds no item. Leave it out to rank every item of the log.")
    kept = sorted(first.values())
    columns = {name: [texts[at] for at in kept] for name, texts in columns.items()}
    nobody: Columns = {"user_id": [None] * len(kept)}
    targets = coder.targets(columns | nobody, np.full(len(kept), coder.log_end), doubts)
    codes = {field: targets.codes[field] for field in coder.batcher.item_fields}
    return pa.array(columns["item_id"], pa.string()), Catalogue(codes, targets.items)


def _audience(
    coder: Coder, events: HistorySource, ids: Texts, items: Any, whole: bool, doubts: Doubts
) -> Audience:
    users, store = events.find(ids, doubts), events.batcher.store
    columns = np.arange(len(store["item_codes"]))
    if not whole or store is not coder.store:
        found = events.items.places(items.to_pylist())
        columns.fill(-1)
        columns[found[found >= 0]] = np.flatnonzero(found >= 0)
    nothing: Columns = {"user_id": ids, "item_id": [None] * len(ids)}
    codes = {"user": coder.vocabularies["user"].codes(ids)[:, None]}
    for feature in (f for f in coder.store.features if f.scope == "user"):
        codes[feature.field] = coder.feature(feature, nothing, doubts)
    stops, times = store["all_offsets"].take(users + 1), events.moments(users, coder.log_end)
    return Audience(events.batcher, columns, users, stops, times, codes)


def _reranked(
    run: SavedRun,
    events: HistorySource,
    users: pa.Array,
    items: Any,
    top: Top,
    k: int,
    doubts: Doubts,
) -> Top:
    """The first stage's candidates, by the scores of a second run."""
    owners, ranks = np.nonzero(top.columns >= 0)
    times = events.moments(events.places(users.to_pylist()), run.coder.log_end)
    logits = np.full(top.columns.shape, -np.inf, np.float32)
    for start in range(0, len(owners), _RERANKED_AT_ONCE):
        own = owners[start : start + _RERANKED_AT_ONCE], ranks[start : start + _RERANKED_AT_ONCE]
        columns = {"user_id": users.take(own[0]), "item_id": items.take(top.columns[own])}
        texts = {name: column.to_pylist() for name, column in columns.items()}
        logits[own] = logits_of(run, texts, times[own[0]], events, doubts)[:, 0]
    places, scores = highest(logits, k)
    return Top(np.where(places < 0, -1, np.take_along_axis(top.columns, places, 1)), scores)
