"""BST's encoder: Transformer blocks over the history and the target."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.attention import SelfAttention, with_target
from bst_jax.model.embedding import masked_mean
from bst_jax.model.layers import Dropout
from bst_jax.model.spec import ModelSpec


class Block(nn.Module):
    """A post-norm block.

    S′ = LayerNorm(S + Dropout(MultiHead(S)))
    F  = LayerNorm(S′ + Dropout(LeakyReLU(S′W₁ + b₁)W₂ + b₂))
    """

    spec: ModelSpec

    def setup(self) -> None:
        spec = self.spec
        self.attention = SelfAttention(spec.token_dim, spec.num_heads)
        self.attention_norm = nn.LayerNorm(dtype=spec.dtype)
        self.ffn_in = nn.Dense(spec.ffn_dim or spec.token_dim, dtype=spec.dtype)
        self.ffn_out = nn.Dense(spec.token_dim, dtype=spec.dtype)
        self.ffn_norm = nn.LayerNorm(dtype=spec.dtype)
        self.dropout = Dropout(spec.dropout_rate)

    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        return self._after_attention(tokens_BTD, self.attention(tokens_BTD, mask_BT), train)

    def target_only(
        self, history_BLD: jax.Array, target_BD: jax.Array, mask_BL: jax.Array, train: bool
    ) -> jax.Array:
        """The target's row of `__call__`."""
        attended_BD = self.attention.target_only(history_BLD, target_BD, mask_BL)
        return self._after_attention(target_BD, attended_BD, train)

    def _after_attention(self, x: jax.Array, attended: jax.Array, train: bool) -> jax.Array:
        x = self.attention_norm(x + self.dropout(attended, train))
        transformed = self.ffn_out(nn.leaky_relu(self.ffn_in(x)))
        return self.ffn_norm(x + self.dropout(transformed, train))


class Transformer(nn.Module):
    spec: ModelSpec

    @nn.compact
    def __call__(
        self, history_BLD: jax.Array, target_BD: jax.Array, mask_BL: jax.Array, train: bool
    ) -> jax.Array:
        blocks = [Block(self.spec, name=f"block_{i}") for i in range(self.spec.num_blocks)]
        # The target read-out uses one row of the last block, so only that row is computed.
        last = blocks.pop() if self.spec.readout == "target" else None
        if last and not blocks:
            return last.target_only(history_BLD, target_BD, mask_BL, train)

        history_BLD = jnp.broadcast_to(history_BLD, (len(target_BD), *history_BLD.shape[1:]))
        tokens_BTD = jnp.concatenate([history_BLD, target_BD[:, None]], 1)
        mask_BT = with_target(mask_BL)
        for block in blocks:
            tokens_BTD = block(tokens_BTD, mask_BT, train)

        if last:
            return last.target_only(tokens_BTD[:, :-1], tokens_BTD[:, -1], mask_BL, train)
        if self.spec.readout == "mean":
            return masked_mean(tokens_BTD, mask_BT)
        return jnp.where(mask_BT[..., None], tokens_BTD, 0).reshape(len(tokens_BTD), -1)
