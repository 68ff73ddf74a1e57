"""This module decides whether BST's last block may compute the target's output alone.

That shortcut makes the target the only query. It is right for the paper's block, whose queries do
not depend on their index or on each other. It is wrong for many edits of bst.py: a causal mask,
ALiBi or RoPE would take the only query for the first token. So an edited block is first compared
with its plain form on random input, and runs in the plain form unless the two agree.
"""

import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from bst_jax.core.files import file_digest
from bst_jax.model.fast.attention import PLAIN_OPS, Ops, TargetOps, target_only_ops
from bst_jax.model.interfaces import Tokens

logger = logging.getLogger(__name__)

# This is the digest of the bst.py that the tests compare with its plain form. That file is spared
# the comparison, whose compilation would delay every first `rank`. A stale digest costs only time.
TESTED_FILE_DIGEST = "d6da8a73c08101f7b501020e08f04f90ea8552a356537dc0be2f899d74f6a6d2"


def last_block_ops(block: Callable, tokens: Tokens) -> Ops:
    """Returns the fastest `Ops` that give the target its right output in this block."""
    if not isinstance(block, nn.Module):
        return target_only_ops(tokens)  # A custom block has its own check, in block_positions.py.
    _, length, width = tokens.values_BTD.shape
    if _is_safe(block.clone(parent=None, name=None), length, width):
        return target_only_ops(tokens)
    return PLAIN_OPS


@lru_cache(64)
def is_tested_file(module_name: str) -> bool:
    """Says whether an imported module is the very bst.py that the tests have checked."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return bool(file and Path(file).is_file() and file_digest(Path(file)) == TESTED_FILE_DIGEST)


@lru_cache(64)
def _is_safe(block: nn.Module, length: int, width: int) -> bool:
    if is_tested_file(type(block).__module__):
        return True
    # The caller is being traced. A new thread has none of that trace's state, so it can compute.
    with ThreadPoolExecutor(1) as pool:
        agrees = pool.submit(agrees_with_plain_form, block, length, width).result()
    if not agrees:
        logger.info(
            "The edited block reads a query's index or mixes the queries, so it is computed for "
            "every token, and not for the target alone. That is slower."
        )
    return agrees


def agrees_with_plain_form(block: nn.Module, length: int, width: int) -> bool:
    """Says whether the target gets the same output as the only query as among all the queries."""
    rng = np.random.default_rng(0)
    tokens_BTD = rng.normal(size=(2, length, width)).astype(np.float32)
    mask_BT = np.ones((2, length), bool)
    mask_BT[1, : length // 2] = False

    # All the weights are random, since an edit's new weights may start at 0, which would hide it.
    shapes = jax.eval_shape(block.init, jax.random.key(0), tokens_BTD, mask_BT)
    variables = jax.tree.map(
        lambda shape: rng.normal(0, width**-0.5, shape.shape).astype(shape.dtype), shapes
    )

    def target_output(ops: Ops) -> Any:
        def apply(variables: dict) -> tuple[jax.Array, jax.Array]:
            outputs: Any = block.apply(variables, tokens_BTD, mask_BT, False, ops)
            output_BQD, attention_BHT = outputs
            return output_BQD[:, -1], attention_BHT

        with jax.default_matmul_precision("highest"):
            return jax.jit(apply)(variables)

    expected = target_output(PLAIN_OPS)
    try:
        actual = target_output(TargetOps())
    except Exception:  # The edit works in the plain form, so it needs every query.
        return False
    pairs = zip(actual, expected, strict=True)
    return all(np.allclose(fast, plain, rtol=1e-4, atol=1e-6) for fast, plain in pairs)
