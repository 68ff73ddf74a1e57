"""This module lets the targets of one request share a history, when many rows are scored.

A *request* is the targets that have the same history and the same time. A batch has R histories,
each of which serves Q targets. So a request is cut into packs of Q targets, and the last is padded.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.data.batches.histories import Spans
from bst_jax.data.batches.packing import pack_members
from bst_jax.data.store.indexes import changes

# These are the times that BST takes for a shared history and for each of its targets. The unit is
# the time for a target with a history of its own, for which BST has a cheaper order of products.
_HISTORY_COST = 2.0
_TARGET_COST = 0.7
_MAX_SHARING_TARGETS = 128


class SharedHistories(NamedTuple):
    """`SharedHistories` say which targets share each history of a batch."""

    first_targets: np.ndarray  # one target of each request
    pack_counts: np.ndarray  # the number of packs of each request
    targets_RQ: np.ndarray  # the targets' indices, where padding repeats a history's last target
    rows: np.ndarray  # each target's place in that array, once it is flattened


def share_histories(spans: Spans, times: np.ndarray) -> SharedHistories:
    """Packs some targets by request, given each one's history and time."""
    order = np.lexsort((times, spans.stop, spans.users))
    starts_request = changes(spans.users[order], spans.stop[order], times[order])
    request_starts = np.flatnonzero(starts_request)
    request_sizes = np.diff(request_starts, append=len(order))
    size = _pack_size(request_sizes)

    place_in_request = np.arange(len(order)) - request_starts.repeat(request_sizes)
    edges = np.append(np.flatnonzero(place_in_request % size == 0), len(order))
    members_RQ, is_real_RQ = pack_members(edges, np.arange(len(edges) - 1), size)
    rows = np.empty_like(order)
    rows[order] = np.flatnonzero(is_real_RQ)
    pack_counts = (request_sizes + size - 1) // size
    return SharedHistories(order[request_starts], pack_counts, order[members_RQ], rows)


def _pack_size(request_sizes: np.ndarray) -> int:
    """Returns the size of most requests, or 1 if the padding would cost more than sharing saves.

    Another size could be slightly faster. But each size is compiled, and this one seldom changes
    from one chunk of a table to the next.
    """
    counts = np.bincount(request_sizes)
    usual_size = int(counts.argmax())
    if 2 * counts[usual_size] <= len(request_sizes) or usual_size > _MAX_SHARING_TARGETS:
        return 1
    packs = np.ceil(request_sizes / usual_size).sum()
    shared_cost = packs * (_HISTORY_COST + usual_size * _TARGET_COST)
    return usual_size if shared_cost < request_sizes.sum() else 1
