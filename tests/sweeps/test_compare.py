"""Comparing finished runs by any metric. The folders are written here, with known scores."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from absl import flags
from absl.testing import flagsaver
from scipy.special import expit

from bst_jax import UserError, compare
from bst_jax.core.files import read_json, write_json
from bst_jax.evaluation.findings import Result, compare_groups
from bst_jax.evaluation.pairing import PREDICTIONS, paired_runs
from bst_jax.evaluation.request_metrics import by_request
from bst_jax.evaluation.row_metrics import all_metrics
from bst_jax.reports.sweep_tables import bounds, comparison
from bst_jax.runs.stored import Stamp
from bst_jax.sweeps.run_groups import Run, group_runs
from tests.helpers import shop_config, stamps

USERS = np.repeat(np.arange(80), 10)


def run(
    folder, skill=1.0, seed=0, period=0, splits=("valid", "test"), rows=slice(None), learned=None
):
    folder = folder / f"{skill}-{period}-{seed}"
    folder.mkdir(parents=True)
    shared, own = np.random.default_rng(period), np.random.default_rng([seed, int(10 * skill)])
    metrics = {}
    for split in splits:
        labels = shared.integers(0, 2, len(USERS))
        logits = skill * (labels - 0.5) + shared.normal(size=len(USERS))
        logits += own.normal(0, 0.1, len(USERS))
        table = {"user_id": USERS.astype(str), "item_id": ["i"] * len(USERS), "label": labels}
        table |= {"timestamp": np.arange(len(USERS)) + 1000 * period, "score": expit(logits)}
        metrics[split] = all_metrics(labels, logits)
        if learned is not None:
            replay_logits = logits + learned * (labels - 0.5)
            table |= {"replay_score": expit(replay_logits), "request_id": USERS.astype(str)}
            table["timestamp"] = USERS
            metrics[split]["replay"] = all_metrics(labels, replay_logits)
            for entry, scores in (
                (metrics[split], logits),
                (metrics[split]["replay"], replay_logits),
            ):
                request_auc = by_request(labels, scores, USERS).values["auc"].mean()
                entry["requests"] = {"auc": request_auc}
        pq.write_table(pa.table(table).take(np.arange(800)[rows]), folder / PREDICTIONS[split])
    keys = {"model.dropout_rate": skill / 10, "seed": seed, "data.split.period": period}
    write_json(folder / "config.json", shop_config(keys).to_dict())
    Stamp("one log", 800).write(folder)
    write_json(folder / "metrics.json", metrics)
    write_json(folder / "validations.json", [])
    return folder


@pytest.fixture
def printed(capsys):
    def call(*folders, **values):
        flags.FLAGS.mark_as_parsed()
        with flagsaver.flagsaver(**values):
            compare.main({}, *map(str, folders))
        return capsys.readouterr().out

    return call


@pytest.mark.parametrize("metric", ["auc", "logloss"])
def test_it_gives_a_sweeps_interval_and_the_better_model_wins(tmp_path, printed, metric):
    results = []
    for name, skill in (("weak", 1.0), ("strong", 2.0)):
        folders = [[run(tmp_path, skill, seed, period) for seed in range(3)] for period in range(2)]
        metrics = [[read_json(folder / "metrics.json") for folder in own] for own in folders]
        results.append(Result(name, {}, metrics, folders, None, metric=metric))
    findings = compare_groups(results, ["weak", "strong"], "weak", complete=True)
    found, (weak, strong) = findings.differences["strong"], results
    assert found.mean == pytest.approx((strong.by_seed("test") - weak.by_seed("test")).mean())
    assert (found.mean < 0) == (metric == "logloss")
    assert found.verdict() == "better" and "strong gains at least" in bounds(findings)[0]
    assert findings.claim_verdict({}, 0.002) == "contradicted"
    assert strong.selection_value > weak.selection_value

    given = [weak.folders[1][2], *sorted(set(tmp_path.iterdir()) - {weak.folders[1][2]})[::-1]]
    output = printed(*given, metric=metric)
    assert all(cell in output for cell in comparison(found, 0.002).values())
    assert "With one seed" not in output


@pytest.mark.parametrize("metric", ["auc", "logloss"])
def test_a_single_runs_interval_is_that_of_resampling_the_users(tmp_path, metric):
    folders = run(tmp_path, 2.0), run(tmp_path, 1.0)
    tables = [pq.read_table(folder / "predictions.parquet") for folder in folders]
    labels, rng, gains = tables[0]["label"].to_numpy(), np.random.default_rng(0), []
    logits = [np.log(t["score"].to_numpy() / (1 - t["score"].to_numpy())) for t in tables]
    for _ in range(400):
        rows = np.arange(800).reshape(80, 10)[rng.integers(80, size=80)].ravel()
        own, other = (all_metrics(labels[rows], x[rows])[metric] for x in logits)
        gains.append(own - other)
    _, users = paired_runs([folders[:1]], [folders[1:]], metric).variances
    assert np.sqrt(users.value) == pytest.approx(np.std(gains), rel=0.12)


@pytest.mark.parametrize(
    ("metric", "heading"),
    [("auc", "AUC"), ("logloss", "log loss"), ("requests.auc", "request AUC")],
)
def test_a_replays_metric_selects_and_compares_by_the_replay(tmp_path, printed, metric, heading):
    learner = [run(tmp_path, 1.0, seed, learned=3.0) for seed in range(3)]
    idler = [run(tmp_path, 2.0, seed, learned=0.0) for seed in range(3)]
    runs = list(map(Run.finished, idler + learner))
    for name, verdict in ((metric, "worse"), (f"replay.{metric}", "better")):
        reference, other = group_runs(runs, name)
        found = paired_runs(other.folders, reference.folders, name)
        gain = other.by_seed("test") - reference.by_seed("test")
        assert found.mean == pytest.approx(gain.mean())
        assert found.verdict() == verdict
        assert (other.selection_value > reference.selection_value) == (verdict == "better")
    assert f"Test replay {heading}" in printed(*idler, *learner, metric=f"replay.{metric}")


def test_a_replays_metric_needs_a_replay(tmp_path, printed):
    replayed = [run(tmp_path, skill, learned=1.0) for skill in (1.0, 2.0)]
    assert "Test replay request AUC" in printed(*replayed, metric="replay.auto")
    with pytest.raises(UserError, match=r"did not replay.*train.replay=True"):
        printed(replayed[0], run(tmp_path, 3.0), metric="replay.auc")
    with pytest.raises(UserError, match="one of them after 'replay"):
        printed(*replayed, metric="replay.acu")
    with pytest.raises(UserError, match="select_by cannot be 'replay"):
        shop_config({"train.select_by": "replay.auc"})


def test_single_runs_say_what_their_interval_covers(tmp_path, printed):
    first, second = run(tmp_path, 1.0), run(tmp_path, 2.0, seed=5, rows=slice(None, None, -1))
    output = printed(first, second)
    assert "better" in output and "With one seed" in output and "needs more seeds" not in output


def test_runs_of_one_setting_stand_alone_and_unequal_seeds_are_compared(tmp_path, printed):
    weak = [run(tmp_path, 1.0, seed) for seed in range(3)]
    strong = [run(tmp_path, 2.0, seed) for seed in (7, 8)]
    for folders, seeds in ((weak, [1, 1, 1]), (weak + strong, [3, 2]), (weak + weak[:1], [3, 1])):
        assert [
            group.seeds for group in group_runs(list(map(Run.finished, folders)), "auc")
        ] == seeds
    assert "better" in printed(*weak, *strong)


def test_other_rows_and_unfinished_runs_are_refused(tmp_path, printed):
    first, unscored = run(tmp_path), run(tmp_path, 4.0, splits=("valid",))
    unfinished = run(tmp_path, 5.0)
    (unfinished / "metrics.json").unlink()
    damaged = run(tmp_path, 6.0)
    (damaged / "predictions.parquet").write_text("")
    saved = run(tmp_path, 7.0)
    write_json(saved / "metrics.json", {"saved": {"source": {"folder": "runs/origin"}}})
    for other, message in (
        (saved, "no held-out rows to compare on. Give the run that it came from, runs/origin"),
        (run(tmp_path, 2.0, rows=slice(700)), r"other test rows than .*\(700 against 800\)"),
        (run(tmp_path, 3.0, period=1), "they differ in timestamp, label"),
        (unscored, "has not scored its test rows. Give --split=valid"),
        (unfinished, "has not finished"),
        (damaged, "predictions.parquet is missing or damaged"),
        (tmp_path, "is not a run's folder"),
    ):
        with pytest.raises(UserError, match=message):
            printed(first, other)
    assert "better" in printed(first, unscored, split="valid")
    with pytest.raises(UserError, match=r"1.0-0-0: A run has no ndcg@10.*--metric"):
        printed(first, first, metric="ndcg@10")
    with pytest.raises(UserError, match="two or more"):
        printed(first)


def test_trials_of_the_first_format_have_no_validation_rows_to_compare(stored, printed):
    trials = sorted((stored / "sweep_v1" / "trials").iterdir())
    with pytest.raises(UserError, match=r"valid_predictions.parquet is missing.*To write it"):
        printed(*trials, split="valid")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_released_sweeps_trials_differ_as_its_report_says(stored, printed, version):
    sweep = stored / f"sweep_v{version}"
    before = stamps(sweep)
    output = printed(*sorted((sweep / "trials").iterdir()))
    (old,) = read_json(sweep / "verdicts.json")["differences"].values()
    assert f"{abs(old['mean']):.4f} (" in output
    assert stamps(sweep) == before
