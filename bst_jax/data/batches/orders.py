"""An order decides which examples each training step takes. It never reads their features.

A batch consists of *parts*, which are the units that hosts and devices share out. A part is a
single row in `ShuffledRows`, and a pack of consecutive examples (see `packing.py`) in
`ShuffledPacks`. An order keeps no state, so any step can be asked for at any time.

A *host* is one process of the run, and a `share` is the parts of a batch that it takes. A *request*
is the list of items that a user was shown at one time. A *window* is a pack whose examples share
the events of their histories.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.batches.packing import pack_members, whole_request_edges
from bst_jax.data.batches.strata import Strata
from bst_jax.data.draws import shuffled
from bst_jax.data.store.events import EventStore
from bst_jax.settings import TrainSettings

# A pack grows so that it can hold whole requests, within these limits.
_ALWAYS_WHOLE_ROWS = 256  # It grows for any request of up to this many rows.
_MAX_WHOLE_ROWS = 1024  # It never grows beyond this, since a window's memory is quadratic.
_IGNORED_REQUEST_SHARE = 0.01  # Between the two, the longest 1% of the requests may be cut.
# A pack shrinks to the size that whole requests fill best, within these limits.
_LARGE_LOG_ROWS = 2**17  # A smaller log's run spends little of its time on steps.
_MIN_FITTED_SHARE = 0.75  # It keeps this share of its rows.
_FIT_TOLERANCE = 1.01  # Among the sizes within this factor of the best, the fewest packs win.
_MAX_TRIED_SIZES = 32
_SAMPLED_REQUESTS = 1000


class Selection(NamedTuple):
    """A `Selection` holds the examples that an order picked for some consecutive steps."""

    epoch: int
    steps: np.ndarray  # the steps, counted from the start of training
    share: slice  # the parts of each step that were asked for
    numbers: np.ndarray  # [rows]: the number of each row's example, part after part
    # [parts]: each part's index in the whole of training. Random draws are keyed by it, so they
    # do not depend on how the parts are shared out.
    counters: np.ndarray
    weights: np.ndarray | None = None  # [rows]: 0 at padding; None if the order never pads
    request_starts: np.ndarray | None = None  # [rows]: see `RequestSupervision.starts`


class Order(Protocol):
    """An `Order` assigns examples to training steps."""

    parts: int  # the number of parts in a batch
    parts_key: str  # the config key that sets that number, for error messages
    rows_per_part: int  # including padding
    rows_per_step: float  # the mean number of examples in a batch, without padding
    steps_per_epoch: int

    def select(self, step: int, count: int, share: slice) -> Selection:
        """Returns the `share` of the parts of `count` steps from `step` on, all of one epoch."""


class ShuffledRows:
    """This order visits single examples, in a new random permutation for each epoch."""

    parts_key = "train.batch_size"
    rows_per_part = 1

    def __init__(self, examples: int, strata: Strata, seed: int) -> None:
        self.parts = strata.parts_per_step
        self.rows_per_step: float = self.parts
        self._shuffle = _EpochShuffle(examples, strata, seed)
        self.steps_per_epoch = self._shuffle.steps_per_epoch

    def select(self, step: int, count: int, share: slice) -> Selection:
        """Returns the `share` of the rows of `count` steps from `step` on."""
        return self._shuffle.select(step, count, share)


class ShuffledPacks:
    """This order visits the same packs in each epoch, in a new random permutation.

    A pack is never divided among devices. So if the packs hold whole requests, a loss can compare
    the rows of a request on any number of devices. The windows of the timeline and next-item
    models are packs too, which end where their events fill the window.

    Args:
        edges: The first example of each pack, followed by the number of examples.
        pack_size: The number of rows to which each pack is padded.
        strata: How many packs of each length a batch takes.
        seed: The run's seed.
        request_edges: The edges of the requests, if the loss needs to know where they start.
    """

    parts_key = "train.batch_windows"

    def __init__(
        self,
        edges: np.ndarray,
        pack_size: int,
        strata: Strata,
        seed: int,
        request_edges: np.ndarray | None = None,
    ) -> None:
        self.edges = edges
        self.parts = strata.parts_per_step
        self.rows_per_part = pack_size
        self._request_edges = request_edges
        examples = int(edges[-1])
        packs = len(edges) - 1
        self.rows_per_step = examples * self.parts / packs
        self._shuffle = _EpochShuffle(packs, strata, seed)
        self.steps_per_epoch = self._shuffle.steps_per_epoch

    def select(self, step: int, count: int, share: slice) -> Selection:
        """Returns the `share` of the packs of `count` steps from `step` on."""
        packs = self._shuffle.select(step, count, share)
        numbers, is_real = pack_members(self.edges, packs.numbers, self.rows_per_part)
        numbers = numbers.ravel()
        is_real = is_real.ravel()
        # Real rows make up for the padding, so that the mean weight over an epoch is 1. If a fifth
        # of all rows are padding, each real row weighs 1.25.
        batch_size = self.parts * self.rows_per_part
        weights = is_real * np.float32(batch_size / self.rows_per_step)
        starts = _request_starts(self._request_edges, numbers, is_real, self.rows_per_part)
        return packs._replace(numbers=numbers, weights=weights, request_starts=starts)


class OnePass:
    """This order visits a round's packs once, in as few steps as hold them.

    A round is the few examples that a trained model learns from at a time. The packs are dealt out
    to the steps like cards, so all steps are about equally full. A step that has room left is
    filled up with repeats of its packs.

    Args:
        edges: The first example of each pack, followed by the number of examples.
        pack_size: The number of rows to which each pack is padded.
        packs_per_step: The number of packs in a batch.
        request_edges: The edges of the requests, if the loss needs to know where they start.
        row_seed: It is given if every pack is a single row. Those are shuffled by it, since dealing
            them in order could give a step only positives. Their selections have no weights.

    Attributes:
        examples_by_step: The number of distinct examples in each step.
    """

    parts_key = "train.batch_windows"

    def __init__(
        self,
        edges: np.ndarray,
        pack_size: int,
        packs_per_step: int,
        request_edges: np.ndarray | None = None,
        row_seed: int | None = None,
    ) -> None:
        self.parts = packs_per_step
        self.rows_per_part = pack_size
        self._edges = edges
        self._request_edges = request_edges
        self._row_seed = row_seed
        self._pack_count = len(edges) - 1
        self.steps_per_epoch = math.ceil(self._pack_count / packs_per_step)
        self.rows_per_step = int(edges[-1]) / self.steps_per_epoch
        step_by_pack = np.arange(self._pack_count) % self.steps_per_epoch
        self.examples_by_step = np.bincount(step_by_pack, np.diff(edges)).astype(np.int64)

    def select(self, step: int, count: int, share: slice) -> Selection:
        """Returns the `share` of the packs of `count` steps from `step` on."""
        steps = step + np.arange(count)
        slots = np.arange(self.parts)
        # With n steps, step s gets the packs s, s + n, s + 2n and so on.
        packs_in_step = np.ceil((self._pack_count - steps[:, None]) / self.steps_per_epoch)
        packs_in_step = packs_in_step.astype(np.int64)
        packs = steps[:, None] + slots % packs_in_step * self.steps_per_epoch
        counters = (steps[:, None] * self.parts + slots[share]).ravel()
        numbers, is_real = pack_members(self._edges, packs[:, share].ravel(), self.rows_per_part)
        selection = Selection(0, steps, share, numbers.ravel(), counters)
        if self._row_seed is not None:
            rows = shuffled(selection.numbers, self._pack_count, "round", self._row_seed)
            return selection._replace(numbers=rows)

        # A repeated pack counts only the first time, and each step's weights average 1.
        is_first = np.broadcast_to(slots < packs_in_step, packs.shape)[:, share]
        is_real &= is_first.reshape(-1, 1)
        batch_size = self.parts * self.rows_per_part
        weights = is_real.reshape(count, -1) * (batch_size / self.examples_by_step[steps, None])
        starts = _request_starts(
            self._request_edges, selection.numbers, is_real.ravel(), self.rows_per_part
        )
        return selection._replace(weights=weights.ravel().astype(np.float32), request_starts=starts)


def _request_starts(
    edges: np.ndarray | None, numbers: np.ndarray, is_real: np.ndarray, pack_size: int
) -> np.ndarray | None:
    """Marks the first row of each request. A row of padding counts as a request by itself."""
    if edges is None:
        return None
    starts = edges.take(edges.searchsorted(numbers)) == numbers
    starts |= ~is_real
    starts[::pack_size] = True  # A request that was cut starts anew in each pack.
    return starts


class _EpochShuffle:
    """This deals `size` things out to steps, in a random permutation that depends on the epoch.

    The things are examples or packs. Each stratum is shuffled by itself, and fills its own places
    in every step. An epoch's last step is filled up with things from its first.
    """

    def __init__(self, size: int, strata: Strata, seed: int) -> None:
        self._strata = strata
        self._seed = seed
        self.steps_per_epoch = math.ceil(size / strata.parts_per_step)
        # These are the edges of the strata among a step's places, and among the sorted things. With
        # 11 things, and strata that fill 3 places and 1, those are [0, 3, 4] and [0, 8, 11].
        self._place_edges = np.cumsum([0, *(group.rows for group in strata.groups)])
        shortfall = self.steps_per_epoch * strata.parts_per_step - size
        self._rank_edges = np.maximum(self._place_edges * self.steps_per_epoch - shortfall, 0)

    def select(self, step: int, count: int, share: slice) -> Selection:
        """Returns a selection whose `numbers` are those of the things."""
        steps = step + np.arange(count)
        epoch = step // self.steps_per_epoch
        per_step = self._strata.parts_per_step
        places = np.arange(per_step)[share]
        by_stratum = [
            self._ranks(stratum, epoch, steps % self.steps_per_epoch, places)
            for stratum in range(len(self._strata.groups))
        ]
        ranks = np.hstack(by_stratum).ravel()
        by_length = self._strata.by_length
        numbers = ranks if by_length is None else by_length.take(ranks)
        counters = (steps[:, None] * per_step + places).ravel()
        return Selection(epoch, steps, share, numbers, counters)

    def _ranks(self, stratum: int, epoch: int, steps: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns the ranks [steps, places] of the things at those places that a stratum fills."""
        first_place, end_place = self._place_edges[stratum : stratum + 2].tolist()
        first_rank, end_rank = self._rank_edges[stratum : stratum + 2].tolist()
        filled_places = places[(places >= first_place) & (places < end_place)] - first_place
        positions = steps[:, None] * (end_place - first_place) + filled_places
        size = end_rank - first_rank
        name = f"order {stratum}" if stratum else "order"
        ranks = first_rank + shuffled(positions.ravel() % size, size, name, self._seed, epoch)
        return ranks.reshape(positions.shape)


def compares_requests(store: EventStore, train: TrainSettings) -> bool:
    """Returns whether the loss compares the rows of a request, which must then stay together."""
    return bool(train.request_weight) and store.schema.shows_lists


def choose_pack_size(
    batch_size: int, train: TrainSettings, request_edges: np.ndarray | None = None
) -> int:
    """Returns the rows of a pack: its share of the batch, fitted to the sizes of any requests."""
    packs = train.batch_windows
    size, remainder = divmod(batch_size, packs)
    if remainder:
        raise UserError(
            f"train.batch_size is {batch_size}, which is not a multiple of train.batch_windows, "
            f"{packs}. Use {(size + 1) * packs}, or change the number of windows."
        )
    if request_edges is None:
        return size
    longest_request = _longest_whole_request(np.diff(request_edges), train.batch_size)
    is_small_log = request_edges[-1] < _LARGE_LOG_ROWS
    if longest_request >= size or is_small_log:
        return max(size, longest_request)
    smallest = max(longest_request, math.ceil(size * _MIN_FITTED_SHARE))
    return _least_padded_size(range(size, smallest - 1, -1), request_edges)


def _least_padded_size(sizes: range, request_edges: np.ndarray) -> int:
    """Returns the size at which packs of a sample of these requests have the least padding.

    For example, requests of 25 rows fill a pack of 50, but leave 14 of 64 rows empty.
    """
    request_sizes = np.diff(request_edges)
    sample = request_sizes[:: max(len(request_sizes) // _SAMPLED_REQUESTS, 1)]
    sample_edges = np.cumsum([0, *sample])
    tried = sizes[:: math.ceil(len(sizes) / _MAX_TRIED_SIZES)]
    packs = {size: len(whole_request_edges(sample_edges, size)) - 1 for size in tried}
    fewest_rows = min(size * packs[size] for size in tried)
    fitting = [size for size in tried if size * packs[size] <= _FIT_TOLERANCE * fewest_rows]
    return min(fitting, key=lambda size: (packs[size], size))


def _longest_whole_request(sizes: np.ndarray, batch_size: int) -> int:
    """Returns the number of rows that a pack grows to, for requests of these sizes.

    Every pack of every step has that size, so a few long requests must not set it.
    """
    usual_size = int(np.quantile(sizes, 1 - _IGNORED_REQUEST_SHARE, method="higher"))
    limit = max(_ALWAYS_WHOLE_ROWS, min(usual_size, batch_size, _MAX_WHOLE_ROWS))
    return int(sizes[sizes <= limit].max(initial=0))
