"""These checks look for leaks: inputs that predict the label almost perfectly on their own.

The target is the item of the row being scored. The store is the encoded log, and its `outcomes` are
the names of the label columns, if there are several.
"""

from collections.abc import Iterator

import numpy as np

from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.row_metrics import auc
from bst_jax.reports.log_checks.histories import HistorySample

_FEATURE_LEAK_AUC = 0.95
_HISTORY_LEAK_AUC = 0.8
_MIN_ROWS_PER_CLASS = 10  # With fewer, a high AUC can be luck.


def targets_in_histories(dataset: Dataset) -> Iterator[str]:
    """Warns if finding the target item in its own history gives the label away."""
    if not (dataset.store.labelled or dataset.stream.has_labels):
        return  # A next-item model is meant to learn which items come again.
    train = HistorySample.sample(dataset, "train")
    if _has_too_few_of_a_class(train.labels):
        return
    aucs = {
        "ends in": auc(train.labels, train.is_target[:, -1]),
        "holds": auc(train.labels, train.is_target.max(axis=1)),
    }
    # An AUC near 0 is as much of a leak as one near 1.
    verb = max(aucs, key=lambda verb: abs(aucs[verb] - 0.5))
    score = max(aucs[verb], 1 - aucs[verb])
    remedy = _remedy_for_leaking_histories(dataset)
    if score >= _HISTORY_LEAK_AUC and remedy:
        yield (
            f"Whether the history {verb} the target predicts the label with an AUC of "
            f"{score:.3f}, so it may give the label away. {remedy}"
        )


def _remedy_for_leaking_histories(dataset: Dataset) -> str | None:
    """Names the likely cause for this kind of log, or returns None if it cannot be a leak."""
    if dataset.batcher.histories.columns:
        return "Take each row's own event out of data.columns.item_history."
    if dataset.store.schema.behaviour_events:
        return (
            "Check that data.behaviour_path holds no event that the row itself caused. Such "
            "an event seems to come first if the two logs' clocks or time zones differ; a "
            "time without a zone is read as UTC."
        )
    if dataset.store.labelled:
        return (
            "If an impression and its click are two rows, set data.label.impression_values. "
            "To keep both as examples, set data.history=positive."
        )
    if dataset.data.repeat_negatives:
        return None  # The negatives are fair, so these users really come back to their items.
    return "A user's own items are never sampled as negatives. Set data.repeat_negatives=True."


def leaking_features(dataset: Dataset) -> Iterator[str]:
    """Warns of each feature whose click rates in training alone give a high validation AUC."""
    store = dataset.store
    if not store.outcomes:
        yield from _features_that_predict(store, store.labels, "the label")
    for index, name in enumerate(store.outcomes):
        labels = store.field_values(f"outcome_{index}")
        yield from _features_that_predict(store, labels, repr(name))


def _features_that_predict(store: EventStore, labels: np.ndarray, title: str) -> Iterator[str]:
    """Checks each feature against one label, which is −1 in the rows that lack it."""
    train_rows = store.sample("train")
    train_rows = train_rows[labels[train_rows] >= 0]
    valid_rows = store.sample("valid")
    valid_rows = valid_rows[labels[valid_rows] >= 0]
    train_labels = labels[train_rows]
    valid_labels = labels[valid_rows]
    if not len(train_rows) or _has_too_few_of_a_class(valid_labels):
        return

    for feature in store.features:
        if feature.field == "action":  # The model never sees the target's action.
            continue
        train_values = _values(store, feature.field, train_rows)
        valid_values = _values(store, feature.field, valid_rows)
        size = max(train_values.max(), valid_values.max()) + 1
        clicks = np.bincount(train_values, weights=train_labels, minlength=size)
        counts = np.bincount(train_values, minlength=size)
        # Each value gets one more row at the mean rate, which also covers unseen values.
        click_rates = (clicks + train_labels.mean()) / (counts + 1)
        score = auc(valid_labels, click_rates[valid_values])
        if score >= _FEATURE_LEAK_AUC:
            yield (
                f"The column {feature.column!r} alone predicts {title} with an AUC of "
                f"{score:.3f}, so it may leak. If it is known only after the event, take it out "
                f"of {feature.key}."
            )


def _values(store: EventStore, field: str, rows: np.ndarray) -> np.ndarray:
    """Returns each row's code, or else the index of its list or vector."""
    if field in store.list_fields:
        return store.field_values(field)[rows]
    return store.codes(field, rows)


def _has_too_few_of_a_class(labels: np.ndarray) -> bool:
    return bool(np.bincount(labels, minlength=2).min() < _MIN_ROWS_PER_CLASS)
