import csv
import json
import time

import pytest

from bst_jax import UserError, load_config
from bst_jax.config.experiments import load_experiment
from bst_jax.config.overrides import flatten
from bst_jax.evaluation.findings import Result, compare_groups
from bst_jax.reports import latex, text_tables
from bst_jax.sweeps import runner
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.shards import Shard
from tests.commands import finish, start
from tests.helpers import ROOT, TINY_SHOP, as_flags, stamps

pytestmark = pytest.mark.figures
FIXED = {key: value for key, value in TINY_SHOP.items() if key != "model.num_heads"}
SMALL = FIXED | {"grid.model.num_blocks": "1,2", "grid.model.num_heads": "2", "seeds": "0,1"}


def folders(name, workdir, overrides=None):
    settings = plan(load_experiment(name, overrides or {}), workdir)
    return [trial.folder for setting in settings for trial in setting.trials]


def results_in(workdir):
    with (workdir / "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_killed_sweep_resumes_and_a_failed_trial_stops_no_other(tmp_path):
    def sweep(overrides):
        flags = as_flags(SMALL | overrides)
        return start(
            "bst_jax.sweep", "--config=experiments/depth.py", f"--workdir={tmp_path}", *flags
        )

    first = sweep({})
    while not list(tmp_path.glob("trials/*/metrics.json")) and first.poll() is None:
        time.sleep(0.02)
    first.kill()
    first.communicate()
    (done,) = [path.parent for path in tmp_path.glob("trials/*/metrics.json")]
    before = stamps(done)

    output = finish(sweep({"grid.model.num_heads": "5,2"}), status=1)
    assert "1 of 8 trials are finished" in output
    assert stamps(done) == before
    rows = results_in(tmp_path)
    assert [row["status"] for row in rows] == ["failed", "failed", "finished", "finished"] * 2
    assert "model.num_heads is 5" in rows[0]["error"]
    assert "model.num_heads is 5" in (tmp_path / "report.html").read_text()

    before, experiment = stamps(tmp_path / "trials"), load_experiment("depth", SMALL)
    settings = runner.run_shard(experiment, tmp_path, Shard())
    write_results(experiment, settings, tmp_path)
    assert stamps(tmp_path / "trials") == before
    rows = results_in(tmp_path)
    assert [(row["model.num_blocks"], row["seed"]) for row in rows] == [
        (b, s) for b in "12" for s in "01"
    ]
    aucs = [float(row["test_auc"]) for row in rows]
    difference = json.loads((tmp_path / "verdicts.json").read_text())["differences"]["num_blocks=2"]
    assert difference["mean"] == pytest.approx((sum(aucs[2:]) - sum(aucs[:2])) / 2)
    assert all(float(row["response_ms"]) > 0 for row in rows)
    for name in ("results.md", "results.tex", "report.html"):
        assert difference["verdict"] in (tmp_path / name).read_text()
        assert "0.7885" in (tmp_path / name).read_text()
    assert (tmp_path / "report.html").read_text().count('src="data:') == 2  # Only one key varies.
    for_paper = (tmp_path / "table.tex").read_text()
    assert r"Blocks & Test AUC & Difference (95\% interval)" in for_paper
    assert f"2 & {sum(aucs[2:]) / 2:.4f} $\\pm$" in for_paper
    assert "The data is simulated." in for_paper and "over 2 seeds" in for_paper


def test_trials_are_reused_by_settings_and_data(tmp_path):
    small = set(folders("depth", tmp_path, SMALL))
    for folder in small:
        folder.mkdir(parents=True)
    larger = {"seeds": "0,1,2", "grid.model.position": "gap,none", "grid.model.num_blocks": "3,2,1"}
    assert small < set(folders("depth", tmp_path, SMALL | larger))
    for change in (
        {"train.learning_rate": "0.1"},
        {"data.shop.seed": 1},
        {"base": "base.py:paper"},
    ):
        assert not small & set(folders("depth", tmp_path, SMALL | change))


def test_a_changed_file_gets_new_trials(tmp_path):
    options = {"base": "log.py", "data.path": str(tmp_path / "log.csv")}
    (tmp_path / "log.csv").write_text("a")
    before = folders("position", tmp_path, options)
    (tmp_path / "log.csv").write_text("b")
    assert not set(before) & set(folders("position", tmp_path, options))


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_shards_cover_every_trial_once(tmp_path, count):
    settings = plan(load_experiment("depth", FIXED), tmp_path)
    shares = [trial.folder for i in range(count) for trial in Shard(i, count).trials(settings)]
    assert len(shares) == len(set(shares)) == 36


def test_more_draws_keep_the_earlier_ones(tmp_path):
    few, many = (plan(load_experiment("search", FIXED | {"draws": n}), tmp_path) for n in (3, 60))
    assert [s.values for s in few] == [s.values for s in many[:3]]
    rates = sorted(setting.values["train.learning_rate"] for setting in many)
    assert 3e-4 <= rates[0] < 1e-3 < rates[30] < 3e-3 < rates[-1] <= 1e-2
    assert not few[0].trials[0].config.train.evaluate_test


@pytest.mark.parametrize("name", [path.name for path in (ROOT / "experiments").glob("*.py")])
def test_every_experiment_has_a_quick_form(name, tmp_path):
    settings = plan(load_experiment(f"experiments/{name}:quick", {}), tmp_path)
    assert {setting.trials[0].config.data.layout for setting in settings} == {"shop"}
    assert name != "depth.py" or {s.values["model.num_blocks"] for s in settings} == {1, 2, 3}


@pytest.mark.parametrize(
    ("overrides", "reference", "claim"),
    [
        ({"grid.model.num_blocks": "2,1"}, "num_blocks=1", "One block is best"),
        ({"grid.model.num_blocks": "2,3"}, "", ""),
        ({"reference": "num_blocks=2"}, "num_blocks=2", ""),
        ({"compare": "model.num_heads"}, "", ""),
    ],
)
def test_a_claim_stays_with_its_reference(overrides, reference, claim):
    experiment = load_experiment("depth", overrides)
    assert (experiment.reference, experiment.claim) == (reference, claim)


def test_a_variant_or_a_grid_changes_the_recipe(tmp_path):
    settings = plan(load_experiment("recipes", {"base": "base.py:paper"}), tmp_path)
    for setting, recipe in zip(settings, ("", "paper", "best", "timeline"), strict=True):
        alone = load_config(f"base.py:{recipe}", {"train.refit": False})
        assert flatten(setting.trials[0].config) == flatten(alone)
    varied = {"grid.recipe": "paper,best", "compare": "recipe"}
    by_grid = plan(load_experiment("seeds", varied), tmp_path)
    assert [setting.group for setting in by_grid] == ["recipe=paper", "recipe=best"]
    assert [s.timing_file for s in by_grid] == [s.timing_file for s in settings[1:3]]


def test_skipped_variants_are_left_out():
    whole, fewer = (load_experiment("baselines", o).variants for o in ({}, {"skip": "GRU,DIEN"}))
    assert set(whole) - set(fewer) == {"GRU", "DIEN"}


def test_the_earliest_periods_validation_picks_each_groups_setting():
    def result(valid, test):
        return Result(
            "a", {}, [[{"valid": {"auc": v}, "test": {"auc": test}}] for v in valid], [], None
        )

    results = [result([0.9, 0.6], 0.9), result([0.5, 0.7], 0.5)]
    assert compare_groups(results, ["a"], "a", complete=True).chosen["a"] is results[1]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("depth", {"model.num_block": "2"}, "Unknown config key"),
        ("depth.py:paper", {}, "Unknown form 'paper'"),
        ("baselines", {"model.name": "din"}, "tells this experiment's variants apart"),
        ("baselines", {"grid.model.num_blocks": "1,2"}, "tells this experiment's variants apart"),
        ("depth", {"train.learning_rate": "None"}, "train.learning_rate cannot be None"),
        ("depth", {"grid.model.name": "bst,lstm"}, "model.name cannot be 'lstm'"),
        ("depth.py:tuned", {"seeds": "0,1000"}, "tuning_seeds needs"),
        ("depth", {"tune.train.learning_rate": "x2,xy"}, "tune.train.learning_rate cannot be 'xy'"),
        ("seeds", {"grid.recipe": "paper,bets"}, "Unknown recipe 'bets'"),
        ("depth", {"metric": "rmse"}, "Use one of: auto, auc, logloss"),
        ("depth", {"periods": "0"}, "periods is 0"),
        ("baselines", {"skip": "LSTM"}, "Name some, but not all, of the variants"),
        ("search", {"random.train.table_l2": "log,0,1"}, "random.train.table_l2 cannot be"),
    ],
)
def test_bad_experiments_name_their_key(tmp_path, name, overrides, message):
    with pytest.raises(UserError, match=message):
        folders(name, tmp_path, FIXED | overrides)


def test_tables_keep_text_as_text():
    rows = [{"a_b": "50% | <x> & \\y"}]
    assert r"50% \| &lt;x&gt; &amp; \\y" in text_tables.markdown(rows)
    assert r"50\% \textbar{} \textless{}x\textgreater{} \& \textbackslash{}y" in latex.tabular(rows)
