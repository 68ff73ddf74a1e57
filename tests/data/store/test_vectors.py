"""Columns of numbers, and texts that a sentence encoder turns into them."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import UserError, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.data.features import Feature
from bst_jax.data.store import vectors
from tests.helpers import (
    TIMELINE,
    TINY,
    all_batches,
    assert_trees_close,
    log_config,
    random_events,
    scores_in,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
# Every item occurs once, so only its vector can tell its label.
EVENTS = [e | {"item_id": f"i{at}"} for at, e in enumerate(random_events(400))]
SHAPES = np.random.default_rng(0).normal(size=(400, 12)) + [[4 * e["label"]] for e in EVENTS]
ITEMS = [{"item_id": f"i{at}", "shape": row.tolist()} for at, row in enumerate(SHAPES)]
VECTOR = {"data.features.item": "shape:vector:4", "data.features.vector_dim": 5}
FEATURE = Feature("feature_0", "shape", "item", "data.features.item", "vector")


@pytest.mark.parametrize(
    "options", [TINY, TIMELINE | {"data.features.token": "shape"}], ids=["bst", "timeline"]
)
def test_a_vector_describes_items_that_training_never_saw(tmp_path, options):
    config = load_config(
        "log.py", options | VECTOR | {"train.num_epochs": 4, "train.learning_rate": 0.02}
    )
    assert train_and_evaluate(config, tmp_path, events=EVENTS, items=ITEMS)["test"]["auc"] > 0.95
    model, rows = load_run(tmp_path), pq.read_table(tmp_path / "predictions.parquet")
    for history in (None, EVENTS):
        np.testing.assert_allclose(model.score(rows, history), scores_in(tmp_path), atol=1e-5)
    last = np.argmax([e["timestamp"] for e in EVENTS])
    twins = [ITEMS[last] | {"item_id": "new"}, {"item_id": "blank", "shape": None}, ITEMS[last]]
    twins = [item | {"category": EVENTS[last]["category"]} for item in twins]
    scores = dict(zip(*model.rank(twins, user="u1").to_pydict().values(), strict=True))
    assert scores["new"] == pytest.approx(scores[f"i{last}"]) != scores["blank"]


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda x: " ".join(map(repr, x)),
        lambda x: "|".join(map(repr, x)),
        lambda x: str(np.array(x)),
    ],
)
def test_a_vector_may_be_written_in_several_ways(tmp_path, write):
    def batches(written):
        events = [e | {"shape": written(i["shape"])} for e, i in zip(EVENTS, ITEMS, strict=True)]
        return all_batches(
            log_config(
                write_csv(tmp_path / "log.csv", events), {"data.features.context": "shape:vector"}
            )
        )

    assert_trees_close(batches(write), batches(lambda x: ",".join(map(str, x))))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_the_basis_keeps_the_largest_components_at_unit_size(length, most, seed):
    raw = np.random.default_rng(seed).normal(3, 1 + np.arange(length), (40, length))
    rows = vectors.projected(raw, vectors.fitted_basis(raw, most), FEATURE)
    assert rows.shape[1] == min(length, most) and np.square(rows).mean() == pytest.approx(1, 1e-4)
    np.testing.assert_allclose(rows.mean(0), 0, atol=1e-5)
    if length > most:
        spread = np.linalg.svd(raw - raw.mean(0), compute_uv=False)[:most]
        np.testing.assert_allclose(rows.std(0) / rows.std(0)[0], spread / spread[0], 1e-4)


def test_a_number_that_never_varies_in_training_counts_for_nothing():
    raw = np.c_[np.arange(500), np.full(500, 0.1)].astype(np.float32)
    assert not vectors.fitted_basis(raw, 2)[:, 1].any()


def test_the_basis_comes_from_training_rows_alone():
    late = max(EVENTS, key=lambda e: e["timestamp"])["item_id"]
    changed = [item | {"shape": [99.0] * 12} if item["item_id"] == late else item for item in ITEMS]
    bases = [
        load_dataset(load_config("log.py", TINY | VECTOR), events=EVENTS, items=own).store.arrays[
            "feature_0_basis"
        ]
        for own in (ITEMS, changed)
    ]
    np.testing.assert_array_equal(*bases)


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ("1 2", "of 2 and of 12 numbers"),
        ("red", "not a list of finite"),
        ("1 nan", "not a list of finite"),
        ("0,5;1,25", "not a list of finite"),
        ("0,5 1,25", "not a list of finite"),
    ],
)
def test_a_bad_vector_names_its_column(odd, cause):
    items = [{"item_id": i["item_id"], "shape": str(i["shape"])} for i in ITEMS]
    items[7]["shape"] = odd
    with pytest.raises(UserError, match=f"'shape' has .*{cause}"):
        load_dataset(load_config("log.py", TINY | VECTOR), events=EVENTS, items=items)


@pytest.fixture
def encoded(monkeypatch):
    """The texts that a stand-in for sentence-transformers was given. It counts letters."""
    seen = []

    def encode(texts):
        seen.extend(texts)
        return [[text.count(letter) for letter in "abc"] for text in texts]

    library = SimpleNamespace(SentenceTransformer=lambda name: SimpleNamespace(encode=encode))
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    yield seen
    vectors._encoder.cache_clear()


TITLES = [
    {"item_id": e["item_id"], "title": "ab"[e["label"]] * (1 + at % 3)}
    for at, e in enumerate(EVENTS)
]
TEXT = TINY | {"data.features.item": "title:text", "data.features.text_encoder": "letters"}


def test_each_text_is_encoded_once(tmp_path, encoded):
    load_dataset(load_config("log.py", TEXT | {"data.min_count": 2}), events=EVENTS, items=TITLES)
    train_and_evaluate(load_config("log.py", TEXT), tmp_path, events=EVENTS, items=TITLES)
    assert sorted(encoded) == ["a", "aa", "aaa", "b", "bb", "bbb"]
    candidates = {"item_id": ["x", "y", "z"], "title": ["aa", "a-a", "bb"]}
    scores = dict(
        zip(*load_run(tmp_path).rank(candidates, user="u1").to_pydict().values(), strict=True)
    )
    assert encoded[6:] == ["a-a"] and scores["x"] == pytest.approx(scores["y"]) != scores["z"]


def test_an_update_encodes_the_new_texts_alone(tmp_path, encoded):
    train_and_evaluate(load_config("log.py", TEXT), tmp_path, events=EVENTS, items=TITLES)
    encoded.clear()
    update = load_config(
        "log.py", TEXT | {"train.init_from": str(tmp_path), "train.init_rows": "all"}
    )
    store = load_dataset(
        update, events=EVENTS, items=[TITLES[0] | {"title": "ab"}, *TITLES[1:]]
    ).store
    texts, basis = store.tables["feature_0"]["value"].to_pylist(), store.arrays["feature_0_basis"]
    assert encoded == ["ab"]
    expected = [np.r_[[text.count(letter) for letter in "abc"], 1] @ basis for text in texts[1:]]
    np.testing.assert_allclose(store.arrays["feature_0_lists"][1:], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("encoder", "cause"), [("", "data.features.text_encoder"), ("other", "the extra")]
)
def test_text_says_what_it_needs(monkeypatch, encoder, cause):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match=cause):
        load_dataset(
            load_config("log.py", TEXT | {"data.features.text_encoder": encoder}),
            events=EVENTS,
            items=TITLES,
        )
