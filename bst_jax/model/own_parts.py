"""Calling a block or a head of the user's own. docs/extending.md has their interfaces."""

from collections.abc import Callable
from functools import partial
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
    """A window holds a row's own outcome and other users' events, which must stay hidden."""
    rng, seen = np.random.default_rng(0), np.array([False, True, False, True, False])

    def drawn() -> list[np.ndarray]:
        shapes = ((3, 3, width), (3, 5, width), (3, 3, 5))
        return [rng.normal(size=shape).astype(np.float32) for shape in shapes]

    def call(module: Any, queries: jax.Array, events: jax.Array, pairs: Any, train: bool) -> Any:
        relations = Relations(pairs > 0, [jnp.maximum(pairs, 0)] * 2, [pairs > 0.5] * 2)
        return call_block(module, queries, events, relations, train)[0][1, 1]

    first, second = drawn(), drawn()
    second[0][1, 1], second[1][1, seen] = first[0][1, 1], first[1][1, seen]
    for pairs in (first[2], second[2]):
        pairs[..., 1], pairs[1, 1] = 1, seen
    if _differ(block, call, first, second):
        raise UserError(
            f"A query's output of {type(block).__name__} depends on other queries, or on events "
            "that are not visible to it. Mask the attention with relations.visible."
        )


def refuse_leaky_head(head: nn.Module, width: int) -> None:
    """Later rows of a batch hold the outcomes of earlier ones."""
    first, second = np.random.default_rng(0).normal(size=(2, 3, width)).astype(np.float32)
    second[1] = first[1]
    if _differ(head, lambda *arguments: call_head(*arguments)[1], [first], [second]):
        raise UserError(
            f"A row's output of {type(head).__name__} depends on the batch's other rows."
        )


def random_weights(part: nn.Module, call: Callable, inputs: Any) -> Any:
    """Variables for `call(part, inputs)`. They are drawn, since a layer may start at zero."""
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    shapes = jax.eval_shape(nn.init(call, part), {"params": key, "dropout": key}, inputs)
    return jax.tree.map(lambda s: rng.normal(0, 0.2, s.shape).astype(s.dtype), shapes)


def _differ(part: nn.Module, call: Callable, first: list, second: list) -> bool:
    """Whether two inputs give other outputs under random weights, in training or in scoring."""
    key = jax.random.key(0)

    def both(module: nn.Module, inputs: list) -> jax.Array:
        return jnp.stack([call(module, *inputs, train) for train in (True, False)])

    weights = random_weights(part, both, first)
    outputs = jax.jit(partial(nn.apply(both, part, mutable=True), rngs={"dropout": key}))
    one, other = (outputs(weights, inputs)[0] for inputs in (first, second))
    return not np.allclose(one, other, atol=1e-5, equal_nan=True)


def _require_shape(part: Any, array: Any, shape: tuple) -> None:
    if getattr(array, "shape", None) != shape:
        found = getattr(array, "shape", type(array).__name__)
        raise UserError(f"{type(part).__name__} returned {found}, where {shape} is needed.")
