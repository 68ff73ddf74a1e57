"""This module records in a store that a model has learned some further rows.

The training split of a delivered store holds exactly the examples that its weights have learned.
The trends, the catalogue and the next update all rely on that. The examples that a loaded model
has observed since are flagged as *unlearned*.

An *example* is an event that is trained or scored on, and *behaviour* is an event that only enters
histories.
"""

from dataclasses import replace

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.data.store.events import ID_FIELDS, EventStore
from bst_jax.data.store.indexes import describing_rows, grouped_by_request, split_indexes
from bst_jax.data.store.schema import FieldInfo, SplitInfo
from bst_jax.data.store.splits import SPLITS, TRAIN
from bst_jax.data.store.training_period import longest_silence

UNLEARNED = "unlearned"  # the name of the array of those flags, which only observing adds


def unlearned_rows(store: EventStore) -> np.ndarray:
    """Returns the examples that were observed and not learned, in the order of a split's rows."""
    return grouped_by_request(store, np.flatnonzero(store.arrays.get(UNLEARNED, ())))


def as_learned(store: EventStore, rows: np.ndarray) -> EventStore:
    """Returns a copy in memory in which these examples are training rows. No code changes.

    The rows may come in any order and from any split. The behaviour up to the end of training
    joins the training split too, as it does when a log is prepared. `FieldInfo.in_training` stays,
    since a model's logits may depend on it.
    """
    if not len(rows):
        return store
    split_numbers = store.split_numbers.copy()
    split_numbers[rows] = TRAIN
    if store.behaviour_flags is not None:
        end = max(store.schema.splits["train"].end, _latest_time(store, store.times.take(rows)))
        split_numbers[store.behaviour_flags & (store.times <= end)] = TRAIN

    arrays = store.arrays | {"split": split_numbers}
    if UNLEARNED in arrays:
        arrays[UNLEARNED] = arrays[UNLEARNED] & (split_numbers != TRAIN)
    store = store.replacing(arrays=arrays)
    item_rows = describing_rows(store, store.item_count, store.labelled)
    store = store.replacing(arrays=store.arrays | split_indexes(store) | {"item_rows": item_rows})
    schema = replace(
        store.schema,
        splits=summarised_splits(store),
        fields=store.schema.fields | _id_fields(store),
        longest_silence=longest_silence(store),
    )
    return store.replacing(schema=schema)


def summarised_splits(store: EventStore) -> dict[str, SplitInfo]:
    """Returns `Schema.splits` for a store in memory whose splits have other rows than before."""
    splits = {}
    for split in SPLITS:
        rows = store.split_rows(split)
        if len(rows):
            times = store.times.take(rows)
            positives = int(store.labels.take(rows).sum())
            end = _latest_time(store, times)
            splits[split] = SplitInfo(len(rows), positives, int(times.min()), end)
    return splits


def _latest_time(store: EventStore, times: np.ndarray) -> int:
    """Returns the latest of some times, but none after the present, which no stray may move."""
    return min(int(times.max()), store.schema.known_until)


def _id_fields(store: EventStore) -> dict[str, FieldInfo]:
    """Returns the sizes of the user and the item, with the observed ids that are now learned.

    The catalogue is the item numbers below `distinct`, so that has to lie above each learned one.
    """
    fields = {field: store.schema.fields[field] for field in ID_FIELDS}
    for chunk in row_chunks(store.event_count):
        is_trained = store.split_numbers[chunk] == TRAIN
        for field, info in fields.items():
            highest = int(store.field_values(field)[chunk].max(where=is_trained, initial=0))
            fields[field] = replace(info, distinct=max(info.distinct, highest + 1))
    return fields
