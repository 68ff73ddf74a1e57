"""Finding features that alone predict the label almost perfectly."""

import numpy as np

from bst_jax.analysis.metrics import auc
from bst_jax.data.store.events import EventStore

LEAK_AUC = 0.95
_MIN_ROWS_A_CLASS = 10  # With fewer, a high AUC can be luck.


def leak_warnings(store: EventStore) -> list[str]:
    """Warns of each feature whose training click rates alone give a high validation AUC."""
    train, valid = store.sample("train"), store.sample("valid")
    labels, clicked = store["label"][valid], store["label"][train]
    if np.bincount(labels, minlength=2).min() < _MIN_ROWS_A_CLASS:
        return []
    warnings = []
    for feature in store.features:
        if feature.field == "action":  # The target's own is hidden.
            continue
        seen, values = store[feature.field][train], store[feature.field][valid]
        size = max(seen.max(), values.max()) + 1
        rates = (np.bincount(seen, clicked, size) + clicked.mean()) / (
            np.bincount(seen, None, size) + 1
        )
        if (score := auc(labels, rates[values])) >= LEAK_AUC:
            warnings.append(
                f"The column {feature.column!r} alone predicts the label with an AUC of "
                f"{score:.3f}, so it may leak. If it is known only after the event, take it out "
                f"of {feature.key}."
            )
    return warnings
