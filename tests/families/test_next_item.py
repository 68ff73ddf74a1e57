"""The next-item model's loss is a softmax over the catalogue, and it sees no future."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

from bst_jax import UserError, build_model, load_config, load_dataset
from bst_jax.core.batch import WINDOW_STOP
from bst_jax.data.batches import basket_contents, basket_gatherer
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.popularity_drift import PopularityDrift
from bst_jax.data.batches.shared_items import unmarked
from bst_jax.data.derived import repeats
from bst_jax.training.basket_loss import softmax_loss
from bst_jax.training.devices import AXIS
from tests.helpers import (
    NEXT_ITEM,
    START,
    assert_trees_close,
    assert_trees_equal,
    purchases,
    ready_made_folder,
)

EVENTS = purchases(users=4, items=22)
PLAIN = NEXT_ITEM | {
    "model.num_blocks": 2,
    "model.logit_scale": 3.0,
    "train.id_dropout_rate": 0.0,
    "train.following_share": 0.0,
    "train.repeat_margin": 0.0,
    "train.correct_drift": False,
}


class Case:
    def __init__(self, overrides=None, events=EVENTS):
        config = load_config("log.py:next_item", PLAIN | (overrides or {}))
        self.dataset = load_dataset(config, events=events)
        self.model, self.batcher = build_model(config, self.dataset), self.dataset.batcher
        shapes = jax.eval_shape(self.model.initial_params, jax.random.key(0), self.batcher.sample())
        rng = np.random.default_rng(0)
        self.params = jax.tree.map(lambda s: rng.normal(0, 0.2, s.shape), shapes)
        self.apply = jax.jit(lambda params, batch: self.model.apply({"params": params}, batch))

    def loss(self, params, batch, choices):
        def on_device(_):
            return softmax_loss(self.apply(params, batch), choices)

        return jax.vmap(on_device, axis_name=AXIS)(jnp.zeros(1))[0]

    def epoch_losses(self, epochs):
        """A window that only fills up an epoch's last batch is left out."""
        stream, loss = self.dataset.stream, jax.jit(self.loss)
        windows = len(stream.order.edges) - 1
        for epoch in range(epochs):
            batch, choices = stream.batches(epoch * stream.steps_per_epoch, 1)
            assert stream.steps_per_epoch == 1
            once = np.repeat(np.arange(stream.parts) < windows, stream.order.rows_per_part)
            weights = (choices.weights_B > 0) * once
            yield loss(self.params, batch, choices._replace(weights_B=weights / weights.mean()))

    def plain_loss(self):
        """Each basket scores each training item alone."""
        store, losses = self.dataset.store, []
        baskets = Baskets(self.batcher, store.train_rows)
        catalogue = store.item_rows[: store.schema.fields["item"].in_training]
        for row in baskets.rows(np.arange(len(baskets))):
            logits = self.apply(self.params, self.batcher.candidates(row, catalogue)).logits[
                "label"
            ]
            same = (store.users == store.users[row]) & (store.times == store.times[row])
            bought = np.unique(store.items[same & (store.labels == 1)])
            losses.append(-jax.nn.log_softmax(logits)[bought].mean())
        return np.mean(losses)


# Scoring is for the last era, so a loss with eras is no mean of scores.
ONE_STEP = {"train.batch_size": 64, "train.batch_windows": 8, "model.era_dim": 0}


@pytest.mark.parametrize("labelled", [False, True])
def test_the_loss_is_the_plain_softmax(labelled):
    events = [e | {"label": at % 2} for at, e in enumerate(EVENTS)] if labelled else EVENTS
    case = Case(ONE_STEP, events)
    assert next(case.epoch_losses(1)) == pytest.approx(case.plain_loss(), rel=1e-5)


def plain_drifts(store):
    """Returns [training rows, items], from a loop over the eras that hold any row."""
    rows = store.train_rows
    # One further item stands for those that are not followed.
    faded, log_shares = np.zeros(store.schema.fields["item"].in_training + 1), []
    eras = np.searchsorted(store.schema.era_edges, store.times[rows], "right")
    eras = np.unique(eras, return_inverse=True)[1]
    for era in range(eras.max() + 1):
        faded *= 0.5 ** (32 * np.mean(eras == era))
        faded += np.bincount(store.items[rows[eras == era]], minlength=len(faded))
        log_shares.append(np.log((faded + 1) / (faded + 1).sum())[:-1])
    return np.array([log_shares[0], *log_shares[:-1]])[eras] - log_shares[-1]


@pytest.mark.parametrize("seed", range(3))
def test_soft_labels_margin_and_drift_give_the_plain_loss(seed):
    """Each basket is one item, so nothing is sampled. Items repeat, also among the soft labels."""
    events = [*{e["timestamp"]: e for e in purchases(users=5, items=6, seed=seed)}.values()]
    options = {"following_share": 0.5, "repeat_margin": 0.7, "correct_drift": True}
    case = Case(ONE_STEP | {f"train.{key}": value for key, value in options.items()}, events)
    store, losses = case.dataset.store, []
    drifts = plain_drifts(store)
    catalogue = store.item_rows[: store.schema.fields["item"].in_training]
    for row, drift in zip(store.train_rows, drifts, strict=True):
        own = store.train_rows[store.users[store.train_rows] == store.users[row]]
        logits = case.apply(case.params, case.batcher.candidates(row, catalogue)).logits["label"]
        logits += drift
        logits -= 0.7 * np.isin(np.arange(len(catalogue)), store.items[own[own < row]])
        labels = store.items[own[own >= row][:4]]
        weights = 0.5 ** np.arange(len(labels))
        losses.append(-jax.nn.log_softmax(logits)[labels] @ weights / weights.sum())
    assert abs(drifts).max() > 0.3
    assert next(case.epoch_losses(1)) == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("days", [10, 1000])
def test_a_steady_popularity_has_no_drift_however_coarse_the_times(days):
    rng = np.random.default_rng(0)
    events = {
        "user_id": rng.integers(1000, 3000, 40_000),
        "item_id": rng.zipf(1.3, 40_000) % 100,
        "timestamp": START + 86_400 * rng.integers(days, size=40_000),
    }
    store = load_dataset(load_config("log.py:next_item", NEXT_ITEM), events=pa.table(events)).store
    best_sellers = np.argsort(-np.bincount(store.items))[:5]
    assert abs(PopularityDrift.in_training(store).in_all_eras(best_sellers).mean()) < 0.1


def test_an_item_that_the_user_only_skipped_gets_no_margin():
    events = [e | {"label": at % 2} for at, e in enumerate(EVENTS)]
    options = {"train.repeat_margin": 0.5, "data.seen": "include"}
    batch, choices = Case(ONE_STEP | options, events).dataset.stream.batches(0, 1)
    was_met, was_liked = batch.target["repeats"][:, :2].T > 0
    assert (was_met & ~was_liked).any() and was_liked.any()
    np.testing.assert_array_equal(choices.adjustments_BK.ravel(), -0.5 * was_liked)


def test_drawn_items_give_nearly_that_loss_on_average(monkeypatch):
    monkeypatch.setattr(basket_gatherer, "MAX_HISTORY_ITEMS", 6)
    monkeypatch.setattr(basket_contents, "MAX_CONTENT_ITEMS", 2)
    case = Case(ONE_STEP | {"train.softmax_items": 8})
    losses = list(case.epoch_losses(150))
    # The denominator is unbiased, so its logarithm lies a little low.
    assert np.std(losses) > 0.01 and 0.96 < np.mean(losses) / case.plain_loss() < 1.005


@pytest.mark.parametrize("offset", [-2.0, 2.0])
def test_training_moves_the_probabilities_towards_a_total_of_one(offset):
    case = Case(ONE_STEP)
    case.params["network"]["query"]["offset"]["bias"][:] = offset
    gradient = jax.jit(jax.grad(case.loss))(case.params, *case.dataset.stream.batches(0, 1))
    assert gradient["network"]["query"]["offset"]["bias"][0] * offset > 10


def test_a_score_reads_neither_its_own_instant_nor_its_time_nor_the_future():
    case = Case()
    store, split = case.dataset.store, case.dataset.splits["train"]
    examples = split.all()
    scored = case.dataset.stream.for_scoring(split, np.arange(len(split)), slice(None))
    batches = list(scored)
    assert WINDOW_STOP in batches[0][0].target
    logits = np.concatenate(
        [case.apply(case.params, b).logits["label"][real] for b, real in batches]
    )
    for number in range(1, len(split), 9):
        row = examples.rows[number]
        columns = (store.items, store.field_values("category"), store.times)
        originals = [column.copy() for column in columns]
        later = (store.users == store.users[row]) & (store.times >= store.times[row])
        targets = case.batcher.targets(examples.rows[[number]], examples.item_rows[[number]], False)
        store.items[later] = 0
        store.field_values("category")[later] = 2
        store.times[later] += 10**12
        targets = case.batcher.add_pair_features_at_rows(
            targets._replace(times=targets.times + 10**12), row[None]
        )
        batch = case.batcher.complete(case.batcher.histories.history_for_rows(row[None]), targets)
        for column, original in zip(columns, originals, strict=True):
            column[:] = original
        alone = case.apply(case.params, batch).logits["label"]
        assert alone[0] == pytest.approx(logits[number], abs=1e-4)


def test_a_basket_has_its_own_era_in_training_and_the_last_in_scoring():
    case = Case({"train.batch_size": 64, "train.batch_windows": 8})
    batch, choices = case.dataset.stream.batches(0, 1)
    store = case.dataset.store
    times = np.unique(store.times[store.train_rows])
    expected = {2 + sum(edge <= time for edge in store.schema.era_edges) for time in times}
    assert {*batch.target["basket_era"][choices.weights_B > 0, 0]} == expected
    assert case.batcher.sample().target["basket_era"] == max(expected) == 33
    assert "basket_era" not in Case({"data.split.by": "user"}).params["tables"]


def test_training_takes_no_items_features_from_later_rows():
    def first_batch(changed):
        events = [e | {"label": at % 2, "views": at % 4} for at, e in enumerate(EVENTS)]
        events = [e | {"views": 0} if e["timestamp"] >= changed else e for e in events]
        config = load_config("log.py:next_item", NEXT_ITEM | {"data.features.item": "views"})
        dataset = load_dataset(config, events=events)
        return dataset.stream.batches(0, 1), dataset.store.schema.splits["valid"].start / 1e6

    batch, valid_start = first_batch(np.inf)
    assert_trees_close(batch, first_batch(valid_start)[0])


def test_a_large_catalogue_gets_narrower_rows():
    assert Case().params["tables"]["item"].shape[1] == 8
    assert Case({"model.max_table_size": 60}).params["tables"]["item"].shape[1] == 2


def test_what_has_no_vector_for_each_item_is_refused(tmp_path):
    ready_made_folder(tmp_path)
    with pytest.raises(UserError, match="ready-made"):
        load_dataset(load_config("bars.py:next_item", {"data.path": str(tmp_path)}))
    with pytest.raises(UserError, match="item_trends"):
        Case({"data.item_trends": True})


def with_a_heavy_user(events, instants, items, seed=0):
    rng = np.random.default_rng(seed)
    times = START + rng.integers(instants, size=events) * (50 * 86_400 // instants)
    heavy = [
        {"user_id": "bot", "item_id": f"i{item}", "category": "c0", "timestamp": int(time)}
        for item, time in zip(rng.integers(items, size=events), times, strict=True)
    ]
    return purchases(users=30) + heavy


@pytest.mark.parametrize(("instants", "softmax_items"), [(300, 8), (300, 4096), (2, 40)])
def test_long_pasts_and_baskets_give_the_plain_choices(monkeypatch, instants, softmax_items):
    config = load_config("log.py:next_item", PLAIN | {"train.softmax_items": softmax_items})
    events, made = with_a_heavy_user(300, instants, 91), []
    for long_past, most_kept in ((10**9, 0), (15, 400), (0, 10**9)):
        monkeypatch.setattr(repeats, "LONG_HISTORY", long_past)
        monkeypatch.setattr(repeats, "MAX_CACHED_EVENTS", most_kept)
        dataset = load_dataset(config, events=events)
        store, stream = dataset.store, dataset.stream
        made.append(stream.batches(0, steps := stream.steps_per_epoch))
        assert_trees_equal(made[-1], made[0])
    batch, choices = made[0]
    rows = stream.gatherer.baskets.rows(stream.order.select(0, steps, slice(None)).numbers)
    codes = batch.target["item"].reshape(steps, stream.parts, -1)
    personal = choices.counts_BK.shape[1]
    personal_codes, shared = np.split(codes, [stream.order.rows_per_part * personal], 2)
    personal_codes = personal_codes.reshape(len(rows), personal)
    shared = shared.reshape(steps, -1)
    drawn = choices.counts_S.reshape(steps, -1) > 0
    for at, row in enumerate(rows):
        mine = np.flatnonzero(store.users == store.users[row])
        until_now = store.codes("item", mine[store.times[mine] <= store.times[row]])
        step = at // stream.batch_size
        expected = ~np.isin(shared[step], until_now)
        if len({*store.items[mine[store.times[mine] == store.times[row]]]}) <= 16:
            assert (unmarked(choices.marks_BW, shared.shape[1])[at] == expected)[drawn[step]].all()
        assert np.isin(personal_codes[at][choices.counts_BK[at] > 0], until_now).all()


def test_a_dispatch_takes_no_more_memory_for_a_longer_past():
    def peak(events):
        config = load_config("log.py:next_item", PLAIN | {"train.softmax_items": 64})
        stream = load_dataset(config, events=with_a_heavy_user(events, events, events)).stream
        stream.batches(0, 4)
        tracemalloc.start()
        stream.batches(0, 4)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(40_000) < 1.5 * peak(2_000)
