"""The service, killed along the way, orders a log's test requests as the run's replay did."""

import re

from bst_jax import load_config, train_and_evaluate
from tests.commands import run_command
from tests.helpers import TIMELINE, impressions, write_csv


def test_the_check_passes_on_a_small_log(tmp_path):
    shown, viewed = impressions()
    options = TIMELINE | {
        "data.path": str(write_csv(tmp_path / "shown.csv", shown)),
        "data.behaviour_path": str(write_csv(tmp_path / "viewed.csv", viewed)),
        "data.features.context": "device",
        "train.refit": True,
        "train.learn_every": 300.0,
    }
    train_and_evaluate(load_config("log.py:timeline", options), tmp_path / "run")
    flags = (f"--workdir={tmp_path / 'run'}", f"--served={tmp_path / 'served'}", "--kills=1")
    # Among so few requests, one pair that changes places moves the AUC by about 0.01.
    output = run_command("experiments.checks.service_replay", *flags, "--tolerance=0.02")
    assert re.search(r"Sent 26 requests .* with [1-9] rounds.\nKills: 1\.", output)
