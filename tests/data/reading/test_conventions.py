"""What a log means by its cells: lists of items, refunds, placeholders, clicks and order lines."""

import json
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, load_config, load_dataset
from bst_jax.data.layouts import find_files
from bst_jax.data.reading.dropped import warn_of_dropped
from bst_jax.data.reading.item_lists import _are_lists
from bst_jax.data.reading.main_log import EarlierRun, read_log
from bst_jax.data.reading.reader import reading
from tests.helpers import START, log_config, random_events, settings_of, store_of, write_csv

CLICKS, SALES = (
    [
        {k: v for k, v in event.items() if k != "category"}
        for event in random_events(200, labels=own)
    ]
    for own in (True, False)
)
WORDS = ["milk", "whole wheat bread", "eggs", "tea", "rolls/buns", "jam", "soda", "rice", "oil"]


@pytest.fixture
def read(tmp_path):
    """The rows' events in the file's order, and the log."""

    def read(rows, options=None, columns="user_id, item_id, time // 1000000, label", **known):
        path = tmp_path / "log.parquet"
        if any(isinstance(value, list) for value in rows[0].values()):
            pq.write_table(pa.Table.from_pylist(rows), path)
        else:
            path = write_csv(tmp_path / "log.csv", rows)
        data = settings_of(log_config(path, options))
        with reading(data, "log") as reader:
            log = read_log(reader, find_files(data), data, EarlierRun(**known)).log
            return reader.db.sql(f"SELECT {columns} FROM events ORDER BY row_index").fetchall(), log

    return read


def plain(rows):
    return [(r["user_id"], str(r["item_id"]), r["timestamp"], r.get("label", 1)) for r in rows]


def with_column(name, values, rows=SALES):
    return [row | {name: values[i % len(values)]} for i, row in enumerate(rows)]


def baskets(items, sizes):
    rng = np.random.default_rng(0)
    drawn = (sorted(rng.choice(len(items), rng.choice(sizes), replace=False)) for _ in SALES)
    return [[items[i] for i in own] for own in drawn]


@pytest.mark.parametrize(
    ("items", "sizes", "write"),
    [
        (range(10, 40), [3], lambda own: ", ".join(map(str, own))),
        (range(100, 140), [1, 2, 3], lambda own: ",".join(map(str, own))),
        ([f"{i:03}" for i in range(1, 99)], [1, 2, 3, 4], ",".join),
        (range(30), [1, 2, 3], lambda own: "/".join(map(str, own))),
        ([f"N{i}" for i in range(30)], [2, 5], " ".join),
        (WORDS, [1, 2, 4], ",".join),
        (WORDS, [2], json.dumps),
        (WORDS, [1, 3], str),
        (range(30), [1, 3], lambda own: str(np.array(own))),
        (range(30), [1, 3], list),
        (range(30), [1, 3], lambda own: str(tuple(own))),
    ],
)
def test_each_item_of_a_basket_is_an_event(read, items, sizes, write):
    lists = baskets(items, sizes)
    events, log = read(with_column("item_id", [write(own) for own in lists]))
    assert log.notes[0].startswith(f"Split {sum(len(own) > 1 for own in lists)} cell(s)")
    lines = [row | {"item_id": x} for row, own in zip(SALES, lists, strict=True) for x in own]
    assert events == plain(lines)


@pytest.mark.parametrize("write", [" ".join, ",".join, json.dumps, list])
def test_impressions_bring_their_labels(read, write):
    lists = baskets([f"N{i}-{label}" for i in range(30) for label in (0, 1)], [2, 3])
    events, log = read(with_column("item_id", [write(own) for own in lists]))
    assert [f"{item}-{label}" for _, item, _, label in events] == [x for own in lists for x in own]
    assert log.labelled


@pytest.mark.parametrize(
    "name",
    [
        lambda i: f"{['Red', 'Blue', 'Dark Blue'][i % 3]} {['Hat', 'Wool Hat', 'Mug'][i % 7 % 3]}",
        lambda i: ["Shirt", "Hat", "Sock"][i % 3] + ["", ", red", ", red, L", ", L", ", M"][i % 5],
        lambda i: f"Film {i}, The (19{i % 90 + 10})" if i % 3 else f"[REC] {i}",
        lambda i: f"iPhone {i % 15} Pro {2 ** (i % 4 + 6)}",
        lambda i: f"{i % 4}|{i}",
        lambda i: "|".join(map(str, [i % 3, 10 + i % 9, 100 + i % 27, 1000 + i][: 2 + i % 3])),
        lambda i: f"{i * 173:,}",
        lambda i: f"SKU{i // 2}-{i % 2}",
        lambda i: f"{{{i:08X}-4F89-11D3}}",
        lambda i: f"({i % 4}, {i + 10})",
        lambda i: i - 30,
        lambda i: "|".join(map(str, [10000 + i, i % 5, i % 9, i % 7][: 2 + i % 3])),
        lambda i: ",".join(map(str, [f"SKU{100 + i}", 38 + i % 5, 30 + i % 4][: 1 + i % 3])),
        lambda i: ["", "Manager, ", "Director, "][i % 3] + WORDS[i // 3 % 9],
        lambda i: f"{i % 28 + 1}/{i % 12 + 1}/2024",
        lambda i: f"{4000 + i} {i * 7919 % 10**4:04} {i * 31 % 10**4:04}",
        lambda i: ["Missing", "Blank", "Other", "Unknown Pleasures", "0", "Guest", "Nan"][i % 7],
    ],
)
def test_names_and_keys_of_several_parts_are_ids(read, name):
    rows = with_column("item_id", [name(i) for i in range(100)])
    assert read(rows)[0] == plain(rows)


def test_a_short_update_has_the_lists_of_the_earlier_log(read):
    _, log = read(with_column("item_id", [";".join(own) for own in baskets(WORDS, [1, 3])]))
    events, _ = read([SALES[0] | {"item_id": "tea;jam"}], conventions=log.conventions)
    assert [event[1] for event in events] == ["tea", "jam"]


def test_an_update_has_the_earlier_order_of_day_and_month_unless_it_shows_another(read):
    def first_time(dates):
        return read(with_column("timestamp", dates), time_format="day_first")[0][0][2]

    assert first_time(["04/03/2024", "10/03/2024"]) == 1709510400
    assert first_time(["03/04/2024", "03/14/2024"]) == 1709510400


@pytest.mark.parametrize("listed", ["a", "z"])
def test_an_updates_item_table_gains_the_earlier_and_the_new_items(read, tmp_path, listed):
    items = write_csv(tmp_path / "items.csv", [{"item_id": listed, "category": "given"}])
    earlier = {"items": pa.table({"item_id": ["a", "b"], "category": ["old", "old"]})}
    cells = [("a", 1, "own"), ("b", 1, "own"), ("c", 2, "late"), ("c", 1, "early"), ("c", 3, "")]
    rows = [
        {"user_id": "u", "item_id": item, "timestamp": START + time, "category": category}
        for item, time, category in cells
    ]
    found, _ = read(rows, {"data.items_path": str(items)}, "category", tables=earlier)
    assert found == [("given" if listed == "a" else "old",), ("old",), *[("late",)] * 3]


@pytest.mark.parametrize(
    ("items", "sizes", "separator"),
    [
        (range(20), [2], "|"),
        (range(10**6), [3], ","),
        (range(10**6), [1, 2, 3, 4], ";"),
        (range(100), [1] * 9 + [2], "|"),
        (["tea", "jam", "oil", "rye"], [2, 3], " "),
        ([f"{i}:{n}" for i in range(20) for n in (1, 2)], [1, 2, 3], ";"),
    ],
)
def test_some_cells_may_be_baskets_or_ids(read, items, sizes, separator):
    rng = np.random.default_rng(0)
    cells = [separator.join(map(str, rng.permutation(own))) for own in baskets(items, sizes)]
    rows = with_column("item_id", cells)
    with pytest.raises(UserError, match=r"may hold lists.*list item_id in data.literal_values"):
        read(rows)
    assert read(rows, {"data.literal_values": "item_id"})[0] == plain(rows)


def test_a_list_of_records_is_refused(read):
    cells = [json.dumps([{"id": x} for x in own]) for own in baskets(range(30), [1, 2])]
    with pytest.raises(UserError, match="other details"):
        read(with_column("item_id", cells))


@pytest.mark.parametrize("sizes", [[3], [1, 2, 3], [2, 4, 8], [30, 50]])
@pytest.mark.parametrize("items", [60, 150, 400, 1000, 3000, 10**5])
def test_baskets_never_pass_for_ids_whatever_the_catalogues_size(items, sizes):
    lists = baskets([f"i{i}" for i in range(items)], sizes)
    assert any(_are_lists(lists, ","))


@pytest.mark.parametrize(
    ("column", "sale", "undone"),
    [
        ("Quantity (units)", 2, -1),
        ("qty_shipped", 2, -1),
        ("itemCount", 2, -1),
        ("state", "non-refundable", "canceled"),
        ("fulfillment_status", "refund denied", "cancelled"),
        ("event_action", "Add to Cart", "Remove from Cart"),
        ("event", "order_created", "refund_created"),
        ("event", "Return of the King", "Cancelled by seller"),
        ("quantity", 2, -1),
        ("Qty.", "1e-05", "−2"),
        ("Order Amount ($)", "$12.50", "-$12.50"),
        ("line_total", "0.00", "(1,200.00)"),
        ("revenue", "-0.00", "12,50-"),
        ("UnitPrice", -1, -0.5),
        ("action", "add_to_cart", "remove_from_cart"),
        ("eventType", "return_visit", "RemoveFromWishlist"),
        ("event_name", "view_refund_policy", "Refund"),
        ("behavior", "like", "dislike"),
        ("transaction_type", "Sale", "Return"),
        ("order_status", "not returned", "Order Cancelled"),
        ("is_return", "False", "True"),
    ],
)
def test_what_undoes_a_purchase_is_none(read, caplog, column, sale, undone):
    rows = with_column(column, [sale, sale, sale, undone])
    events, log = read(rows)
    assert events == plain([row for row in rows if row[column] == sale])
    assert [(repr(column) in why, count) for why, count in log.dropped.items()] == [(True, 50)]
    warn_of_dropped(log.dropped, ["log"])
    assert "list that column in data.literal_values" in caplog.text
    assert log.conventions.exclusions[-1].excludes_any([str(undone)])
    assert not log.conventions.exclusions[-1].excludes_any([str(sale)])
    assert read(rows, {"data.literal_values": (column,)})[0] == plain(rows)
    assert read(with_column(column, [sale, undone], CLICKS))[0] == plain(CLICKS)


def test_a_stated_action_may_have_any_name_and_any_share_of_removals(read):
    rows = with_column("what", ["buy", "cancel", "refunded", "return"])
    options = {"data.columns.action": "what"}
    assert read(rows, options)[0] == plain(rows[::4])
    assert len(read(rows, options | {"data.literal_values": "return"})[0]) == 100


@pytest.mark.parametrize("column", ["discount_amount", "profit", "longitude", "stock_quantity"])
def test_other_negative_numbers_mean_nothing(read, column):
    assert read(with_column(column, [1, 2, -3]))[0] == plain(SALES)


@pytest.mark.parametrize(
    ("column", "usual", "rare"),
    [("amount", -5, 5), ("status", "returned", "due"), ("type", "return", "single")],
)
def test_a_log_of_debits_or_of_loans_can_mean_two_things(read, column, usual, rare):
    rows = with_column(column, [rare, usual, usual, usual])
    with pytest.raises(UserError, match=f"max_bad_fraction.*list {column} in data.literal_values"):
        read(rows)
    assert read(rows, {"data.literal_values": column})[0] == plain(rows)
    assert read(rows, {"data.max_bad_fraction": 0.8})[0] == plain(rows[::4])


@pytest.mark.parametrize("column", ["account_status", "ticket_type", "event_title"])
def test_what_describes_something_else_undoes_nothing(read, column):
    assert read(with_column(column, ["a", "b", "Cancelled"]))[0] == plain(SALES)


@pytest.mark.parametrize("role", ["user", "item"])
def test_a_placeholder_is_no_id(read, role):
    words = ["(not set)", "unknown", "Unknown", "(none)", "undefined", "<UNK>", "NOT_SET", "-"]
    words += ["?", "-1", "(other)", "MISSING", *(["guest", "Anonymous"] if role == "user" else [])]
    rows = CLICKS + with_column(f"{role}_id", words, CLICKS)
    events, log = read(rows)
    assert events == plain(CLICKS)
    assert log.dropped == {f"a placeholder for the {role}": 200}
    assert read([*CLICKS, CLICKS[0] | {f"{role}_id": "null"}])[1].dropped == {f"no {role}": 1}
    assert log.conventions.exclusions[role == "item"].excludes_any(words[:1])
    kept = read(rows, {"data.literal_values": "Unknown"})[0][200:]
    assert {event[role == "item"] for event in kept} == {"Unknown"}


def test_a_side_table_loses_its_placeholders(read, tmp_path):
    items = [{"item_id": x, "category": i} for i, x in enumerate(["i1", "unknown", "unknown"])]
    options = {"data.items_path": str(write_csv(tmp_path / "items.csv", items))}
    assert read(SALES, options, "(SELECT list(item_id) FROM items)")[0][0] == (["i1"],)


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("click", (0, 1), {}),
        ("Clicked", ("no", "yes"), {}),
        ("is_click", (False, True), {}),
        ("clk", (-1, 1), {"data.label.positive_values": "1"}),
    ],
)
def test_a_column_of_clicks_is_the_label(read, name, values, options):
    clicks = [values[event["label"]] for event in CLICKS]
    rows = [{k: v for k, v in e.items() if k != "label"} for e in with_column(name, clicks, CLICKS)]
    events, log = read(with_column("is_like", [0, 1], rows), options)
    assert (events, log.label_column) == (plain(CLICKS), name)
    assert not read(rows, {"data.columns.label": ""})[1].labelled


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("click", [1], {}),
        ("clicks", [1, 2, 7], {}),
        ("click", [0, 1], {"data.features.context": "click"}),
        ("likes", [0, 1, 250], {}),
        ("is_mobile", [0, 1], {}),
    ],
)
def test_other_columns_leave_a_log_of_positives(read, name, values, options):
    assert read(with_column(name, values), options)[0] == plain(SALES)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, [1, 0]) for name in ("purchased", "ad_click", "clicked_item", "label_click")),
        ("target", [1, -1]),
        ("clicks", [0, 1, 2]),
    ],
)
def test_a_column_that_may_be_the_label_is_named(read, name, values):
    rows = with_column(name, values)
    with pytest.raises(UserError, match=f"'{name}'.*data.columns.label=''"):
        read(rows)
    assert read(rows, {"data.columns.label": ""})[0] == plain(SALES)
    labels = read(rows, {"data.columns.label": name, "data.label.threshold": 1}, "label")[0]
    assert labels == [(row[name] >= 1,) for row in rows]


def test_a_label_rule_reads_the_action_of_taobao(tmp_path):
    lines = (
        f"{i % 9},{i % 7},1,{['pv', 'buy'][i % 2]},{1511539200 + 7000 * i}" for i in range(110)
    )
    (tmp_path / "UserBehavior.csv").write_text("\n".join(lines))
    options = {"data.path": str(tmp_path), "data.label.positive_values": "buy"}
    assert Counter(store_of(load_config("configs/taobao.py", options)).labels) == {0: 55, 1: 55}


def orders(blank, numbered=True):
    """Whole lines, and those in which only an order's first has the `blank` columns."""
    lines = [
        {"order": i // 3, "user_id": f"u{i // 3 % 7}", "timestamp": START + i // 3}
        | {"item_id": f"i{i % 11}", "shop": f"s{i // 3 % 2}", "colour": "red" if i % 2 else ""}
        for i in range(120)
    ]
    lines = [{k: v for k, v in line.items() if numbered or k != "order"} for line in lines]
    return lines, [x | dict.fromkeys(blank, "") if i % 3 else x for i, x in enumerate(lines)]


@pytest.mark.parametrize(("more", "numbered"), [([], True), (["order"], True), ([], False)])
def test_further_lines_have_their_orders_user_time_and_context(read, more, numbered):
    whole, rows = orders(["user_id", "timestamp", "shop", *more], numbered)
    asked = {"data.features.context": "shop,colour"}, "user_id, item_id, time, feature_0, feature_1"
    assert read(rows, *asked)[0] == read(whole, *asked)[0]


def test_a_guests_order_and_a_cancelled_one_are_left_out_whole(read):
    whole, rows = orders(["user_id", "timestamp"])
    rows = with_column("status", ["paid", "", ""], rows)
    rows[3]["user_id"], rows[6]["status"] = "", "cancelled"
    assert read(rows)[0] == plain(whole[:3] + whole[9:])


def test_a_refund_on_an_orders_first_line_leaves_the_others(read):
    whole, rows = orders(["user_id", "timestamp"])
    assert read(with_column("quantity", [-1] + [1] * 119, rows))[0] == plain(whole[1:])


def test_only_the_lines_of_one_order_are_filled(read):
    whole, rows = orders(["user_id", "timestamp"])
    rows[4]["order"] = "another"
    assert read(rows)[0] == plain(whole[:4] + whole[5:])
    bare = {"user_id": "", "timestamp": ""}
    assert read([*SALES, SALES[0] | bare])[0] == plain(SALES)
    whole, _ = orders([], numbered=False)
    with pytest.raises(UserError, match="3 with no user and no time"):
        read(whole + [whole[0] | bare] * 3)


@pytest.mark.parametrize("blank", ["user_id", "timestamp"])
def test_numbered_lines_get_what_they_lack(read, blank):
    whole, rows = orders([blank])
    events, log = read(rows)
    assert events == plain(whole) and log.notes[0].startswith("Gave 80 row(s)")


def test_a_number_that_users_share_gives_a_guest_no_user(read):
    rows = [row if i % 4 else row | {"user_id": ""} for i, row in enumerate(SALES)]
    assert read(with_column("order", range(99), rows))[1].dropped == {"no user": 50}


@pytest.mark.parametrize("numbered", [True, False])
def test_a_status_that_only_first_lines_have_is_the_orders(read, numbered):
    whole, _ = orders([], numbered)
    statuses = ["refunded", "", ""] + ["paid", "", ""] * 39
    assert read(with_column("status", statuses, whole))[0] == plain(whole[3:])
    statuses[-1] = "refunded"
    assert read(with_column("status", statuses, whole))[0] == plain(whole[1:-1])


@pytest.mark.parametrize("step", [10, 50])
def test_a_few_bare_rows_are_no_orders_lines(read, step):
    bare = {"user_id": "", "timestamp": ""}
    rows = [row | bare if i % step == 7 else row for i, row in enumerate(SALES)]
    with pytest.raises(UserError, match="with no user and no time"):
        read(rows)


def test_a_log_of_dates_may_have_guests(read):
    rows = [row | {"timestamp": f"2024-03-{i // 20 + 10}"} for i, row in enumerate(SALES)]
    rows = [row | {"user_id": ""} if i % 10 == 7 else row for i, row in enumerate(rows)]
    assert read(rows)[1].dropped == {"no user": 20}


def test_guests_are_left_out_but_blank_repeats_are_refused(read):
    rows = [row if i % 4 else row | {"user_id": ""} for i, row in enumerate(SALES)]
    events, log = read(rows)
    assert (events, log.dropped) == (plain([r for r in rows if r["user_id"]]), {"no user": 50})
    rows = [
        row if i % 3 < 2 else row | {"user_id": ""} for i, row in enumerate(orders([], False)[0])
    ]
    with pytest.raises(UserError, match="40 with no user"):
        read(rows)


VECTORS = np.random.default_rng(0).normal(size=(40, 3)).round(3).tolist()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([i + 0.25 for i in range(99)] + [7, "", "-"], "numeric"),
        ([3.5, 4, 4.5], "numeric"),
        (VECTORS, "vector"),
        ([json.dumps(vector) for vector in VECTORS], "vector"),
        ([" ".join(map(str, vector)) for vector in VECTORS], "vector"),
        ([f"a{i % 3}|b{i % 2}" for i in range(6)], "multi"),
        ([[1, 2], [3, 4]], "multi"),
        (['["a", "b"]', '["c"]', "[]"], "multi"),
        ([float(i) for i in range(99)], "categorical"),
        (["1.1", "1.10", "1.2"], "categorical"),
        (["01.11", "01.12", "10.13"], "categorical"),
        (["250.01", "V12.3", "E11.9"], "categorical"),
        ([0.5, 1.5, "large"], "categorical"),
        (["$", "$$", "$0-$10"], "categorical"),
        (["Portland, OR", "Salem, OR", "A|B Testing"], "categorical"),
    ],
)
def test_a_feature_without_a_kind_has_that_of_its_values(read, values, kind):
    def kind_and_texts(declared, options=None, kinds=None):
        options = {"data.features.context": declared} | (options or {})
        texts, log = read(with_column("x", values), options, "feature_0", kinds=kinds or {})
        return next(iter(log.feature_tables)).kind, texts

    assert kind_and_texts("x:4") == kind_and_texts(f"x:{kind}")
    assert kind_and_texts("x:categorical", kinds={"feature_0": "multi"})[0] == "categorical"
    assert kind_and_texts("x", kinds={"feature_0": "multi"}) == kind_and_texts("x:multi")


@pytest.mark.parametrize(("values", "kind"), [(["a"], "multi"), (["a|b", "a"], "categorical")])
def test_a_known_kind_holds_for_the_category_too(read, values, kind):
    log = read(with_column("category", values), kinds={"category": kind})[1]
    assert [feature.kind for feature in log.feature_tables] == [kind]


@pytest.mark.parametrize("price", ["12,50", "$12.50", "1,234.50", "1.234,50 €", "USD 12"])
def test_prices_that_are_no_plain_numbers_are_named(read, price):
    rows = with_column("price", [price, 7])
    with pytest.raises(UserError, match=r"'price'.*1234\.5.*price:categorical"):
        read(rows, {"data.features.context": "price"})
    assert read(rows, {"data.features.context": "price:categorical"}, "feature_0")[0][0] == (price,)


def test_a_word_among_decimals_is_named(read):
    rows = with_column("price", [i + 0.5 for i in range(99)] + ["ask"])
    options = {"data.features.context": "price"}
    with pytest.raises(UserError, match=r"list price=ask in data.missing_values"):
        read(rows, options)
    log = read(rows, options | {"data.missing_values": "price=ask"})[1]
    assert [feature.kind for feature in log.feature_tables] == ["numeric"]


@pytest.mark.parametrize("word", ["kg", "m2", "(EUR)", "%"])
def test_one_word_among_few_distinct_decimals_is_named(read, word):
    rows, options = with_column("size", [0.5, 1, 1.5]), {"data.features.context": "size"}
    rows[0] = rows[0] | {"size": word}
    with pytest.raises(UserError, match=f"'size', has '{re.escape(word)}', which is not a number"):
        read(rows, options)
    units = dict.fromkeys(rows[0], "") | {"size": word}
    log = read([units, *rows[1:]], options)[1]
    assert [feature.kind for feature in log.feature_tables] == ["numeric"]


def test_inferred_kinds_reach_side_tables_and_crosses(tmp_path):
    items = [
        {"item_id": f"i{i}", "price": i + 0.5, "tags": f"a{i % 3}|b{i % 2}", "at": f"{i}.5 1.5"}
        for i in range(60)
    ]
    options = {
        "data.items_path": str(write_csv(tmp_path / "items.csv", items)),
        "data.features.item": "price,tags,at",
        "data.features.crosses": "price*at",
    }
    dataset = load_dataset(log_config(write_csv(tmp_path / "log.csv", CLICKS), options))
    assert [f.kind for f in dataset.store.features] == ["numeric", "multi", "categorical"]
    assert dataset.store.tables["feature_1"]["value"].to_pylist() == ["a0", "a1", "a2", "b0", "b1"]
