"""A sweep of two stages and several test periods, and what it warns of."""

import csv
import shutil
from collections import Counter

import pytest

from bst_jax.config.experiments import load_experiment
from bst_jax.core.files import read_json, write_json
from bst_jax.evaluation.findings import Result, compare_groups
from bst_jax.reports import sweep_plots
from bst_jax.sweeps import runner
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import all_trials
from tests.helpers import PLAIN_SHOP, stamps

GROUPS = ("max_steps=5", "max_steps=20")  # Two groups that share their compiled steps.
OPTIONS = PLAIN_SHOP | {
    "model.name": "wdl",
    "grid.train.max_steps": "5,20",
    "compare": "train.max_steps",
    "tune.train.learning_rate": "x0.001,x5,x1e33",
    "seeds": "0,1",
    "periods": "2",
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    workdir, experiment = tmp_path_factory.mktemp("tuned"), load_experiment("history", OPTIONS)
    settings = runner.run_shard(experiment, workdir, Shard())
    write_results(experiment, settings, workdir)
    return experiment, workdir, sum(trial.failed for trial in all_trials(settings))


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_each_group_runs_its_winner_on_fresh_seeds(sweep):
    _, workdir, failures = sweep
    tuning, final = table(workdir / "tuning.csv"), table(workdir / "results.csv")
    assert failures == 2  # The largest rate diverges, and loses.
    assert {(row["seed"], row["period"], row["test_auc"]) for row in tuning} == {("1000", "1", "")}
    for group in GROUPS:
        tried = {r["train.learning_rate"]: r["valid_auc"] for r in tuning if r["group"] == group}
        assert list(tried) == ["2e-06", "0.01", "2e+30"]
        best = max(tried, key=lambda rate: float(tried[rate] or 0))
        ran = [r for r in final if r["group"] == group and r["status"] == "finished"]
        assert [(r["train.learning_rate"], r["period"], r["seed"]) for r in ran] == [
            (best, period, seed) for period in "01" for seed in "01"
        ]


def test_the_difference_pools_the_periods_and_is_stated_as_a_bound(sweep):
    _, workdir, _ = sweep
    rows = table(workdir / "results.csv")
    gain = (
        sum(float(row["test_auc"]) * (1 if row["group"] == GROUPS[1] else -1) for row in rows) / 4
    )
    found = read_json(workdir / "verdicts.json")["differences"][GROUPS[1]]
    assert found["mean"] == pytest.approx(gain)
    assert f"at most {found['mean'] + found['margin']:.4f}" in (workdir / "results.md").read_text()


def test_a_narrower_grid_reuses_its_trials_and_warns_of_its_edge_and_of_old_code(sweep, tmp_path):
    workdir = shutil.copytree(sweep[1], tmp_path / "sweep")
    assert not any("code" in w for w in read_json(workdir / "verdicts.json")["warnings"])
    edited = workdir / table(workdir / "results.csv")[0]["folder"] / "metrics.json"
    write_json(edited, read_json(edited) | {"code": "other"})
    experiment = load_experiment("history", OPTIONS | {"tune.train.learning_rate": "x0.001,x5"})
    before = stamps(workdir / "trials")
    settings = runner.run_shard(experiment, workdir, Shard())
    summary = write_results(experiment, settings, workdir)
    assert stamps(workdir / "trials") == before
    for text in (summary, (workdir / "report.html").read_text()):
        assert "1 of the 12 finished trials were made by other code" in text
        assert f"{GROUPS[1]} (learning_rate={settings[1].tuned['train.learning_rate']})" in text


def test_the_tuned_form_gives_every_model_the_same_budget(tmp_path):
    settings = plan(load_experiment("baselines.py:tuned", {"base": "base.py:paper"}), tmp_path)
    assert "BST, even attention" in [setting.group for setting in settings]
    budgets = Counter(tuple(c.values.items()) for s in settings for c in s.candidates)
    assert set(budgets.values()) == {len(settings)}
    assert {dict(values)["train.learning_rate"] for values in budgets} == {0.005, 0.01, 0.02}
    for setting in settings:
        own = {trial.folder for trial in setting.tuning_trials}
        shares = [{t.folder for t in Shard(i, 3).trials(settings)} & own for i in range(3)]
        assert list(map(len, shares)) == [4, 4, 4]


def test_the_heat_map_skips_keys_with_one_value():
    run = [[{"valid": {"auc": 0.7}}]]
    results = [Result("", {"a": 1, "b": b, "c": c}, run, [], None) for b in (1, 2) for c in (3, 4)]
    assert (
        sweep_plots.heat_map(compare_groups(results, [""], "", complete=True), ["a", "b"]) is None
    )
    axes = sweep_plots.heat_map(compare_groups(results, [""], "", complete=True), ["a", "b", "c"])
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("b", "c")
