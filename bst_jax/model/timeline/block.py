"""This module has one block of the timeline model, and the adapter for a custom one.

A block works in two steps. `remember` turns the events into a *memory*, such as their keys and
values. Calling the block then lets queries read that memory. The queries may be candidates or the
events themselves, and both pass through the same weights.

The shapes count W windows (runs of events), P events, Q queries, D a token's width, H heads and E a
head's width. A *relation* is a number for each pair of a query and an event: a distance between
them, or whether they share an id.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.model.custom_parts import call_block
from bst_jax.model.fast.timeline_attention import weighted_sums
from bst_jax.model.interfaces import Relations
from bst_jax.model.layers import Dropout, append_ones
from bst_jax.model.timeline.attention import Scoring, attention_weights

BIAS_GAIN = 8.0  # Scaling the parameter raises the effective learning rate of the attention biases.


class Memory(NamedTuple):
    """A `Memory` holds the events in the form in which one block's queries read them."""

    keys_WHPE: jax.Array
    values_WHPE: jax.Array  # with a last column of ones, which sums the weights


class BlockOutput(NamedTuple):
    """This is what a block returns for its queries."""

    output_WQD: jax.Array
    # For each head, its weighted mean of the values and log(1 + its total weight) / 3.
    heads_WQF: jax.Array
    # A function that returns the weights [W, H, Q, P] of the events, and the weight [W, H, Q, 1] of
    # attending to nothing. Training never calls it. It is None if the block reports no attention.
    attention: Callable[[], tuple[jax.Array, jax.Array]] | None


class TimelineBlock(nn.Module):
    """This is a gated attention block, which has no feed-forward network.

        output = x + Dropout(W_O (heads · SiLU(W_G n))),  where n = RMSNorm(x)

    A head mixes the values of the visible events with the weights exp(s) / (1 + Σ exp(s)), so it
    can attend to nothing. The score s is q·k / (2√E) plus a learned multiple of each relation. A
    head also returns the logarithm of that denominator, which lets it count events.
    """

    width: int
    num_heads: int
    dropout_rate: float = 0.0
    even: bool = False  # An ablation: every score is 0.
    dtype: jnp.dtype = jnp.float32

    def setup(self) -> None:
        self.norm = nn.RMSNorm(dtype=self.dtype)
        self.query = nn.Dense(self.width, use_bias=False, dtype=self.dtype)
        self.key = nn.Dense(self.width, use_bias=False, dtype=self.dtype)
        self.value = nn.Dense(self.width, use_bias=False, dtype=self.dtype)
        self.output = nn.Dense(self.width, use_bias=False, dtype=self.dtype)
        self.gate = nn.Dense(self.width + self.num_heads, dtype=self.dtype)
        self.dropout = Dropout(self.dropout_rate)

    def remember(self, events_WPD: jax.Array) -> Memory:
        """Returns the keys and values of the events."""
        windows = events_WPD.shape[0]
        normed = self.norm(_as_matrix(events_WPD))
        keys_WHPE = self._split_heads(self.key(normed), windows)
        values_WHPE = self._split_heads(self.value(normed), windows)
        return Memory(keys_WHPE, append_ones(values_WHPE))

    @nn.compact
    def __call__(
        self, x_WQD: jax.Array, memory: Memory, relations: Relations, train: bool
    ) -> BlockOutput:
        windows, queries, _ = x_WQD.shape
        normed = self.norm(_as_matrix(x_WQD))

        query_WHQE = self._split_heads(self.query(normed), windows)
        query_WHQE /= 2 * query_WHQE.shape[3] ** 0.5
        biases_KH = self._biases(relations)
        if self.even:
            query_WHQE = 0 * query_WHQE
            biases_KH = 0 * biases_KH
        related_WKQP = _stack_relations(relations)
        scoring = Scoring(query_WHQE, memory.keys_WHPE, biases_KH, related_WKQP, relations.visible)

        # The last column of the sums is Σ exp(s), since the values end in a column of ones.
        sums = weighted_sums(scoring, memory.values_WHPE)
        totals_WHQ1 = 1 + sums[..., -1:]
        heads_WHQF = jnp.concatenate([sums[..., :-1] / totals_WHQ1, jnp.log(totals_WHQ1) / 3], -1)
        heads = heads_WHQF.swapaxes(1, 2).reshape(windows * queries, -1)

        change = self.dropout(self.output(heads * nn.silu(self.gate(normed))), train)
        return BlockOutput(
            output_WQD=x_WQD + change.reshape(x_WQD.shape),
            heads_WQF=heads.reshape(windows, queries, -1),
            attention=lambda: (attention_weights(scoring), jnp.ones_like(totals_WHQ1)),
        )

    @nn.nowrap
    def _biases(self, relations: Relations) -> jax.Array:
        """Returns each head's constant, and its factor for each relation (see `Scoring`).

        At first, the first head looks evenly at the whole history, and the last mostly at the
        latest events. No head prefers the events that share an id with the query.
        """
        slopes_H = -np.linspace(0, 2, self.num_heads) if self.num_heads > 1 else -np.ones(1)
        for_distances = [slopes_H] * len(relations.distances)
        for_same_ids = [0 * slopes_H] * len(relations.same)
        initial_KH = np.stack([-slopes_H, *for_distances, *for_same_ids])
        biases_KH = self.param("bias", lambda _: jnp.array(initial_KH / BIAS_GAIN, jnp.float32))
        return BIAS_GAIN * biases_KH

    @nn.nowrap
    def _split_heads(self, x: jax.Array, windows: int) -> jax.Array:
        """Reshapes [W·X, D] to [W, H, X, E]."""
        return x.reshape(windows, -1, self.num_heads, self.width // self.num_heads).swapaxes(1, 2)


class CustomBlock(NamedTuple):
    """This adapter gives a block that a user wrote the two methods of `TimelineBlock`.

    It puts a slot of zeros before the events. Every query sees that slot, so the block never takes
    a softmax over nothing.
    """

    block: nn.Module

    def remember(self, events_WPD: jax.Array) -> jax.Array:
        """Returns the events as they are, with an axis of one head, as a `Memory`'s arrays have."""
        return events_WPD[:, None]

    def __call__(
        self, x_WQD: jax.Array, memory: jax.Array, relations: Relations, train: bool
    ) -> BlockOutput:
        events_WPD = jnp.pad(memory[:, 0], ((0, 0), (1, 0), (0, 0)))

        def masked_and_padded(relation_WQP: jax.Array) -> jax.Array:
            # The relations to a hidden event would give away the future too.
            masked_WQP = jnp.where(relations.visible, relation_WQP, jnp.zeros_like(relation_WQP))
            return jnp.pad(masked_WQP, ((0, 0), (0, 0), (1, 0)))

        padded = jax.tree.map(masked_and_padded, relations)
        is_zero_slot_P = np.arange(events_WPD.shape[1]) == 0
        padded = padded._replace(visible=padded.visible | is_zero_slot_P)
        output_WQD, weights_WHQP = call_block(self.block, x_WQD, events_WPD, padded, train)

        no_heads_WQ0 = x_WQD[..., :0]
        if weights_WHQP is None:
            return BlockOutput(output_WQD, no_heads_WQ0, attention=None)
        # Attending to the slot of zeros counts as attending to nothing.
        return BlockOutput(
            output_WQD,
            no_heads_WQ0,
            attention=lambda: (weights_WHQP[..., 1:], weights_WHQP[..., :1]),
        )


def _stack_relations(relations: Relations) -> jax.Array:
    """Returns the distances and then the shared ids as floats [W, K, Q, P]. K may be 0."""
    arrays = [*relations.distances, *relations.same]
    if not arrays:
        windows, queries, slots = relations.visible.shape
        return jnp.zeros((windows, 0, queries, slots), jnp.float32)
    return jnp.stack(arrays, axis=1, dtype=jnp.float32)


def _as_matrix(x_WXD: jax.Array) -> jax.Array:
    """Reshapes to [W·X, D], on which a dense layer's gradient needs no transposed copy."""
    return x_WXD.reshape(-1, x_WXD.shape[2])
