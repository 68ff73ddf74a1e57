"""This module has the whole timeline model.

It is a click model whose encoder and additions take a `Timeline` in place of tokens. Its tables,
its other features and its MLP are those of BST.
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

    # A candidate sees this many events. A batch's histories are longer by the encoder's `context`.
    max_history: int = 20
    ordered: bool = True  # False hides the order of the events, and their times.

    @nn.nowrap
    def network(self, fast_gradients: bool = True) -> "TimelineNetwork":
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
        in_dtype = {table.name: embeddings[table.name].astype(dtype) for table in self.tables.token}
        timeline = make_timeline(self.tables, in_dtype, batch, self.max_history, self.ordered)
        return encoder(timeline, train), timeline
