"""Feeding a data set's batches to the compiled steps."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.chunks import array_from_chunks, row_chunks, row_numbers
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.examples import Split
from bst_jax.training import devices, feed, memory, tables
from bst_jax.training.feed import Inputs
from bst_jax.training.step import Dispatch, Outcome, Params, Scored, State, Steps

_SURELY_SMALL = 2**24  # numbers in a batch's tokens, or in its pairs of tokens


class CompiledSteps:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.init = jax.jit(steps.init)
        self.train = devices.on_each_device(steps.train_many, donate_first=True)
        self.score = devices.on_each_device(steps.score)


class Trainer:
    """The states and parameters that it takes and returns have a leading device axis."""

    def __init__(
        self,
        dataset: Dataset,
        compiled: CompiledSteps,
        seed: int,
        steps_per_dispatch: int,
        inherit: Callable[[State], State] | None = None,
    ) -> None:
        self._inherit = inherit
        self.dataset, self.steps, self.model = dataset, compiled.steps, compiled.steps.model
        self._compiled, self._seed = compiled, np.uint32(seed)
        self._steps_per_dispatch = steps_per_dispatch
        share = devices.host_share(dataset.stream.parts, dataset.stream.parts_key)
        # A CPU's short dispatches are padded, so that its step compiles once.
        room = 1 if devices.are_accelerators() else steps_per_dispatch
        self.gatherer = feed.Gatherer(dataset.stream, self.model.tables, share, room)
        self._sample = self.model.tables.fields_read(dataset.stream.batches(0, 1, slice(1))[0])

    @cached_property
    def state_shapes(self) -> State:
        return jax.eval_shape(self._compiled.init, self._seed, self._sample)

    def require_memory(self) -> None:
        """Refuses a step that cannot fit. On a CPU, the system would kill it without a word."""
        if devices.are_accelerators() or jax.process_count() > 1:
            return
        held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.state_shapes))
        memory.require(held, "The model with its optimizer")
        tokens = self._sample.mask.shape[1] + 1
        pairs = self.dataset.batch_size * tokens * max(tokens, self.model.tables.token_dim)
        if pairs > _SURELY_SMALL:
            planned = self._compile_training().memory_analysis()
            each = planned.argument_size_in_bytes + planned.temp_size_in_bytes
            memory.require(each * jax.device_count(), "A training step")

    def _compile_training(self) -> Any:
        """From shapes alone. `train` then finds the program in JAX's cache."""
        state = devices.stacked_shapes(self.state_shapes, self.split_arrays(self.state_shapes))
        inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((jax.device_count(), *x.shape), x.dtype),
            self.dispatch_shapes(jax.device_count()),
        )
        return self._compiled.train.lower(state, *inputs).compile()  # type: ignore[attr-defined]

    def dispatch_shapes(self, device_count: int) -> tuple:
        """Of what each of so many devices gets for a whole dispatch, beside its state."""
        stream, steps = self.dataset.stream, self._steps_per_dispatch
        batch, supervision = stream.batches(0, 1, slice(1))

        def share(x: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (steps, stream.parts // device_count * len(x), *x.shape[1:])
            return jax.ShapeDtypeStruct(shape, x.dtype)

        inputs = jax.tree.map(share, (feed.compact(self.model.tables, batch), supervision))
        return *inputs, self._dispatch(steps, 0)

    def split_arrays(self, tree: Any) -> Any:
        return tables.split_arrays(tree, self.steps.large_tables)

    def start(self) -> tuple[State, Params]:
        """The first state and its parameters. Meanwhile the steps compile, side by side."""
        _ = self.state_shapes  # Or both threads would trace it.
        with ThreadPoolExecutor(1) as pool:
            training = jax.process_count() == 1 and pool.submit(self._compile_training)
            params = copy_params(state := self.initial_state())
            if valid := self.dataset.splits.get("valid"):
                batch, _ = next(self._for_scoring(valid, row_numbers(next(row_chunks(len(valid))))))
                jax.block_until_ready(self._scored(params, self.model.tables.fields_read(batch)))
            if training:
                training.result()
        return state, params

    def initial_state(self) -> State:
        split = self.split_arrays(self.state_shapes)
        fresh = devices.stack(self._compiled.init, split, self._seed, self._sample)
        if not self._inherit:
            return fresh
        fresh = devices.to_host(fresh, split, self.state_shapes)  # It frees the devices too.
        return devices.from_host(self._inherit(fresh), split)

    def steps_at_once(self, wanted: int) -> int:
        """An accelerator's loops have a fixed length, so it takes a short stretch step by step.

        XLA would wait for the device at each turn of a loop whose length is an argument.
        """
        return 1 if devices.are_accelerators() and wanted < self._steps_per_dispatch else wanted

    def inputs(self, steps: range) -> Inputs:
        """For these steps of one epoch."""
        return self.gatherer.inputs([steps])[0]

    def train(self, state: State, inputs: Inputs, request: int = 0) -> tuple[State, Outcome]:
        """It returns before the devices have finished the steps."""
        dispatch = jax.tree.map(devices.for_each_device, self._dispatch(inputs.steps, request))
        return self._compiled.train(state, *inputs.arrays, dispatch)

    def _dispatch(self, steps: int, request: int) -> Dispatch:
        count = None if devices.are_accelerators() else np.int32(steps)
        return Dispatch(count, self._seed, np.int32(request))

    def score(self, params: Params, split: Split, at_top: bool = False) -> np.ndarray:
        """The logits of every example of a split, in order, with a column for each label.

        Each row is at its logged position, or else `at_top`.
        """
        logits_of = partial(
            self.inspect, params, split, keep=lambda scored: scored.logits_BN, at_top=at_top
        )
        return array_from_chunks(len(split), lambda part: logits_of(row_numbers(part)))

    def inspect(
        self,
        params: Params,
        split: Split,
        numbers: np.ndarray,
        keep: Callable = lambda x: x,
        change: Callable = lambda batch: batch,
        at_top: bool = False,
    ) -> Any:
        """What `keep` takes from the `Scored` of these examples, after a `change` of each batch."""
        done, pending = [], list[tuple[Any, np.ndarray]]()

        def fetch() -> None:
            scored, real = pending.pop(0)
            done.append(jax.tree.map(lambda x: devices.first_copy(x)[real], scored))

        for batch, real in self._for_scoring(split, numbers, at_top):
            scored = self._scored(params, change(self.model.tables.fields_read(batch)))
            pending.append((keep(scored), real))
            if len(pending) > 1:
                fetch()
        fetch()
        return jax.tree.map(lambda *parts: np.concatenate(parts), *done)

    def _for_scoring(
        self, split: Split, numbers: np.ndarray, at_top: bool = False
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        stream = self.dataset.stream.at_top() if at_top else self.dataset.stream
        return stream.for_scoring(split, numbers, devices.host_share(stream.scoring_parts))

    def _scored(self, params: Params, batch: Batch) -> Scored:
        count = jax.local_device_count()
        by_device = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
        return self._compiled.score(params, by_device)


# The next step takes over the state's buffers, so what is kept has to be a copy.
copy_params = devices.on_each_device(lambda state: jax.tree.map(jnp.copy, state.params()))
