"""A run measures its vectors as an index would use them, and their export prints that."""

from collections import defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.core.files import read_json
from bst_jax.reports import vector_summary
from tests.commands import run_command
from tests.helpers import NEXT_ITEM, START, purchases

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
TEST_START = START + 80 * 86_400
OPTIONS = NEXT_ITEM | {
    "data.split.valid_start": str(START + 65 * 86_400),
    "data.split.test_start": str(TEST_START),
}
BOUGHT = sorted(purchases(), key=lambda event: event["timestamp"])
PAST = [event for event in BOUGHT if event["timestamp"] < TEST_START]
# An exported vector follows all of its user's events. So each user has a twin without test events,
# whose exported vector is the one that the user had before their test basket.
EVENTS = BOUGHT + [event | {"user_id": f"twin of {event['user_id']}"} for event in PAST]


@pytest.fixture(
    scope="module",
    params=[(0, "include"), (10, "include"), (0, "exclude")],
    ids=["network", "two stages", "without seen items"],
)
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    candidates, seen = request.param
    options = OPTIONS | {"model.candidates": candidates, "data.seen": seen}
    config = load_config("log.py:next_item", options)
    metrics = train_and_evaluate(config, folder / "run", events=EVENTS)
    return folder, metrics["test"]["ranking"], export(folder / "run", folder / "vectors")


def export(run, output):
    return run_command(
        "bst_jax.export", f"--workdir={run}", f"--output={output}", "--format=vectors"
    )


def plain_recall(folder, hides_seen, only_new):
    """The recall@10 of a top-k over the exported files, for each user's first test basket."""
    items = pq.read_table(folder / "items.parquet").to_pydict()
    users = pq.read_table(folder / "users.parquet").to_pydict()
    user_vectors = dict(zip(users["user_id"], users["vector"], strict=True))
    baskets, first_times = defaultdict(set), {}
    for event in BOUGHT[len(PAST) :]:
        if first_times.setdefault(event["user_id"], event["timestamp"]) == event["timestamp"]:
            baskets[event["user_id"]].add(event["item_id"])

    recalls = []
    for user, basket in baskets.items():
        seen = {event["item_id"] for event in PAST if event["user_id"] == user}
        scores = np.array(items["vector"]) @ user_vectors[f"twin of {user}"]
        ordered = [items["item_id"][index] for index in np.argsort(-scores)]
        top = [item for item in ordered if not (hides_seen and item in seen)][:10]
        if truth := basket - seen if only_new else basket:
            recalls.append(len(truth & {*top}) / len(truth))
    return np.mean(recalls)


def test_the_measured_recall_is_that_of_a_top_k_over_the_exported_files(exported):
    folder, ranking, _ = exported
    vectors = ranking["stages"]["vectors"]
    hides_seen = ranking["seen"] == "exclude"
    overall = plain_recall(folder / "vectors", hides_seen, only_new=False)
    assert vectors["recall@10"] == pytest.approx(overall)
    if not hides_seen:
        on_new = plain_recall(folder / "vectors", hides_seen=True, only_new=True)
        assert vectors["new_only"]["recall@10"] == pytest.approx(on_new)
        network = ranking["stages"].get("network", ranking)
        assert network["recall@10"] != vectors["recall@10"]


def test_the_export_prints_the_vectors_beside_the_model_and_the_best_rule(exported):
    _, ranking, printed = exported
    own = ranking["stages"]["vectors"]["recall@10"]
    best = max(rule["recall@10"] for rule in ranking["baselines"].values())
    words = " ".join(printed.split())
    assert "recall@10 on the test split" in words
    assert f"the vectors {own:.4f} ±" in words
    assert f"the whole model {ranking['recall@10']:.4f} ±" in words
    assert f"{best:.4f} ±" in words
    assert ("On all items, a simple rule did better" in words) == (best > own)
    assert ("On new items" in words) == (ranking["seen"] == "include")


@pytest.mark.parametrize(("own", "finding"), [(0.0, "a simple rule did"), (1.0, "no simple rule")])
def test_it_says_whether_a_rule_is_better(exported, own, finding):
    metrics = read_json(exported[0] / "run/metrics.json")
    del metrics["test"]
    metrics["valid"]["ranking"]["stages"]["vectors"]["recall@10"] = own
    text = vector_summary.summary(metrics | {"refit": {"steps": 1}})
    assert f"On all items, {finding}" in text
    assert "on the validation split" in text and "have since learned" in text


def test_a_saved_model_names_the_run_that_was_measured(exported, tmp_path):
    folder, ranking, _ = exported
    load_run(folder / "run").save(tmp_path / "save")
    text = vector_summary.summary(read_json(tmp_path / "save/metrics.json"))
    assert f"{ranking['stages']['vectors']['recall@10']:.4f}" in text
    assert f"came from, {folder / 'run'}. Nothing has measured" in text


def test_an_earlier_run_gets_only_the_figures_that_it_has(stored, tmp_path):
    run = stored / "runs_v3/next_item"
    network = read_json(run / "metrics.json")["test"]["ranking"]["stages"]["network"]
    words = " ".join(export(run, tmp_path / "vectors").split())
    assert "On all items, the run did not measure the vectors" in words
    assert f"the vectors {network['new_only']['recall@10']:.4f}" in words


def test_a_run_that_ranked_nothing_says_so():
    assert "their recall is unknown" in vector_summary.summary({"valid": {}})
