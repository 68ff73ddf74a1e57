"""BST's encoder: Transformer blocks over the history and the target."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.attention import Attended, SelfAttention
from bst_jax.model.embedding import masked_mean
from bst_jax.model.interfaces import Encoded, Relations, Tokens
from bst_jax.model.layers import Dropout
from bst_jax.model.own_parts import call_block


class Block(nn.Module):
    """The paper's post-norm block. The last three fields are those of `SelfAttention`.

    S′ = LayerNorm(S + Dropout(MultiHead(S)))
    F  = LayerNorm(S′ + Dropout(LeakyReLU(S′W₁ + b₁)W₂ + b₂))
    """

    width: int
    num_heads: int
    ffn_dim: int
    dropout_rate: float = 0.0
    qk_gain: float = 1.0
    qk_norm: bool = False
    even: bool = False

    def setup(self) -> None:
        self.attention = SelfAttention(
            self.width, self.num_heads, self.qk_gain, self.qk_norm, self.even
        )

    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool = False) -> Attended:
        """Returns the output_BTD of every token, and the target's attention_BHT."""
        attended, attention_BHT = self.attention(tokens_BTD, mask_BT)
        # As plain matrices, the gradients of the dense layers need no transposed copies.
        x, attended = (array.reshape(-1, self.width) for array in (tokens_BTD, attended))
        return self._after_attention(x, attended, train).reshape(tokens_BTD.shape), attention_BHT

    def target_only(self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool) -> Attended:
        """The target's row of `__call__`."""
        attended_BD, attention_BHT = self.attention.target_only(tokens_BTD, mask_BT)
        return self._after_attention(tokens_BTD[:, -1], attended_BD, train), attention_BHT

    def shared_history(
        self, history_LD: jax.Array, target_BD: jax.Array, mask_T: jax.Array
    ) -> jax.Array:
        """The output of `target_only` for many targets of one history."""
        attended_BD = self.attention.shared_history(history_LD, target_BD, mask_T)
        return self._after_attention(target_BD, attended_BD, train=False)

    @nn.compact
    def _after_attention(self, x: jax.Array, attended: jax.Array, train: bool) -> jax.Array:
        dropout, dtype = Dropout(self.dropout_rate, name="dropout"), x.dtype
        x = nn.LayerNorm(dtype=dtype, name="attention_norm")(x + dropout(attended, train))
        hidden = nn.leaky_relu(nn.Dense(self.ffn_dim, dtype=dtype, name="ffn_in")(x))
        transformed = nn.Dense(self.width, dtype=dtype, name="ffn_out")(hidden)
        return nn.LayerNorm(dtype=dtype, name="ffn_norm")(x + dropout(transformed, train))


class BST(nn.Module):
    """Tokens → features [B, D], or [B, T·D] under the `flatten` read-out.

    Embeddings are small and LayerNorm's output has size 1, so the encoder converts both ways. The
    first block's Q and K read the tokens divided by `encoder_scale`, or the scores would stay near
    0. The output is multiplied by it, or it would drown the MLP's other inputs.
    """

    num_blocks: int = 1
    num_heads: int = 4  # must divide D
    ffn_dim: int = 0  # 0 stands for D
    dropout_rate: float = 0.0
    readout: str = "target"  # or "mean" or "flatten" of the last block's outputs
    encoder_scale: float = 0.1
    qk_norm: bool = True  # Q and K read RMS-normalised tokens instead, in every block
    even_attention: bool = False  # every unmasked token gets the same weight
    block: nn.Module | None = None  # of the user's own, in place of `Block`

    config_keys = (
        "num_blocks",
        "num_heads",
        "ffn_dim",
        "dropout_rate",
        "readout",
        "encoder_scale",
        "qk_norm",
        "even_attention",
    )

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> Encoded:
        x_BTD, mask_BT = tokens.values_BTD, tokens.mask_BT
        if self.block is not None:
            return self._through(self.block, x_BTD / self.encoder_scale, mask_BT, train)
        *earlier, last = self._blocks(x_BTD.shape[2])
        for block in earlier:
            x_BTD, _ = block(x_BTD, mask_BT, train)
        if self.readout == "target":
            features_BF, attention_BHT = last.target_only(x_BTD, mask_BT, train)
        else:
            x_BTD, attention_BHT = last(x_BTD, mask_BT, train)
            features_BF = _POOLING[self.readout](x_BTD, mask_BT)
        return Encoded(self.encoder_scale * features_BF, attention_BHT)

    @property
    def can_share_history(self) -> bool:
        """In any other case the past tokens' outputs are needed, and they depend on the target."""
        return self.num_blocks == 1 and self.readout == "target" and self.block is None

    @nn.compact
    def shared_history(
        self, history_LD: jax.Array, target_BD: jax.Array, mask_T: jax.Array
    ) -> jax.Array:
        """The features of `__call__` for many targets of one history."""
        (block,) = self._blocks(target_BD.shape[1])
        return self.encoder_scale * block.shared_history(history_LD, target_BD, mask_T)

    @nn.nowrap
    def _through(
        self, own: nn.Module, x_BTD: jax.Array, mask_BT: jax.Array, train: bool
    ) -> Encoded:
        for number in range(self.num_blocks):
            only_target = number == self.num_blocks - 1 and self.readout == "target"
            queries_BQD = x_BTD[:, -1:] if only_target else x_BTD
            relations = Relations(mask_BT[:, None].repeat(queries_BQD.shape[1], 1), [], [])
            block = own.copy(name=f"block_{number}")
            x_BTD, attention = call_block(block, queries_BQD, x_BTD, relations, train)
        features_BF = x_BTD[:, 0] if only_target else _POOLING[self.readout](x_BTD, mask_BT)
        attention_BHT = None if attention is None else attention[:, :, -1]
        return Encoded(self.encoder_scale * features_BF, attention_BHT)

    def _blocks(self, width: int) -> list[Block]:
        if width % self.num_heads:
            raise ValueError(f"num_heads={self.num_heads} does not divide the width of {width}.")
        return [
            Block(
                width,
                self.num_heads,
                self.ffn_dim or width,
                self.dropout_rate,
                qk_gain=1.0 if number else 1 / self.encoder_scale,
                qk_norm=self.qk_norm,
                even=self.even_attention,
                name=f"block_{number}",
            )
            for number in range(self.num_blocks)
        ]


def _flatten(x_BTD: jax.Array, mask_BT: jax.Array) -> jax.Array:
    return jnp.where(mask_BT[..., None], x_BTD, 0).reshape(x_BTD.shape[0], -1)


_POOLING = {"mean": masked_mean, "flatten": _flatten}
