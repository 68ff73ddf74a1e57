"""Changing runs and forgetting users lose no other event, and are done whole or not at all."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bst_jax.core.errors import UserError
from bst_jax.service.journal import Journal
from bst_jax.service.live import LiveModel
from bst_jax.service.state import StateFolder
from bst_jax.serving.trained import TrainedModel
from tests.helpers import untrained_run
from tests.learning.logs import CASES, CUT, PERIOD, START
from tests.service.states import (
    CALLS,
    CASE,
    after,
    assert_alike,
    assert_same,
    files_with,
    journal_of,
    killed_copy,
    paused_after,
    plain_model,
    send,
)

pytestmark = pytest.mark.usefixtures("no_warm_up_and_no_timed_snapshots")

SECRET = "someone.private"


@pytest.fixture(scope="module")
def run(first_run):
    return first_run


def renamed(rows):
    """The rows, with an id for one user that no file holds by chance."""
    return [row | {"user_id": SECRET} if row["user_id"] == "u20" else row for row in rows]


SECRET_CALLS = [{"events": renamed(call["events"])} for call in CALLS]


@pytest.fixture(scope="module")
def secret_runs(tmp_path_factory):
    """Two runs that have that user's events, and a side table with a user who has none."""
    folder = tmp_path_factory.mktemp("runs")
    users = [{"user_id": user, "age": 30} for user in (SECRET, "never.seen", "u21")]
    config = CASE.config({"data.features.user": "age"})
    for name, stop in (("first", CUT), ("newer", CUT + PERIOD)):
        tables = {key: renamed(rows) for key, rows in CASE.between(START, stop).items()}
        untrained_run(config, folder / name, **tables, users=users)
    return folder / "first", folder / "newer"


def point(link, folder):
    link.unlink(missing_ok=True)
    link.symlink_to(folder)
    return link


def rolled_out(run, calls):
    model = plain_model(run, calls, learns=False)
    model.learn()
    return model


def test_it_rolls_to_a_new_run_and_back_while_calls_go_on(secret_runs, tmp_path):
    run, newer = secret_runs
    link, state = point(tmp_path / "current", run), tmp_path / "state"
    with LiveModel(link, state) as service, ThreadPoolExecutor(1) as pool:
        first_id = service.status().run
        send(service, SECRET_CALLS[:35])
        for folder, start in ((newer, 35), (run, 45)):
            before, old_id = service.model, service.status().run
            earlier, meanwhile = SECRET_CALLS[:start], SECRET_CALLS[start : start + 10]
            point(link, folder)
            with paused_after(StateFolder, "write_snapshot") as wait_for_rollout:
                rollout = pool.submit(service.reload)
                wait_for_rollout()
                send(service, meanwhile)
                served = service.model
                assert_same(served, after(before, meanwhile))
            rollout.result()
            assert service.status().run != old_id
            assert service.model.event_count == served.event_count
            assert_alike(service.model, after(rolled_out(folder, earlier), meanwhile))
        assert service.status().run == first_id

        model = service.model
        point(link, shutil.copytree(run, tmp_path / "copy"))
        service.reload()
        assert service.model is model
    with LiveModel(newer, state) as service:
        assert service.status().run == old_id
        assert service.model.event_count == model.event_count
    assert len(list((state / "snapshots").iterdir())) == 1


def test_a_rollout_reads_each_call_as_it_was_read_when_it_came(run, tmp_path):
    row = CALLS[1]["events"][0]
    times = ["2023-11-14 23:30:00", "14 Nov 2023 23:31:00", CUT + 7, (CUT + 8) * 1000]
    with LiveModel(run, tmp_path / "state", learn_every=0) as service:
        for number, time in enumerate(times):
            service.observe([row | {"request_id": f"new{number}", "timestamp": time}])
        expected = service.model.events(row["user_id"])
    shutil.rmtree(tmp_path / "state/snapshots")
    with LiveModel(run, tmp_path / "state", learn_every=0) as service:
        assert service.model.events(row["user_id"]) == expected


def test_a_new_run_gets_each_event_as_the_earlier_one_did(secret_runs, tmp_path):
    first, newer = secret_runs
    event = {"user_id": "newcomer", "item_id": "i30", "timestamp": CUT + 2 * PERIOD, "label": 0}
    rows = [
        event | {"event_id": 1},
        event | {"event_id": 2, "item_id": "i31", "position": 3},
        event | {"event_id": 2, "item_id": "a retry with the first call's columns"},
        event | {"event_id": "null", "item_id": "i32"},
        event | {"event_id": "null", "item_id": "i33"},
    ]
    link, state = point(tmp_path / "current", first), tmp_path / "state"
    with LiveModel(link, state, learn_every=0) as service:
        service.observe(rows[:1])
        service.observe(rows[1:2])
        service.observe([rows[2], event | {"event_id": 3, "item_id": "i34"}])
        service.observe(rows[3:])
        service.observe(rows[:1])
        assert journal_of(state).last_call() == 4  # The last call has brought nothing.
        events = service.model.events("newcomer")
        assert events.num_rows == 5
        point(link, newer)
        service.reload()
        assert service.model.events("newcomer") == events


def test_a_run_that_cannot_take_over_leaves_the_old_one(run, tmp_path):
    damaged = shutil.copytree(run, tmp_path / "damaged")
    (damaged / "store/digests.json").write_text("{")
    without_behaviour = CASES["bst"].write_run(tmp_path / "other")
    causes = {
        tmp_path / "missing": "no run.json",
        damaged: "damaged",
        without_behaviour: "refuses events of the journal",
    }
    link, state = point(tmp_path / "current", run), tmp_path / "state"
    with LiveModel(link, state, learn_every=0) as service:
        send(service, CALLS[:10])
        model = service.model
        for folder, cause in causes.items():
            point(link, folder)
            with pytest.raises(UserError, match=cause):
                service.reload()
            assert service.model is model
            assert cause in service.status().error
        point(link, run)
        service.reload()
        assert service.status().error is None
    with LiveModel(without_behaviour, state, learn_every=0) as service:
        assert_same(service.model, model)
        assert "refuses events" in service.status().error


def test_a_forgotten_user_leaves_all_files_and_every_later_run(secret_runs, tmp_path):
    first, newer = secret_runs
    link, state = point(tmp_path / "current", first), tmp_path / "state"
    with LiveModel(link, state) as service:
        send(service, SECRET_CALLS[:35])
        expected = service.model.copy()
        for user in (SECRET, "never.seen"):
            assert files_with(user, state)
            service.forget(f" {user} ")
            assert not files_with(user, state)
            expected.forget(user)
        assert_same(service.model, expected)
        assert not len(service.model.events(SECRET))
        with pytest.raises(UserError, match="not a user's id"):
            service.forget("")

        point(link, newer)
        service.reload()
        assert not files_with(SECRET, state) + files_with("never.seen", state)
        assert service.model.event_count == expected.event_count
        service.observe([CALLS[35]["events"][0] | {"user_id": SECRET}])
    with LiveModel(first, state) as service:
        assert len(service.model.events(SECRET)) == 1
        assert service.model.event_count == expected.event_count + 1


def test_forgetting_waits_for_a_round_and_holds_up_no_call(secret_runs, tmp_path):
    state = tmp_path / "state"
    with LiveModel(secret_runs[0], state) as service, ThreadPoolExecutor(1) as pool:
        send(service, SECRET_CALLS[:31])
        expected = after(service.model, SECRET_CALLS[31:32])
        with paused_after(StateFolder, "write_snapshot") as wait_for_snapshot:
            with paused_after(TrainedModel, "learn") as wait_for_round:
                service.observe(**SECRET_CALLS[31])
                wait_for_round()
                forgetting = pool.submit(service.forget, SECRET)
            wait_for_snapshot()
            send(service, CALLS[32:40])
        forgetting.result()
        expected.forget(SECRET)
        assert_same(service.model, after(expected, CALLS[32:40]))
        assert not files_with(SECRET, state)


@pytest.mark.parametrize("change", ["forget", "reload", "_save"])
def test_a_kill_at_any_step_leaves_the_model_from_before_or_after(secret_runs, tmp_path, change):
    first, newer = secret_runs
    link, state = point(tmp_path / "current", first), tmp_path / "state"
    copies = []

    def copy_after(patch, owner, method):
        original = getattr(owner, method)

        def step(*arguments):
            result = original(*arguments)
            copies.append(killed_copy(state, method))
            return result

        patch.setattr(owner, method, step)

    with LiveModel(link, state) as service, pytest.MonkeyPatch.context() as patch:
        send(service, SECRET_CALLS[:40])
        before = service.model
        copy_after(patch, StateFolder, "write_snapshot")
        copy_after(patch, Journal, "set_snapshot")
        copy_after(patch, StateFolder, "delete_other_snapshots")
        point(link, newer)
        getattr(service, change)(*[SECRET] * (change == "forget"))
        changed = service.model

    # The first copy gets a snapshot that is cut short. No run is given, so the state alone decides.
    [unnamed] = set((copies[0] / "snapshots").iterdir()) - {StateFolder(copies[0]).snapshot()}
    (unnamed / "metrics.json").unlink()
    for copy, expected in zip(copies, [before, changed, changed], strict=True):
        with LiveModel(tmp_path / "missing", copy) as service:
            assert_same(service.model, expected)
            assert len(list((copy / "snapshots").iterdir())) == 1
            assert bool(files_with(SECRET, copy)) == (change != "forget" or expected is before)


def test_a_rows_user_is_found_under_each_name_that_the_model_reads(tmp_path):
    names = {"events": "Shopper ID", "behaviour": "visitor", "clicks": "clicker"}
    options = {"data.columns.user": names["events"]}
    options |= {f"data.{log}.user": names[log] for log in ("behaviour", "clicks")}
    case = CASES["late_clicks"].with_tables(behaviour=CASE.tables["behaviour"])

    def with_name(row, name, user=None):
        return {name: user or row["user_id"]} | {k: v for k, v in row.items() if k != "user_id"}

    tables = {
        log: [with_name(row, names[log]) for row in rows]
        for log, rows in case.between(START, CUT).items()
    }
    untrained_run(case.config(options), tmp_path / "run", **tables)
    later = {log: rows[0] for log, rows in case.between(CUT, np.inf).items()}
    shown = later["events"] | {"label": 0}
    with LiveModel(tmp_path / "run", tmp_path / "state", learn_every=0) as service:
        service.observe([with_name(shown, "shopper_id", 7654321)])
        service.observe([with_name(shown, "user_id", "7654321.0")])
        service.observe([with_name(later["behaviour"], "visitor", 7654321.0)])
        service.observe(clicks=[with_name(later["clicks"], "clicker", " 7654321")])
        service.observe([with_name(shown, "Shopper ID", "u21") | {"user_id": 7654321}])
        service.forget("7654321")
    assert [call.number for call in journal_of(tmp_path / "state").calls()] == [5]
