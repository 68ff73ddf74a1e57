"""The next-item model as a whole. It scores a batch as the click models do."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import LABEL, REPEATS, WINDOW_STOP, Batch
from bst_jax.model import embedding
from bst_jax.model.embedding import EmbeddingTable, Lookups
from bst_jax.model.interfaces import Outputs, Vectors
from bst_jax.model.next_item.head import PairLogits, Query, item_vectors, raised
from bst_jax.model.timeline.inputs import latest_events
from bst_jax.model.timeline.model import TimelineModel, TimelineNetwork

PAIRS = "pairs"  # The name of PairLogits' parameters in the network's.
_QUERY = "query"


def with_logits_raised(params: dict, amount: float) -> dict:
    """Returns the parameters of a `NextItemModel` whose logits are all higher by this amount."""
    network = params["network"]
    return params | {"network": network | {_QUERY: raised(network[_QUERY], amount)}}


class NextItemModel(TimelineModel):
    """Each past has as many targets as the batch has repeats for. Further targets are shared."""

    item_fields: tuple[str, ...] = ("item",)  # whose embeddings add up to an item's vector
    items: int = 1  # in the catalogue

    @nn.nowrap
    def network(self) -> "NextItemNetwork":
        parts = {"encoder": self.encoder.copy(parent=None, name=None)}
        options = (
            self.dtype,
            self.matmul_precision,
            self.compares_requests,
            self.max_history,
            self.ordered,
        )
        own = (self.item_fields, self.items)
        return NextItemNetwork(self.tables, parts, *options, *own, name="network")


class NextItemNetwork(TimelineNetwork):
    item_fields: tuple[str, ...]
    items: int

    @nn.nowrap
    def _outputs(self, rows: Lookups, batch: Batch, train: bool) -> Outputs:
        tables, encoder = self.tables, self.parts["encoder"].copy(name="encoder")
        (windows, slots), width = batch.mask.shape, encoder.hidden_dim
        pasts = batch.target[WINDOW_STOP].shape[0] if WINDOW_STOP in batch.target else windows
        rows, single = embedding.with_lists_pooled(tables, rows, batch, embedding.masked_sum)

        def widened(table: EmbeddingTable, x: jax.Array) -> jax.Array:
            if table.width == width:
                return x
            return nn.Dense(width, use_bias=False, name=f"widen_{table.name}")(x)

        parts = {table.field: widened(table, rows[table.name]) for table in tables.token}
        events_WPD = sum(part[:, :slots] for part in parts.values())
        items_WXD = item_vectors(jnp.asarray(sum(parts[f][:, slots:] for f in self.item_fields)))
        line = latest_events(
            jnp.asarray(events_WPD, self.dtype if train else "float32"),
            single,
            self.max_history,
            self.ordered,
        )
        for table, x in zip(tables.other, embedding.pooled(tables.other, rows, batch), strict=True):
            user_WQD = widened(table, x).reshape(windows, pasts // windows, -1, width)[:, :, 0]
            latest_WQD = line.candidates_WQF + user_WQD.astype(line.candidates_WQF.dtype)
            line = line._replace(candidates_WQF=latest_WQD)
        encoded = encoder(line, train)

        query = Query(encoder.logit_scale, math.log(self.items), name=_QUERY)
        queries_BF = query(encoded.features_BF.astype(jnp.float32))
        repeats = batch.target[REPEATS].reshape(pasts, -1, batch.target[REPEATS].shape[1])
        own = batch.target[REPEATS].shape[0] // windows
        own_BKF = items_WXD[:, :own].reshape(pasts, -1, width + 1)
        logits_BK = PairLogits(name=PAIRS)(queries_BF, own_BKF, repeats)
        shared_SF = jax.lax.collapse(items_WXD[:, own:], 0, 2)
        vectors = Vectors(queries_BF, jax.lax.collapse(own_BKF, 0, 2), shared_SF)
        return Outputs({LABEL: logits_BK.ravel()}, encoded, {}, vectors)
