"""Calling a block or a head of the user's own. docs/extending.md has their interfaces."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.model.interfaces import Relations


def call_block(
    block: Any, queries_BQD: jax.Array, events_BPD: jax.Array, relations: Relations, train: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Its output_BQD, and its attention_BHQP if it reports that."""
    result = block(queries_BQD, events_BPD, relations, train)
    output, attention = result if isinstance(result, tuple) else (result, None)
    _require_shape(block, output, queries_BQD.shape)
    if attention is not None:
        rows, *pairs = relations.visible.shape
        _require_shape(block, attention, (rows, *attention.shape[1:2], *pairs))
    return output.astype(queries_BQD.dtype), attention


def call_head(head: Any, x_BF: jax.Array, train: bool) -> jax.Array:
    _require_shape(head, output := head(x_BF, train), (x_BF.shape[0], head.outputs))
    return output


class LabelledHead(nn.Module):
    """It takes the place of `ClickHead`."""

    head: nn.Module
    labels: tuple[str, ...]

    def __call__(self, x_BF: jax.Array, train: bool = False) -> dict[str, jax.Array]:
        logits = call_head(self.head, x_BF, train).astype(jnp.float32)
        return {label: logits[:, column] for column, label in enumerate(self.labels)}


def refuse_leaky_block(block: nn.Module, width: int) -> None:
    """A window holds a row's own outcome and other users' events, so a leak would inflate the AUC.

    With random weights, it changes all that the first query of the first row must not read.
    """
    rng, visible = np.random.default_rng(0), jnp.asarray(np.tile([True, True, False], (2, 2, 1)))
    queries, events = (rng.normal(size=(2, n, width)).astype(np.float32) for n in (2, 3))
    relations = Relations(visible, [visible.astype(jnp.float32)] * 2, [visible] * 2)

    def call(module: nn.Module, *inputs: jax.Array) -> jax.Array:
        return call_block(module, *inputs, relations, False)[0][0, 0]  # type: ignore[arg-type,call-arg]

    shapes = jax.eval_shape(nn.init(call, block), jax.random.key(0), queries, events)
    variables = jax.tree.map(lambda s: rng.normal(0, width**-0.5, s.shape).astype(s.dtype), shapes)
    others, hidden = -3 * queries, -3 * events
    others[0, 0], hidden[0, :2] = queries[0, 0], events[0, :2]
    first = jax.jit(nn.apply(call, block))
    if not np.allclose(
        first(variables, queries, events), first(variables, others, hidden), 0, 1e-5
    ):
        raise UserError(
            f"A query's output of {type(block).__name__} depends on other queries, or on events "
            "that are not visible to it. Mask the attention with relations.visible."
        )


def _require_shape(part: Any, array: Any, shape: tuple) -> None:
    if getattr(array, "shape", None) != shape:
        found = getattr(array, "shape", type(array).__name__)
        raise UserError(f"{type(part).__name__} returned {found}, where {shape} is needed.")
