"""The replay within a run: against a loaded model, after a stop, and on several devices."""

import os
import re
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import load_run, train_and_evaluate
from bst_jax.core.files import read_json
from bst_jax.learning import learner, split_replays
from bst_jax.training.compilation import reusing_steps
from bst_jax.training.devices import AXIS
from bst_jax.training.signals import Interrupted
from tests.commands import finish, start
from tests.helpers import assert_trees_close, assert_trees_equal
from tests.learning.logs import CASES, CUT, END, OPTIONS, PERIOD, START, STARTS, key, weights

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")

VALID, TEST = (int(OPTIONS[f"data.split.{name}_start"]) for name in ("valid", "test"))
TIMELINE = CASES["timeline"]
REFIT = {"train.refit": True, "train.large_table_rows": 20, "model.dropout_rate": 0.0}
# This model also ranks the catalogue, so validation is replayed once more after the trials.
RANKING = CASES["unlabelled"]
CHECKPOINTS = {"train.refit": True, "train.checkpoint_every_steps": 2}


def train(folder, overrides, case=TIMELINE):
    return train_and_evaluate(case.config(overrides), folder, **case.between(START, STARTS[2]))


def replay_scores(folder):
    files = sorted(folder.glob("*predictions.parquet"))
    return np.concatenate([pq.read_table(file)["replay_score"] for file in files])


@pytest.fixture(scope="module")
def refit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refit")
    train(folder, REFIT)
    return folder


def test_a_runs_replay_equals_observing_scoring_and_learning(refit, tmp_path):
    metrics = train(tmp_path, REFIT | {"train.refit": False})
    assert "refit" not in metrics
    np.testing.assert_array_equal(replay_scores(tmp_path), replay_scores(refit))

    starts = sorted({VALID, TEST, *range(CUT - 2 * PERIOD, STARTS[2], PERIOD)})
    scores = TIMELINE.learn_by_period(load_run(tmp_path), starts, STARTS[2])
    rows = pq.read_table(tmp_path / "predictions.parquet")
    rows = rows.set_column(
        rows.column_names.index("timestamp"), "timestamp", [seconds(rows["timestamp"])]
    ).to_pylist()
    assert len(rows) == len(TIMELINE.examples(TEST, STARTS[2]))
    expected = [row["replay_score"] for row in rows]
    np.testing.assert_allclose([scores[key(row)] for row in rows], expected, atol=1e-5)


def seconds(times):
    return times.to_numpy().astype("datetime64[s]").astype(np.int64)


def test_a_refit_has_learned_all_its_rows_and_goes_on(refit):
    model = load_run(refit)
    TIMELINE.observe(model, VALID, STARTS[2])
    assert model.learn() == 0
    TIMELINE.observe(model, STARTS[2], END)
    assert model.learn() == len(TIMELINE.examples(STARTS[2], END - TIMELINE.wait - 12))
    assert np.isfinite(model.score(TIMELINE.examples())).all()


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unstopped")
    train(folder, CHECKPOINTS, RANKING)
    return folder


class Killed(BaseException):
    pass


def stop_by_signal():
    os.kill(os.getpid(), signal.SIGTERM)


def kill():
    raise Killed


@pytest.mark.parametrize(("stop", "error"), [(stop_by_signal, Interrupted), (kill, Killed)])
def test_a_replay_resumes_exactly_from_every_stage(unstopped, tmp_path, monkeypatch, stop, error):
    replay = split_replays.replay
    rounds = []  # the stage and the start of each period that was measured

    def replay_until_stop(family, model, periods, measure, folder):
        def measure_or_stop(model, period):
            rounds.append((folder.name, period.start))
            if (
                stage
                and re.fullmatch(stage, folder.name)
                and period is periods[-1 - (stop != kill)]
            ):
                stop()
            return measure(model, period)

        return replay(family, model, periods, measure_or_stop, folder)

    monkeypatch.setattr(split_replays, "replay", replay_until_stop)
    for stage in ("valid-rate-1.*", "valid", "test"):
        with pytest.raises(error):
            train(tmp_path, CHECKPOINTS, RANKING)
        assert re.fullmatch(stage, rounds[-1][0])
    stage, rounds[:] = None, []
    metrics = train(tmp_path, CHECKPOINTS, RANKING)
    assert 1 <= len(rounds) <= 3 and metrics["refit"]["resumed_from_step"] > 0

    expected = read_json(unstopped / "metrics.json")
    for entry in ("valid", "test", "learning"):
        assert read_json(tmp_path / "metrics.json")[entry] == expected[entry]
    np.testing.assert_array_equal(replay_scores(tmp_path), replay_scores(unstopped))
    models = [load_run(folder) for folder in (tmp_path, unstopped)]
    assert_trees_equal(*map(weights, models))
    for model in models:  # The optimizers' state is the same too.
        RANKING.observe(model, STARTS[2], END)
        model.learn()
    assert_trees_equal(*map(weights, models))


def test_four_devices_learn_like_one_and_gather_no_table(refit, tmp_path):
    finish(start("tests.learning.test_runs", tmp_path, JAX_NUM_CPU_DEVICES="4"))
    np.testing.assert_allclose(replay_scores(tmp_path / "four"), replay_scores(refit), atol=1e-4)

    models = [load_run(tmp_path / "four"), load_run(refit)]
    for model in models:
        TIMELINE.observe(model, STARTS[2], END)
        model.learn()
    rows = TIMELINE.examples()
    for other in (models[0], load_run(tmp_path / "learned on four")):
        assert_trees_close(other.score(rows), models[1].score(rows), atol=1e-4)


def on_four_devices(folder):
    take_steps = learner.Learner._take_steps
    programs = []

    def checked_steps(self, batches):
        state = self._state
        table = next(table for table in state.steps.model.tables.all if table.name == "item")
        for array in jax.tree.leaves([state.current.tables["item"], state.good.tables["item"]]):
            if array.ndim > 1:
                assert array.addressable_shards[0].data.shape[1] == -(-table.rows // 4)
        if not programs:
            size = learner.StepSize(*np.ones((3, 4), np.float32))
            step = jax.pmap(state.steps._learn, AXIS)
            lowered = step.lower(state.current, *self._inputs(batches, 0), size)
            programs.append(lowered.as_text())
            shard = -(-table.rows // 4)
            assert f"{shard}x{table.width}xf32" in programs[0]
            for whole in (table.rows, 4 * shard):
                assert f"{whole}x{table.width}xf32" not in programs[0]
        return take_steps(self, batches)

    learner.Learner._take_steps = checked_steps
    train(folder / "four", REFIT)
    model = load_run(folder / "four")
    TIMELINE.observe(model, STARTS[2], END)
    model.learn()
    model.save(folder / "learned on four")
    assert programs


if __name__ == "__main__":
    with reusing_steps():
        on_four_devices(Path(sys.argv[1]))
