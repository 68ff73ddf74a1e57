"""The shipped features of a user and an item as ONNX nodes, each by its class."""

from functools import singledispatch
from typing import Any

import numpy as np

from bst_jax.core.batch import (
    DISPLAY_POSITION,
    FIRST_CODE,
    ITEM_COUNTS,
    LATEST_CLICKS,
    UNKNOWN,
    WINDOWS,
)
from bst_jax.data.derived.counts import (
    Identity,
    ItemCounts,
    LatestClickPosition,
    UserCounts,
    clock_stop,
)
from bst_jax.data.derived.interface import PairFeature
from bst_jax.data.derived.repeats import LATEST, MOST_SECONDS, RepeatCounts
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.exporting.onnx.derived import first_not_below, seconds
from bst_jax.exporting.onnx.features import CANDIDATES, one_or_each, row_of_each
from bst_jax.exporting.onnx.graph import Value
from bst_jax.exporting.onnx.raw import RawRequest


@singledispatch
def pair_values(feature: PairFeature, raw: RawRequest, places: Value, rows: Value) -> Value:
    """`feature.values` for the candidates at these `places`. `rows` are their history's events."""
    raise NotImplementedError


@pair_values.register
def _(feature: RepeatCounts, raw: RawRequest, places: Value, rows: Value) -> Value:
    graph, times = raw.graph, raw.past_times[raw.earlier]
    real, same = raw.earlier > 0, _same_item(raw, places, raw.earlier).astype(np.int64)
    before = graph("Slice", graph("Pad", times, [1, 0]), [0], [-1])
    starts = (graph("Not", graph("Equal", times, before)) & real).astype(np.int64)
    ages = graph("CumSum", starts, 0, reverse=1, exclusive=1) + 1
    from_latest = graph("CumSum", same, 1, reverse=1) * same
    count = same.count(1)

    def of_event(back: Any, values: Value) -> Value:
        return (graph("Equal", from_latest, back).astype(np.int64) * same * values).count(1)

    columns = [
        count,
        (same * (raw.past_labels[raw.earlier] > 0).astype(np.int64)).count(1),
        real.count(0),
        starts.count(0),
        # Under a delay, the past's last event may be older than the item's.
        graph("Abs", seconds(times[-1]) - of_event(1, seconds(times))),
        of_event(count.expanded(1), ages),
        *(of_event(back, ages) for back in LATEST),
    ]
    return graph("Concat", *((count > 0).where(x, 0).expanded(1) for x in columns), axis=1)


@pair_values.register
def _(feature: Identity, raw: RawRequest, places: Value, rows: Value) -> Value:
    return _identity(_same_item(raw, places, rows)).expanded(1)


def past_identity(raw: RawRequest, rows: Value) -> Value:
    """The history's side of `Identity`."""
    return _identity(_same(raw, raw.past_ids[rows], raw.past_places[rows], rows)).expanded(1)


@pair_values.register
def _(feature: UserCounts, raw: RawRequest, places: Value, rows: Value) -> Value:
    graph, earlier, columns = raw.graph, raw.earlier, []
    same, times = _same_item(raw, places, earlier), raw.past_times[earlier]
    behaviour, real = raw.past_behaviour[earlier] > 0, earlier > 0
    for kind in (graph("Not", behaviour) & real, raw.past_labels[earlier] > 0, behaviour):
        back = graph("CumSum", kind.astype(np.int64), 0, reverse=1)
        of_user, of_pair = _latest(kind.expanded(0)), _latest(same & kind)
        columns += [
            kind.count(0) + places * 0,
            (of_user > 0).where(_ages(raw.time, times[of_user]), 0) + places * 0,
            (same & kind).count(1),
            (of_pair > 0).where(_ages(raw.time, times[of_pair]), 0),
            (of_pair > 0).where(back[of_pair], 0),
        ]
    return graph("Concat", *(column.expanded(1) for column in columns), axis=1)


@pair_values.register
def _(feature: LatestClickPosition, raw: RawRequest, places: Value, rows: Value) -> Value:
    latest = _latest((raw.past_labels[raw.earlier] > 0).expanded(0))
    codes = raw.past[DISPLAY_POSITION][raw.earlier[latest]]
    return raw.graph("Max", codes, UNKNOWN)  # The blank event has the code of padding.


@pair_values.register
def _(feature: ItemCounts, raw: RawRequest, places: Value, rows: Value) -> Value:
    """From the events that the export holds, unless the client gives the counts."""
    graph, store = raw.graph, raw.known.store
    events, stopped = ItemEvents.of(store), clock_stop(store)
    offsets, clicks, shares = map(
        graph.value, (events.offsets, events.clicks_before, events.shares_before)
    )
    times, click_times = (graph.value(np.r_[x, 0]) for x in (events.times, events.click_times))
    items, now = raw.known_items[places], (raw.time < stopped).where(raw.time, stopped)
    start, longest = (items >= 0).where(offsets[items], 0), int(np.diff(events.offsets).max())
    stop = first_not_below(times, start, offsets[items + 1], raw.time - feature.delay, longest)
    start, stop = start.expanded(1), stop.expanded(1)
    firsts = graph("Concat", start, graph("Max", stop - np.array(WINDOWS), start), axis=1)
    latest = graph("Max", clicks[stop] - np.array(LATEST_CLICKS), clicks[start])
    columns = (
        stop - start,
        clicks[stop] - clicks[firsts],
        (shares[stop] - shares[firsts]) // graph("Max", stop - firsts, 1),
        (stop > start).where(_ages(now, times[firsts]), 0),
        (clicks[stop] > clicks[start]).where(_ages(now, click_times[latest]), 0),
    )
    width = 4 + 3 * len(WINDOWS) + len(LATEST_CLICKS)
    given = graph.optional_input(
        ITEM_COUNTS, np.int64, (one_or_each(ITEM_COUNTS, CANDIDATES), width)
    )
    is_left_out = graph("Size", given) < 1
    padded = graph("Pad", given, is_left_out.astype(np.int64) * np.array([0, 0, 1, 0]))
    rows = row_of_each(padded, raw.candidates, ITEM_COUNTS, CANDIDATES)
    return is_left_out.where(graph("Concat", *columns, axis=1), padded[rows[places]])


def _same_item(raw: RawRequest, places: Value, rows: Value) -> Value:
    """[candidates, rows]"""
    return _same(raw, raw.item_ids[places], raw.item_places[places], rows)


def _same(raw: RawRequest, ids: Value, known: Value, rows: Value) -> Value:
    graph, known = raw.graph, known.expanded(1)
    same_text = graph("Equal", ids.expanded(1), raw.past_ids[rows])
    same_place = graph("Equal", known, raw.past_places[rows]) & (known >= 0)
    return graph("Or", same_text, same_place) & (rows > 0)


def _identity(same: Value) -> Value:
    """By the first of the history's events that has the same item."""
    first = same.graph("ArgMax", same.astype(np.int32), axis=1, keepdims=0)
    return (same.count(1) > 0).where(first + FIRST_CODE, UNKNOWN)


def _latest(chosen: Value) -> Value:
    """The last chosen place in each row, or 0, which is the blank event's."""
    last = chosen.graph("ArgMax", chosen.astype(np.int32), axis=1, keepdims=0, select_last_index=1)
    return (chosen.count(1) > 0).where(last, 0)


def _ages(now: Value, then: Value) -> Value:
    """As `ages`. An item's row that came after the `clock_stop` is as young as any can be."""
    whole = (now > then).where(now - then, 0) // 10**6
    return (whole < MOST_SECONDS).where(whole, MOST_SECONDS) + 1
