"""One user's request: many candidates that share a history, a time and a context."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import as_texts, is_list, plain_name
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.times import parse_instant
from bst_jax.data.store.coding import Texts
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_history import open_history
from bst_jax.serving.given_positions import position_name
from bst_jax.serving.history import HistorySource, LogHistory
from bst_jax.serving.plain import PlainTable, Unusual
from bst_jax.serving.rows import read_columns


@dataclass(frozen=True)
class Request:
    coder: Coder
    columns: Columns  # a row for each candidate
    history: HistorySource
    user: str  # empty if none was named
    time: int
    items: Texts  # the candidates, as they were given

    def batch(self) -> Batch:
        targets = self.coder.targets(self.columns, np.full(len(self.items), self.time))
        batch, _ = self.history.batch([self.user], self.columns, targets)
        self.coder.warnings.count_history(batch)
        return batch


@contextmanager
def open_request(
    coder: Coder, candidates: Any, user: Any, time: Any, history: Any, context: Mapping | None
) -> Iterator[Request]:
    own, items = candidate_columns(coder, candidates)
    shared = {"user_id": _one_value(coder, user, "user", coder.data.columns.user)}
    shared |= _context_fields(coder, context or {})
    columns: Columns = {field: [text] * len(items) for field, text in shared.items()}
    for field in own.keys() & shared.keys():
        own[field] = [text or shared[field] for text in own[field]]
    for feature in coder.per_candidate:
        if items and not any((columns | own).get(feature.field, ())):
            coder.warnings.left_out(feature.column, "Give the candidates as a table that has it.")
    if time is not None and not coder.batcher.histories.timed:
        coder.warnings.ignored("time", "ready-made histories have no times")
    owner = shared["user_id"] or ""
    with open_history(coder, history, owner) as source:
        if time is None:
            now = int(source.moments([owner])[0])
        else:
            now = parse_instant(str(time), "time", coder.store.schema.time_format)
        has_log = history is not None and isinstance(source, LogHistory) and source.users
        if has_log and not source.shown(owner, columns, now)[0]:
            coder.warnings.ignored(
                "history", "it holds no event of this user before the request's time"
            )
        yield Request(coder, columns | own, source, owner, now, items)


def _one_value(coder: Coder, given: Any, name: str, column: str) -> str | None:
    if is_list(given):
        raise UserError(f"{name} is {given!r:.80}, but takes one value. Use `score` for many rows.")
    return coder.spelling.of_column(column).value(given)


def _context_fields(coder: Coder, context: Mapping[str, Any]) -> dict[str, str | None]:
    histories = coder.batcher.histories.columns
    values: dict[str, str | None] = dict.fromkeys(histories)
    columns = {feature.column: feature.field for feature in coder.features}
    columns |= {coder.data.columns[name]: name for name in values}
    fields = {plain_name(column): field for column, field in columns.items()}
    position = position_name(coder.store.schema, coder.data)
    for name, value in context.items():
        if position and plain_name(name) == plain_name(position):
            _warn_of_position(coder, name)
            continue
        if plain_name(name) not in fields:
            raise UserError(f"context has {name!r}. This run's features are: {', '.join(columns)}.")
        field, spelling = fields[plain_name(name)], coder.spelling.of_column(name)
        if field == "action":
            coder.warnings.ignored(repr(name), "the target's own action is hidden from the model")
        elif any(f.field == field and f.is_vector for f in coder.store.features):
            values[field] = spelling.value(value)
        elif field in histories or field in coder.store.list_fields:
            values[field] = spelling.list_text(value, keep_gaps=field in histories)
        else:
            values[field] = _one_value(coder, value, f"context[{name!r}]", name)
    return values


def candidate_columns(
    coder: Coder, candidates: Any, label: str = "candidates"
) -> tuple[Columns, Texts]:
    if not isinstance(candidates, str | Path | dict) and not hasattr(candidates, "columns"):
        if not isinstance(candidates, Iterable):
            raise UserError(f"{label} is {candidates!r}. Give a list of ids, or a table.")
        candidates = candidates.to_pylist() if hasattr(candidates, "to_pylist") else [*candidates]
        if not candidates or not isinstance(candidates[0], dict):
            if any(map(is_list, {type(item): item for item in candidates}.values())):
                raise UserError(f"{label} holds a list. Give a flat list of ids, or a table.")
            given = as_texts(candidates)
            return {"item_id": coder.spelling.values(given)}, given
    with suppress(Unusual):
        plain = PlainTable(coder, candidates, label)
        columns = {"item_id": plain.texts(plain.column("item"))}
        columns |= plain.features(coder.target_features, need_context=False)
        return _usable_columns(coder, plain.table, columns), columns["item_id"]
    table, columns = read_columns(coder, candidates, label, "item")
    return _usable_columns(coder, table, columns), columns["item_id"]


def _usable_columns(coder: Coder, table: Table, columns: Columns) -> Columns:
    """The candidates' columns without their positions. It warns of all that is passed over."""
    for role, argument in (("user", "user"), ("timestamp", "time")):
        if table.find(name := coder.data.columns[role], f"data.columns.{role}"):
            reason = f"all candidates share the argument `{argument}`. `score` reads each row's"
            coder.warnings.ignored(f"column {name!r}", reason)
    schema = coder.store.schema
    if (name := position_name(schema, coder.data)) and table.find(name, "data.columns.position"):
        _warn_of_position(coder, name)
    return {field: texts for field, texts in columns.items() if field not in schema.top_codes}


def _warn_of_position(coder: Coder, name: str) -> None:
    reason = "each candidate is scored as if it came first. `score` reads each row's position"
    coder.warnings.ignored(repr(name), reason)
