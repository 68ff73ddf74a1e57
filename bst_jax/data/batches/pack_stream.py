"""Batches whose parts are packs: stretches of consecutive examples, filled up to one size."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bst_jax.core.batch import Batch, RequestSupervision, Supervision
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.stream import TrainingStream
from bst_jax.data.batches.windows import members, pack_starts
from bst_jax.data.draws import IdDropout, shuffled
from bst_jax.data.store.events import EventStore
from bst_jax.settings import TrainSettings

_PACKED_AT_ONCE = 2**20  # examples
_ALWAYS_WHOLE = 256  # A pack grows to hold any request of up to so many rows.
_LONGEST_WHOLE = 1024  # It never grows for a longer one, since a window's memory is quadratic.
_LONGEST_SHARE = 0.01  # Between the two, it does not grow for this share of the requests.


class PackStream(TrainingStream):
    """Each epoch has the same packs in a new order. Rows that fill up a pack weigh nothing.

    Where the loss compares the rows of a request, a pack holds whole requests. So they stay whole
    on any number of devices. A request that no pack can hold is cut into several.
    """

    parts_key = "train.batch_windows"

    def __init__(
        self, split: Any, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
    ) -> None:
        packs = train.batch_windows
        self.targets, rest = divmod(batch_size, packs)
        if rest:
            raise UserError(
                f"train.batch_size is {batch_size}, which is no multiple of train.batch_windows, "
                f"{packs}. Use {(self.targets + 1) * packs}, or change the number of windows."
            )
        self._requests = (
            split.request_edges
            if self.has_labels and compares_requests(split.store, train)
            else None
        )
        self._new_items = 0.0
        if self._requests is not None:
            self._new_items = new_item_share(batcher.store) if train.id_dropout_rate else 0.0
            longest = _longest_whole_request(np.diff(self._requests), train.batch_size)
            self.targets = max(self.targets, longest)
        super().__init__(split, batcher, packs * self.targets, train, seed)
        self._edges = self._training_edges()
        self.parts, self.steps_per_epoch = packs, -(-(len(self._edges) - 1) // packs)
        self.rows_per_step = len(split) * packs / (len(self._edges) - 1)

    def batches(self, step: int, count: int, share: slice = slice(None)) -> tuple[Batch, Any]:
        epoch, numbers, weights, counters = self._members(step, count, share)
        examples = self._split.take(numbers, self._seed, epoch)
        batch, (labels, own) = (
            self._training_batch(examples, counters),
            self._split.supervision(examples),
        )
        weighed = weights if own is None else weights * own
        if (edges := self._requests) is None:
            return batch, Supervision(labels, weighed)
        starts = (edges.take(edges.searchsorted(numbers)) == numbers) | (weights == 0)
        starts[:: self.targets] = True
        return batch, RequestSupervision(labels, weighed, starts)

    def _training_edges(self) -> np.ndarray:
        return self._packed(
            len(self._split), lambda own: own - own[0] + self.targets, self._requests
        )

    def _packed(self, count: int, reach: Callable, requests: np.ndarray | None) -> np.ndarray:
        """The place at which each pack starts, and then the count.

        `reach` takes a stretch of places, and gives the end of a pack that starts at each.
        """
        starts, first = [], 0
        while first < count:
            stop, own = min(first + _PACKED_AT_ONCE, count), None
            if requests is not None:
                own = (
                    requests[requests.searchsorted(first) : requests.searchsorted(stop) + 1] - first
                )
                stop = first + own[-1]
            starts.append(first + pack_starts(reach(np.arange(first, stop)), own))
            first = stop
        return np.concatenate([*starts, [count]])

    def _training_batch(self, examples: Examples, counters: np.ndarray) -> Batch:
        return self._batcher.gather(examples, self._dropout(counters, self.targets))

    def _members(
        self, step: int, count: int, share: slice
    ) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """The epoch, the examples with their weights, and each pack's place in all training."""
        epoch, places, counters = self._places(step, count, share)
        size = len(self._edges) - 1
        packs = shuffled(places % size, size, "order", self._seed, epoch)
        numbers, real = members(self._edges, packs, self.targets)
        weights = real.ravel() * np.float32(self.batch_size / self.rows_per_step)
        return epoch, numbers.ravel(), weights, counters

    def _dropout(self, counters: np.ndarray, rows_a_pack: int) -> IdDropout:
        each = (counters[:, None] * rows_a_pack + np.arange(rows_a_pack)).ravel()
        return IdDropout(self._id_dropout_rate, self._seed, each, self._new_items)


def _longest_whole_request(sizes: np.ndarray, batch_size: int) -> int:
    """Returns the number of rows that a pack grows to, for requests of these sizes.

    Every pack of every step has that size, so a few long requests must not set it.
    """
    usual = int(np.quantile(sizes, 1 - _LONGEST_SHARE, method="higher"))
    limit = max(_ALWAYS_WHOLE, min(usual, batch_size, _LONGEST_WHOLE))
    return int(sizes[sizes <= limit].max(initial=0))


def compares_requests(store: EventStore, train: TrainSettings) -> bool:
    return bool(train.request_weight) and store.schema.shows_lists


def new_item_share(store: EventStore) -> float:
    """Of the last fifth of the training rows, those whose item the earlier ones never showed.

    Training hides the target's id as often, or the ids would learn what the counts should.
    """
    rows = store.train_rows
    cut = np.quantile(store.times.take(store.sample("train")), 0.8, method="lower")
    early, late = np.zeros((2, len(store.item_codes)), np.int64)
    for own in np.array_split(rows, len(rows) // _PACKED_AT_ONCE + 1):
        items, is_late = store.items.take(own), store.times.take(own) > cut
        np.add.at(early, items[~is_late], 1)
        np.add.at(late, items[is_late], 1)
    return int(late[early == 0].sum()) / max(int(late.sum()), 1)
