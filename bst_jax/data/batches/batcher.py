"""The batcher joins targets and their histories into the `Batch` that a model reads.

A *target* is the item that an example scores, with its user and context. Training, evaluation and
serving all finish their batches in `Batcher.complete`, so a model sees the same inputs in each.

The *store* is the prepared log, with one row for each event, sorted by user and time. A *field* is
one input of the model, such as the item, and its *codes* are rows of its embedding table. A
*display position* is the place in its list at which an item was shown.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from bst_jax.core.batch import DISPLAY_POSITION, UNKNOWN, Batch
from bst_jax.data.batches.fields import Fields
from bst_jax.data.batches.histories import EventHistories, Histories, Spans, short_length
from bst_jax.data.batches.shared_histories import share_histories
from bst_jax.data.derived.crosses import Crosses
from bst_jax.data.derived.interface import (
    DerivedFeature,
    PairFeature,
    Pairs,
    Past,
    StoreItems,
    Targets,
)
from bst_jax.data.draws import IdDropout
from bst_jax.data.store.events import EventStore

# Fewer targets than this go into one batch of the usual shape, since another would need compiling.
MANY_TARGETS = 2048


class PartOfTargets(NamedTuple):
    """A `PartOfTargets` holds some of the targets that are to be scored."""

    batch: Batch
    rows: np.ndarray | slice  # the row of each of those targets in the batch
    targets: np.ndarray | slice = slice(None)  # which ones they are


class Examples(NamedTuple):
    """`Examples` point at the store's rows. For a sampled negative, the two rows differ."""

    rows: np.ndarray  # the event that gives the user, the time and the context
    item_rows: np.ndarray  # the event that gives the item and its features
    labels: np.ndarray


class Batcher:
    """A `Batcher` reads the codes of examples from the store, and adds the computed features.

    Args:
        histories: They give each example's history, and hold the store and the data settings.
        derived: Features that are computed from a batch's own codes, such as time gaps and crosses.
        pair_features: Features of a user and an item that are computed from all earlier events,
            such as counts.
    """

    def __init__(
        self,
        histories: Histories,
        derived: Sequence[DerivedFeature] = (),
        pair_features: Sequence[PairFeature] = (),
    ) -> None:
        self.histories = histories
        self.store = histories.store
        self.data = histories.data
        self.fields = Fields(self.store, derived)
        self.pair_features = pair_features
        self._reads_positions = True

    def at_top(self) -> Self:
        """Returns a copy that treats every row as shown at the top of its list, as `rank` does."""
        batcher = copy.copy(self)
        batcher._reads_positions = False
        return batcher

    def with_pair_feature(self, feature: PairFeature) -> Self:
        """Returns a copy that also computes this pair feature."""
        batcher = copy.copy(self)
        batcher.pair_features = (*self.pair_features, feature)
        return batcher

    def moved_rows(self, earlier: EventStore, field: str) -> np.ndarray | None:
        """Returns the row that each row of an earlier store's table has now, or None if the same.

        New ids are appended to a vocabulary, so known ones keep their rows. But the row of a cross
        depends on the sizes of its parts' tables.
        """
        for feature in self.fields.by_feature:
            if isinstance(feature, Crosses) and field in feature.sizes:
                return feature.rows_after(Crosses(earlier, self.data), field)
        return None

    def gather(self, examples: Examples, dropout: IdDropout | None = None) -> Batch:
        """Returns the batch of some examples. It is a training batch if `dropout` is given."""
        training = dropout is not None
        history = self.histories.history_for_rows(examples.rows, training)
        targets = self.targets(examples.rows, examples.item_rows, training)
        if dropout is not None:
            dropout.apply(history.codes, "history")
            dropout.apply(targets.codes, "target")
        return self.complete(history, self.add_pair_features_at_rows(targets, examples.rows))

    def candidates(self, row: int, item_rows: np.ndarray) -> Batch:
        """Returns a batch of many items for one row's user, time, context and single history."""
        rows = np.full_like(item_rows, row)
        targets = self.targets(rows, item_rows, training=False)
        targets = self.add_pair_features_at_rows(targets, rows)
        return self.complete(self.histories.history_for_rows(np.array([row])), targets)

    def sample(self) -> Batch:
        """Returns a batch of one row, which shows the fields and their shapes."""
        rows = self.store.train_rows[:1]
        return self.candidates(rows[0], rows)

    def for_scoring(
        self, histories: EventHistories, spans: Spans, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        """Returns a batch of targets whose histories may come from another log than the store.

        Args:
            histories: The histories that the spans point into.
            spans: One history for each target, or a single one that serves all of them.
            targets: The coded targets.

        Returns:
            The batch, and the index that picks each target's row out of it. A subclass may reorder
            and pad the rows.
        """
        history = histories.read_spans(spans, targets.times[: len(spans.users)])
        return self.complete(history, targets), slice(None)

    def scoring_batches(
        self, histories: EventHistories, spans: Spans, targets: Targets
    ) -> list[PartOfTargets]:
        """Returns what `for_scoring` does, but in the batches that a model scores the fastest.

        Of many targets, those with short histories get a batch of their own, so that the few long
        histories do not decide the shape of all.
        """
        cut_length = short_length(histories.length)
        short = np.flatnonzero(spans.length <= cut_length)
        if len(short) < MANY_TARGETS:
            return [PartOfTargets(*self.for_scoring(histories, spans, targets))]

        long = np.flatnonzero(spans.length > cut_length)
        batches = []
        for group, length in ((short, cut_length), (long, histories.length)):
            if len(group):
                batch, rows = self._batch_of_many(
                    histories, spans.select(group), targets.select(group), length
                )
                batches.append(PartOfTargets(batch, rows, group))
        return batches

    def _batch_of_many(
        self, histories: EventHistories, spans: Spans, targets: Targets, longest_history: int
    ) -> tuple[Batch, np.ndarray | slice]:
        """Does the work of `for_scoring` for a part of many targets.

        The rows of a request share one history. It is padded to the full length, since only the
        scorer knows whether its model needs the padding. A subclass whose batches are windows sizes
        them by `longest_history`, which none of these histories exceeds.
        """
        if len(spans.users) < MANY_TARGETS:
            return self.for_scoring(histories, spans, targets)
        shared = share_histories(spans, targets.times)
        first_targets = shared.first_targets
        history = histories.read_spans(spans.select(first_targets), targets.times[first_targets])
        history = history.repeated(shared.pack_counts)
        packed_targets = targets.select(shared.targets_RQ.ravel())
        return self.complete(history, packed_targets, shared.targets_RQ.shape[1]), shared.rows

    def targets(self, rows: np.ndarray, item_rows: np.ndarray, training: bool) -> Targets:
        """Reads the targets' codes: the item's fields at `item_rows`, and all others at `rows`."""
        store = self.store
        codes = {}
        for field in store.schema.fields:
            source_rows = item_rows if field in self.fields.item else rows
            codes[field] = store.target_codes(field, source_rows, training)

        position_bias = store.schema.position_bias
        if not self._reads_positions:
            # Positions that are ordinary features become unknown, which `complete` puts at the top.
            for field in store.schema.top_codes:
                codes[field] = np.full_like(codes[field], UNKNOWN)
        elif position_bias:
            assert store.display_positions is not None
            positions = store.display_positions.take(rows)
            codes[DISPLAY_POSITION] = position_bias.codes(positions)[:, None]
        return Targets(codes, store.items.take(item_rows), store.times.take(rows))

    def add_pair_features_at_rows(self, targets: Targets, rows: np.ndarray) -> Targets:
        """Adds the pair features to targets whose users and times are those of the store's rows."""
        if not self.pair_features:
            return targets
        return self.add_pair_features(targets, self.make_pairs(rows, targets.items))

    def make_pairs(self, rows: np.ndarray, items: np.ndarray) -> Pairs:
        """Pairs each item with the user, the time and the history of one of the store's rows."""
        users = self.store.users.take(rows)
        times = self.store.times.take(rows)
        stops = self.histories.history_stops(rows)
        # `Pairs` locates the items twice: in the store of these users' histories, and in that of
        # all users' events. The two can differ in serving, but here they are the same.
        located_items = StoreItems(self.store, items)
        return Pairs(located_items, users, stops, times, located_items)

    def add_pair_features(self, targets: Targets, pairs: Pairs) -> Targets:
        """Adds the pair features of these (user, item) pairs to their targets."""
        values = {feature.field: feature.values(pairs) for feature in self.pair_features}
        return targets._replace(codes=targets.codes | values)

    def complete(self, history: Past, targets: Targets, targets_per_history: int = 1) -> Batch:
        """Finishes a batch: it fills in defaults, zeroes the padding and adds derived features.

        Give `targets_per_history` if each of several histories serves that many targets in a row.
        """
        target_codes = self._with_target_defaults(targets.codes)
        # Transposing lets the mask [B, L] broadcast over codes of [B, L] and of [B, L, K] alike.
        history_codes = {
            field: (codes.T * history.mask.T).T for field, codes in history.codes.items()
        }
        # The target becomes one more token of the sequence, so its lists need the same width.
        for field in self.store.list_fields.intersection(history_codes):
            width = max(history_codes[field].shape[2], target_codes[field].shape[1])
            history_codes[field] = pad_lists(history_codes[field], width)
            target_codes[field] = pad_lists(target_codes[field], width)
        return self.fields.with_derived(
            history._replace(codes=history_codes),
            targets._replace(codes=target_codes),
            targets_per_history,
        )

    def _with_target_defaults(self, codes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Hides each target's action, and puts a target without a display position at the top."""
        schema = self.store.schema
        unknown = np.full(codes["item"].shape, UNKNOWN, codes["item"].dtype)
        codes = codes | {"action": unknown}  # The action would give the label away.
        if schema.position_bias:
            codes.setdefault(DISPLAY_POSITION, unknown)
        for field, top_code in schema.top_codes.items():
            codes[field] = np.where(codes[field] == UNKNOWN, top_code, codes[field])
        return codes


def pad_lists(lists: np.ndarray, width: int) -> np.ndarray:
    """Pads the last axis on the right with zeros, up to this width."""
    if lists.shape[-1] == width:
        return lists
    no_padding = [(0, 0)] * (lists.ndim - 1)
    return np.pad(lists, [*no_padding, (0, width - lists.shape[-1])])
