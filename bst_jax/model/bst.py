"""This file is the Behavior Sequence Transformer (Chen et al., 2019, arXiv 1905.06874).

BST predicts whether a user clicks a target item, from the items that they met before:

    make_tokens     each past event, and then the target, becomes item ⊕ category ⊕ position
    SelfAttention   every token reads the others
    Block           attention and a feed-forward network, each with a residual and a LayerNorm
    BST             a stack of blocks, whose output at the target sums up the sequence
    click_logits    that output ⊕ the other features go through an MLP (ClickHead) to a logit

⊕ is concatenation. P(click) is the logit's sigmoid, and the loss is the cross-entropy.

This is the code that trains, evaluates, ranks and is exported, so an edit here reaches all four.
(`ClickModel` looks up the embeddings, and calls these pieces in this order.)

An array's name ends in its shape: B rows of the batch, T tokens (the history, oldest first and
padded on the left, and then the target), Q queries, D a token's width, H heads, E a head's width
(D / H), and F any other width.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import LABEL
from bst_jax.model.custom_parts import call_block_in_bst
from bst_jax.model.fast.attention import MATRIX_OPS, PLAIN_OPS, Ops
from bst_jax.model.fast.target_only import last_block_ops
from bst_jax.model.interfaces import Encoded, Tokens
from bst_jax.model.layers import Dropout, masked_mean


def make_tokens(embeddings: Sequence[jax.Array]) -> jax.Array:
    """Returns token = item ⊕ category ⊕ position, from one array [..., F] for each field.

    The position embeds the time from the event to the target. A config can add further fields.
    """
    return jnp.concatenate(embeddings, axis=-1)


class SelfAttention(nn.Module):
    """This is multi-head self-attention over the tokens S.

        head_h       = softmax(Q_h K_hᵀ / √E) V_h,  where Q = S W_Q, K = S W_K and V = S W_V
        MultiHead(S) = (head_1 ⊕ ... ⊕ head_H) W_O

    The code does its arithmetic through `ops`, which lets BST's last block save work:

        ops.einsum    is `jnp.einsum`, but may multiply in a cheaper order
        ops.queries   returns the tokens whose output is needed: all T, or only the target, which
                      is the last token
        ops.rescale   scales the tokens that Q and K read, as `qk_gain` and `qk_norm` say; the paper
                      has no such step, and `BST` says why it is needed

    There is no second copy of this formula. To try another attention, edit the lines below, as if
    every token were a query. If your edit needs that, as a causal mask does, it will be so.
    """

    width: int  # D
    num_heads: int  # H
    qk_gain: float = 1.0  # Q and K read the tokens times this factor. V reads them as they are.
    qk_norm: bool = False  # Q and K read tokens with a root mean square of 0.5 instead.
    even: bool = False  # An ablation: all scores are 0, so attention is a plain mean.

    @nn.compact
    def __call__(
        self, tokens_BTD: jax.Array, mask_BT: jax.Array, ops: Ops = PLAIN_OPS
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the queries' outputs [B, Q, D] and the target's attention weights [B, H, T]."""
        dtype = tokens_BTD.dtype
        head_dim = self.width // self.num_heads
        init = nn.initializers.lecun_normal()
        w_query = self.param("query", init, (self.width, self.width), jnp.float32)
        w_key = self.param("key", init, (self.width, self.width), jnp.float32)
        w_value = self.param("value", init, (self.width, self.width), jnp.float32)
        w_output = self.param("output", init, (self.width, self.width), jnp.float32)

        def by_head(w_DD: jax.Array) -> jax.Array:
            return w_DD.reshape(self.width, self.num_heads, head_dim).astype(dtype)

        # The scale of the scores, 1 / √E. It is cheaper to divide W_Q than every score.
        w_query = w_query / head_dim**0.5

        # Q = S W_Q, K = S W_K, V = S W_V
        scaled_BTD = ops.rescale(tokens_BTD, self.qk_gain, self.qk_norm)
        query_BQHE = ops.einsum("bqd,dhe->bqhe", ops.queries(scaled_BTD), by_head(w_query))
        key_BTHE = ops.einsum("btd,dhe->bthe", scaled_BTD, by_head(w_key))
        value_BTHE = ops.einsum("btd,dhe->bthe", tokens_BTD, by_head(w_value))

        # scores = Q Kᵀ / √E, where Q already holds the 1 / √E
        scores_BHQT = ops.einsum("bqhe,bthe->bhqt", query_BQHE, key_BTHE)
        if self.even:
            scores_BHQT = jnp.zeros_like(scores_BHQT)

        # weights = softmax(scores), without the padding. The target is never masked.
        scores_BHQT = jnp.where(mask_BT[:, None, None], scores_BHQT.astype(jnp.float32), -jnp.inf)
        weights_BHQT = jax.nn.softmax(scores_BHQT).astype(dtype)

        # head = weights V, and MultiHead = (head_1 ⊕ ... ⊕ head_H) W_O
        heads_BQHE = ops.einsum("bhqt,bthe->bqhe", weights_BHQT, value_BTHE)
        w_output_HED = w_output.reshape(self.num_heads, head_dim, self.width).astype(dtype)
        output_BQD = ops.einsum("bqhe,hed->bqd", heads_BQHE, w_output_HED)
        return output_BQD, weights_BHQT[:, :, -1]


class Block(nn.Module):
    """This is the paper's Transformer block, which normalises after each residual.

    S′ = LayerNorm(S + Dropout(MultiHead(S)))
    F  = LayerNorm(S′ + Dropout(LeakyReLU(S′W₁ + b₁)W₂ + b₂))
    """

    width: int
    num_heads: int
    ffn_dim: int  # the width of the feed-forward network's hidden layer
    dropout_rate: float = 0.0
    qk_gain: float = 1.0  # This field and the next two are those of `SelfAttention`.
    qk_norm: bool = False
    even: bool = False

    @nn.compact
    def __call__(
        self, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool = False, ops: Ops = PLAIN_OPS
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the queries' outputs [B, Q, D] and the target's attention weights [B, H, T]."""
        dtype = tokens_BTD.dtype
        dropout = Dropout(self.dropout_rate, name="dropout")
        attention = SelfAttention(
            self.width, self.num_heads, self.qk_gain, self.qk_norm, self.even, name="attention"
        )

        # MultiHead(S). The rest works on plain matrices [B·Q, D], which trains faster.
        attended_BQD, attention_BHT = attention(tokens_BTD, mask_BT, ops)
        attended = attended_BQD.reshape(-1, self.width)
        x = ops.queries(tokens_BTD).reshape(-1, self.width)

        # S′ = LayerNorm(S + Dropout(MultiHead(S)))
        x = nn.LayerNorm(dtype=dtype, name="attention_norm")(x + dropout(attended, train))

        # F = LayerNorm(S′ + Dropout(LeakyReLU(S′W₁ + b₁)W₂ + b₂))
        hidden = nn.leaky_relu(nn.Dense(self.ffn_dim, dtype=dtype, name="ffn_in")(x))
        transformed = nn.Dense(self.width, dtype=dtype, name="ffn_out")(hidden)
        x = nn.LayerNorm(dtype=dtype, name="ffn_norm")(x + dropout(transformed, train))
        return x.reshape(attended_BQD.shape), attention_BHT


class BST(nn.Module):
    """This is the encoder: a stack of blocks that turns each row's tokens into one vector.

    Two scalings are not in the paper. They are needed because an embedding's values are small,
    about `encoder_scale`, while LayerNorm's are about 1:

    - With such small tokens, all attention scores would stay near 0. So Q and K read RMS-normalised
      tokens (`qk_norm`), or else, in the first block, the tokens divided by `encoder_scale`.
    - The output is multiplied by `encoder_scale`, or it would drown the MLP's other inputs.
    """

    num_blocks: int = 1
    num_heads: int = 4  # must divide D
    ffn_dim: int = 0  # 0 stands for D
    dropout_rate: float = 0.0
    readout: str = "target"  # the target's output; or the "mean" or "flatten" of all outputs
    encoder_scale: float = 0.1
    qk_norm: bool = True  # In every block, Q and K read RMS-normalised tokens.
    even_attention: bool = False  # Every unmasked token gets the same weight.
    block: nn.Module | None = None  # a custom block in place of `Block`

    # The config's `model.` keys of these names fill the fields above.
    config_keys = (
        "num_blocks", "num_heads", "ffn_dim", "dropout_rate",
        "readout", "encoder_scale", "qk_norm", "even_attention",
    )  # fmt: skip

    @nn.compact
    def __call__(self, tokens: Tokens, train: bool = False) -> Encoded:
        """Returns features [B, D], or [B, T·D] under "flatten", and the last block's attention."""
        x_BTD = tokens.values_BTD
        mask_BT = tokens.mask_BT
        if self.block is not None:
            x_BTD = x_BTD / self.encoder_scale  # A custom block gets values of about 1.

        for index in range(self.num_blocks):
            block = self._make_block(index, width=x_BTD.shape[-1])
            target_only = self.readout == "target" and index == self.num_blocks - 1
            ops = last_block_ops(block, tokens) if target_only else MATRIX_OPS
            x_BTD, attention_BHT = block(x_BTD, mask_BT, train, ops)

        if self.readout == "target":
            features_BF = x_BTD[:, -1]
        elif self.readout == "mean":
            features_BF = masked_mean(x_BTD, mask_BT)
        elif self.readout == "flatten":
            features_BF = jnp.where(mask_BT[..., None], x_BTD, 0).reshape(x_BTD.shape[0], -1)
        else:
            raise ValueError(f"readout={self.readout!r} is not 'target', 'mean' or 'flatten'.")
        return Encoded(self.encoder_scale * features_BF, attention_BHT)

    @nn.nowrap
    def _make_block(self, index: int, width: int) -> Callable:
        name = f"block_{index}"
        if self.block is not None:
            return partial(call_block_in_bst, self.block.copy(name=name))
        if width % self.num_heads:
            raise ValueError(f"num_heads={self.num_heads} does not divide the width of {width}.")
        return Block(
            width,
            self.num_heads,
            self.ffn_dim or width,
            self.dropout_rate,
            qk_gain=1 / self.encoder_scale if index == 0 else 1.0,
            qk_norm=self.qk_norm,
            even=self.even_attention,
            name=name,
        )


class ClickHead(nn.Module):
    """This is the paper's MLP: LeakyReLU layers, and then a linear logit for each label."""

    dims: tuple[int, ...] = (1024, 512, 256)
    dropout_rate: float = 0.0
    labels: tuple[str, ...] = (LABEL,)  # The paper has one, the click.

    @nn.compact
    def __call__(self, x_BF: jax.Array, train: bool = False) -> dict[str, jax.Array]:
        """Returns the logits [B] of each label."""
        for layer, width in enumerate(self.dims):
            x_BF = nn.leaky_relu(nn.Dense(width, dtype=x_BF.dtype, name=f"hidden_{layer}")(x_BF))
            x_BF = Dropout(self.dropout_rate)(x_BF, train)
        logits_BF = nn.Dense(len(self.labels), dtype=jnp.float32, name="output")(x_BF)
        return {label: logits_BF[:, column] for column, label in enumerate(self.labels)}


def click_logits(
    head: Callable, inputs: Sequence[jax.Array], dtype: str, train: bool
) -> Mapping[str, jax.Array]:
    """Returns logits = MLP(the encoder's output ⊕ the embeddings of the other features).

    `inputs` has an array [B, F] for each of these. The paper's other features describe the user,
    the item and the context. `head` is a `ClickHead`, unless the config names a custom one.
    """
    x_BF = jnp.concatenate(inputs, axis=-1)
    return head(x_BF.astype(dtype), train)
