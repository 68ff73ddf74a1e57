"""A request keeps its key through any number of updates, although the store drops its id."""

import numpy as np
import pytest

from bst_jax import load_config
from bst_jax.data.store.prepare import prepare_tables
from tests.helpers import START, TIMELINE, impressions, settings_of

SHOWN, _ = impressions()
PERIODS = [[row for row in SHOWN if (row["timestamp"] - START) // 4000 == n] for n in range(3)]


def store_after(period, parent=None, further_clicks=()):
    """Prepares one period's impressions, with their clicks in a table of their own."""
    names = ("request_id", "user_id", "item_id", "timestamp")
    clicks = [{name: row[name] for name in names} for row in PERIODS[period] if row["label"]]
    shown = [{name: row[name] for name in (*names, "category")} for row in PERIODS[period]]
    data = settings_of(load_config("log.py:timeline", TIMELINE))
    return prepare_tables(data, {"path": shown, "clicks_path": [*clicks, *further_clicks]}, parent)


@pytest.fixture(scope="module")
def stores():
    first = store_after(0)
    return first, store_after(1, first)


def test_carried_requests_keep_their_keys(stores):
    first, update = stores
    for store in (update, store_after(2, update)):
        is_carried = store.times <= first.schema.end
        np.testing.assert_array_equal(store.request_keys[is_carried], first.request_keys)


def test_a_click_finds_its_request_two_updates_later(stores):
    unclicked = next(row for row in PERIODS[0] if not row["label"])
    click = {name: unclicked[name] for name in ("request_id", "user_id", "item_id")}
    # This is too late for the click to be matched by its time.
    click["timestamp"] = PERIODS[2][0]["timestamp"]
    store = store_after(2, stores[1], [click])

    rows = np.flatnonzero(store.times == unclicked["timestamp"] * 10**6)
    items = store.raw_ids("item", rows).to_pylist()
    assert store.labels[rows[items.index(unclicked["item_id"])]] == 1
