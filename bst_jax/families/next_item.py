"""This module has the next-item family, which predicts the items of each user's next basket.

A *family* is one kind of model, with its batches, its loss and its scorer. A *basket* is one user's
positive events at one timestamp, such as the lines of an order. Like the timeline model, this one
is trained on *windows*: runs of consecutive events that many histories share. Its loss is a softmax
over the catalogue for each basket. An *era* is one part of the training period, which is embedded
so that the model can learn fashions.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.core.imports import import_reference
from bst_jax.data.batches.baskets import Baskets, estimate_training_baskets, excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import build_histories
from bst_jax.data.batches.rounds import BasketRounds, Rounds, RoundShape
from bst_jax.data.batches.stream import TrainingStream, fitted_batch_size
from bst_jax.data.batches.stream_factories import basket_stream
from bst_jax.data.batches.windows import WindowBatcher
from bst_jax.data.counting.known_baskets import shared_baskets
from bst_jax.data.counting.neighbours import find_neighbours
from bst_jax.data.counting.spectral import spectral_embeddings
from bst_jax.data.derived.interface import DerivedFeature
from bst_jax.data.derived.positions import BASKET_ERA, Clock, Era
from bst_jax.data.derived.repeats import RepeatCounts
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.train_share import training_items
from bst_jax.families.family import Family
from bst_jax.families.tables import window_tables
from bst_jax.model.base import Model
from bst_jax.model.custom_parts import refuse_leaky_head
from bst_jax.model.embedding import InputTables
from bst_jax.model.next_item.model import NextItemModel, with_logits_raised
from bst_jax.scoring.next_item import NextItemScorer
from bst_jax.second_stage.counts_and_rank import CountsAndRank
from bst_jax.second_stage.interface import SecondStage
from bst_jax.training.basket_loss import basket_labels, custom_loss, softmax_loss
from bst_jax.training.losses import MainLabels, Objective
from bst_jax.training.state import Params
from bst_jax.training.tables import AddedRows

# A spectral embedding starts with this root mean square. That is ten times the random part's, so
# the optimizer's first steps do not wipe it out.
_SPECTRAL_SIZE = 0.1


class NextItemFamily(Family):
    """This family builds a `NextItemModel`, its batches of baskets, and its second stage."""

    title = "The next-item model"
    scorer_class = NextItemScorer
    predicts_labels = False
    max_ranking_scores = 1_000_000_000  # One matrix product scores the whole catalogue.
    ignored_keys = ("position_dim", "summary_dim", "match_scale", "product_scale", "quantile_scale")

    def batcher(self, store: EventStore) -> Batcher:
        """Returns a batcher of windows, in which all of an item's features are in its token."""
        settings = self.config.model
        item_fields = store.schema.fields_of("item")
        histories = build_histories(
            store, self.data, self.encoder.context, item_fields
        ).require_events("The next-item model needs events: use the recipe :timeline.")
        if store.outcomes:
            raise UserError(
                "The next-item model predicts items, not outcomes. Unset data.columns.labels."
            )
        if self.data.item_trends or self.data.features.derived:
            raise UserError(
                "An item has one vector in the next-item model, whoever asks and when. Unset "
                "data.item_trends and data.features.derived."
            )

        derived: list[DerivedFeature] = []
        if settings.position == "gap" and histories.timed:
            derived.append(Clock())
        if settings.era_dim:
            # Scoring always gives the basket the last era. That is only right under a split by
            # time, where validation and test lie after training.
            is_split_by_time = self.data.split.by == "time"
            derived.append(Era(store, settings.era_dim, of_targets=is_split_by_time))
        return WindowBatcher(histories, derived, [RepeatCounts()])

    def stream(self, split: Split, batcher: Batcher) -> TrainingStream:
        baskets = Baskets(batcher, split.events)
        batch_size = fitted_batch_size(self.train, len(baskets), multiple=self.train.batch_windows)
        factor = self._regularisation_factor(batcher)
        train = replace(
            self.train,
            id_dropout_rate=factor * self.train.id_dropout_rate,
            following_share=factor * self.train.following_share,
        )
        return basket_stream(baskets, batcher, batch_size, train, self.config.seed)

    def rounds(self, batcher: Batcher, shape: RoundShape) -> Rounds:
        # A round ends at the present, so what follows most of its baskets is not known yet.
        return BasketRounds(batcher, shape, replace(self.train, following_share=0.0))

    def round_shape(self, dataset: Dataset) -> RoundShape:
        baskets = Baskets(dataset.batcher, dataset.splits["train"].events)
        return replace(
            super().round_shape(dataset),
            examples_per_event=baskets.examples_per_event,
            largest_basket=baskets.max_size,
            excludes_seen=excludes_seen(dataset.batcher),
        )

    def model(self, batcher: Batcher) -> NextItemModel:
        settings = self.config.model
        fields = batcher.fields
        hidden_dim = self.encoder.hidden_dim
        self.parts.check_block(self.encoder, hidden_dim, "model.hidden_dim")

        # Context features, such as the device, are unknown when items are recommended. So of the
        # features outside the tokens, only the user's features and the basket's era stay.
        tables = window_tables(settings, self.parts.traits, batcher)
        user_tables = tuple(
            table for table in tables.other if table.field in (*fields.user, BASKET_ERA)
        )
        item_fields = tuple(table.field for table in tables.token if table.field in fields.item)

        custom_head = self.parts.head(outputs=hidden_dim)
        if custom_head is not None:
            # A head reads the state and the history's length.
            refuse_leaky_head(custom_head, width=hidden_dim + 1)
        encoder = self.parts.encoder(head=custom_head)
        dropout_rate = encoder.dropout_rate * self._regularisation_factor(batcher)

        return NextItemModel(
            tables=replace(tables, other=user_tables),
            encoder=encoder.clone(dropout_rate=dropout_rate),
            max_history=self.data.max_history,
            ordered=settings.position != "none",
            item_fields=item_fields,
            catalogue_size=_catalogue_size(batcher.store),
            dtype=settings.dtype,
            matmul_precision=settings.matmul_precision,
        )

    def objective(self, model: Model) -> Objective:
        if self.train.loss == "cross_entropy":
            return softmax_loss
        if ":" not in self.train.loss:
            raise UserError(
                "The next-item model has a softmax as its loss. Unset train.loss, or name one of "
                "your own as module:function."
            )
        return partial(custom_loss, import_reference(self.train.loss, "train.loss"))

    def main_labels(self, model: Model) -> MainLabels:
        return basket_labels

    def second_stage(self, arrays: Mapping[str, np.ndarray] | None = None) -> SecondStage:
        """Returns the stage that reranks the best `model.candidates` items, if that key is set."""
        candidates = self.config.model.candidates
        if not candidates:
            return SecondStage()
        stage = CountsAndRank(candidates, self.config.seed)
        return stage if arrays is None else stage.loaded(arrays)

    def first_rows(self, batcher: Batcher, tables: InputTables) -> dict[str, AddedRows]:
        """Returns the items' spectral embeddings from the training baskets, if they are wanted."""
        if not self.train.spectral_init:
            return {}
        items = next(table for table in tables.token if table.field == "item")
        neighbours = find_neighbours(shared_baskets(batcher.histories, "valid"), items.rows)
        codes, vectors = spectral_embeddings(neighbours, items.width)
        return {items.name: AddedRows(codes.astype(np.int32), _SPECTRAL_SIZE * vectors)}

    def adapt_params(self, params: Params, earlier: EventStore, store: EventStore) -> Params:
        """Raises the logits by as much as a larger catalogue would lower them.

        A logit has log(the catalogue's size) subtracted, so new items would lower all logits. The
        second stage reads their absolute values, which therefore must not move.
        """
        growth = _catalogue_size(store) / _catalogue_size(earlier)
        return with_logits_raised(params, math.log(growth))

    def _regularisation_factor(self, batcher: Batcher) -> float:
        """Returns a factor of at most 1 for dropout and soft labels, which is lower on dense logs.

        The more examples there are, the less an item's vector can overfit. A basket is one example,
        however large. With four times `train.dropout_events` for each item, the factor is ½.
        """
        if not self.train.dropout_events:
            return 1.0
        item_count = len(training_items(batcher.store, batcher.data))
        baskets_per_item = estimate_training_baskets(batcher) / item_count
        return (self.train.dropout_events / max(baskets_per_item, self.train.dropout_events)) ** 0.5


def _catalogue_size(store: EventStore) -> int:
    """Returns the number of items in the training period, whatever `data.train_share` is."""
    return store.schema.fields["item"].in_training
