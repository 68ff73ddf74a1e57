"""Labels impressions with their clicks, in a run whose log had a separate row for each click.

A click that has found no impression is a *lone click*. It stays among the known events, since its
impression may still arrive. Until then it is behaviour, or a positive example in a run that has no
behaviour. The rules for a match are training's, in `data/reading/click_rows.py`.

There is one exception. Training has all the impressions, so it may give a click to another request
than the one that the click names. Here that request may still be on its way, so the click waits.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.serving.merging.events import Events, Rules, differ
from bst_jax.serving.stored_arrays import CLICK


class _Event(NamedTuple):
    """An `_Event` is an impression or a click."""

    row: int
    pair: int  # a number for its user and its item
    time: int
    request: int | None
    position: float | None


def label_impressions(events: Events, rules: Rules) -> None:
    """Gives each lone click to its impression, if there is one. The earliest click counts."""
    assert events.click_times is not None
    is_impression = events.is_example & (events.lone_clicks != CLICK)
    for click, impressions in _with_impressions(events, events.lone_clicks > 0, is_impression):
        impressions = [event for event in impressions if events.is_kept[event.row]]
        if events.lone_clicks[click.row] == CLICK:
            shown = _of_request(click, impressions) or _latest(click, impressions, rules)
        else:
            shown = _earlier_of_request(click, impressions)
        if shown is None:
            continue
        events.is_kept[click.row] = False
        events.lone_clicks[shown.row] = 0
        if click.time < events.click_times[shown.row]:
            events.click_times[shown.row] = click.time
            events.labels[shown.row] = 1
            _take_action(events, click.row, shown.row, rules)


def refuse_unlabelled_clicks(events: Events) -> None:
    """Refuses a table of clicks that was observed as `events`.

    It has the same columns as a table of impressions, so its rows would count as not clicked. It is
    recognised by most of its rows following a known impression of their request and item.
    """
    is_known = np.arange(events.event_count) < events.known_count
    is_unclicked = events.is_example & ~is_known & (events.labels == 0)
    is_impression = events.is_example & is_known & (events.lone_clicks != CLICK)
    matches = _with_impressions(events, is_unclicked, is_impression)
    matched_count = sum(bool(_earlier_of_request(*match)) for match in matches)
    if 2 * matched_count > np.count_nonzero(is_unclicked):
        raise UserError(
            f"{matched_count:,} observed row(s) have no click, and come after a known impression "
            "of their request and item. If they are clicks, give them as observe(clicks=TABLE). "
            "If the items were shown again, give them a new request id."
        )


def _with_impressions(
    events: Events, is_click: np.ndarray, is_impression: np.ndarray
) -> Iterator[tuple[_Event, list[_Event]]]:
    """Yields clicks in the order of time, each with the other impressions of its user and item.

    A click is left out if no new event has its user and item, since it cannot have a new match.
    """
    if not is_click.any():
        return
    pairs = events.users.astype(np.int64) * 2**31 + events.items
    click_rows = np.flatnonzero(is_click)
    click_rows = click_rows[np.isin(pairs[click_rows], pairs[events.known_count :])]
    click_rows = click_rows[np.argsort(events.times[click_rows], kind="stable")]

    def events_at(rows: np.ndarray) -> Iterator[_Event]:
        columns = (rows.tolist(), pairs[rows].tolist(), events.times[rows].tolist())
        return map(_Event, *columns, events.stated_requests(rows), events.stated_positions(rows))

    by_pair = defaultdict(list)
    for event in events_at(np.flatnonzero(is_impression & np.isin(pairs, pairs[click_rows]))):
        by_pair[event.pair].append(event)
    for click in events_at(click_rows):
        yield click, [event for event in by_pair[click.pair] if event.row != click.row]


def _of_request(click: _Event, impressions: list[_Event]) -> _Event | None:
    """Returns the impression of the click's request. Of several, it is the likeliest one."""

    def unlikeliness(event: _Event) -> tuple:
        is_elsewhere = differ(event.position, click.position)
        return is_elsewhere, event.time > click.time, abs(click.time - event.time)

    if click.request is None:
        return None
    same_request = (event for event in impressions if event.request == click.request)
    return min(same_request, key=unlikeliness, default=None)


def _earlier_of_request(row: _Event, impressions: list[_Event]) -> _Event | None:
    """Returns an earlier impression of the row's request. With one, the row is a click on it."""
    shown = _of_request(row, impressions)
    if shown is None or differ(shown.position, row.position):  # An item may be shown twice.
        return None
    return shown if shown.time < row.time else None


def _latest(click: _Event, impressions: list[_Event], rules: Rules) -> _Event | None:
    """Returns the latest impression within `data.click_window` before the click."""
    possible = (event for event in impressions if not differ(event.request, click.request))
    recent = (event for event in possible if 0 <= click.time - event.time <= rules.click_window)
    return max(recent, key=lambda event: event.time, default=None)


def _take_action(events: Events, click_row: int, shown_row: int, rules: Rules) -> None:
    """Gives an impression its click's action. If the click states none, it keeps its own."""
    actions = events.actions
    if actions is None:
        return
    click_is_stated, shown_is_stated = rules.is_stated(actions[[click_row, shown_row]])
    if click_is_stated:
        actions[shown_row] = actions[click_row]
    elif not shown_is_stated:
        actions[shown_row] = rules.default_actions[1]
