"""A report sets the replay beside the frozen model, and judges the one that is delivered."""

import numpy as np
import pytest

from bst_jax import load_config, load_dataset
from bst_jax.evaluation import replay as replay_module
from bst_jax.evaluation.replay import evaluate_replay
from bst_jax.evaluation.rows import evaluate
from bst_jax.reports import replay_plots, replay_summary, request_table
from bst_jax.reports.comparisons import standing_of
from bst_jax.reports.run_report import delivered_model, metric_rows, model_warnings
from bst_jax.reports.verdict import verdict_on
from tests.helpers import TINY, impressions, random_events

LOGS = {"requests": impressions(noise=True)[0], "rows": random_events()}
SPLITS = {"data.split.valid_fraction": 0.3, "data.split.test_fraction": 0.3}
GOOD = 4.0
BAD = -2.0


@pytest.fixture(scope="module", params=LOGS)
def metrics_with(request):
    """It gives the metrics of a run whose two models add these multiples of the label to noise."""
    dataset = load_dataset(load_config("log.py", TINY | SPLITS), events=LOGS[request.param])

    def build(frozen_skill, replay_skill, refit=True, **learning):
        metrics = {"labelled": True, "predicts_labels": True}
        metrics["diagnostics"] = {"attention_distance": None}
        for name in ("valid", "test"):
            split = dataset.splits[name]
            labels = split.all().labels[:, None]
            noise = np.random.default_rng(0).normal(size=labels.shape)
            frozen = evaluate(
                split, frozen_skill * labels + noise, dataset.batcher.histories, "auc"
            )
            replay = evaluate_replay(frozen, replay_skill * labels + noise)
            metrics[name] = frozen.metrics | {"replay": replay.metrics}
        metrics["learning"] = {"learn_every": 300, "rate_factor": 1.0, "setbacks": []}
        metrics["learning"]["unusual_rounds"] = 0
        metrics["learning"] |= {"rounds": 40, "steps": 40, "examples": 1234} | learning
        return metrics | ({"refit": {"trained_until": "2023-11-15 05:00:00"}} if refit else {})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay_module, "MIN_SPAN_POSITIVES", 15)
        yield build


@pytest.mark.parametrize(
    ("refit", "answer", "delivered"),
    [(True, "Yes.", "the model that the replay ended with"), (False, "No.", "the frozen model")],
)
def test_the_verdict_and_the_warnings_are_about_the_delivered_model(
    metrics_with, refit, answer, delivered
):
    metrics = metrics_with(BAD, GOOD, refit)
    assert verdict_on(standing_of(metrics)).answer.startswith(answer)
    assert bool(model_warnings(metrics, False)) != refit
    assert f"This run delivers {delivered}" in delivered_model(metrics)
    assert "every 5 min" in delivered_model(metrics)


def test_the_tables_and_the_findings_give_both_models(metrics_with):
    metrics = metrics_with(0.0, GOOD)
    frozen = metrics["test"]
    replay = frozen["replay"]
    aucs = {row["Split"]: row["AUC"] for row in metric_rows(metrics)}
    assert aucs["test, frozen"] == f"{frozen['auc']:.4f}"
    assert aucs["test, replay"] == f"{replay['auc']:.4f}"
    if section := request_table.section(metrics):
        frozen = frozen["requests"]
        replay = replay["requests"]
        aucs = {row["Ordered by"]: row["AUC on logged clicks"] for row in section["rows"]}
        assert aucs["the replay"].startswith(f"{replay['auc']:.4f}")
        assert aucs["the frozen model"].startswith(f"{frozen['auc']:.4f}")

    gain, course, learned = replay_summary.findings(metrics)
    assert f"the replay beats the frozen model: {replay['auc'] - frozen['auc']:+.4f}" in gain
    assert course.startswith("Its lead is +0.")
    assert "1,234 examples in 40 rounds" in learned


def test_each_kind_of_setback_has_one_warning(metrics_with):
    causes = {"2023-11-15T01:00:00": "harm", "2023-11-15T02:00:00": "nan"}
    causes["2023-11-15T03:00:00"] = "harm"
    setbacks = [{"time": time, "cause": cause} for time, cause in causes.items()]
    metrics = metrics_with(GOOD, GOOD, setbacks=setbacks)
    nan, harm = model_warnings(metrics, False)
    assert "not finite, at 2023-11-15 02:00:00 UTC" in nan
    assert "2 times, first at 2023-11-15 01:00:00 UTC" in harm

    del metrics["valid"]["replay"], metrics["test"]["replay"]  # as in an update without a replay
    assert model_warnings(metrics, False) == [nan, harm]


def test_many_rounds_with_an_unusual_loss_are_warned_of(metrics_with):
    assert not replay_summary.warnings(metrics_with(GOOD, GOOD, rounds=50, unusual_rounds=5))
    (warning,) = replay_summary.warnings(metrics_with(GOOD, GOOD, rounds=50, unusual_rounds=6))
    assert "In 6 of 50 rounds" in warning


def test_a_replay_that_loses_is_warned_of(metrics_with):
    (worse,) = replay_summary.warnings(metrics_with(GOOD, 0.0))
    assert "worse than the frozen model" in worse and "train.refit=False" in worse


def test_a_run_of_an_earlier_format_has_no_word_of_a_replay(metrics_with):
    metrics = metrics_with(GOOD, BAD)
    del metrics["learning"], metrics["valid"]["replay"], metrics["test"]["replay"]
    assert [row["Split"] for row in metric_rows(metrics)] == ["valid", "test"]
    assert delivered_model(metrics).endswith("up to 2023-11-15 05:00:00 UTC.")
    assert not model_warnings(metrics, False)
    assert not replay_summary.findings(metrics)
    assert not replay_plots.figures(metrics)


def test_the_figures_draw_every_span_of_both_models(metrics_with):
    metrics = metrics_with(0.0, GOOD)
    main_figure, calibration_figure = replay_plots.figures(metrics).values()
    for axes in (main_figure, calibration_figure):
        expected = []
        for split in ("valid", "test"):
            course = metrics[split]["replay"]["over_time"]
            metric = course["metric"] if axes is main_figure else "calibration"
            for model in ("replay", "frozen"):
                expected.append([span[model][metric] for span in course["spans"]])
        assert [list(line.get_ydata()) for line in axes.lines[:4]] == expected
        legend = [text.get_text() for text in axes.get_legend().get_texts()]
        assert legend == ["Replay, learning every 5 min", "Frozen", "Test begins"]


def test_a_validation_that_overlaps_with_test_is_not_drawn(metrics_with):
    metrics = metrics_with(0.0, GOOD)
    metrics["valid"] = metrics["test"]
    for axes in replay_plots.figures(metrics).values():
        legend = [text.get_text() for text in axes.get_legend().get_texts()]
        assert legend == ["Replay, learning every 5 min", "Frozen"]
    assert replay_summary.consecutive_splits(metrics) == ["test"]
