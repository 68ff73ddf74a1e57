"""Lists what a model knows of one user, for `TrainedModel.events`."""

import numpy as np
import pyarrow as pa

from bst_jax.data.store.events import EventArrays
from bst_jax.data.store.position_bias import NO_POSITION, is_position
from bst_jax.serving.known_log import KnownLog


def events_of_user(known: KnownLog, user: str | None) -> pa.Table:
    """Returns a user's events in the order of time. An unknown user has none."""
    numbers = known.users.lookup([user])
    events = EventArrays(known.recent.of_users(known.base, numbers[numbers >= 0]))
    rows = np.arange(events.event_count)
    positions = events.display_positions
    if positions is None:
        positions = np.full(len(rows), NO_POSITION)
    return pa.table(
        {
            "item_id": pa.array(known.items.values_at(events.items), pa.string()),
            "timestamp": pa.array(events.logged_times(rows), pa.timestamp("us")),
            "label": events.labels,
            "is_behaviour": events.is_behaviour(rows),
            "position": pa.array(positions, pa.float64(), mask=~is_position(positions)),
            "request_time": pa.array(events.times, pa.timestamp("us")),
        }
    )
