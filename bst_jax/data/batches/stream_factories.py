"""These functions build the training stream of each kind of model from an order and a gatherer.

| Function        | Order                                        | Gatherer         |
|-----------------|----------------------------------------------|------------------|
| `row_stream`    | shuffled rows, or packs of whole requests    | `RowGatherer`    |
| `window_stream` | packs of examples that fit into a window     | `WindowGatherer` |
| `basket_stream` | packs of baskets that fit into a window      | `BasketGatherer` |

Each takes the training examples, their batcher, the batch size, the settings and the run's seed.

An *order* picks each step's examples, and a *gatherer* makes a batch of them. A *pack* is a run of
consecutive examples that stays on one device. A *window* stores the events of a pack's histories
only once. A *request* is the list of items that a user was shown at one time. A *basket* is one
user's positive events at one timestamp.
"""

import numpy as np

from bst_jax.data.batches.basket_gatherer import BasketGatherer, SoftmaxItems
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.gatherers import RowGatherer
from bst_jax.data.batches.id_dropout import IdDropoutPlan, new_item_share
from bst_jax.data.batches.orders import (
    Order,
    ShuffledPacks,
    ShuffledRows,
    choose_pack_size,
    compares_requests,
)
from bst_jax.data.batches.packing import whole_request_edges
from bst_jax.data.batches.stream import TrainingStream
from bst_jax.data.batches.window_gatherer import WindowGatherer, event_histories, window_edges
from bst_jax.data.batches.windows import WindowShape
from bst_jax.data.store.events import EventStore
from bst_jax.settings import TrainSettings


def row_stream(
    split: Split, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
) -> TrainingStream:
    """Returns a stream in which each example has its own history.

    The examples are shuffled one by one, unless the loss compares the rows of a request.
    """
    order: Order
    if compares_requests(split.store, train):
        order = _request_order(split, batch_size, train, seed)
    else:
        order = ShuffledRows(len(split), batch_size, seed)
    gatherer = RowGatherer(split, order, _id_dropout(split.store, train, seed), seed)
    return TrainingStream(order, gatherer, batcher)


def window_stream(
    split: Split, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
) -> TrainingStream:
    """Returns a stream of windows, in which consecutive examples share their history."""
    request_edges = split.request_edges if compares_requests(split.store, train) else None
    order, shape = _window_order(split, batcher, batch_size, train, seed, request_edges)
    gatherer = WindowGatherer(split, order, shape, _id_dropout(split.store, train, seed), seed)
    return TrainingStream(order, gatherer, batcher)


def basket_stream(
    baskets: Baskets, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
) -> TrainingStream:
    """Returns the next-item model's stream, whose windows hold baskets in place of examples."""
    order, shape = _window_order(baskets, batcher, batch_size, train, seed)
    dropout = IdDropoutPlan(train.id_dropout_rate, seed)
    items = SoftmaxItems.in_training(batcher, baskets, train.softmax_items, order.parts)
    gatherer = BasketGatherer(baskets, order, shape, items, dropout, seed)
    return TrainingStream(order, gatherer, batcher)


def _request_order(split: Split, batch_size: int, train: TrainSettings, seed: int) -> ShuffledPacks:
    """Returns an order of packs, each of which holds as many whole requests as it has rows for."""
    pack_size = choose_pack_size(batch_size, train, split.request_edges)
    edges = whole_request_edges(split.request_edges, pack_size)
    return ShuffledPacks(edges, pack_size, train.batch_windows, seed, split.request_edges)


def _window_order(
    examples: Split | Baskets,
    batcher: Batcher,
    batch_size: int,
    train: TrainSettings,
    seed: int,
    request_edges: np.ndarray | None = None,
) -> tuple[ShuffledPacks, WindowShape]:
    """Returns an order of packs that each fit into a window, and the shape of that window."""
    pack_size = choose_pack_size(batch_size, train, request_edges)
    histories = event_histories(batcher)
    max_user_events = int(np.diff(histories.pasts.user_offsets).max())
    longest_history = min(histories.length, max_user_events)
    shape = WindowShape.holding(pack_size, longest_history, examples.examples_per_event)
    edges = window_edges(histories, examples, shape, request_edges=request_edges)
    return ShuffledPacks(edges, pack_size, train.batch_windows, seed, request_edges), shape


def _id_dropout(store: EventStore, train: TrainSettings, seed: int) -> IdDropoutPlan:
    """Returns the rates at which training replaces ids by the unknown id.

    If the loss compares the rows of a request, the scored item's id is dropped at least as often as
    new items appear in the log.
    """
    new_item_rate = 0.0
    if train.id_dropout_rate and compares_requests(store, train):
        new_item_rate = new_item_share(store)
    return IdDropoutPlan(train.id_dropout_rate, seed, new_item_rate)
