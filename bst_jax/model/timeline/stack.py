"""This module runs a stack of timeline blocks. The timeline and next-item encoders each use one.

The stack works in two passes. `encode_events` passes the events through the blocks, where each
event attends to the few before it, and keeps every block's memory of them. `read` then passes the
candidates through the same blocks, where each attends to its whole history in that memory.

A block's *memory* is the events' keys and values, and a *candidate* is a target to score. The
shapes count W windows (runs of events), P slots for events and Q candidates in a window.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.timeline.block import BlockOutput, CustomBlock, TimelineBlock
from bst_jax.model.timeline.inputs import Timeline, relate

# The config's `model.` keys that describe a stack. Each encoder with one has fields of these names.
STACK_KEYS = (
    "num_blocks",
    "num_heads",
    "hidden_dim",
    "event_reach",
    "dropout_rate",
    "encoder_scale",
    "even_attention",
)


def context_length(num_blocks: int, event_reach: int) -> int:
    """Returns how many events before the start of a history can still change a score.

    Each block but the last lets an event read `event_reach` events further back. With 3 blocks
    and a reach of 16, that is 32 events.
    """
    return (num_blocks - 1) * event_reach


class BlockStack:
    """A `BlockStack` holds an encoder's blocks during one call of that encoder.

    It is not a Flax module. It is made inside the encoder's compact method, so its blocks become
    the encoder's submodules "block_0", "block_1" and so on.
    """

    def __init__(
        self,
        *,
        num_blocks: int,
        width: int,
        num_heads: int,
        event_reach: int,
        dropout_rate: float,
        even_attention: bool,
        custom_block: nn.Module | None,
        dtype: jnp.dtype,
    ) -> None:
        self._event_reach = event_reach
        self._blocks: list[Any] = []
        for index in range(num_blocks):
            name = f"block_{index}"
            if custom_block is not None:
                self._blocks.append(CustomBlock(custom_block.copy(name=name)))
            else:
                self._blocks.append(
                    TimelineBlock(width, num_heads, dropout_rate, even_attention, dtype, name=name)
                )

    def encode_events(self, x_WPD: jax.Array, timeline: Timeline, train: bool) -> tuple:
        """Returns each block's memory of the events, whose tokens are `x_WPD`.

        An event attends to the `event_reach` events before it. So the slots are cut into chunks of
        that size, and each chunk reads only itself and the chunk before it. The cost is then linear
        in the window's length.
        """
        windows, slots, width = x_WPD.shape
        reach = self._event_reach

        def as_queries(x: jax.Array) -> jax.Array:
            """Reshapes [W, P, ...] to [W·chunks, reach, ...]."""
            return jax.lax.collapse(_cut_into_chunks(x, reach), 0, 2)

        def as_keys(x: jax.Array) -> jax.Array:
            """Returns [W·chunks, 2·reach, ...], where each chunk follows the one before it."""
            chunks = _cut_into_chunks(x, reach)
            previous = jnp.concatenate([jnp.zeros_like(chunks[:, :1]), chunks[:, :-1]], axis=1)
            return jax.lax.collapse(jnp.concatenate([previous, chunks], axis=2), 0, 2)

        relations = relate(
            queries=jax.tree.map(as_queries, timeline.event_attributes),
            events=jax.tree.map(as_keys, timeline.event_attributes),
            mask_WP=as_keys(timeline.mask_WP),
            reach=reach,
            ordered=timeline.ordered,
        )
        as_keys_by_head = jax.vmap(as_keys, in_axes=1, out_axes=1)

        *earlier_blocks, last_block = self._blocks
        memories = []
        for block in earlier_blocks:
            memory = block.remember(x_WPD)
            memories.append(memory)
            chunked_memory = jax.tree.map(as_keys_by_head, memory)
            output = block(as_queries(x_WPD), chunked_memory, relations, train).output_WQD
            x_WPD = output.reshape(windows, -1, width)[:, :slots]
        # Nothing reads the events' outputs of the last block, so they are not computed.
        memories.append(last_block.remember(x_WPD))
        return tuple(memories)

    def read(
        self, x_WQD: jax.Array, memories: tuple, timeline: Timeline, train: bool
    ) -> BlockOutput:
        """Passes the candidates' tokens through the blocks, and returns the last one's output."""
        for block, memory in zip(self._blocks, memories, strict=True):
            result = block(x_WQD, memory, timeline.relations, train)
            x_WQD = result.output_WQD
        return result


def history_attention(result: BlockOutput, timeline: Timeline) -> jax.Array | None:
    """Returns each candidate's attention in BST's layout [B, H, T], if the block reports any.

    The first T − 1 columns are the latest `max_history` events. The last column, where BST has the
    target, holds the weight of attending to nothing. Each head's weights sum to 1.
    """
    if result.attention is None:
        return None
    length = timeline.max_history
    weights_WHQP, nothing_WHQ1 = result.attention()
    # After this padding, the `length` slots before a candidate start at the index of its slot.
    padded_WHQP = jnp.pad(weights_WHQP, ((0, 0), (0, 0), (0, 0), (length, 0)))

    def slice_candidate(weights_HP: jax.Array, slot: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(weights_HP, slot, length, axis=1)

    slice_window = jax.vmap(slice_candidate, in_axes=(1, 0), out_axes=1)
    history_WHQL = jax.vmap(slice_window)(padded_WHQP, timeline.candidate_attributes.slot)
    weights_WHQT = jnp.concatenate([history_WHQL, nothing_WHQ1], axis=-1)
    weights_BHT = jax.lax.collapse(weights_WHQT.swapaxes(1, 2), 0, 2)
    return weights_BHT / weights_BHT.sum(2, keepdims=True)


def _cut_into_chunks(x: jax.Array, size: int) -> jax.Array:
    """Reshapes [W, P, ...] to [W, chunks, size, ...], and fills up the last chunk with zeros."""
    windows, slots, *other_axes = x.shape
    padding = [(0, 0), (0, -slots % size)] + [(0, 0)] * len(other_axes)
    return jnp.pad(x, padding).reshape(windows, -1, size, *other_axes)


def stack_for(encoder: Any, dtype: Any) -> BlockStack:
    """Returns the blocks that the fields of a timeline or next-item encoder describe.

    Call it inside the encoder's compact method, so that the blocks' parameters are the encoder's.
    """
    return BlockStack(
        num_blocks=encoder.num_blocks,
        width=encoder.hidden_dim,
        num_heads=encoder.num_heads,
        event_reach=encoder.event_reach,
        dropout_rate=encoder.dropout_rate,
        even_attention=encoder.even_attention,
        custom_block=encoder.block,
        dtype=dtype,
    )
