"""This module finds the items whose vectors have the highest dot products with some queries.

The search is exact, and runs on the devices. Each device holds the vectors of a *shard* of the
catalogue, which is a run of consecutive columns. It finds its own best items, and only those
travel. Of equal scores, the earlier column wins.

In the shapes, U is the number of queries, S of a shard's items, and F the width of a vector. K is
the number of items to find, and A the number of further items whose scores are asked for.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bst_jax.core.chunks import row_chunks
from bst_jax.evaluation.top import Top, users_that_fit
from bst_jax.scoring.placement import Placement
from bst_jax.training.devices import AXIS, are_accelerators

BLOCK_ITEMS = 4096  # A shard is a whole number of blocks, so few catalogues need a new program.
GROUP_ITEMS = 32  # One word of a mask has a bit for each item of a group.
MAX_SMALL_SHARD = 2**15  # A larger shard is searched by groups; see `_best_of_groups`.
_MAX_QUERIES_PER_CALL = 128
_SMALL_CALLS = (1, 4, 16)
_MIN_DEPTH = 16  # K is a power of two from here on,
_ASKED_MULTIPLE = 256  # and A is a multiple of this.

_product = partial(jnp.einsum, precision="highest")


class Found(NamedTuple):
    """`Found` is the result of a search."""

    columns_UK: Any
    scores_UK: Any  # in descending order, and −inf for a hidden item
    asked_scores_UA: Any


def search(
    depth: int, vectors_SF: jax.Array, queries_UF: jax.Array, hidden: jax.Array, asked_UA: jax.Array
) -> Found:
    """Searches this device's shard, and returns the result for the whole catalogue.

    Args:
        depth: The number of items to find.
        vectors_SF: The shard's vectors.
        queries_UF: All the queries.
        hidden: A word for each query and each group of the shard. Its bits mark items to leave out.
        asked_UA: Columns of the whole catalogue, whose scores are returned even if they are hidden.
    """
    shard_size = len(vectors_SF)
    first_column = lax.axis_index(AXIS) * shard_size
    local_asked_UA = asked_UA - first_column
    is_here_UA = (local_asked_UA >= 0) & (local_asked_UA < shard_size)

    is_large = shard_size > max(MAX_SMALL_SHARD, 2 * depth * GROUP_ITEMS)
    find = _best_of_groups if is_large else _best_of_all
    found = find(min(depth, shard_size), vectors_SF, queries_UF, hidden, local_asked_UA)
    if lax.axis_size(AXIS) == 1:
        return found

    # The shards are joined in their order, and `top_k` is stable, so earlier columns still win.
    own_best = (first_column + found.columns_UK, found.scores_UK)
    columns, scores = lax.all_gather(own_best, AXIS, axis=1, tiled=True)
    scores_UK, indices_UK = lax.top_k(scores, min(depth, scores.shape[1]))
    asked_scores_UA = lax.psum(jnp.where(is_here_UA, found.asked_scores_UA, 0), AXIS)
    return Found(_take(columns, indices_UK), scores_UK, asked_scores_UA)


def _best_of_all(
    depth: int, vectors_SF: jax.Array, queries_UF: jax.Array, hidden: jax.Array, asked_UA: jax.Array
) -> Found:
    """Searches a shard by computing all of its scores at once."""
    scores_US = _product("uf,sf->us", queries_UF, vectors_SF)
    scores_UK, columns_UK = lax.top_k(_without_hidden(scores_US, hidden), depth)
    return Found(columns_UK, scores_UK, _take(scores_US, asked_UA))


def _best_of_groups(
    depth: int, vectors_SF: jax.Array, queries_UF: jax.Array, hidden: jax.Array, asked_UA: jax.Array
) -> Found:
    """Searches a shard without keeping its scores.

    The K best scores lie in the K groups with the highest maxima. So a first pass keeps only each
    group's maximum, and a second scores the items of those groups again.
    """
    query_count, width = queries_UF.shape
    # A CPU is faster on parts that stay in its cache, and an accelerator on everything at once.
    block_count = 1 if are_accelerators() else len(vectors_SF) // BLOCK_ITEMS
    queries_at_once = query_count if are_accelerators() else None

    def group_maxima(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        vectors, words = block
        scores = _without_hidden(_product("uf,sf->us", queries_UF, vectors), words)
        return scores.reshape(query_count, -1, GROUP_ITEMS).max(2)

    def scores_of_one_query(query: tuple[jax.Array, jax.Array]) -> jax.Array:
        query_F, columns = query
        return (vectors_SF.at[columns].get(mode="clip") * query_F).sum(1)

    vectors_by_block = vectors_SF.reshape(block_count, -1, width)
    hidden_by_block = hidden.reshape(query_count, block_count, -1).swapaxes(0, 1)
    maxima = lax.map(group_maxima, (vectors_by_block, hidden_by_block))
    _, groups_UK = lax.top_k(maxima.swapaxes(0, 1).reshape(query_count, -1), depth)
    groups_UK = jnp.sort(groups_UK, axis=1)

    members = (groups_UK[..., None] * GROUP_ITEMS + np.arange(GROUP_ITEMS)).reshape(query_count, -1)
    # The asked items are scored by the same arithmetic, so that equal vectors get equal scores.
    columns = jnp.hstack([members, asked_UA])
    scores = lax.map(scores_of_one_query, (queries_UF, columns), batch_size=queries_at_once)
    member_scores, asked_scores_UA = jnp.split(scores, [members.shape[1]], axis=1)
    member_scores = _without_hidden(member_scores, _take(hidden, groups_UK))
    scores_UK, indices_UK = lax.top_k(member_scores, depth)
    return Found(_take(members, indices_UK), scores_UK, asked_scores_UA)


def _without_hidden(scores: jax.Array, words: jax.Array) -> jax.Array:
    """Returns the scores [U, groups × GROUP_ITEMS], with −inf where the words have a bit set."""
    bits = (words[..., None] >> np.arange(GROUP_ITEMS, dtype=np.uint32)) & 1
    return jnp.where(bits.reshape(scores.shape) > 0, -jnp.inf, scores)


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, indices, axis=1, mode="clip")


class ItemIndex:
    """An `ItemIndex` keeps the vectors of a catalogue on the devices, and searches them.

    Args:
        placement: The devices.
        item_count: The number of items.
        vectors_of: It takes BLOCK_ITEMS columns for each device, of which some may lie past the
            catalogue's end. It returns their vectors, each on its device.

    Attributes:
        vectors: Each device's shard.
    """

    def __init__(
        self, placement: Placement, item_count: int, vectors_of: Callable[[np.ndarray], jax.Array]
    ) -> None:
        self._placement = placement
        self._item_count = item_count
        self._shard_size = shard_size(item_count, placement.device_count)
        columns = np.arange(placement.device_count * self._shard_size)
        by_block = columns.reshape(placement.device_count, -1, BLOCK_ITEMS).swapaxes(0, 1)
        blocks = []
        for block_columns in by_block:
            # Waiting for each block keeps the inputs of the later ones out of the devices' memory.
            blocks.append(vectors_of(block_columns.ravel()))
            jax.block_until_ready(blocks[-2:-1])
        self.vectors = _joining(placement)(blocks) if len(blocks) > 1 else blocks[0]

    def search(
        self, queries: np.ndarray, k: int, is_hidden: np.ndarray, asked: np.ndarray | None = None
    ) -> tuple[Top, np.ndarray]:
        """Returns each query's k best items, and the scores of some others.

        Args:
            queries: The queries [U, F].
            k: The number of items to find.
            is_hidden: A mask of [U, items] that is True for an item to leave out.
            asked: The columns [U, A] of the other items.
        """
        if asked is None:
            asked = np.zeros((len(queries), 0), np.int32)
        k = min(k, self._item_count)
        program = _searching(self._placement, depth_for(k))
        call_size = self._call_size(len(queries))
        asked_width = _round_up(asked.shape[1], _ASKED_MULTIPLE)

        parts = []
        for chunk in row_chunks(len(queries), call_size):
            found = program(
                self.vectors,
                self._placement.copy(_padded(queries[chunk], call_size, queries.shape[1])),
                self._placement.divide(self._words(is_hidden[chunk], call_size)),
                self._placement.copy(
                    _padded(asked[chunk].astype(np.int32), call_size, asked_width)
                ),
            )
            parts.append([self._placement.fetch(x)[: chunk.stop - chunk.start] for x in found])
        columns, scores, asked_scores = map(np.concatenate, zip(*parts, strict=True))
        columns = np.where(scores > -np.inf, columns, -1).astype(np.int64)
        return Top(columns[:, :k], scores[:, :k]), asked_scores[:, : asked.shape[1]]

    def _call_size(self, query_count: int) -> int:
        """Returns the number of queries in each call, with their padding."""
        full_size = queries_per_call(self._item_count)
        small_sizes = _SMALL_CALLS if self._placement.serves_requests else ()
        return min([full_size, *(size for size in small_sizes if size >= query_count)])

    def _words(self, is_hidden: np.ndarray, call_size: int) -> np.ndarray:
        """Packs a mask into [devices × queries, groups] words, in which the padding is hidden."""
        device_count = self._placement.device_count
        packed = np.full((call_size, device_count * self._shard_size // 8), 0xFF, np.uint8)
        bits = np.packbits(is_hidden, axis=1, bitorder="little")
        packed[: len(bits), : bits.shape[1]] = bits
        if items_in_last_byte := self._item_count % 8:
            packed[:, bits.shape[1] - 1] |= (0xFF << items_in_last_byte) & 0xFF
        by_device = packed.view("<u4").reshape(call_size, device_count, -1).swapaxes(0, 1)
        return by_device.reshape(device_count * call_size, -1)


def shard_size(item_count: int, device_count: int) -> int:
    """Returns the number of items on each device, with their padding."""
    return _round_up(math.ceil(item_count / device_count), BLOCK_ITEMS)


def depth_for(k: int) -> int:
    """Returns the number of items that a search finds if `k` are wanted."""
    return max(1 << (k - 1).bit_length(), _MIN_DEPTH)


def queries_per_call(item_count: int) -> int:
    """Returns the size of a full call, such that a chunk of `user_chunks` leaves little padding."""
    chunk_size = users_that_fit(item_count)
    if chunk_size >= 8 * _MAX_QUERIES_PER_CALL:
        return _MAX_QUERIES_PER_CALL
    return math.ceil(chunk_size / math.ceil(chunk_size / _MAX_QUERIES_PER_CALL))


@cache
def _searching(placement: Placement, depth: int) -> Callable:
    return placement.compile(partial(search, depth))


@cache
def _joining(placement: Placement) -> Callable:
    return placement.compile(jnp.concatenate)


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    padded = np.zeros((rows, columns), array.dtype)
    padded[: array.shape[0], : array.shape[1]] = array
    return padded
