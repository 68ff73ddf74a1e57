"""This check compares an ONNX model with its run, on requests that are made of the run's rows.

The graph and the run's coder get the same raw values, so the comparison covers the coding too. A
*cell* is one such value, as text, or None if it is blank.

*Behaviour* is the events, such as page views, that only enter histories and are never scored. An
event's *kind* is its label, or BEHAVIOUR. A feature's *stored* value is the one that the run holds
for a user or an item.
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
from bst_jax.data.reading.behaviour import BEHAVIOUR, DEFAULT_ACTIONS, IS_BEHAVIOUR
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.exporting.checks import Reference, require_agreement
from bst_jax.exporting.onnx.events import label_column, time_unit
from bst_jax.exporting.onnx.features import (
    CANDIDATES,
    EVENTS,
    PAST,
    features_with_inputs,
    output_indices,
)
from bst_jax.exporting.sample_rows import (
    UNKNOWN_VALUE,
    feature_cells,
    position_cells,
    raw_columns,
    sample_rows,
)
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_positions import POSITIONS_KEY, as_positions
from bst_jax.serving.given_store import store_in_memory
from bst_jax.serving.history import HistorySource, LogHistory, RowHistory
from bst_jax.serving.saved import SavedRun

InputCells = dict[str, Texts]  # by the name of the graph's input

_EARLIER_EVENTS = 2000  # A bot's whole history would take much memory, and test nothing more.
_LATER_EVENTS = 10  # These are given too, since the graph has to leave them out.
_ROWS_TO_SEARCH = 10_000  # of each split
_ADVICE = "Use --format=jax. "
_RUNTIME_ERRORS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.NotImplemented,
    runtime.RuntimeException,
)


def check_onnx_export(run: SavedRun, serialized: bytes) -> None:
    """Raises a `UserError` unless the serialized model gives the run's scores.

    There is one request for each sampled row, with that row's user, time and history. Its
    candidates are the items of all the sampled rows, each with the context of its own row. A
    further request has a long history, for which the graph may have a network of its own.
    """
    coder = run.coder
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised, so they need not be logged as well.
    with _runtime_errors_explained():
        session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])

    rows = sample_rows(coder.store)
    all_features = [feature for feature in features_with_inputs(coder) if feature.field != "action"]
    context_features = [feature for feature in all_features if feature.scope == "context"]
    reference = Reference(run)
    for number, row in enumerate([*rows, *_row_with_long_history(coder)]):
        # Every other request leaves the user's and the items' features to their stored values.
        features = context_features if number % 2 else all_features
        _check_request(reference, session, row, rows, features)


def _row_with_long_history(coder: Coder) -> list[int]:
    """Returns the row with the longest history among a large sample, unless histories are lists."""
    histories = coder.batcher.histories
    if isinstance(histories, ReadyMadeHistories):
        return []
    rows = sample_rows(coder.store, _ROWS_TO_SEARCH)
    lengths = histories.require_events("").spans_for_rows(rows).length
    return [int(rows[lengths.argmax()])]


def _check_request(
    reference: Reference,
    session: onnxruntime.InferenceSession,
    row: int,
    candidate_rows: np.ndarray,
    features: list[Feature],
) -> None:
    """Scores one request, which gives these features, with both the run and the graph."""
    coder = reference.run.coder
    cells = _request_cells(coder, row, candidate_rows, features)
    columns = _coder_columns(coder, cells, features)

    history: HistorySource
    histories = coder.batcher.histories
    if isinstance(histories, ReadyMadeHistories):
        history = RowHistory(coder, histories)
        # The run takes the lists in each candidate's row, and the graph takes them once.
        lists = raw_columns(coder, np.full_like(candidate_rows, row), features=())
        for role in histories.columns:
            columns[role] = lists[role]
            cells[coder.data.columns[role]] = _split_list(lists[role][0])
    else:
        history, event_cells = _events_around(coder, row)
        cells |= event_cells

    times = coder.store.times[row].repeat(len(candidate_rows))
    logits = reference.logits(columns, times, history)
    output_names = list(output_indices(coder))
    if coder.store.outcomes:
        output_names.remove("score")  # It repeats the score of the first label.
    with _runtime_errors_explained():
        scores = session.run(output_names, _feed(session, cells))
    require_agreement("ONNX", np.stack(scores, 1), logits, columns, _ADVICE)


@contextmanager
def _runtime_errors_explained() -> Iterator[None]:
    """Turns ONNX Runtime's errors into a `UserError` that says what to do."""
    try:
        yield
    except _RUNTIME_ERRORS as error:
        raise UserError(
            f"ONNX Runtime cannot run the export, so it was not written. {_ADVICE}"
            f"It says: {error!s:.500}"
        ) from None


def _request_cells(
    coder: Coder, row: int, candidate_rows: np.ndarray, features: list[Feature]
) -> InputCells:
    """Returns the user and the time of one row, with the items and contexts of the other rows."""
    user_features = [feature for feature in features if feature.scope == "user"]
    cells = _row_cells(coder, np.full_like(candidate_rows, row), user_features)
    for feature in features:
        if feature.scope != "user":
            cells.setdefault(feature.column, feature_cells(coder.store, feature, candidate_rows))
    cells |= _position_input(coder, candidate_rows)
    cells[coder.data.columns.item] = coder.store.raw_ids("item", candidate_rows).to_pylist()
    return cells


def _row_cells(coder: Coder, rows: np.ndarray, features: Iterable[Feature]) -> InputCells:
    """Returns the cells of the rows' ids, times and display positions, and of these features."""
    store = coder.store
    names = coder.data.columns
    cells: InputCells = {
        names.user: store.raw_ids("user", rows).to_pylist(),
        names.item: store.raw_ids("item", rows).to_pylist(),
        names.timestamp: [str(time) for time in store.times[rows] / time_unit(coder)],
    }
    for feature in features:
        cells.setdefault(feature.column, feature_cells(store, feature, rows))
    return cells | _position_input(coder, rows)


def _position_input(coder: Coder, rows: np.ndarray) -> InputCells:
    """Returns the cells of the rows' display positions, if the run learned them as a bias."""
    store = coder.store
    if not store.schema.position_bias:
        return {}
    return {store.schema.position_column: position_cells(store, rows)}


def _coder_columns(coder: Coder, cells: InputCells, features: Iterable[Feature]) -> Columns:
    """Returns the same cells under the names that the run's coder takes."""
    names = coder.data.columns
    columns = {"user_id": cells[names.user], "item_id": cells[names.item]}
    if coder.store.schema.position_bias:
        columns[POSITIONS_KEY] = cells[coder.store.schema.position_column]
    return columns | {feature.field: cells[feature.column] for feature in features}


def _events_around(coder: Coder, row: int) -> tuple[LogHistory, InputCells]:
    """Returns the events of a row's user around it, both for the run and as the graph's inputs."""
    store = coder.store
    user = store.users[row]
    start = max(store.user_offsets[user], row - _EARLIER_EVENTS)
    stop = min(store.user_offsets[user + 1], row + _LATER_EVENTS)
    rows = np.arange(start, stop)
    is_behaviour = store.is_behaviour(rows)
    labels = store.outcome_labels(0) if store.outcomes else store.labels
    kinds = np.where(is_behaviour, BEHAVIOUR, labels[rows])

    with_inputs = features_with_inputs(coder)
    cells = _row_cells(coder, rows, with_inputs)
    cells[IS_BEHAVIOUR] = [str(int(flag)) for flag in is_behaviour]
    if store.labelled:
        cells[label_column(coder)] = _label_cells(coder, kinds)

    columns = _coder_columns(coder, cells, with_inputs)
    for feature in store.features:
        is_only_stored = (
            feature not in with_inputs and feature.field in coder.item_fields_from_examples
        )
        if is_only_stored and feature.field in store.schema.behaviour_columns:
            # Without an input, the graph gives behaviour its item's stored value. The coder would
            # not, so it is handed that value.
            columns[feature.field] = feature_cells(
                store, feature, store.item_rows[store.items[rows]]
            )
    history = _as_given_history(coder, columns, store.times[rows], kinds)
    return history, {PAST + name: texts for name, texts in cells.items()}


def _label_cells(coder: Coder, kinds: np.ndarray) -> Texts:
    """Returns cells that the run's rule reads as these labels. Any other kind gets a blank."""
    rule = coder.data.label
    if rule.positive_values:
        value_by_label = {0: UNKNOWN_VALUE, 1: rule.positive_values[0]}
    else:
        threshold = 1 if rule.threshold is None else rule.threshold
        value_by_label = {0: threshold - 1, 1: threshold}
    return [coder.spelling.value(value_by_label.get(kind)) for kind in kinds.tolist()]


def _as_given_history(
    coder: Coder, columns: Columns, times: np.ndarray, kinds: np.ndarray
) -> LogHistory:
    """Returns some events in the form in which `score` holds a history that it was given.

    Args:
        coder: The run's coder.
        columns: The events' cells.
        times: Their times.
        kinds: Each one's label, or BEHAVIOUR.
    """
    arrays = {"time": times, "label": (kinds == 1).astype(np.int8), "behaviour": kinds == BEHAVIOUR}
    if POSITIONS_KEY in columns:
        arrays[POSITIONS_KEY] = as_positions(columns[POSITIONS_KEY])
    if coder.label_is_action:
        arrays["action"] = kinds.astype(np.int32) + FIRST_CODE
    elif coder.store.schema.behaviour_events and "action" in columns:
        stand_in_by_kind = dict(enumerate(DEFAULT_ACTIONS))
        actions = [
            action or stand_in_by_kind.get(kind)
            for action, kind in zip(columns["action"], kinds.tolist(), strict=True)
        ]
        columns = columns | {"action": actions}
    log = store_in_memory(coder, columns, arrays)
    histories = coder.batcher.histories.require_events("").for_store(log)
    return LogHistory(
        coder, histories, TextIndex(log.user_ids), TextIndex(log.item_ids), coder.known
    )


def _feed(session: onnxruntime.InferenceSession, cells: InputCells) -> dict[str, np.ndarray]:
    """Returns the cells as a client gives them. A value that all rows share is given only once."""
    feed = {}
    for spec in session.get_inputs() + session.get_overridable_initializers():
        if spec.name not in cells:
            continue
        texts = cells[spec.name]
        may_have_one_row = spec.shape[0] not in (CANDIDATES, EVENTS)
        if may_have_one_row and len(set(texts)) == 1:
            texts = texts[:1]
        feed[spec.name] = _input_array(texts, spec.type == "tensor(string)", spec.shape[1:])
    return feed


def _input_array(texts: Texts, is_text: bool, cell_shape: list) -> np.ndarray:
    """Returns cells as an array of texts or of float64. Lists and vectors get a second axis."""
    blank = "" if is_text else "nan"
    array: np.ndarray
    if cell_shape:
        lists = [_split_list(text) for text in texts]
        width = max([1, *map(len, lists)]) if is_text else cell_shape[0]
        array = np.array([row + [blank] * (width - len(row)) for row in lists], object)
    else:
        array = np.array([text or blank for text in texts], object)
    return array if is_text else array.astype(np.float64)


def _split_list(text: str | None) -> list[str]:
    return text.split(LIST_JOINER) if text else []
