"""This file gives the ONNX form of each pair feature, which describes a user and an item together.

Each function mirrors one class of `data/derived/counts.py` or `repeats.py`, and
`core/count_columns.py` says what their columns mean. The affinities have a file of their own. An
*age* is 1 + the whole seconds since an event, or 0 if there is no such event.

In the shapes, C is the number of candidates, and E that of the user's visible events, of which the
first is the blank event (see `Events`). G is the number of distinct items among them all.

A *basket* is a user's events with one timestamp. *Behaviour* is the events, such as page views,
that only enter histories and are never scored. An item's *share* is the part of the user's
attention that it had in its list.
"""

from functools import singledispatch

import numpy as np

from bst_jax.core.batch import (
    DISPLAY_POSITION,
    FIRST_CODE,
    ITEM_COUNTS,
    LATEST_CLICKS,
    UNKNOWN,
    WINDOWS,
)
from bst_jax.core.count_columns import (
    ITEM_COUNT_WIDTH,
    MAX_AGE_SECONDS,
    EventKind,
    ItemCountColumns,
    RepeatColumn,
    UserCountColumn,
)
from bst_jax.data.counting.affinities import Affinities
from bst_jax.data.derived.counts import (
    Identity,
    ItemCounts,
    LatestClickPosition,
    UserCounts,
    clock_stop,
)
from bst_jax.data.derived.interface import PairFeature
from bst_jax.data.derived.repeats import RepeatCounts
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.exporting.onnx.affinities import affinity_values
from bst_jax.exporting.onnx.derived import first_not_below, whole_seconds
from bst_jax.exporting.onnx.features import CANDIDATES, broadcast_axis, broadcast_rows
from bst_jax.exporting.onnx.graph import Value
from bst_jax.exporting.onnx.raw import RawRequest


@singledispatch
def pair_values(feature: PairFeature, request: RawRequest, history_rows: Value) -> Value:
    """Adds the nodes that compute `feature.values`. The feature's class picks the function.

    Args:
        feature: The pair feature.
        request: The graph's coded inputs.
        history_rows: The rows of `request.events` that the model reads as the history.
    """
    raise NotImplementedError


@pair_values.register
def _repeats(feature: RepeatCounts, request: RawRequest, history_rows: Value) -> Value:
    """Says how often and how lately the user had each candidate."""
    graph = request.graph
    rows_E = request.events.visible_rows
    is_real_E = rows_E > 0
    times_E = request.events.times[rows_E]
    is_positive_E = request.events.labels[rows_E] > 0

    previous_times_E = graph("Pad", times_E, [1, 0]).without_last_row()
    starts_basket_E = (~times_E.equals(previous_times_E) & is_real_E).astype(np.int64)
    baskets_back_E = graph("CumSum", starts_basket_E, 0, reverse=1, exclusive=1) + 1

    groups = request.item_groups
    groups_C = groups.of_candidates
    indices_E = graph("Range", 0, rows_E.size(0), 1)
    item_events_C = groups.reduce("add", rows_E, is_real_E)[groups_C]

    # These are the indices of each item's latest three events. The blank event stands for none.
    latest_C = []
    earlier_E = indices_E
    for _ in range(3):
        latest_G = groups.reduce("max", rows_E, earlier_E)
        latest_C.append(latest_G[groups_C])
        earlier_E = (indices_E < latest_G[groups.of_events[rows_E]]).where(indices_E, 0)
    baskets_back_E = is_real_E.where(baskets_back_E, 0)

    # Events are ordered by when they became known, which a delay can make later than their time.
    # So the last event may be dated before the item's latest, and `Abs` below drops the sign.
    seconds_C = whole_seconds(times_E[-1]) - whole_seconds(times_E[latest_C[0]])
    columns = {
        RepeatColumn.ITEM_EVENTS: item_events_C,
        RepeatColumn.ITEM_POSITIVES: groups.reduce("add", rows_E, is_positive_E)[groups_C],
        RepeatColumn.USER_EVENTS: is_real_E.sum(0),
        RepeatColumn.USER_BASKETS: starts_basket_E.sum(0),
        RepeatColumn.SECONDS_SINCE_ITEM: graph("Abs", seconds_C),
        RepeatColumn.BASKETS_SINCE_FIRST: groups.reduce("max", rows_E, baskets_back_E)[groups_C],
        RepeatColumn.BASKETS_SINCE_LATEST: baskets_back_E[latest_C[0]],
        RepeatColumn.BASKETS_SINCE_SECOND_LATEST: baskets_back_E[latest_C[1]],
        RepeatColumn.BASKETS_SINCE_THIRD_LATEST: baskets_back_E[latest_C[2]],
    }
    is_repeat_C = item_events_C > 0
    return _stack_columns([is_repeat_C.where(columns[column], 0) for column in RepeatColumn])


@pair_values.register
def _affinities(feature: Affinities, request: RawRequest, history_rows: Value) -> Value:
    """Says what the item-to-item counts make of the user's latest events and each candidate."""
    return affinity_values(feature, request)


@pair_values.register
def _identity(feature: Identity, request: RawRequest, history_rows: Value) -> Value:
    """Gives each candidate the number that its item has in the history. See `history_identity`."""
    groups = request.item_groups
    is_in_history_C = groups.reduce("max", history_rows, history_rows)[groups.of_candidates] > 0
    return is_in_history_C.where(groups.of_candidates + FIRST_CODE, UNKNOWN).unsqueeze(1)


def history_identity(request: RawRequest, history_rows: Value) -> Value:
    """Numbers the history's events so that two are equal only if they have the same item.

    Unlike the items' codes, these numbers also tell apart items that the run does not know.
    """
    return (request.item_groups.of_events[history_rows] + FIRST_CODE).unsqueeze(1)


@pair_values.register
def _user_counts(feature: UserCounts, request: RawRequest, history_rows: Value) -> Value:
    """Counts the user's events of each kind, both overall and with each candidate."""
    graph = request.graph
    rows_E = request.events.visible_rows
    times_E = request.events.times[rows_E]
    indices_E = graph("Range", 0, rows_E.size(0), 1)
    groups = request.item_groups
    groups_C = groups.of_candidates
    is_behaviour_E = request.events.behaviour[rows_E] > 0
    is_of_kind = {
        EventKind.IMPRESSIONS: ~is_behaviour_E & (rows_E > 0),
        EventKind.CLICKS: request.events.labels[rows_E] > 0,
        EventKind.BEHAVIOUR: is_behaviour_E,
    }
    zeros_C = groups_C * 0  # Adding these repeats a value of the user for each candidate.

    def age_at(indices: Value) -> Value:
        return (indices > 0).where(_ages(request.time, times_E[indices]), 0)

    columns = []
    for kind in EventKind:
        is_counted_E = is_of_kind[kind]
        events_back_E = graph("CumSum", is_counted_E.astype(np.int64), 0, reverse=1)
        latest = _last_true(is_counted_E.unsqueeze(0))
        latest_C = groups.reduce("max", rows_E, is_counted_E.where(indices_E, 0))[groups_C]
        values = {
            UserCountColumn.EVENTS: is_counted_E.sum(0) + zeros_C,
            UserCountColumn.LATEST_AGE: age_at(latest) + zeros_C,
            UserCountColumn.EVENTS_WITH_ITEM: groups.reduce("add", rows_E, is_counted_E)[groups_C],
            UserCountColumn.AGE_WITH_ITEM: age_at(latest_C),
            UserCountColumn.EVENTS_SINCE_ITEM: (latest_C > 0).where(events_back_E[latest_C], 0),
        }
        columns += [values[column] for column in UserCountColumn]
    return _stack_columns(columns)


@pair_values.register
def _latest_click_position(
    feature: LatestClickPosition, request: RawRequest, history_rows: Value
) -> Value:
    """Gives the display position of the user's latest click, in one row for all the candidates."""
    events = request.events
    is_click_E = events.labels[events.visible_rows] > 0
    latest_row = events.visible_rows[_last_true(is_click_E.unsqueeze(0))]
    # Without a click, this is the blank event, whose code of padding is raised to UNKNOWN.
    return request.graph("Max", events.codes[DISPLAY_POSITION][latest_row], UNKNOWN)


@pair_values.register
def _item_counts(feature: ItemCounts, request: RawRequest, history_rows: Value) -> Value:
    """Gives the client's own item counts if it passes any, and otherwise computes them."""
    graph = request.graph
    computed = graph("Concat", *_count_item_events(feature, request), axis=1)

    shape = (broadcast_axis(ITEM_COUNTS, CANDIDATES), ITEM_COUNT_WIDTH)
    given = graph.optional_input(ITEM_COUNTS, np.int64, shape)
    is_left_out = graph("Size", given) < 1
    # Both sides of the choice are always computed, so a missing input gets one row of zeros.
    given = graph("Pad", given, is_left_out.astype(np.int64) * np.array([0, 0, 1, 0]))
    rows = broadcast_rows(given, request.candidate_count, ITEM_COUNTS, CANDIDATES)
    return is_left_out.where(computed, given[rows])


def _count_item_events(feature: ItemCounts, request: RawRequest) -> ItemCountColumns:
    """Counts the candidates' earlier impressions among all users, which the graph holds."""
    graph = request.graph
    store = request.known.store
    events = ItemEvents.from_store(store)
    offsets = graph.value(events.offsets)
    clicks_before = graph.value(events.clicks_before)
    shares_before = graph.value(events.shares_before)
    # A spare element keeps the index after the last event valid.
    times = graph.value(np.r_[events.times, 0])
    click_times = graph.value(np.r_[events.click_times, 0])

    # Each item's impressions that the request may know lie from `start` to `stop`.
    items = request.known_items
    start = (items >= 0).where(offsets[items], 0)
    max_length = int(np.diff(events.offsets).max())
    known_until = request.time - feature.delay
    stop = first_not_below(times, start, offsets[items + 1], known_until, max_length)
    start = start.unsqueeze(1)
    stop = stop.unsqueeze(1)

    window_starts = graph("Concat", start, graph("Max", stop - np.array(WINDOWS), start), axis=1)
    window_sizes = graph("Max", stop - window_starts, 1)
    latest_clicks = clicks_before[stop] - np.array(LATEST_CLICKS)
    latest_clicks = graph("Max", latest_clicks, clicks_before[start])
    has_clicks = clicks_before[stop] > clicks_before[start]
    last_time = clock_stop(store)
    now = (request.time < last_time).where(request.time, last_time)
    return ItemCountColumns(
        impressions=stop - start,
        clicks=clicks_before[stop] - clicks_before[window_starts],
        mean_shares=(shares_before[stop] - shares_before[window_starts]) // window_sizes,
        window_ages=(stop > start).where(_ages(now, times[window_starts]), 0),
        click_ages=has_clicks.where(_ages(now, click_times[latest_clicks]), 0),
    )


def _last_true(mask: Value) -> Value:
    """Returns the index of each row's last True, or else 0, which is that of the blank event."""
    last = mask.graph("ArgMax", mask.astype(np.int32), axis=1, keepdims=0, select_last_index=1)
    return (mask.sum(1) > 0).where(last, 0)


def _ages(now: Value, then: Value) -> Value:
    """Returns the events' ages. An event after `now`, which `clock_stop` may cap, has the age 1."""
    seconds = (now > then).where(now - then, 0) // 10**6
    return (seconds < MAX_AGE_SECONDS).where(seconds, MAX_AGE_SECONDS) + 1


def _stack_columns(columns: list[Value]) -> Value:
    """Joins vectors of one length as the columns of a matrix."""
    return columns[0].graph("Concat", *(column.unsqueeze(1) for column in columns), axis=1)
