"""A history means by its cells what the run's log meant."""

from dataclasses import replace

import numpy as np
import pytest

from bst_jax import load_run
from bst_jax.data.reading.log import Conventions
from tests.exporting.test_onnx import client_of
from tests.helpers import START, log_config, random_events, untrained_run, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
SALES = [event | {"quantity": 1, "action": "buy"} for event in random_events(labels=False)]
REQUEST = {"user_id": "u1", "item_id": "i1", "timestamp": START + 10**5}
PAST = [SALES[i] | {"user_id": "u1"} for i in range(3)]


def run_on(folder, rows, options=None):
    options = {"model.encoder_scale": 0.5} | (options or {})
    untrained_run(log_config(write_csv(folder / "log.csv", rows), options), folder / "run")
    return load_run(folder / "run")


def assert_scored_as(model, folder, history, meant):
    expected = model.score([REQUEST], meant)
    for given in (history, write_csv(folder / "history.csv", history)):
        np.testing.assert_allclose(model.score([REQUEST], given), expected, atol=1e-6)


def test_refunds_removals_and_placeholders_enter_no_history(tmp_path, monkeypatch):
    model = run_on(tmp_path, SALES, {"data.columns.action": "action"})
    changes = [{"quantity": -1}, {"action": "remove_from_cart"}, {"item_id": "(not set)"}]
    odd = [PAST[0] | change for change in changes]
    assert_scored_as(model, tmp_path, PAST + odd, PAST)
    assert_scored_as(model, tmp_path, odd, [])
    expected = model.score([REQUEST], PAST)
    exported = client_of(tmp_path, monkeypatch)(REQUEST, ["i1"], PAST + odd[1:])
    np.testing.assert_allclose(exported["score"], expected, atol=1e-5)

    def ranked(user):
        past = [event | {"user_id": user} for event in [*PAST, odd[0]]]
        return model.rank(["i1"], user=user, time=REQUEST["timestamp"], history=past)["score"]

    assert ranked("guest") == ranked("someone new")
    # As for a run that was stored without conventions.
    store = model._saved.coder.store
    store.schema = replace(store.schema, conventions=Conventions())
    assert model.score([REQUEST], PAST + odd[:1]) == model.score([REQUEST], PAST + PAST[:1])
    assert model.score([REQUEST], PAST + odd[:1]) != expected


def test_clicks_are_a_historys_labels_and_its_refunds_stay(tmp_path, monkeypatch):
    model = run_on(tmp_path, [event | {"click": i % 2} for i, event in enumerate(SALES)])
    past = [event | {"click": i % 2} for i, event in enumerate(PAST)]
    labelled = [event | {"label": i % 2} for i, event in enumerate(PAST)]
    assert_scored_as(model, tmp_path, [event | {"quantity": -1} for event in past], labelled)
    exported = client_of(tmp_path, monkeypatch)(REQUEST, ["i1"], past)
    np.testing.assert_allclose(exported["score"], model.score([REQUEST], labelled), atol=1e-5)


def test_a_history_may_hold_impressions_and_order_lines_as_the_log_did(tmp_path):
    def row(items, **others):
        return {"user_id": "", "timestamp": "", "item_id": items} | others

    rows = []
    for i in range(200):
        head = row(f"i{i % 9}-0 i{i % 7}-1", user_id=f"u{i % 5}", timestamp=START + i)
        rows += [head, *[row("i2-1"), row("i3-0")] * 2]
    history = [row("i4-1 i5-0", user_id="u1", timestamp=START), row("i6-1")]
    meant = [
        row(item, user_id="u1", timestamp=START, label=label)
        for item, label in (("i4", 1), ("i5", 0), ("i6", 1))
    ]
    assert_scored_as(run_on(tmp_path, rows), tmp_path, history, meant)
