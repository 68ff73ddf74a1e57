"""Finds the context features that differ among the candidates of one request, such as a price.

A *context* feature is any that is read from the row itself, and not looked up by its user or item.
A caller who ranks bare ids leaves it out, and gets a worse order. So `rank` warns of that.
"""

import numpy as np

from bst_jax.data.features import Feature
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.positions import request_starts

_SAMPLE_ROWS = 20_000
_MIN_VARYING_SHARE = 0.1  # A feature must vary within more than this share of the requests.


def per_candidate_features(store: EventStore) -> list[Feature]:
    """Returns the context features that varied within the training requests.

    The action and the display position are not among them, since a request does not give those.
    The keys of `schema.top_codes` are the features that hold the display position.
    """
    rows = store.train_rows[:_SAMPLE_ROWS]
    starts_request = request_starts(store, rows)
    if starts_request.mean() > 0.5:  # Requests average under two rows, so the log has no lists.
        return []
    request_numbers = starts_request.cumsum()
    request_count = request_numbers[-1]

    varying = []
    for feature in store.features:
        is_never_given = feature.field == "action" or feature.field in store.schema.top_codes
        if feature.scope != "context" or is_never_given:
            continue
        if feature.holds_lists:
            values = store.field_values(feature.field).take(rows)
        else:
            values = store.codes(feature.field, rows)
        changes_within_request = changes(values) & ~starts_request
        varying_count = len(np.unique(request_numbers[changes_within_request]))
        if varying_count > _MIN_VARYING_SHARE * request_count:
            varying.append(feature)
    return varying
