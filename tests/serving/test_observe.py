"""Training, `score`, `rank` after `observe` and ONNX see the same counts, and never the future."""

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, load_dataset, load_run
from bst_jax.core.batch import ITEM_COUNTS
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.exporting.writing import write_onnx
from bst_jax.serving.saved import open_run
from tests.helpers import START, TIMELINE, TINY, impressions, stamps, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
SHOWN, VIEWED = impressions()
CUT = START + 50 * 200
COMMON = {
    "data.split.valid_start": str(START + 50 * 160),
    "data.split.test_start": str(START + 50 * 180),
    "data.features.context": "device",
    "model.encoder_scale": 0.5,
    "model.small_table_scale": 1.0,
    "model.product_scale": 0.5,
}
MATCHES = {"data.item_trends": True, "model.summary_dim": 3, "model.match_scale": 1.0}
CASES = {
    "timeline": ("timeline", TIMELINE | {"data.columns.action": "action"}),
    "bst": ("", TINY | MATCHES | {"data.history": "positive", "data.features.token": "device"}),
}


def config_of(case, folder, viewed):
    recipe, options = CASES[case]
    pq.write_table(pa.Table.from_pylist(viewed), path := folder / f"viewed{len(viewed)}.parquet")
    return load_config(f"log.py:{recipe}", options | COMMON | {"data.behaviour_path": str(path)})


def before(events, time):
    return [event for event in events if event["timestamp"] < time]


def request_of(number):
    return [row for row in SHOWN if row["request_id"] == f"r{number}"]


def ranked(model, rows, **options):
    first, items = rows[0], [row["item_id"] for row in rows]
    request = {"user": first["user_id"], "time": first["timestamp"]} | options
    given = {"item_id": items, "category": [row["category"] for row in rows]}
    table = model.rank(given, context={"device": first["device"]}, **request).to_pydict()
    return [table["score"][table["item_id"].index(item)] for item in items]


@pytest.fixture(scope="module", params=CASES)
def runs(request, tmp_path_factory):
    """One model on the whole logs and on their start, and the scores that training gives."""
    folder = tmp_path_factory.mktemp(request.param)
    config = config_of(request.param, folder, VIEWED)
    untrained_run(config, folder / "whole", events=SHOWN)
    early = config_of(request.param, folder, before(VIEWED, CUT))
    untrained_run(early, folder / "early", events=before(SHOWN, CUT))
    dataset, scorer = load_dataset(config, events=SHOWN), open_run(folder / "whole").scorer
    split, store = dataset.splits["test"], dataset.store
    ids = (
        store.request_ids(split.events).to_pylist(),
        store.raw_ids("item", split.events).to_pylist(),
    )
    scores = {}
    for at_top, stream in ((False, dataset.stream), (True, dataset.stream.at_top())):
        batches = stream.for_scoring(split, np.arange(len(split)), slice(None))
        logits = np.concatenate([scorer.logits(batch)[real, 0] for batch, real in batches])
        scores[at_top] = dict(zip(zip(*ids, strict=True), probabilities(logits), strict=True))

    def trained(rows, at_top=False):
        return [scores[at_top][row["request_id"], row["item_id"]] for row in rows]

    return folder, trained


def test_score_agrees_with_training_from_the_run_and_from_a_newer_log(runs):
    folder, trained = runs
    rows = [row for row in SHOWN if row["timestamp"] >= CUT]
    assert np.std(trained(rows)) > 0.003 and 0.02 < np.median(trained(rows)) < 0.98
    np.testing.assert_allclose(load_run(folder / "whole").score(rows), trained(rows), atol=1e-5)
    early = load_run(folder / "early")
    assert np.abs(early.score(rows) - trained(rows)).max() > 0.003
    blank = dict.fromkeys([*SHOWN[0], "action"])
    history = [blank | event for event in VIEWED + SHOWN]
    pq.write_table(pa.Table.from_pylist(history), folder / "history.parquet")
    for given in (history, folder / "history.parquet"):
        np.testing.assert_allclose(early.score(rows, given), trained(rows), atol=1e-5)


def test_rank_after_observe_agrees_with_training_and_changes_no_file(runs):
    folder, trained = runs
    model, files, done = load_run(folder / "early"), stamps(folder / "early"), CUT
    for number in range(200, 240, 6):
        rows = request_of(number)
        now = rows[0]["timestamp"]
        for log in (VIEWED, SHOWN):  # Some are sent twice.
            model.observe([e for e in before(log, now) if e["timestamp"] >= done - 120])
        at_top = trained(rows, at_top=True)
        np.testing.assert_allclose(ranked(model, rows), at_top, atol=1e-5)
        np.testing.assert_allclose(ranked(model, rows[:1]), at_top[:1], atol=1e-5)
        done = now
    assert stamps(folder / "early") == files


def test_a_label_that_comes_later_replaces_the_earlier_one(runs):
    folder, trained = runs
    model, newer = load_run(folder / "early"), [e for e in SHOWN if e["timestamp"] >= CUT]
    model.observe([event | {"label": 0} for event in newer])
    unclicked = model.score(newer)
    model.observe([{k: x for k, x in event.items() if k != "label"} for event in newer])
    np.testing.assert_array_equal(model.score(newer), unclicked)
    model.observe(VIEWED)
    assert np.abs(model.score(newer) - trained(newer)).max() > 1e-3
    model.observe([event for event in newer if event["label"]])
    np.testing.assert_allclose(model.score(newer), trained(newer), atol=1e-5)


def test_without_a_time_the_request_is_for_now(runs):
    model, rows = load_run(runs[0] / "early"), request_of(239)
    model.observe(SHOWN)
    now = SHOWN[-1]["timestamp"] + 1
    other = next(row["user_id"] for row in SHOWN if row["user_id"] != rows[0]["user_id"])
    assert ranked(model, rows, user=other, time=None) == ranked(model, rows, user=other, time=now)
    listed = model.recommend(other, k=5, seen="include").to_pydict()
    again = model.rank(listed["item_id"], user=other)["score"]
    np.testing.assert_allclose(again, listed["score"], atol=1e-5)


def test_onnx_agrees_with_training(runs, tmp_path):
    folder, trained = runs
    write_onnx(open_run(folder / "whole"), tmp_path / "fresh")
    write_onnx(
        open_run(folder / "early").with_observed_events(SHOWN, "events"), tmp_path / "observed"
    )
    write_onnx(open_run(folder / "early"), tmp_path / "stale")
    fresh, observed, stale = (
        onnxruntime.InferenceSession(tmp_path / name / "model.onnx")
        for name in ("fresh", "observed", "stale")
    )
    whole = open_run(folder / "whole").coder.batcher
    for rows in map(request_of, (181, 207, 239)):
        past = [e for e in VIEWED + SHOWN if e["user_id"] == rows[0]["user_id"]]
        feed = {}
        for given in fresh.get_inputs():
            name, is_text = given.name.removeprefix("past_"), given.type == "tensor(string)"
            own = past if name != given.name else rows if name == "item_id" else rows[:1]
            values = [event.get(name, "" if is_text else np.nan) for event in own]
            feed[given.name] = np.array(values, object if is_text else np.float64)
        np.testing.assert_allclose(fresh.run(None, feed)[0], trained(rows, at_top=True), atol=2e-5)
        (own,) = np.nonzero(whole.store.times == rows[0]["timestamp"] * 10**6)
        own = own[~whole.store.is_behaviour(own)]
        counts = {ITEM_COUNTS: whole.candidates(own[0], own).target[ITEM_COUNTS].astype(np.int64)}
        # These two know the same counts, and no category of an item that is new to their run.
        given, held = stale.run(None, feed | counts)[0], observed.run(None, feed)[0]
        np.testing.assert_allclose(given, held, atol=2e-5)
    assert np.abs(stale.run(None, feed)[0] - held).max() > 1e-3


def test_a_row_with_a_time_of_its_own_is_replaced_too(tmp_path):
    shown = [row | {"timestamp": row["timestamp"] + row["position"]} for row in SHOWN]
    untrained_run(config_of("timeline", tmp_path, VIEWED), tmp_path / "run", events=shown)
    model, later = load_run(tmp_path / "run"), [SHOWN[-1] | {"timestamp": START + 12_100}]
    scores = model.score(shown[-30:] + later)
    model.observe(shown[-1:])
    np.testing.assert_array_equal(model.score(shown[-30:] + later), scores)


def test_cells_with_marked_items_are_requests_and_plain_ones_behaviour(tmp_path):
    lines = [
        {key: rows[0][key] for key in ("user_id", "timestamp", "device")}
        | {"item_id": " ".join(f"{row['item_id']}-{row['label']}" for row in rows)}
        for rows in map(request_of, range(240))
    ]
    config = config_of("timeline", tmp_path, VIEWED)
    untrained_run(config, tmp_path / "whole", events=lines)
    config = config_of("timeline", tmp_path, before(VIEWED, CUT))
    untrained_run(config, tmp_path / "early", events=before(lines, CUT))
    model, rows = load_run(tmp_path / "early"), request_of(239)
    model.observe(lines[200:])
    model.observe(VIEWED)
    np.testing.assert_allclose(
        model.score(rows), load_run(tmp_path / "whole").score(rows), atol=1e-6
    )
