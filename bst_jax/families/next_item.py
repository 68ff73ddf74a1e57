"""The next-item model: the timeline's windows, and a softmax over the catalogue for each basket."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.core.imports import imported
from bst_jax.data.batches.basket_stream import BasketStream
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import histories_in
from bst_jax.data.batches.stream import TrainingStream, fitted_batch_size
from bst_jax.data.batches.windows import WindowBatcher
from bst_jax.data.derived.positions import NOW, Era
from bst_jax.data.derived.repeats import RepeatCounts
from bst_jax.data.store.events import EventStore
from bst_jax.families.timeline import TimelineFamily
from bst_jax.model.click_model import ClickModel
from bst_jax.model.layers import ClickHead
from bst_jax.model.next_item.model import NextItemModel, with_logits_raised
from bst_jax.model.own_parts import refuse_leaky_head
from bst_jax.scoring.next_item import NextItemScorer
from bst_jax.second_stage.counts_and_rank import CountsAndRank
from bst_jax.second_stage.interface import SecondStage
from bst_jax.training.basket_loss import own_loss, softmax_loss
from bst_jax.training.losses import Objective
from bst_jax.training.step import Params


class NextItemFamily(TimelineFamily):
    title = "The next-item model"
    scorer_class = NextItemScorer
    predicts_labels = False
    affordable_scores = 1_000_000_000
    ignored_keys = ("position_dim", "summary_dim", "match_scale", "product_scale", "quantile_scale")

    def batcher(self, store: EventStore) -> Batcher:
        """All of an item's features are in its token."""
        data, era_dim = self.data, self.config.model.era_dim
        histories = histories_in(store, data, self.encoder.context, store.schema.fields_of("item"))
        events = histories.of_events("The next-item model needs events: use the recipe :timeline.")
        if store.outcomes:
            raise UserError(
                "The next-item model predicts items, not outcomes. Unset data.columns.labels."
            )
        if data.item_trends or data.features.derived:
            raise UserError(
                "An item has one vector in the next-item model, whoever asks and when. Unset "
                "data.item_trends and data.features.derived."
            )
        derived = self._clock(events)
        if era_dim:  # Under a split by user, validation and test do not lie after training.
            derived.append(Era(store, era_dim, of_targets=data.split.by == "time"))
        return WindowBatcher(events, derived, [RepeatCounts()])

    def stream(self, split: Split, batcher: Batcher) -> TrainingStream:
        baskets = Baskets(batcher, split.events)
        size = fitted_batch_size(self.train, len(baskets), self.train.batch_windows)
        rate = self.train.id_dropout_rate * self._dropout_factor(batcher.store)
        train = replace(self.train, id_dropout_rate=rate)
        return BasketStream(baskets, batcher, size, train, self.config.seed)

    def model(self, batcher: Batcher) -> ClickModel:
        """The context is unknown when items are recommended, so only users' features stay."""
        model, tables, fields = self.config.model, self._tables(batcher), batcher.fields
        other = tuple(table for table in tables.other if table.field in (*fields.user, NOW))
        if (head := self.parts.head(self.encoder.hidden_dim)) is not None:
            refuse_leaky_head(head, self.encoder.hidden_dim + 1)
        encoder = self.parts.encoder(head=head)
        rate = encoder.dropout_rate * self._dropout_factor(batcher.store)
        return NextItemModel(
            replace(tables, other=other),
            encoder.clone(dropout_rate=rate),
            ClickHead(),
            dtype=model.dtype,
            matmul_precision=model.matmul_precision,
            item_fields=tuple(table.field for table in tables.token if table.field in fields.item),
            items=batcher.store.schema.fields["item"].in_training,
            **self._order(),
        )

    def second_stage(self, arrays: Mapping[str, np.ndarray] | None = None) -> SecondStage:
        if not self.config.model.candidates:
            return SecondStage()
        config = self.config
        stage = CountsAndRank(config.model.candidates, config.seed, self.train.learning_rate)
        return stage if arrays is None else stage.loaded(arrays)

    def inherited(self, params: Params, earlier: EventStore, store: EventStore) -> Params:
        """A larger catalogue would lower every logit, and the second stage reads their level."""
        items_before = earlier.schema.fields["item"].in_training
        items_now = store.schema.fields["item"].in_training
        return with_logits_raised(params, math.log(items_now / items_before))

    def objective(self, model: ClickModel) -> Objective:
        if self.train.loss == "cross_entropy":
            return softmax_loss
        if ":" not in self.train.loss:
            raise UserError(
                "The next-item model has a softmax as its loss. Unset train.loss, or name one of "
                "your own as module:function."
            )
        return partial(own_loss, imported(self.train.loss, "train.loss"))

    def _dropout_factor(self, store: EventStore) -> float:
        """The more events an item has, the less its vector can overfit."""
        events = store.schema.splits["train"].positives / store.schema.fields["item"].in_training
        return min((self.train.dropout_events or events) / events, 1) ** 0.5
