"""Names the arrays of the known log that have to follow when its events are added or moved.

The *known log* is the run's log plus the events observed so far. It keeps all that a store on disk
does, so that a model can learn from it and can be saved with it.
"""

import numpy as np

from bst_jax.data.store.events import EVENT_ARRAYS, EventStore
from bst_jax.data.store.learned import UNLEARNED

Arrays = dict[str, np.ndarray]

# The known log gets these arrays with the first event that needs them. Until then they count as 0.
LONE_CLICK = "lone_click"  # CLICK or POSSIBLE_CLICK in a row that has found no impression yet
ID_ORDER = "id_order"  # a number by which events with an `event_id` sort (see `event_ids.py`)
_ADDED_DTYPES = {UNLEARNED: bool, ID_ORDER: np.int64, "lag": np.int64, LONE_CLICK: np.int8}
CLICK = 1
POSSIBLE_CLICK = 2  # The row is either a click, or an impression that brings its own label.

# An observed log may have these arrays too, which the known log does not keep.
GIVEN_ROW = "given_row"  # the event's row in the table that was given
ID_KEY = "id_key"  # the hash of its `event_id`, or 0
UNLABELLED = "unlabelled"  # True for an example without a label, whose 0 is only a placeholder
BLANK_PREFIX = "blank_"  # Before a feature's field, it names the mask of the events without a cell.


def event_array_names(store: EventStore) -> list[str]:
    """Returns the names of all of a store's arrays that have a row for each event."""
    names = [*EVENT_ARRAYS, *store.schema.fields, "split", "weight", "truth", "trained"]
    names += [f"outcome_{number}" for number in range(len(store.outcomes))]
    names += [*_ADDED_DTYPES, GIVEN_ROW, ID_KEY, UNLABELLED]
    names += [BLANK_PREFIX + feature.field for feature in store.features]
    return [name for name in dict.fromkeys(names) if name in store.arrays]


def events_at(store: EventStore, rows: np.ndarray) -> Arrays:
    """Returns some rows of all the arrays that have a row for each event."""
    return {name: store.arrays[name].take(rows) for name in event_array_names(store)}


def known_events_at(store: EventStore, rows: np.ndarray) -> Arrays:
    """Returns what `events_at` does, with zeros for the arrays that the known log still lacks."""
    zeros: Arrays = {name: np.zeros(len(rows), dtype) for name, dtype in _ADDED_DTYPES.items()}
    return zeros | events_at(store, rows)


def take(arrays: Arrays, rows: np.ndarray | slice) -> Arrays:
    """Returns the same rows of each array."""
    return {name: array[rows] for name, array in arrays.items()}


def joined(*parts: Arrays) -> Arrays:
    """Returns the first part's arrays, each followed by those of its name in the other parts."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
