"""A numeric feature as one number, beside the embedding of its bucket."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import FIRST_CODE


class Quantile(nn.Module):
    """The feature's bucket, from −scale for the lowest to scale for the highest. A blank is 0.

    Embeddings do not know that buckets have an order, so they must learn a trend bucket by bucket.
    A log with few clicks is overfitted before they have learned it.
    """

    field: str  # `Network` passes the target's codes of this field.
    buckets: int
    scale: float

    def __call__(self, codes_B1: jax.Array) -> jax.Array:
        shares_B1 = (codes_B1 - FIRST_CODE).astype(jnp.float32) / (self.buckets - 1)
        return jnp.where(codes_B1 >= FIRST_CODE, self.scale * (2 * shares_B1 - 1), 0)
