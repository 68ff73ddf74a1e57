"""Names the arrays of the known log that have to follow when its events are added or moved.

The *known log* is the run's log plus the events observed so far. It keeps all that a store on disk
does, so that a model can learn from it and can be saved with it.
"""

import numpy as np

from bst_jax.data.store.events import EVENT_ARRAYS, EventStore
from bst_jax.data.store.learned import UNLEARNED
from bst_jax.data.store.splits import SPLITS

# An observed log may have these arrays too, which the known log does not keep.
GIVEN_ROW = "given_row"  # the event's row in the table that was given
LONE_CLICK = "lone_click"  # True for a click whose impression that table lacks
UNLABELLED = "unlabelled"  # True for an example without a label, whose 0 is only a placeholder
BLANK_PREFIX = "blank_"  # Before a feature's field, it names the mask of the events without a cell.


def event_array_names(store: EventStore) -> list[str]:
    """Returns the names of all of a store's arrays that have a row for each event."""
    names = [*EVENT_ARRAYS, *store.schema.fields, "split", "weight", "truth", "trained", UNLEARNED]
    names += [f"outcome_{number}" for number in range(len(store.outcomes))]
    names += [GIVEN_ROW, LONE_CLICK, UNLABELLED]
    names += [BLANK_PREFIX + feature.field for feature in store.features]
    return [name for name in dict.fromkeys(names) if name in store.arrays]


def events_at(store: EventStore, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns some rows of all the arrays that have a row for each event."""
    return {name: store.arrays[name].take(rows) for name in event_array_names(store)}


def moved_indexes(store: EventStore, new_rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the rows of the splits and of the items, once each row r has become new_rows[r]."""
    indexes = {
        name: new_rows.take(store.arrays[name])
        for name in (f"{split}_rows" for split in SPLITS)
        if name in store.arrays
    }
    item_rows = np.where(store.item_rows < 0, -1, new_rows.take(store.item_rows))
    return indexes | {"item_rows": item_rows.astype(store.item_rows.dtype)}
