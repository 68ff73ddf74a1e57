"""The click model around a timeline encoder. Tables, other features and the MLP are BST's."""

from typing import Any

import flax.linen as nn

from bst_jax.core.batch import Batch
from bst_jax.model.click_model import ClickModel, Network
from bst_jax.model.embedding import Lookups
from bst_jax.model.interfaces import Encoded
from bst_jax.model.timeline.inputs import Timeline, timeline_of


class TimelineModel(ClickModel):
    """Batch → Outputs, for windows, for a history each, and for one history that all share."""

    max_history: int = 20  # A batch's histories are longer by the encoder's context.
    ordered: bool = True

    @nn.nowrap
    def network(self) -> "TimelineNetwork":
        options = (self.dtype, self.matmul_precision, self.compares_requests)
        return TimelineNetwork(
            self.tables, self._parts(), *options, self.max_history, self.ordered, name="network"
        )


class TimelineNetwork(Network):
    max_history: int
    ordered: bool

    @nn.nowrap
    def _encode(
        self, encoder: Any, rows: Lookups, batch: Batch, dtype: str, train: bool
    ) -> tuple[Encoded, Timeline]:
        rows = {table.name: rows[table.name].astype(dtype) for table in self.tables.token}
        line = timeline_of(self.tables, rows, batch, self.max_history, self.ordered)
        return encoder(line, train), line
