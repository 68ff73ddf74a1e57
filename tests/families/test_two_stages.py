"""The next-item model's two stages: what they may know, and what a shop does with them."""

import shutil
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import expit, logit

from bst_jax import UserError, load_config, load_run, train_and_evaluate
from bst_jax.core.files import DIGESTS, read_json, write_digests
from bst_jax.evaluation import ranking
from bst_jax.families import family_of
from bst_jax.serving.saved import open_run
from bst_jax.training.checkpoints import load_host_arrays
from tests.helpers import START, TWO_STAGES, purchases, scores_in

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
EVENTS = purchases()
BY_USER = TWO_STAGES | {"data.split.by": "user", "model.candidates": 10, "model.era_dim": 0}


def trained(folder, events=EVENTS, options=None):
    config = load_config("log.py:next_item", BY_USER | (options or {}))
    return train_and_evaluate(config, folder, events=events)


def lists_made(folder, events):
    """The lists of the model, of its stages and of the rules, for each split in turn."""
    made = []
    one_list, two_lists = ranking.top_columns, ranking.top_columns_with_and_without_seen

    def record_one(*arguments):
        made.append(one_list(*arguments))
        return made[-1]

    def record_two(*arguments):
        made.extend(two_lists(*arguments))
        return made[-2:]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "top_columns", record_one)
        patch.setattr(ranking, "top_columns_with_and_without_seen", record_two)
        trained(folder, events)
    return made


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_stages")
    return folder, lists_made(folder, EVENTS)


def test_shuffling_the_test_baskets_moves_no_list(usual, tmp_path):
    last = {e["user_id"]: e["timestamp"] for e in sorted(EVENTS, key=lambda e: e["timestamp"])}
    heir = dict(zip(last, np.roll([*last], 1).tolist(), strict=True))
    events = [
        e | {"user_id": heir[e["user_id"]], "timestamp": last[heir[e["user_id"]]]}
        if e["timestamp"] == last[e["user_id"]]
        else e
        for e in EVENTS
    ]
    np.testing.assert_array_equal(lists_made(tmp_path, events), usual[1])
    was, now = (read_json(f / "metrics.json")["test"]["ranking"] for f in (usual[0], tmp_path))
    assert was["recall@10"] > now["recall@10"] + 0.2


def test_under_a_split_by_user_no_list_follows_the_clock_across_users(usual, tmp_path):
    """Each user's events move by a time of their own."""
    events = [e | {"timestamp": e["timestamp"] + 10**7 * int(e["user_id"][1:])} for e in EVENTS]
    trained(tmp_path, events)
    was, now = (load_run(folder).recommend().to_pydict() for folder in (usual[0], tmp_path))
    assert was == now


def test_a_split_by_user_that_comes_as_a_column_gets_no_recent_popularity(tmp_path):
    def split(event):
        later = {e["timestamp"] for e in EVENTS if e["user_id"] == event["user_id"]}
        later = sum(time > event["timestamp"] for time in later)
        return ("test", "valid", "train")[min(later, 2)]

    events, given = [e | {"split": split(e)} for e in EVENTS], {"data.columns.split": "split"}
    trained(tmp_path, events, {"data.split.by": "time", "train.refit": True} | given)
    assert not open_run(tmp_path).scorer._counts.by_clock


def test_without_a_basket_to_fit_on_the_second_stage_changes_nothing(tmp_path, caplog):
    events = [e | {"user_id": f"{e['user_id']}-{e['timestamp']}"} for e in EVENTS]
    trained(tmp_path, events, {"data.split.by": "time", "train.select_by": "auc"})
    assert "the second stage is idle" in caplog.text
    stages = load_run(tmp_path).explain("i3", user=events[0]["user_id"]).stages
    assert stages["second_stage"] == pytest.approx(0, abs=1e-5)


def test_a_few_candidates_keep_their_scores_and_nearly_fill_the_top(usual):
    model, items, found = load_run(usual[0]), [f"i{n}" for n in range(30)], []
    for user in (f"u{n}" for n in range(20)):
        ranked, top = model.rank(items, user=user).to_pydict(), model.recommend(user, k=5)
        scores = dict(zip(ranked["item_id"], ranked["score"], strict=True))
        listed = top["item_id"].to_pylist()
        np.testing.assert_allclose(top["score"], [scores[item] for item in listed], 1e-4)
        found += [item in ranked["item_id"][:5] for item in listed]
    assert np.mean(found) > 0.95


def test_the_stages_parts_add_up_to_the_score(usual):
    model = load_run(usual[0])
    explanation = model.explain("i3", user="u1")
    assert [*explanation.stages] == ["network", "second_stage"] and all(explanation.stages.values())
    assert explanation.score == pytest.approx(expit(sum(explanation.stages.values())), rel=1e-5)
    assert explanation.score == pytest.approx(
        model.rank(["i3"], user="u1")["score"][0].as_py(), 1e-4
    )


def test_counting_finds_what_an_untrained_network_cannot(tmp_path):
    """Each item is followed by the next."""
    events = [
        {"user_id": f"u{n}", "item_id": f"i{(7 * n + step) % 200}", "timestamp": START + step}
        for n in range(300)
        for step in range(6)
    ]
    own = trained(tmp_path, events, {"train.max_steps": 1, "train.spectral_init": False})
    own = own["test"]["ranking"]
    assert min(own["ndcg@10"], own["stages"]["counts"]["ndcg@10"]) > 0.95
    assert own["stages"]["network"]["ndcg@10"] < 0.2


def test_the_delivered_counts_and_an_updates_hold_every_event(tmp_path):
    def shares(folder):
        run = open_run(folder)
        store, counts = run.coder.store, run.scorer._counts.items[:, 0]
        own = counts[store.item_codes] / counts[2:].sum()
        return dict(zip(store.tables["item"]["value"].to_pylist(), own, strict=True))

    def expected(events):
        return {i: n / len(events) for i, n in Counter(e["item_id"] for e in events).items()}

    options = {"train.refit": True, "data.split.by": "time"}
    trained(tmp_path / "first", EVENTS, options)
    assert shares(tmp_path / "first") == pytest.approx(expected(EVENTS), rel=1e-5)
    assert open_run(tmp_path / "first").scorer._counts.by_clock
    later = [e | {"timestamp": e["timestamp"] + 10**7} for e in purchases(items=35, seed=1)]
    trained(tmp_path / "update", later, options | {"train.init_from": str(tmp_path / "first")})
    assert shares(tmp_path / "update") == pytest.approx(expected(EVENTS + later), rel=1e-5)


def test_a_lost_second_stage_is_noticed(tmp_path):
    trained(tmp_path)
    (tmp_path / "weights/second_stage.npz").unlink()
    with pytest.raises(UserError, match=r"second_stage\.npz"):
        load_run(tmp_path)


@pytest.mark.parametrize("writer", ["this code", "a release"])
def test_a_second_stage_that_lacks_any_array_is_refused(usual, stored, tmp_path, writer):
    run = usual[0] if writer == "this code" else stored / "runs_v3/next_item"
    weights = shutil.copytree(run, tmp_path / "run") / "weights"
    arrays = load_host_arrays(weights)
    family = family_of(load_run(run).config)
    for name in arrays:
        others = {other: array for other, array in arrays.items() if other != name}
        with pytest.raises(UserError, match=f"lacks the array .*{name.partition('-')[2]}"):
            family.second_stage(others)
    for kept in (others, {}):
        np.savez(weights / "second_stage.npz", **kept)
        (weights / DIGESTS).unlink()
        write_digests(weights)
        with pytest.raises(UserError, match=r"second_stage\.npz lacks the array"):
            load_run(tmp_path / "run")


def with_best_seller(item, share_of_log):
    """1,600 purchases by 90 users. In the last part of the log, four in ten are of this item."""
    rng = np.random.default_rng(0)
    events = []
    for row in range(1600):
        is_bought = row >= 1600 * (1 - share_of_log) and rng.random() < 0.4
        bought = item if is_bought else f"i{rng.integers(60)}"
        user = f"u{rng.integers(90)}"
        events.append({"user_id": user, "item_id": bought, "timestamp": START + 3000 * row})
    return events


@pytest.mark.parametrize(("item", "share_of_log"), [("new", 0.09), ("i7", 0.04)])
def test_a_sudden_best_seller_is_in_most_lists(tmp_path, item, share_of_log):
    options = {"data.split.by": "time", "train.refit": True}
    trained(tmp_path, with_best_seller(item, share_of_log), options)
    model = load_run(tmp_path)
    lists = model.recommend(k=5).to_pylist()
    listed = [row for row in lists if row["item_id"] == item]
    assert len(listed) > 60
    for row in listed[:5]:
        ranked = model.rank([item], user=row["user_id"])
        assert ranked["score"][0].as_py() == pytest.approx(row["score"], 1e-4)


def test_the_metrics_see_a_surge_as_the_served_model_does(tmp_path):
    trained(tmp_path, with_best_seller("i7", 0.15), {"data.split.by": "time"})
    rows = pq.read_table(tmp_path / "predictions.parquet")
    run = open_run(tmp_path)
    surge = run.scorer._counts.surges.max()
    assert np.isclose(logit(scores_in(tmp_path)), np.log(surge)).any()
    np.testing.assert_allclose(load_run(tmp_path).score(rows), scores_in(tmp_path), 1e-4)


def test_one_late_training_row_does_not_turn_recent_popularity_off(tmp_path):
    def split(event):
        day = (event["timestamp"] - START) // 86_400
        return "train" if day < 80 else "valid" if day < 90 else "test"

    events = [e | {"split": split(e)} for e in EVENTS]
    events.append(events[0] | {"split": "train", "timestamp": START + 95 * 86_400})
    trained(tmp_path, events, {"data.split.by": "time", "data.columns.split": "split"})
    assert open_run(tmp_path).scorer._counts.by_clock


def test_the_report_shows_titles_as_text(tmp_path):
    trained(tmp_path, [e | {"Title": f"<b>{e['item_id']} & co"} for e in EVENTS])
    report = (tmp_path / "report.html").read_text()
    assert report.count("&lt;b&gt;i") > 100 and "<b>" not in report and "✓ &lt;b&gt;" in report
