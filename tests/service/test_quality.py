"""The running request AUC and calibration equal a plain computation on what was served."""

import math

import numpy as np
import pytest

from bst_jax import load_config, load_run
from bst_jax.evaluation.request_metrics import by_request
from bst_jax.service import quality as quality_module
from bst_jax.service.quality import ServedQuality
from tests.helpers import START, TINY, random_events, untrained_run
from tests.service.clients import NOW, shown_rows, write_shop

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")

ITEMS = [f"i{number}" for number in range(30, 36)]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return load_run(write_shop(tmp_path_factory.mktemp("quality") / "run"))


@pytest.fixture
def model(shop):
    return shop.copy()


def serve(quality, model, user, time=None):
    ranked = model.rank(ITEMS, user=user, time=time)
    quality.record(model, user, time, ranked)
    return ranked["item_id"].to_pylist()


def figures_at(time, quality, model):
    model.observe(shown_rows("clock", ["i1"], time))
    while quality.measure_next(model):
        pass
    return quality.figures()


def test_the_figures_are_those_of_the_shown_rows(model):
    rng = np.random.default_rng(0)
    quality = ServedQuality()
    bias = model.schema.position_bias
    rows = []
    for request in range(30):
        user = f"u{rng.integers(4)}"
        time = NOW + 20 * request
        ranked = model.rank(ITEMS, user=user, time=time)
        quality.record(model, user, time + 0.3, ranked)
        scores = dict(zip(*ranked.to_pydict().values(), strict=True))
        # The page shows some of the list, and an item from elsewhere.
        items = [*rng.permutation(ITEMS)[:4].tolist(), "advert"]
        events = shown_rows(user, items, time, [item for item in items if rng.random() < 0.3])
        model.observe(events)
        rows += [(e["label"], scores[e["item_id"]], request, e["position"]) for e in events[:4]]
        quality.measure_next(model)

    labels, scores, requests, positions = map(np.array, zip(*rows, strict=True))
    assert bias.at(positions).min() < 1
    request_auc = by_request(labels, scores, requests).values["auc"].mean()
    calibration = scores @ np.minimum(bias.at(positions), 1) / labels.sum()
    assert figures_at(NOW + 1000, quality, model) == pytest.approx((30, request_auc, calibration))


def test_a_list_waits_for_a_late_click(model):
    quality = ServedQuality()
    quality.label_wait = 90
    order = serve(quality, model, "u1")
    model.observe(shown_rows("u1", order, NOW + 100))
    assert figures_at(NOW + 180, quality, model).requests == 0
    model.observe(shown_rows("u1", order, NOW + 100, clicked=order[:1]))
    assert figures_at(NOW + 200, quality, model)[:2] == (1, 1.0)


def test_a_request_counts_once_and_only_if_it_followed_the_list(model):
    quality = ServedQuality()
    model.observe(shown_rows("u1", ITEMS, NOW, clicked=ITEMS[:1]))
    serve(quality, model, "u1")
    serve(quality, model, None)
    serve(quality, model, "u2", NOW)
    order = serve(quality, model, "u2", NOW + 1)
    model.observe(shown_rows("u2", order, NOW + 1, clicked=order[-1:]))
    assert figures_at(NOW + 200, quality, model)[:2] == (1, 0.0)


def test_a_forgotten_user_leaves_the_record(model):
    quality = ServedQuality()
    for time in (NOW, NOW + 100):
        model.observe(shown_rows(7, serve(quality, model, 7, time), time))
    assert figures_at(NOW + 101, quality, model).requests == 1
    quality.forget("7")
    assert figures_at(NOW + 200, quality, model).requests == 0


def test_the_record_is_bounded_and_wrong_times_do_not_fill_it_for_good(model, monkeypatch):
    monkeypatch.setattr(quality_module, "MAX_WAITING_ROWS", 3 * len(ITEMS))
    monkeypatch.setattr(quality_module, "WINDOW", 3)
    quality = ServedQuality()
    serve(quality, model, "u1", NOW + 10**6)

    def serve_five(time):
        for user in "abcde":
            model.observe(shown_rows(user, serve(quality, model, user, time), time))
        return figures_at(time + 100, quality, model).requests

    quality.drop_stale()
    assert serve_five(NOW) == 2
    monkeypatch.setattr(quality_module, "_PATIENCE_SECONDS", -math.inf)
    quality.drop_stale()
    quality.forget("a")
    quality.forget("b")
    assert serve_five(NOW + 200) == 3
    assert serve_five(NOW + 400) == 3


def test_a_log_without_labels_has_an_auc_and_no_calibration(tmp_path):
    config = load_config("log.py", TINY)
    untrained_run(config, tmp_path / "run", events=random_events(labels=False))
    model = load_run(tmp_path / "run")
    quality = ServedQuality()
    lists = model.recommend(["u1", "u2"], k=5)
    quality.record_each_user(model, None, lists)
    now = START + 60 * 400
    taken = [lists.slice(row, 1).to_pylist()[0] for row in (0, 7)]
    taken = [{"user_id": row["user_id"], "item_id": row["item_id"]} for row in taken]
    model.observe([row | {"timestamp": now} for row in taken])
    model.observe([{"user_id": "u3", "item_id": "i1", "timestamp": now + 100}])
    while quality.measure_next(model):
        pass
    assert quality.figures() == pytest.approx((2, (1 + 0.5) / 2, math.nan), nan_ok=True)
