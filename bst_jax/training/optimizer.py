"""Adagrad and Adam, with an average of the weights. All of it acts row by row."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class Weights(NamedTuple):
    """Parameters, with all that training keeps for them."""

    value: Any
    moments: Any
    average: Any  # None without averaging

    def for_scoring(self) -> Any:
        return self.value if self.average is None else self.average


@dataclass(frozen=True)
class Optimizer:
    name: str
    learning_rate: float
    adagrad_accumulator: float
    table_l2: float = 0.0
    average_decay: float = 0.0

    def init(self, value: Any) -> Weights:
        return Weights(value, self._scaling().init(value), value if self.average_decay else None)

    def update(self, weights: Weights, gradient: Any, step: jax.Array) -> Weights:
        """w ← w − rate · scaled(g);  average ← d · average + (1 − d) · w.

        d = min(average_decay, (1 + step) / (10 + step)), so the first weights are soon forgotten.
        """
        scaled, moments = self._scaling().update(gradient, weights.moments)
        value = jax.tree.map(lambda w, s: w - self.learning_rate * s, weights.value, scaled)
        if weights.average is None:
            return Weights(value, moments, None)
        decay = jnp.minimum(self.average_decay, (1 + step) / (10 + step)).astype(jnp.float32)
        return Weights(value, moments, optax.incremental_update(value, weights.average, 1 - decay))

    def update_rows(self, rows: Weights, gradient: jax.Array, step: jax.Array) -> Weights:
        """`update` for rows of a table, which take L2."""
        if self.table_l2:
            gradient += self.table_l2 * rows.value
        return self.update(rows, gradient, step)

    def _scaling(self) -> optax.GradientTransformation:
        if self.name == "adam":
            return optax.scale_by_adam()
        # Optax's epsilon of 1e-7 would rival an accumulator of 0.1 / batch².
        return optax.scale_by_rss(self.adagrad_accumulator, eps=0.0)
