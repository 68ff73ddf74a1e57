"""A large table is read by distinct value and scored in other shapes, with the same results."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from bst_jax import load_run
from bst_jax.data.batches import batcher
from bst_jax.data.batches.histories import SHORT_HISTORY, Spans
from bst_jax.data.batches.shared_histories import share_histories
from bst_jax.data.reading import sql
from bst_jax.scoring.calls import without_spare_padding
from bst_jax.service import internals
from bst_jax.serving import large_table, plain, streaming
from bst_jax.serving.encoded_texts import EncodedTexts, distinct_rows
from bst_jax.serving.request import open_request
from tests.helpers import START, TIMELINE, TINY, load_config, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
REQUEST_SIZE = 12
END = START + 10**6
# The first user's history outgrows the short length, and then the full one.
EVENTS_BY_USER = {"u0": 130, "u1": SHORT_HISTORY, "u2": SHORT_HISTORY + 1, "u3": 7, "u4": 1}
SETTINGS = {
    "data.max_history": 100,
    "data.item_trends": True,
    "data.features.context": ("tags:multi", "price:numeric"),
}


def events():
    rng = np.random.default_rng(0)
    users = [user for user, count in EVENTS_BY_USER.items() for _ in range(count)]
    items = rng.integers(20, size=len(users))
    columns = {
        "user_id": users,
        "item_id": items,
        "category": [f"c{item % 3}" for item in items],
        "timestamp": START + 60 * rng.permutation(len(users)),
        "label": rng.integers(2, size=len(users)),
        "tags": rng.choice(["a", "a|b", "c"], len(users)),
        "price": rng.integers(9, size=len(users)),
    }
    return pd.DataFrame(columns)


def requests(seed, count=30):
    """Shuffled rows of requests of mostly one size, with unknown, blank and respelt values."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        user = rng.choice([*EVENTS_BY_USER, "new"])
        time = rng.choice([END, START + rng.integers(20_000)])
        for _ in range(rng.choice([REQUEST_SIZE] * 9 + [1, 17])):
            row = {
                "user_id": str(user),
                "item_id": str(rng.integers(24)) + rng.choice(["", ".0", " "]),
                "timestamp": int(time),
                "category": rng.choice([None, "c1", "NA", "other"]),
                "tags": rng.choice([None, "a", "b|c", "z"]),
                "price": rng.choice([None, 0.5, 3.0, np.nan]),
            }
            rows.append(row)
    return pa.Table.from_pylist(rows).take(rng.permutation(len(rows)))


@pytest.fixture(scope="module", params=["bst", "timeline"])
def model(request, tmp_path_factory):
    settings = {"bst": TINY, "timeline": TIMELINE | {"model.num_blocks": 2}}[request.param]
    folder = tmp_path_factory.mktemp("large") / "run"
    untrained_run(load_config("configs/log.py", settings | SETTINGS), folder, events=events())
    return load_run(folder)


def scores_and_counts(model, table):
    """The scores, and how many values of each field were given and were unknown."""
    model = model.copy()
    counts = {}
    model.report_input = lambda warnings: counts.update(warnings.counts())
    scores = model.score(table)
    counts.pop("item history", None)  # A shared history counts once.
    return scores, counts


def take_any_table_for_large(patch):
    patch.setattr(large_table, "MIN_ROWS", 0)
    patch.setattr(batcher, "MANY_TARGETS", 40)
    patch.setattr(streaming, "ROWS_PER_CHUNK", 200)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_table_gets_the_scores_and_the_counts_of_a_small_one(model, monkeypatch, seed):
    table = requests(seed)
    expected_scores, expected_counts = scores_and_counts(model, table)
    take_any_table_for_large(monkeypatch)
    monkeypatch.setattr(sql, "connect", None)
    scores, counts = scores_and_counts(model, table)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)
    assert counts == expected_counts


def as_categories(table):
    return table.to_pandas().astype({"user_id": "category", "category": "category"})


FORMS = {
    "rows": pa.Table.to_pylist,
    "categories": as_categories,
    "polars": pl.from_arrow,
    "polars categories": lambda table: pl.from_arrow(table).cast({"user_id": pl.Categorical}),
    "chunks": lambda table: pa.concat_tables([table[:7], table[7:7], table[7:]]),
    "typed times": lambda table: pl.from_arrow(table).with_columns(pl.from_epoch("timestamp")),
    "blank column": lambda table: table.set_column(3, "category", pa.nulls(len(table))),
}


@pytest.mark.parametrize("model", ["bst"], indirect=True)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_large_table_is_read_as_the_reader_reads_it(model, monkeypatch, form):
    table = FORMS[form](requests(seed=0))
    with monkeypatch.context() as patch:
        patch.setattr(plain, "MAX_ROWS", 0)
        expected_scores, expected_counts = scores_and_counts(model, table)
    monkeypatch.setattr(large_table, "MIN_ROWS", 0)
    monkeypatch.setattr(sql, "connect", None)
    scores, counts = scores_and_counts(model, table)
    np.testing.assert_array_equal(scores, expected_scores)
    assert counts == expected_counts


@pytest.mark.parametrize("model", ["bst"], indirect=True)
def test_a_large_table_leaves_a_request_of_several_times_to_the_reader(model):
    table = pa.table({"request_id": ["a", None, "b", None, "a"]})
    rows = large_table.LargeTable(model._saved.coder, table, "rows")
    assert not rows._requests_differ_in_time("request_id", np.array([1, 2, 3, 4, 1]))
    assert rows._requests_differ_in_time("request_id", np.array([1, 2, 3, 2, 5]))


@pytest.mark.parametrize("user", [*EVENTS_BY_USER, "new"])
def test_a_request_has_the_same_logits_without_its_spare_padding(model, user):
    run = model._saved.for_request()
    with open_request(run.coder, list(range(32)), user, None, None, None) as request:
        batch = run.scorer.model.tables.select_fields(request.batch())
    is_cut = without_spare_padding(batch).mask.shape[1] == SHORT_HISTORY
    assert is_cut == (EVENTS_BY_USER.get(user, 0) <= SHORT_HISTORY)
    expected = run.scorer._logits({"params": run.scorer.params}, batch)
    np.testing.assert_allclose(run.scorer.logits(batch), expected, atol=1e-5)


@pytest.mark.parametrize("model", ["timeline"], indirect=True)
def test_the_warm_up_covers_every_length_of_history_and_every_count(model):
    internals.compile_ranking(model, "u4", "1")
    functions = (model._saved.scorer._logits, model._saved.scorer._encode_history)
    compiled = [function._cache_size() for function in functions]
    for user in ("u0", "u3", "new"):
        for count in (1, 33, 129, 513, 2100):
            assert len(model.rank(range(count), user=user)) == count
    assert [function._cache_size() for function in functions] == compiled


@pytest.mark.parametrize("seed", range(20))
def test_each_target_lies_in_one_pack_which_has_its_own_history(seed):
    rng = np.random.default_rng(seed)
    sizes = np.where(rng.random(30) < seed / 19, 20, rng.integers(1, 50, 30))
    request_of_target = rng.permutation(np.arange(30).repeat(sizes))
    spans = Spans(request_of_target // 6, request_of_target // 2, request_of_target // 2)
    shared = share_histories(spans, times=request_of_target % 2)

    targets = shared.targets_RQ.ravel()[shared.rows]
    np.testing.assert_array_equal(targets, np.arange(len(request_of_target)))
    request_of_pack = request_of_target[shared.first_targets].repeat(shared.pack_counts)
    assert (request_of_target[shared.targets_RQ] == request_of_pack[:, None]).all()
    if seed in (0, 19):
        assert shared.targets_RQ.shape[1] == (20 if seed else 1)


@pytest.mark.parametrize("seed", range(5))
def test_encoded_columns_read_as_the_lists_that_they_stand_for(seed):
    rng = np.random.default_rng(seed)
    lists = {name: rng.choice([None, "a", "b", "c"], 30).tolist() for name in ("first", "second")}
    columns = {name: EncodedTexts.of(pa.array(texts)) for name, texts in lists.items()}
    distinct, indices = distinct_rows(columns)
    assert len(distinct["first"]) == len(set(zip(*lists.values(), strict=True)))
    rows = rng.integers(30, size=3)
    for name, texts in lists.items():
        assert list(columns[name]) == texts == [distinct[name][index] for index in indices]
        assert (columns[name][4], columns[name][2:9]) == (texts[4], texts[2:9])
        assert columns[name].take(rows).values == list(dict.fromkeys(texts[row] for row in rows))
