"""Earlier test periods: each ends where the next one starts, and sees nothing after its end."""

import pytest

from bst_jax import UserError
from tests.helpers import (
    START,
    log_config,
    random_events,
    store_of,
    write_csv,
)

DATES = {"data.split.valid_start": START + 60 * 330, "data.split.test_start": START + 60 * 350}


def minutes_by_split(path, options):
    store = store_of(log_config(path, options))
    return [
        sorted((store.times[store.split_rows(name)] // 10**6 - START) // 60)
        for name in ("train", "valid", "test")
    ]


@pytest.mark.parametrize(
    ("options", "period", "cuts"),
    [({}, 0, (320, 360, 400)), ({}, 2, (240, 280, 320)), (DATES, 1, (280, 300, 350))],
)
def test_a_period_moves_back_by_the_test_rows(tmp_path, options, period, cuts):
    path = write_csv(tmp_path / "log.csv", random_events(400))
    expected = [list(range(start, end)) for start, end in zip((0, *cuts), cuts, strict=False)]
    assert minutes_by_split(path, options | {"data.split.period": period}) == expected


def test_by_user_a_period_drops_each_users_last_events(tmp_path):
    events = sorted(random_events(400), key=lambda event: event["timestamp"])
    by_user = {e["user_id"]: [] for e in events}
    for minute, event in enumerate(events):
        by_user[event["user_id"]].append(minute)
    options = {"data.split.by": "user", "data.split.last_events": 2, "data.split.period": 1}
    assert minutes_by_split(write_csv(tmp_path / "log.csv", events), options) == [
        sorted(minute for minutes in by_user.values() for minute in minutes[part])
        for part in (slice(-6), slice(-6, -4), slice(-4, -2))
    ]


def test_a_period_before_the_log_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"data.split.period is 8"):
        minutes_by_split(write_csv(tmp_path / "log.csv", random_events()), {"data.split.period": 8})
