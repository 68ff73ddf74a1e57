"""These functions cut a sequence of examples into packs.

A *pack* is a run of consecutive examples that is padded to a fixed number of rows. Packs are
described by their *edges*: the first example of each pack, followed by the number of examples. So
the edges [0, 3, 5] stand for the packs [0, 1, 2] and [3, 4]. Requests have such edges too.

Training uses packs to keep the rows of a request together, and to let examples share a window of
history (see `windows.py`).

A *request* is the list of items that a user was shown at one time.
"""

from collections.abc import Callable

import numpy as np

from bst_jax.core.chunks import row_chunks, row_numbers

_EXAMPLES_PER_CHUNK = 2**20


def pack_edges(
    count: int,
    reach_in_chunk: Callable[[np.ndarray], np.ndarray],
    request_edges: np.ndarray | None = None,
) -> np.ndarray:
    """Packs any number of examples chunk by chunk, and returns the edges of the packs.

    Args:
        count: The number of examples.
        reach_in_chunk: Given the numbers of a chunk's examples, it returns their reach (see
            `pack_starts`), counted from the start of the chunk.
        request_edges: The edges of the requests, if packs should hold whole requests.
    """

    def end_of_request(example: int) -> int:
        assert request_edges is not None
        return int(request_edges[request_edges.searchsorted(example, "right")])

    group_end = None if request_edges is None else end_of_request
    starts = []
    for chunk in row_chunks(count, _EXAMPLES_PER_CHUNK, group_end):
        requests_in_chunk = None
        if request_edges is not None:
            first, last = request_edges.searchsorted([chunk.start, chunk.stop])
            requests_in_chunk = request_edges[first : last + 1] - chunk.start
        reach = reach_in_chunk(row_numbers(chunk))
        starts.append(chunk.start + pack_starts(reach, requests_in_chunk))
    return np.concatenate([*starts, [count]])


def whole_request_edges(request_edges: np.ndarray, pack_size: int) -> np.ndarray:
    """Returns the edges of packs that each hold as many whole requests as they have rows for."""

    def reach_in_chunk(numbers: np.ndarray) -> np.ndarray:
        return np.arange(len(numbers)) + pack_size

    return pack_edges(int(request_edges[-1]), reach_in_chunk, request_edges)


def pack_starts(reach: np.ndarray, request_edges: np.ndarray | None = None) -> np.ndarray:
    """Fills packs greedily, and returns the first example of each.

    Args:
        reach: For each example, the first one that would not fit into a pack that starts there.
            The reach [2, 3, 5, 5, 5] gives packs that start at 0 and at 2.
        request_edges: If given, a pack ends with the last whole request that fits into it. A
            request is cut only if it is too long for a pack of its own.
    """
    if request_edges is not None:
        last_edge = request_edges[request_edges.searchsorted(reach, "right") - 1]
        a_request_fits = last_edge > np.arange(len(reach))
        reach = np.where(a_request_fits, last_edge, reach)
    starts = []
    start = 0
    while start < len(reach):
        starts.append(start)
        start = reach[start]
    return np.array(starts, np.int64)


def pack_members(edges: np.ndarray, packs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the examples of some packs as [packs, size], and a mask that is False at padding.

    A pack with fewer than `size` examples is padded by repeating its last one.
    """
    numbers = edges[packs, None] + np.arange(size)
    stops = edges[packs + 1, None]
    return np.minimum(numbers, stops - 1), numbers < stops
