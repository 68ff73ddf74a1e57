"""From the `train` keys to Optax optimizers and their learning-rate schedules."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from bst_jax.build.imports import imported
from bst_jax.errors import UserError
from bst_jax.settings import TrainSettings
from bst_jax.training.optimizer import Optimizer, why_not_row_wise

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
            start = train.adagrad_accumulator
            # 0.1 suits a summed loss, and ours is a mean. Optax's epsilon would rival the result.
            start = 0.1 / batch_size**2 if start is None else start
            options = {"initial_accumulator_value": start, "eps": 0.0, **options}
        return _transform(train[key], f"train.{key}", _schedule(train, rate, last_step), options)

    network = transform("optimizer", train.learning_rate, train.optimizer_options)
    key = "table_optimizer" if train.table_optimizer else "optimizer"
    options = {**train[f"{key}_options"], **train.table_optimizer_options}
    tables = transform(key, train.table_learning_rate or train.learning_rate, options)
    needs_rows = train.table_update == "touched" or splits_tables
    if needs_rows and (reason := why_not_row_wise(tables)):
        raise UserError(
            f"train.{key}={train[key]} cannot update some rows of an embedding table alone: "
            f"{reason}. Set train.table_optimizer=adam, or set train.table_update=dense and, on "
            "several devices, raise train.large_table_rows so that no table is split."
        )
    decay = train.average_decay
    return Optimizer(network, 0.0, decay), Optimizer(tables, train.table_l2, decay)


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
