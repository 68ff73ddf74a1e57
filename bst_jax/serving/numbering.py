"""Gives the features of observed events the values that the known log's arrays hold.

The *known log* is the run's log plus the events observed so far. Its arrays hold a categorical
value's *number*, which is its place in the vocabulary. A new value is added there without a *code*,
which is a row of an embedding table. It is scored as unknown until learning gives it one.

A *cell* is the whole text that an event has in a column. *Behaviour*, such as a page view, only
enters histories. A *side table* is a separate file of users or items with their features.
"""

import numpy as np

from bst_jax.data.batches.batcher import pad_lists
from bst_jax.data.features import Feature
from bst_jax.data.store import vectors
from bst_jax.data.store.coding import Buckets, Lists, Texts, split_lists
from bst_jax.data.store.events import EventStore
from bst_jax.serving.coder import Coder, without_missing_numbers
from bst_jax.serving.known_log import KnownLog
from bst_jax.serving.stored_arrays import BLANK_PREFIX


def number_features(coder: Coder, log: EventStore) -> tuple[KnownLog, EventStore]:
    """Numbers the features of an observed log, whose arrays point into its tables of cells.

    A blank feature of a user or an item is looked up, by the rules of `Coder.feature_codes`.

    Returns:
        The known log with the new values in its vocabularies and lists, and the observed log with
        arrays that refer to those.
    """
    known = coder.known
    arrays = dict(log.arrays)
    for feature in coder.features:
        field = feature.field
        cells = without_missing_numbers(feature, log.field_texts(field).to_pylist())
        cell_indexes = log.field_values(field).copy()
        is_blank = np.array([not cell for cell in cells]).take(cell_indexes)
        arrays[BLANK_PREFIX + field] = is_blank

        store_rows = np.full(log.event_count, -1)
        blank_rows = _rows_to_look_up(coder, log, feature, is_blank)
        if len(blank_rows):
            numbers = log.field_values(feature.scope)[blank_rows]
            numbers, id_indexes = np.unique(numbers, return_inverse=True)
            ids = log.field_texts(feature.scope).take(numbers).to_pylist()
            describing_rows, side_cells = coder.look_up(feature, ids)
            store_rows[blank_rows] = describing_rows[id_indexes]
            cell_indexes[blank_rows] = len(cells) + id_indexes
            cells = [*cells, *side_cells]

        values = coder.store.field_values(field).take(store_rows)
        has_cell = store_rows < 0
        if has_cell.any():
            used_indexes, indexes = np.unique(cell_indexes[has_cell], return_inverse=True)
            used_cells = [cells[index] for index in used_indexes]
            known, cell_values = _add_cells(coder, known, feature, used_cells)
            values[has_cell] = cell_values[indexes]
        arrays[field] = values
    return known, log.replacing(arrays=arrays)


def _rows_to_look_up(
    coder: Coder, log: EventStore, feature: Feature, is_blank: np.ndarray
) -> np.ndarray:
    """Returns the events whose blank cell is filled in. See `Coder.history_feature_codes`."""
    rows = np.flatnonzero(is_blank & (feature.scope != "context"))
    if feature.field in coder.item_fields_from_examples:
        return rows[~log.is_behaviour(rows)]
    return rows


def _add_cells(
    coder: Coder, known: KnownLog, feature: Feature, cells: Texts
) -> tuple[KnownLog, np.ndarray]:
    """Returns a known log that can hold these cells, and each one's value in the field's array."""
    field = feature.field
    if feature.kind == "numeric":
        return known, Buckets(feature, known.schema.fields[field].edges).codes(cells)
    if feature.is_vector:
        return _add_vectors(coder, known, feature, cells)
    if feature.kind == "categorical":
        vocabulary = known.vocabularies[field].including(cells)
        return known.with_vocabulary(field, vocabulary), vocabulary.feature_numbers(cells)

    separator = coder.spelling.parsed_separator
    listed_values = [value for values in split_lists(cells, separator) for value in values]
    vocabulary = known.vocabularies[field].including(listed_values)
    width = known.base.field_lists(field).shape[1]
    lists = Lists(feature, vocabulary.numbering(), separator, width).codes(cells)
    return _append_lists(known.with_vocabulary(field, vocabulary), field, lists)


def _add_vectors(
    coder: Coder, known: KnownLog, feature: Feature, cells: Texts
) -> tuple[KnownLog, np.ndarray]:
    """Does what `_add_cells` does, for a feature that is a vector or an encoded text."""
    field = feature.field
    texts = known.vocabularies.get(field)
    rows = texts.lookup(cells) if texts else np.full(len(cells), -1)
    rows[[not cell for cell in cells]] = 0  # Row 0 is the missing vector.
    new_cells = [str(cells[index]) for index in np.flatnonzero(rows < 0).tolist()]
    if not new_cells:
        return known, rows

    distinct_cells, indexes = np.unique(np.array(new_cells, object), return_inverse=True)
    new_vectors = vectors.encode_cells(known.base, list(distinct_cells), None, feature, coder.data)
    known, new_rows = _append_lists(known, field, new_vectors)
    rows[rows < 0] = new_rows[indexes]
    if texts:  # The code of a text is the row of its vector.
        texts = texts.extended(list(distinct_cells))
        known = known.with_vocabulary(field, texts.with_codes(np.arange(texts.value_count())))
    return known, rows


def _append_lists(known: KnownLog, field: str, lists: np.ndarray) -> tuple[KnownLog, np.ndarray]:
    """Returns a known log that has some further lists or vectors of a field, and their rows."""
    known_lists = known.base.field_lists(field)
    all_lists = np.concatenate([pad_lists(known_lists, lists.shape[1]), lists])
    rows = np.arange(len(known_lists), len(all_lists))
    return known.with_arrays({f"{field}_lists": all_lists}), rows
