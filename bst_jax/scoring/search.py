"""This module finds the items whose vectors have the highest dot products with some queries.

The search is exact, and runs on the devices. Each device holds the vectors of a *shard* of the
catalogue, which is a run of consecutive items. It finds its own best items, and only those travel.
An item's *column* is its index in the catalogue. Of equal scores, the earlier column wins.

Selecting the best of many scores is slow, so a shard is cut into *groups* of consecutive items. The
K best scores lie in the K groups with the highest maxima, and only those groups are searched.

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
GROUP_ITEMS = 64
_MIN_GROUPS_PER_RESULT = 8  # With fewer, selecting among all the scores is as quick.
_WORD_BITS = 32  # A mask travels as words with a bit for each item.
_MAX_KEPT_SCORES = 3 * 2**20  # A CPU would allocate a larger array of scores anew at every call.
# The queries of a call share one read of the shard. With fewer than this, that read dominates.
_MIN_FULL_CALL = 24
_MAX_FULL_CALL = 128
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
        hidden: For each query, words whose bits mark the shard's items that are left out.
        asked_UA: Columns of the whole catalogue, whose scores are returned even if they are hidden.
    """
    shard_size = len(vectors_SF)
    first_column = lax.axis_index(AXIS) * shard_size
    local_asked_UA = asked_UA - first_column
    is_here_UA = (local_asked_UA >= 0) & (local_asked_UA < shard_size)

    if shard_size < _MIN_GROUPS_PER_RESULT * depth * GROUP_ITEMS:
        find = _search_all
    elif len(queries_UF) * shard_size <= _MAX_KEPT_SCORES:
        find = _search_groups
    else:
        find = _search_groups_in_two_passes
    found = find(min(depth, shard_size), vectors_SF, queries_UF, hidden, local_asked_UA)
    if lax.axis_size(AXIS) == 1:
        return found

    # The shards are joined in their order, and `top_k` is stable, so earlier columns still win.
    own_best = (first_column + found.columns_UK, found.scores_UK)
    columns, scores = lax.all_gather(own_best, AXIS, axis=1, tiled=True)
    scores_UK, indices_UK = lax.top_k(scores, min(depth, scores.shape[1]))
    asked_scores_UA = lax.psum(jnp.where(is_here_UA, found.asked_scores_UA, 0), AXIS)
    return Found(_take(columns, indices_UK), scores_UK, asked_scores_UA)


def _search_all(
    depth: int, vectors_SF: jax.Array, queries_UF: jax.Array, hidden: jax.Array, asked_UA: jax.Array
) -> Found:
    """Searches a shard by selecting among all of its scores."""
    scores_US = _product("uf,sf->us", queries_UF, vectors_SF)
    scores_UK, columns_UK = lax.top_k(_without_hidden(scores_US, hidden), depth)
    return Found(columns_UK, scores_UK, _take(scores_US, asked_UA))


def _search_groups(
    depth: int, vectors_SF: jax.Array, queries_UF: jax.Array, hidden: jax.Array, asked_UA: jax.Array
) -> Found:
    """Searches a shard by selecting among the scores of its best groups."""
    scores_US = _product("uf,sf->us", queries_UF, vectors_SF)
    visible_US = _without_hidden(scores_US, hidden)
    groups_UK = _best_groups(_group_maxima(visible_US), depth)
    scores_UK, indices_UK = lax.top_k(_take_groups(visible_US, groups_UK, GROUP_ITEMS), depth)
    return Found(_take(_members(groups_UK), indices_UK), scores_UK, _take(scores_US, asked_UA))


def _search_groups_in_two_passes(
    depth: int, vectors_SF: jax.Array, queries_UF: jax.Array, hidden: jax.Array, asked_UA: jax.Array
) -> Found:
    """Keeps only each group's maximum, and then scores the items of the best groups again."""
    query_count, width = queries_UF.shape
    # A CPU is faster on parts that stay in its cache, and an accelerator on everything at once.
    block_count = 1 if are_accelerators() else len(vectors_SF) // BLOCK_ITEMS
    queries_at_once = query_count if are_accelerators() else None

    def maxima_of_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        vectors, words = block
        return _group_maxima(_without_hidden(_product("uf,sf->us", queries_UF, vectors), words))

    def scores_of_one_query(query: tuple[jax.Array, jax.Array]) -> jax.Array:
        query_F, columns = query
        return (vectors_SF.at[columns].get(mode="clip") * query_F).sum(1)

    vectors_by_block = vectors_SF.reshape(block_count, -1, width)
    hidden_by_block = hidden.reshape(query_count, block_count, -1).swapaxes(0, 1)
    maxima = lax.map(maxima_of_block, (vectors_by_block, hidden_by_block))
    groups_UK = _best_groups(maxima.swapaxes(0, 1).reshape(query_count, -1), depth)

    members = _members(groups_UK)
    # The asked items are scored by the same arithmetic, so that equal vectors get equal scores.
    columns = jnp.hstack([members, asked_UA])
    scores = lax.map(scores_of_one_query, (queries_UF, columns), batch_size=queries_at_once)
    member_scores, asked_scores_UA = jnp.split(scores, [members.shape[1]], axis=1)
    member_words = _take_groups(hidden, groups_UK, GROUP_ITEMS // _WORD_BITS)
    scores_UK, indices_UK = lax.top_k(_without_hidden(member_scores, member_words), depth)
    return Found(_take(members, indices_UK), scores_UK, asked_scores_UA)


def _group_maxima(scores: jax.Array) -> jax.Array:
    return scores.reshape(len(scores), -1, GROUP_ITEMS).max(2)


def _best_groups(maxima: jax.Array, depth: int) -> jax.Array:
    """Returns the groups with the highest maxima in ascending order, which decides later ties."""
    _, groups_UK = lax.top_k(maxima, depth)
    # This does what a sort would, and compiles faster. Floats are exact up to 2**24 groups.
    negated_UK, _ = lax.top_k(-groups_UK.astype(jnp.float32), depth)
    return (-negated_UK).astype(jnp.int32)


def _members(groups_UK: jax.Array) -> jax.Array:
    """Returns the columns of these groups' items, as [U, K × GROUP_ITEMS]."""
    return (groups_UK[..., None] * GROUP_ITEMS + np.arange(GROUP_ITEMS)).reshape(len(groups_UK), -1)


def _take_groups(rows: jax.Array, groups_UK: jax.Array, width: int) -> jax.Array:
    """Returns the entries of these groups, from rows that have `width` entries for each group."""
    by_group = rows.reshape(len(rows), -1, width)
    return _take(by_group, groups_UK[..., None]).reshape(len(rows), -1)


def _without_hidden(scores: jax.Array, words: jax.Array) -> jax.Array:
    """Returns the scores, with −inf for each item whose bit is set."""
    bits = (words[..., None] >> np.arange(_WORD_BITS, dtype=np.uint32)) & 1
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
        self._shard_size = _round_up(math.ceil(item_count / placement.device_count), BLOCK_ITEMS)
        columns = np.arange(placement.device_count * self._shard_size)
        by_block = columns.reshape(placement.device_count, -1, BLOCK_ITEMS).swapaxes(0, 1)
        blocks = []
        for block_columns in by_block:
            blocks.append(vectors_of(block_columns.ravel()))
            # Waiting for the block before keeps later blocks' inputs out of the devices' memory.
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
        program = _searching(self._placement, _depth_for(k))
        call_size = self._call_size(len(queries))
        # The compiler of JAX 0.11 crashes on a sum over the devices of an empty array.
        asked_width = max(_round_up(asked.shape[1], _ASKED_MULTIPLE), 1)

        def search_chunk(chunk: slice) -> Found:
            placement = self._placement
            padded_queries = _padded(queries[chunk], call_size, queries.shape[1])
            padded_asked = _padded(asked[chunk].astype(np.int32), call_size, asked_width)
            words = placement.divide(self._words(is_hidden[chunk], call_size))
            return program(
                self.vectors, placement.copy(padded_queries), words, placement.copy(padded_asked)
            )

        found = self._placement.concatenate(map(search_chunk, row_chunks(len(queries), call_size)))
        columns, scores, asked_scores = (array[: len(queries)] for array in found)
        columns = np.where(scores > -np.inf, columns, -1).astype(np.int64)
        return Top(columns[:, :k], scores[:, :k]), asked_scores[:, : asked.shape[1]]

    def _call_size(self, query_count: int) -> int:
        """Returns the number of queries in each call, with their padding."""
        kept_size = _MAX_KEPT_SCORES // self._shard_size
        max_size = kept_size if _MIN_FULL_CALL <= kept_size < _MAX_FULL_CALL else _MAX_FULL_CALL
        # The callers' chunks of users should fill their calls evenly.
        chunk_size = min(users_that_fit(self._item_count), 2 * _MAX_FULL_CALL)
        full_size = math.ceil(chunk_size / math.ceil(chunk_size / max_size))
        small_sizes = _SMALL_CALLS if self._placement.serves_requests else ()
        return min([full_size, *(size for size in small_sizes if size >= query_count)])

    def _words(self, is_hidden: np.ndarray, call_size: int) -> np.ndarray:
        """Packs a mask into words [devices × queries, S / 32], in which the padding is hidden."""
        device_count = self._placement.device_count
        packed = np.full((call_size, device_count * self._shard_size // 8), 0xFF, np.uint8)
        bits = np.packbits(is_hidden, axis=1, bitorder="little")
        packed[: len(bits), : bits.shape[1]] = bits
        if items_in_last_byte := self._item_count % 8:
            packed[:, bits.shape[1] - 1] |= (0xFF << items_in_last_byte) & 0xFF
        by_device = packed.view("<u4").reshape(call_size, device_count, -1).swapaxes(0, 1)
        return by_device.reshape(device_count * call_size, -1)


def _depth_for(k: int) -> int:
    """Returns the number of items that a search finds if `k` are wanted."""
    return max(1 << (k - 1).bit_length(), _MIN_DEPTH)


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
