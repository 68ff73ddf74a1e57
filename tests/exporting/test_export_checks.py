"""An export that differs from the model is refused, and leaves no output."""

from types import SimpleNamespace

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

from bst_jax import UserError, load_config, load_run
from bst_jax.data.store import vectors
from bst_jax.exporting.checks import require_agreement
from bst_jax.exporting.onnx import features, operations
from bst_jax.exporting.sample_rows import feature_cells
from bst_jax.exporting.writing import write_jax, write_onnx, write_vectors
from bst_jax.scoring.vector_ranker import VectorRanker
from bst_jax.serving.saved import open_run
from tests.exporting.test_onnx import client_of
from tests.families.test_block_positions import run_with_indexes
from tests.helpers import NEXT_ITEM, START, TINY, purchases, random_events, untrained_run, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
EVENTS = [
    event | {"price": at % 17, "tags": f"t{at % 3}|t{at % 5}", "shape": [at % 4, at % 7]}
    for at, event in enumerate(random_events())
]


class FortranHeads(nn.Module):
    """It splits the tokens into two heads in Fortran's order, and joins them in C's."""

    @nn.compact
    def __call__(self, queries, events, relations, train):
        weights = nn.softmax(jnp.where(relations.visible, queries @ events.mT, -1e9))
        heads = (weights @ events).reshape(*queries.shape[:2], 2, -1, order="F")
        return queries + nn.Dense(queries.shape[2])(heads.reshape(queries.shape))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fortran")
    options = {"model.block": f"{__name__}:FortranHeads", "model.encoder_scale": 0.5}
    options |= {"data.features.context": "price:numeric,tags:multi,shape:vector"}
    untrained_run(load_config("log.py", TINY | options), folder / "run", events=EVENTS)
    return folder


def assert_refused(write, run, output, message):
    with pytest.raises(UserError, match=message):
        write(open_run(run), output / "exported")
    assert not [*output.glob("*exported*")]


def test_a_block_that_reshapes_in_fortrans_order_is_exported(folder, monkeypatch):
    request = {"user_id": "u1", "timestamp": START + 10**5, "price": 3, "tags": ["t1"]}
    request |= {"shape": [1, 2]}
    past = [event for event in EVENTS if event["user_id"] == "u1"]
    scores = client_of(folder, monkeypatch)(request, ["i1", "i2"], past)["score"]
    rows = [request | {"item_id": item} for item in ("i1", "i2")]
    np.testing.assert_allclose(scores, load_run(folder / "run").score(rows), 2e-4)


def test_the_checks_run_with_the_compiler_options_that_users_get(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    write_jax(open_run(folder / "run"), tmp_path / "exported")
    assert (tmp_path / "exported/model.jax").exists()


def test_a_fault_of_the_converter_is_found(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(operations.Rules, "emit_reshape", operations.Rules.emit_squeeze)
    message = "ONNX export differs from the model.* user 'u.*item 'i.*--format=jax"
    assert_refused(write_onnx, folder / "run", tmp_path, message)
    write_jax(open_run(folder / "run"), tmp_path / "exported")  # as the message advises


def test_a_fault_of_the_graphs_coding_is_found(folder, tmp_path, monkeypatch):
    bucket = features.bucket
    monkeypatch.setattr(features, "bucket", lambda values, edges: bucket(values, edges + 1e-9))
    assert_refused(write_onnx, folder / "run", tmp_path, "ONNX export differs")


def test_a_graph_that_cannot_run_is_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(operations.SAME_MEANING, "exp", "Not")
    assert_refused(write_onnx, folder / "run", tmp_path, "ONNX Runtime cannot run.*--format=jax")


@pytest.mark.parametrize(
    ("recipe", "write"),
    [("timeline", write_jax), ("timeline", write_onnx), ("next_item", write_vectors)],
)
def test_a_stored_block_that_reads_indexes_is_not_exported(tmp_path, recipe, write):
    run_with_indexes(tmp_path / "run", recipe)
    assert_refused(write, tmp_path / "run", tmp_path, "differs from the model.*part of your own")


def test_vectors_under_the_wrong_ids_are_found(tmp_path, monkeypatch):
    untrained_run(load_config("log.py:next_item", NEXT_ITEM), tmp_path / "run", events=purchases())
    item_vectors = VectorRanker.item_vectors
    monkeypatch.setattr(VectorRanker, "item_vectors", lambda space: item_vectors(space)[::-1])
    assert_refused(write_vectors, tmp_path / "run", tmp_path, "export differs from the model")


@pytest.mark.parametrize("logit", [-30.0, 0.0, 5.0])
def test_the_tolerance_follows_the_logit(logit):
    def compare(other):
        score = np.float32([1 / (1 + np.exp(-other))])
        require_agreement("ONNX", score, np.array([[logit]]), {"user_id": ["u"], "item_id": ["i"]})

    compare(logit + 1e-4)
    for other in (logit + 0.01, np.nan):
        with pytest.raises(UserError, match="differs"):
            compare(other)


def test_the_sampled_cells_have_the_codes_of_their_rows(folder):
    coder = open_run(folder / "run").coder
    rows = np.arange(len(EVENTS))
    items = coder.store.raw_ids("item", rows).to_pylist()
    for feature in coder.store.features:
        columns = {"item_id": items, feature.field: feature_cells(coder.store, feature, rows)}
        stored = coder.store.target_codes(feature.field, rows)
        np.testing.assert_allclose(coder.feature_codes(feature, columns), stored, atol=1e-5)


@pytest.mark.parametrize("write", [write_onnx, write_jax])
def test_changing_texts_and_several_labels_pass_without_the_encoder(tmp_path, monkeypatch, write):
    def encode(texts):
        return [[ord(letter) for letter in text] for text in texts]

    events = [
        event | {"title": f"{at % 7}{at % 3}", "like": [0, 1, None][at % 3]}
        for at, event in enumerate(random_events())
    ]
    views = [
        {"user_id": e["user_id"], "item_id": e["item_id"], "timestamp": e["timestamp"] + 7}
        | {"title": e["title"][::-1]}
        for e in events
    ]
    options = {"data.features.item": "title:text", "data.features.token": "title"}
    options |= {"data.features.text_encoder": "codes", "data.columns.labels": "like,label"}
    options |= {"data.behaviour_path": str(write_csv(tmp_path / "views.csv", views))}
    with monkeypatch.context() as patch:
        patch.setattr(vectors, "_encoder", lambda *_: SimpleNamespace(encode=encode))
        untrained_run(load_config("log.py", TINY | options), tmp_path / "run", events=events)
    write(open_run(tmp_path / "run"), tmp_path / "exported")
    assert any((tmp_path / "exported").iterdir())
