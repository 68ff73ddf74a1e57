"""This module has the timeline family, which encodes a window of events once for many examples.

A *family* is one kind of model, with its batches, its loss and its scorer. A *window* is a run of
consecutive events, of one user or of several, that serves many targets. model/timeline/ explains
the model.
"""

from functools import partial

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.rounds import Rounds, RoundShape, RowRounds, WindowRounds
from bst_jax.data.batches.stream import TrainingStream, fitted_batch_size
from bst_jax.data.batches.stream_factories import row_stream, window_stream
from bst_jax.data.batches.windows import WindowBatcher
from bst_jax.data.derived.interface import DerivedFeature
from bst_jax.data.derived.positions import Clock
from bst_jax.data.store.events import EventStore
from bst_jax.families.row_family import Additions, RowFamily
from bst_jax.families.tables import window_tables
from bst_jax.model.click_model import ClickModel
from bst_jax.model.timeline.additions import TimelineMatches, TimelineProduct
from bst_jax.model.timeline.model import TimelineModel
from bst_jax.scoring.timeline import TimelineScorer


class TimelineFamily(RowFamily):
    """This family builds a `TimelineModel`, and batches of windows wherever the log allows it."""

    title = "The timeline model"
    scorer_class = TimelineScorer
    ignored_keys = ("era_dim", "candidates", "position_dim", "summary_dim")

    def batcher(self, store: EventStore) -> Batcher:
        histories = self._histories(store, self.encoder.context, compares_items=True)
        derived: list[DerivedFeature] = []
        if self.config.model.position == "gap" and histories.timed:
            derived.append(Clock())
        derived += self._derived_features(histories)
        pair_features = self._pair_features(histories)

        # In a window, an event must have the same codes in every history that holds it. That rules
        # out ready-made histories (which the log lists in a column of each row), and features that
        # describe an event relative to the target.
        is_ready_made = bool(histories.columns)
        depends_on_target = any(feature.relates_past_to_target for feature in derived)
        if is_ready_made or depends_on_target:
            return Batcher(histories, derived, pair_features)
        return WindowBatcher(histories, derived, pair_features)

    def stream(self, split: Split, batcher: Batcher) -> TrainingStream:
        batch_size = fitted_batch_size(self.train, len(split), multiple=self.train.batch_windows)
        make_stream = window_stream if isinstance(batcher, WindowBatcher) else row_stream
        return make_stream(split, batcher, batch_size, self.train, self.config.seed)

    def rounds(self, batcher: Batcher, shape: RoundShape) -> Rounds:
        make_rounds = WindowRounds if isinstance(batcher, WindowBatcher) else RowRounds
        return make_rounds(batcher, shape, self.train)

    def model(self, batcher: Batcher) -> ClickModel:
        settings = self.config.model
        self.parts.check_block(self.encoder, self.encoder.hidden_dim, "model.hidden_dim")
        make_model = partial(
            TimelineModel,
            window_tables(settings, self.parts.traits, batcher),
            max_history=self.data.max_history,
            ordered=settings.position != "none",
        )
        additions: Additions = {}
        if settings.match_scale:
            additions["matches"] = TimelineMatches(settings.match_scale)
        if settings.product_scale:
            additions["product"] = TimelineProduct(settings.product_scale)
        return self._click_model(make_model, batcher, additions)
