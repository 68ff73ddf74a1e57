"""These checks look at what the histories of a log's examples hold.

An example is a row that the model trains or is scored on, and its item is the target. An item's
code is its embedding row, and all items without an embedding share the code UNKNOWN. Ready-made
histories come from a column of lists, and not from the user's earlier rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bst_jax.core.batch import IDENTITY, UNKNOWN
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.histories import build_histories

_MAX_EMPTY_SHARE = 0.75  # of the histories
_MAX_UNKNOWN_SHARE = 0.5  # of the events in histories
_MAX_PADDING_SHARE = 0.1  # An id that is never a target and fills more than this is padding.
_SAMPLE_EVENTS = 400_000


@dataclass(frozen=True)
class HistorySample:
    """A sample holds the histories of B evenly spaced examples of a split, with L slots each."""

    items: np.ndarray  # [B, L]: the items' codes
    mask: np.ndarray  # [B, L]: False at padding
    is_target: np.ndarray  # [B, L]: whether an event has its example's target item
    labels: np.ndarray  # [B]

    @classmethod
    def sample(cls, dataset: Dataset, split_name: str) -> "HistorySample":
        """Gathers the histories of as many examples as fill about `_SAMPLE_EVENTS` slots."""
        split = dataset.splits[split_name]
        histories = build_histories(dataset.store, dataset.data, further_tokens=[IDENTITY])
        count = min(len(split), _SAMPLE_EVENTS // histories.length + 1)
        # A fixed stride could fall on sampled negatives alone, since they follow a pattern.
        examples = split.take(np.linspace(0, len(split) - 1, count).astype(np.int64))
        history = histories.history_without_context(examples.rows)
        # IDENTITY tells items apart even if they have no embedding, and the models match on it too.
        # Ready-made histories lack it.
        field = IDENTITY if IDENTITY in history.codes else "item"
        targets = dataset.store.codes(field, examples.item_rows)[:, None]
        is_target = history.mask & (history.codes[field] == targets) & (targets != UNKNOWN)
        return cls(history.codes["item"], history.mask, is_target, examples.labels)

    @property
    def lengths(self) -> np.ndarray:
        """This is the number of events in each history."""
        return self.mask.sum(1)

    @property
    def unknown_share(self) -> float:
        """This is the share of the histories' events whose item has no embedding."""
        unknown_events = (self.items[self.mask] == UNKNOWN).sum()
        return float(unknown_events / max(self.mask.sum(), 1))


def empty_or_unknown(dataset: Dataset) -> Iterator[str]:
    """Warns if most histories are empty, or if most of their items are unknown."""
    train = HistorySample.sample(dataset, "train")
    is_ready_made = bool(dataset.batcher.histories.columns)
    yield from _empty_histories(train, is_ready_made)
    if is_ready_made:
        yield from _items_that_are_never_targets(dataset, train)
    else:
        yield from _unknown_items_in_validation(dataset)


def _empty_histories(train: HistorySample, is_ready_made: bool) -> Iterator[str]:
    share = (train.lengths == 0).mean()
    if share <= _MAX_EMPTY_SHARE:
        return
    if is_ready_made:
        advice = "Check data.columns.item_history."
    else:
        advice = (
            "A history holds only events strictly before its row's time. Check "
            "data.columns.user, data.columns.timestamp and data.history."
        )
    yield f"{share:.0%} of the training rows have an empty history. {advice}"


def _items_that_are_never_targets(dataset: Dataset, train: HistorySample) -> Iterator[str]:
    """Warns of ready-made histories that were split wrongly, or that hold a padding id."""
    store = dataset.store
    items = train.items[train.mask]
    targets = store.codes("item", store.sample("train"))
    never_targets = items[~np.isin(items, targets)]
    top_count = np.bincount(never_targets[never_targets != UNKNOWN], minlength=1).max()
    seems_split_wrongly = len(never_targets) > _MAX_UNKNOWN_SHARE * len(items)
    seems_padded = top_count > _MAX_PADDING_SHARE * len(items)
    if seems_split_wrongly or seems_padded:
        column = dataset.data.columns.item_history
        example = _most_frequent_id(dataset, never_targets)
        yield (
            f"{len(never_targets) / len(items):.0%} of the items in {column!r} are no training "
            f"row's item, such as {example!r}. Check data.features.list_separator. If that id "
            f"pads the lists, list {column}={example} in data.missing_values."
        )


def _unknown_items_in_validation(dataset: Dataset) -> Iterator[str]:
    if dataset.data.counts_live and dataset.store.schema.shows_lists:
        return  # Counts of recent events describe the items here, so most may lack an embedding.
    share = HistorySample.sample(dataset, "valid").unknown_share
    if share > _MAX_UNKNOWN_SHARE:
        yield (
            f"{share:.0%} of the items in the validation rows' histories are unknown to training. "
            "Check data.columns.item and data.min_count."
        )


def _most_frequent_id(dataset: Dataset, codes: np.ndarray) -> str:
    """Returns the log's id for the most frequent of these item codes, cut to 40 characters."""
    code = np.bincount(codes).argmax()
    item = np.argmax(dataset.store.item_codes == code)
    return dataset.store.tables["item"]["value"][item].as_py()[:40]
