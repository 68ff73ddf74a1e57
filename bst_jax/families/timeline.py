"""The timeline model, which encodes a window of events once for all the examples in it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from bst_jax.core.batch import CLOCK, WINDOW_STOP, WINDOW_USER, Batch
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
from bst_jax.families.scorer import Scorer, call_size, rows_of
from bst_jax.families.tables import input_tables
from bst_jax.model.click_model import ClickModel
from bst_jax.model.embedding import InputTables
from bst_jax.model.timeline.additions import TimelineMatches, TimelineProduct
from bst_jax.model.timeline.encoder import CACHE
from bst_jax.model.timeline.model import TimelineModel
from bst_jax.training.step import Params

WINDOWS_A_CALL = 16


class TimelineScorer(Scorer):
    def __init__(self, model: ClickModel, params: Params) -> None:
        super().__init__(model, params)
        self._cache = jax.jit(lambda *args: model.apply(*args, mutable=[CACHE])[1])

    def logits(self, batch: Batch) -> np.ndarray:
        """It takes windows too. A history that several calls share is encoded once."""
        if WINDOW_STOP in batch.target:
            return self._by_windows(self._logits, batch)
        batch, variables = self.model.tables.fields_read(batch), {"params": self.params}
        if len(batch.mask) == 1 and len(batch.target["item"]) > call_size(batch):
            variables |= self._cache(variables, batch._replace(target=rows_of(batch.target, 0, 1)))
        return self._by_rows(variables, batch)

    def _by_windows(self, function: Callable[[dict, Batch], jax.Array], batch: Batch) -> np.ndarray:
        batch, windows, calls = self.model.tables.fields_read(batch), len(batch.mask), []
        by_window = jax.tree.map(lambda x: x.reshape(windows, -1, *x.shape[1:]), batch)
        for start in range(0, windows, WINDOWS_A_CALL):
            part = rows_of(by_window, start, WINDOWS_A_CALL)
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), part)
            calls.append(function({"params": self.params}, flat))
        return np.concatenate(jax.device_get(calls))[: len(batch.target["item"])]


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
