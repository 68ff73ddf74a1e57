"""This module has the next-item model's encoder, which sums up each history in one vector.

It uses the timeline model's blocks. There, the query that reads a history is a candidate item.
Here no item is given, so the query is the history's own latest event, plus a *summary* of all its
events. Where baskets are large, the latest event is just one line of an order, and says little.

A `Timeline` holds W *windows*, each a run of P consecutive events. Q histories end within each
window, so a batch has B = W·Q histories.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import CLOCK, WINDOW_STOP, WINDOW_USER, Batch
from bst_jax.model.custom_parts import call_head
from bst_jax.model.interfaces import Encoded
from bst_jax.model.layers import Dropout
from bst_jax.model.next_item.head import unit_vectors
from bst_jax.model.timeline.inputs import Attributes, Timeline, recency_features, relate
from bst_jax.model.timeline.stack import (
    STACK_KEYS,
    context_length,
    history_attention,
    stack_for,
)

# In the summary, the n-th latest event has the weight (n + 1) ** -_SUMMARY_DECAY.
_SUMMARY_DECAY = 0.5


class NextItemEncoder(nn.Module):
    """This encoder maps the `latest_event_timeline` of a batch to a state [B, D] for each history.

    With the last block's output x, the state is

        x + Dropout(MLP(RMSNorm(x) ⊕ log(1 + the history's length)))
    """

    num_blocks: int = 1
    num_heads: int = 4  # must divide `hidden_dim`
    hidden_dim: int = 32
    event_reach: int = 16  # how many earlier events an event attends to in each block
    dropout_rate: float = 0.0
    encoder_scale: float = 0.1  # Embeddings are divided by it.
    even_attention: bool = False
    block: nn.Module | None = None  # a custom block in place of `TimelineBlock`
    mlp_dims: tuple[int, ...] = (128,)
    logit_scale: float = 12.0  # The model multiplies the cosine of a state and an item by it.
    head: nn.Module | None = None  # a custom head in place of the MLP
    summary_scale: float = 0.0  # the summary's weight before training; 0 leaves it out
    logit_scale_rate: float = 0.0  # see `Query`

    config_keys = (*STACK_KEYS, "mlp_dims", "logit_scale", "logit_scale_rate", "summary_scale")
    family = "next_item"

    @property
    def context(self) -> int:
        """This is how many events before the start of a history can still change a score."""
        return context_length(self.num_blocks, self.event_reach)

    @nn.compact
    def __call__(self, timeline: Timeline, train: bool = False) -> Encoded:
        dtype = timeline.events_WPF.dtype
        dropout = Dropout(self.dropout_rate)
        blocks = stack_for(self, dtype)

        events_WPD = dropout(timeline.events_WPF / self.encoder_scale, train)
        queries_WQD = dropout(timeline.candidates_WQF / self.encoder_scale, train)
        if self.summary_scale:
            gains_D = self.param("summary_gains", nn.initializers.ones, (self.hidden_dim,))
            summary_WQD = _summary(events_WPD, timeline)
            queries_WQD += self.summary_scale * gains_D.astype(dtype) * summary_WQD
        memories = blocks.encode_events(events_WPD, timeline, train)
        result = blocks.read(queries_WQD, memories, timeline, train)

        x_BD = jax.lax.collapse(result.output_WQD, 0, 2)
        log_length_B1 = jax.lax.collapse(recency_features(timeline)[..., :1], 0, 2)
        normed_BD = nn.RMSNorm(dtype=dtype, name="norm")(x_BD)
        inputs_BF = jnp.concatenate([normed_BD, log_length_B1], axis=1)
        if self.head is None:
            change_BD = self._mlp(inputs_BF)
        else:
            change_BD = call_head(self.head, inputs_BF, train)
        state_BD = x_BD + dropout(change_BD, train)
        return Encoded(state_BD, None if train else history_attention(result, timeline))

    @nn.nowrap
    def _mlp(self, x_BF: jax.Array) -> jax.Array:
        for layer, width in enumerate(self.mlp_dims):
            x_BF = nn.silu(nn.Dense(width, dtype=x_BF.dtype, name=f"hidden_{layer}")(x_BF))
        return nn.Dense(self.hidden_dim, dtype=x_BF.dtype, name="output")(x_BF)


def _summary(events_WPD: jax.Array, timeline: Timeline) -> jax.Array:
    """Returns a weighted sum of each history's tokens [W, Q, D], or zeros for an empty history.

    The weights' squares add up to 1. So unrelated events give a sum as large as one token, and
    events that agree give a larger one.
    """
    events_back_WQP = (
        timeline.candidate_attributes.slot[:, :, None] - timeline.event_attributes.slot[:, None]
    )
    weights_WQP = jnp.ones(events_back_WQP.shape, jnp.float32)
    if timeline.ordered:
        weights_WQP = (jnp.maximum(events_back_WQP, 1) + 1.0) ** -_SUMMARY_DECAY
    weights_WQP = unit_vectors(jnp.where(timeline.relations.visible, weights_WQP, 0))
    return weights_WQP.astype(events_WPD.dtype) @ events_WPD


def latest_event_timeline(
    events_WPD: jax.Array, batch: Batch, max_history: int, ordered: bool
) -> Timeline:
    """Returns a timeline in which each history's latest event takes the place of a candidate.

    That candidate has the latest event's token and time, or a token of zeros if the history is
    empty. It lies in the slot after the history, so it sees the latest event too. No ids are
    compared.
    """
    windows, slots = batch.mask.shape
    zeros_WP = jnp.zeros_like(batch.history["item"])
    events = Attributes(
        slot=zeros_WP + jnp.arange(slots, dtype=jnp.int32),
        user=batch.history.get(WINDOW_USER, zeros_WP),
        clock=batch.history.get(CLOCK),
        ids=[],
    )

    # Without the window fields, a window is one history, which ends at its last slot.
    zeros_W1 = zeros_WP[:, :1]
    stops_WQ = batch.target.get(WINDOW_STOP, zeros_W1 + slots).reshape(windows, -1)
    users_WQ = batch.target.get(WINDOW_USER, zeros_W1).reshape(windows, -1)
    latest_slot_WQ = jnp.maximum(stops_WQ - 1, 0)
    latest_clock_WQ = None
    if events.clock is not None:
        latest_clock_WQ = jnp.take_along_axis(events.clock, latest_slot_WQ, axis=1, mode="clip")
    queries = Attributes(slot=stops_WQ, user=users_WQ, clock=latest_clock_WQ, ids=[])

    relations = relate(queries, events, batch.mask, max_history, ordered)
    has_history_WQ1 = relations.visible.any(2)[..., None]
    latest_WQD = jnp.take_along_axis(events_WPD, latest_slot_WQ[..., None], axis=1, mode="clip")
    return Timeline(
        events_WPF=events_WPD,
        actions_WPA=events_WPD[..., :0],  # An event's action is already part of its token.
        mask_WP=batch.mask,
        event_attributes=events,
        candidates_WQF=jnp.where(has_history_WQ1, latest_WQD, 0),
        candidate_attributes=queries,
        relations=relations,
        item_dim=events_WPD.shape[2],
        max_history=max_history,
        ordered=ordered,
    )
