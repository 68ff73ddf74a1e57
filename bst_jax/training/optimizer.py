"""An Optax optimizer, with L2 and an exponential moving average of the weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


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

    def init(self, value: Any) -> Weights:
        return Weights(value, self.transform.init(value), value if self.average_decay else None)

    def update(self, weights: Weights, gradient: Any, step: jax.Array) -> Weights:
        """w ← w + transform(g + l2 · w);  average ← d · average + (1 − d) · w.

        d = min(average_decay, (1 + step) / (10 + step)), so the first weights are soon forgotten.
        """
        if self.l2:
            gradient = jax.tree.map(lambda g, w: g + self.l2 * w, gradient, weights.value)
        updates, moments = self.transform.update(gradient, weights.moments, weights.value)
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
