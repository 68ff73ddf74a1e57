"""This module cuts a batch of any size into *calls* of the model, which have a few fixed shapes.

JAX compiles a function again for each new shape, which takes a second or two. But padding costs as
much time as real rows and events do. So a call has one of three numbers of rows, and its histories
have one of two lengths.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.data.batches.histories import short_length

TINY_CALL = 32
SMALL_CALL = 128
LARGE_CALL = 1024
_MAX_SMALL_CALLS = 4  # A batch that would need more of them gets large calls.


def call_size(batch: Batch) -> int:
    """Returns the number of rows in each of the calls that score this batch."""
    count = len(batch.target["item"])
    if count <= TINY_CALL:
        return TINY_CALL
    return SMALL_CALL if count <= _MAX_SMALL_CALLS * SMALL_CALL else LARGE_CALL


def without_spare_padding(batch: Batch) -> Batch:
    """Cuts a batch's histories, which are padded on the left, to the short length if all fit."""
    length = batch.mask.shape[1]
    start = length - short_length(length)
    if not start or batch.mask[:, :start].any():
        return batch
    history = {field: codes[:, start:] for field, codes in batch.history.items()}
    return Batch(history, batch.target, batch.mask[:, start:])


def calls_of_targets(batch: Batch, targets_per_call: int) -> Iterator[Batch]:
    """Yields the calls of a batch whose targets all share one history. The last one is padded."""
    for start in range(0, len(batch.target["item"]), targets_per_call):
        rows = np.arange(start, start + targets_per_call)
        target = {field: codes.take(rows, 0, mode="clip") for field, codes in batch.target.items()}
        yield Batch(batch.history, target, batch.mask)


def calls_of_histories(batch: Batch, histories_per_call: int) -> Iterator[Batch]:
    """Yields calls that each take some histories with their targets. The last one is padded."""
    targets_per_history = len(batch.target["item"]) // len(batch.mask)
    targets_per_call = histories_per_call * targets_per_history
    for start in range(0, len(batch.mask), histories_per_call):
        history, mask = padded_rows((batch.history, batch.mask), start, histories_per_call)
        target = padded_rows(batch.target, start * targets_per_history, targets_per_call)
        yield Batch(history, target, mask)


def batches_of_every_shape(request: Batch) -> Iterator[Batch]:
    """Yields made-up requests that together make a scorer compile every shape of call.

    Some of them need several calls, since a scorer may have a further function for that case.
    """
    for is_full in (False, True):
        mask = np.full_like(request.mask, is_full)
        for count in (TINY_CALL, SMALL_CALL, SMALL_CALL + 1, LARGE_CALL, LARGE_CALL + 1):
            yield Batch(request.history, padded_rows(request.target, 0, count), mask)


def joined(results: list[jax.Array], count: int) -> np.ndarray:
    """Returns the first `count` rows of some calls' results, as one array on the host."""
    return np.concatenate([np.asarray(result) for result in results])[:count]


def padded_rows(tree: Any, start: int, count: int) -> Any:
    """Takes `count` rows from `start` on of each array in a tree, and pads with the last row."""
    rows = np.arange(start, start + count)
    return jax.tree.map(lambda array: array.take(rows, axis=0, mode="clip"), tree)
