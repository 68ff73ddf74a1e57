"""This module calls a custom block or head, which a user wrote, and checks it for leaks.

docs/extending.md has their interfaces. A part *leaks* if its output depends on something that must
stay hidden from it. Each check runs the part with random weights on two inputs that differ only in
what is hidden, and compares the outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.model.fast.attention import Ops
from bst_jax.model.interfaces import Relations

# The leak checks look at the output of this row of their inputs, and of this query in that row.
_PROBED_ROW = 1
_PROBED_QUERY = 1


def call_block(
    block: Any, queries_BQD: jax.Array, events_BPD: jax.Array, relations: Relations, train: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Returns a custom block's output [B, Q, D], and its attention [B, H, Q, P] if it has one."""
    result = block(queries_BQD, events_BPD, relations, train)
    output_BQD, attention_BHQP = result if isinstance(result, tuple) else (result, None)
    _require_shape(block, output_BQD, queries_BQD.shape)
    if attention_BHQP is not None:
        rows, queries, events = relations.visible.shape
        heads = attention_BHQP.shape[1:2]  # The block may have any number of them.
        _require_shape(block, attention_BHQP, (rows, *heads, queries, events))
    return output_BQD.astype(queries_BQD.dtype), attention_BHQP


def call_block_in_bst(
    block: Any, tokens_BTD: jax.Array, mask_BT: jax.Array, train: bool, ops: Ops
) -> tuple[jax.Array, jax.Array | None]:
    """Calls a custom block with the arguments and the results of `bst.Block`.

    Every query sees all unmasked tokens. There are no distances, since the tokens hold positions.
    """
    queries_BQD = ops.queries(tokens_BTD)
    visible_BQT = mask_BT[:, None].repeat(queries_BQD.shape[1], axis=1)
    relations = Relations(visible_BQT, distances=[], same=[])
    output_BQD, attention_BHQT = call_block(block, queries_BQD, tokens_BTD, relations, train)
    if attention_BHQT is None:
        return output_BQD, None
    return output_BQD, attention_BHQT[:, :, -1]


def call_head(head: Any, x_BF: jax.Array, train: bool) -> jax.Array:
    """Returns a custom head's output [B, head.outputs]."""
    output = head(x_BF, train)
    _require_shape(head, output, (x_BF.shape[0], head.outputs))
    return output


class LabelledHead(nn.Module):
    """This wraps a custom head so that it returns logits by label, as `bst.ClickHead` does."""

    head: nn.Module
    labels: tuple[str, ...]

    def __call__(self, x_BF: jax.Array, train: bool = False) -> dict[str, jax.Array]:
        logits = call_head(self.head, x_BF, train).astype(jnp.float32)
        return {label: logits[:, column] for column, label in enumerate(self.labels)}


class _BlockInputs(NamedTuple):
    """These are random inputs of a block."""

    queries_BQD: np.ndarray
    events_BPD: np.ndarray
    pairs_BQP: np.ndarray  # All relations are made from these. An event is visible where it is > 0.


def refuse_leaky_block(block: nn.Module, width: int) -> None:
    """Raises if a query's output depends on other queries, or on events that it may not see.

    In the timeline model, the hidden events include the very outcome that is being predicted, and
    other users' events.
    """
    rng = np.random.default_rng(0)
    is_visible_P = np.array([False, True, False, True, False])

    def random_inputs() -> _BlockInputs:
        inputs = _BlockInputs(
            queries_BQD=rng.normal(size=(3, 3, width)).astype(np.float32),
            events_BPD=rng.normal(size=(3, 5, width)).astype(np.float32),
            pairs_BQP=rng.normal(size=(3, 3, 5)).astype(np.float32),
        )
        inputs.pairs_BQP[..., 1] = 1  # Every query sees at least one event, as in the models.
        inputs.pairs_BQP[_PROBED_ROW, _PROBED_QUERY] = is_visible_P
        return inputs

    def probed_output(module: nn.Module, inputs: Any, train: bool) -> jax.Array:
        relations = Relations(
            visible=inputs.pairs_BQP > 0,
            distances=[jnp.maximum(inputs.pairs_BQP, 0)] * 2,
            same=[inputs.pairs_BQP > 0.5] * 2,
        )
        output_BQD, _ = call_block(module, inputs.queries_BQD, inputs.events_BPD, relations, train)
        return output_BQD[_PROBED_ROW, _PROBED_QUERY]

    # The two inputs agree only in the probed query and in the events that it sees.
    first = random_inputs()
    second = random_inputs()
    second.queries_BQD[_PROBED_ROW, _PROBED_QUERY] = first.queries_BQD[_PROBED_ROW, _PROBED_QUERY]
    second.events_BPD[_PROBED_ROW, is_visible_P] = first.events_BPD[_PROBED_ROW, is_visible_P]
    if _outputs_differ(block, probed_output, first, second):
        raise UserError(
            f"A query's output of {type(block).__name__} depends on other queries, or on events "
            "that are not visible to it. Mask the attention with relations.visible."
        )


def refuse_leaky_head(head: nn.Module, width: int) -> None:
    """Raises if a row's output depends on the other rows of its batch.

    The histories of later rows hold the outcomes of earlier ones.
    """

    def probed_output(module: nn.Module, x_BF: jax.Array, train: bool) -> jax.Array:
        return call_head(module, x_BF, train)[_PROBED_ROW]

    first_BF, second_BF = np.random.default_rng(0).normal(size=(2, 3, width)).astype(np.float32)
    second_BF[_PROBED_ROW] = first_BF[_PROBED_ROW]
    if _outputs_differ(head, probed_output, first_BF, second_BF):
        raise UserError(
            f"A row's output of {type(head).__name__} depends on the batch's other rows."
        )


def random_weights(part: nn.Module, call: Callable, inputs: Any) -> Any:
    """Returns random variables for `call(part, inputs)`.

    The part's own initial weights would not do, since a layer that starts at zero hides its input.
    """
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    shapes = jax.eval_shape(nn.init(call, part), {"params": key, "dropout": key}, inputs)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(leaf.dtype), shapes)


def _outputs_differ(part: nn.Module, call: Callable, first: Any, second: Any) -> bool:
    """Returns whether `call(part, inputs, train)` tells two inputs apart, in either mode."""

    def in_both_modes(module: nn.Module, inputs: Any) -> jax.Array:
        return jnp.stack([call(module, inputs, train) for train in (True, False)])

    weights = random_weights(part, in_both_modes, first)
    apply = nn.apply(in_both_modes, part, mutable=True)
    compiled = jax.jit(partial(apply, rngs={"dropout": jax.random.key(0)}))
    first_output, _ = compiled(weights, first)
    second_output, _ = compiled(weights, second)
    return not np.allclose(first_output, second_output, atol=1e-5, equal_nan=True)


def _require_shape(part: Any, array: Any, shape: tuple) -> None:
    """Raises unless what a custom part returned is an array of this shape."""
    if getattr(array, "shape", None) != shape:
        returned = getattr(array, "shape", type(array).__name__)
        raise UserError(f"{type(part).__name__} returned {returned}, where {shape} is needed.")
