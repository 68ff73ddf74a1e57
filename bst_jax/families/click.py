"""BST and its baselines, which encode each example's history together with its target."""

from functools import partial

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.pack_stream import PackStream, compares_requests
from bst_jax.data.batches.stream import TrainingStream, fitted_batch_size
from bst_jax.data.derived.interface import DerivedFeature
from bst_jax.data.derived.positions import EventsBack, TimeGap
from bst_jax.data.store.events import EventStore
from bst_jax.families.family import Family
from bst_jax.families.tables import input_tables
from bst_jax.model.additions import HistorySummary, ItemProduct, Matches
from bst_jax.model.click_model import ClickModel
from bst_jax.settings import DEFAULT_BATCH_SIZE


class ClickFamily(Family):
    def batcher(self, store: EventStore) -> Batcher:
        model = self.config.model
        compares = self.parts.traits.reads_history and bool(model.summary_dim or model.match_scale)
        histories = self._histories(store, 0, compares)
        position = list[DerivedFeature]()
        if model.position == "gap" and histories.timed:
            position.append(TimeGap(model.position_dim))
        elif model.position in ("gap", "index"):
            position.append(EventsBack(model.position_dim, self.data.max_history))
        return Batcher(
            histories, position + self._derived(histories), self._pair_features(histories)
        )

    def stream(self, split: Split, batcher: Batcher) -> TrainingStream:
        size = self.train.batch_size
        if size == DEFAULT_BATCH_SIZE:
            size = fitted_batch_size(self.train, len(split), 1)
        stream = PackStream if compares_requests(split.store, self.train) else TrainingStream
        return stream(split, batcher, size, self.train, self.config.seed)

    def model(self, batcher: Batcher) -> ClickModel:
        model = self.config.model
        tables = input_tables(model, self.parts.traits, batcher)
        widths = ", ".join(f"{table.name} {table.width}" for table in tables.token)
        self.parts.check_block(self.encoder, tables.token_dim, f" ({widths})", "model.item_dim")
        return self._with_head(
            partial(ClickModel, tables),
            batcher,
            summary=(HistorySummary, model.summary_dim),
            matches=(Matches, model.match_scale),
            product=(ItemProduct, model.product_scale),
        )
