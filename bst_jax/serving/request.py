"""Reads the arguments of `rank` and `explain` as a `Request`.

A request is one user's many candidates, which share a history, a time and a context. Rows that each
have a user and a time of their own are scored in `streaming.py`.

A *field* is one input of the model, such as `item` or a feature. A *ready-made history* is a list
of earlier items in a row's own column.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import as_texts, is_list, plain_name
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.times import parse_timestamp
from bst_jax.data.store.coding import Texts
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_history import open_history
from bst_jax.serving.given_positions import position_name
from bst_jax.serving.history import HistorySource, LogHistory
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.serving.rows import read_columns


@dataclass(frozen=True)
class Request:
    """A `Request` is one user's candidates as text, with the source of that user's history."""

    coder: Coder
    columns: Columns  # with a row for each candidate
    history: HistorySource
    user: str  # empty if none was named
    time: int  # in microseconds
    items: Texts  # the candidates' ids, as they were given
    table: Any  # the candidates as they were given, or None if they were only ids

    def batch(self) -> Batch:
        """Returns the model's input: the candidates, and one history that they all share."""
        times = np.full(len(self.items), self.time)
        targets = self.coder.targets(self.columns, times)
        batch, _ = self.history.batch([self.user], self.columns, targets)
        self.coder.warnings.count_history_items(batch)
        return batch


class Candidates(NamedTuple):
    """`Candidates` are the items that a caller has listed."""

    columns: Columns  # `item_id` in the run's spelling, and the features that came with them
    given_ids: Texts  # the ids that the result repeats
    table: Any = None  # the table that they were read from, unless they were only ids


@contextmanager
def open_request(
    coder: Coder, candidates: Any, user: Any, time: Any, history: Any, context: Mapping | None
) -> Iterator[Request]:
    """Yields the request that the arguments of `TrainedModel.rank` describe.

    It is valid only inside the block, since a given history may lie in temporary files.
    """
    item_columns, items, table = read_candidates(coder, candidates)
    shared_values = {"user_id": _single_value(coder, user, "user", coder.data.columns.user)}
    shared_values |= _context_values(coder, context or {})
    shared_columns: Columns = {field: [text] * len(items) for field, text in shared_values.items()}

    # A candidate's own cell wins. The argument `context` fills only the blank ones.
    for field in item_columns.keys() & shared_values.keys():
        item_columns[field] = [text or shared_values[field] for text in item_columns[field]]
    columns = shared_columns | item_columns

    for feature in coder.per_candidate:
        if items and not any(columns.get(feature.field, ())):
            advice = "Give the candidates as a table that has it."
            coder.warnings.note_missing_feature(feature.column, advice)
    if time is not None and not coder.batcher.histories.timed:
        coder.warnings.note_ignored("time", "ready-made histories have no times")

    user_id = shared_values["user_id"] or ""
    with open_history(coder, history, user_id) as source:
        request_time = int(request_times(coder, source, [user_id], time)[0])
        has_given_events = history is not None and isinstance(source, LogHistory) and source.users
        if has_given_events and not source.describe(user_id, columns, request_time).items:
            reason = "it holds no event of this user before the request's time"
            coder.warnings.note_ignored("history", reason)
        yield Request(coder, columns, source, user_id, request_time, items, table)


def request_times(coder: Coder, history: HistorySource, users: Texts, time: Any) -> np.ndarray:
    """Returns the time to score each user for: the argument `time`, or else the user's default."""
    if time is None:
        return history.default_times(users)
    return np.full(len(users), parse_timestamp(str(time), "time", coder.store.schema.time_format))


def require_count(name: str, count: Any) -> None:
    """Raises a `UserError` unless the argument of this name is a positive integer."""
    if not isinstance(count, Integral) or int(count) < 1:
        raise UserError(f"{name} is {count!r}. Give a whole number of at least 1.")


def _single_value(coder: Coder, given: Any, argument: str, column: str) -> str | None:
    """Returns an argument's value as the text of a cell in `column`, and refuses a list."""
    if is_list(given):
        raise UserError(
            f"{argument} is {given!r:.80}, but takes one value. Use `score` for many rows."
        )
    return coder.spelling.for_column(column).value(given)


def _context_values(coder: Coder, context: Mapping[str, Any]) -> dict[str, str | None]:
    """Returns the text of each value in `context`, by field instead of by column name."""
    history_fields = coder.batcher.histories.columns  # Only ready-made histories have any.
    values: dict[str, str | None] = dict.fromkeys(history_fields)
    if not context:
        return values
    field_by_column = {feature.column: feature.field for feature in coder.features}
    field_by_column |= {coder.data.columns[field]: field for field in history_fields}
    field_by_plain_name = {plain_name(column): field for column, field in field_by_column.items()}
    position_column = position_name(coder.store.schema, coder.data)

    for column, value in context.items():
        if position_column and plain_name(column) == plain_name(position_column):
            _note_ignored_position(coder, column)
            continue
        field = field_by_plain_name.get(plain_name(column))
        if field is None:
            raise UserError(
                f"context has {column!r}. This run's features are: {', '.join(field_by_column)}."
            )
        spelling = coder.spelling.for_column(column)
        if field == "action":
            reason = "the target's own action is hidden from the model"
            coder.warnings.note_ignored(repr(column), reason)
        elif any(feature.field == field and feature.is_vector for feature in coder.store.features):
            values[field] = spelling.value(value)
        elif field in history_fields or field in coder.store.list_fields:
            values[field] = spelling.list_text(value, keep_gaps=field in history_fields)
        else:
            values[field] = _single_value(coder, value, f"context[{column!r}]", column)
    return values


def read_candidates(coder: Coder, given: Any, name: str = "candidates") -> Candidates:
    """Reads a list of item ids, or a table of items. Errors call the argument `name`."""
    is_table = isinstance(given, str | Path | dict) or hasattr(given, "columns")
    if not is_table:
        if not isinstance(given, Iterable):
            raise UserError(f"{name} is {given!r}. Give a list of ids, or a table.")
        given = given.to_pylist() if hasattr(given, "to_pylist") else list(given)
        is_list_of_rows = bool(given) and isinstance(given[0], dict)
        if not is_list_of_rows:
            return _candidates_from_ids(coder, given, name)
    try:
        plain = PlainTable(coder, given, name)
        table = plain.table
        columns = {"item_id": plain.texts(plain.column("item"))}
        columns |= plain.features(coder.target_features, need_context=False)
    except NeedsReader:
        table, columns = read_columns(coder, given, name, "item")
    _note_ignored_columns(coder, table)

    # Every candidate is scored as if it were shown first. So a feature that holds the display
    # position is left out, and then defaults to the top.
    position_fields = coder.store.schema.top_codes
    usable = {field: texts for field, texts in columns.items() if field not in position_fields}
    return Candidates(usable, columns["item_id"], given)


def _candidates_from_ids(coder: Coder, ids: list, name: str) -> Candidates:
    one_of_each_type = {type(item): item for item in ids}.values()  # Checking all would be slow.
    if any(map(is_list, one_of_each_type)):
        raise UserError(f"{name} holds a list. Give a flat list of ids, or a table.")
    texts = as_texts(ids)
    return Candidates({"item_id": coder.spelling.values(texts)}, texts)


def _note_ignored_columns(coder: Coder, table: Table) -> None:
    """Prepares a warning if a table of candidates has a user, a time or a position."""
    for role, argument in (("user", "user"), ("timestamp", "time")):
        column = coder.data.columns[role]
        if table.find(column, f"data.columns.{role}"):
            reason = f"all candidates share the argument `{argument}`. `score` reads each row's"
            coder.warnings.note_ignored(f"column {column!r}", reason)
    position_column = position_name(coder.store.schema, coder.data)
    if position_column and table.find(position_column, "data.columns.position"):
        _note_ignored_position(coder, position_column)


def _note_ignored_position(coder: Coder, column: str) -> None:
    reason = "each candidate is scored as if it came first. `score` reads each row's position"
    coder.warnings.note_ignored(repr(column), reason)
