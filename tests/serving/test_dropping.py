"""Expiry and forgetting leave nothing behind, whatever features a log has."""

import sys

import pytest

from bst_jax import load_config, load_run
from bst_jax.data.store import vectors
from tests.helpers import START, TINY, assert_trees_equal, untrained_run
from tests.serving.observed_logs import LETTER_COUNTS

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
FEATURES = {
    "data.features.user": "zip,languages:multi",
    "data.features.context": "page,tags:multi,shape:vector,query:text",
    "data.features.text_encoder": "letters",
}


def event(number, user=None):
    """Each event has values of its own."""
    return {
        "user_id": user or f"u{number % 5}",
        "item_id": f"i{number % 7}",
        "timestamp": START + number,
        "label": number % 2,
        "page": f"page {number}",
        "tags": f"all|tag {number}",
        "shape": [float(number), 1.0],
        "query": f"{'ab'[number % 2] * (number % 9)} query {number}",
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    users = [{"user_id": f"u{n}", "zip": f"zip {n}", "languages": f"en|own {n}"} for n in range(6)]
    users[5]["zip"] = "zip 2"  # This user has no events.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "sentence_transformers", LETTER_COUNTS)
        folder = tmp_path_factory.mktemp("dropping") / "run"
        events = [event(number) for number in range(100)]
        untrained_run(load_config("log.py", TINY | FEATURES), folder, events=events, users=users)
        yield load_run(folder)
    vectors._encoder.cache_clear()


def store_of(model):
    return model._saved.coder.known.store


def texts_in(model):
    tables = store_of(model).tables.values()
    return {cell for table in tables for row in table.to_pylist() for cell in row.values()}


def test_the_memory_stays_the_same_from_one_expiry_to_the_next(model):
    model = model.copy()
    sizes = []
    for start in (1050, 2100, 3150):
        model.observe([event(number) for number in range(start, start + 200)])
        model.expire(70)
        store = store_of(model)
        sizes.append(
            {name: len(part) for name, part in (*store.arrays.items(), *store.tables.items())}
        )
    assert model.event_count == 70
    assert sizes[0] == sizes[1] == sizes[2]


def test_the_events_that_stay_keep_their_features(model):
    expired = model.copy()
    expired.expire(60)
    before, after = store_of(model), store_of(expired)
    rows = (before.times >= after.times.min()).nonzero()[0]
    for feature in before.features:
        all_rows = after.example_flags().nonzero()[0]
        assert_trees_equal(after.codes(feature.field, all_rows), before.codes(feature.field, rows))
    later = [event(number) | {"timestamp": START + 200} for number in (3, 98, 500)]
    assert_trees_equal(expired.score(later), model.score(later))


def test_no_value_that_only_a_forgotten_user_had_is_kept(model):
    forgetful = model.copy()
    forgetful.forget(["u1", "u2"])
    theirs = {"u1", "zip 1", "own 1", "own 2", "page 6", "tag 6", event(6)["query"]}
    assert theirs <= texts_in(model)
    assert not theirs & texts_in(forgetful)
    assert {"en", "all", "zip 2", "page 5"} <= texts_in(forgetful)
    (shape,) = (feature for feature in store_of(model).features if feature.column == "shape")
    assert len(store_of(forgetful).field_lists(shape.field)) == 1 + 60


def test_the_user_of_the_last_training_row_can_be_forgotten(model):
    model = model.copy()
    model.observe([event(number) for number in range(1000, 1050)])
    model.expire(20)
    store = store_of(model)
    (user,) = store.raw_ids("user", store.train_rows).to_pylist()
    model.forget(user)
    assert model.event_count == 16
    assert model.rank(["i1", "i2"], user=user).num_rows == 2
