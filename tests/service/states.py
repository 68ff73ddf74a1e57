"""A stream of calls for a small run, and a plain model that takes them without any service.

As a script, it sends the stream to a state until it is killed, and prints each acknowledged call.
"""

import os
import resource
import shutil
import sys
import threading
import time
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import load_run
from bst_jax.service import live
from bst_jax.service.journal import JournalReader
from bst_jax.service.live import LiveModel
from bst_jax.training.compilation import cache_compilations, reusing_steps
from tests.helpers import assert_trees_equal
from tests.learning.logs import CASES, CUT, END, PERIOD, weights

CASE = CASES["timeline"]
ITEMS = [f"i{number}" for number in range(30, 62)]
USERS = [f"u{number}" for number in range(16, 31, 2)]


def calls_of(case, start=CUT, stop=END):
    """`observe`'s arguments, in the order of time: a call for each request, view or click."""
    calls = []
    if "clicks" in case.tables:
        case = case.with_tables(events=[row | {"label": 0} for row in case.tables["events"]])
    for name, rows in case.between(start, stop).items():
        for moment, same_time in groupby(rows, lambda row: row["timestamp"]):
            calls.append((moment, {"clicks" if name == "clicks" else "events": list(same_time)}))
    return [call for _, call in sorted(calls, key=lambda pair: pair[0])]


CALLS = calls_of(CASE)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def settle(service):
    """Waits for any round that is due."""
    wait_until(lambda: not service.status().is_learning or service.status().error)
    assert not service.status().is_learning, service.status().error


def send(service, calls):
    """Sends each call once the round before it has ended, so that the result is certain."""
    settle(service)
    for call in calls:
        service.observe(**call)
        settle(service)


def plain_model(run, calls=(), learns=True):
    """The model that a service has after `send`."""
    model = load_run(run)
    model.report_input = model.report_learning = lambda _: None
    return after(model, calls, learns)


def after(model, calls, learns=True):
    model = model.copy()
    for call in calls:
        period = model.present // PERIOD
        model.observe(**call)
        if learns and model.present // PERIOD > period:
            model.learn()
    return model


def scores(model, users=USERS):
    rows = [
        {"user_id": user, "item_id": item, "timestamp": END, "device": "phone"}
        for user in users
        for item in ITEMS
    ]
    return model.score(rows)


def assert_same(model, expected):
    """Both have the same weights and the same log, to the bit. Scoring would compile."""
    assert (model.event_count, model.present) == (expected.event_count, expected.present)
    assert_trees_equal(weights(model), weights(expected))
    store, expected_store = (each._saved.coder.known.store for each in (model, expected))
    assert_trees_equal(dict(store.arrays), dict(expected_store.arrays))
    assert store.tables == expected_store.tables


def assert_alike(model, expected):
    """Both have the same weights and scores. They may have numbered new ids in another order."""
    assert model.event_count == expected.event_count
    assert_trees_equal(weights(model), weights(expected))
    np.testing.assert_array_equal(scores(model), scores(expected))


def journal_of(state):
    return JournalReader(state / "journal.sqlite")


def files_with(text, folder):
    """The files that hold a text, as it is or in a compressed table."""

    def content(path):
        table = str(pq.read_table(path).to_pydict()) if path.suffix == ".parquet" else ""
        return path.read_bytes() + table.encode()

    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in content(path)]


def killed_copy(state, name="killed"):
    """The state as a kill at this moment would leave it."""
    return shutil.copytree(state, state.with_name(name))


@contextmanager
def full_disk(size=0):
    """No file can be written beyond this size in the block."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def paused_after(owner, method):
    """Holds the next call of a method at its end until the block ends. Yields a wait for that."""
    has_arrived, may_go_on = threading.Event(), threading.Event()
    original = getattr(owner, method)

    def paused(*arguments, **options):
        result = original(*arguments, **options)
        if not has_arrived.is_set():
            has_arrived.set()
            assert may_go_on.wait(300)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, paused)
        try:
            yield lambda: wait_until(has_arrived.is_set)
        finally:
            may_go_on.set()


if __name__ == "__main__":
    run, state = map(Path, sys.argv[1:])
    cache_compilations(Path(os.environ["BST_JAX_CACHE"]) / "compiled")
    live._warm_up = lambda revision: None
    live.warm_up.compile_requests = live.warm_up.fill_caches = lambda model: None
    live.MAX_RESTART_SECONDS = 0.1
    with reusing_steps(), LiveModel(run, state) as service:
        for number in range(journal_of(state).last_call(), len(CALLS)):
            settle(service)
            service.observe(**CALLS[number])
            print(number + 1, flush=True)
        sys.stdin.read()
