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

from bst_jax.core.batch import LengthGroup
from bst_jax.core.chunks import array_from_chunks, row_numbers
from bst_jax.data.batches.basket_gatherer import BasketGatherer, SoftmaxItems
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.gatherers import RowGatherer
from bst_jax.data.batches.histories import EventHistories, Histories
from bst_jax.data.batches.id_dropout import IdDropoutPlan, new_item_share
from bst_jax.data.batches.orders import (
    Order,
    ShuffledPacks,
    ShuffledRows,
    choose_pack_size,
    compares_requests,
)
from bst_jax.data.batches.packing import whole_request_edges
from bst_jax.data.batches.strata import Strata, stratify
from bst_jax.data.batches.stream import TrainingStream
from bst_jax.data.batches.window_gatherer import (
    WindowGatherer,
    event_histories,
    window_edges,
    window_lengths,
)
from bst_jax.data.batches.windows import WindowShape
from bst_jax.data.store.events import EventStore
from bst_jax.settings import TrainSettings

_VECTOR_WIDTH = 8  # A window's attention runs twice as fast if its slots are a multiple of this.


def row_stream(
    split: Split, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
) -> TrainingStream:
    """Returns a stream in which each example has its own history.

    The examples are shuffled one by one, unless the loss compares the rows of a request.
    """
    lengths = _history_lengths(split, batcher.histories)
    order: Order
    if compares_requests(split.store, train):
        pack_size = choose_pack_size(batch_size, train, split.request_edges)
        edges = whole_request_edges(split.request_edges, pack_size)
        strata = stratify(np.maximum.reduceat(lengths, edges[:-1]), train.batch_windows, len(split))
        order = ShuffledPacks(edges, pack_size, strata, seed, split.request_edges)
    else:
        strata = stratify(lengths, batch_size, len(split))
        order = ShuffledRows(len(split), strata, seed)
    gatherer = RowGatherer(split, order, _id_dropout(split.store, train, seed), seed)
    return TrainingStream(order, gatherer, batcher, strata.groups_of_rows(order.rows_per_part))


def window_stream(
    split: Split, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
) -> TrainingStream:
    """Returns a stream of windows, in which consecutive examples share their history."""
    request_edges = split.request_edges if compares_requests(split.store, train) else None
    histories = event_histories(batcher)
    shape = _window_shape(split, histories, choose_pack_size(batch_size, train, request_edges))
    edges = window_edges(histories, split, shape, request_edges=request_edges)
    lengths = window_lengths(histories, split, edges)
    strata = stratify(lengths, train.batch_windows, len(split), multiple=_VECTOR_WIDTH)
    order = ShuffledPacks(edges, shape.targets, strata, seed, request_edges)
    gatherer = WindowGatherer(split, order, shape, _id_dropout(split.store, train, seed), seed)
    return TrainingStream(order, gatherer, batcher, strata.groups)


def basket_stream(
    baskets: Baskets, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
) -> TrainingStream:
    """Returns the next-item model's stream, whose windows hold baskets in place of examples."""
    histories = event_histories(batcher)
    shape = _window_shape(baskets, histories, choose_pack_size(batch_size, train))
    edges = window_edges(histories, baskets, shape)
    # Each basket brings at least one event, so these windows hold little padding.
    one_stratum = Strata((LengthGroup(train.batch_windows, shape.slots),))
    order = ShuffledPacks(edges, shape.targets, one_stratum, seed)
    dropout = IdDropoutPlan(train.id_dropout_rate, seed)
    items = SoftmaxItems.in_training(batcher, baskets, train, order.parts)
    gatherer = BasketGatherer(baskets, order, shape, items, train, dropout, seed)
    return TrainingStream(order, gatherer, batcher)


def _history_lengths(split: Split, histories: Histories) -> np.ndarray:
    """Returns the most events that each example's row of a batch may hold."""

    def lengths_in_chunk(chunk: slice) -> np.ndarray:
        lengths = histories.history_lengths(split.rows(row_numbers(chunk)))
        # A full history may be preceded by older events, which the timeline model reads too.
        with_context = np.where(lengths < histories.data.max_history, lengths, histories.length)
        return with_context.astype(np.min_scalar_type(histories.length))

    return array_from_chunks(len(split), lengths_in_chunk)


def _window_shape(
    examples: Split | Baskets, histories: EventHistories, pack_size: int
) -> WindowShape:
    """Returns the shape of a window that has room for a pack, and for the longest history."""
    max_user_events = int(np.diff(histories.pasts.user_offsets).max())
    longest_history = min(histories.length, max_user_events)
    return WindowShape.holding(pack_size, longest_history, examples.examples_per_event)


def _id_dropout(store: EventStore, train: TrainSettings, seed: int) -> IdDropoutPlan:
    """Returns the rates at which training replaces ids by the unknown id.

    If the loss compares the rows of a request, the scored item's id is dropped at least as often as
    new items appear in the log.
    """
    new_item_rate = 0.0
    if train.id_dropout_rate and compares_requests(store, train):
        new_item_rate = new_item_share(store)
    return IdDropoutPlan(train.id_dropout_rate, seed, new_item_rate)
