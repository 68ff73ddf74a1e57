"""This module records in a store that a model has learned some further rows.

The training split of a delivered store holds exactly the examples that its weights have learned.
The trends, the catalogue and the next update all rely on that.

An *example* is an event that is trained or scored on, and *behaviour* is an event that only enters
histories.
"""

from dataclasses import replace

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import describing_rows, split_indexes
from bst_jax.data.store.schema import FieldInfo, SplitInfo
from bst_jax.data.store.splits import SPLITS, TRAIN
from bst_jax.data.store.training_period import longest_silence


def as_learned(store: EventStore, rows: np.ndarray) -> EventStore:
    """Returns a copy in memory in which these examples are training rows. No code changes.

    The rows may come in any order and from any split. The behaviour up to the end of training
    joins the training split too, as it does when a log is prepared.
    """
    if not len(rows):
        return store
    split_numbers = store.split_numbers.copy()
    split_numbers[rows] = TRAIN
    if store.behaviour_flags is not None:
        end = max(store.schema.splits["train"].end, _latest_time(store, store.times.take(rows)))
        split_numbers[store.behaviour_flags & (store.times <= end)] = TRAIN

    store = store.replacing(arrays=store.arrays | {"split": split_numbers})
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
    """Returns the sizes of the user and the item, with those counted that training has now seen."""
    is_trained_user = np.zeros(store.user_count, bool)
    # Training draws its negatives from the item numbers below `in_training`. Items keep their
    # numbers here, so that bound has to lie above every item of a training row.
    item_bound = store.schema.fields["item"].in_training
    for chunk in row_chunks(store.event_count):
        is_trained = store.split_numbers[chunk] == TRAIN
        is_trained_user[store.users[chunk][is_trained]] = True
        item_bound = max(item_bound, int(store.items[chunk][is_trained].max(initial=0)) + 1)
    fields = store.schema.fields
    return {
        "user": replace(fields["user"], in_training=int(is_trained_user.sum())),
        "item": replace(fields["item"], in_training=item_bound),
    }
