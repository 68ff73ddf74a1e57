"""Dates the rows of each request at its start, however many pieces the request came in.

The rules are training's, in `data/reading/requests.py`, which gives the reasons and examples.
"""

import numpy as np

from bst_jax.data.draws import running_maximum
from bst_jax.data.reading.requests import LONGEST_PAUSE
from bst_jax.data.store.indexes import changes
from bst_jax.serving.merging.events import Events
from bst_jax.serving.request_ids import KeyedEvents, missing_request_key, times_after_hiding


def dated_times(events: Events) -> np.ndarray:
    """Returns the time that a store gives each event."""
    keys = events.request_keys
    times = events.times.copy()
    if keys is None:
        return times
    has_id = keys != missing_request_key()
    examples = np.flatnonzero(events.is_example & events.is_kept)
    times[examples] = _start_times(KeyedEvents.at_rows(events, examples), has_id[examples])

    behaviour = np.flatnonzero(~events.is_example & events.is_kept & has_id)
    if len(behaviour):
        requests = KeyedEvents(events.users[examples], keys[examples], times[examples])
        times[behaviour] = times_after_hiding(KeyedEvents.at_rows(events, behaviour), requests)
    return times


def _start_times(examples: KeyedEvents, has_id: np.ndarray) -> np.ndarray:
    """Returns the start of each example's request, or of an earlier request that still goes on."""
    order = np.lexsort((examples.times, examples.keys, examples.users))
    users = examples.users[order]
    times = examples.times[order]
    pauses = times[1:] - times[:-1]
    begins_request = changes(users, examples.keys[order]) | ~has_id[order]
    begins_request[1:] |= pauses > LONGEST_PAUSE
    if not pauses[~begins_request[1:]].any():  # No request has rows of several times.
        return examples.times

    first_rows = np.flatnonzero(begins_request)
    by_start = np.lexsort((times[first_rows], users[first_rows]))
    request_users = users[first_rows][by_start]
    starts = times[first_rows][by_start]
    ends = np.maximum.reduceat(times, first_rows)[by_start]
    # Requests that overlap form a group, and all get the start of its first.
    begins_group = changes(request_users)
    begins_group[1:] |= starts[1:] > running_maximum(request_users, ends)[:-1]
    group_starts = np.empty_like(starts)
    group_starts[by_start] = starts[begins_group][begins_group.cumsum() - 1]

    start_times = np.empty_like(times)
    start_times[order] = group_starts[begins_request.cumsum() - 1]
    return start_times
