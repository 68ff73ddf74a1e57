"""This module keeps the devices supplied with training batches.

A dispatch is one call that runs several steps (see `dispatch.py`). The `Gatherer` stacks the
batches of a dispatch, in a compact form that is quick to send. The `Feed` runs the gatherer in
threads, ahead of the training loop.

A *field* is one input of the model, such as the item, and its *codes* are rows of its embedding
table. A batch's *supervision* is what the loss compares the outputs with, such as the labels.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from bst_jax.core.batch import PADDING, Batch
from bst_jax.core.threads import prefetch
from bst_jax.data.batches.stream import TrainingStream
from bst_jax.model.embedding import InputTables

_POLL_SECONDS = 1e-3


class Inputs(NamedTuple):
    """`Inputs` are the batches of one dispatch."""

    steps: int  # the number of steps to run; the arrays may be padded to more
    # The `compact` batches and their supervision. Each array is [devices, steps, rows, ...].
    arrays: tuple[Batch, Any]


def compact(tables: InputTables, batch: Batch) -> Batch:
    """Returns the batch in fewer bytes, to be sent to a device.

    It keeps only the fields that the model reads, gives each field's codes the narrowest unsigned
    type that its table allows, and drops the mask.
    """
    narrow_types = {
        table.field: np.min_scalar_type(table.rows - 1)
        for table in tables.all
        if not table.of_vectors
    }

    def narrowed(fields: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            field: values.astype(narrow_types.get(field, values.dtype), copy=False)
            for field, values in fields.items()
        }

    batch = tables.select_fields(batch)
    return Batch(narrowed(batch.history), narrowed(batch.target), None)


def expand(batch: Batch) -> Batch:
    """Undoes `compact` on a device: it widens the codes, and rebuilds the mask from the items."""

    def widened(values: jax.Array) -> jax.Array:
        is_unsigned = values.dtype.kind == "u"
        return values.astype(np.int32) if is_unsigned else values

    history = jax.tree.map(widened, batch.history)
    target = jax.tree.map(widened, batch.target)
    return Batch(history, target, history["item"] != PADDING)


class Gatherer:
    """A `Gatherer` makes a dispatch's `Inputs`, given the range of its step numbers."""

    def __init__(
        self, stream: TrainingStream, tables: InputTables, share: slice, padded_steps: int
    ) -> None:
        """Keeps what the batches are made from.

        Args:
            stream: It gives the batch of any step.
            tables: The model's embedding tables, which say what fields it reads.
            share: The parts of each batch (rows, or packs of rows) that this process trains on.
            padded_steps: The arrays of a shorter dispatch are padded to this many steps.
        """
        self._stream = stream
        self._tables = tables
        self._share = share
        self._padded_steps = padded_steps
        # The stream is fastest when it is asked for about `rows_per_call` rows in one call.
        self._steps_per_call = max(stream.rows_per_call // stream.batch_size, 1)

    def groups(self, dispatches: Iterable[range]) -> Iterator[list[range]]:
        """Joins short consecutive dispatches of an epoch, for the stream to gather in one call."""
        group: list[range] = []
        for steps in dispatches:
            if group:
                starts_epoch = steps.start % self._stream.steps_per_epoch == 0
                is_too_long = steps.stop - group[0].start > self._steps_per_call
                if starts_epoch or is_too_long:
                    yield group
                    group = []
            group.append(steps)
        yield group

    def inputs(self, group: list[range]) -> list[Inputs]:
        """Returns the inputs of each of these consecutive dispatches of one epoch.

        All their batches are gathered into one buffer, and each dispatch gets a view of it. So a
        short dispatch is padded with the batches after it, or with zeros, which it never reads.
        """
        all_steps = range(group[0].start, group[-1].stop)
        views = []
        for steps in group:
            start = steps.start - all_steps.start
            views.append(slice(start, start + max(len(steps), self._padded_steps)))
        buffers, structure = self._gather(all_steps, buffer_steps=views[-1].stop)

        inputs = []
        for steps, view in zip(group, views, strict=True):
            arrays = jax.tree.unflatten(structure, [buffer[:, view] for buffer in buffers])
            inputs.append(Inputs(len(steps), arrays))
        return inputs

    def _gather(self, steps: range, buffer_steps: int) -> tuple[list[np.ndarray], Any]:
        """Returns the flattened tree of these steps' batches and supervision, and its structure.

        Each array is [devices, buffer_steps, rows, ...], with zeros after the last of the steps.
        """
        device_count = jax.local_device_count()
        buffers: list[np.ndarray] = []
        for offset in range(0, len(steps), self._steps_per_call):
            count = min(self._steps_per_call, len(steps) - offset)
            batch, supervision = self._stream.batches(steps.start + offset, count, self._share)
            arrays, structure = jax.tree.flatten((compact(self._tables, batch), supervision))
            # The stream concatenates its batches: [steps × devices × rows, ...].
            by_step = [x.reshape(count, device_count, -1, *x.shape[1:]) for x in arrays]
            if not buffers:
                buffers = [
                    np.zeros((device_count, buffer_steps, *x.shape[2:]), x.dtype) for x in by_step
                ]
            for buffer, array in zip(buffers, by_step, strict=True):
                buffer[:, offset : offset + count] = array.swapaxes(0, 1)
        return buffers, structure


class Feed:
    """A `Feed` hands out each dispatch's inputs in order, while threads gather the next ones.

    A batch depends on its seed and its step alone, so the threads' timing changes no result.
    """

    def __init__(
        self, gatherer: Gatherer, dispatches_from: Callable[[int], Iterable[range]]
    ) -> None:
        """Takes a function that yields the steps of every dispatch, from a given step on."""
        self._gatherer = gatherer
        self._dispatches_from = dispatches_from
        self._futures: Generator[Future[list[Inputs]], None, None] | None = None
        self._ready: list[Inputs] = []  # the rest of the latest group of dispatches

    def next(self, step: int, devices_are_idle: Callable[[], bool]) -> tuple[Inputs, float]:
        """Returns the next dispatch's inputs, and the seconds that idle devices waited for them.

        Args:
            step: The number of steps done. It says where to begin, at first and after `close`.
            devices_are_idle: It tells whether the devices have finished all earlier dispatches.
        """
        if self._ready:
            return self._ready.pop(0), 0.0
        if not self._futures:
            groups = self._gatherer.groups(self._dispatches_from(step))
            self._futures = prefetch(self._gatherer.inputs, groups)
        future = next(self._futures)
        # No time is lost while the devices still work, so the clock starts only after that.
        while not (future.done() or devices_are_idle()):
            wait([future], _POLL_SECONDS)
        start_time = time.perf_counter()
        inputs, *self._ready = future.result()
        return inputs, time.perf_counter() - start_time

    def close(self) -> None:
        """Stops the threads, and drops what they have gathered ahead."""
        if self._futures:
            self._futures.close()
        self._futures = None
        self._ready = []
