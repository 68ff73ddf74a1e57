"""The timeline model's encoder: causal blocks over the events, which the candidates then read."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Encoded
from bst_jax.model.timeline.block import Memory, OwnBlock, Read, TimelineBlock
from bst_jax.model.timeline.inputs import Timeline, log_gap, relate

CACHE = "cache"  # The Flax collection that keeps one history's keys and values between calls.


class TimelineEncoder(nn.Module):
    """Timeline → features [B, F].

    In each block a candidate attends to its user's latest `max_history` events, and an event to
    the `event_reach` events before it. Events never see candidates, so one pass serves them all.
    """

    num_blocks: int = 1
    num_heads: int = 4  # must divide `hidden_dim`
    hidden_dim: int = 32
    event_reach: int = 16
    dropout_rate: float = 0.0
    encoder_scale: float = 0.1  # Embeddings are divided by it, and the output is multiplied.
    even_attention: bool = False
    block: nn.Module | None = None  # of the user's own, in place of `TimelineBlock`

    config_keys = (
        "num_blocks",
        "num_heads",
        "hidden_dim",
        "event_reach",
        "dropout_rate",
        "encoder_scale",
        "even_attention",
    )
    family = "timeline"

    @property
    def context(self) -> int:
        """How many events before the history can still change a score."""
        return (self.num_blocks - 1) * self.event_reach

    @nn.compact
    def __call__(self, line: Timeline, train: bool = False) -> Encoded:
        dtype, width, blocks = line.events_WPF.dtype, self.hidden_dim, self._blocks(line)
        project = nn.Dense(width, dtype=dtype, name="features")
        memories: tuple[Memory, ...] | None = self.get_variable(CACHE, "memories")
        if memories is None:
            memories = self._memories(blocks, self._event_tokens(project, line), line, train)
            if self.is_mutable_collection(CACHE) and not self.is_initializing():
                self.put_variable(CACHE, "memories", memories)

        x_WQD = project(line.candidates_WQF / self.encoder_scale)
        for block, memory in zip(blocks, memories, strict=True):
            read = block(x_WQD, memory, line.relations, train)
            x_WQD = read.output_WQD
        at_unit_size = [nn.RMSNorm(dtype=dtype, name="norm")(x_WQD), read.heads_WQF, recency(line)]
        features = [self.encoder_scale * x for x in at_unit_size] + [line.candidates_WQF]
        features_BF = jax.lax.collapse(jnp.concatenate(features, -1), 0, 2)
        return Encoded(features_BF, None if train else attention_of(read, line))

    @nn.nowrap
    def _blocks(self, line: Timeline) -> list[Any]:
        names = [f"block_{number}" for number in range(self.num_blocks)]
        if self.block is not None:
            return [OwnBlock(self.block.copy(name=name)) for name in names]
        options = (self.num_heads, self.dropout_rate, self.even_attention, line.events_WPF.dtype)
        return [TimelineBlock(self.hidden_dim, *options, name=name) for name in names]

    @nn.nowrap
    def _event_tokens(self, project: nn.Dense, line: Timeline) -> jax.Array:
        """The action shifts the features and scales them, so that a skip can undo a click."""
        x_WPD = project(line.events_WPF / self.encoder_scale)
        if not line.actions_WPA.shape[2]:
            return x_WPD
        of_action = nn.Dense(2 * self.hidden_dim, dtype=x_WPD.dtype, name="action")
        shift, gain = jnp.split(of_action(line.actions_WPA / self.encoder_scale), 2, -1)
        return x_WPD * (1 + gain) + shift

    @nn.nowrap
    def _memories(
        self, blocks: list[Any], x_WPD: jax.Array, line: Timeline, train: bool
    ) -> tuple[Memory, ...]:
        """Each chunk of `event_reach` events attends to itself and the chunk before it."""
        windows, slots, width = x_WPD.shape
        reach = self.event_reach

        def chunks(x: jax.Array) -> jax.Array:
            """[W, P, ...] → [W, chunks, reach, ...]"""
            padded = jnp.pad(x, [(0, 0), (0, -slots % reach)] + [(0, 0)] * (x.ndim - 2))
            return padded.reshape(windows, -1, reach, *x.shape[2:])

        def queries(x: jax.Array) -> jax.Array:
            return jax.lax.collapse(chunks(x), 0, 2)

        def keys(x: jax.Array) -> jax.Array:
            own = chunks(x)
            earlier = jnp.concatenate([jnp.zeros_like(own[:, :1]), own[:, :-1]], 1)
            return jax.lax.collapse(jnp.concatenate([earlier, own], 2), 0, 2)

        late, early = (jax.tree.map(cut, line.event_marks) for cut in (queries, keys))
        pairs, memories = relate(late, early, keys(line.mask_WP), reach, line.ordered), []
        for block in blocks:
            memories.append(block.remember(x_WPD))
            if block is not blocks[-1]:
                banded = jax.tree.map(jax.vmap(keys, 1, 1), memories[-1])
                output = block(queries(x_WPD), banded, pairs, train).output_WQD
                x_WPD = output.reshape(windows, -1, width)[:, :slots]
        return tuple(memories)


def recency(line: Timeline) -> jax.Array:
    """The log of the history's length and, with a clock, of the gap to its latest event."""
    count_WQ = line.relations.visible.sum(2)
    columns, own = [jnp.log1p(count_WQ.astype(jnp.float32))], line.candidate_marks
    if own.clock is not None and line.event_marks.clock is not None:
        latest = jnp.take_along_axis(line.event_marks.clock, jnp.maximum(own.slot - 1, 0), 1)
        columns.append(jnp.where(count_WQ > 0, log_gap(own.clock, latest), 0))
    return jnp.stack(columns, -1).astype(line.events_WPF.dtype)


def attention_of(read: Read, line: Timeline) -> jax.Array | None:
    """The weights of the latest `max_history` events. The target's place holds what is left."""
    if read.weights is None:
        return None
    length, (weights_WHQP, left_WHQ1) = line.max_history, read.weights()
    weights_WHQP = jnp.pad(weights_WHQP, [(0, 0)] * 3 + [(length, 0)])

    def latest(weights_HP: jax.Array, slot: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(weights_HP, slot, length, 1)

    own_WHQL = jax.vmap(jax.vmap(latest, (1, 0), 1))(weights_WHQP, line.candidate_marks.slot)
    weights_BHT = jax.lax.collapse(jnp.concatenate([own_WHQL, left_WHQ1], -1).swapaxes(1, 2), 0, 2)
    return weights_BHT / weights_BHT.sum(2, keepdims=True)
