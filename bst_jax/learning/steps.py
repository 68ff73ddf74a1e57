"""These are the compiled functions with which one model goes on learning, on all devices.

The learning step is `TrainingStep.train` with the optimizers of `optimizer.py`. It has no dropout,
since each example comes only once. The learning rate and the number of examples are arguments, so
that neither needs a new compilation.

States and parameters are *stacked*: each array has a leading axis of devices, and a large table is
split over them (see `training/devices.py`).
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bst_jax.core.batch import Batch
from bst_jax.families.family import Family
from bst_jax.learning.optimizer import network_optimizer, table_optimizer
from bst_jax.model.base import Model
from bst_jax.training import tables
from bst_jax.training.compilation import build_or_reuse
from bst_jax.training.devices import AXIS, for_each_device
from bst_jax.training.feed import expand
from bst_jax.training.optimizer import Optimizer
from bst_jax.training.scoring_step import score_step
from bst_jax.training.state import Params, State
from bst_jax.training.step import TrainingStep

# No ordinary step comes near this. Without it, one absurd weight in a log would swell the
# optimizers' squared gradients, and the model would hardly move afterwards.
_MAX_GRADIENT_NORM = 100.0


class StepSize(NamedTuple):
    """A `StepSize` holds the numbers that decide how far one step moves the weights."""

    rate: Any  # the learning rate
    examples: Any  # the number of distinct examples in the step
    share: Any  # that number over the size of a full batch


class LearningSteps:
    """`LearningSteps` holds a model's compiled functions. They take stacked arrays.

    Attributes:
        loss: It takes parameters, a `compact` batch and its supervision, and returns the loss.
        logits: It takes parameters and a batch, and returns the logits of all devices' rows.
    """

    def __init__(self, family: Family, model: Model) -> None:
        self.model = model
        self.large_tables = tables.large_tables(model.tables, family.train.large_table_rows)
        self._objective = family.objective(model)
        self._clip_norm = family.train.clip_norm or _MAX_GRADIENT_NORM
        self._compiling: Future | None = None
        self._pmapped_learn: Any = jax.pmap(self._learn, AXIS, donate_argnums=(0,))
        self.loss = jax.pmap(self._loss, AXIS)
        self.logits = jax.pmap(self._logits, AXIS)

    def learn(
        self, state: State, batch: Batch, supervision: Any, size: StepSize
    ) -> tuple[State, jax.Array]:
        """Takes a step on a `compact` batch, and returns the next state and the loss before it.

        The given state is overwritten, and must not be used again.
        """
        if self._compiling:
            self._compiling.result()
        return self._pmapped_learn(state, batch, supervision, _stacked(size))

    def start_compiling(self, state: State, make_inputs: Callable[[], tuple | None]) -> None:
        """Compiles `learn` in a second thread, while this one compiles `loss` and `logits`.

        Args:
            state: A state, which stays as it is.
            make_inputs: It returns any batch with its supervision, or None if it has none.
        """
        if self._compiling or jax.process_count() > 1:  # Hosts must compile in the same order.
            return
        if inputs := make_inputs():
            arguments = (state, *inputs, _stacked(StepSize(0, 0, 0)))
            pool = ThreadPoolExecutor(1)
            self._compiling = pool.submit(lambda: self._pmapped_learn.lower(*arguments).compile())
            pool.shutdown(wait=False)

    def split_arrays(self, tree: Any) -> Any:
        """Returns, for each array of a state or of parameters, whether the devices split it."""
        return tables.split_arrays(tree, self.large_tables)

    def _learn(
        self, state: State, batch: Batch, supervision: Any, size: StepSize
    ) -> tuple[State, jax.Array]:
        step = TrainingStep(
            model=self.model,
            objective=self._objective,
            optimizer=Optimizer(network_optimizer(*size)),
            table_optimizer=Optimizer(table_optimizer(*size)),
            clip_norm=self._clip_norm,
            # Small tables need no sparse update, since a gradient of 0 moves no row.
            touched_tables=self.large_tables,
            large_tables=self.large_tables,
            has_dropout=False,
        )
        state, metrics = step.train(state, expand(batch), supervision, seed=jnp.uint32(0))
        return state, metrics["loss"]

    def _loss(self, params: Params, batch: Batch, supervision: Any) -> jax.Array:
        batch = expand(batch)
        ids = self.model.tables.ids(batch)
        embeddings = tables.look_up(params["tables"], ids, self.large_tables)
        outputs: Any = self.model.network().apply({"params": params["network"]}, embeddings, batch)
        return lax.pmean(self._objective(outputs, supervision), AXIS)

    def _logits(self, params: Params, batch: Batch) -> jax.Array:
        return score_step(self.model, self.large_tables, params, batch).logits_BN


def _stacked(size: StepSize) -> StepSize:
    return StepSize(*(for_each_device(np.float32(number)) for number in size))


def learning_steps(family: Family, model: Model) -> LearningSteps:
    """Returns a model's compiled functions. A sweep's trials share them."""
    train = family.train
    key = (
        "learning",
        family.compilation_key(model),
        repr(family.config.model.options.to_dict()),
        (train.loss, train.request_weight, train.label_weights),
        (train.clip_norm, train.large_table_rows),
    )
    return build_or_reuse(key, partial(LearningSteps, family, model), may_clear=False)
