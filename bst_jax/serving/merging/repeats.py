"""Folds an event that was sent again into its first copy.

Two rows are copies of one event if they have the same user, item and time, if both or neither are
behaviour, and if nothing that both of them state tells them apart (see `_Copy`). So a view and a
purchase in the same second stay two events, while a row that brings only a label finds its
impression.

A later copy's cells replace the earlier one's, and its blanks do not. A label only ever rises, so
an impression that is delivered again keeps its click.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from bst_jax.data.store.indexes import changes
from bst_jax.data.store.learned import UNLEARNED
from bst_jax.data.store.splits import OBSERVED, TRAIN
from bst_jax.serving.merging.events import Events, Rules, differ, none_unless
from bst_jax.serving.stored_arrays import ID_ORDER


class _Copy(NamedTuple):
    """These cells tell events of one user, item and time apart. A blank one is `None`."""

    logged_time: int | None
    action: int | None
    request: int | None
    position: float | None
    event_id: int | None


def fold_repeats(events: Events, times: np.ndarray, rules: Rules) -> None:
    """Writes each new event that repeats another into that one. `times` are the store's times."""
    rows, groups = _rows_that_may_repeat(events, times)
    if not len(rows):
        return
    # Each pass folds at most one repeat into each event, so the later repeat wins.
    passes: dict[int, list[tuple[int, int]]] = defaultdict(list)
    repeat_counts: dict[int, int] = defaultdict(int)
    first_copies: dict[int, dict[int, _Copy]] = defaultdict(dict)
    copies = _copies(events, rows, rules)
    for row, group, copy in zip(rows.tolist(), groups.tolist(), copies, strict=True):
        earlier = first_copies[group]
        first = _first_that_agrees(earlier, copy) if row >= events.known_count else None
        if first is None:
            earlier[row] = copy
            continue
        cells = zip(earlier[first], copy, strict=True)
        earlier[first] = _Copy._make(old if new is None else new for old, new in cells)
        passes[repeat_counts[first]].append((first, row))
        repeat_counts[first] += 1
    for pairs in passes.values():
        first_rows, repeat_rows = np.array(pairs).T
        _fold(events, first_rows, repeat_rows, rules)


def _rows_that_may_repeat(events: Events, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that share their user, item, time and kind with a new row, and their groups.

    Within a group, the rows are in their order of arrival.
    """
    rows = np.flatnonzero(events.is_kept)
    columns = (events.is_example, events.items, times, events.users)
    rows = rows[np.lexsort([column[rows] for column in columns])]
    begins_group = changes(*(column[rows] for column in columns))
    groups = begins_group.cumsum()
    has_repeat = np.zeros(len(rows) + 1, bool)
    has_repeat[groups[~begins_group & (rows >= events.known_count)]] = True
    is_wanted = has_repeat[groups]
    return rows[is_wanted], groups[is_wanted]


def _copies(events: Events, rows: np.ndarray, rules: Rules) -> list[_Copy]:
    is_example = events.is_example[rows]
    # The run may have moved its behaviour up to a request's time, and then kept no logged time.
    has_logged_time = is_example | (events.split_numbers[rows] == OBSERVED)
    times = none_unless(has_logged_time, events.times[rows])

    actions = [None] * len(rows)
    if events.actions is not None:
        is_stated = rules.is_stated(events.actions[rows])
        if events.click_times is not None:  # A click changes its impression's action.
            is_stated &= ~is_example
        actions = none_unless(is_stated, events.actions[rows])

    # An impression and the row that brings its label may well have two ids.
    ids = events.arrays[ID_ORDER][rows]
    has_own_id = (ids != 0) & ~(is_example & rules.labelled)
    requests = events.stated_requests(rows)
    positions = events.stated_positions(rows)
    return list(map(_Copy, times, actions, requests, positions, none_unless(has_own_id, ids)))


def _first_that_agrees(earlier: dict[int, _Copy], copy: _Copy) -> int | None:
    """Returns the row of the first earlier event that a copy does not differ from."""
    return next((row for row, other in earlier.items() if not any(map(differ, other, copy))), None)


def _fold(events: Events, firsts: np.ndarray, repeats: np.ndarray, rules: Rules) -> None:
    """Writes each repeat into its first copy."""
    arrays = events.arrays
    events.is_kept[repeats] = False
    for name, is_blank in events.blanks.items():
        if name != "action":
            is_stated = ~is_blank[repeats - events.known_count]
            arrays[name][firsts[is_stated]] = arrays[name][repeats[is_stated]]
    if events.actions is not None:  # This has to see the labels as they were.
        _fold_actions(events, firsts, repeats, rules)
    for name, array in arrays.items():
        if name in ("label", UNLEARNED) or name.startswith("outcome_"):
            array[firsts] = np.maximum(array[firsts], array[repeats])
    arrays[UNLEARNED][firsts] &= events.split_numbers[firsts] != TRAIN

    events.lone_clicks[firsts] = np.minimum(events.lone_clicks[firsts], events.lone_clicks[repeats])
    if events.click_times is not None:
        click_times = events.click_times
        click_times[firsts] = np.minimum(click_times[firsts], click_times[repeats])
    ids = arrays[ID_ORDER]
    takes_id = (ids[firsts] == 0) | ((ids[repeats] != 0) & (ids[repeats] < ids[firsts]))
    ids[firsts[takes_id]] = ids[repeats[takes_id]]


def _fold_actions(events: Events, firsts: np.ndarray, repeats: np.ndarray, rules: Rules) -> None:
    """Keeps a stated action before a default one, and otherwise that of the higher label."""
    actions = events.actions
    assert actions is not None
    labels = events.labels if events.main_outcomes is None else events.main_outcomes
    first_is_stated = rules.is_stated(actions[firsts])
    repeat_is_stated = rules.is_stated(actions[repeats])
    is_higher = labels[repeats] > labels[firsts]
    is_taken = np.where(first_is_stated == repeat_is_stated, is_higher, repeat_is_stated)
    actions[firsts[is_taken]] = actions[repeats[is_taken]]
