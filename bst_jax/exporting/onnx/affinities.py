"""This file gives the ONNX form of the affinities, the count features of a second stage.

It mirrors `data/counting/affinities.py` and `latest.py`, which say what the columns mean. The graph
holds the items' neighbours as a sparse matrix, and a request reads only its history's rows of that.
So its cost does not grow with the catalogue.

A *basket* is a user's positive events with one timestamp, and an event's *age* is how many baskets
it lies before the latest. An *entry* is one (item, neighbour) pair of the sparse matrix. A *code*
is an item's embedding row.

In the shapes, C is the number of candidates, and E that of the user's latest positive events, of
which the first is the blank event (see `Events`). D counts the DECAYS and M the MEASURES. N is the
largest number of neighbours of an item, and H the number of entries that may be of a candidate.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import PADDING, UNKNOWN
from bst_jax.data.counting.affinities import (
    LATEST_BASKET_ONLY,
    NO_DECAY,
    Affinities,
    AffinityColumns,
    HistorySize,
    decay_weights,
)
from bst_jax.data.counting.latest import MAX_EVENTS_PER_HISTORY
from bst_jax.data.counting.neighbours import Neighbours
from bst_jax.exporting.onnx.graph import Value
from bst_jax.exporting.onnx.raw import RawRequest

_SIEVE_SIZE = 2**14  # This must be a power of 2. See `_may_be_among`.


class _WeightedHistory(NamedTuple):
    """These are the user's latest positive events, as `WeightedHistories` holds them."""

    rows_E: Value  # of the request's `Events`
    weights_ED: Value  # They sum to 1 over the events, and the blank event's are 0.
    sizes: Value  # [1, HistorySize]


def affinity_values(feature: Affinities, request: RawRequest) -> Value:
    """Returns what `Counts.describe` does for the candidates, as [C, AFFINITY_WIDTH]."""
    graph = request.graph
    counts = feature.counts
    history = _weighted_history(request, feature.in_file_order)
    event_codes_E = request.events.codes["item"][history.rows_E].reshape(-1).astype(np.int64)
    # An item that the known log lacks has the number −1, which picks the UNKNOWN at the end.
    code_by_number = np.r_[request.known.item_store.item_codes, UNKNOWN].astype(np.int32)
    codes_C = graph.value(code_by_number)[request.known_items].astype(np.int64)

    groups = request.item_groups
    event_groups_E = groups.of_events[history.rows_E]
    weights_by_group = _segment_sums(event_groups_E, history.weights_ED, groups.zeros.size(0))
    shares_CD = weights_by_group[groups.of_candidates]
    is_in_history_C = graph("Gather", shares_CD, NO_DECAY, axis=1) > np.float32(0)
    is_new_item_in_history_C = codes_C.equals(UNKNOWN) & is_in_history_C

    columns = AffinityColumns(
        closeness=_closeness(counts.neighbours, event_codes_E, history.weights_ED, codes_C),
        history_shares=shares_CD,
        item_stats=graph.value(counts.items)[is_new_item_in_history_C.where(PADDING, codes_C)],
        history_sizes=history.sizes[codes_C * 0],
    )
    return graph("Concat", *columns, axis=1)


def _weighted_history(request: RawRequest, in_file_order: bool) -> _WeightedHistory:
    """Selects the user's latest positive events, and weights them by their ages."""
    graph = request.graph
    rows_E = request.events.latest_rows(MAX_EVENTS_PER_HISTORY, positive_only=True)
    is_real_E = rows_E > 0

    basket_keys_E = rows_E if in_file_order else request.events.times[rows_E]
    previous_keys_E = graph("Pad", basket_keys_E, [1, 0]).without_last_row()
    starts_basket_E = (~basket_keys_E.equals(previous_keys_E)).astype(np.int64)
    ages_E = graph("CumSum", starts_basket_E, 0, reverse=1, exclusive=1)

    # The blank event takes a last row of zeros.
    weights_by_age = np.pad(decay_weights(np.arange(MAX_EVENTS_PER_HISTORY)), [(0, 1), (0, 0)])
    weights_ED = graph.value(weights_by_age)[is_real_E.where(ages_E, -1)]
    totals_D = graph("ReduceSum", weights_ED, [0], keepdims=0)
    # The latest event has the weight 1, so only the totals of an empty history are raised here.
    normalised_ED = graph("Div", weights_ED, graph("Max", totals_D, np.float32(1)))

    baskets_back_E = is_real_E.where(ages_E + 1, 0).astype(np.float32)
    sizes = {
        HistorySize.EVENTS: totals_D[[NO_DECAY]],
        HistorySize.BASKETS: graph("ReduceMax", baskets_back_E, [0]),
        HistorySize.EVENTS_IN_LATEST_BASKET: totals_D[[LATEST_BASKET_ONLY]],
    }
    sizes_row = graph("Concat", *(sizes[column] for column in HistorySize), axis=0).unsqueeze(0)
    return _WeightedHistory(rows_E, normalised_ED, sizes_row)


def _closeness(
    neighbours: Neighbours, event_codes_E: Value, weights_ED: Value, codes_C: Value
) -> Value:
    """Returns each measure's weighted mean from the events to each candidate, as [C, M * D]."""
    graph = codes_C.graph
    # A spare entry at the end fills up the shorter rows. Its measures are 0, so it adds nothing.
    spare_entry = np.int32(len(neighbours.codes))
    neighbour_codes = graph.value(np.r_[neighbours.codes, PADDING].astype(np.int32))
    measures = graph.value(np.pad(neighbours.values, [(0, 1), (0, 0)]))
    starts = graph.value(neighbours.starts.astype(np.int32))
    max_neighbours = max(int(np.diff(neighbours.starts).max()), 1)

    entries_EN = starts[event_codes_E].unsqueeze(1) + np.arange(max_neighbours, dtype=np.int32)
    is_entry_EN = entries_EN < starts[event_codes_E + 1].unsqueeze(1)
    entries = is_entry_EN.where(entries_EN, spare_entry).reshape(-1)

    # Few neighbours are candidates, so a quick test drops most before the slow `Unique`.
    is_hit = _may_be_among(neighbour_codes[entries], codes_C.astype(np.int32))
    # The first hit is one of the blank event, which has no weight and keeps the arrays from being
    # empty.
    hits_H = graph("Pad", graph("Squeeze", graph("NonZero", is_hit), [0]), [1, 0])
    entries_H = entries[hits_H]
    weights_HD = weights_ED[hits_H // max_neighbours]
    terms_HMD = measures[entries_H].unsqueeze(2) * weights_HD.unsqueeze(1)

    # A hit and a candidate with the same code get the same segment.
    codes = graph("Concat", neighbour_codes[entries_H].astype(np.int64), codes_C, axis=0)
    distinct_codes, _, segments = graph("Unique", codes, outputs=3)
    segments_H = graph("Slice", segments, [0], graph("Shape", hits_H))
    segments_C = graph("Slice", segments, graph("Shape", hits_H), graph("Shape", segments))
    sums = _segment_sums(segments_H, graph("Flatten", terms_HMD, axis=1), distinct_codes.size(0))
    return sums[segments_C]


def _may_be_among(codes: Value, wanted_codes: Value) -> Value:
    """Marks each of the int32 codes that is wanted, and a few others with the same low bits.

    An exact test would need a table as large as the catalogue for every request.
    """
    graph = codes.graph
    low_bits = np.int32(_SIEVE_SIZE - 1)
    slots = graph("BitwiseAnd", wanted_codes, low_bits)
    marks = slots >= np.int32(0)  # This is True for every slot.
    sieve = graph("ScatterElements", np.zeros(_SIEVE_SIZE, bool), slots, marks)
    return sieve[graph("BitwiseAnd", codes, low_bits)]


def _segment_sums(segment_ids: Value, rows: Value, segments: Value) -> Value:
    """Sums the float32 rows that have the same id, and returns one row for each of the segments."""
    graph = rows.graph
    shape = graph("Concat", segments.unsqueeze(0), graph("Shape", rows, start=1), axis=0)
    zeros = graph("ConstantOfShape", shape)
    # ScatterND needs no id for each element, but its threads may add to one row at the same time.
    ids_by_element = graph("Expand", segment_ids.unsqueeze(1), graph("Shape", rows))
    return graph("ScatterElements", zeros, ids_by_element, rows, reduction="add")
