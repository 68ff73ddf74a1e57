"""What time it is for a loaded model, as far as the events that it is given can tell.

That time is `Schema.known_until`. Requests without a time are scored for it, and items age until
shortly after it. So it concerns every user, and one wrongly dated event must not move it.
"""

import time
from dataclasses import replace

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.reading.times import describe
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.schema import Schema

_DAY = 86_400 * 10**6
_YEAR = 365 * _DAY


def computer_time() -> int:
    """This computer's clock, in microseconds since 1970."""
    return time.time_ns() // 1000


def refuse_far_future(log: EventStore, known_until: int, name: str) -> None:
    """Refuses a given log with an event that cannot have happened, whatever the clocks' errors."""
    times = log["time"] + log.arrays.get("label_lag", 0)
    (rows,) = np.nonzero(times > max(computer_time(), known_until) + _YEAR)
    if len(rows):
        user = log.own_ids("user", rows[:1])[0].as_py()
        raise UserError(
            f"`{name}` has {len(rows):,} event(s) dated over a year ahead, such as one of the user "
            f"{user[:40]!r} at {describe(int(times[rows[0]]))} UTC. This computer's clock says "
            f"{describe(computer_time())} UTC. Leave those events out, or write their times as the "
            "run's log had them."
        )


def advanced(schema: Schema, users: np.ndarray, times: np.ndarray) -> Schema:
    """The schema with its present advanced. `times` holds all the examples after that present.

    The time follows the examples from one to the next. It crosses a long silence only to a period
    that is credible.
    """
    order = np.argsort(times)
    users = users[order]
    times = times[order]
    silences = np.diff(times, prepend=schema.known_until)
    starts = np.flatnonzero(silences > max(2 * schema.longest_silence, _DAY))
    stop = len(times)
    for start in starts[::-1].tolist():
        if _is_credible(users[start:stop], times[start:stop], schema.known_until):
            break
        stop = start
    return replace(schema, observed_until=int(times[:stop].max(initial=schema.known_until)))


def _is_credible(users: np.ndarray, times: np.ndarray, known_until: int) -> bool:
    """Whether a period's examples are today's, or else are of several users and have happened."""
    now = computer_time()
    follows_real_time = known_until <= now + _DAY  # A simulated log need not.
    if follows_real_time and times[0] > now + _DAY:
        return False
    is_today = np.abs(times - now).min() <= _DAY
    return bool(is_today or (users != users[0]).any())
