"""An edit of bst.py reaches training and ranking: no shortcut bypasses it.

Each test runs a copy of the file with one edit. The reference is that same copy with its shortcuts
turned off, so that every token is a query and every product is done as it is written.
"""

import inspect
import sys
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import pytest

from bst_jax.core.files import file_digest
from bst_jax.model import Batch, ClickModel, EmbeddingTable, InputTables, bst, click_model
from bst_jax.model.fast.attention import PLAIN_OPS
from bst_jax.model.fast.target_only import TESTED_FILE_DIGEST, agrees_with_plain_form
from bst_jax.scoring.scorer import Scorer

SCORES = "        # scores = Q Kᵀ / √E"
SOFTMAX = "        # weights = softmax(scores)"
DISTANCE = "abs(jnp.arange(scores_BHQT.shape[2])[:, None] - jnp.arange(scores_BHQT.shape[3]))"
ATTENTION_CALL = "attention(tokens_BTD, mask_BT, ops)"


def before(line, statement):
    """Returns an edit that inserts a statement before this line."""
    return line, f"        {statement}\n{line}"


# Each edit is a text of the file, and what replaces it.
EDITS = {
    "the scale": ("w_query / head_dim**0.5", "w_query / head_dim"),
    "a bias for each event": before(SOFTMAX, "scores_BHQT += jnp.arange(5.0)"),
    "a bias for each pair": before(SOFTMAX, "scores_BHQT += jnp.arange(25.0).reshape(5, 5) % 3"),
    "another softmax": ("jax.nn.softmax(scores_BHQT)", "jax.nn.sigmoid(scores_BHQT)"),
    "a nonlinearity on K": before(SCORES, "key_BTHE = jax.nn.relu(key_BTHE)"),
    "a nonlinearity on V": before(SCORES, "value_BTHE = jnp.tanh(3 * value_BTHE)"),
    "K and V swapped": before(SCORES, "key_BTHE, value_BTHE = value_BTHE, key_BTHE"),
    "tokens that mix in the target": (
        ATTENTION_CALL,
        "attention(tokens_BTD + tokens_BTD[:, -1:], mask_BT, ops)",
    ),
    # These read a query's index, so the target cannot be the only query.
    "a causal mask with ALiBi": before(
        SOFTMAX, "scores_BHQT -= 9 * jnp.triu(jnp.ones(scores_BHQT.shape[-2:]), 1) + " + DISTANCE
    ),
    "ALiBi": before(SOFTMAX, "scores_BHQT -= " + DISTANCE),
    "a masked diagonal": before(SOFTMAX, "scores_BHQT -= 9 * jnp.eye(*scores_BHQT.shape[-2:])"),
    "a query scaled by its index": before(
        SCORES, "query_BQHE *= 1 + jnp.arange(query_BQHE.shape[1])[:, None, None]"
    ),
    "a mean over the queries": before(SOFTMAX, "scores_BHQT -= scores_BHQT.mean(2, keepdims=True)"),
    "the tokens": ("jnp.concatenate(embeddings, axis=-1)", "jnp.concatenate(embeddings, -1) ** 2"),
    "the MLP's input": ("head(x_BF.astype(dtype), train)", "head(-x_BF.astype(dtype), train)"),
}

TABLES = InputTables(
    token=(EmbeddingTable("item", "item", 9, 4), EmbeddingTable("gap", "gap", 9, 2))
)
TARGETS = 6
_rng = np.random.default_rng(0)
# One history serves all the targets, as in `rank`.
SHARED = Batch(
    history={field: _rng.integers(2, 9, (1, 4)) for field in ("item", "gap")},
    target={field: _rng.integers(2, 9, (TARGETS, 1)) for field in ("item", "gap")},
    mask=np.array([[False, True, True, True]]),
)
# The same examples with a history each, as in training.
REPEATED = Batch(
    history={field: codes.repeat(TARGETS, 0) for field, codes in SHARED.history.items()},
    target=SHARED.target,
    mask=SHARED.mask.repeat(TARGETS, 0),
)


def edited_copy(monkeypatch, old, new):
    """Returns bst.py with one edit, as a module that `ClickModel` then calls."""
    source = inspect.getsource(bst)
    if source.count(old) != 1:
        pytest.fail(f"bst.py must have the text {old!r} exactly once for this test to edit it.")
    module = ModuleType("edited_bst")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(source.replace(old, new), vars(module))
    monkeypatch.setattr(click_model, "bst", module)
    return module


def model_from(module):
    return ClickModel(TABLES, module.BST(num_heads=2, encoder_scale=1.0), module.ClickHead((8,)))


def training_results(model, params):
    """Returns the logits and the gradients, from the network as the training step calls it."""

    def total(params):
        ids = TABLES.ids(REPEATED)
        rows = {name: table[ids[name]] for name, table in params["tables"].items()}
        outputs = model.network().apply({"params": params["network"]}, rows, REPEATED, train=True)
        return outputs.logits["label"].sum(), outputs.logits["label"]

    gradients, logits = jax.jit(jax.grad(total, has_aux=True))(params)
    return logits, gradients


@pytest.fixture(scope="module")
def params():
    shapes = jax.eval_shape(model_from(bst).initial_params, jax.random.key(0), REPEATED)
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.7, leaf.shape)), shapes)


@pytest.fixture(scope="module")
def unedited_logits(params):
    return Scorer(model_from(bst), params).logits(SHARED)[:, 0]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_training_and_ranking(edit, params, unedited_logits, monkeypatch):
    module = edited_copy(monkeypatch, *EDITS[edit])
    trained_logits, gradients = training_results(model_from(module), params)
    ranked_logits = Scorer(model_from(module), params).logits(SHARED)[:, 0]

    module.last_block_ops = lambda block, tokens: PLAIN_OPS
    expected_logits, expected_gradients = training_results(model_from(module), params)
    assert np.abs(expected_logits - unedited_logits).max() > 1e-3
    np.testing.assert_allclose(trained_logits, expected_logits, atol=2e-5)
    np.testing.assert_allclose(ranked_logits, expected_logits, atol=2e-5)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(expected_gradients), strict=True)
    for gradient, expected in pairs:
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("edit", "keeps_shortcut"), [("another softmax", True), ("the scale", True), ("ALiBi", False)]
)
@pytest.mark.parametrize(("length", "width"), [(5, 8), (51, 64)])
def test_only_an_edit_that_needs_every_query_loses_the_shortcut(
    edit, keeps_shortcut, length, width, monkeypatch
):
    block = edited_copy(monkeypatch, *EDITS[edit]).Block(width, 4, width, qk_norm=True)
    assert agrees_with_plain_form(block, length, width) == keeps_shortcut


def test_the_file_that_is_spared_the_comparison_would_pass_it():
    assert agrees_with_plain_form(bst.Block(8, 2, 8), length=5, width=8)
    assert file_digest(Path(bst.__file__)) == TESTED_FILE_DIGEST, "Renew the digest after an edit."
