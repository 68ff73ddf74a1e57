"""Working in chunks gives what working on all rows at once does, in memory that stays flat."""

import tracemalloc

import jax
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import load_config, load_dataset
from bst_jax.core import chunks
from bst_jax.data.reading import sql
from bst_jax.data.store import splits
from bst_jax.data.store.indexes import training_item_rows
from bst_jax.evaluation import rows
from bst_jax.evaluation.ranking import HeldOutBaskets
from tests.helpers import START, TINY, assert_trees_equal, impressions, purchases


def evaluated(dataset):
    split = dataset.splits["test"]
    logits = chunks.array_from_chunks(
        len(split), lambda part: np.sin(chunks.row_numbers(part) % 97)[:, None]
    )
    return rows.evaluate(split, logits, dataset.batcher.histories, "auc")


def weighted_requests():
    shown = [row | {"w": 1 + n % 3} for n, row in enumerate(impressions()[0])]
    shown[-1]["timestamp"] += 0.5  # Only the last chunk has a time that is no whole number.
    shown[-1]["request_id"] = "late"
    return shown, {"data.columns.weight": "w", "data.features.context": "device"}


@pytest.mark.parametrize(("events", "keys"), [weighted_requests(), (purchases(), {})])
@pytest.mark.parametrize("chunk_rows", [3, 50])
def test_metrics_and_predictions_do_not_depend_on_the_chunks(monkeypatch, events, keys, chunk_rows):
    dataset = load_dataset(load_config("log.py", TINY | keys), events=events)
    whole = evaluated(dataset)
    (table,) = rows.prediction_tables(dataset.store, whole)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", chunk_rows)
    parted = evaluated(dataset)
    parts = [*rows.prediction_tables(dataset.store, parted)]
    assert len(parts) > 1 and pa.concat_tables(parts) == table
    (found, structure), (expected, wanted) = (jax.tree.flatten(x.metrics) for x in (parted, whole))
    assert structure == wanted and found == pytest.approx(expected)


def test_the_ranked_baskets_do_not_depend_on_the_chunks(monkeypatch):
    options = TINY | {"data.split.test_fraction": 0.4}
    batcher = load_dataset(load_config("log.py", options), events=purchases()).batcher
    whole = HeldOutBaskets(batcher, "test", 99)
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 2)
    parted = HeldOutBaskets(batcher, "test", 99)
    assert len(whole.users) > 20
    assert_trees_equal((parted.truth, parted.users.stops), (whole.truth, whole.users.stops))


def test_a_report_draws_a_sample_of_many_rows(monkeypatch):
    evaluation = evaluated(load_dataset(load_config("log.py", TINY), events=purchases()))
    assert len(evaluation.main_outcome()["labels"]) == evaluation.metrics["rows"] > 60
    monkeypatch.setattr(rows, "DRAWN_ROWS", 60)
    labels = evaluation.main_outcome()["labels"]
    assert len(labels) == 60 and 20 < labels.sum() < 40


def test_ten_times_the_rows_take_hardly_more_memory(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 2000)

    def peak(count):
        rng, request = np.random.default_rng(0), np.arange(count) // 10
        events = {"request_id": request, "user_id": request % (count // 1000) + 1}
        events |= {"item_id": rng.integers(50, size=count), "timestamp": START + request}
        events["label"] = rng.integers(2, size=count)
        dataset = load_dataset(load_config("log.py", TINY), events=events)
        _ = dataset.splits["test"].request_edges
        tracemalloc.start()
        for _ in rows.prediction_tables(dataset.store, evaluated(dataset)):
            pass
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(400_000) < 1.5 * peak(40_000)


@given(st.lists(st.integers(-3, 3) | st.integers(-(2**56), 2**56), min_size=1), st.data())
def test_a_histogram_finds_the_time_that_a_sort_does(tmp_path_factory, times, data):
    row = data.draw(st.integers(0, len(times)))
    with sql.connect(tmp_path_factory.mktemp("cuts")) as db:
        db.register("unsplit", pa.table({"time": times}))
        assert splits._time_of_row(db, row) == [*sorted(times), 2**63 - 1][row]


@pytest.mark.parametrize("chunk_rows", [7, 10**6])
def test_an_item_is_described_by_its_latest_training_row_or_its_first(monkeypatch, chunk_rows):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", chunk_rows)
    events = [row | {"timestamp": row["timestamp"] // 500 * 500} for row in impressions()[0]]
    store = load_dataset(load_config("log.py", TINY), events=events).store
    for item, row in enumerate(training_item_rows(store)):
        own = sorted(np.flatnonzero(store.items == item), key=lambda at: -store.times[at])
        assert row == next((at for at in own if store.split_numbers[at] == 0), own[-1])
