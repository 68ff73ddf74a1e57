"""The timeline model, which encodes a window of events once for all the examples in it."""

from dataclasses import replace
from functools import partial
from typing import Any

from bst_jax.core.batch import CLOCK, WINDOW_STOP, WINDOW_USER
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.data.batches.pack_stream import PackStream, compares_requests
from bst_jax.data.batches.stream import TrainingStream, fitted_batch_size
from bst_jax.data.batches.window_stream import WindowStream
from bst_jax.data.batches.windows import WindowBatcher
from bst_jax.data.derived.interface import DerivedFeature
from bst_jax.data.derived.positions import Clock
from bst_jax.data.store.events import EventStore
from bst_jax.families.family import Family
from bst_jax.families.tables import input_tables
from bst_jax.model.click_model import ClickModel
from bst_jax.model.embedding import InputTables
from bst_jax.model.timeline.additions import TimelineMatches, TimelineProduct
from bst_jax.model.timeline.model import TimelineModel
from bst_jax.scoring.timeline import TimelineScorer


class TimelineFamily(Family):
    title = "The timeline model"
    scorer_class = TimelineScorer
    ignored_keys: tuple[str, ...] = ("era_dim", "candidates", "position_dim", "summary_dim")

    def batcher(self, store: EventStore) -> Batcher:
        histories = self._histories(store, self.encoder.context, compares_items=True)
        derived = self._clock(histories) + self._derived(histories)
        # In a window, an event must have the same codes in every history that holds it.
        own_past = histories.columns or any(feature.relates_past_to_target for feature in derived)
        batcher = Batcher if own_past else WindowBatcher
        return batcher(histories, derived, self._pair_features(histories))

    def stream(self, split: Split, batcher: Batcher) -> TrainingStream:
        size = fitted_batch_size(self.train, len(split), self.train.batch_windows)
        stream = PackStream if compares_requests(split.store, self.train) else TrainingStream
        if isinstance(batcher, WindowBatcher):
            stream = WindowStream
        return stream(split, batcher, size, self.train, self.config.seed)

    def model(self, batcher: Batcher) -> ClickModel:
        return self._with_head(
            partial(TimelineModel, self._tables(batcher), **self._order()),
            batcher,
            matches=(TimelineMatches, self.config.model.match_scale),
            product=(TimelineProduct, self.config.model.product_scale),
        )

    def _clock(self, histories: Histories) -> list[DerivedFeature]:
        return [Clock()] if self.config.model.position == "gap" and histories.timed else []

    def _tables(self, batcher: Batcher) -> InputTables:
        self.parts.check_block(self.encoder, self.encoder.hidden_dim, "", "model.hidden_dim")
        tables = input_tables(self.config.model, self.parts.traits, batcher)
        return replace(tables, sinusoid_dim=0, raw=(*tables.raw, CLOCK, WINDOW_USER, WINDOW_STOP))

    def _order(self) -> dict[str, Any]:
        return {
            "max_history": self.data.max_history,
            "ordered": self.config.model.position != "none",
        }
