"""This module has the timeline model, a click model that encodes events once for many targets.

In BST, the history's tokens attend to the target, so each target needs a pass of its own. Here an
event attends only to earlier events, so one pass over a user's events serves every target among
them. The tables, the other features and the MLP are the same as in BST.

A *window* is such a run of consecutive events, of one user or of several. A *candidate* is a target
that is scored against its user's earlier events in the window. A `Timeline` holds a batch's
embedded windows and candidates, and says which events each candidate sees. It takes the place of
BST's tokens as the input of the encoder and of the *additions*, which are modules whose outputs
join the MLP's input.
"""

from typing import Any

import flax.linen as nn

from bst_jax.core.batch import Batch
from bst_jax.model.click_model import ClickModel, ClickNetwork
from bst_jax.model.embedding import Lookups
from bst_jax.model.interfaces import Encoded
from bst_jax.model.timeline.inputs import Timeline, make_timeline


class TimelineModel(ClickModel):
    """This is the `ClickModel` around a `TimelineEncoder`.

    A batch may hold windows, a history for each target, or one history that all targets share.
    """

    # A candidate attends to this many events. With several blocks, those events attend to earlier
    # ones in turn, so a batch's histories hold `encoder.context` more.
    max_history: int = 20
    ordered: bool = True  # False hides the order of the events, and their times.

    @property
    def ignores_padding(self) -> bool:
        return super().ignores_padding and getattr(self.encoder, "block", None) is None

    @nn.nowrap
    def network(self, fast_gradients: bool = True) -> "TimelineNetwork":
        """Returns the model without its tables.

        `fast_gradients` selects the hand-written gradients, which are faster but rule out
        `jax.jvp`.
        """
        return TimelineNetwork(
            max_history=self.max_history,
            ordered=self.ordered,
            **self.network_fields(fast_gradients),
        )


class TimelineNetwork(ClickNetwork):
    """This is a `TimelineModel` without its tables."""

    max_history: int
    ordered: bool

    @nn.nowrap
    def encode(
        self, encoder: Any, embeddings: Lookups, batch: Batch, dtype: str, train: bool
    ) -> tuple[Encoded, Timeline]:
        """Returns the encoder's result, and the timeline, which the additions read too."""
        in_dtype = {table.name: embeddings[table.name].astype(dtype) for table in self.tables.token}
        timeline = make_timeline(self.tables, in_dtype, batch, self.max_history, self.ordered)
        return encoder(timeline, train), timeline
