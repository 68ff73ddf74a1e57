"""One block of the timeline model. Events and candidates pass through the same weights."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.model.interfaces import Relations
from bst_jax.model.layers import Dropout
from bst_jax.model.own_parts import call_block
from bst_jax.model.timeline.attention import Scoring, weighted_sums, weights_of, with_ones

BIAS_GAIN = 8.0  # Multiplies the biases' parameters, which have far to go.


class Memory(NamedTuple):
    """The events as one block's queries read them."""

    keys_WHPE: jax.Array
    values_WHPE: jax.Array  # with a last column of ones, which sums the weights


class Read(NamedTuple):
    output_WQD: jax.Array
    heads_WQF: jax.Array  # each head's mix of values, and log(1 + its total weight) / 3
    # Gives the weights [W, H, Q, P] of the events, and [W, H, Q, 1] of attending to nothing.
    weights: Callable[[], tuple[jax.Array, jax.Array]] | None


class TimelineBlock(nn.Module):
    """x + Dropout(W_O (heads · SiLU(W_G n))), where n = RMSNorm(x).

    A head mixes the values of the visible events with the weights exp(s) / (1 + Σ exp(s)), so it
    can attend to nothing. The score s is q·k/(2√E) plus a learned multiple of each relation.
    """

    width: int
    num_heads: int
    dropout_rate: float = 0.0
    even: bool = False  # sets every score to 0
    dtype: jnp.dtype = jnp.float32

    def setup(self) -> None:
        def dense(width: int, bias: bool = False) -> nn.Dense:
            return nn.Dense(width, use_bias=bias, dtype=self.dtype)

        self.norm = nn.RMSNorm(dtype=self.dtype)
        self.query, self.key, self.value, self.output = (dense(self.width) for _ in range(4))
        self.gate = dense(self.width + self.num_heads, bias=True)
        self.dropout = Dropout(self.dropout_rate)

    def remember(self, events_WPD: jax.Array) -> Memory:
        normed = self.norm(_flat(events_WPD))
        keys, values = (
            self._by_head(f(normed), events_WPD.shape[0]) for f in (self.key, self.value)
        )
        return Memory(keys, with_ones(values))

    @nn.compact
    def __call__(self, x_WQD: jax.Array, memory: Memory, pairs: Relations, train: bool) -> Read:
        normed, windows = self.norm(_flat(x_WQD)), x_WQD.shape[0]
        query_WHQE = self._by_head(self.query(normed), windows)
        query_WHQE /= 2 * query_WHQE.shape[3] ** 0.5
        biases_KH = self._biases(pairs)
        if self.even:
            query_WHQE, biases_KH = 0 * query_WHQE, 0 * biases_KH
        relations = [*pairs.distances, *pairs.same]
        related = jnp.stack(relations or [pairs.visible], 1, dtype=jnp.float32)[:, : len(relations)]
        scoring = Scoring(query_WHQE, memory.keys_WHPE, biases_KH, related, pairs.visible)
        sums = weighted_sums(scoring, memory.values_WHPE)
        totals = 1 + sums[..., -1:]
        heads = jnp.concatenate([sums[..., :-1] / totals, jnp.log(totals) / 3], -1)
        heads = heads.swapaxes(1, 2).reshape(normed.shape[0], -1)
        change = self.dropout(self.output(heads * nn.silu(self.gate(normed))), train)
        output_WQD = x_WQD + change.reshape(x_WQD.shape)
        heads_WQF = heads.reshape(*x_WQD.shape[:2], -1)
        return Read(output_WQD, heads_WQF, lambda: (weights_of(scoring), jnp.ones_like(totals)))

    @nn.nowrap
    def _biases(self, pairs: Relations) -> jax.Array:
        # From an even look at the whole history in the first head to a short one in the last.
        slopes_H = -np.linspace(0, 2, self.num_heads) if self.num_heads > 1 else -np.ones(1)
        start = [-slopes_H] + [slopes_H] * len(pairs.distances) + [0 * slopes_H] * len(pairs.same)
        biases = self.param("bias", lambda _: jnp.array(np.stack(start) / BIAS_GAIN, jnp.float32))
        return BIAS_GAIN * biases

    @nn.nowrap
    def _by_head(self, x: jax.Array, windows: int) -> jax.Array:
        return x.reshape(windows, -1, self.num_heads, self.width // self.num_heads).swapaxes(1, 2)


class OwnBlock(NamedTuple):
    """A block of the user's own, behind the methods of `TimelineBlock`.

    Its events start with a slot of zeros that every query sees, so no softmax is over nothing.
    """

    block: nn.Module

    def remember(self, events_WPD: jax.Array) -> jax.Array:
        return events_WPD[:, None]

    def __call__(self, x_WQD: jax.Array, memory: jax.Array, pairs: Relations, train: bool) -> Read:
        events_WPD = jnp.pad(memory[:, 0], ((0, 0), (1, 0), (0, 0)))
        # A hidden event's relations would tell of the future too.
        pairs = jax.tree.map(lambda x: jnp.where(pairs.visible, x, jnp.zeros_like(x)), pairs)
        pairs = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (1, 0))), pairs)
        pairs = pairs._replace(visible=pairs.visible | (np.arange(events_WPD.shape[1]) == 0))
        output_WQD, attention = call_block(self.block, x_WQD, events_WPD, pairs, train)
        if attention is None:
            return Read(output_WQD, x_WQD[..., :0], None)
        return Read(output_WQD, x_WQD[..., :0], lambda: (attention[..., 1:], attention[..., :1]))


def _flat(x_WXD: jax.Array) -> jax.Array:
    """As plain matrices, the gradients of the dense layers need no transposed copies."""
    return x_WXD.reshape(-1, x_WXD.shape[2])
