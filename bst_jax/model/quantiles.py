"""This module gives the MLP a numeric feature as one number, beside its bucket's embedding."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import FIRST_CODE


class Quantile(nn.Module):
    """This maps the buckets of a feature to evenly spaced numbers, from −scale to scale.

    With 5 buckets and a scale of 1, they are −1, −0.5, 0, 0.5 and 1. A missing value gives 0.

    Embeddings do not know that buckets have an order, so they must learn a trend bucket by bucket.
    A log with few clicks is overfitted before they have learned it.
    """

    field: str  # The network passes it the target's codes of this field.
    buckets: int
    scale: float

    def __call__(self, codes_B1: jax.Array) -> jax.Array:
        quantile_B1 = (codes_B1 - FIRST_CODE).astype(jnp.float32) / (self.buckets - 1)
        has_value_B1 = codes_B1 >= FIRST_CODE
        return jnp.where(has_value_B1, self.scale * (2 * quantile_B1 - 1), 0)
