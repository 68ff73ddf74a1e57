"""This file gives the ONNX form of each derived feature that comes with the package.

Each function mirrors one class of `data/derived/`. A user's own derived feature is Python code that
a graph cannot hold, so it is refused.

A *derived feature* is computed from a row's other inputs and its time, such as the gap to each past
event. Its *codes* are embedding rows. L counts the history's rows, and times are in microseconds.
"""

import math
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from bst_jax.core.batch import CLOCK, CLOCK_PERIOD, FIRST_CODE, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.derived.crosses import Crosses
from bst_jax.data.derived.interface import DerivedFeature, Targets
from bst_jax.data.derived.positions import (
    BASKET_ERA,
    GAP_BUCKETS,
    Clock,
    Era,
    EventsBack,
    TimeGap,
    gap_codes,
)
from bst_jax.data.derived.trends import AGES, ItemTrends
from bst_jax.data.draws import GOLDEN, MIXING
from bst_jax.exporting.onnx.features import Codes, bucket
from bst_jax.exporting.onnx.graph import Graph, Value


@dataclass(frozen=True)
class DerivedInputs:
    """These are some candidates and the history that they share, as a derived feature sees them."""

    graph: Graph
    target_codes: Codes
    items: Value  # each candidate's number in the store, or −1
    time: Value  # the request's time
    history_times: Value  # [L]


class DerivedCodes(NamedTuple):
    """These are a derived feature's codes by field, each as a `Value` or as a constant."""

    history: dict[str, Any]  # [L]
    target: dict[str, Any]  # [candidates], or [1] if all the candidates share the code


@singledispatch
def derived_codes(feature: DerivedFeature, inputs: DerivedInputs) -> DerivedCodes:
    """Adds the nodes that compute a feature's codes. The feature's class picks the function."""
    raise UserError(
        f"{type(feature).__name__} is Python, which an ONNX export cannot hold. Use --format=jax."
    )


@derived_codes.register
def _time_gap(feature: TimeGap, inputs: DerivedInputs) -> DerivedCodes:
    """Buckets the time from each event to the request. The target's own gap is 0."""
    gaps = _gap_codes(inputs.time - inputs.history_times)
    return DerivedCodes(history={"gap": gaps}, target={"gap": [FIRST_CODE]})


@derived_codes.register
def _events_back(feature: EventsBack, inputs: DerivedInputs) -> DerivedCodes:
    """Numbers the events backwards from the target, which has the number 0."""
    codes = inputs.graph("Range", inputs.history_times.size(0), 0, -1) + FIRST_CODE
    return DerivedCodes(history={"index": codes}, target={"index": [FIRST_CODE]})


@derived_codes.register
def _clock(feature: Clock, inputs: DerivedInputs) -> DerivedCodes:
    """Gives each time in whole seconds, wrapped around to fit into 32 bits."""
    return DerivedCodes(
        history={CLOCK: whole_seconds(inputs.history_times) % CLOCK_PERIOD},
        target={CLOCK: whole_seconds(inputs.time) % CLOCK_PERIOD},
    )


@derived_codes.register
def _era(feature: Era, inputs: DerivedInputs) -> DerivedCodes:
    """Gives each event's era, its slice of the training period. A request is in the last one."""
    edges = np.array(feature.describe("era")["edges"], np.int64)
    return DerivedCodes(
        history={"era": bucket(inputs.history_times, edges)},
        target={"era": [feature.last], BASKET_ERA: [feature.last]},
    )


@derived_codes.register
def _crosses(feature: Crosses, inputs: DerivedInputs) -> DerivedCodes:
    """Numbers each combination of the crossed features, and hashes it if the table is too small."""
    graph = inputs.graph
    codes = {}
    for field in feature.fields():
        sizes = feature.sizes[field.name]
        combination = graph.value(0)
        for part, size in zip(field.parts, sizes, strict=True):
            part_codes = graph("Gather", inputs.target_codes[part].astype(np.int64), 0, axis=1)
            combination = combination * size + part_codes
        description = feature.describe(field.name)
        max_rows = description["max_rows"]
        if math.prod(sizes) > max_rows:
            combination = _hash(combination, description["hash_start"]) % np.uint64(max_rows)
        codes[field.name] = combination.astype(np.int64) + FIRST_CODE
    return DerivedCodes(history={}, target=codes)


@derived_codes.register
def _item_trends(feature: ItemTrends, inputs: DerivedInputs) -> DerivedCodes:
    """Looks up each item's training rows before the request, which the graph holds as constants.

    The trends made from them are the item's number of rows, its click odds and its rows' ages.
    """
    graph = inputs.graph
    events = feature.events
    events_by_item = np.diff(events.offsets)
    offsets = graph.value(events.offsets)
    times = graph.value(np.r_[events.times, 0])
    # The item −1 gets the empty range from 0 to offsets[0].
    start = (inputs.items >= 0).where(offsets[inputs.items], 0)
    end = offsets[inputs.items + 1]
    stop = first_not_below(times, start, end, inputs.time, int(events_by_item.max()))

    # An item's count and click odds change only at its rows. So the feature itself computes them
    # here, for an unknown item and for the moment after each row, and the graph looks them up.
    items_by_row = np.repeat(np.arange(len(events_by_item)), events_by_item)
    after_each_row = Targets({}, np.r_[-1, items_by_row], np.r_[0, events.times + 1])
    tables = feature.target_codes(after_each_row, None)  # type: ignore[arg-type]
    table_rows = (stop > start).where(stop, 0)
    codes = {field: graph.value(table)[table_rows] for field, table in tables.items()}

    # The ages keep growing between rows, so the graph computes those.
    now = graph("Min", inputs.time, feature.end)
    for field, rows_back in AGES.items():
        age = now - times[graph("Max", stop - rows_back, 0)]
        codes[field] = (stop - start >= rows_back).where(_gap_codes(age), UNKNOWN)
    return DerivedCodes(history={}, target=codes)


def first_not_below(values: Value, low: Value, high: Value, bound: Value, max_length: int) -> Value:
    """Finds, in each sorted slice `values[low:high]`, the first index whose value is ≥ the bound.

    This is a binary search that is unrolled for slices of up to `max_length`. It may read the
    element at `high`, so `values` needs a spare element at its end.
    """
    for _ in range(max_length.bit_length()):
        middle = (low + high) // 2
        is_below = (low < high) & (values[middle] < bound)
        low = is_below.where(middle + 1, low)
        high = is_below.where(high, middle)
    return low


def whole_seconds(microseconds: Value) -> Value:
    """Rounds down to seconds. A plain division in ONNX would round a negative time up."""
    return (microseconds - microseconds % 10**6) // 10**6


def _gap_codes(microseconds: Value) -> Value:
    """Buckets time gaps as `gap_codes` does.

    That function takes a logarithm, which ONNX might round differently. So a binary search finds
    the smallest gap that has each code, and the graph only compares with those.
    """
    codes = FIRST_CODE + np.arange(1, GAP_BUCKETS)
    low = np.zeros_like(codes)
    high = np.full_like(codes, 2**60)
    while (low < high).any():
        middle = (low + high) // 2
        reaches_code = gap_codes(middle) >= codes
        low = np.where(reaches_code, low, middle + 1)
        high = np.where(reaches_code, middle, high)
    return bucket(microseconds, edges=low)


def _hash(numbers: Value, start: int) -> Value:
    """Computes the SplitMix64 hash of `random_bits`, as uint64.

    The products are taken as int64, which wraps around to the same bits.
    """
    graph = numbers.graph

    def as_signed(word: int) -> np.ndarray:
        return np.array(word, np.uint64).view(np.int64)

    def xor_shift(bits: Value, shift: int) -> Value:
        bits = bits.astype(np.uint64)
        shifted = graph("BitShift", bits, np.uint64(shift), direction="RIGHT")
        return graph("BitwiseXor", bits, shifted)

    bits = numbers * as_signed(GOLDEN) + as_signed(start)
    for shift, factor in MIXING:
        bits = xor_shift(bits, shift).astype(np.int64) * as_signed(factor)
    return xor_shift(bits, 31)
