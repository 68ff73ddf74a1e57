"""This module finds out what a store's training rows say about display positions.

A *display position* is where in its list an item was shown. The functions here gather the rows,
`position_fit.py` estimates from them how attention falls with the position, and the result goes
into the store's schema.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bst_jax.data.features import declared_features
from bst_jax.data.reading.display_positions import note_on_unused_position, position_features
from bst_jax.data.reading.log import Log
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.list_layout import Impressions, top_position
from bst_jax.data.store.position_fit import fit_position_bias
from bst_jax.data.store.schema import Schema
from bst_jax.settings import DataSettings

_MAX_ROWS = 2_000_000
_ROWS_PER_BLOCK = 2000  # A larger log is sampled in blocks, which keep most requests whole.


def schema_with_positions(
    store: EventStore, log: Log, data: DataSettings, parent: EventStore | None
) -> Schema:
    """Returns the store's schema, with the position column, the bias and the top codes added.

    `parent` is the earlier model's store, if this run continues from one. That model has learned
    the items' appeal relative to its position bias, so the bias is kept and not fitted again.
    """
    bias = parent.schema.position_bias if parent else None
    column = log.position_column
    if not column and parent and bias:
        column = parent.schema.position_column
    if not column:
        return store.schema

    notes = store.schema.notes
    if data.position_bias and not parent:
        fitted = fit_position_bias(impressions_at(store, sampled_rows(store)))
        if fitted:
            bias = replace(fitted.bias, exempt_labels=_labels_after_click(store))
        elif position_features(declared_features(data), column):
            notes = (*notes, note_on_unused_position(column))
    fields = [feature.field for feature in position_features(store.features, column)]
    return replace(
        store.schema,
        position_column=column,
        position_bias=bias,
        top_codes=_top_codes(store, fields),
        notes=notes,
    )


def sampled_rows(store: EventStore) -> np.ndarray:
    """Returns the training rows that have the main label, or a sample of them in a large log."""
    rows = store.train_rows
    if len(rows) > _MAX_ROWS:
        block_count = _MAX_ROWS // _ROWS_PER_BLOCK
        block_starts = np.linspace(0, len(rows) - _ROWS_PER_BLOCK, block_count).astype(np.int64)
        rows = rows[(block_starts[:, None] + np.arange(_ROWS_PER_BLOCK)).ravel()]
    return store.rows_with_main_label(rows)


def request_starts(store: EventStore, rows: np.ndarray) -> np.ndarray:
    """Returns True at the first row of each request, among rows that are grouped by request.

    In a log without request ids, the rows of one user and one timestamp count as a request.
    """
    keys = [store.users.take(rows), store.times.take(rows)]
    if store.request_keys is not None:
        keys.append(store.request_keys.take(rows))
    return changes(*keys)


def impressions_at(store: EventStore, rows: np.ndarray) -> Impressions:
    """Returns these rows of a store with display positions, in the form that the fit reads."""
    assert store.display_positions is not None
    return Impressions(
        items=store.items.take(rows),
        times=store.times.take(rows),
        requests=request_starts(store, rows).cumsum() - 1,
        positions=store.display_positions.take(rows),
        labels=store.labels.take(rows),
        weights=np.ones(len(rows)) if store.weights is None else store.weights.take(rows),
    )


def _labels_after_click(store: EventStore) -> list[str]:
    """Returns the labels that are mostly missing without a click, such as a review's stars.

    They are outcomes of a row that the user has noticed already, so its position says nothing more.
    """
    rows = sampled_rows(store)
    is_click = store.labels.take(rows) == 1
    if is_click.all():
        return []
    names = []
    for number, name in enumerate(store.outcomes):
        has_label = store.outcome_labels(number).take(rows) >= 0
        if has_label[~is_click].mean() < has_label[is_click].mean() / 2:
            names.append(name)
    return names


def _top_codes(store: EventStore, fields: Iterable[str]) -> dict[str, int]:
    """Returns the code that each of these fields has in a training row at the top position."""
    assert store.display_positions is not None
    rows = sampled_rows(store)
    positions = store.display_positions.take(rows)
    top_rows = rows[positions == top_position(positions)]
    if not len(top_rows):
        return {}
    return {field: store.codes(field, top_rows[:1]).item(0) for field in fields}
