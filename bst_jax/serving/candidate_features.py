"""Finding the context features that differ among the candidates of one request, such as a price."""

import numpy as np

from bst_jax.data.features import Feature
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.positions import request_starts

_SAMPLE_ROWS = 20_000
_VARYING_SHARE = 0.1  # of the requests


def per_candidate_features(store: EventStore) -> list[Feature]:
    """The context features that varied within the training requests, except the position."""
    rows = store.train_rows[:_SAMPLE_ROWS]
    is_first = request_starts(store, rows)
    if is_first.mean() > 0.5:  # The log has no lists.
        return []
    requests = is_first.cumsum()

    def varies(feature: Feature) -> bool:
        differs = changes(store[feature.field].take(rows)) & ~is_first
        return len(np.unique(requests[differs])) > _VARYING_SHARE * requests[-1]

    not_required = {"action", *store.schema.top_codes}
    context = [f for f in store.features if f.scope == "context" and f.field not in not_required]
    return list(filter(varies, context))
