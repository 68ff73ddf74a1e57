"""The shipped derived features as ONNX nodes, each by its class."""

import math
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np

from bst_jax.core.batch import CLOCK, CLOCK_PERIOD, FIRST_CODE, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.derived.crosses import Crosses
from bst_jax.data.derived.interface import DerivedFeature, Targets
from bst_jax.data.derived.positions import (
    GAP_BUCKETS,
    NOW,
    Clock,
    Era,
    EventsBack,
    TimeGap,
    gap_codes,
)
from bst_jax.data.derived.trends import AGES, ItemTrends
from bst_jax.data.draws import GOLDEN, MIXING
from bst_jax.exporting.onnx.features import bucket
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.raw import Codes

Derived = tuple[dict[str, Any], dict[str, Any]]  # codes of the history [L], and of the targets


@dataclass(frozen=True)
class Block:
    """Some of the candidates, with the history that they share."""

    graph: Graph
    codes: Codes
    numbers: Value  # of the items in the store
    time: Value
    past_times: Value
    length: int


@singledispatch
def derive(feature: DerivedFeature, block: Block) -> Derived:
    """A target's codes are [1], or [candidates]."""
    raise UserError(
        f"{type(feature).__name__} is Python, which an ONNX export cannot hold. Use --format=jax."
    )


@derive.register
def _(feature: TimeGap, block: Block) -> Derived:
    return {"gap": _gap_codes(block.time - block.past_times)}, {"gap": [FIRST_CODE]}


@derive.register
def _(feature: EventsBack, block: Block) -> Derived:
    return {"index": FIRST_CODE + np.arange(block.length, 0, -1)}, {"index": [FIRST_CODE]}


@derive.register
def _(feature: Clock, block: Block) -> Derived:
    past, own = (seconds(times) % CLOCK_PERIOD for times in (block.past_times, block.time))
    return {CLOCK: past}, {CLOCK: own}


@derive.register
def _(feature: Era, block: Block) -> Derived:
    edges = np.array(feature.describe("era")["edges"], np.int64)
    return {"era": bucket(block.past_times, edges)}, dict.fromkeys(("era", NOW), (feature.last,))


@derive.register
def _(feature: Crosses, block: Block) -> Derived:
    graph, codes = block.graph, {}
    for field in feature.fields():
        facts, number = feature.describe(field.name), graph.value(0)
        for part, size in zip(field.parts, feature.sizes[field.name], strict=True):
            number = number * size + graph("Gather", block.codes[part].astype(np.int64), 0, axis=1)
        if math.prod(feature.sizes[field.name]) > facts["max_rows"]:
            number = _hashed(number, facts["hash_start"]) % np.uint64(facts["max_rows"])
        codes[field.name] = number.astype(np.int64) + FIRST_CODE
    return {}, codes


@derive.register
def _(feature: ItemTrends, block: Block) -> Derived:
    graph, events, known = block.graph, feature.events, block.numbers >= 0
    offsets, times = graph.value(events.offsets), graph.value(np.r_[events.times, 0])
    start = known.where(offsets[block.numbers], 0)
    longest = int(np.diff(events.offsets).max())
    low = first_not_below(times, start, offsets[block.numbers + 1], block.time, longest)
    # A count and its odds are those just after the item's latest earlier row, or of no row.
    items = np.r_[-1, np.repeat(np.arange(len(events.offsets) - 1), np.diff(events.offsets))]
    after = feature.target_codes(Targets({}, items, np.r_[0, events.times + 1]), None)  # type: ignore[arg-type]
    codes = {f: graph.value(x)[(low > start).where(low, 0)] for f, x in after.items()}
    for field, back in AGES.items():
        age = graph("Min", block.time, feature.end) - times[graph("Max", low - back, 0)]
        codes[field] = (low - start >= back).where(_gap_codes(age), UNKNOWN)
    return {}, codes


def first_not_below(values: Value, low: Value, high: Value, bound: Value, longest: int) -> Value:
    """That of `draws`, for slices of at most this length. `values` needs one more at its end."""
    for _step in range(longest.bit_length()):
        middle = (low + high) // 2
        below = (low < high) & (values[middle] < bound)
        low, high = below.where(middle + 1, low), below.where(high, middle)
    return low


def seconds(microseconds: Value) -> Value:
    return (microseconds - microseconds % 10**6) // 10**6  # ONNX divides towards 0.


def _gap_codes(microseconds: Value) -> Value:
    """By the least gap of each code, so that no logarithm can round another way."""
    codes = FIRST_CODE + np.arange(1, GAP_BUCKETS)
    low, high = np.zeros_like(codes), np.full_like(codes, 2**60)
    while (low < high).any():
        reached = gap_codes(middle := (low + high) // 2) >= codes
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return bucket(microseconds, low)


def _hashed(number: Value, start: int) -> Value:
    """`random_bits`. Products are taken as int64, which wraps around alike."""

    def signed(word: int) -> np.ndarray:
        return np.array(word, np.uint64).view(np.int64)

    def folded(bits: Value, shift: int) -> Value:
        bits = bits.astype(np.uint64)
        shifted = number.graph("BitShift", bits, np.uint64(shift), direction="RIGHT")
        return number.graph("BitwiseXor", bits, shifted)

    bits = number * signed(GOLDEN) + signed(start)
    for shift, factor in MIXING:
        bits = folded(bits, shift).astype(np.int64) * signed(factor)
    return folded(bits, 31)
