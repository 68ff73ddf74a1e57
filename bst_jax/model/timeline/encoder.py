"""This module has the timeline model's encoder, which gives each candidate a vector for the MLP.

A *candidate* is a target item, which is scored against its user's earlier events. A `Timeline`
holds W runs of P events, with Q candidates for each run, so there are B = W·Q candidates in all.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Encoded
from bst_jax.model.timeline.inputs import Timeline, recency_features
from bst_jax.model.timeline.stack import (
    STACK_KEYS,
    context_length,
    history_attention,
    stack_for,
)

# This Flax collection keeps the blocks' memories (keys and values) of one history between calls. A
# scorer fills it by making it mutable, and passes it to the calls that score further candidates.
CACHE = "cache"


class TimelineEncoder(nn.Module):
    """This encoder maps a `Timeline` to features [B, F], with a row for each candidate.

    In each block, a candidate attends to its user's latest `max_history` events, and an event to
    the `event_reach` events before it. Events never see candidates, so one pass serves them all.

    The features are the last block's output and its heads' outputs, the history's length, the time
    since the latest event (if the model reads times), and the candidate's own embeddings.
    """

    num_blocks: int = 1
    num_heads: int = 4  # must divide `hidden_dim`
    hidden_dim: int = 32
    event_reach: int = 16
    dropout_rate: float = 0.0
    encoder_scale: float = 0.1  # Embeddings are divided by it, and the output is multiplied.
    even_attention: bool = False
    block: nn.Module | None = None  # a custom block in place of `TimelineBlock`

    config_keys = STACK_KEYS
    family = "timeline"
    ignores_padding = True

    @property
    def context(self) -> int:
        """This is how many events before the start of a history can still change a score."""
        return context_length(self.num_blocks, self.event_reach)

    @nn.compact
    def __call__(self, timeline: Timeline, train: bool = False) -> Encoded:
        dtype = timeline.events_WPF.dtype
        project = nn.Dense(self.hidden_dim, dtype=dtype, name="features")
        blocks = stack_for(self, dtype)

        memories: tuple | None = self.get_variable(CACHE, "memories")
        if memories is None:
            memories = blocks.encode_events(self._event_tokens(project, timeline), timeline, train)
            if self.is_mutable_collection(CACHE) and not self.is_initializing():
                self.put_variable(CACHE, "memories", memories)

        candidates_WQD = project(timeline.candidates_WQF / self.encoder_scale)
        result = blocks.read(candidates_WQD, memories, timeline, train)

        # These have a size of about 1, and are scaled down to the embeddings' size.
        normed_WQD = nn.RMSNorm(dtype=dtype, name="norm")(result.output_WQD)
        unscaled = [normed_WQD, result.heads_WQF, recency_features(timeline)]
        features = [self.encoder_scale * x_WQF for x_WQF in unscaled]
        features.append(timeline.candidates_WQF)
        features_BF = jax.lax.collapse(jnp.concatenate(features, axis=-1), 0, 2)
        return Encoded(features_BF, None if train else history_attention(result, timeline))

    @nn.nowrap
    def _event_tokens(self, project: nn.Dense, timeline: Timeline) -> jax.Array:
        """Returns the events' tokens [W, P, D].

        An event's action scales its token as well as shifting it, so that a skip of an item can
        undo a click on it.
        """
        x_WPD = project(timeline.events_WPF / self.encoder_scale)
        if not timeline.has_actions:
            return x_WPD
        action_layer = nn.Dense(2 * self.hidden_dim, dtype=x_WPD.dtype, name="action")
        from_action = action_layer(timeline.actions_WPA / self.encoder_scale)
        shift_WPD, gain_WPD = jnp.split(from_action, 2, axis=-1)
        return x_WPD * (1 + gain_WPD) + shift_WPD
