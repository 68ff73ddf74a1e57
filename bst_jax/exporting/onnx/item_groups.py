"""This file groups a request's candidates and past events by their item.

With the groups, a count over the user's events with each candidate takes one pass over the events.
Comparing every candidate with every event would take most of a request's time for an active user.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.exporting.onnx.graph import Value
from bst_jax.exporting.onnx.ids import Ids


class ItemGroups(NamedTuple):
    """`ItemGroups` give each distinct item of a request a number from 0, which is its *group*."""

    of_candidates: Value
    of_events: Value  # by the rows of `Events`
    zeros: Value  # one for each group

    def reduce(self, reduction: str, rows: Value, values: Value) -> Value:
        """Returns each group's "add" or "max" over its events among these rows, or else 0.

        `values` has a whole number or a boolean for each of the rows, and none is negative.
        """
        groups = self.of_events[rows]
        updates = values.astype(np.int64)
        return rows.graph("ScatterElements", self.zeros, groups, updates, reduction=reduction)


def group_items(candidates: Ids, events: Ids) -> ItemGroups:
    """Groups known items by their index, under any spelling, and unknown ones by their text."""
    graph = candidates.texts.graph
    texts = graph("Concat", candidates.texts, events.texts, axis=0)
    indices = graph("Concat", candidates.indices, events.indices, axis=0)
    is_known = indices >= 0
    _, _, text_numbers = graph("Unique", is_known.where("", texts), outputs=3)
    keys = is_known.where(indices, graph("Neg", text_numbers) - 1)
    distinct_keys, _, groups = graph("Unique", keys, outputs=3)

    candidate_count = candidates.indices.size(0)
    return ItemGroups(
        of_candidates=groups[graph("Range", 0, candidate_count, 1)],
        of_events=groups[graph("Range", candidate_count, groups.size(0), 1)],
        zeros=distinct_keys * 0,
    )
