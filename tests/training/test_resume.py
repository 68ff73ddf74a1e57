"""Runs that are killed, told to stop, out of disk or damaged all end like one never stopped."""

import os
import resource
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from bst_jax import UserError, train_and_evaluate
from bst_jax.core.files import first_damaged, read_json, write_digests
from bst_jax.training import checkpoints, devices, loop
from bst_jax.training.signals import Interrupted
from bst_jax.training.trainer import Trainer
from tests.commands import finish, start
from tests.helpers import log_config, random_events, scores_in, write_csv

OPTIONS = {"train.num_epochs": 3, "train.patience": 0, "train.steps_per_dispatch": 3}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    config = log_config(write_csv(folder / "log.csv", random_events(labels=False)), OPTIONS)
    train_and_evaluate(config, folder / "run")
    return config, scores_in(folder / "run")


def shorter(config, steps):
    options = {"train.max_steps": steps, "train.checkpoint_every_steps": 7}
    return log_config(config.data.path, OPTIONS | options)


def test_sigkill_at_random_moments():
    """Without the tests' flags for XLA, each program gets the effort that it gets for users."""
    output = finish(start("experiments.checks.kill_and_resume", "--kills=2", XLA_FLAGS=""))
    assert "2 of 2 kills gave identical scores" in output
    assert "from step 0 " not in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(whole, tmp_path, monkeypatch, number):
    train, handler = Trainer.train, signal.getsignal(number)

    def signalled(self, state, *rest):
        if state.step[0] == 13:
            os.kill(os.getpid(), number)
        return train(self, state, *rest)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Trainer, "train", signalled)
        train_and_evaluate(whole[0], tmp_path)
    assert signal.getsignal(number) == handler
    assert 13 < train_and_evaluate(whole[0], tmp_path)["resumed_from_step"] <= 22
    assert (scores_in(tmp_path) == whole[1]).all()


def test_checkpoints_go_by_time_and_two_are_kept(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "MIN_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "WORK_PER_SAVE", 0)
    config = log_config(whole[0].data.path, OPTIONS | {"train.max_steps": 16})
    train_and_evaluate(config, tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["10", "16"]


@pytest.mark.parametrize("damage", ["a flipped bit", "a missing file"])
def test_a_damaged_checkpoint_falls_back(whole, tmp_path, caplog, damage):
    train_and_evaluate(shorter(whole[0], 14), tmp_path)
    newest = tmp_path / "checkpoints" / "14"
    largest = max(
        read_json(newest / "digests.json"), key=lambda name: (newest / name).stat().st_size
    )
    content = bytearray((newest / largest).read_bytes())
    content[len(content) // 2] ^= 1
    (newest / largest).write_bytes(content)
    if damage == "a missing file":
        (newest / largest).unlink()
    assert train_and_evaluate(whole[0], tmp_path)["resumed_from_step"] == 7
    assert "checkpoints/14 is damaged" in caplog.text
    assert (scores_in(tmp_path) == whole[1]).all()


def test_digests_that_are_written_again_describe_the_files_as_they_are(tmp_path):
    for content in ("first", "second"):
        (tmp_path / "weights").write_text(content)
        write_digests(tmp_path)
        assert first_damaged(tmp_path) is None
        assert list(read_json(tmp_path / "digests.json")) == ["weights"]


@contextmanager
def no_room():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


SIGNALLED_QUERY = """
import os, signal, threading
from bst_jax.settings import DataSettings
from bst_jax.cli import run_command
from bst_jax.data.reading.reader import reading

def main(_):
    with reading(DataSettings(), "a log") as reader:
        reader.db.execute("SELECT hash(1)").fetchall()  # Past DuckDB's lazy imports.
        threading.Timer(0.5, os.kill, (os.getpid(), int(os.environ["SIGNAL"]))).start()
        for _ in range(1000):
            reader.db.execute("SELECT max(hash(range)) FROM range(30_000_000)").fetchall()

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
run_command(main)
"""


def test_a_signal_during_a_query_ends_with_its_own_status(tmp_path):
    (tmp_path / "signalled.py").write_text(SIGNALLED_QUERY)
    for number in (signal.SIGINT, signal.SIGTERM):
        process = start("signalled", cwd=tmp_path, SIGNAL=str(number.value))
        assert "Traceback" not in finish(process, 128 + number)


def test_a_failed_write_leaves_the_last_checkpoint_whole(whole, tmp_path, monkeypatch):
    train_and_evaluate(shorter(whole[0], 7), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Free some disk space"):
        patch.setattr(checkpoints, "save", no_room()(checkpoints.save))
        train_and_evaluate(whole[0], tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["7"]
    assert train_and_evaluate(whole[0], tmp_path)["resumed_from_step"] == 7
    assert (scores_in(tmp_path) == whole[1]).all()


def test_nothing_writes_on_after_a_failed_save(tmp_path):
    arrays = {f"array_{i}": np.arange(2000.0) for i in range(60)}  # Enough to outlast the error.
    split = dict.fromkeys(arrays, False)
    stacked = devices.stack(lambda tree: tree, split, arrays)
    checkpoints.save(tmp_path / "1", stacked, split)
    before = set(threading.enumerate())
    with pytest.raises(UserError, match="File too large"), no_room():
        checkpoints.save(tmp_path / "2", stacked, split)
    for thread in set(threading.enumerate()) - before:
        threading.Thread.join(thread, timeout=5)  # Orbax's own join would raise the thread's error.
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
