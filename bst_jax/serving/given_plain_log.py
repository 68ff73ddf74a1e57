"""Reads a caller's small log in memory, since a live request has no time to open a database.

It is the fast twin of `given_log.py`, which takes over whenever their results might differ.

*Behaviour* is the events, such as page views, that only enter histories and are never scored. An
event's *kind* is its label of 0 or 1, or BEHAVIOUR. The *owner* is the user whom a log without a
user column belongs to (see `given_history.py`).
"""

from typing import Any, NamedTuple

import numpy as np

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.reading.behaviour import BEHAVIOUR, DEFAULT_ACTIONS
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_behaviour import plain_event_kinds
from bst_jax.serving.given_log import conventions_for
from bst_jax.serving.given_positions import POSITIONS_KEY, as_positions
from bst_jax.serving.given_supervision import plain_supervision
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.serving.request_ids import request_keys


class PlainLog(NamedTuple):
    """A `PlainLog` holds the events of a given log, in the order in which they were given."""

    columns: Columns  # the ids and the features, which are still text
    arrays: dict[str, np.ndarray]  # the times, labels and the like, under their names in a store


def read_plain_log(coder: Coder, given: Any, name: str, owner: str | None) -> PlainLog | None:
    """Returns the events of a given table, or None if it needs the full reader."""
    try:
        plain = _open_table(coder, given, name, owner)
        has_behaviour = bool(coder.store.schema.behaviour_events)
        token_features = coder.token_features
        columns = plain.features(token_features, need_context=not has_behaviour)
        others = [feature for feature in coder.event_features if feature not in token_features]
        columns |= plain.features(others, need_context=False)
        columns["user_id"] = _user_ids(plain, owner)
        columns["item_id"] = plain.items()
        times = plain.times()
        kinds = plain_event_kinds(coder, plain)
        request_ids = plain.request_ids()
        positions = as_positions(plain.positions())
        supervision = plain_supervision(coder, plain) if coder.is_observing else {}
    except NeedsReader:
        return None

    labels = (kinds == 1).astype(np.int8)
    arrays = {
        "time": times,
        "label": labels,
        "behaviour": kinds == BEHAVIOUR,
        POSITIONS_KEY: positions,
        **supervision,
    }
    if coder.store.outcomes:
        arrays["outcome_0"] = labels
    if coder.reads_request_ids:
        arrays["request"] = request_keys(request_ids)
    if coder.label_is_action:
        arrays["action"] = kinds.astype(np.int32) + FIRST_CODE
    elif has_behaviour:
        actions = columns.get("action", [None] * plain.row_count)
        columns["action"] = [
            action or DEFAULT_ACTIONS[kind] for action, kind in zip(actions, kinds, strict=True)
        ]
    return PlainLog(columns, arrays)


def _open_table(coder: Coder, given: Any, name: str, owner: str | None) -> PlainTable:
    """Opens the table, or raises `NeedsReader` if the run drops, joins or moves some rows."""
    data = coder.data
    conventions = conventions_for(coder, owner)
    if data.start or data.drop_repeats or conventions.click_rows:
        raise NeedsReader
    if conventions.behaviour_unit or data.behaviour.time_format:
        raise NeedsReader
    plain = PlainTable(coder, given, name)
    for exclusion in conventions.exclusions:
        column = plain.table.find(exclusion.column, "data.columns")
        if column and exclusion.excludes_any(plain.texts(column)):
            raise NeedsReader
    return plain


def _user_ids(plain: PlainTable, owner: str | None) -> list[str | None]:
    """Returns the user of each row."""
    column = plain.column("user")
    if column is None and owner is not None:
        return [owner] * plain.row_count
    user_ids = list(plain.texts(column, allow_blanks=False))
    if owner == "":  # The request names no user, so the log must be of a single one.
        if len(set(user_ids)) > 1:
            raise NeedsReader
        return [owner] * plain.row_count
    return user_ids
