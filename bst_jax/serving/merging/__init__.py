"""This package merges observed events with those that are known of the same users.

The result should not depend on the order or the calls in which the events came. So each merge
starts from all of a user's events as they were logged, and applies training's rules to them anew:

1. `events.py` gives the new events the arrays of the known ones.
2. `clicks.py` labels impressions with the clicks that are rows of their own.
3. `requests.py` dates each request's rows at its start.
4. `repeats.py` folds an event that was sent again into its first copy.

An *example* is an event that training scores. *Behaviour*, such as a page view, only enters
histories. A *list* is all the rows that share a user and a time, such as the items of one request.
"""

import numpy as np

from bst_jax.data.store.events import EventArrays
from bst_jax.data.store.splits import OBSERVED
from bst_jax.serving.merging.clicks import label_impressions, refuse_unlabelled_clicks
from bst_jax.serving.merging.events import Events, NewEvents, Rules
from bst_jax.serving.merging.repeats import fold_repeats
from bst_jax.serving.merging.requests import dated_times
from bst_jax.serving.stored_arrays import ID_ORDER, Arrays, take

# A list's entries in the items' live counts depend on these arrays, besides on which rows it has.
_COUNTED_ARRAYS = ("time", "lag", "label", "label_lag", "outcome_0", "shown")


def merge_events(known: Arrays, new: NewEvents, rules: Rules) -> tuple[Arrays, np.ndarray]:
    """Returns some users' known and new events, sorted as a store is.

    Returns:
        The events, and for each its row in `known`, or −1 if it is new.
    """
    events = Events(known, new)
    if events.click_times is not None:
        if rules.has_click_file:
            refuse_unlabelled_clicks(events)
        label_impressions(events, rules)
    times = dated_times(events)
    fold_repeats(events, times, rules)

    arrays = events.arrays | {"time": times, "lag": events.times - times}
    if events.click_times is not None:
        is_clicked = events.labels == 1
        arrays["label_lag"] = np.where(is_clicked, events.click_times - times, 0).clip(0)
    order = _store_order(EventArrays(arrays))
    order = order[events.is_kept[order]]
    return take(arrays, order), np.where(order < events.known_count, order, -1)


def _store_order(events: EventArrays) -> np.ndarray:
    """Returns the order by user and time. Within a list, the examples come before the behaviour.

    Rows that the run has keep their order. Observed ones follow, by their logged times, their
    display positions and their ids. Only where all of those agree does their arrival decide.
    """
    is_observed = events.split_numbers == OBSERVED
    names = [name for name in (ID_ORDER, "shown", "lag") if name in events.arrays]
    keys = [np.where(is_observed, events.arrays[name], 0) for name in names]
    return np.lexsort((*keys, is_observed, ~events.example_flags(), events.times, events.users))


def changed_rows(
    known: Arrays, merged: Arrays, known_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows whose entries in the live counts may have changed, before and after a merge.

    They are each user's rows from the earliest change on, so they are whole lists.
    """
    is_same = known_rows >= 0
    if len(known["user"]):
        for name in _COUNTED_ARRAYS:
            if name in known:
                is_same &= known[name][known_rows] == merged[name]
    stays = np.zeros(len(known["user"]), bool)
    stays[known_rows[is_same]] = True

    # A user's first row in `merged` stands for the user.
    users_before = merged["user"].searchsorted(known["user"])
    users_after = merged["user"].searchsorted(merged["user"])
    earliest = np.full(len(users_after), np.iinfo(np.int64).max)
    np.minimum.at(earliest, users_before[~stays], known["time"][~stays])
    np.minimum.at(earliest, users_after[~is_same], merged["time"][~is_same])
    rows_before = np.flatnonzero(known["time"] >= earliest[users_before])
    return rows_before, np.flatnonzero(merged["time"] >= earliest[users_after])
