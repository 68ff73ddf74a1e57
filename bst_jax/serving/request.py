"""One user's request: many candidates that share a history, a time and a context."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.batch import Batch
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.tables import plain_name
from bst_jax.data.reading.times import parse_instant
from bst_jax.data.store.coding import Texts, as_text, split_lists
from bst_jax.errors import UserError
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.history import HistorySource, open_history
from bst_jax.serving.rows import feature_columns, open_input


@dataclass(frozen=True)
class Request:
    coder: Coder
    columns: Columns  # a row for each candidate
    history: HistorySource
    user: str  # empty if none was named
    time: int

    @property
    def items(self) -> Texts:
        return self.columns["item_id"]

    def batch(self) -> Batch:
        if self.coder.batcher.ready_made:
            past = self.coder.ready_made_past({k: texts[:1] for k, texts in self.columns.items()})
        else:
            past = self.history.past([self.user], np.array([self.time]))
        target = self.coder.targets(self.columns, np.full(len(self.items), self.time))
        return self.coder.batcher.complete(past, target)

    def past_events(self) -> tuple[list, list]:
        """The history's items and their gaps in seconds, oldest first."""
        data = self.coder.data
        if self.coder.batcher.ready_made:
            items = split_lists(self.columns["item_history"][:1], data.features.list_separator)[0]
            return items[-data.max_history :], [None] * min(len(items), data.max_history)
        ids, times = self.history.events(self.user, self.time)
        return ids.to_pylist(), list((self.time - times) / 1e6)


@contextmanager
def open_request(
    coder: Coder,
    candidates: Any,
    user: Any,
    time: Any,
    history: Any,
    context: Mapping[str, Any] | None,
) -> Iterator[Request]:
    own, owner = _candidate_columns(coder, candidates), as_text(user) or ""
    shared = {"user_id": user} | _context_fields(coder, context or {})
    columns: Columns = {k: [as_text(value)] * len(own["item_id"]) for k, value in shared.items()}
    with open_history(coder, history, "history", owner) as events:
        if time is None:
            log_end = max(split["end"] for split in coder.store.facts["splits"].values())
            now = events.last_time(owner, default=log_end) + 1_000_000
        else:
            now = parse_instant(str(time), "time", coder.store.facts["time_format"])
        yield Request(coder, columns | own, events, owner, now)


def _context_fields(coder: Coder, context: Mapping[str, Any]) -> dict[str, Any]:
    values = dict.fromkeys(f"{field}_history" for field in coder.batcher.ready_made)
    columns = {feature.column: feature.field for feature in coder.store.features}
    columns |= {coder.data.columns[name]: name for name in values}
    fields = {plain_name(column): field for column, field in columns.items()}
    for name, value in context.items():
        if plain_name(name) not in fields:
            raise UserError(f"context has {name!r}. This run's features are: {', '.join(columns)}.")
        values[fields[plain_name(name)]] = value
    return values


def _candidate_columns(coder: Coder, candidates: Any) -> Columns:
    if not isinstance(candidates, str | Path | dict) and not hasattr(candidates, "columns"):
        if not isinstance(candidates, Iterable):
            raise UserError(f"candidates is {candidates!r}. Give a list of ids, or a table.")
        candidates = candidates.to_pylist() if hasattr(candidates, "to_pylist") else [*candidates]
        if not candidates or not isinstance(candidates[0], dict):
            return {"item_id": [as_text(item) for item in candidates]}
    with reading(coder.data, "candidates") as reader:
        table = open_input(reader, coder, candidates, "candidates")
        select = {"item_id": table.require(coder.data.columns.item, "data.columns.item")}
        reader.load("input", table, select | feature_columns(table, coder, need_context=False))
        return reader.db.sql("FROM input").to_arrow_table().to_pydict()
