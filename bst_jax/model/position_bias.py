"""This module accounts for position bias: users click less on what is shown lower in a list.

The network's logit z stands for an item's *appeal*, which is how much the user wants it. A
position's *attention* is the chance that the user looks at it, relative to the top. It has nothing
to do with the Transformer's attention. The modules here turn the appeal into the logit of a click
at the position where the item was shown. N is the number of labels.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import (
    DISPLAY_POSITION,
    FIRST_CODE,
    LATEST_CLICK_POSITION,
    USER_COUNTS,
    Batch,
)
from bst_jax.core.count_columns import UserCountColumn, user_count_table
from bst_jax.model.counts import UserCountInputs

VISIT_SECONDS = 3600  # An item that the user met within this time is part of the same visit.
_MIN_PROBABILITY = 1e-30  # It stands for 0, whose logarithm would give no gradient.
_NEAR_STEPS = np.arange(-1, 4)  # These distances from the latest click are one-hot inputs.


class PositionDiscount(nn.Module):
    """This gives the term that a position adds to z, so that P(click) = attention[position] · σ(z).

    That is PAL's model (Guo et al., RecSys 2019), but the attention is estimated beforehand and
    stays fixed. If it were trained with the rest, it would absorb part of the items' appeal, since
    the ranker that made the log put better items higher. The term is 0 at the top, so z is the
    appeal.
    """

    attention: tuple[float, ...]  # in each bucket of positions, from the top
    exempt_labels: tuple[str, ...] = ()  # These labels' logits are not discounted.

    @nn.compact
    def __call__(self, appeal_BN: jax.Array, batch: Batch) -> jax.Array:
        """Returns the terms [B, N] to add to the logits."""
        buckets_B1 = jnp.maximum(batch.target[DISPLAY_POSITION] - FIRST_CODE, 0)
        noticed_B1 = jnp.asarray(np.minimum(self.attention, 1), jnp.float32)[buckets_B1]
        missed_B1 = jnp.maximum(1 - noticed_B1, _MIN_PROBABILITY)
        # With the attention a, logit(a · σ(z)) = z + log a − softplus(z + log(1 − a)).
        terms_BN = jnp.log(noticed_B1) - jax.nn.softplus(appeal_BN + jnp.log(missed_B1))
        if LATEST_CLICK_POSITION in batch.target:
            terms_BN += Revisits(name="revisits")(buckets_B1, batch)
        return terms_BN


class Revisits(nn.Module):
    """This is a learned correction of the discount, for an item that the user saw in this visit.

    Such an item is mostly part of a list that the user has come back to. They do not scan it from
    the top again, but go on below their latest click, or straight to an item that they remember.
    Other items, and all rows at the top, get no correction.
    """

    width: int = 32

    @nn.compact
    def __call__(self, buckets_B1: jax.Array, batch: Batch) -> jax.Array:
        """Returns the correction [B, 1] of targets that were shown in these buckets."""
        user_counts = batch.target[USER_COUNTS]
        click_bucket_B1 = batch.target[LATEST_CLICK_POSITION] - FIRST_CODE
        has_click_B1 = click_bucket_B1 >= 0
        steps_below_click_B1 = (buckets_B1 - click_bucket_B1).astype(jnp.float32)
        relative_to_click = [
            steps_below_click_B1 == _NEAR_STEPS,
            steps_below_click_B1 > 0,
            jnp.log1p(jnp.abs(steps_below_click_B1)),
        ]

        inputs = [jnp.log1p(buckets_B1.astype(jnp.float32))]
        for columns in relative_to_click:
            inputs.append(jnp.where(has_click_B1, columns.astype(jnp.float32), 0))
        inputs.append(UserCountInputs()(user_counts))
        hidden_BF = nn.leaky_relu(nn.Dense(self.width, name="hidden")(jnp.concatenate(inputs, 1)))
        correction_B1 = nn.Dense(1, kernel_init=nn.initializers.zeros, name="output")(hidden_BF)

        item_ages_BK = user_count_table(user_counts)[..., UserCountColumn.AGE_WITH_ITEM]
        is_in_visit_BK = (item_ages_BK > 0) & (item_ages_BK <= VISIT_SECONDS)
        is_revisit_B1 = is_in_visit_BK.any(1)[:, None]
        return jnp.where(is_revisit_B1 & (buckets_B1 > 0), correction_B1, 0)
