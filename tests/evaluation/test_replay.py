"""The metrics of a replay, against those of a plain evaluation of the same logits."""

import math

import jax
import numpy as np
import pyarrow as pa
import pytest

from bst_jax import load_config, load_dataset
from bst_jax.core import chunks
from bst_jax.evaluation import replay as replay_module
from bst_jax.evaluation import requests as requests_module
from bst_jax.evaluation.attention import PositionAttention
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.replay import SampleMetric, evaluate_replay
from bst_jax.evaluation.replay_ranking import ReplayRanking
from bst_jax.evaluation.request_metrics import by_request
from bst_jax.evaluation.requests import Requests
from bst_jax.evaluation.row_metrics import auc
from bst_jax.evaluation.rows import evaluate, prediction_tables
from bst_jax.evaluation.top import DenseRanker
from bst_jax.families import family_of
from tests.helpers import TINY, impressions, purchases, random_events

CONFIG = load_config("log.py", TINY | {"data.split.test_fraction": 0.4})
LOGS = {"requests": impressions()[0], "rows": random_events(), "baskets": purchases()}
DAY = 86_400 * 10**6


@pytest.fixture(scope="module", params=LOGS)
def dataset(request):
    return load_dataset(CONFIG, events=LOGS[request.param])


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(replay_module, "MIN_SPAN_POSITIVES", 10)


def logits_of(split, skill, seed=0):
    labels = split.all().labels
    return (skill * labels + np.random.default_rng(seed).normal(size=len(labels)))[:, None]


def evaluated(dataset, logits, at_top=None):
    histories = dataset.batcher.histories
    attention = PositionAttention.fit(histories)
    return evaluate(dataset.splits["test"], logits, histories, "auc", at_top, attention)


def assert_metrics_close(found, expected):
    found_values, found_structure = jax.tree.flatten(found)
    expected_values, expected_structure = jax.tree.flatten(expected)
    assert found_structure == expected_structure
    assert found_values == pytest.approx(expected_values)


def test_a_replay_has_the_metrics_of_its_logits_and_reuses_the_rules(dataset, monkeypatch):
    split = dataset.splits["test"]
    frozen = evaluated(dataset, logits_of(split, 0.3), logits_of(split, 0.3, seed=1))
    logits = logits_of(split, 2, seed=2)
    at_top = logits_of(split, 2, seed=3)
    plain = evaluated(dataset, logits, at_top)
    monkeypatch.delattr(requests_module, "rule_scores")
    metrics = evaluate_replay(frozen, logits, at_top).metrics

    low, high = metrics.pop("gain_over_frozen")["auc"]
    assert low > 0
    assert (low + high) / 2 == pytest.approx(metrics["auc"] - frozen.metrics["auc"])
    if "requests" in metrics:
        histories = dataset.batcher.histories
        attention = PositionAttention.fit(histories)
        gains = Requests(split).gains_over(
            plain.main_logits, frozen.main_logits, histories, attention
        )
        assert metrics["requests"].pop("gain_over_frozen") == gains["model_gain"]
        assert metrics["requests"].pop("served_gain_over_frozen") == gains["served_gain"]
    del metrics["over_time"]
    assert_metrics_close(metrics, plain.metrics)


@pytest.mark.parametrize("chunk_rows", [7, 10**6])
def test_each_span_has_the_metrics_of_its_predictions(dataset, monkeypatch, chunk_rows):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", chunk_rows)
    split = dataset.splits["test"]
    frozen = evaluated(dataset, logits_of(split, 0.3))
    replay = evaluate_replay(frozen, logits_of(split, 1, seed=1))
    table = pa.concat_tables(prediction_tables(dataset.store, frozen, replay))
    times = table["timestamp"].to_numpy().astype("datetime64[s]")
    metric = replay.metrics["over_time"]["metric"]
    spans = replay.metrics["over_time"]["spans"]

    assert len(spans) > 3
    assert sum(span["rows"] for span in spans) == len(table)
    for span in spans:
        is_before_stop = (times < np.datetime64(span["stop"])) | (span is spans[-1])
        rows = table.filter((times >= np.datetime64(span["start"])) & is_before_stop)
        assert span["start"] <= span["median"] <= span["stop"]
        labels = rows["label"].to_numpy()
        for name, column in (("frozen", "score"), ("replay", "replay_score")):
            scores = rows[column].to_numpy()
            value = auc(labels, scores)
            if "request_id" in rows.column_names:
                _, requests = np.unique(rows["request_id"].to_pylist(), return_inverse=True)
                value = by_request(labels, scores, requests).values["auc"].mean()
            expected = {metric: value, "calibration": scores.sum() / labels.sum()}
            assert span[name] == pytest.approx(expected)


def test_the_sample_metric_is_the_main_metric_with_its_standard_error(dataset):
    split = dataset.splits["test"]
    logits = logits_of(split, 1)
    frozen_logits = logits_of(split, 0.3, seed=1)
    metrics = evaluate_replay(evaluated(dataset, frozen_logits), logits).metrics
    metrics = metrics.get("requests", metrics)
    sample = SampleMetric(split, np.arange(len(split)))

    assert sample.value(logits[:, 0]) == pytest.approx(metrics["auc"])
    low, high = metrics["gain_over_frozen"]["auc"]
    t_quantile = (high - low) / 2 / sample.standard_error(logits[:, 0], frozen_logits[:, 0])
    assert 1.96 < t_quantile < 2.6
    assert sample.value(np.full(len(split), np.nan)) == -math.inf


@pytest.mark.parametrize("count", [0, 5])
def test_a_sample_with_one_class_favours_no_logits(dataset, count):
    split = dataset.splits["test"]
    sample = SampleMetric(split, np.flatnonzero(split.all().labels == 0)[:count])
    logits = np.arange(float(count))
    assert sample.value(logits) == 0.5
    assert sample.standard_error(logits, -logits) == math.inf


class RandomRanker(DenseRanker):
    """It gives each pair of a user and an item a score that follows from the seed."""

    users_per_call = 7

    def __init__(self, store, seed):
        self.items = store.item_count
        self._scores = np.random.default_rng(seed).random((store.users.max() + 1, self.items))

    def scores(self, users):
        return self._scores[users.users]


def ranking_measure(seen):
    config = load_config("log.py", TINY | {"data.split.test_fraction": 0.4, "data.seen": seen})
    batcher = load_dataset(config, events=LOGS["baskets"]).batcher
    return RankingMeasure(batcher, family_of(config).train, None, True, 10**6)


def daily_parts(ranking, replay, make_ranker):
    times = ranking.baskets("test").times
    return [
        replay.measure_period(day * DAY, (day + 1) * DAY, ranking.batcher, make_ranker)
        for day in range(times.min() // DAY, times.max() // DAY + 1)
    ]


@pytest.mark.parametrize("seen", ["include", "exclude"])
def test_a_replay_of_fixed_weights_ranks_as_those_weights_do(seen):
    ranking = ranking_measure(seen)
    frozen = ranking.measure(RandomRanker(ranking.batcher.store, 0), {}, "test")
    ranker = RandomRanker(ranking.batcher.store, 1)
    plain = ranking.measure(ranker, {}, "test")
    replay = ReplayRanking(ranking, "test")
    parts = daily_parts(ranking, replay, lambda: ranker)
    metrics, by_user, _ = replay.join(parts[::-1], frozen.by_user)

    gain = metrics["recall@10"] - frozen.metrics["recall@10"]
    assert np.mean(metrics.pop("gain_over_frozen")["recall@10"]) == pytest.approx(gain)
    over_time = metrics.pop("over_time")
    metric = over_time["metric"]
    total = sum(span["users"] * span["replay"][metric] for span in over_time["spans"])
    assert total / metrics["users"] == pytest.approx(metrics[metric])
    assert metrics == plain.metrics
    assert by_user["recall@10"] == frozen.by_user["recall@10"]
    assert by_user["replay.recall@10"] == plain.by_user["recall@10"]
    with pytest.raises(ValueError, match="exactly once"):
        replay.join(parts[1:], frozen.by_user)


@pytest.mark.parametrize("max_rankers", [1, 3, 1000])
def test_no_user_is_ranked_after_the_period_of_their_basket(max_rankers):
    ranking = ranking_measure("include")
    built = []

    def make_ranker():
        built.append(RandomRanker(ranking.batcher.store, 0))
        return built[-1]

    parts = daily_parts(ranking, ReplayRanking(ranking, "test", max_rankers), make_ranker)
    days = ranking.baskets("test").times // DAY
    days -= days.min()
    assert len(built) == min(max_rankers, len(set(days)))
    for day, part in enumerate(parts):
        if part:
            assert days[part["users"]].min() == day
