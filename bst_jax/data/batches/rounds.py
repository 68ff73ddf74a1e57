"""These functions make the batches of a round: new examples that a trained model learns at once.

A round's batches are those of training, with three differences:
- Each example comes once, and no id is hidden.
- They have one shape in every round, however few examples it has. So nothing is compiled again.
- They depend only on the round's events, and not on how or when those entered the store.

| Function       | Gatherer         | Its counterpart in `stream_factories.py` |
|----------------|------------------|------------------------------------------|
| `row_round`    | `RowGatherer`    | `row_stream`                             |
| `window_round` | `WindowGatherer` | `window_stream`                          |
| `basket_round` | `BasketGatherer` | `basket_stream`                          |

A *pack* is a run of consecutive examples that stays on one device, and a *window* is a pack whose
examples share the events of their histories. A *basket* is one user's positive events at one time.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.data.batches.basket_gatherer import BasketGatherer, SoftmaxItems, shared_item_count
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.gatherers import Gatherer, RowGatherer
from bst_jax.data.batches.id_dropout import IdDropoutPlan
from bst_jax.data.batches.learned_items import LearnedItems
from bst_jax.data.batches.negatives import LearnedNegatives
from bst_jax.data.batches.orders import OnePass, compares_requests
from bst_jax.data.batches.packing import whole_request_edges
from bst_jax.data.batches.shared_items import SharedItems
from bst_jax.data.batches.stream import TrainingStream
from bst_jax.data.batches.window_gatherer import WindowGatherer, event_histories, window_edges
from bst_jax.data.batches.windows import WindowShape
from bst_jax.settings import TrainSettings

_NO_DROPOUT = IdDropoutPlan(rate=0.0, seed=0)


@dataclass(frozen=True)
class RoundShape:
    """A `RoundShape` holds what all of a model's rounds take over from its training batches."""

    parts: int  # the packs in a batch, or its rows if it has no packs
    rows_per_part: int
    examples_per_event: float  # above 1 with sampled negatives, and below 1 with baskets
    mean_weight: float  # The log's weights are divided by this.
    largest_basket: int = 1
    excludes_seen: bool = False  # whether recommendations leave out the user's earlier items

    @property
    def batch_size(self) -> int:
        """This is the number of examples in a full batch."""
        return self.parts * self.rows_per_part


class Round(NamedTuple):
    """A `Round` holds what the batches of one round are made from."""

    batcher: Batcher
    rows: np.ndarray  # the store's rows to learn from
    present: int  # the time of the round; a later click is not known yet
    items: LearnedItems  # the items to draw negatives from, with this round's among them
    shape: RoundShape
    seed: int  # It differs from round to round.


class RoundStream(NamedTuple):
    """A `RoundStream` gives the batches of a round, one for each entry of `examples_by_step`."""

    stream: TrainingStream
    examples_by_step: np.ndarray


def row_round(round_: Round, train: TrainSettings) -> RoundStream | None:
    """Returns a round's batches in which each example has its own history."""
    examples = _RoundExamples(round_)
    shape = round_.shape
    if compares_requests(examples.store, train):
        edges = whole_request_edges(examples.request_edges, shape.rows_per_part)
        order = OnePass(edges, shape.rows_per_part, shape.parts, examples.request_edges)
    else:
        order = OnePass(np.arange(len(examples) + 1), 1, shape.parts, is_padded=False)
    return _stream(order, RowGatherer(examples, order, _NO_DROPOUT, round_.seed), round_)


def window_round(round_: Round, train: TrainSettings) -> RoundStream | None:
    """Returns a round's batches of windows."""
    examples = _RoundExamples(round_)
    request_edges = examples.request_edges if compares_requests(examples.store, train) else None
    order, shape = _window_order(examples, round_, request_edges)
    return _stream(order, WindowGatherer(examples, order, shape, _NO_DROPOUT, round_.seed), round_)


def basket_round(round_: Round, train: TrainSettings) -> RoundStream | None:
    """Returns a round's batches of baskets, or None if it has no positive event."""
    batcher = round_.batcher
    rows = _in_fixed_order(batcher, round_.rows[_known_labels(round_, round_.rows) == 1])
    if not len(rows):
        return None
    baskets = Baskets(batcher, rows)
    order, shape = _window_order(baskets, round_)

    # The table's rows bound the pool's size, and do not change from round to round as that does.
    wanted = min(batcher.store.table_rows("item"), train.softmax_items)
    shared = SharedItems(*round_.items.pool(), shared_item_count(wanted, order.parts))
    items = SoftmaxItems(
        round_.items.item_rows(), shared, round_.shape.largest_basket, round_.shape.excludes_seen
    )
    gatherer = BasketGatherer(baskets, order, shape, items, _NO_DROPOUT, round_.seed)
    return _stream(order, gatherer, round_)


def _stream(order: OnePass, gatherer: Gatherer, round_: Round) -> RoundStream:
    return RoundStream(TrainingStream(order, gatherer, round_.batcher), order.examples_by_step)


def _window_order(
    examples: Split | Baskets, round_: Round, request_edges: np.ndarray | None = None
) -> tuple[OnePass, WindowShape]:
    """Returns an order of packs that each fit into a window, and the shape of that window."""
    histories = event_histories(round_.batcher)
    pack_size = round_.shape.rows_per_part
    # Histories grow, so a window has room for the longest that the model reads.
    shape = WindowShape.holding(pack_size, histories.length, round_.shape.examples_per_event)
    edges = window_edges(histories, examples, shape, request_edges=request_edges)
    return OnePass(edges, pack_size, round_.shape.parts, request_edges), shape


class _RoundExamples(Split):
    """These are a round's examples, with the labels and the items that are known at its time."""

    def __init__(self, round_: Round) -> None:
        self._round = round_
        self.mean_training_weight = round_.shape.mean_weight
        rows = _in_fixed_order(round_.batcher, round_.rows)
        super().__init__(round_.batcher, "train", rows, partial(LearnedNegatives, round_.items))

    def take(self, numbers: np.ndarray, *salt: object) -> Examples:
        examples = super().take(numbers, *salt)
        if not self.store.labelled:
            return examples
        return examples._replace(labels=_known_labels(self._round, examples.rows))

    def _item_rows(self, items: np.ndarray) -> np.ndarray:
        return self._round.items.item_rows().take(items)


def _known_labels(round_: Round, rows: np.ndarray) -> np.ndarray:
    """Returns the rows' labels at the round's time. A click that is still to come gives 0."""
    store = round_.batcher.store
    labels = store.labels.take(rows)
    if store.click_lags is None:
        return labels
    return labels * (store.times.take(rows) + store.click_lags.take(rows) <= round_.present)


def _in_fixed_order(batcher: Batcher, rows: np.ndarray) -> np.ndarray:
    """Sorts rows by user and time, in an order that does not depend on the ids' numbers."""
    store = batcher.store
    keys = {"user": store.raw_ids("user", rows), "time": store.times.take(rows)}
    if batcher.histories.in_file_order:
        keys["row"] = rows
    if store.request_keys is not None:
        keys["request"] = store.request_keys.take(rows)
    keys["item"] = store.raw_ids("item", rows)
    order = pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys])
    return rows[order.to_numpy()]
