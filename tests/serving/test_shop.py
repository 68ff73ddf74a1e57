"""What a shop does with a next-item run: its rules, its titles, similar items and vectors."""

import csv
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import UserError, load_config, load_run
from bst_jax.evaluation.top import top_k
from bst_jax.exporting.writing import write_vectors
from bst_jax.serving.category_cap import capped_top
from bst_jax.serving.destination import check_output
from bst_jax.serving.saved import open_run
from tests.commands import run_command
from tests.helpers import TINY, TWO_STAGES, purchases, untrained_run, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
EVENTS = purchases()
DETAILS = [{"item_id": f"i{n}", "title": f"=Mug {n}", "brand": f"b{n % 2}"} for n in range(1, 30)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop") / "run"
    untrained_run(load_config("log.py:next_item", TWO_STAGES), folder, events=EVENTS)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return load_run(folder)


def listed(table, user="u3"):
    return [row["item_id"] for row in table.to_pylist() if row["user_id"] == user]


def plainly_capped(items, group_of, cap):
    counts = Counter()
    for item in items:
        counts[group := group_of(item)] += 1
        if group is None or counts[group] <= cap:
            yield item


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 3), st.integers(1, 6))
def test_a_cap_passes_over_items_as_a_plain_loop_does(seed, k, cap, kinds):
    rng = np.random.default_rng(seed)
    groups, barred = rng.integers(-(seed % 2), kinds, 60), rng.random((4, 60)) < 0.3
    scores = (rng.random((4, 60)) + groups).astype(np.float32)

    def top_of(users, length, mask):
        return top_k(np.where(mask, -np.inf, scores[users]), length)

    top = capped_top(top_of, barred.copy(), k, groups, cap)
    for own, mask, found in zip(scores, barred, top.columns, strict=True):
        order = [item for item in np.argsort(-own) if not mask[item]]
        expected = plainly_capped(order, lambda i: groups[i] if groups[i] >= 0 else None, cap)
        assert found[found >= 0].tolist() == [*expected][:k]


def test_a_cap_goes_by_the_category_or_by_a_column_of_the_details(model):
    order = listed(model.recommend("u3", k=30))
    expected = [*plainly_capped(order, lambda item: int(item[1:]) % 5, 1)]
    assert listed(model.recommend(cap=1)) == expected != order[:5]
    brands = {row["item_id"]: row["brand"] for row in DETAILS}
    top = model.recommend("u3", cap=2, cap_by="brand", details=DETAILS)
    assert listed(top) == [*plainly_capped(order, brands.get, 2)]


def test_a_cap_takes_each_value_from_the_first_source_that_has_one(model):
    assert (
        model.recommend("u3", cap=1, details=[{"item_id": "i7", "Category": "c2"}])["item_id"]
        == model.recommend("u3", cap=1)["item_id"]
    )
    new = {"item_id": ["a", "b", "c", "d"], "category": ["x", "x", "y", None]}
    assert len(model.recommend("u3", items=new, cap=1, cap_by="CATEGORY")) == 3
    for missing in ("NULL", float("nan")):
        details = [row | {"brand": missing} for row in DETAILS]
        assert len(model.recommend("u3", cap=1, cap_by="brand", details=details)) == 10


def test_a_table_may_exclude_nothing(model, tmp_path):
    (tmp_path / "none.csv").write_text("user_id,item_id\n")
    for nothing in (tmp_path / "none.csv", {"user_id": [], "item_id": []}, []):
        assert model.recommend("u3", exclude=nothing) == model.recommend("u3")


def test_a_shops_own_table_of_similar_items_is_not_replaced(tmp_path):
    own = [{"item_id": "a", "rank": 1, "similar_item_id": "b", "score": x} for x in (5, 0.75)]
    with pytest.raises(UserError, match="not an earlier output"):
        check_output(write_csv(tmp_path / "own.csv", own), {})


def test_an_item_is_left_out_for_its_user_alone(model):
    usual = model.recommend(["u3", "u4"], k=12)
    pairs = [{"user_id": "u3", "item_id": i} for i in (*listed(usual)[:2], listed(usual, "u4")[0])]
    top = model.recommend(["u3", "u4"], k=9, exclude=[*pairs, {"user_id": "u9", "item_id": "no"}])
    barred = [pair["item_id"] for pair in pairs]
    assert listed(top) == [item for item in listed(usual) if item not in barred][:9]
    assert listed(top, "u4") == listed(usual, "u4")[:9]


def test_a_list_of_items_is_left_out_for_everyone(model, tmp_path):
    barred = listed(model.recommend("u3", k=2))
    allowed = [f"i{n}" for n in range(30) if f"i{n}" not in barred]
    expected = model.recommend(items=allowed).drop_columns("score")
    rows = [{"item_id": item} for item in barred]
    path = write_csv(tmp_path / "barred.csv", rows)
    lists = [barred, set(barred), np.array(barred), pa.array(barred), [*barred, "unknown"]]
    texts = [",".join(barred), ",".join(barred * 100), str(path)]
    tables = [rows, {"item_id": barred}, pa.table({"Item ID": barred}), path]
    for exclude in (*lists, *texts, *tables):
        assert model.recommend(exclude=exclude).drop_columns("score") == expected


def test_a_list_of_items_is_left_out_under_the_other_rules(model):
    best, *others = listed(model.recommend("u3", k=30))
    top = model.recommend("u3", exclude=[best], cap=1)
    assert listed(top) == [*plainly_capped(others, lambda item: int(item[1:]) % 5, 1)]
    top = model.recommend("u3", exclude=[best, "new"], items=[best, "new", others[0]], rerank=model)
    assert listed(top) == others[:1]


def test_the_command_leaves_items_out_for_everyone(folder, tmp_path):
    output = tmp_path / "top.csv"
    flags = [f"--workdir={folder}", f"--output={output}", "--k=30", "--exclude=i5,i7"]
    assert "1,120 recommendations" in run_command("bst_jax.recommend", *flags)
    assert not {"i5", "i7"} & {row["item_id"] for row in csv.DictReader(output.open())}


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"cap": 0}, "cap is 0"),
        ({"cap_by": "brand"}, "needs cap"),
        ({"cap": 1, "cap_by": "brand"}, "needs each item's 'brand'"),
        ({"exclude": [{"customer": "u1", "item_id": "i1"}]}, "no column 'user_id'.* column alone"),
        ({"exclude": [{"user_id": "u1"}]}, "no column 'item_id'"),
        ({"exclude": "i1,skipped.csv"}, "no such file, and the run has no item 'skipped.csv'"),
        ({"exclude": [("u1", "i1")]}, "exclude holds a list"),
        ({"details": [{"item_id": "x", "title": "y"}]}, "none of the items"),
    ],
)
def test_a_wrong_rule_is_refused_by_its_cause(model, wrong, cause):
    with pytest.raises(UserError, match=cause):
        model.recommend(**wrong)


def test_the_commands_add_titles_as_text_and_replace_their_own_output(folder, model, tmp_path):
    details, output = write_csv(tmp_path / "items.csv", DETAILS), tmp_path / "out.csv"
    skipped = write_csv(tmp_path / "skipped.csv", [{"user_id": "u3", "item_id": "i5"}])
    flags = [f"--workdir={folder}", f"--output={output}", f"--details={details}", "--k=30"]
    assert "870 pairs" in run_command("bst_jax.similar", *flags)
    assert (
        output.read_text()
        .replace('"', "")
        .startswith("item_id,rank,similar_item_id,title,brand,score")
    )
    assert "1,199 recommendations" in run_command(
        "bst_jax.recommend", *flags, f"--exclude={skipped}"
    )
    titles = {
        row["item_id"]: row["title"] for row in csv.DictReader(output.open(encoding="utf-8-sig"))
    }
    assert titles == {"i0": ""} | {row["item_id"]: "'" + row["title"] for row in DETAILS}


def test_the_vectors_give_the_similar_items_and_the_networks_order(folder, model, tmp_path):
    write_vectors(open_run(folder), tmp_path / "out")
    users, items = (pq.read_table(tmp_path / f"out/{name}.parquet") for name in ("users", "items"))
    assert users.schema.metadata == {b"holds": b"network", b"lacks": b"second_stage"}
    ids, vectors = items["item_id"].to_pylist(), np.array(items["vector"].to_pylist())
    cosines = vectors @ vectors[ids.index("i7")]
    similar, best = model.similar("i7", k=4).to_pydict(), np.argsort(-cosines)[1:5]
    assert similar["similar_item_id"] == [ids[at] for at in best]
    np.testing.assert_allclose(similar["score"], cosines[best], atol=1e-5)
    own = next(row["vector"] for row in users.to_pylist() if row["user_id"] == "u3")
    new = sorted({*ids} - {e["item_id"] for e in EVENTS if e["user_id"] == "u3"})[:5]
    logits = [model.explain(item, user="u3").stages["network"] for item in new]
    scorer = model._saved.scorer
    products = scorer.model.logit_scale(scorer.params) * vectors[[*map(ids.index, new)]] @ own
    np.testing.assert_allclose(np.diff(products), np.diff(logits), atol=1e-3)


def test_only_an_item_of_which_something_is_known_has_similar_ones(model):
    assert not len(model.similar("new"))
    assert len(model.similar({"item_id": ["new"], "category": ["c1"]})) == 10


def test_a_click_model_has_no_vectors(tmp_path):
    untrained_run(load_config("log.py", TINY), tmp_path / "run", events=EVENTS)
    with pytest.raises(UserError, match=":next_item"):
        write_vectors(open_run(tmp_path / "run"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
