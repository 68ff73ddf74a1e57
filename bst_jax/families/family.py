"""What a family gives: its batches, its model and loss, its scorer, and how it is measured."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax.config.defaults import default_config
from bst_jax.config.overrides import flatten
from bst_jax.config.recipes import nearest_recipe
from bst_jax.core.batch import IDENTITY, LABEL
from bst_jax.core.errors import UserError
from bst_jax.core.imports import imported
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories, histories_in
from bst_jax.data.batches.pack_stream import compares_requests
from bst_jax.data.batches.stream import TrainingStream
from bst_jax.data.derived.counts import Identity, ItemCounts, LatestClickPosition, UserCounts
from bst_jax.data.derived.crosses import Crosses
from bst_jax.data.derived.interface import DerivedFeature, PairFeature
from bst_jax.data.derived.trends import ItemTrends
from bst_jax.data.store.events import EventStore
from bst_jax.families.parts import Parts
from bst_jax.model.click_model import ClickModel
from bst_jax.model.counts import ItemCountInputs, UserCountInputs
from bst_jax.model.encoders import ENCODERS
from bst_jax.model.interfaces import Traits
from bst_jax.model.layers import ClickHead
from bst_jax.model.own_parts import LabelledHead, refuse_leaky_head
from bst_jax.model.position_bias import PositionDiscount
from bst_jax.model.quantiles import Quantile
from bst_jax.scoring.scorer import Scorer
from bst_jax.second_stage.interface import SecondStage
from bst_jax.settings import DataSettings, TrainSettings
from bst_jax.training.compilation import reused
from bst_jax.training.losses import LOSSES, Objective, batch_loss
from bst_jax.training.step import Params

_PART_KEYS = {key for encoder in ENCODERS.values() for key in Traits.of(encoder).config_keys}
_HISTORY_KEYS = {
    "position",
    "position_dim",
    "action_dim",
    "summary_dim",
    "match_scale",
    "product_scale",
}


class Family(ABC):
    """Its defaults suit a model that gives each row a logit for each label."""

    title = ""  # in reports, if the encoder's name says too little
    scorer_class: type[Scorer] = Scorer
    predicts_labels = True  # False: it ranks the catalogue, whether the log has labels or not
    # Without train.ranking_users, a split gets as many users as have this many scores in all.
    affordable_scores = 1_500_000
    ignored_keys: tuple[str, ...] = ("era_dim", "candidates")  # of `model.`

    def __init__(self, config: ConfigDict, parts: Parts) -> None:
        self.config, self.parts, self.encoder = config, parts, parts.encoder()
        self.data, self.train = DataSettings.of(config.data), TrainSettings.of(config.train)

    @abstractmethod
    def batcher(self, store: EventStore) -> Batcher: ...

    @abstractmethod
    def stream(self, split: Split, batcher: Batcher) -> TrainingStream: ...

    @abstractmethod
    def model(self, batcher: Batcher) -> ClickModel: ...

    def objective(self, model: ClickModel) -> Objective:
        name, labels = self.train.loss, model.labels if len(model.labels) > 1 else ()
        if name not in LOSSES and ":" not in name:
            raise UserError(
                f"train.loss cannot be {name!r}. Use one of: {', '.join(LOSSES)}; or "
                "module:function."
            )
        weights = dict(zip(labels, self.train.label_weights or [1.0] * len(labels), strict=False))
        loss = LOSSES.get(name) or imported(name, "train.loss")
        return partial(batch_loss, loss, weights, self.train.request_weight)

    def scorer(self, model: ClickModel, params: Params) -> Scorer:
        """A sweep's trials share its compiled functions."""
        make = partial(self.scorer_class, model, {})
        scorer = copy.copy(reused(self.identity(model), make, may_clear=False))
        scorer.params = params
        return scorer

    def second_stage(self, arrays: Mapping[str, np.ndarray] | None = None) -> SecondStage:
        """Without the `arrays` of one that was kept, it has yet to be fitted."""
        return SecondStage()

    def inherited(self, params: Params, earlier: EventStore, store: EventStore) -> Params:
        """Adapts weights that were trained on the `earlier` store to score alike on this one."""
        return params

    def identity(self, model: ClickModel) -> tuple:
        """What tells apart the programs of two models."""
        return repr(model), *self.parts.classes.values()

    def dataset(self, store: EventStore) -> Dataset:
        return Dataset(self.batcher(store), self.train, self.stream)

    def key_warnings(self) -> list[str]:
        """For keys that the model does not read, and that no default or recipe has set."""
        model, traits = self.config.model, self.parts.traits
        read = self.parts.keys_read() - set(model.options)
        if model.mlp_dropout:
            read.add("dropout_rate")
        ignored = (_PART_KEYS - read).union(self.ignored_keys)
        if not traits.reads_history:
            ignored |= _HISTORY_KEYS
        if traits.is_baseline and not model.baseline_position:
            ignored.add("position")
        usual = [flatten(own.model) for own in (nearest_recipe(self.config), default_config())]
        return [
            f"model.{key} is {model[key]!r}, but the model {model.name} ignores that key."
            for key in sorted(ignored)
            if all(model[key] != own[key] for own in usual)
        ]

    def _histories(self, store: EventStore, context: int, compares_items: bool) -> Histories:
        raw_ids = [IDENTITY] if compares_items and self.data.live_counts else []
        return histories_in(store, self.data, context, raw_ids)

    def _pair_features(self, histories: Histories) -> list[PairFeature]:
        features: list[PairFeature] = [Identity()] if IDENTITY in histories.fields else []
        if self.data.counts_live and histories.timed:
            features += [ItemCounts(self.data.item_delay), UserCounts()]
            if bias := histories.store.schema.position_bias:
                features.append(LatestClickPosition(bias))
        return features

    def _derived(self, histories: Histories) -> list[DerivedFeature]:
        """The derived features that the config asks for, other than positions."""
        data, store, derived = self.data, histories.store, list[DerivedFeature]()
        if data.item_trends and not data.live_counts and histories.timed:
            derived.append(ItemTrends(store, self.config.model.trend_dim))
        for reference in data.features.derived:
            derived.append(imported(str(reference), "data.features.derived", DerivedFeature)(store))
        return [*derived, Crosses(store, data)]

    def _quantiles(self, store: EventStore) -> list[tuple[str, Quantile]]:
        """An input of the MLP for each numeric feature that has several buckets."""
        scale = self.config.model.quantile_scale
        return [
            (f"{field}_quantile", Quantile(field, len(info.edges) + 1, scale))
            for field, info in store.schema.fields.items()
            if scale and info.edges
        ]

    def _with_head(
        self, make: Callable[..., ClickModel], batcher: Batcher, **additions: Any
    ) -> ClickModel:
        """`make` gets a `ClickModel`'s fields, but for its tables. An addition of 0 is left out."""
        keys, labels = self.config.model, batcher.store.outcomes or (LABEL,)
        # Under a softmax, which ignores the logits' level, dropout would spoil the calibration.
        compares = compares_requests(batcher.store, self.train)
        rate = keys.dropout_rate if keys.mlp_dropout and not compares else 0.0
        own = self.parts.head(len(labels))
        sized = additions.items() if self.parts.traits.reads_history else ()
        counts = {feature.field for feature in batcher.pair_features}
        counted = [
            (part.field, part())
            for part in (ItemCountInputs, UserCountInputs)
            if part.field in counts
        ]
        of_history = [(name, part(size)) for name, (part, size) in sized if size]
        discount = None
        if bias := batcher.store.schema.position_bias:
            discount = PositionDiscount(tuple(bias.attention), tuple(bias.exempt_labels))
        model = make(
            encoder=self.encoder,
            head=ClickHead(keys.mlp_dims, rate, labels)
            if own is None
            else LabelledHead(own, labels),
            additions=(*of_history, *counted, *self._quantiles(batcher.store)),
            dtype=keys.dtype,
            matmul_precision=keys.matmul_precision,
            compares_requests=compares,
            discount=discount,
        )
        if own is not None:
            outputs, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), batcher.sample())
            refuse_leaky_head(own, sum(x.shape[1] for x in outputs.mlp_inputs.values()))
        return model
