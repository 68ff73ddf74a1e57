"""The check that a user's block takes no position from an index in its arrays.

The timeline and next-item models lay out one history in several ways: in a window with other
users' events for training, and alone beside all the candidates for ranking. An index differs
between these, so a block that reads one would give a row several scores.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import ScopeParamNotFoundError, ScopeParamShapeError

from bst_jax.core.errors import UserError
from bst_jax.model.interfaces import Relations
from bst_jax.model.own_parts import call_block, random_weights

_ROWS = 4
_HISTORY = 4  # events that the probed query sees, besides the slot of zeros
_COMPARED_IDS = 2
# Arrays of other shapes round differently. These are shares of the largest output.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 1e-2


class _Layout(NamedTuple):
    """The numbers of queries and events, and the indexes of the probed query and its history."""

    queries: int
    events: int
    query_index: int
    history_start: int


# The small ones come first, since a block's table of positions may be too short for the last.
_LAYOUTS = (_Layout(2, 6, 0, 1), _Layout(7, 12, 5, 4), _Layout(71, 150, 70, 146))


def refuse_block_that_reads_indexes(block: nn.Module, width: int, distances: int) -> None:
    """Raises if a query's output changes when it and its history move within the arrays.

    The history keeps its order, as it does in the models. `distances` is the length of the
    model's `relations.distances`, since a block may turn to indexes only where it gets none.
    """

    def call(module: nn.Module, inputs: tuple) -> jax.Array:
        queries_BQD, events_BPD, relations = inputs
        return call_block(module, queries_BQD, events_BPD, relations, train=False)[0]

    sample = _inputs(_LAYOUTS[0], width, distances)
    weights = random_weights(block, call, sample)
    apply = jax.jit(nn.apply(call, block, mutable=True))

    def probed_output(layout: _Layout) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            output_BQD, _ = apply(weights, _inputs(layout, width, distances))
        return np.asarray(output_BQD)[:, layout.query_index]

    expected = probed_output(_LAYOUTS[0])
    has_half_precision = "f16[" in str(jax.make_jaxpr(apply)(weights, sample))  # bfloat16 too
    share = _HALF_PRECISION_TOLERANCE if has_half_precision else _TOLERANCE
    tolerance = share * np.abs(np.nan_to_num(expected)).max()
    for layout in _LAYOUTS[1:]:
        try:
            output = probed_output(layout)
        except (ScopeParamShapeError, ScopeParamNotFoundError):  # a parameter for each index
            raise _refusal(block, distances) from None
        if not np.allclose(output, expected, rtol=0, atol=tolerance, equal_nan=True):
            raise _refusal(block, distances)


def _inputs(layout: _Layout, width: int, distances: int) -> tuple:
    """Random arguments of a block, in which the probed query and all it sees are always alike."""
    others = np.random.default_rng(layout)
    pairs = (_ROWS, layout.queries, layout.events)
    queries_BQD = others.standard_normal((_ROWS, layout.queries, width), np.float32)
    events_BPD = others.standard_normal((_ROWS, layout.events, width), np.float32)
    visible_BQP = others.random(pairs) < 0.5
    relations_KBQP = others.random((distances + _COMPARED_IDS, *pairs), np.float32)

    probed = np.random.default_rng(0)
    query = layout.query_index
    history = slice(layout.history_start, layout.history_start + _HISTORY)
    queries_BQD[:, query] = probed.normal(size=(_ROWS, width))
    events_BPD[:, history] = probed.normal(size=(_ROWS, _HISTORY, width))
    visible_BQP[:, query] = False
    visible_BQP[:, query, history] = True
    relations_KBQP[:, :, query, history] = probed.random((len(relations_KBQP), _ROWS, _HISTORY))

    # As in the models, the first event is a slot of zeros, and only visible events are related.
    events_BPD[:, 0] = 0
    visible_BQP[:, :, 0] = False
    relations_KBQP *= visible_BQP
    visible_BQP[:, :, 0] = True
    relations = Relations(
        visible=jnp.asarray(visible_BQP),
        distances=list(relations_KBQP[:distances]),
        same=list(relations_KBQP[distances:] > 0.5),
    )
    return queries_BQD, events_BPD, relations


def _refusal(block: nn.Module, distances: int) -> UserError:
    way_on = "Take" if distances else "Set model.position=index, and take"
    return UserError(
        f"A query's output of {type(block).__name__} depends on its index, on an event's index or "
        "on the lengths of their arrays. In this model those differ between training and ranking, "
        f"so a row would get several scores. {way_on} positions from relations.distances: "
        "jnp.exp(2 * relations.distances[0]) says how many events back each event lies from each "
        "query."
    )
