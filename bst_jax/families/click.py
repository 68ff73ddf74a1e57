"""This module has the click family: BST, its baselines, and any encoder that a user writes.

A *family* is one kind of model, with its batches, its loss and its scorer. The models of this one
encode the history anew for each target, since the two are read together.
"""

from functools import partial

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.data.batches.rounds import Rounds, RoundShape, RowRounds
from bst_jax.data.batches.stream import TrainingStream, fitted_batch_size
from bst_jax.data.batches.stream_factories import row_stream
from bst_jax.data.derived.interface import DerivedFeature
from bst_jax.data.derived.positions import EventsBack, TimeGap
from bst_jax.data.store.events import EventStore
from bst_jax.families.row_family import Additions, RowFamily
from bst_jax.families.tables import input_tables
from bst_jax.model.additions import HistorySummary, ItemProduct, Matches
from bst_jax.model.click_model import ClickModel
from bst_jax.settings import DEFAULT_BATCH_SIZE


class ClickFamily(RowFamily):
    """This family builds a `ClickModel`, and batches in which each row has its own history."""

    ignored_keys = ("era_dim", "candidates")

    def batcher(self, store: EventStore) -> Batcher:
        settings = self.config.model
        has_comparing_addition = bool(settings.summary_dim or settings.match_scale)
        compares_items = self.parts.traits.reads_history and has_comparing_addition
        histories = self._histories(store, context=0, compares_items=compares_items)
        derived = self._position_features(histories) + self._derived_features(histories)
        return Batcher(histories, derived, self._pair_features(histories))

    def stream(self, split: Split, batcher: Batcher) -> TrainingStream:
        batch_size = self.train.batch_size
        if batch_size == DEFAULT_BATCH_SIZE:  # Only the default size shrinks for a small log.
            batch_size = fitted_batch_size(self.train, len(split), multiple=1)
        return row_stream(split, batcher, batch_size, self.train, self.config.seed)

    def rounds(self, batcher: Batcher, shape: RoundShape) -> Rounds:
        return RowRounds(batcher, shape, self.train)

    def model(self, batcher: Batcher) -> ClickModel:
        settings = self.config.model
        tables = input_tables(settings, self.parts.traits, batcher)
        widths = ", ".join(f"{table.name} {table.width}" for table in tables.token)
        self.parts.check_block(self.encoder, tables.token_dim, "model.item_dim", f" ({widths})")

        additions: Additions = {}
        if settings.summary_dim:
            additions["summary"] = HistorySummary(settings.summary_dim)
        if settings.match_scale:
            additions["matches"] = Matches(settings.match_scale)
        if settings.product_scale:
            additions["product"] = ItemProduct(settings.product_scale)
        return self._click_model(partial(ClickModel, tables), batcher, additions)

    def _position_features(self, histories: Histories) -> list[DerivedFeature]:
        """Returns the feature that each token's position embedding is looked up by, if any.

        The paper's position is the time gap to the target. Where the histories have no times, the
        number of events back stands in for it.
        """
        settings = self.config.model
        if settings.position == "gap" and histories.timed:
            return [TimeGap(settings.position_dim)]
        if settings.position in ("gap", "index"):
            return [EventsBack(settings.position_dim, self.data.max_history)]
        return []
