"""Training on a share of the users."""

import numpy as np
import pytest

from bst_jax import UserError, load_config, load_dataset, load_run
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.batches.basket_gatherer import SoftmaxItems
from bst_jax.data.batches.baskets import Baskets
from bst_jax.families import family_of
from bst_jax.settings import TrainSettings
from tests.helpers import NEXT_ITEM, assert_trees_equal, log_config, random_events, untrained_run


def dataset_of(events, share, overrides=None):
    config = log_config("", {"data.train_share": share} | (overrides or {}))
    return load_dataset(config, events=events)


def training_ids(dataset, field):
    return dataset.store.raw_ids(field, dataset.splits["train"].events).to_pylist()


def test_shares_are_nested_whole_users_whatever_the_seed_and_the_order_of_rows():
    events = random_events(3000, users=500)
    everyone = training_ids(dataset_of(events, 1), "user")
    smaller = set()
    for share in (0.1, 0.3, 0.6):
        users = training_ids(dataset_of(events, share), "user")
        assert users == [user for user in everyone if user in set(users)]
        assert len(set(users)) / len(set(everyone)) == pytest.approx(share, abs=0.06)
        assert smaller < set(users)
        smaller = set(users)
    assert set(training_ids(dataset_of(events[::-1], 0.6, {"seed": 1}), "user")) == smaller


@pytest.mark.parametrize("negatives", ["labels", "uniform", "popular", "concurrent"])
def test_every_share_has_the_same_held_out_rows_and_histories(negatives):
    events = random_events(600, users=40, labels=negatives == "labels")
    keys = {} if negatives == "labels" else {"data.negatives": negatives}
    whole, part = (dataset_of(events, share, keys) for share in (1, 0.4))
    for name in ("valid", "test"):
        examples = whole.splits[name].all()
        assert_trees_equal(part.splits[name].all(), examples)
        assert_trees_equal(part.batcher.gather(examples).mask, whole.batcher.gather(examples).mask)


def test_only_the_ids_that_the_share_has_keep_an_embedding():
    dataset = dataset_of(random_events(600, users=40, items=300), 0.3)
    for field in ("user", "item"):
        coded = dataset.store.coded_values(field)["value"].to_pylist()
        assert set(coded) == set(training_ids(dataset, field))
        assert np.count_nonzero(dataset.store.id_codes(field) != UNKNOWN) == len(coded)


def test_a_feature_value_that_the_share_lacks_is_unknown():
    events = [e | {"category": f"c{e['item_id']}"} for e in random_events(600, users=40, items=300)]
    dataset = dataset_of(events, 0.3)
    coded = dataset.store.coded_values("category")["value"].to_pylist()
    assert set(coded) == {f"c{item}" for item in training_ids(dataset, "item")}


@pytest.mark.parametrize("negatives", ["uniform", "popular", "concurrent"])
def test_an_unknown_item_is_no_sign_of_a_negative_in_training(negatives):
    events = random_events(2000, users=100, items=600, labels=False)
    dataset = dataset_of(events, 0.1, {"data.negatives": negatives})
    examples = dataset.splits["train"].all()
    assert (dataset.store.codes("item", examples.item_rows) != UNKNOWN).all()


def test_the_next_item_softmax_draws_only_the_shares_items():
    events = random_events(2000, users=100, items=600, labels=False)
    config = load_config("log.py:next_item", NEXT_ITEM | {"data.train_share": 0.1})
    dataset = load_dataset(config, events=events)
    baskets = Baskets(dataset.batcher, dataset.splits["train"].events)
    items = SoftmaxItems.in_training(dataset.batcher, baskets, TrainSettings(), windows=1)
    drawn, _ = items.shared.draw(np.zeros(1))
    assert set(dataset.store.item_ids.take(drawn[0]).to_pylist()) == set(
        training_ids(dataset, "item")
    )


def test_the_next_item_dropout_goes_by_the_baskets_for_each_of_the_shares_items():
    events = random_events(2000, users=100, items=100, labels=False)
    keys = {"data.train_share": 0.1, "model.dropout_rate": 0.5, "train.dropout_events": 1}
    config = load_config("log.py:next_item", NEXT_ITEM | keys)
    dataset = load_dataset(config, events=events)
    baskets = Baskets(dataset.batcher, dataset.splits["train"].events)
    items = training_ids(dataset, "item")
    baskets_per_item = baskets.examples_per_event * len(items) / len(set(items))
    encoder = family_of(config).model(dataset.batcher).encoder
    assert encoder.dropout_rate == pytest.approx(0.5 / baskets_per_item**0.5)


def test_an_update_and_a_loaded_model_still_know_the_users_that_were_left_out(tmp_path):
    events = sorted(random_events(1100, users=200), key=lambda event: event["timestamp"])
    events = [e | {"segment": f"s{int(e['user_id'][1:]) % 3}"} for e in events]
    keys = {"data.features.user": "segment", "data.train_share": 0.3}
    untrained_run(log_config("", keys), tmp_path / "run", events=events[:800])
    update = log_config("", {"train.init_from": str(tmp_path / "run")})
    assert load_dataset(update, events=events[800:]).store.event_count == 1100

    model = load_run(tmp_path / "run")
    for user in sorted({event["user_id"] for event in events[:800]})[:30]:
        assert model.batch(["i1"], user=user).target["feature_0"] != UNKNOWN


@pytest.mark.parametrize(
    ("share", "keys", "message"),
    [
        (0, {}, "above 0"),
        (1.5, {}, "the limit is 1"),
        (1e-6, {}, "leaves too few rows"),
        (0.5, {"train.init_from": "earlier"}, "cannot go with train.init_from"),
    ],
)
def test_a_share_that_cannot_work_is_refused(share, keys, message):
    with pytest.raises(UserError, match=message):
        dataset_of(random_events(), share, keys)
