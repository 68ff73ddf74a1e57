"""This module checks that a custom block does not use an array index as an event's position.

The timeline and next-item models lay out one history in several ways. For training, it lies in a
long row with other users' events. For ranking, it lies alone beside all the candidates. An event's
index differs between these layouts, so a block that reads it would give one row several scores.

The check places the same query and history at different indexes, in arrays of different lengths,
and compares the block's outputs for that query.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import ScopeParamNotFoundError, ScopeParamShapeError

from bst_jax.core.errors import UserError
from bst_jax.model.custom_parts import call_block, random_weights
from bst_jax.model.interfaces import Relations

_ROWS = 4
_HISTORY_LENGTH = 4  # the events that the probed query sees, besides the slot of zeros
_COMPARED_IDS = 2  # the length of `relations.same`
# Arrays of other shapes round differently. These tolerances are shares of the largest output.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 1e-2


class _Layout(NamedTuple):
    """A `_Layout` gives the arrays' lengths, and where the probed query and its history lie."""

    queries: int
    events: int
    query_index: int
    history_start: int


# The small ones come first, since a block's table of positions may be too short for the last.
_LAYOUTS = (
    _Layout(queries=2, events=6, query_index=0, history_start=1),
    _Layout(queries=7, events=12, query_index=5, history_start=4),
    _Layout(queries=71, events=150, query_index=70, history_start=146),
)


def refuse_block_that_reads_indexes(block: nn.Module, width: int, distances: int) -> None:
    """Raises if a query's output changes when it and its history move within the arrays.

    The history keeps its order, as it does in the models.

    Args:
        block: The custom block.
        width: The width of a token.
        distances: The length of the model's `relations.distances`. It matters, since a block may
            fall back on indexes only when it gets no distances.
    """

    def call(module: nn.Module, inputs: tuple) -> jax.Array:
        queries_BQD, events_BPD, relations = inputs
        output_BQD, _ = call_block(module, queries_BQD, events_BPD, relations, train=False)
        return output_BQD

    sample = _random_inputs(_LAYOUTS[0], width, distances)
    weights = random_weights(block, call, sample)
    apply = jax.jit(nn.apply(call, block, mutable=True))

    def probed_output(layout: _Layout) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            output_BQD, _ = apply(weights, _random_inputs(layout, width, distances))
        return np.asarray(output_BQD)[:, layout.query_index]

    expected = probed_output(_LAYOUTS[0])
    program = str(jax.make_jaxpr(apply)(weights, sample))
    has_half_precision = "f16[" in program  # This finds bfloat16 too, which prints as "bf16[".
    share = _HALF_PRECISION_TOLERANCE if has_half_precision else _TOLERANCE
    tolerance = share * np.abs(np.nan_to_num(expected)).max()
    for layout in _LAYOUTS[1:]:
        try:
            output = probed_output(layout)
        except (ScopeParamShapeError, ScopeParamNotFoundError):  # It has parameters for each index.
            raise _refusal(block, distances) from None
        if not np.allclose(output, expected, rtol=0, atol=tolerance, equal_nan=True):
            raise _refusal(block, distances)


def _random_inputs(layout: _Layout, width: int, distances: int) -> tuple:
    """Returns random queries, events and relations for a block.

    The probed query and all that it sees are the same in every layout. The rest differs.
    """
    layout_rng = np.random.default_rng(layout)
    pairs_shape = (_ROWS, layout.queries, layout.events)
    relation_count = distances + _COMPARED_IDS
    queries_BQD = layout_rng.standard_normal((_ROWS, layout.queries, width), np.float32)
    events_BPD = layout_rng.standard_normal((_ROWS, layout.events, width), np.float32)
    visible_BQP = layout_rng.random(pairs_shape) < 0.5
    relations_KBQP = layout_rng.random((relation_count, *pairs_shape), np.float32)

    fixed_rng = np.random.default_rng(0)
    query = layout.query_index
    history = slice(layout.history_start, layout.history_start + _HISTORY_LENGTH)
    queries_BQD[:, query] = fixed_rng.normal(size=(_ROWS, width))
    events_BPD[:, history] = fixed_rng.normal(size=(_ROWS, _HISTORY_LENGTH, width))
    visible_BQP[:, query] = False
    visible_BQP[:, query, history] = True
    history_relations_KBL = fixed_rng.random((relation_count, _ROWS, _HISTORY_LENGTH))
    relations_KBQP[:, :, query, history] = history_relations_KBL

    # As in the models, the first event is a slot of zeros that every query sees. The relations are
    # 0 there, and at hidden events.
    events_BPD[:, 0] = 0
    relations_KBQP[..., 0] = 0
    relations_KBQP[:, ~visible_BQP] = 0
    visible_BQP[:, :, 0] = True
    relations = Relations(
        visible=jnp.asarray(visible_BQP),
        distances=list(relations_KBQP[:distances]),
        same=list(relations_KBQP[distances:] > 0.5),
    )
    return queries_BQD, events_BPD, relations


def _refusal(block: nn.Module, distances: int) -> UserError:
    """Returns the error for a block that reads indexes."""
    advice = "Take" if distances else "Set model.position=index, and take"
    return UserError(
        f"A query's output of {type(block).__name__} depends on its index, on an event's index or "
        "on the lengths of their arrays. In this model those differ between training and ranking, "
        f"so a row would get several scores. {advice} positions from relations.distances: "
        "jnp.exp(2 * relations.distances[0]) says how many events back each event lies from each "
        "query."
    )
