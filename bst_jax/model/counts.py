"""From live counts to inputs of the MLP: logarithms, and the odds of a click."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import ITEM_COUNTS, USER_COUNTS, USER_COUNTS_SHAPE, WHOLE_SHARE, WINDOWS


class ItemCountInputs(nn.Module):
    """Of the columns of `ItemCounts`."""

    field = ITEM_COUNTS

    def __call__(self, counts_BF: jax.Array) -> jax.Array:
        cuts = 1 + (1 + len(WINDOWS)) * np.arange(3)
        rows_B1, clicks_BF, shares_BF, ages_BF = jnp.split(counts_BF.astype(jnp.float32), cuts, 1)
        rows_BF = jnp.minimum(rows_B1, np.array([np.inf, *WINDOWS], np.float32))
        odds_BF = jnp.log((clicks_BF + 0.5) / (rows_BF - clicks_BF + 2))
        # A click among few rows says less than one among many.
        shares_BF = shares_BF / WHOLE_SHARE
        lifts_BF = jnp.log((clicks_BF + 1) / (rows_BF * shares_BF + 1))
        crowds_BF = -jnp.log(jnp.where(shares_BF > 0, shares_BF, 1))
        parts = [_size(rows_B1), _size(clicks_BF), odds_BF / 2 + 0.5, lifts_BF, crowds_BF / 2]
        return jnp.concatenate([*parts, *_age(ages_BF)], 1)


class UserCountInputs(nn.Module):
    """Of the columns of `UserCounts`."""

    field = USER_COUNTS

    def __call__(self, counts_BF: jax.Array) -> jax.Array:
        by_kind = counts_BF.astype(jnp.float32).reshape(-1, *USER_COUNTS_SHAPE)
        events, age, with_item, item_age, back = (by_kind[..., column] for column in range(5))
        nearness = jnp.where(back > 0, 1 / jnp.maximum(back, 1), 0)
        parts = [_size(events), *_age(age), jnp.log1p(with_item), *_age(item_age)]
        return jnp.concatenate([*parts, _size(back), nearness], 1)


def _size(counts: jax.Array) -> jax.Array:
    return jnp.log1p(counts) / 3


def _age(ages: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Its logarithm, about 0 at an hour, and whether there is an event at all."""
    return jnp.where(ages > 0, jnp.log(jnp.maximum(ages, 1)) / 3 - 2.7, 0), jnp.minimum(ages, 1) / 2
