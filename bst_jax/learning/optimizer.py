"""These optimizers move trained weights only as far as a round's examples warrant.

A training step has a full batch, but a round may have ten examples. Adam would take as long a step
for those ten. So both optimizers here work on G, the gradient *summed* over the step's examples,
which is small where the examples are few or disagree. `share` is the step's examples over those of
a full batch.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

# These constants were chosen on the validation rows of two news logs, Globo and EB-NeRD.
# At a rate factor of 1, the first two times `train.learning_rate` are the optimizers' rates.
NETWORK_RATE = 0.25
TABLE_RATE = 8.0

_NETWORK_DECAY = 0.99  # of the squared gradients, for each full batch
_EPSILON = 1e-3
_TABLE_DECAY = 0.95  # of a row's squared gradients, for each full batch that looks the row up
_PRIOR_SQUARES = 0.02  # This damps a row's first steps, as Adagrad's first accumulator does.
_SQUARES_PER_EXAMPLE = 0.007  # A row's first accumulator, for each training example that read it


class NetworkMoments(NamedTuple):
    """This is the state of `network_optimizer`."""

    squares: Any  # the moving average of G², for each parameter
    weight: jax.Array  # the c of `network_optimizer`, which undoes that average's start at 0

    @classmethod
    def first(cls, params: Any) -> "NetworkMoments":
        """Returns the state before the first round."""
        return cls(jax.tree.map(jnp.zeros_like, params), jnp.float32(0))


class TableMoments(NamedTuple):
    """This is the state of `table_optimizer` for one table."""

    squares: jax.Array  # the decayed sum of G² for each number of the table; ∞ keeps a row fixed
    scale: jax.Array  # the factor by which the model multiplies the table's embeddings

    @classmethod
    def first(cls, table: jax.Array, examples_by_row: jax.Array, scale: float) -> "TableMoments":
        """Returns the state before the first round. A row that training saw often starts slowly."""
        squares = _SQUARES_PER_EXAMPLE * examples_by_row
        return cls(jnp.broadcast_to(squares[:, None], table.shape), jnp.float32(scale))


def network_optimizer(
    rate: jax.Array, examples: jax.Array, share: jax.Array
) -> optax.GradientTransformation:
    """Returns RMSProp for a step of this many examples. Its moves grow with their number.

        v ← d · v + (1 − β) · G²,  where d = β^share
        c ← d · c + (1 − d)
        w ← w − NETWORK_RATE · rate · G / (√(v / c) + ε)

    G² grows with the number of examples, as 1 − d does. So v / c estimates the G² of a full batch.
    Ten steps of a tenth of a batch move the weights about as far as one full step.
    """

    def update(gradient: Any, moments: Any, params: Any = None) -> tuple[Any, NetworkMoments]:
        summed = optax.tree.scale(examples, gradient)
        decay = _NETWORK_DECAY**share
        weight = decay * moments.weight + (1 - decay)
        squares = jax.tree.map(
            lambda v, g: decay * v + (1 - _NETWORK_DECAY) * g**2, moments.squares, summed
        )
        moves = jax.tree.map(
            lambda v, g: -NETWORK_RATE * rate * g / (jnp.sqrt(v / weight) + _EPSILON),
            squares,
            summed,
        )
        return moves, NetworkMoments(squares, weight)

    return optax.GradientTransformation(NetworkMoments.first, update)


def table_optimizer(
    rate: jax.Array, examples: jax.Array, share: jax.Array
) -> optax.GradientTransformation:
    """Returns Adagrad for a step of this many examples, with an accumulator that forgets.

        v ← β^share · v + G²
        w ← w − TABLE_RATE · rate · G / √(prior + v)

    A new item's row learns quickly and then settles. Forgetting keeps it able to follow a change of
    taste. Here w is the embedding as the model reads it, which is the table's row times its scale.
    """

    def update(gradient: Any, moments: Any, params: Any = None) -> tuple[Any, TableMoments]:
        summed = examples * gradient / moments.scale
        decay = jnp.where(summed == 0, 1, _TABLE_DECAY**share)
        squares = decay * moments.squares + summed**2
        move = -TABLE_RATE * rate * summed * jax.lax.rsqrt(_PRIOR_SQUARES + squares)
        return move / moments.scale, moments._replace(squares=squares)

    def init(table: Any) -> TableMoments:
        return TableMoments.first(table, jnp.zeros(len(table)), scale=1.0)

    return optax.GradientTransformation(init, update)
