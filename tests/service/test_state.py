"""A state's folder belongs to one service, holds nothing else, and keeps its format."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from bst_jax.core.errors import UserError
from bst_jax.core.files import read_json, write_json
from bst_jax.service.live import LiveModel
from bst_jax.service.state import FORMAT_VERSION, StateFolder
from tests.helpers import stamps
from tests.service.states import (
    CALLS,
    assert_same,
    journal_of,
    plain_model,
    send,
)

pytestmark = pytest.mark.usefixtures("no_warm_up_and_no_timed_snapshots")


@pytest.fixture(scope="module")
def run(first_run):
    return first_run


@pytest.fixture(scope="module")
def used_state(run, tmp_path_factory):
    state = tmp_path_factory.mktemp("states") / "state"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bst_jax.service.live._warm_up", lambda revision: None)
        with LiveModel(run, state, learn_every=0) as service:
            send(service, CALLS[:5])
    return state


@pytest.fixture
def state(used_state, tmp_path):
    return shutil.copytree(used_state, tmp_path / "state")


def test_a_state_is_private_and_has_one_service_but_any_readers(run, used_state):
    assert stat.S_IMODE(used_state.stat().st_mode) == 0o700
    with ThreadPoolExecutor(1) as pool:
        service = pool.submit(LiveModel, run, used_state, 0).result()
    with pytest.raises(UserError, match="Another service is using"):
        LiveModel(run, used_state)
    folder = StateFolder.existing(used_state)
    assert [{"events": call.events} for call in journal_of(folder.path).calls()] == CALLS[:5]
    assert_same(plain_model(folder.snapshot()), service.model)
    service.close()
    service.close()
    with folder.claim():  # Another thread than its taker has released the lock.
        pass


def test_a_folder_of_something_else_is_left_as_it_is(run, state, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()
    (tmp_path / "link").symlink_to(run)
    snapshot = StateFolder.existing(state).snapshot()
    before = stamps(tmp_path) | stamps(run)
    for workdir, folder, cause in [
        (run, tmp_path / "notes", r"other files, such as mine\.txt"),
        (run, tmp_path / "notes/mine.txt", "is a file"),
        (run, run, "lies in the run"),
        (run, tmp_path / "link/state", "lies in the run"),
        (snapshot, state, "lies in the state"),
        (tmp_path / "typo", tmp_path / "new", "not a run's folder"),
    ]:
        with pytest.raises(UserError, match=cause):
            LiveModel(workdir, folder)
    with pytest.raises(UserError, match="not a service's state"):
        StateFolder.existing(tmp_path / "notes")
    assert stamps(tmp_path) | stamps(run) == before


@pytest.mark.parametrize(
    "option", [{"learn_every": -1}, {"learn_every": float("nan")}, {"max_events": 0}]
)
def test_an_absurd_option_is_refused(run, tmp_path, option):
    with pytest.raises(UserError, match=f"--{next(iter(option))} is"):
        LiveModel(run, tmp_path / "state", **option)


@pytest.mark.parametrize(
    ("stamp", "cause"), [({"format_version": FORMAT_VERSION + 1}, "Upgrade"), ([], "damaged")]
)
def test_an_unknown_format_is_refused(run, state, stamp, cause):
    write_json(state / "state.json", stamp)
    with pytest.raises(UserError, match=cause):
        LiveModel(run, state)
    with pytest.raises(UserError, match=cause):
        StateFolder.existing(state)


def test_a_state_without_its_journal_keeps_its_snapshot(run, state):
    snapshot = StateFolder.existing(state).snapshot()
    (state / "journal.sqlite").unlink()
    with pytest.raises(UserError, match=r"journal\.sqlite is missing"):
        LiveModel(run, state)
    assert snapshot.exists()


def test_a_damaged_snapshot_is_rebuilt_from_the_journal_once_it_is_deleted(run, state):
    snapshot = StateFolder.existing(state).snapshot()
    (snapshot / "store/time.npy").unlink()
    with pytest.raises(UserError, match=f"If you delete {snapshot}"):
        LiveModel(run, state, learn_every=0)
    shutil.rmtree(snapshot)
    with LiveModel(run, state, learn_every=0) as service:
        assert_same(service.model, plain_model(run, CALLS[:5], learns=False))


def test_a_state_of_version_1_goes_on_where_it_was_killed(stored, tmp_path):
    """Its service took 20 calls, forgot u20, and took 20 more, with a round among them."""
    folder = shutil.copytree(stored / "state_v1", tmp_path / "stored")
    journal = journal_of(folder / "state")
    with LiveModel(folder / "run", folder / "state") as service:
        assert asdict(service.status()) == read_json(folder / "status.json")
        assert journal.forgotten_among(["u19", "u20"]) == ["u20"]
        service.observe(**CALLS[40])
    assert [{"events": call.events} for call in journal.calls(after=20)] == CALLS[20:41]
