"""Joining targets and their histories into batches."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bst_jax.core.batch import DISPLAY_POSITION, UNKNOWN, Batch
from bst_jax.data.batches.fields import Fields
from bst_jax.data.batches.histories import EventHistories, Histories, Spans
from bst_jax.data.derived.interface import (
    DerivedFeature,
    Located,
    PairFeature,
    Pairs,
    Past,
    Targets,
)
from bst_jax.data.draws import IdDropout


class Examples(NamedTuple):
    rows: np.ndarray  # the event that gives the user, the time and the context
    item_rows: np.ndarray  # the event that gives the item and its features
    labels: np.ndarray


class Batcher:
    def __init__(
        self,
        histories: Histories,
        derived: Sequence[DerivedFeature] = (),
        pair_features: Sequence[PairFeature] = (),
    ) -> None:
        self.histories, self.store, self.data = histories, histories.store, histories.data
        self.fields, self.pair_features = Fields(self.store, derived), pair_features
        self._reads_positions = True

    def at_top(self) -> Self:
        """A batcher that puts each of the store's rows at the top position, as `rank` does."""
        own = copy.copy(self)
        own._reads_positions = False
        return own

    def adding(self, feature: PairFeature) -> Self:
        own = copy.copy(self)
        own.pair_features = (*self.pair_features, feature)
        return own

    def gather(self, examples: Examples, dropout: IdDropout | None = None) -> Batch:
        """A batch of every field. Training passes its `dropout`."""
        past = self.histories.past_of(examples.rows, training=dropout is not None)
        targets = self.targets(examples.rows, examples.item_rows, training=dropout is not None)
        if dropout:
            dropout.apply(past.codes, "history")
            dropout.apply(targets.codes, "target")
        return self.complete(past, self.with_pairs(targets, examples.rows))

    def candidates(self, row: int, item_rows: np.ndarray) -> Batch:
        """Many items for the user, time and context of one row. They share its one history."""
        rows = np.full_like(item_rows, row)
        targets = self.with_pairs(self.targets(rows, item_rows, training=False), rows)
        return self.complete(self.histories.past_of(np.array([row])), targets)

    def sample(self) -> Batch:
        """A batch of one row, which shows the fields and their shapes."""
        row = self.store.train_rows[:1]
        return self.candidates(row[0], row)

    def for_scoring(
        self, histories: EventHistories, spans: Spans, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        """A batch, and each target's row in it. There is a span for each target, or one for all."""
        past = histories.past_in(spans, targets.times[: len(spans.users)])
        return self.complete(past, targets), slice(None)

    def targets(self, rows: np.ndarray, item_rows: np.ndarray, training: bool) -> Targets:
        store = self.store
        codes = {
            name: store.target_codes(
                name, item_rows if name in self.fields.item else rows, training
            )
            for name in store.schema.fields
        }
        if not self._reads_positions:
            codes |= {name: np.full_like(codes[name], UNKNOWN) for name in store.schema.top_codes}
        elif bias := store.schema.position_bias:
            codes[DISPLAY_POSITION] = bias.codes(store["shown"].take(rows))[:, None]
        return Targets(codes, store.items.take(item_rows), store.times.take(rows))

    def with_pairs(self, targets: Targets, rows: np.ndarray) -> Targets:
        """For targets of the store's own rows."""
        if not self.pair_features:
            return targets
        return self.paired(targets, self.pairs_of(rows, targets.items))

    def pairs_of(self, rows: np.ndarray, items: np.ndarray) -> Pairs:
        users, times = (self.store[name].take(rows) for name in ("user", "time"))
        located = Located(self.store, items)
        return Pairs(located, users, self.histories.stops_of(rows), times, located)

    def paired(self, targets: Targets, pairs: Pairs) -> Targets:
        values = {feature.field: feature.values(pairs) for feature in self.pair_features}
        return targets._replace(codes=targets.codes | values)

    def complete(self, past: Past, targets: Targets) -> Batch:
        """Hides the target's action, adds the derived features, and zeroes the padding.

        A target without a position is put at the top.
        """
        unknown = np.full_like(targets.codes["item"], UNKNOWN)
        target = targets.codes | {"action": unknown}
        if self.store.schema.position_bias:
            target.setdefault(DISPLAY_POSITION, unknown)
        for name, top in self.store.schema.top_codes.items():
            target[name] = np.where(target[name] == UNKNOWN, top, target[name])
        history = {name: (codes.T * past.mask.T).T for name, codes in past.codes.items()}
        for name in self.store.list_fields.intersection(history):
            width = max(history[name].shape[2], target[name].shape[1])
            history[name], target[name] = (
                widened(history[name], width),
                widened(target[name], width),
            )
        return self.fields.with_derived(
            past._replace(codes=history), targets._replace(codes=target)
        )


def widened(lists: np.ndarray, width: int) -> np.ndarray:
    return np.pad(lists, [(0, 0)] * (lists.ndim - 1) + [(0, width - lists.shape[-1])])
