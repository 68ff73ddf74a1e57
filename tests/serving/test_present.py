"""An event that is dated far ahead changes nobody else's scores, and today's events do."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, load_config, load_run
from bst_jax.core.batch import ITEM_COUNTS
from bst_jax.serving import present
from bst_jax.serving.request import open_request
from bst_jax.serving.saved import open_run
from tests.helpers import START, TIMELINE, impressions, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
SHOWN, _ = impressions()
END = SHOWN[-1]["timestamp"]
DAY = 86_400
TODAY = START + 200 * DAY
ITEMS = [f"i{number}" for number in range(38, 48)]
OPTIONS = TIMELINE | {"model.small_table_scale": 1.0, "data.columns.category": ""}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("present") / "run"
    untrained_run(load_config("log.py:timeline", OPTIONS), folder, events=SHOWN)
    return folder


@pytest.fixture(autouse=True)
def months_after_training(monkeypatch):
    monkeypatch.setattr(present, "computer_time", lambda: TODAY * 10**6)


def clicks(users, time):
    return [{"user_id": user, "item_id": "i40", "timestamp": time, "label": 1} for user in users]


def ranked(model, user="u1", **options):
    return model.rank(ITEMS, user=user, **options).to_pydict()


@pytest.mark.parametrize("as_file", [False, True])
def test_an_event_of_ten_years_ahead_is_refused_until_it_is_left_out(folder, tmp_path, as_file):
    model = load_run(folder)
    before = ranked(model)
    sound = clicks(["u2"], END + 10)
    events = sound + clicks(["u3"], END + 3650 * DAY)
    if as_file:
        pq.write_table(pa.Table.from_pylist(events), tmp_path / "events.parquet")
        events = tmp_path / "events.parquet"
    message = "1 event.s. dated over a year ahead, such as one of the user 'u3' at 2033"
    with pytest.raises(UserError, match=message):
        model.observe(events)
    with pytest.raises(UserError, match=message):
        ranked(model, history=events)
    with pytest.raises(UserError, match=f"--observe.*{message}"):
        open_run(folder).with_observed_events(events, "--observe")
    assert ranked(model) == before
    model.observe(sound)
    assert ranked(model) != before


@pytest.mark.parametrize(
    "strays",
    [
        clicks(["u3"], END + 30 * DAY) * 2,
        clicks(["u3"], END + 30 * DAY) + clicks(["u4"], END + 60 * DAY),
        clicks(["u3", "u4"], TODAY + 30 * DAY),
    ],
    ids=["one user", "far apart", "in the future"],
)
def test_stray_events_change_no_score_of_another_user(folder, strays):
    clean = load_run(folder)
    model = load_run(folder)
    sound = clicks(["u2", "u1"], END + 10)
    for user in ("u1", "new"):
        given = ranked(model, user, history=sound + strays)
        assert given == ranked(model, user, history=sound)
    model.observe(strays)
    assert ranked(model) == ranked(clean)
    assert ranked(model, time=END + DAY) == ranked(clean, time=END + DAY)
    model.observe(sound)
    clean.observe(sound)
    assert ranked(model) == ranked(clean)


@pytest.mark.parametrize(
    ("calls", "time"),
    [([["u2"]], TODAY), ([["u2", "u3"]], END + 30 * DAY), ([["u2"], ["u3"]], END + 30 * DAY)],
    ids=["today", "two users", "one after the other"],
)
def test_the_present_follows_credible_events_after_a_long_silence(folder, calls, time):
    model = load_run(folder)
    for users in calls:
        model.observe(clicks(users, time))
    assert ranked(model) == ranked(model, time=time + 1) != ranked(model, time=END + 1)


def test_a_lone_event_counts_once_for_the_requests_after_it(folder):
    time = END + 30 * DAY
    lone = clicks(["u3"], time)

    def counts(run, history=None):
        with open_request(run.coder, ["i40"], "u3", time + 100, history, None) as request:
            return request.batch().target[ITEM_COUNTS][0]

    run = open_run(folder)
    observed = run.with_observed_events(lone, "events")
    assert counts(observed)[0] == counts(run)[0] + 1
    assert np.all(counts(observed) > 0)
    assert counts(observed, lone + clicks(["u4"], END))[0] == counts(observed)[0]
