"""Keeps a loaded model's *present*: the time of the latest example that it knows and believes.

The present is `Schema.known_until`. Requests without a time are scored for it, and items age until
shortly after it. So it concerns every user, and one wrongly dated event must not move it.

An *example* is an event of the kind that training scores. Events that only enter histories do not
move the present.
"""

import time
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.reading.time_formats import YEAR
from bst_jax.data.reading.times import format_time
from bst_jax.data.store.events import EventArrays, EventStore
from bst_jax.data.store.schema import Schema

_DAY = 86_400 * 10**6  # in microseconds, as all times are


def computer_time() -> int:
    """Returns this computer's clock, in microseconds since 1970."""
    return time.time_ns() // 1000


def refuse_far_future(log: EventStore, present: int, name: str) -> None:
    """Refuses a given log with an event over a year after both the present and the clock."""
    times = log.times if log.click_lags is None else log.times + log.click_lags
    rows = np.flatnonzero(times > max(computer_time(), present) + YEAR)
    if len(rows):
        user = log.raw_ids("user", rows[:1])[0].as_py()
        raise UserError(
            f"`{name}` has {len(rows):,} event(s) dated over a year ahead, such as one of the user "
            f"{user[:40]!r} at {format_time(int(times[rows[0]]))} UTC. This computer's clock says "
            f"{format_time(computer_time())} UTC. Leave those events out, or write their times "
            "as the run's log had them."
        )


class Examples(NamedTuple):
    """These are the user and the logged time of some examples."""

    users: np.ndarray
    times: np.ndarray

    @classmethod
    def after(cls, present: int, events: EventArrays, rows: np.ndarray) -> Self:
        """Returns the examples among some rows that are later than the present."""
        times = events.logged_times(rows)
        is_later = (times > present) & ~events.is_behaviour(rows)
        return cls(events.users[rows[is_later]], times[is_later])


def advance_present(schema: Schema, users: np.ndarray, times: np.ndarray) -> Schema:
    """Returns the schema with its present moved up to the latest example that can be believed.

    A gap between examples that is over a day, and over twice the longest in training, starts a new
    *period*. The present follows the examples within a period, but it crosses such a gap only to a
    period that `_is_credible`. So one user's event that is dated next month does not move it.

    Args:
        schema: The schema, with the present so far.
        users: The user of each example that is later than that present.
        times: The time of each.
    """
    if not len(times):
        return schema
    order = np.argsort(times)
    users = users[order]
    times = times[order]
    silences = times - np.concatenate([[schema.known_until], times[:-1]])
    period_starts = np.flatnonzero(silences > max(2 * schema.longest_silence, _DAY))

    # Drop periods from the end, until one is credible.
    stop = len(times)
    for start in reversed(period_starts.tolist()):
        if _is_credible(users[start:stop], times[start:stop], schema.known_until):
            break
        stop = start
    return replace(schema, observed_until=int(times[:stop].max(initial=schema.known_until)))


def _is_credible(users: np.ndarray, times: np.ndarray, present: int) -> bool:
    """Returns whether a period is not in the future, and either is today or has several users."""
    now = computer_time()
    follows_real_time = present <= now + _DAY  # A simulated log may be dated in the future.
    if follows_real_time and times[0] > now + _DAY:
        return False
    is_today = np.abs(times - now).min() <= _DAY
    has_several_users = (users != users[0]).any()
    return bool(is_today or has_several_users)
