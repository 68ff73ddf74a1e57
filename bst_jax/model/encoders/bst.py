"""BST's encoder: Transformer blocks over the history and the target."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.attention import SelfAttention
from bst_jax.model.embedding import masked_mean
from bst_jax.model.layers import Dropout
from bst_jax.model.spec import ModelSpec


class Block(nn.Module):
    """A post-norm block.

    S′ = LayerNorm(S + Dropout(MultiHead(S)))
    F  = LayerNorm(S′ + Dropout(LeakyReLU(S′W₁ + b₁)W₂ + b₂))
    """

    spec: ModelSpec
    input_size: float = 1.0

    def setup(self) -> None:
        spec = self.spec
        self.attention = SelfAttention(
            spec.token_dim, spec.num_heads, 1 / self.input_size, spec.qk_norm, spec.even_attention
        )
        self.attention_norm = nn.LayerNorm(dtype=spec.dtype)
        self.ffn_in = nn.Dense(spec.ffn_dim or spec.token_dim, dtype=spec.dtype)
        self.ffn_out = nn.Dense(spec.token_dim, dtype=spec.dtype)
        self.ffn_norm = nn.LayerNorm(dtype=spec.dtype)
        self.dropout = Dropout(spec.dropout_rate)

    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        attended = self.attention(tokens_BTD, mask_BT)
        # As plain matrices, the gradients of the dense layers need no transposed copies.
        rows = [x.reshape(-1, x.shape[-1]) for x in (tokens_BTD, attended)]
        return self._after_attention(rows[0], rows[1], train).reshape(tokens_BTD.shape)

    def target_only(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        """The target's row of `__call__`."""
        attended_BD = self.attention.target_only(tokens_BTD, mask_BT)
        return self._after_attention(tokens_BTD[:, -1], attended_BD, train)

    def shared_history(
        self, history_LD: jax.Array, target_BD: jax.Array, mask_T: jax.Array
    ) -> jax.Array:
        attended_BD = self.attention.shared_history(history_LD, target_BD, mask_T)
        return self._after_attention(target_BD, attended_BD, train=False)

    def _after_attention(self, x: jax.Array, attended: jax.Array, train: bool) -> jax.Array:
        x = self.attention_norm(x + self.dropout(attended, train))
        transformed = self.ffn_out(nn.leaky_relu(self.ffn_in(x)))
        return self.ffn_norm(x + self.dropout(transformed, train))


class Encoder(nn.Module):
    """Embeddings are small and LayerNorm's output has size 1, so the encoder converts both ways.

    The first block's Q and K read the tokens divided by `encoder_scale`, or the scores would stay
    near 0. The output is multiplied by it, or it would drown the MLP's other inputs.
    """

    spec: ModelSpec

    def setup(self) -> None:
        sizes = [self.spec.encoder_scale] + [1.0] * (self.spec.num_blocks - 1)
        self.block = [Block(self.spec, size) for size in sizes]

    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        return self.spec.encoder_scale * self._read_out(tokens_BTD, mask_BT, train)

    def _read_out(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> jax.Array:
        *earlier, last = self.block
        for block in earlier:
            tokens_BTD = block(tokens_BTD, mask_BT, train)
        if self.spec.readout == "target":
            return last.target_only(tokens_BTD, mask_BT, train)
        tokens_BTD = last(tokens_BTD, mask_BT, train)
        if self.spec.readout == "mean":
            return masked_mean(tokens_BTD, mask_BT)
        return jnp.where(mask_BT[..., None], tokens_BTD, 0).reshape(tokens_BTD.shape[0], -1)

    @property
    def can_share_history(self) -> bool:
        """Otherwise the past tokens' outputs are needed, and they depend on the target."""
        return self.spec.num_blocks == 1 and self.spec.readout == "target"

    def shared_history(
        self, history_LD: jax.Array, target_BD: jax.Array, mask_T: jax.Array
    ) -> jax.Array:
        """`__call__` for many targets of one history."""
        return self.spec.encoder_scale * self.block[0].shared_history(history_LD, target_BD, mask_T)
