"""What the histories of a log's rows hold."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bst_jax.core.batch import IDENTITY, UNKNOWN
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.histories import histories_in

EMPTY_SHARE, UNKNOWN_SHARE = 0.75, 0.5
_SAMPLE_EVENTS = 400_000
PADDING_SHARE = 0.1


@dataclass(frozen=True)
class HistorySample:
    """Those of evenly spaced examples of a split."""

    items: np.ndarray  # codes, [B, L]
    mask: np.ndarray
    is_target: np.ndarray  # [B, L]: whether an event has its example's item
    labels: np.ndarray

    @classmethod
    def sample(cls, dataset: Dataset, name: str) -> "HistorySample":
        split = dataset.splits[name]
        histories = histories_in(dataset.store, dataset.data, further_tokens=[IDENTITY])
        count = min(len(split), _SAMPLE_EVENTS // histories.length + 1)
        # Not a whole stride, which could fall on sampled negatives alone.
        examples = split.take(np.linspace(0, len(split) - 1, count).astype(np.int64))
        past = histories.attended(examples.rows)
        # Models match raw ids, also those without an embedding. Ready-made histories have none.
        field = IDENTITY if IDENTITY in past.codes else "item"
        targets = dataset.store.codes(field, examples.item_rows)[:, None]
        is_target = past.mask & (past.codes[field] == targets) & (targets != UNKNOWN)
        return cls(past.codes["item"], past.mask, is_target, examples.labels)

    @property
    def lengths(self) -> np.ndarray:
        return self.mask.sum(1)

    @property
    def unknown_share(self) -> float:
        return float((self.items[self.mask] == UNKNOWN).sum() / max(self.mask.sum(), 1))


def empty_or_unknown(dataset: Dataset) -> Iterator[str]:
    store, train = dataset.store, HistorySample.sample(dataset, "train")
    in_rows = dataset.batcher.histories.columns
    if (empty := (train.lengths == 0).mean()) > EMPTY_SHARE:
        keys, cause = "data.columns.item_history", ""
        if not in_rows:
            keys = "data.columns.user, data.columns.timestamp and data.history"
            cause = " A history holds only events strictly before its row's time."
        yield f"{empty:.0%} of the training rows have an empty history.{cause} Check {keys}."
    if in_rows:
        items = train.items[train.mask]
        targets = store.codes("item", store.sample("train"))
        strangers = items[~np.isin(items, targets)]
        commonest = np.bincount(strangers[strangers != UNKNOWN], minlength=1).max()
        if len(strangers) > UNKNOWN_SHARE * len(items) or commonest > PADDING_SHARE * len(items):
            column, text = dataset.data.columns.item_history, _text_of(dataset, strangers)
            yield (
                f"{len(strangers) / len(items):.0%} of the items in {column!r} are no training "
                f"row's item, such as {text!r}. Check data.features.list_separator. If that id "
                f"pads the lists, list {column}={text} in data.missing_values."
            )
    elif dataset.data.counts_live and store.schema.shows_lists:
        return  # Most items may have no embedding, by design.
    elif (share := HistorySample.sample(dataset, "valid").unknown_share) > UNKNOWN_SHARE:
        yield (
            f"{share:.0%} of the items in the validation rows' histories are unknown to training. "
            "Check data.columns.item and data.min_count."
        )


def _text_of(dataset: Dataset, codes: np.ndarray) -> str:
    """The most frequent of these items."""
    place = np.argmax(dataset.store.item_codes == np.bincount(codes).argmax())
    return dataset.store.tables["item"]["value"][place].as_py()[:40]
