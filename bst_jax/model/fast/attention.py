"""This module gives BST's attention its matrix products, in the cheapest equivalent order.

`bst.SelfAttention` states the formula, and does its products through an `Ops` object:

    Ops                every token is a query, and each product is done as it is written
    MatrixOps          the same, with each product rearranged into one of plain matrices
    TargetOps          only the target is a query, so K and V need not be formed
    SharedHistoryOps   several targets also share each history, whose K and V are formed once

A shortcut cannot bypass an edit of the formula, because it applies only to an array that the same
object has made. Suppose that the formula says

    key = ops.einsum("btd,dhe->bthe", tokens, w_key)
    scores = ops.einsum("bqhe,bthe->bhqt", query, key)

The first call returns the real K, and notes what it was made from. The second call recognises that
very array, and computes the scores from the tokens and W_K instead. Nothing then uses K, so the
compiler drops it. If an edit puts `key = jnp.tanh(key)` between the two calls, the second one gets
an array that it does not know, and does the plain product.

`target_only.py` decides whether the target may be the only query. The letters of shapes
are those of bst.py, L is the history's length, T − 1, and R counts the histories.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bst_jax.model.fast.gradients import matmul, matmul_transposed
from bst_jax.model.interfaces import Tokens
from bst_jax.model.layers import for_each_target, normalizing_gain

# These are the products in `SelfAttention` that have a shortcut.
_QUERY_PROJECTION = "bqd,dhe->bqhe"  # Q from the tokens
_PROJECTION = "btd,dhe->bthe"  # K or V from the tokens
_SCORES = "bqhe,bthe->bhqt"  # Q Kᵀ
_WEIGHTED_SUM = "bhqt,bthe->bqhe"  # weights V
_OUTPUT_PROJECTION = "bqhe,hed->bqd"  # the heads times W_O
# These two run faster on plain matrices, without an axis for the single query.
_WITHOUT_QUERY_AXIS = {_QUERY_PROJECTION: "bd,dhe->bhe", _OUTPUT_PROJECTION: "bhe,hed->bd"}


class Ops:
    """These are the operations of attention in their plain form, with every token as a query."""

    def queries(self, tokens_BTD: jax.Array) -> jax.Array:
        """Returns the tokens whose output is wanted, as [B, Q, D]."""
        return tokens_BTD

    def rescale(self, tokens_BTD: jax.Array, gain: float, normalize: bool) -> jax.Array:
        """Returns the tokens times `gain`, or, with `normalize`, at a root mean square of 0.5."""
        return tokens_BTD * self._gains(tokens_BTD, gain, normalize)

    def einsum(self, subscripts: str, *operands: jax.Array) -> jax.Array:
        """Returns `jnp.einsum(subscripts, *operands)`."""
        return jnp.einsum(subscripts, *operands)

    def _gains(self, tokens: jax.Array, gain: float, normalize: bool) -> jax.Array:
        """Returns the factor by which `rescale` multiplies each token, as [..., 1]."""
        if normalize:
            return normalizing_gain(tokens)
        return jnp.full_like(tokens[..., :1], gain)


PLAIN_OPS = Ops()


class MatrixOps(Ops):
    """These operations have every token as a query too, but do each product on plain matrices.

    `jnp.einsum` leaves the order of the axes to the compiler. On a CPU, the compiled code then
    spends more time on transposing the arrays than on multiplying them.
    """

    def einsum(self, subscripts: str, *operands: jax.Array) -> jax.Array:
        if subscripts in (_QUERY_PROJECTION, _PROJECTION):
            tokens_BTD, weights_DHE = operands
            product = _token_product(tokens_BTD, jax.lax.collapse(weights_DHE, 1))
            return product.reshape(*tokens_BTD.shape[:2], *weights_DHE.shape[1:])
        # An edit may let `einsum` broadcast, as when all heads share their keys.
        shapes = [operand.shape for operand in operands]
        if subscripts == _SCORES and shapes[0] == shapes[1]:
            query_BQHE, key_BTHE = operands
            return matmul_transposed(query_BQHE.swapaxes(1, 2), key_BTHE.swapaxes(1, 2))
        if subscripts == _WEIGHTED_SUM and shapes[0][:2] == shapes[1][::2]:
            weights_BHQT, value_BTHE = operands
            return matmul(weights_BHQT, value_BTHE.swapaxes(1, 2)).swapaxes(1, 2)
        if subscripts == _OUTPUT_PROJECTION:
            heads_BQHE, weights_HED = operands
            heads_BQD = jax.lax.collapse(heads_BQHE, 2)
            product = _token_product(heads_BQD, jax.lax.collapse(weights_HED, 0, 2))
            return product.reshape(*heads_BQD.shape[:2], -1)
        return super().einsum(subscripts, *operands)


MATRIX_OPS = MatrixOps()


def _token_product(tokens_BTD: jax.Array, weights_DF: jax.Array) -> jax.Array:
    """Returns the product [B·T, F] of all the tokens with a matrix."""
    return jax.lax.collapse(tokens_BTD, 0, 2) @ weights_DF


class _Rescaling(NamedTuple):
    """This notes that `result_BTD` is `tokens_BTD * gains_BT1`."""

    result_BTD: jax.Array
    tokens_BTD: jax.Array
    gains_BT1: jax.Array


class _Projection(NamedTuple):
    """This notes that `result_BTHE` is `tokens_BTD * gains_BT1`, projected by `weights_DHE`."""

    result_BTHE: jax.Array
    tokens_BTD: jax.Array
    gains_BT1: jax.Array | None  # None if the tokens were not rescaled
    weights_DHE: jax.Array


class TargetOps(Ops):
    """These are the operations for a block in which the target is the only query.

    For a query q, tokens s and attention weights a, it uses two identities:

        q · (s W_K) = (q W_Kᵀ) · s
        Σ a (s W_V) = (Σ a s) W_V

    The right sides apply each weight matrix once for a row, and not once for each of its T tokens.
    An object serves one call of one block, since it keeps the arrays that it has made.
    """

    def __init__(self) -> None:
        # The keys are the `id` of each result. A note holds its result, so the id stays taken.
        self._rescalings: dict[int, _Rescaling] = {}
        self._projections: dict[int, _Projection] = {}

    def queries(self, tokens_BTD: jax.Array) -> jax.Array:
        rescaling = self._rescalings.get(id(tokens_BTD))
        if rescaling is None:
            return self._target(tokens_BTD)
        return self._target(rescaling.tokens_BTD) * rescaling.gains_BT1[:, -1:]

    def rescale(self, tokens_BTD: jax.Array, gain: float, normalize: bool) -> jax.Array:
        gains_BT1 = self._gains(tokens_BTD, gain, normalize)
        result_BTD = tokens_BTD * gains_BT1
        self._rescalings[id(result_BTD)] = _Rescaling(result_BTD, tokens_BTD, gains_BT1)
        return result_BTD

    def einsum(self, subscripts: str, *operands: jax.Array) -> jax.Array:
        if subscripts == _PROJECTION:
            return self._project(*operands)

        left = operands[0]
        if subscripts in _WITHOUT_QUERY_AXIS and left.shape[1] == 1:
            return jnp.einsum(_WITHOUT_QUERY_AXIS[subscripts], left[:, 0], operands[1])[:, None]

        projection = self._projections.get(id(operands[-1]))
        if projection is not None:
            rows, length, heads, head_dim = projection.result_BTHE.shape
            if subscripts == _SCORES and left.shape == (rows, 1, heads, head_dim):
                return self._scores(left[:, 0], projection)[:, :, None]
            if subscripts == _WEIGHTED_SUM and left.shape == (rows, heads, 1, length):
                return self._weighted_sum(left[:, :, 0], projection)[:, None]
        return jnp.einsum(subscripts, *operands)

    def _project(self, tokens_BTD: jax.Array, weights_DHE: jax.Array) -> jax.Array:
        """Returns K or V, and notes what it was made from."""
        result_BTHE = jnp.einsum(_PROJECTION, tokens_BTD, weights_DHE)
        rescaling = self._rescalings.get(id(tokens_BTD))
        if rescaling is None:
            note = _Projection(result_BTHE, tokens_BTD, None, weights_DHE)
        else:
            note = _Projection(result_BTHE, rescaling.tokens_BTD, rescaling.gains_BT1, weights_DHE)
        self._projections[id(result_BTHE)] = note
        return result_BTHE

    def _target(self, tokens_BTD: jax.Array) -> jax.Array:
        """Returns the last token, as [B, 1, D]."""
        return tokens_BTD[:, -1:]

    def _scores(self, query_BHE: jax.Array, keys: _Projection) -> jax.Array:
        """Returns Q Kᵀ as [B, H, T], computed as (q W_Kᵀ) · s."""
        query_BHD = jnp.einsum("bhe,dhe->bhd", query_BHE, keys.weights_DHE)
        scores_BHT = matmul_transposed(query_BHD, keys.tokens_BTD)
        if keys.gains_BT1 is None:
            return scores_BHT
        return scores_BHT * keys.gains_BT1.mT  # A token's gain is one number, so it can come last.

    def _weighted_sum(self, attention_BHT: jax.Array, values: _Projection) -> jax.Array:
        """Returns the attention weights times V as [B, H, E], computed as (Σ a s) W_V."""
        if values.gains_BT1 is not None:
            attention_BHT = attention_BHT * values.gains_BT1.mT
        mixed_BHD = matmul(attention_BHT, values.tokens_BTD)
        return jnp.einsum("bhd,dhe->bhe", mixed_BHD, values.weights_DHE)


class SharedHistory(NamedTuple):
    """This notes that each row of `tokens_BTD` is one of R histories, followed by its own target.

    Each history serves B / R consecutive rows.
    """

    tokens_BTD: jax.Array
    history_RLD: jax.Array
    target_BD: jax.Array


class SharedHistoryOps(TargetOps):
    """These are the operations for scoring requests, whose candidates share a history.

    A history is projected once, and not once for each target. That holds only for the array
    `shared.tokens_BTD` itself. Any other tokens, such as an earlier block's outputs, may differ
    from row to row, and are left to `TargetOps`. Here Q counts the targets of one history.
    """

    def __init__(self, shared: SharedHistory) -> None:
        super().__init__()
        self._shared = shared

    def _gains(self, tokens: jax.Array, gain: float, normalize: bool) -> jax.Array:
        if tokens is not self._shared.tokens_BTD:
            return super()._gains(tokens, gain, normalize)
        history_RL1 = super()._gains(self._shared.history_RLD, gain, normalize)
        target_B1 = super()._gains(self._shared.target_BD, gain, normalize)
        return _append_targets(history_RL1, target_B1)

    def _target(self, tokens_BTD: jax.Array) -> jax.Array:
        if tokens_BTD is not self._shared.tokens_BTD:
            return super()._target(tokens_BTD)
        return self._shared.target_BD[:, None]

    def _scores(self, query_BHE: jax.Array, keys: _Projection) -> jax.Array:
        if keys.tokens_BTD is not self._shared.tokens_BTD:
            return super()._scores(query_BHE, keys)
        history_RLHE, target_BHE = self._project_once(keys)
        with_history_RQHL = jnp.einsum("rqhe,rlhe->rqhl", self._by_history(query_BHE), history_RLHE)
        with_target_BH1 = (query_BHE * target_BHE).sum(-1, keepdims=True)
        with_history_BHL = jax.lax.collapse(with_history_RQHL, 0, 2)
        return jnp.concatenate([with_history_BHL, with_target_BH1], axis=-1)

    def _weighted_sum(self, attention_BHT: jax.Array, values: _Projection) -> jax.Array:
        if values.tokens_BTD is not self._shared.tokens_BTD:
            return super()._weighted_sum(attention_BHT, values)
        history_RLHE, target_BHE = self._project_once(values)
        attention_RQHL = self._by_history(attention_BHT[..., :-1])
        from_history_RQHE = jnp.einsum("rqhl,rlhe->rqhe", attention_RQHL, history_RLHE)
        return jax.lax.collapse(from_history_RQHE, 0, 2) + attention_BHT[..., -1:] * target_BHE

    def _project_once(self, projection: _Projection) -> tuple[jax.Array, jax.Array]:
        """Returns K or V in two pieces: the histories' [R, L, H, E] and the targets' [B, H, E]."""
        history_RLD = self._shared.history_RLD
        weights_DHE = projection.weights_DHE
        history_RLHE = MATRIX_OPS.einsum(_PROJECTION, history_RLD, weights_DHE)
        target_BHE = jnp.einsum("bd,dhe->bhe", self._shared.target_BD, weights_DHE)
        gains_BT1 = projection.gains_BT1
        if gains_BT1 is not None:
            # A history's gains are alike in all of its rows.
            history_RLHE *= self._by_history(gains_BT1)[:, 0, :-1, None]
            target_BHE *= gains_BT1[:, -1, None]
        return history_RLHE, target_BHE

    def _by_history(self, by_target: jax.Array) -> jax.Array:
        """Reshapes [B, ...] to [R, Q, ...]."""
        return by_target.reshape(self._shared.history_RLD.shape[0], -1, *by_target.shape[1:])


class _TokensWithNote(Tokens):
    """These `Tokens` can carry a `SharedHistory` note beside their three fields."""

    shared: SharedHistory | None = None


def tokens_sharing_history(
    history_RLD: jax.Array, target_BD: jax.Array, mask_BT: jax.Array, codes_BT: dict[str, jax.Array]
) -> Tokens:
    """Returns `Tokens` that repeat each history before each of its targets.

    Any encoder can read them as usual. They also carry a note for `target_only_ops`. If an encoder
    reads only through the note, the compiler never makes the repeated copies.
    """
    tokens = _TokensWithNote(_append_targets(history_RLD, target_BD), mask_BT, codes_BT)
    tokens.shared = SharedHistory(tokens.values_BTD, history_RLD, target_BD)
    return tokens


def target_only_ops(tokens: Tokens) -> Ops:
    """Returns the fastest `Ops` for one call of a block in which only the target is a query."""
    if isinstance(tokens, _TokensWithNote) and tokens.shared is not None:
        return SharedHistoryOps(tokens.shared)
    return TargetOps()


def _append_targets(history_RLF: jax.Array, target_BF: jax.Array) -> jax.Array:
    """Returns a row for each target, with its history and then that target: [B, L + 1, F]."""
    history_BLF = for_each_target(history_RLF, target_BF.shape[0])
    return jnp.concatenate([history_BLF, target_BF[:, None]], axis=1)
