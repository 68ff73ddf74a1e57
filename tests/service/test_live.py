"""A live model is the plain model of the same calls, whatever happens to its process or disk."""

import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from bst_jax import load_config
from bst_jax.core.errors import UserError
from bst_jax.service import chores, live, warm_up
from bst_jax.service.live import Listener, LiveModel, StateError
from bst_jax.service.state import StateFolder
from bst_jax.serving.trained import TrainedModel
from bst_jax.training.compilation import CompileTimer
from tests.helpers import ROOT, TINY, ready_made_folder, stamps, untrained_run
from tests.learning.logs import CASES, CUT, END, PERIOD
from tests.service.states import (
    CALLS,
    ITEMS,
    after,
    assert_same,
    calls_of,
    full_disk,
    journal_of,
    killed_copy,
    paused_after,
    plain_model,
    scores,
    send,
    settle,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("no_warm_up_and_no_timed_snapshots")

WARM_UPS = dict(vars(warm_up))


class Notes(Listener):
    def __init__(self):
        self.rounds, self.failures, self.inputs, self.setbacks = [], [], [], []

    def report_input(self, warnings):
        self.inputs.append(warnings)

    def round_ended(self, examples, seconds):
        self.rounds.append(examples)

    def setback(self, message):
        self.setbacks.append(message)

    def failed(self, task, error):
        self.failures.append(task)


@pytest.fixture(scope="module")
def run(first_run):
    return first_run


@pytest.fixture
def warming_up(monkeypatch):
    for name, function in WARM_UPS.items():
        monkeypatch.setattr(warm_up, name, function)


@pytest.fixture(scope="module")
def never_stopped(run):
    return plain_model(run, CALLS)


def test_it_learns_at_the_runs_pace_and_restarts_as_if_it_had_not_stopped(
    run, never_stopped, tmp_path
):
    own_run = shutil.copytree(run, tmp_path / "run")
    before, notes = stamps(own_run), Notes()
    with LiveModel(own_run, tmp_path / "state", listener=notes) as service:
        first = service.status()
        send(service, CALLS[:70])
        status = service.status()
        killed = killed_copy(tmp_path / "state")
    assert stamps(own_run) == before
    assert (first.learn_every, first.rounds, first.max_events) == (PERIOD, 0, 5_000_000)
    assert status.rounds == len(notes.rounds) == 2
    assert first.learned_until < CUT < status.learned_until < status.present
    assert status.weights_changed_at > first.weights_changed_at

    # A clean stop leaves nothing to repeat, and a kill leaves all.
    assert journal_of(tmp_path / "state").snapshot().call == 70
    assert journal_of(killed).snapshot().call == 0
    for state in (tmp_path / "state", killed):
        with LiveModel(run, state) as service:
            assert service.status() == status
            send(service, CALLS[70:])
            assert_same(service.model, never_stopped)
    np.testing.assert_array_equal(scores(service.model), scores(never_stopped))


def test_a_process_that_is_killed_loses_nothing(run, never_stopped, tmp_path):
    rng = np.random.default_rng(0)
    state = tmp_path / "state"
    command = [sys.executable, "-m", "tests.service.states", run, state]
    for kill_after in (25, 85):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
            acknowledged = next(n for n in map(int, process.stdout) if n >= kill_after)
            with pytest.raises(UserError, match="Another service is using"):
                LiveModel(run, state)
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
            acknowledged = max([acknowledged, *map(int, process.stdout)])
        assert journal_of(state).last_call() - acknowledged in (0, 1)
    with LiveModel(run, state) as service:
        send(service, CALLS[journal_of(state).last_call() :])
        assert_same(service.model, never_stopped)


def test_calls_go_on_during_a_round_and_each_model_is_whole(run, tmp_path):
    plain = plain_model(run, CALLS[:31])
    with LiveModel(run, tmp_path / "state") as service:
        send(service, CALLS[:31])
        with paused_after(TrainedModel, "learn") as wait_for_round:
            service.observe(**CALLS[31])
            assert service.status().is_learning
            wait_for_round()
            for call in CALLS[32:50]:
                service.observe(**call)
            during_round = service.model
            assert service.status().is_learning
            before_swap = killed_copy(tmp_path / "state", "before")
        settle(service)
        learned = after(plain, CALLS[31:50])
        assert_same(service.model, learned)
        after_swap = killed_copy(tmp_path / "state", "after")

    unlearned = after(plain, CALLS[31:50], learns=False)
    assert_same(during_round, unlearned)
    assert service.status().rounds == 1
    with LiveModel(run, after_swap) as service:
        assert_same(service.model, learned)
    with LiveModel(run, before_swap) as service:
        settle(service)  # The round that was cut short is still due.
        unlearned.learn()
        assert_same(service.model, unlearned)


def test_a_round_is_also_due_by_the_clock(run, tmp_path):
    with LiveModel(run, tmp_path / "state") as service:
        send(service, CALLS[:20])
        assert service.status().rounds == 0
        service._last_round_time -= PERIOD
        wait_until(lambda: service.status().rounds == 1)
        service._last_round_time -= 2 * PERIOD
        assert not service.status().is_learning  # Nothing has been observed since.


def test_the_optimizer_outlasts_the_runs_files_and_a_pause_in_learning(run, tmp_path, monkeypatch):
    plain = plain_model(run, CALLS[:40])
    plain.save(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "run")
    monkeypatch.setattr(live, "MAX_RESTART_SECONDS", 0)
    state = tmp_path / "state"
    with LiveModel(tmp_path / "run", state, learn_every=0) as service:
        for path in (tmp_path / "run").rglob("*.*"):
            if path.is_file():
                path.write_bytes(bytes(path.stat().st_size))
        killed = killed_copy(state)
        for number, calls in ((55, CALLS[40:55]), (70, CALLS[55:70])):
            send(service, calls)
            wait_until(lambda n=number: journal_of(state).snapshot().call == n - 40)
        assert service.status().rounds == 0
    assert len(list((state / "snapshots").iterdir())) == 1
    assert_same(plain_model(StateFolder(killed).snapshot()), plain)
    plain = after(plain, CALLS[40:70], learns=False)
    plain.learn()
    with LiveModel(tmp_path / "moved", state) as service:
        settle(service)
        assert_same(service.model, plain)


@pytest.mark.parametrize(
    "fault", [{"item_id": None}, {"timestamp": "soon"}, {"timestamp": 4e9}, {"label": object()}]
)
def test_a_faulty_row_changes_nothing(run, tmp_path, fault):
    good, other, *_ = CALLS[1]["events"]
    with LiveModel(run, tmp_path / "state", learn_every=0) as service:
        model = service.model
        with pytest.raises(UserError):
            service.observe([good, other | fault])
        service.observe([], [])
        assert service.model is model
    assert journal_of(tmp_path / "state").last_call() == 0
    with pytest.raises(StateError):
        service.observe([good])


def test_a_full_disk_refuses_events_and_all_goes_on_once_there_is_room(
    run, never_stopped, tmp_path, monkeypatch
):
    monkeypatch.setattr(chores, "RETRY_SECONDS", 0.05)
    state, notes = tmp_path / "state", Notes()
    with LiveModel(run, state, listener=notes) as service:
        send(service, CALLS[:31])
        with paused_after(TrainedModel, "learn") as wait_for_round:
            service.observe(**CALLS[31])
            wait_for_round()
            model, expected = service.model, scores(service.model)
            disk = full_disk(2000)
            disk.__enter__()
        try:
            monkeypatch.setattr(live, "MAX_RESTART_SECONDS", 0)
            wait_until(lambda: {"round", "snapshot"} <= set(notes.failures))
            with pytest.raises(StateError):
                service.observe(**CALLS[33])
            with pytest.raises(StateError):
                service.forget("u20")
            assert service.model is model
            np.testing.assert_array_equal(scores(service.model), expected)
            assert service.status().is_learning
            assert "could not be written" in service.status().error
        finally:
            disk.__exit__(None, None, None)
        wait_until(lambda: service.status().error is None)
        monkeypatch.setattr(live, "MAX_RESTART_SECONDS", np.inf)
        send(service, CALLS[32:])
        assert_same(service.model, never_stopped)
    assert len(list((state / "snapshots").iterdir())) == 1


def test_events_and_the_journal_stay_bounded(run, tmp_path):
    state = tmp_path / "state"
    with LiveModel(run, state, max_events=150) as service:
        for start in range(0, len(CALLS), 10):
            send(service, CALLS[start : start + 10])
            wait_until(lambda: service.status().events <= 160)  # Ties may stay.
        with service._slow_change():
            killed, model = killed_copy(state), service.model
        assert service.status().rounds == 4
        assert service.status().error is None
    kept = [{"events": call.events} for call in journal_of(state).calls()]
    assert kept == CALLS[-len(kept) :]
    assert 150 <= sum(len(call["events"]) for call in kept) < 160
    with LiveModel(run, killed, max_events=150) as service:
        assert_same(service.model, model)


def test_no_request_compiles_after_the_start_or_after_the_tables_have_grown(
    run, tmp_path, warming_up
):
    def compiles(model):
        with CompileTimer() as timer:
            model.rank(ITEMS, user="u20")
            for count in (600, 2000):
                model.rank(range(count), user="new")
            model.recommend(["u20"])
        return timer.seconds > 0

    notes = Notes()
    with LiveModel(run, tmp_path / "state", listener=notes) as service:
        assert not notes.inputs
        assert not compiles(service.model)
        assert len(notes.inputs) == 4
        assert_same(service.model, plain_model(run))
        for calls in (CALLS[:35], CALLS[35:65]):
            send(service, calls)
            assert not compiles(service.model)


@pytest.mark.parametrize("name", ["late_clicks", "two_stages"])
def test_other_kinds_of_model_warm_up_and_restart_too(name, tmp_path, monkeypatch):
    case = CASES[name]
    run, calls = case.write_run(tmp_path / "run"), calls_of(case, stop=CUT + PERIOD + 30)
    with LiveModel(run, tmp_path / "state") as service:
        learned = []
        with monkeypatch.context() as patch:
            patch.setattr(TrainedModel, "learn", lambda model: learned.append(model))
            WARM_UPS["compile_learning"](service.model, learns=True)
        assert learned[0].event_count > service.model.event_count
        send(service, calls)
        assert service.status().rounds
        killed, model = killed_copy(tmp_path / "state"), service.model
    with LiveModel(run, killed) as service:
        assert_same(service.model, model)


def test_a_run_with_ready_made_histories_ranks_and_refuses_events(tmp_path, warming_up):
    ready_made_folder(tmp_path)
    config = load_config("bars.py:best", TINY | {"data.path": str(tmp_path)})
    untrained_run(config, tmp_path / "run")
    with LiveModel(tmp_path / "run", tmp_path / "state") as service:
        assert service.status().learn_every == 0
        history = {"item_history": "4^5", "cate_history": "0^1"}
        with CompileTimer() as timer:
            assert len(service.model.rank([1, 2], user=3, context=history)) == 2
        assert not timer.seconds
        with pytest.raises(UserError, match="ready-made"):
            service.observe([{"user_id": 3, "item_id": 1, "timestamp": END, "label": 1}])
