"""Small tables are read without a database, and give what the reader gives."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bst_jax import UserError, load_run, train_and_evaluate
from bst_jax.data.reading import sql
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.typed import as_arrow
from bst_jax.serving import plain
from bst_jax.serving.given_columns import given_columns
from tests.helpers import START, log_config, random_events, untrained_run, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
EVENTS = [
    e | {"item_id": e["item_id"][1:], "tags": f"t{at % 3}|t{at % 4}", "price": at % 7 / 2}
    for at, e in enumerate(random_events(200, users=4, items=9))
]
FEATURES = {"data.features.context": ("tags:multi", "price:numeric"), "data.features.token": "tags"}
IDS = st.sampled_from(
    [[1, 2, 77], ["1", " 2 ", "3.0", "07"], [1.0, 2.5], [1, "2", None], ["NA", "4"]]
)
TIMES = {
    "seconds": int,
    "fractions": lambda t: t + 0.25,
    "milliseconds": lambda t: 1000 * t,
    "text": str,
    "naive": lambda t: datetime.fromtimestamp(t, UTC).replace(tzinfo=None),
    "zoned": lambda t: datetime.fromtimestamp(t, timezone(timedelta(hours=8))),
    "iso": lambda t: datetime.fromtimestamp(t, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    "offset": lambda t: datetime.fromtimestamp(t, timezone(timedelta(hours=-3.5))).isoformat(),
    "dates": lambda t: datetime.fromtimestamp(t, UTC).date(),
}


@pytest.fixture(scope="module", params=["all", "positive"])
def model(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("plain")
    options = FEATURES | {"data.history": request.param}
    train_and_evaluate(log_config(write_csv(folder / "log.csv", EVENTS), options), folder / "run")
    return load_run(folder / "run")


@st.composite
def tables(draw):
    ids, time = draw(IDS), TIMES[draw(st.sampled_from(list(TIMES)))]
    labels = draw(st.sampled_from([[0, 1], [True, False], ["1.0", "0"], [1, 2]]))
    tags = draw(st.sampled_from([["t1|t2", None], [["t0"], ["t3", "t1"], []], ['["t1"]', "t2"]]))
    rows = [
        {
            "User ID": draw(st.sampled_from(["u1", "u2"])),
            "item_id": draw(st.sampled_from(ids)),
            "timestamp": time(START + 600 * draw(st.integers(0, 5))),
            "label": draw(st.sampled_from(labels)),
            "tags": draw(st.sampled_from(tags)),
            "price": draw(st.sampled_from([None, 0.5, 3.0])),
        }
        for _ in range(draw(st.integers(1, 6)))
    ]
    return draw(st.sampled_from([list, pd.DataFrame]))(rows)


def outcomes(model, table):
    calls = (
        lambda: model.score(table, table).tolist(),
        lambda: model.rank(table, user="u1", history=table).to_pylist(),
        lambda: model.explain(1, history=table).table.to_pylist(),
    )
    for call in calls:
        try:
            yield call()
        except UserError as error:
            yield str(error)


@settings(max_examples=15)
@given(tables())
def test_both_paths_give_the_same_scores_and_errors(model, table):
    fast = list(outcomes(model, table))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "MAX_ROWS", 0)
        assert fast == list(outcomes(model, table))


@pytest.mark.parametrize("form", [list, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("time", ["seconds", "fractions", "naive", "zoned", "iso", "offset"])
def test_a_usual_request_opens_no_database(model, monkeypatch, form, time):
    events = [e for e in EVENTS if e["user_id"] == "u1"]
    expected = model.rank(range(9), user="u1", time=START + 10**5)["score"]
    table = form([e | {"timestamp": TIMES[time](e["timestamp"])} for e in events])
    monkeypatch.setattr(sql, "connect", None)
    ranked = model.rank({"item_id": range(9)}, history=table, time=START + 10**5)
    np.testing.assert_allclose(ranked["score"], expected, 1e-6)
    assert len(model.score(table[:1])) == 1


def test_nanosecond_times_and_single_precision_vectors_open_no_database(tmp_path, monkeypatch):
    frame = pd.DataFrame(EVENTS).astype({"timestamp": "datetime64[s]"})
    frame = frame.astype({"timestamp": "datetime64[ns]"})
    frame["mood"] = list(np.random.default_rng(0).normal(size=(len(frame), 3)).astype(np.float32))
    options = {"data.features.context": "mood:vector", "data.features.token": "mood"}
    untrained_run(log_config("", options), tmp_path / "run", events=frame)
    model = load_run(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(plain, "MAX_ROWS", 0)
        expected = model.score(frame, frame)
    monkeypatch.setattr(sql, "connect", None)
    np.testing.assert_array_equal(model.score(frame, frame), expected)


@given(
    st.lists(
        st.sampled_from(
            ["TRUE", "false", "a1", "NA", "1.0", "007", "nan", None, "é", "\u1112\u1161"]
        )
    )
)
def test_spelling_many_values_is_spelling_each(texts):
    assert Spelling().values(texts) == [Spelling().value(text) for text in texts]


@given(st.lists(st.sampled_from(["7", "007", "0", "٣", "²", None])), st.sets(st.just("0")))
def test_spelling_many_numbers_is_spelling_each(texts, missing):
    spelling = Spelling(frozenset(missing))
    assert spelling.values(texts) == [spelling.value(text) for text in texts]


@given(
    st.lists(st.sampled_from([None, 0, 7, -(2**63), 2**64, 1.5, True, "", "a", "é"]), max_size=3)
)
def test_a_list_has_the_cells_that_arrow_gives_it(values):
    ((_, cells),) = given_columns({"cells": values}, "rows")
    expected = as_arrow({"cells": values}, "rows")["cells"].to_pylist()
    assert repr(cells if isinstance(cells, list) else cells.to_pylist()) == repr(expected)
