"""This module finds the users whose earlier events an update leaves as they are.

An *update* is a run that continues training an earlier run's model on a newer log. It keeps the
events of that run's store, the *parent*. Repeats, late clicks and the order of events all concern
one user at a time. So a user is *settled*, and needs no decoding, if all of this holds:

- The newer log has no event of theirs.
- All their events are in the training split, and stay there.
- The newer log and its side tables change no feature of these events.

All other users are *open*. `earlier.py` decodes their events, and `splicing.py` copies the rest.

An *example* is an event that is trained or scored on, and *behaviour* is an event that only enters
histories. A *side table* is a table of users or of items that comes with the log.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from bst_jax.core.chunks import row_chunks
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.second_log import SecondLog
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.times import parse_timestamp
from bst_jax.data.store.earlier import has_value_sql
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.splits import TRAIN
from bst_jax.settings import DataSettings

_INT64 = np.iinfo(np.int64)
# The store's array for each of a log's optional columns.
_EXTRA_ARRAYS = {
    "weight": "weight",
    "true_probability": "truth",
    "request": "request",
    "shown": "shown",
}


def settled_users(
    db: Connection, log: Log, second_log: SecondLog | None, parent: EventStore, data: DataSettings
) -> np.ndarray:
    """Returns True for each of the parent's users who is settled.

    It needs the relations of `earlier.describe_parent`.
    """
    if not _can_settle(db, log, parent):
        return np.zeros(parent.user_count, bool)

    logs = ["raw_events", *([second_log.relation] if second_log else [])]
    logged_users = [f"SELECT user_id FROM {relation}" for relation in logs]
    is_open = _are_selected(db, parent, "user", logged_users)
    is_open |= _are_selected(db, parent, "user", list(_redescribed_sql(db, "user", log, parent)))
    is_open[_users_with_changing_events(db, log, parent, data)] = True
    if data.split.by == "user":  # Behaviour after a user's last training example is held out.
        is_open |= parent.is_behaviour(parent.user_offsets[1:] - 1)
    is_open[parent.users[_witness_rows(parent, ~is_open)]] = True
    return ~is_open & (np.diff(parent.user_offsets) > 0)


def _can_settle(db: Connection, log: Log, parent: EventStore) -> bool:
    """Returns whether the parent has each array that the log has, and the log goes on after it."""
    extras = [name for extra, name in _EXTRA_ARRAYS.items() if extra in log.extras]
    has_arrays = all(name in parent.arrays for name in (*extras, *log.timings))
    (log_end,) = first_row(db, "SELECT max(time) FROM events")
    goes_on = log_end is not None and log_end > parent.schema.splits["train"].end
    # With ready-made histories, an update keeps none of the parent's events.
    return has_arrays and goes_on and not parent.schema.ready_made


def _are_selected(db: Connection, parent: EventStore, field: str, queries: list[str]) -> np.ndarray:
    """Returns True for each of the parent's users or items whose id one of the queries selects."""
    union = " UNION ".join(["SELECT NULL::VARCHAR", *queries])
    ids = db.sql(union).to_arrow_table().column(0)
    return np.array(pc.is_in(parent.field_texts(field), ids))


def _redescribed_sql(db: Connection, scope: str, log: Log, parent: EventStore) -> Iterator[str]:
    """Yields queries for the users or items whose earlier events may get other features.

    That happens if a side table has a new value, or if a value that was missing is given now.
    """
    key = f"{scope}_id"
    for feature, table in log.feature_tables.items():
        if feature.scope != scope:
            continue
        field = feature.field
        given = f"SELECT {key}, {field} FROM {table} WHERE {field} IS NOT NULL"
        lacking = f"(FROM distinct_events WHERE NOT {has_value_sql(field)})"
        yield f"SELECT {key} FROM ({given}) SEMI JOIN {lacking} USING ({key})"
        if table == "events":
            continue
        if parent.schema.homes[field] == table:
            db.register(f"earlier_{table}", parent.side_table(table))
            given += f" EXCEPT SELECT {key}, {field} FROM earlier_{table}"
        yield f"SELECT {key} FROM ({given})"


def _users_with_changing_events(
    db: Connection, log: Log, parent: EventStore, data: DataSettings
) -> np.ndarray:
    """Returns the users with an event that is split anew, is dropped, or gets other features."""
    queries = list(_redescribed_sql(db, "item", log, parent))
    is_redescribed = _are_selected(db, parent, "item", queries)
    start = _INT64.min
    stop = parent.schema.splits["train"].end + 1  # A later training row is wrongly dated.
    if data.start:
        start = parse_timestamp(data.start, "data.start", log.time_format)
    if data.end:
        stop = min(stop, parse_timestamp(data.end, "data.end", log.time_format))

    users = []
    for chunk in row_chunks(parent.event_count):
        times = parent.times[chunk]
        is_changing = parent.split_numbers[chunk] != TRAIN
        is_changing |= (times < start) | (times >= stop)
        is_changing |= is_redescribed.take(parent.items[chunk])
        users.append(np.unique(parent.users[chunk][is_changing]))
    return np.concatenate(users)


def _witness_rows(parent: EventStore, is_settled_user: np.ndarray) -> np.ndarray:
    """Returns a few rows of these users, which the splits and their checks have to see.

    They are the first and the last example, an example with each class of each label, and any
    behaviour after that last example, whose split depends on where training ends.
    """
    is_settled = parent.user_flags_by_event(is_settled_user)
    is_example = is_settled & parent.example_flags()
    times = parent.times
    first_time = times.min(where=is_example, initial=_INT64.max)
    last_time = times.max(where=is_example, initial=_INT64.min)

    wanted = [(times, first_time), (times, last_time)]
    for number in range(len(parent.outcomes)):
        wanted += [(parent.outcome_labels(number), label) for label in (0, 1)]
    rows = [np.flatnonzero(is_settled & (times > last_time))]
    for column, value in wanted:
        rows.append(np.flatnonzero(is_example & (column == value))[:1])
    return np.concatenate(rows)
