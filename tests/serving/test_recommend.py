"""A run's ranking metrics are those of what `recommend` gives, for both kinds of model."""

import csv
import json
import math
from collections import defaultdict

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pyarrow.parquet as pq
import pytest
from jax import export
from scipy.special import expit

from bst_jax import InputWarning, UserError, load_config, load_run, train_and_evaluate
from bst_jax.data.batches.examples import Split
from bst_jax.exporting.stages import select_model_fields
from bst_jax.exporting.writing import write_jax
from bst_jax.serving.saved import open_run
from tests.commands import finish, run_command, start
from tests.helpers import TINY, TWO_STAGES, as_flags, purchases, scores_in, untrained_run, write_csv
from tests.training.test_devices import free_port

pytestmark = [pytest.mark.figures, pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")]
EVENTS = purchases()
TEST_START = sorted(e["timestamp"] for e in EVENTS)[int(0.8 * len(EVENTS))]
SPLIT = {"data.split.test_start": str(TEST_START), "train.ranking_k": (5, 10)}
KINDS = {
    "next_item": (
        "log.py:next_item",
        TWO_STAGES | SPLIT | {"model.user_dim": 4, "train.large_table_rows": 20},
    ),
    "bst": ("log.py", TINY | SPLIT | {"data.item_trends": True}),
}
both_kinds = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommend")
    write_csv(folder / "log.csv", EVENTS)
    for kind in KINDS:
        train_and_evaluate(config_of(folder, kind), folder / kind)
    return folder


@pytest.fixture(scope="module")
def models(folder):
    return {kind: load_run(folder / kind) for kind in KINDS}


def config_of(folder, kind, overrides=None):
    name, options = KINDS[kind]
    return load_config(name, options | {"data.path": str(folder / "log.csv")} | (overrides or {}))


def lists_in(table):
    lists = defaultdict(list)
    for row in table.to_pylist():
        lists[row["user_id"]].append(row["item_id"])
        assert row["rank"] == len(lists[row["user_id"]])
    return lists


@both_kinds
def test_the_metrics_are_those_of_the_recommendations(folder, models, kind):
    past, baskets, firsts = [e for e in EVENTS if e["timestamp"] < TEST_START], defaultdict(set), {}
    for e in sorted(EVENTS, key=lambda e: e["timestamp"])[len(past) :]:
        if firsts.setdefault(e["user_id"], e["timestamp"]) == e["timestamp"]:
            baskets[e["user_id"]].add(e["item_id"])
    lists = lists_in(models[kind].recommend(list(baskets), history=past))
    had = {(e["user_id"], e["item_id"]) for e in past}
    ranking = json.loads((folder / kind / "metrics.json").read_text())["test"]["ranking"]
    for reported, kinds in ((ranking, (0, 1)), (ranking["new"], (0,)), (ranking["repeat"], (1,))):
        truths = {u: {i for i in own if ((u, i) in had) in kinds} for u, own in baskets.items()}
        for k in (5, 10):
            plain = defaultdict(list)
            for user, truth in ((user, truth) for user, truth in truths.items() if truth):
                gains = [1 / math.log2(2 + r) for r, i in enumerate(lists[user][:k]) if i in truth]
                ideal = sum(1 / math.log2(2 + rank) for rank in range(min(k, len(truth))))
                plain["hit_rate"].append(bool(gains))
                plain["recall"].append(len(gains) / len(truth))
                plain["ndcg"].append(sum(gains) / ideal)
            for name, values in plain.items():
                assert reported[f"{name}@{k}"] == pytest.approx(np.mean(values))
                assert reported["users"] == len(values) > 5
    fresh = lists_in(models[kind].recommend(list(baskets), history=past, seen="exclude"))
    new = {u: {i for i in own if (u, i) not in had} for u, own in baskets.items()}
    recalls = [len(own & {*fresh[u]}) / len(own) for u, own in new.items() if own]
    assert ranking["new_only"]["recall@10"] == pytest.approx(np.mean(recalls))
    covered = {item for own in lists.values() for item in own}
    assert ranking["coverage@10"] == len(covered) / 30
    by_user = pq.read_table(folder / kind / "ranking.parquet").to_pydict()
    assert sorted(by_user["user_id"]) == sorted(baskets)


@both_kinds
def test_recommending_ranking_scoring_and_evaluation_agree(folder, models, kind):
    model, rows = models[kind], pq.read_table(folder / kind / "predictions.parquet")
    for history in (None, EVENTS):
        np.testing.assert_allclose(model.score(rows, history), scores_in(folder / kind), 1e-4)
    for user, history in (("u3", None), ("u3", EVENTS[::2]), ("stranger", None)):
        ranked = model.rank([f"i{n}" for n in range(30)], user=user, history=history)[:10]
        top = model.recommend(user, history=history)
        assert top["item_id"] == ranked["item_id"]
        np.testing.assert_allclose(top["score"], ranked["score"], 1e-4)


@both_kinds
def test_seen_and_allowed_items(models, kind):
    model, had = models[kind], {e["item_id"] for e in EVENTS if e["user_id"] == "u3"}
    everything = lists_in(model.recommend("u3", k=99))["u3"]
    assert len(everything) == 30
    unseen = lists_in(model.recommend("u3", k=99, seen="exclude"))["u3"]
    assert unseen == [item for item in everything if item not in had]
    allowed = everything[::-3] * 2
    assert lists_in(model.recommend(["u3"], items=allowed))["u3"] == everything[2::3]


def test_a_new_item_is_recommended_by_its_features(models):
    items = {"item_id": ["new", "newer", "newest"], "category": ["c1", "c2", "c1"]}
    with pytest.warns(InputWarning, match="item ids are unknown"):
        top = models["next_item"].recommend("u3", items=items).to_pydict()
    scores = dict(zip(top["item_id"], top["score"], strict=True))
    assert scores["new"] == pytest.approx(scores["newest"]) != scores["newer"]


def test_a_click_model_orders_the_candidates(models):
    first, second = models["next_item"], models["bst"]
    lists = lists_in(first.recommend(k=3, rerank=second, candidates=8))
    assert len(lists) == 40
    for user, candidates in lists_in(first.recommend(["u3", "u7"], k=8)).items():
        assert lists[user] == second.rank(candidates, user=user)["item_id"].to_pylist()[:3]


@both_kinds
def test_features_of_every_kind_and_source_reach_both_stages(tmp_path, kind):
    events = [
        e
        | {
            "mood": [at % 3, at % 5],
            "age": len(e["user_id"]),
            "taste": [1, len(e["user_id"])],
            "keys": "a|b",
        }
        for at, e in enumerate(EVENTS)
    ]
    options = {
        "data.features.user": "age,taste:vector",
        "data.features.context": "mood:vector,keys:multi",
        "data.features.token": "mood",
    }
    untrained_run(
        load_config(KINDS[kind][0], KINDS[kind][1] | options), tmp_path / "run", events=events
    )
    model, items = (
        load_run(tmp_path / "run"),
        {"item_id": ["a", "b", "i1"], "category": ["c0", "c1", "c1"]},
    )
    for user, own in (("u3", {}), ("new", {"age": 2, "taste": [1, 9]})):
        ranked = model.rank(items, user=user, context=own)
        for second in (None, model):
            top = model.recommend([{"user_id": user} | own], items=items, rerank=second)
            assert top["item_id"] == ranked["item_id"] and len({*top["score"].to_pylist()}) == 3
            np.testing.assert_allclose(top["score"], ranked["score"], 1e-4)


def test_the_command_writes_what_the_method_returns(folder, models, tmp_path):
    users = write_csv(tmp_path / "users.csv", [{"User ID": user} for user in ("u9", "u1", "u9")])
    flags = [f"--workdir={folder / 'next_item'}", f"--output={tmp_path / 'top.csv'}", "--k=4"]
    output = run_command("bst_jax.recommend", *flags, f"--users={users}", "--seen=exclude")
    assert "Wrote 8 recommendations" in output
    rows = list(csv.DictReader((tmp_path / "top.csv").open()))
    expected = models["next_item"].recommend(["u9", "u1"], k=4, seen="exclude")
    assert list(rows[0]) == expected.column_names == ["user_id", "rank", "item_id", "score"]
    assert [row["item_id"] for row in rows] == expected["item_id"].to_pylist()


@pytest.mark.parametrize("wrong", [{"k": 0}, {"k": 2.5}, {"seen": "no"}, {"items": []}])
def test_a_wrong_argument_is_refused_by_name(models, wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        models["next_item"].recommend(**wrong)


@both_kinds
def test_the_report_sets_the_model_beside_the_rules(folder, kind):
    report = (folder / kind / "report.html").read_text()
    assert "By test recall@5, at 95%, the model" in report and "buy it again" in report
    assert "TIFU-KNN" in report and "Gini" in report and report.count("<th>Next basket") == 5
    assert ("its counts alone" in report) == (kind == "next_item")
    assert "click rate" not in report.lower().replace("is no click rate", "")


def test_the_model_learns_repeats_and_a_ranking_metric_picks_its_weights(folder, tmp_path):
    options = {"train.num_epochs": 12, "train.patience": 0}
    metrics = train_and_evaluate(config_of(folder, "next_item", options), tmp_path)
    ranking = metrics["test"]["ranking"]
    assert ranking["baselines"]["popular"]["model_gain"]["recall@5"][0] > 0.1
    notes = ocp.metadata(tmp_path / "checkpoints" / str(metrics["steps"])).custom_metadata
    best = max(evaluation["ndcg@10"] for evaluation in notes["evaluations"])
    assert metrics["valid"]["ranking"]["stages"]["network"]["ndcg@10"] == pytest.approx(best)


def test_a_resumed_run_and_two_hosts_end_with_the_same_scores(folder, tmp_path):
    steps = json.loads((folder / "next_item/metrics.json").read_text())["steps"]
    train_and_evaluate(
        config_of(folder, "next_item", {"train.max_steps": steps - 3}), tmp_path / "a"
    )
    train_and_evaluate(config_of(folder, "next_item"), tmp_path / "a")
    np.testing.assert_array_equal(scores_in(tmp_path / "a"), scores_in(folder / "next_item"))
    name, options = KINDS["next_item"]
    flags = [f"--config={name}", *as_flags(options | {"data.path": folder / "log.csv"})]
    flags += [f"--workdir={tmp_path / 'b'}", f"--coordinator=127.0.0.1:{free_port()}"]
    for host in [
        start("bst_jax.main", *flags, "--num_processes=2", f"--process_id={n}") for n in (0, 1)
    ]:
        finish(host)
    logits = []
    for run in map(open_run, (tmp_path / "b", folder / "next_item")):
        batch = run.coder.batcher.gather(Split(run.coder.batcher, "test").all())
        logits.append(run.scorer.stage_logits_and_attention(batch)[0][0])
    np.testing.assert_allclose(*logits, atol=1e-3)
    np.testing.assert_allclose(scores_in(tmp_path / "b"), scores_in(folder / "next_item"), 1e-3)


def test_an_export_gives_the_runs_predictions(folder, tmp_path):
    run = open_run(folder / "next_item")
    write_jax(run, tmp_path / "export")
    batcher = run.coder.batcher
    whole = batcher.gather(Split(batcher, "test").all())
    batch = select_model_fields(run, whole)
    network, correction = run.scorer.stage_logits_and_attention(whole)[0]
    scores = export.deserialize(bytearray((tmp_path / "export/model.jax").read_bytes())).call(
        *batch
    )
    np.testing.assert_allclose(scores, scores_in(folder / "next_item"), 1e-4)
    np.testing.assert_allclose(
        expit(network + correction)[:, 0], scores_in(folder / "next_item"), 1e-4
    )
    described = json.loads((tmp_path / "export/inputs.json").read_text())
    assert described["holds"] == "network, second_stage" and "lacks" not in described


def test_a_ranking_metric_decides_a_sweep(folder, tmp_path):
    name, options = KINDS["next_item"]
    flags = as_flags(options | {"base": name, "data.path": folder / "log.csv", "seeds": "0,1"})
    flags += ["--config.metric=recall@5", "--config.compare=data.seen"]
    flags += ["--config.grid.data.seen=include,exclude", f"--workdir={tmp_path}"]
    output = run_command("bst_jax.sweep", "--config=experiments/seeds.py", *flags)
    assert "Test recall@5" in output and "The best simple rule" in output
    rows = list(csv.DictReader((tmp_path / "results.csv").open()))
    assert float(rows[0]["test_network_alone_recall@5"]) > 0
    means = [np.mean([float(r["test_recall@5"]) for r in rows[at : at + 2]]) for at in (0, 2)]
    found = json.loads((tmp_path / "verdicts.json").read_text())["differences"]["seen=exclude"]
    assert found["mean"] == pytest.approx(means[1] - means[0]) and found["mean"] < 0
