"""This module is an example of a custom block: SASRec's (Kang and McAuley, arXiv 1808.09781).

It replaces the block of the next-item model. The shapes' letters are B for the batch, Q for the
queries, P for the past events that they attend to, D for a token's width, H for the heads, and F
for the features of a head or of the hidden layer.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model import Dropout, Relations


class SASRecBlock(nn.Module):
    """A `SASRecBlock` applies attention and then a point-wise feed-forward network.

    Each of the two layers is used as x + Dropout(layer(LayerNorm(x))).
    """

    # These fields are taken from `config.model`. `expansion` is set under `model.options`.
    config_keys = ("num_heads", "dropout_rate")

    num_heads: int = 1
    dropout_rate: float = 0.2
    expansion: int = 1  # The paper's feed-forward layer is as wide as its tokens.

    @nn.compact
    def __call__(
        self, queries_BQD: jax.Array, events_BPD: jax.Array, relations: Relations, train: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the queries' new tokens, and their attention weights."""
        width = queries_BQD.shape[-1]
        if width % self.num_heads:
            raise ValueError(f"{self.num_heads} heads do not divide the width {width}.")
        head_shape = (self.num_heads, width // self.num_heads)

        # This is self-attention in the paper, so queries and events share one norm.
        norm = nn.LayerNorm(name="attention_norm")
        normed_BQD = norm(queries_BQD)
        normed_BPD = norm(events_BPD)
        q_BQHF = nn.DenseGeneral(head_shape, name="query")(normed_BQD)
        k_BPHF = nn.DenseGeneral(head_shape, name="key")(normed_BPD)
        v_BPHF = nn.DenseGeneral(head_shape, name="value")(normed_BPD)

        # The paper embeds positions in its tokens. These carry none, so distances bias the scores.
        bias_BHQP = None
        if relations.distances:
            slopes = nn.Dense(self.num_heads, use_bias=False, name="slopes")
            bias_BQPH = slopes(jnp.stack(relations.distances, -1))
            bias_BHQP = jnp.moveaxis(bias_BQPH, -1, 1)
        attention_BHQP = nn.dot_product_attention_weights(
            q_BQHF, k_BPHF, bias_BHQP, mask=relations.visible[:, None]
        )
        mixed_BQHF = jnp.einsum("bhqp,bphf->bqhf", attention_BHQP, v_BPHF)
        attended_BQD = nn.DenseGeneral(width, axis=(-2, -1), name="output")(mixed_BQHF)
        x_BQD = queries_BQD + Dropout(self.dropout_rate)(attended_BQD, train)

        hidden_BQF = nn.relu(nn.Dense(self.expansion * width)(nn.LayerNorm()(x_BQD)))
        x_BQD += Dropout(self.dropout_rate)(nn.Dense(width)(hidden_BQF), train)
        return x_BQD, attention_BHQP
