"""The slices of a ranking reach the summary, the report, the warnings and a sweep's table."""

import csv

import pytest

from bst_jax.core.files import read_json
from bst_jax.reports import ranking_slices
from tests.commands import run_command
from tests.evaluation.test_slices import EVENTS, NEW, OPTIONS
from tests.helpers import NEXT_ITEM, as_flags, write_csv


def ranking_with(users, gains):
    """A ranking whose new users have a recall of 0.1, and these gains over some rules."""

    def figures(recall):
        intervals = {"recall@10": [recall - 0.01, recall + 0.01]}
        return {"recall@10": recall, "users": users, "intervals": intervals}

    rules = {
        name: figures(0.1 - sum(gain) / 2) | {"model_gain": {"recall@10": gain}}
        for name, gain in gains.items()
    }
    new = figures(0.1) | {"k": [10], "of_users": 99, "baselines": rules}
    return {"slices": {"new_users": new | {"stages": {"network": figures(0.05)}}}}


GAINS = {"popular": [0.01, 0.03], "recently_popular": [-0.06, -0.02], "ease": [-0.03, -0.01]}


def test_a_slice_is_shown_beside_its_best_rule():
    (row,) = ranking_slices.table_rows({"the model": ranking_with(50, GAINS)})
    assert row == {
        "Slice": "new users",
        "Ranked by": "the model",
        "Users": "50 of 99",
        "Recall@10": "0.1000 ± 0.0100",
        "Network alone": "0.0500 ± 0.0100",
        "Best rule": "recently popular",
        "Its recall": "0.1400 ± 0.0100",
        "Model's gain": "-0.0400 ± 0.0200",
    }


def test_only_a_clear_loss_on_enough_users_is_warned_of():
    (warning,) = ranking_slices.warnings(ranking_with(50, GAINS))
    assert "For new users" in warning
    assert "recently popular, with a recall@10 of 0.1400 against 0.1000" in warning
    assert not ranking_slices.warnings(ranking_with(3, GAINS))
    assert not ranking_slices.warnings(ranking_with(50, {"popular": [-0.2, 0.01]}))


def test_a_run_without_slices_shows_none():
    assert ranking_slices.table_rows({"the model": {}}) == ranking_slices.warnings({}) == []


def test_a_sweep_and_its_replayed_run_show_the_slices(tmp_path):
    log = write_csv(tmp_path / "log.csv", EVENTS)
    options = NEXT_ITEM | OPTIONS | {"data.path": log, "train.refit": True, "train.num_epochs": 1}
    flags = as_flags(options)
    base = ("--config=experiments/seeds.py", "--config.base=configs/log.py:next_item")
    run_command("bst_jax.sweep", *base, "--config.seeds=0", f"--workdir={tmp_path}/sweep", *flags)
    (row,) = csv.DictReader((tmp_path / "sweep/results.csv").read_text().splitlines())
    folder = tmp_path / "sweep" / row["folder"]
    test = read_json(folder / "metrics.json")["test"]

    command = ("--config=configs/log.py:next_item", f"--workdir={folder}")
    printed = run_command("bst_jax.main", *command, *flags)
    report = (folder / "report.html").read_text()
    for prefix, figures in (("test_", test), ("test_replay.", test["replay"])):
        new = figures["ranking"]["slices"]["new_users"]
        assert new["users"] == len(NEW)
        best = max(rule["recall@5"] for rule in new["baselines"].values())
        assert float(row[f"{prefix}new_users_recall@5"]) == pytest.approx(new["recall@5"])
        assert float(row[f"{prefix}new_users_best_rule_recall@5"]) == pytest.approx(best)
        for text in (printed, report.partition("New users and short histories")[2]):
            assert f"{new['recall@5']:.4f} ±" in text.partition("new users")[2]
