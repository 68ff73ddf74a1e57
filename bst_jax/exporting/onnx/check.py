"""Comparing an ONNX model with the run's scores, on requests that are made of the run's rows.

The graph and the run's coder get the same raw cells, so the comparison covers the coding too.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.batches.histories import ReadyMadeHistories
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import BEHAVIOUR, IS_BEHAVIOUR, STAND_INS
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.evaluation.rows import score_columns
from bst_jax.exporting.checks import network_logits, require_agreement
from bst_jax.exporting.onnx.features import CANDIDATES, EVENTS, PAST, features_with_inputs
from bst_jax.exporting.onnx.raw import label_column, time_unit
from bst_jax.exporting.sample_rows import (
    UNKNOWN_VALUE,
    cells_of,
    position_cells,
    raw_columns,
    sample_rows,
)
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_history import store_in_memory
from bst_jax.serving.given_positions import SHOWN, as_positions
from bst_jax.serving.history import HistorySource, LogHistory, RowHistory
from bst_jax.serving.saved import SavedRun

Cells = dict[str, Texts]  # by the name of the graph's input

_EARLIER_EVENTS = 2000  # A robot's whole past would take much memory, and show no more.
_LATER_EVENTS = 10  # The graph has to leave these out.
_ADVICE = "Use --format=jax. "
_RUNTIME_ERRORS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.NotImplemented,
    runtime.RuntimeException,
)


def check_onnx_export(run: SavedRun, content: bytes) -> None:
    """Raises unless the serialized model gives the run's scores.

    Each sampled row gives a request its user, its time and its past. The candidates are always the
    items of all those rows, each with its own context.
    """
    coder = run.coder
    store = coder.store
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well.
    with _explaining_failure():
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    outcomes = [*score_columns(store.outcomes, np.zeros((1, len(store.outcomes) or 1)))]
    outcomes = outcomes[1:] or outcomes  # `score` repeats the first of several.

    rows = sample_rows(store)
    with_inputs = [f for f in features_with_inputs(coder) if f.field != "action"]
    context = [f for f in with_inputs if f.scope == "context"]
    for number, row in enumerate(rows):
        # Every other request leaves the user's and the items' features to the stored values.
        features = context if number % 2 else with_inputs
        cells = _request_cells(coder, row, rows, features)
        columns = _columns(coder, cells, features)
        if isinstance(lists := coder.batcher.histories, ReadyMadeHistories):
            history: HistorySource = RowHistory(coder, lists)
            ready_made = raw_columns(coder, np.full_like(rows, row), ())
            for role in lists.columns:
                columns[role] = ready_made[role]
                cells[coder.data.columns[role]] = _split(ready_made[role][0])
        else:
            history, past = _past(coder, row)
            cells |= past
        logits = network_logits(run, columns, store.times[row].repeat(len(rows)), history)
        with _explaining_failure():
            scores = session.run(outcomes, _feed(session, cells))
        require_agreement("ONNX", np.stack(scores, 1), logits, columns, _ADVICE)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except _RUNTIME_ERRORS as error:
        raise UserError(
            f"ONNX Runtime cannot run the export, so it was not written. {_ADVICE}"
            f"It says: {error!s:.500}"
        ) from None


def _request_cells(
    coder: Coder, row: int, candidates: np.ndarray, features: list[Feature]
) -> Cells:
    """The user and the time of one row, with the items and the contexts of the `candidates`."""
    shared = np.full_like(candidates, row)
    cells = _event_cells(coder, shared, [f for f in features if f.scope == "user"])
    for feature in features:
        if feature.scope != "user":
            cells.setdefault(feature.column, cells_of(coder.store, feature, candidates))
    cells |= _position_cells(coder, candidates)
    cells[coder.data.columns.item] = coder.store.own_ids("item", candidates).to_pylist()
    return cells


def _event_cells(coder: Coder, rows: np.ndarray, features: Iterable[Feature]) -> Cells:
    """The rows' ids, times and these features."""
    store = coder.store
    names = coder.data.columns
    cells: Cells = {
        names.user: store.own_ids("user", rows).to_pylist(),
        names.item: store.own_ids("item", rows).to_pylist(),
        names.timestamp: [str(time) for time in store.times[rows] / time_unit(coder)],
    }
    for feature in features:
        cells.setdefault(feature.column, cells_of(store, feature, rows))
    return cells | _position_cells(coder, rows)


def _position_cells(coder: Coder, rows: np.ndarray) -> Cells:
    store = coder.store
    if not store.schema.position_bias:
        return {}
    return {store.schema.position_column: position_cells(store, rows)}


def _columns(coder: Coder, cells: Cells, features: Iterable[Feature]) -> Columns:
    """The same cells as the coder takes them."""
    names = coder.data.columns
    ids = {"user_id": cells[names.user], "item_id": cells[names.item]}
    if coder.store.schema.position_bias:
        ids[SHOWN] = cells[coder.store.schema.position_column]
    return ids | {feature.field: cells[feature.column] for feature in features}


def _past(coder: Coder, row: int) -> tuple[LogHistory, Cells]:
    """The events around a row that belong to its user, for the model and for the graph."""
    store = coder.store
    user = store.users[row]
    start = max(store.user_offsets[user], row - _EARLIER_EVENTS)
    stop = min(store.user_offsets[user + 1], row + _LATER_EVENTS)
    rows = np.arange(start, stop)
    behaviour = store.is_behaviour(rows)
    labels = store["outcome_0" if store.outcomes else "label"][rows]
    kinds = np.where(behaviour, BEHAVIOUR, labels)

    with_inputs = features_with_inputs(coder)
    cells = _event_cells(coder, rows, with_inputs)
    cells[IS_BEHAVIOUR] = [str(int(mark)) for mark in behaviour]
    if store.labelled:
        cells[label_column(coder)] = _label_cells(coder, kinds)
    columns = _columns(coder, cells, with_inputs)
    for feature in store.features:
        is_stored = feature not in with_inputs and feature.field in coder.of_item_examples
        if is_stored and feature.field in store.schema.behaviour_columns:
            # Without an input, the graph describes behaviour by its item, and the coder would not.
            columns[feature.field] = cells_of(store, feature, store.item_rows[store.items[rows]])
    history = _history(coder, columns, store.times[rows], kinds)
    return history, {PAST + name: texts for name, texts in cells.items()}


def _label_cells(coder: Coder, kinds: np.ndarray) -> Texts:
    """Values that the run's rule reads as these labels. Behaviour has none."""
    rule = coder.data.label
    if rule.positive_values:
        values = {0: UNKNOWN_VALUE, 1: rule.positive_values[0]}
    else:
        threshold = 1 if rule.threshold is None else rule.threshold
        values = {0: threshold - 1, 1: threshold}
    return [coder.spelling.value(values.get(kind)) for kind in kinds.tolist()]


def _history(coder: Coder, columns: Columns, times: np.ndarray, kinds: np.ndarray) -> LogHistory:
    """The events as `score` holds a history that it was given."""
    arrays = {"time": times, "label": (kinds == 1).astype(np.int8), "behaviour": kinds == BEHAVIOUR}
    if SHOWN in columns:
        arrays[SHOWN] = as_positions(columns[SHOWN])
    if coder.label_is_action:
        arrays["action"] = kinds.astype(np.int32) + FIRST_CODE
    elif coder.store.schema.behaviour_events and "action" in columns:
        stand_ins = dict(enumerate(STAND_INS))
        actions = zip(columns["action"], kinds.tolist(), strict=True)
        columns = columns | {"action": [text or stand_ins.get(kind) for text, kind in actions]}
    log = store_in_memory(coder, columns, arrays)
    events = coder.batcher.histories.of_events("").over(log)
    users = TextIndex(log.tables["user"]["value"])
    items = TextIndex(log.tables["item"]["value"])
    return LogHistory(coder, events, users, items, coder.known)


def _feed(session: onnxruntime.InferenceSession, cells: Cells) -> dict[str, np.ndarray]:
    """The cells as a client gives them. A value that all the candidates share is given once."""
    feed = {}
    for spec in session.get_inputs() + session.get_overridable_initializers():
        if spec.name not in cells:
            continue
        texts = cells[spec.name]
        if spec.shape[0] not in (CANDIDATES, EVENTS) and len(set(texts)) == 1:
            texts = texts[:1]
        feed[spec.name] = _array(texts, spec.type == "tensor(string)", spec.shape[1:])
    return feed


def _array(texts: Texts, is_text: bool, further_axes: list) -> np.ndarray:
    blank = "" if is_text else "nan"
    array: np.ndarray
    if further_axes:
        lists = [_split(text) for text in texts]
        width = max([1, *map(len, lists)]) if is_text else further_axes[0]
        array = np.array([row + [blank] * (width - len(row)) for row in lists], object)
    else:
        array = np.array([text or blank for text in texts], object)
    return array if is_text else array.astype(np.float64)


def _split(text: str | None) -> list[str]:
    return text.split(LIST_JOINER) if text else []
