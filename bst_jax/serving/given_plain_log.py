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
from bst_jax.serving.event_ids import EVENT_ID, id_arrays
from bst_jax.serving.given_behaviour import NO_LABEL, plain_event_kinds
from bst_jax.serving.given_impressions import main_label_name
from bst_jax.serving.given_log import conventions_for
from bst_jax.serving.given_positions import POSITIONS_KEY, as_positions
from bst_jax.serving.given_second_logs import click_time_cut, with_main_log_names
from bst_jax.serving.given_supervision import plain_supervision
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.serving.request_ids import request_keys
from bst_jax.serving.stored_arrays import LONE_CLICK, UNLABELLED


class PlainLog(NamedTuple):
    """A `PlainLog` holds the events of a given log, in the order in which they were given."""

    columns: Columns  # the ids and the features, which are still text
    arrays: dict[str, np.ndarray]  # the times, labels and the like, under their names in a store


def read_plain_log(
    coder: Coder, given: Any, name: str, owner: str | None, are_clicks: bool = False
) -> PlainLog | None:
    """Returns the events of a given table, or None if it needs the full reader."""
    has_behaviour = bool(coder.store.schema.behaviour_events)
    try:
        plain = _open_table(coder, given, name, owner, are_clicks)
        required = [feature for feature in coder.token_features if feature.in_token]
        columns = plain.features(required, need_context=not has_behaviour)
        others = [feature for feature in coder.event_features if feature not in required]
        columns |= plain.features(others, need_context=False)
        columns["user_id"] = _user_ids(plain, owner)
        columns["item_id"] = plain.items()
        arrays = {"time": plain.times(), POSITIONS_KEY: as_positions(plain.positions())}
        kinds = _kinds_of_clicks(coder, plain) if are_clicks else plain_event_kinds(coder, plain)
        if coder.reads_request_ids:
            arrays["request"] = request_keys(plain.request_ids())
        if coder.is_observing:
            arrays |= plain_supervision(coder, plain)
            arrays[UNLABELLED] = kinds == NO_LABEL
            if id_column := plain.table.find(EVENT_ID, name):
                arrays |= id_arrays(plain.texts(id_column))
        if are_clicks or _has_click_rows(coder, plain, kinds):
            arrays[LONE_CLICK] = kinds == 1
            if has_behaviour:  # As in training, a click without an impression is behaviour.
                kinds = np.where(kinds == 1, BEHAVIOUR, kinds)
    except NeedsReader:
        return None

    kinds = kinds.clip(0)
    arrays["label"] = (kinds == 1).astype(np.int8)
    arrays["behaviour"] = kinds == BEHAVIOUR
    if coder.store.outcomes:
        arrays["outcome_0"] = arrays["label"]
    if coder.label_is_action:
        arrays["action"] = kinds.astype(np.int32) + FIRST_CODE
    elif has_behaviour:
        actions = columns.get("action", [None] * plain.row_count)
        columns["action"] = [
            action or DEFAULT_ACTIONS[kind] for action, kind in zip(actions, kinds, strict=True)
        ]
    return PlainLog(columns, arrays)


def _open_table(
    coder: Coder, given: Any, name: str, owner: str | None, are_clicks: bool
) -> PlainTable:
    """Opens the table, or raises `NeedsReader` if the run drops, joins or moves some rows."""
    data = coder.data
    conventions = conventions_for(coder, owner)
    if data.start or data.drop_repeats or (conventions.click_rows and not coder.is_observing):
        raise NeedsReader
    if conventions.behaviour_unit or data.behaviour.time_format:
        raise NeedsReader
    plain = PlainTable(coder, given, name)
    plain.table = with_main_log_names(plain.table, data, "clicks" if are_clicks else "behaviour")
    for exclusion in conventions.exclusions:
        column = plain.table.find(exclusion.column, "data.columns")
        if column and exclusion.excludes_any(plain.texts(column)):
            raise NeedsReader
    return plain


def _has_click_rows(coder: Coder, plain: PlainTable, kinds: np.ndarray) -> bool:
    """Returns whether a table's positive rows are clicks, or raises `NeedsReader`."""
    conventions = coder.store.schema.conventions
    impression_values = {str(value).lower() for value in coder.data.label.impression_values}
    if not impression_values:
        return conventions.click_rows
    if label := plain.table.find(main_label_name(plain.table, coder), "data.columns.label"):
        labels = zip(plain.texts(label), kinds, strict=True)
        negatives = {text.lower() for text, kind in labels if text and kind == 0}
        if negatives - impression_values:
            raise NeedsReader  # A row is some other action.
    return conventions.click_rows


def _kinds_of_clicks(coder: Coder, plain: PlainTable) -> np.ndarray:
    """Returns the kinds in a table that surely has only clicks, or raises `NeedsReader`."""
    store = coder.store
    if store.click_lags is None or coder.data.clicks.time_format or click_time_cut(store):
        raise NeedsReader
    # Any other column might say which of the rows are clicks.
    harmless = {plain.column(role) for role in ("user", "item", "timestamp", "request", "position")}
    harmless.add(plain.table.find(EVENT_ID, "clicks"))
    if any(column.text not in harmless for column in plain.table.columns):
        raise NeedsReader
    return np.ones(plain.row_count, np.int8)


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
