"""Finding inputs that alone predict the label almost perfectly."""

from collections.abc import Iterator

import numpy as np

from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.row_metrics import auc
from bst_jax.reports.log_checks.histories import HistorySample

LEAK_AUC, HISTORY_LEAK_AUC = 0.95, 0.8
_MIN_ROWS_A_CLASS = 10  # With fewer, a high AUC can be luck.


def targets_in_histories(dataset: Dataset) -> Iterator[str]:
    train, store = HistorySample.sample(dataset, "train"), dataset.store
    if not (store.labelled or dataset.stream.has_labels):  # It learns which repeats come next.
        return
    if np.bincount(train.labels, minlength=2).min() < _MIN_ROWS_A_CLASS:
        return
    matches = {"ends in": train.is_target[:, -1], "holds": train.is_target.max(axis=1)}
    scores = {verb: auc(train.labels, found) for verb, found in matches.items()}
    verb = max(scores, key=lambda verb: abs(scores[verb] - 0.5))
    if (score := max(scores[verb], 1 - scores[verb])) >= HISTORY_LEAK_AUC:
        if dataset.batcher.histories.columns:
            remedy = "Take each row's own event out of data.columns.item_history."
        elif store.schema.behaviour_events:
            remedy = (
                "Check that data.behaviour_path holds no event that the row itself caused. Such "
                "an event seems to come first if the two logs' clocks or time zones differ; a "
                "time without a zone is read as UTC."
            )
        elif store.labelled:
            remedy = (
                "If an impression and its click are two rows, set data.label.impression_values. "
                "To keep both as examples, set data.history=positive."
            )
        elif dataset.data.repeat_negatives:  # These users do come back to their items.
            return
        else:
            remedy = (
                "A user's own items are never sampled as negatives. Set data.repeat_negatives=True."
            )
        yield (
            f"Whether the history {verb} the target predicts the label with an AUC of "
            f"{score:.3f}, so it may give the label away. {remedy}"
        )


def telling_features(dataset: Dataset) -> Iterator[str]:
    """Warns of each feature whose training click rates alone give a high validation AUC."""
    store = dataset.store
    targets = {f"outcome_{n}": repr(name) for n, name in enumerate(store.outcomes)}
    for field, title in (targets or {"label": "the label"}).items():
        yield from _telling(store, store[field], title)


def _telling(store: EventStore, target: np.ndarray, title: str) -> Iterator[str]:
    train, valid = (rows[target[rows] >= 0] for rows in map(store.sample, ("train", "valid")))
    labels, clicked = target[valid], target[train]
    if not len(train) or np.bincount(labels, minlength=2).min() < _MIN_ROWS_A_CLASS:
        return
    for feature in store.features:
        if feature.field == "action":  # The target's own is hidden.
            continue
        seen, values = store[feature.field][train], store[feature.field][valid]
        size = max(seen.max(), values.max()) + 1
        rates = (np.bincount(seen, clicked, size) + clicked.mean()) / (
            np.bincount(seen, None, size) + 1
        )
        if (score := auc(labels, rates[values])) >= LEAK_AUC:
            yield (
                f"The column {feature.column!r} alone predicts {title} with an AUC of "
                f"{score:.3f}, so it may leak. If it is known only after the event, take it out "
                f"of {feature.key}."
            )
