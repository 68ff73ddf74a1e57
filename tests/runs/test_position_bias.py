"""A run on a biased log serves what users want, and says what that would gain."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import spearmanr

from bst_jax import UserError, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.evaluation.attention import PositionAttention
from tests.biased_logs import LENGTH, POSITIONS, biased_log
from tests.helpers import START, TIMELINE

pytestmark = [pytest.mark.figures, pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")]
LOG = biased_log()
SMALL = TIMELINE | {
    "model.mlp_dims": (32,),
    "data.split.test_fraction": 0.3,
    "train.batch_size": 256,
    "train.num_epochs": 4,
    "train.learning_rate": 0.01,
}


def config_of(options=None):
    return load_config("log.py:timeline", SMALL | (options or {}))


def first_screen(folder):
    page = (folder / "report.html").read_text()
    return page[page.index("<body") : page.index("</section>")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("biased") / "run"
    return folder, train_and_evaluate(config_of(), folder, events=LOG.table())


def test_the_served_order_is_by_appeal_and_its_lift_is_estimated(trained):
    folder, metrics = trained
    ranked = load_run(folder).rank(range(len(LOG.appeal)), user=1)
    scores = np.zeros(len(LOG.appeal))
    scores[ranked["item_id"].cast(pa.int64())] = ranked["score"]
    click_rates = np.bincount(LOG.items.ravel(), LOG.clicks.ravel())
    assert spearmanr(scores, LOG.appeal)[0] > 0.9 > spearmanr(click_rates, LOG.appeal)[0]

    requests = metrics["test"]["requests"]
    low, high = requests["intervals"]["click_lift"]
    assert 0 < low < LOG.true_lift(scores, 1 / POSITIONS) < high
    lifts = {name: rule["click_lift"] for name, rule in requests["baselines"].items()}
    assert lifts["order_shown"] == 0 < lifts["recent_click_rate"] < lifts["clicks_over_expected"]
    assert requests["served"]["auc"] < requests["auc"]
    assert metrics["valid"]["calibration"] == pytest.approx(1, abs=0.01)


def test_the_report_opens_with_the_verdict(trained):
    folder, metrics = trained
    screen = first_screen(folder)
    assert "Should we ship this?" in screen and "<img" in screen and "parameters" not in screen
    assert f"{metrics['test']['requests']['click_lift']:.1%} more clicks" in screen


def test_an_update_keeps_the_bias_and_is_paired_with_the_earlier_model(trained, tmp_path):
    folder, _ = trained
    events = biased_log(requests=5000).table().slice(4000 * LENGTH)
    config = config_of({"train.init_from": str(folder)})
    with pytest.raises(UserError, match="has learned from the positions in 'position'"):
        train_and_evaluate(config, tmp_path / "refused", events=events.drop("position"))

    metrics = train_and_evaluate(config, tmp_path / "update", events=events)
    own, earlier = metrics["test"]["requests"], metrics["parent"]["test"]["requests"]
    for name in ("click_lift", "auc"):
        assert np.mean(earlier["model_gain"][name]) == pytest.approx(own[name] - earlier[name])
    assert "the earlier model" in first_screen(tmp_path / "update")

    rows = {"user_id": [1, 1], "item_id": [1, 1], "timestamp": [START] * 2, "position": [1, 5]}
    before, after = (load_run(run).score(rows) for run in (folder, tmp_path / "update"))
    assert after[1] / after[0] == pytest.approx(before[1] / before[0], rel=1e-4)


def test_a_fixed_order_gives_no_figure(tmp_path):
    events = biased_log(row_noise=0, requests=1000).table()
    metrics = train_and_evaluate(config_of({"train.num_epochs": 1}), tmp_path, events=events)
    assert "click_lift" not in str(metrics)
    assert "cannot separate position from appeal" in first_screen(tmp_path)


def test_an_earlier_stages_rank_is_a_feature_beside_the_position():
    events = LOG.table().slice(0, 4000)
    events = events.append_column("rank", pa.array(np.arange(4000) % 5))
    schema = load_dataset(config_of({"data.features.context": "rank"}), events=events).store.schema
    assert [feature.column for feature in schema.features] == ["rank"]
    assert schema.position_column == "position" and schema.position_bias


@pytest.mark.parametrize(
    ("name", "options", "has_bias"),
    [
        ("position", {}, True),
        ("slot", {}, False),
        ("slot", {"data.columns.position": "slot"}, True),
        ("position", {"data.columns.position": ""}, False),
        ("position", {"data.position_bias": False}, False),
    ],
)
def test_a_log_without_requests_has_a_bias_if_its_column_is_surely_a_position(
    name, options, has_bias
):
    events = LOG.table().slice(0, 4000).drop("request_id").rename_columns({"position": name})
    schema = load_dataset(config_of(options), events=events).store.schema
    assert bool(schema.position_bias) == has_bias


def test_a_position_that_is_a_job_stays_a_feature():
    events = LOG.table().slice(0, 4000).drop(["request_id", "position"])
    events = events.append_column("position", pa.array(["cook", "nurse"] * 2000))
    config = config_of({"data.features.context": "position"})
    schema = load_dataset(config, events=events).store.schema
    assert [feature.column for feature in schema.features] == ["position"]
    assert not schema.position_column


def with_positions(events, positions):
    return events.drop("position").append_column("position", pa.array(positions))


def doubt_about(events):
    return PositionAttention.fit(load_dataset(config_of(), events=events).batcher.histories).doubt


def test_sampled_negatives_give_no_figure():
    is_kept = np.random.default_rng(0).random(LOG.clicks.size) < 0.15
    assert "rows are missing" in doubt_about(
        LOG.table().filter(is_kept | (LOG.clicks.ravel() == 1))
    )


@pytest.mark.parametrize(("blank_share", "is_doubted"), [(0.01, False), (0.5, True)])
def test_a_few_blank_positions_cost_no_figure(blank_share, is_doubted):
    is_blank = np.random.default_rng(0).random(LOG.clicks.size) < blank_share
    positions = np.where(is_blank, None, LOG.table()["position"])
    doubt = doubt_about(with_positions(LOG.table(), positions))
    assert "repeated or missing" in doubt if is_doubted else doubt == ""


@pytest.mark.parametrize(
    ("name", "key"), [("position", "data.features.context"), ("place", "data.columns.position")]
)
def test_positions_that_are_no_numbers_are_refused(name, key):
    events = with_positions(LOG.table().slice(0, 4000), [f"p{n}" for n in POSITIONS] * 500)
    with pytest.raises(UserError, match="positions that are not numbers, such as 'p1'"):
        load_dataset(config_of({key: name}), events=events.rename_columns({"position": name}))


def test_a_declared_position_that_shows_no_bias_is_not_dropped_in_silence():
    events = biased_log(POSITIONS / LENGTH).table().drop("request_id")
    dataset = load_dataset(config_of({"data.features.context": "position"}), events=events)
    assert "The column 'position' is not used." in str(dataset.store.schema.notes)


def test_a_label_that_only_clicks_have_is_not_discounted(tmp_path):
    events = LOG.table().slice(0, 8000)
    clicks = events["label"].to_numpy()
    likes = clicks * np.random.default_rng(0).integers(2, size=len(clicks))
    events = events.append_column("rated", pa.array(likes, mask=clicks == 0))
    events = events.append_column("bought", pa.array(likes))
    options = {"data.columns.labels": "label,rated,bought", "train.num_epochs": 1}
    train_and_evaluate(config_of(options), tmp_path, events=events)
    model = load_run(tmp_path)
    rows = {"user_id": [1, 1], "item_id": [1, 1], "timestamp": [START] * 2, "position": [1, 5]}
    click, rated, bought = (model.score(rows, outcome=x) for x in ("label", "rated", "bought"))
    assert rated[1] == rated[0]
    assert bought[1] / bought[0] == pytest.approx(click[1] / click[0], rel=1e-4)
    assert click[1] < click[0] / 3
