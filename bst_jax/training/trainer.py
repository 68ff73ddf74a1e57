"""Feeding the compiled steps from the store."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from bst_jax.data.batches import Batcher
from bst_jax.data.examples import Split
from bst_jax.data.store import EventStore
from bst_jax.data.stream import TrainingStream
from bst_jax.model.click_model import fields_read
from bst_jax.training import devices
from bst_jax.training.setup import batch_size_for, make_steps
from bst_jax.training.step import Order, Outcome, Params, Scored, State, Steps

SCORING_BATCHES = 2  # Training batches' worth of rows in one scoring call.


@lru_cache(maxsize=4)
def _compiled(steps: Steps) -> tuple[Any, Any]:
    """Cached, so that runs in one process which differ only in their seed compile once."""
    train = devices.on_each_device(steps.train_many, donate_first=True)
    return train, devices.on_each_device(steps.score)


class Trainer:
    """States and parameters that pass through here are stacked by device."""

    def __init__(self, config: ConfigDict, store: EventStore) -> None:
        train = config.train
        self.splits = {n: Split(store, n, config.data.num_negatives) for n in store.facts["splits"]}
        self.batcher = Batcher(store, config.data)
        batch_size = batch_size_for(train, len(self.splits["train"]))
        self.stream = TrainingStream(
            self.splits["train"], self.batcher, batch_size, train.id_dropout_rate, config.seed
        )
        self.steps = make_steps(config, self.batcher, batch_size)
        self.steps_per_dispatch: int = train.steps_per_dispatch
        self._share = devices.host_share(batch_size)
        self._train, self._score = _compiled(self.steps)
        self._seed = np.uint32(config.seed)
        self._sample = self.stream.batches(0, 1, slice(1))[0]

    def state_shapes(self) -> State:
        return jax.eval_shape(self.steps.init, self._seed, self._sample)

    def split_arrays(self, tree: Any) -> Any:
        """For each array of a state or of parameters: is it split by rows?"""

        def is_split(path: tuple, array: Any) -> bool:
            names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
            table = names[names.index("tables") + 1] if "tables" in names else None
            return table in self.steps.large_tables and array.ndim > 1

        return jax.tree.map_with_path(is_split, tree)

    def initial_state(self) -> State:
        split = self.split_arrays(self.state_shapes())
        return devices.stack(self.steps.init, split, self._seed, self._sample)

    def train(self, state: State, step: int, count: int, wish: int = 0) -> tuple[State, Outcome]:
        """Starts `count` steps of one epoch and returns at once, with their outcome to come."""

        def by_device(array: np.ndarray) -> np.ndarray:
            array = array.reshape(count, jax.local_device_count(), -1, *array.shape[1:])
            if count < self.steps_per_dispatch:  # One shape, so one compilation.
                array = array.take(np.arange(self.steps_per_dispatch), axis=0, mode="clip")
            return array.swapaxes(0, 1)

        batches, labels = self.stream.batches(step, count, self._share)
        inputs = jax.tree.map(by_device, (fields_read(self.steps.spec, batches), labels))
        order = Order(np.int32(count), self._seed, np.int32(wish))
        return self._train(state, *inputs, jax.tree.map(devices.for_each_device, order))

    def score(self, params: Params, split: Split) -> np.ndarray:
        """The logit of every example of a split, in order."""
        return self._scored(params, split, np.arange(len(split)), lambda scored: scored.logits_B)

    def inspect(self, params: Params, split: Split, numbers: np.ndarray) -> Scored:
        """The logits of these examples of a split, and what the model computed on the way."""
        return self._scored(params, split, numbers, lambda scored: scored)

    def _scored(
        self, params: Params, split: Split, numbers: np.ndarray, keep: Callable[[Scored], Any]
    ) -> Any:
        size = SCORING_BATCHES * self.stream.batch_size
        places = np.arange(size)[devices.host_share(size)]
        done, pending = [], []
        for start in range(0, len(numbers), size):
            # The last row fills up a short batch.
            batch = self.batcher.gather(split.take(numbers.take(start + places, mode="clip")))
            batch = jax.tree.map(
                lambda x: x.reshape(jax.local_device_count(), -1, x.shape[1]),
                fields_read(self.steps.spec, batch),
            )
            pending.append(keep(self._score(params, batch)))
            if len(pending) > 1:
                done.append(jax.tree.map(devices.first_copy, pending.pop(0)))
        done.append(jax.tree.map(devices.first_copy, pending[0]))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(numbers)], *done)


# The next step takes over the state's buffers, so what is kept has to be a copy.
copy_params = devices.on_each_device(lambda state: jax.tree.map(jnp.copy, state.params()))
