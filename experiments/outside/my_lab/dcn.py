"""This module is an example of a custom head: DCN-v2 (Wang et al., arXiv 2008.13535).

A head turns an example's concatenated features into logits. B is the batch, and F the features.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model import Dropout


class DCNv2(nn.Module):
    """`DCNv2` is the paper's parallel form, in which the cross layers and an MLP read the input.

    Cross layer l computes x_{l+1} = x_0 * (W_l x_l + b_l) + x_l.
    """

    # These fields are taken from `config.model`. `cross_layers` is set under `model.options`.
    config_keys = ("mlp_dims", "dropout_rate")

    outputs: int
    cross_layers: int = 2
    mlp_dims: tuple[int, ...] = (128, 64)
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x_BF: jax.Array, train: bool) -> jax.Array:
        """Returns the logits, of shape [B, outputs]."""
        crossed_BF = x_BF
        for layer in range(self.cross_layers):  # Each raises the polynomial's degree by one.
            linear = nn.Dense(x_BF.shape[-1], name=f"cross_{layer}")
            crossed_BF = x_BF * linear(crossed_BF) + crossed_BF

        deep_BF = x_BF
        for layer, width in enumerate(self.mlp_dims):
            deep_BF = nn.relu(nn.Dense(width, name=f"deep_{layer}")(deep_BF))
            deep_BF = Dropout(self.dropout_rate)(deep_BF, train)

        both_BF = jnp.concatenate([crossed_BF, deep_BF], -1)
        return nn.Dense(self.outputs, name="output")(both_BF)
