"""Large logs are processed in chunks of rows, so that memory does not grow with the log."""

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.core.files import writing

CHUNK_ROWS = 2**20


def row_chunks(
    count: int, size: int | None = None, group_end: Callable[[int], int] | None = None
) -> Iterator[slice]:
    """Yields consecutive slices that together cover `count` rows.

    Args:
        count: The number of rows.
        size: The number of rows in a chunk. It is `CHUNK_ROWS` by default.
        group_end: Given a row, it returns the first row after that row's group, such as its user's
            events. Each chunk is then extended to the end of its last group, so no group is cut.
    """
    start = 0
    while start < count:
        stop = min(start + (size or CHUNK_ROWS), count)
        if group_end is not None:
            stop = int(group_end(stop - 1))
        yield slice(start, stop)
        start = stop


def row_numbers(chunk: slice) -> np.ndarray:
    """Returns the numbers of a chunk's rows."""
    return np.arange(chunk.start, chunk.stop)


def scratch_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an array of zeros, which lies in a temporary file if it is longer than a chunk.

    The file is deleted together with the array.
    """
    if shape[0] <= CHUNK_ROWS:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        # Writing the zeros reports a full disk now, as an error. A sparse file would report it
        # later, as a bus error that kills the process.
        row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        with writing(Path(tempfile.gettempdir())):
            for chunk in row_chunks(shape[0]):
                file.write(bytes((chunk.stop - chunk.start) * row_bytes))
            file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def array_from_chunks(count: int, values_of: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Returns a `scratch_array` of `count` rows, which `values_of` computes chunk by chunk."""
    chunks = row_chunks(count)
    first = next(chunks, slice(0, 0))
    values = values_of(first)
    array = scratch_array((count, *values.shape[1:]), values.dtype)
    array[first] = values
    for chunk in chunks:
        array[chunk] = values_of(chunk)
    return array


def map_in_chunks(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Applies a function that works row by row to any number of rows, in bounded memory."""
    return array_from_chunks(len(rows), lambda chunk: function(rows[chunk]))
