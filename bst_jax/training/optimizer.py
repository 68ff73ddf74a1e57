"""The Optax optimizers of the `train` keys, with schedules, L2 and an average of the weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bst_jax.core.errors import UserError
from bst_jax.core.imports import imported
from bst_jax.settings import TrainSettings


class Weights(NamedTuple):
    """Parameters and their training state. The field names are keys in checkpoints."""

    value: Any
    moments: Any  # the optimizer's state
    average: Any  # None without averaging

    def for_scoring(self) -> Any:
        return self.value if self.average is None else self.average


@dataclass(frozen=True)
class Optimizer:
    transform: optax.GradientTransformation
    l2: float = 0.0
    average_decay: float = 0.0
    shrinkage: optax.Schedule | None = None  # the rate times the weight decay, as in AdamW

    def init(self, value: Any) -> Weights:
        return Weights(value, self.transform.init(value), value if self.average_decay else None)

    def update(self, weights: Weights, gradient: Any, step: jax.Array) -> Weights:
        """w ← w + transform(g + l2 · w) − shrinkage · w;  average ← d · average + (1 − d) · w.

        d = min(average_decay, (1 + step) / (10 + step)), so the first weights are soon forgotten.
        """
        if self.l2:
            gradient = jax.tree.map(lambda g, w: g + self.l2 * w, gradient, weights.value)
        updates, moments = self.transform.update(gradient, weights.moments, weights.value)
        if self.shrinkage:
            updates = optax.tree.add_scale(updates, -self.shrinkage(step), weights.value)
        value = optax.apply_updates(weights.value, updates)
        if weights.average is None:
            return Weights(value, moments, None)
        decay = jnp.minimum(self.average_decay, (1 + step) / (10 + step)).astype(jnp.float32)
        return Weights(value, moments, optax.incremental_update(value, weights.average, 1 - decay))


def why_not_row_wise(transform: optax.GradientTransformation) -> str:
    """Why a few rows of a table cannot be updated apart from the rest; empty if they can.

    It tries a few steps on a small table and on two of its rows, which must move alike.
    """
    table, *gradients = np.random.default_rng(0).normal(size=(9, 5, 3)).astype(np.float32)
    state = jax.eval_shape(transform.init, table)
    if any(array.shape not in ((), table.shape) for array in jax.tree.leaves(state)):
        return "its state is not kept row by row"

    @jax.jit
    def last_update(value: jax.Array, gradients: jax.Array) -> jax.Array:
        def step(state: Any, gradient: jax.Array) -> tuple:
            return transform.update(gradient, state, value)[::-1]

        return jax.lax.scan(step, transform.init(value), gradients)[1][-1]

    whole, part = (last_update(table[:n], np.stack(gradients)[:, :n]) for n in (5, 2))
    if not np.allclose(np.asarray(whole)[:2], part, rtol=1e-3, atol=0):
        return "a row's update depends on the table's other rows"
    return ""


# Each takes the peak learning rate and the number of steps that follow the warm-up.
SCHEDULES: dict[str, Callable[[float, int], optax.Schedule]] = {
    "constant": lambda rate, steps: optax.constant_schedule(rate),
    "cosine": optax.cosine_decay_schedule,
    "linear": lambda rate, steps: optax.linear_schedule(rate, 0.0, steps),
}


def build_optimizers(
    train: TrainSettings, batch_size: int, last_step: int, splits_tables: bool
) -> tuple[Optimizer, Optimizer]:
    """The optimizers of the network and of the embedding tables."""

    def transform(
        key: str, rate: float, options: Mapping[str, Any]
    ) -> optax.GradientTransformation:
        if train[key] == "adagrad":
            # 0.1 suits a summed loss, and ours is a mean. Optax's epsilon would rival the result.
            options = {"initial_accumulator_value": 0.1 / batch_size**2, "eps": 0.0, **options}
        return _transform(train[key], f"train.{key}", _schedule(train, rate, last_step), options)

    network = transform("optimizer", train.learning_rate, train.optimizer_options)
    key = "table_optimizer" if train.table_optimizer else "optimizer"
    options = {**train[f"{key}_options"], **train.table_optimizer_options}
    table_rate = train.table_learning_rate or train.learning_rate
    tables = transform(key, table_rate, options)
    needs_rows = train.table_update == "touched" or splits_tables
    if needs_rows and (reason := why_not_row_wise(tables)):
        raise UserError(
            f"train.{key}={train[key]} cannot update some rows of an embedding table alone: "
            f"{reason}. Set train.table_optimizer=adam, or set train.table_update=dense and, on "
            "several devices, raise train.large_table_rows so that no table is split."
        )

    def optimizer(own: optax.GradientTransformation, l2: float, rate: float) -> Optimizer:
        shrinkage = _schedule(train, rate * train.weight_decay, last_step)
        by_step = shrinkage if callable(shrinkage) else optax.constant_schedule(shrinkage)
        return Optimizer(own, l2, train.average_decay, by_step if train.weight_decay else None)

    return optimizer(network, 0.0, train.learning_rate), optimizer(
        tables, train.table_l2, table_rate
    )


def _schedule(train: TrainSettings, rate: float, last_step: int) -> optax.ScalarOrSchedule:
    if train.schedule == "constant" and not train.warmup_steps:
        return rate  # A schedule would add its own step count to the checkpoints.
    if train.schedule not in SCHEDULES and ":" not in train.schedule:
        raise UserError(
            f"train.schedule cannot be {train.schedule!r}. Use one of: {', '.join(SCHEDULES)}; or "
            "module:function."
        )
    make = SCHEDULES.get(train.schedule) or imported(train.schedule, "train.schedule")
    decay = make(rate, max(last_step - train.warmup_steps, 1))
    if not train.warmup_steps:
        return decay
    warmup = optax.linear_schedule(0.0, rate, train.warmup_steps)
    return optax.join_schedules([warmup, decay], [train.warmup_steps])


def _transform(
    name: str, key: str, rate: optax.ScalarOrSchedule, options: Mapping[str, Any]
) -> optax.GradientTransformation:
    make = imported(name, key) if ":" in name else getattr(optax, name, None)
    if make is None:
        raise UserError(
            f"{key} cannot be {name!r}. Use the name of an Optax optimizer, such as adam, adamw or "
            "adagrad, or module:function."
        )
    try:
        transform, weights = make(learning_rate=rate, **options), np.ones((2, 2), np.float32)
        jax.eval_shape(lambda w: transform.update(w, transform.init(w), w), weights)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{key}={name} cannot be used with the options {dict(options)}: {error}. An optimizer "
            "must take `learning_rate`, and its update may need only gradients and parameters."
        ) from None
    return transform
