"""Workbooks, files without a header, lists, short years and zones read like a plain file."""

import csv
import json
from datetime import UTC, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from bst_jax import UserError, load_config, load_dataset
from tests.helpers import (
    TINY,
    all_batches,
    assert_trees_equal,
    log_config,
    random_events,
    store_of,
    write_csv,
)

# Whole minutes, over several months.
EVENTS = [e | {"timestamp": 1_700_000_040 + i * 60_000} for i, e in enumerate(random_events(200))]
NAMES = tuple(EVENTS[0])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return log_config(write_csv(tmp_path_factory.mktemp("plain") / "log.csv", EVENTS))


def assert_same_log(config, plain):
    assert_trees_equal(all_batches(config), all_batches(plain))
    assert_trees_equal(store_of(config).times, store_of(plain).times)


def dated(pattern, hours=0):
    def text(event):
        time = datetime.fromtimestamp(event["timestamp"], UTC) + timedelta(hours=hours)
        return time.strftime(pattern)

    return [event | {"timestamp": text(event)} for event in EVENTS]


def test_a_workbook_with_notes_a_title_and_dates(tmp_path, plain):
    frame = pd.DataFrame(EVENTS).assign(timestamp=lambda f: pd.to_datetime(f.timestamp, unit="s"))
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame({"Read me": ["Exported on Monday"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Events", index=False, startrow=2, startcol=1)
        book.sheets["Events"]["A1"] = "Clicks"
    assert_same_log(log_config(tmp_path / "log.xlsx"), plain)


def test_sheets_that_are_alike_must_be_named(tmp_path, plain):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        for name, rows in (("2023", EVENTS[:80]), ("2024", EVENTS[80:])):
            pd.DataFrame(rows).to_excel(book, sheet_name=name, index=False)
    with pytest.raises(UserError, match=r"'2023', '2024'.*data.sheets"):
        store_of(log_config(tmp_path / "log.xlsx"))
    assert_same_log(log_config(tmp_path / "log.xlsx", {"data.sheets": "2023,2024"}), plain)


def test_a_file_that_is_no_workbook_is_named(tmp_path):
    with pytest.raises(UserError, match=r"log.xlsx as a workbook"):
        store_of(log_config(write_csv(tmp_path / "log.xlsx", EVENTS[1:])))


@pytest.mark.parametrize("separator", [",", "\t", "::", " "])
def test_the_config_names_the_columns_of_a_file_without_a_header(tmp_path, plain, separator):
    path = tmp_path / "log.dat"
    path.write_text("".join(separator.join(map(str, e.values())) + "\n" for e in EVENTS))
    assert_same_log(log_config(path, {"data.column_names": NAMES}), plain)
    with pytest.raises(UserError, match="names 4 columns"):
        store_of(log_config(path, {"data.column_names": NAMES[:4]}))


def test_a_missing_header_is_said_and_a_present_one_is_no_row(tmp_path, plain):
    (tmp_path / "log.dat").write_text("1,10,1700000000,1\n2,11,1700000001,0\n")
    with pytest.raises(UserError, match=r"seems to have no header.*data.column_names"):
        store_of(log_config(tmp_path / "log.dat"))
    assert_same_log(log_config(plain.data.path, {"data.column_names": NAMES}), plain)


@pytest.mark.parametrize("pattern", ["%m/%d/%y %H:%M", "%d.%m.%y %H:%M", "%d-%m-%y %I:%M %p"])
def test_two_digit_years(tmp_path, plain, pattern):
    assert_same_log(log_config(write_csv(tmp_path / "log.csv", dated(pattern))), plain)


@pytest.mark.parametrize(("zone", "hours"), [("PDT", -7), ("CEST", 2), ("UTC", 0)])
def test_a_zones_abbreviation_is_applied(tmp_path, plain, zone, hours):
    path = write_csv(tmp_path / "log.csv", dated(f"%Y-%m-%d %H:%M:%S {zone}", hours))
    assert_same_log(log_config(path), plain)


@pytest.mark.parametrize("zone", ["BST", "CST", "IST"])
def test_an_ambiguous_zone_must_be_stated(tmp_path, plain, zone):
    path = write_csv(tmp_path / "log.csv", dated(f"%Y-%m-%d %H:%M:%S {zone}", -5.5))
    with pytest.raises(UserError, match=f"data.time_zones={zone}="):
        store_of(log_config(path))
    assert_same_log(log_config(path, {"data.time_zones": f"{zone}=-05:30"}), plain)


@pytest.mark.parametrize(
    "form", [str, json.dumps, lambda ids: "{" + ",".join(ids) + "}"], ids=["Python", "JSON", "SQL"]
)
def test_histories_written_as_lists(tmp_path, form):
    def batches(name, write):
        rows = [e | {"past": write([f"i{j}" for j in range(i % 4)])} for i, e in enumerate(EVENTS)]
        path = write_csv(tmp_path / name, rows)
        return all_batches(log_config(path, {"data.columns.item_history": "past"}))

    assert_trees_equal(batches("lists.csv", form), batches("joined.csv", "|".join))


def recbole_config(folder):
    return load_config("configs/recbole.py", TINY | {"data.path": str(folder)})


def write_atomic(path, rows, delimiter="\t"):
    kinds = {"timestamp": "float", "label": "float", "categories": "token_seq"}
    typed = [{f"{k}:{kinds.get(k, 'token')}": v for k, v in row.items()} for row in rows]
    write_csv(path, typed, delimiter=delimiter)


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_recboles_other_separators(tmp_path, plain, delimiter):
    write_atomic(tmp_path / "shop.inter", EVENTS, delimiter)
    assert_same_log(recbole_config(tmp_path), plain)


def test_recboles_ready_splits_and_quoted_categories(tmp_path):
    events = [{k: v for k, v in event.items() if k != "category"} for event in EVENTS]
    for split, rows in (("train", events[70:]), ("valid", events[:30]), ("test", events[30:70])):
        write_atomic(tmp_path / f"shop.{split}.inter", rows)
    items = [{"item_id": f"i{i}", "categories": "'Skin Care', 'Face'"} for i in range(60)]
    write_atomic(tmp_path / "shop.item", items)
    dataset = load_dataset(recbole_config(tmp_path))
    assert [len(split) for split in dataset.splits.values()] == [130, 30, 40]
    assert sorted(dataset.store.tables["category"]["value"].to_pylist()) == ["Face", "Skin Care"]


def test_recboles_movielens_without_users(tmp_path):
    rows = [
        {k: e[k] for k in ("user_id", "item_id", "timestamp")} | {"rating": 3 + e["label"]}
        for e in EVENTS
    ]
    write_atomic(tmp_path / "ml-10m.inter", rows)
    write_atomic(tmp_path / "ml-10m.item", [{"item_id": "i1", "genre": "Drama"}])
    store = store_of(load_config("configs/movielens.py", {"data.path": str(tmp_path)}))
    assert store.labels.sum() == sum(event["label"] for event in EVENTS)


def test_amazons_bullet_points_are_no_category(tmp_path):
    reviews = [
        {"reviewerID": e["user_id"], "asin": e["item_id"], "unixReviewTime": e["timestamp"]}
        for e in EVENTS
    ]
    path = ["Clothing", "Shirts", "100% Cotton", "Imported"]
    items = [{"asin": f"i{i}", "category": path} for i in range(60)]
    for name, rows in (("reviews.json", reviews), ("meta_Clothing.json", items)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    store = store_of(load_config("configs/amazon.py", {"data.path": str(tmp_path)}))
    assert store.tables["category"]["value"].to_pylist() == ["Shirts"]


def test_an_error_in_a_frame_names_the_frame():
    frame = pd.DataFrame(EVENTS).assign(price="cheap")
    config = load_config("configs/log.py", {"data.features.context": "price:numeric"})
    with pytest.raises(UserError, match="given as `events`, column 'price'"):
        load_dataset(config, events=frame)


def test_a_workbook_holds_the_log_and_its_items(tmp_path, plain):
    frame, path = pd.DataFrame(EVENTS), tmp_path / "shop.xlsx"
    with pd.ExcelWriter(path) as book:
        frame.drop(columns="category").to_excel(book, sheet_name="events", index=False)
        frame[["item_id", "category"]].to_excel(book, sheet_name="items", index=False)
    for named in ({}, {"data.sheets": "events", "data.items_sheets": "items"}):
        assert_same_log(log_config(path, {"data.items_path": str(path)} | named), plain)
    with pytest.raises(UserError, match=r"'events', 'items'.*data.sheets"):
        store_of(log_config(path, {"data.sheets": "event"}))


@pytest.mark.parametrize("header", [True, False])
def test_no_sheet_with_more_rows_is_left_out_silently(tmp_path, header):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame(EVENTS[:80]).to_excel(book, sheet_name="Jan", index=False)
        rest = pd.DataFrame(EVENTS[80:]).drop(columns=["category"] * header)
        rest.to_excel(book, sheet_name="Feb", index=False, header=header)
    with pytest.raises(UserError, match=r"'Jan', 'Feb'.*data.sheets"):
        store_of(log_config(tmp_path / "log.xlsx"))


def test_a_first_row_of_text_ids_is_suspected_of_being_no_header(tmp_path):
    pd.DataFrame(EVENTS).to_csv(tmp_path / "log.csv", header=False, index=False)
    with pytest.raises(UserError, match=r"no header.*data.column_names"):
        store_of(log_config(tmp_path / "log.csv"))


@pytest.mark.parametrize(
    ("zone", "pattern"), [("BST", "%H:%M %Z %d/%m/%Y"), ("bst", "%F %H:%M %Z")]
)
def test_an_ambiguous_zone_is_found_wherever_it_stands(tmp_path, plain, zone, pattern):
    pattern = pattern.replace("%F", "%Y-%m-%d")
    path = write_csv(tmp_path / "log.csv", dated(pattern.replace("%Z", zone), hours=1))
    stated = {"data.time_format": pattern}
    with pytest.raises(UserError, match=r"BST is \+01:00 in Britain"):
        store_of(log_config(path, stated))
    assert_same_log(log_config(path, stated | {"data.time_zones": ("BST=+01:00",)}), plain)


@pytest.mark.parametrize("pattern", ["%H:%M %a %d/%m/%Y", "%H:%M %b %d %Y", "%H:%M %B %d %Y"])
def test_a_weekday_or_month_after_the_clock_is_no_zone(tmp_path, plain, pattern):
    rows = [row | {"timestamp": row["timestamp"].upper()} for row in dated(pattern)]
    path = write_csv(tmp_path / "log.csv", rows)
    assert_same_log(log_config(path, {"data.time_format": pattern}), plain)


def test_a_missing_value_of_one_column_is_kept_in_the_others(tmp_path):
    rows = [e | {"user_id": int(e["user_id"][1:])} for e in EVENTS]
    options = {"data.missing_values": ("user_id=0",), "data.max_bad_fraction": 0.5}
    kept = write_csv(tmp_path / "kept.csv", [row for row in rows if row["user_id"]])
    assert_same_log(log_config(write_csv(tmp_path / "log.csv", rows), options), log_config(kept))


def test_the_padding_of_ready_made_histories_is_left_out(tmp_path):
    def config(name, pads):
        rows = [
            e
            | {"past": [f"p{i % 9}", f"p{i % 4}"] + ["-1"] * pads}
            | {"kinds": [f"k{i % 3}", "k9"] + ["0"] * pads}
            for i, e in enumerate(EVENTS)
        ]
        columns = {"data.columns.item_history": "past", "data.columns.category_history": "kinds"}
        options = columns | {"data.missing_values": ("past=-1",)}
        return log_config(write_csv(tmp_path / name, rows), options)

    assert_same_log(config("padded.csv", 50), config("bare.csv", 0))


@pytest.mark.parametrize("form", [str, lambda name: [name, "Face"]])
def test_a_space_between_ids_does_not_split_a_categorys_name(tmp_path, form):
    names = ["Skin Care", "Hair Care", "Toys"]
    rows = [e | {"category": form(names[i % 3])} for i, e in enumerate(EVENTS)]
    config = log_config(
        write_csv(tmp_path / "log.csv", rows), {"data.features.list_separator": " "}
    )
    assert set(store_of(config).tables["category"]["value"].to_pylist()) - {"Face"} == set(names)


def test_a_frame_may_hold_ranges(plain):
    frame = pd.DataFrame(EVENTS).assign(band=lambda f: pd.qcut(f.timestamp % 7919, 3))
    config = load_config("log", TINY | {"data.features.context": "band"})
    assert load_dataset(config, events=frame).store.tables["feature_0"].num_rows == 3


@pytest.mark.parametrize("pattern", ["%d %b %Y %H:%M:%S", "%B %d, %Y %I:%M %p"])
def test_months_may_have_names(tmp_path, plain, pattern):
    assert_same_log(log_config(write_csv(tmp_path / "log.csv", dated(pattern))), plain)


def values_of(config, field):
    return set(store_of(config).tables[field]["value"].to_pylist())


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("names", "dialect"),
    [
        (['Lamp "Nova",\tXL', 'Pipe 12"', "Shelf"], {"escapechar": "\\", "doublequote": False}),
        (["Drive, C:\\", 'Say \\"x\\"', 'Pipe 12"'], {}),
    ],
)
def test_a_quote_is_escaped_by_a_backslash_or_doubled(tmp_path, names, dialect, quoting, delimiter):
    rows = [e | {"category": names[i % 3]} for i, e in enumerate(EVENTS)]
    path = write_csv(tmp_path / "log.csv", rows, quoting=quoting, delimiter=delimiter, **dialect)
    assert values_of(log_config(path), "category") == set(names)
    assert len(store_of(log_config(path)).times) == len(EVENTS)


@pytest.mark.parametrize(
    "shares", [(5, 5, 0, 0), (9, 1, 0, 0), (1, 9, 0, 0), (0, 1, 9, 0), (1, 0, 0, 9), (1, 1, 1, 1)]
)
def test_epoch_times_may_mix_their_units(tmp_path, plain, shares):
    powers = np.random.default_rng(0).choice(4, len(EVENTS), p=np.divide(shares, sum(shares)))
    rows = [
        e | {"timestamp": e["timestamp"] * 1000 ** int(power)}
        for e, power in zip(EVENTS, powers, strict=True)
    ]
    assert_same_log(log_config(write_csv(tmp_path / "log.csv", rows)), plain)


@pytest.mark.parametrize(
    ("scale", "stray", "stated"),
    [(1, 9_999_999_999_999, ""), (1000, 0, ""), (1000, 2**31 - 1, ""), (1, 1_700_000_040_000, "s")],
)
def test_a_placeholder_or_a_stated_unit_allows_no_other_unit(tmp_path, plain, scale, stray, stated):
    rows = [e | {"timestamp": e["timestamp"] * scale} for e in EVENTS]
    path = write_csv(tmp_path / "log.csv", [*rows, EVENTS[0] | {"timestamp": stray}])
    assert_same_log(log_config(path, {"data.time_format": stated}), plain)


def workbook_of(rows, margin=0):
    book = openpyxl.Workbook()
    for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
        book.active.append([None] * margin + row)
    return book


@pytest.mark.parametrize(("first", "step"), [(10**16, 1), (4 * 10**15, 10)])
def test_a_workbooks_ids_that_may_be_rounded_are_refused(tmp_path, first, step):
    def config(kind):
        rows = [e | {"item_id": kind(first + step * int(e["item_id"][1:]))} for e in EVENTS]
        workbook_of(rows).save(tmp_path / "log.xlsx")
        return log_config(tmp_path / "log.xlsx")

    with pytest.raises(UserError, match=r"log.xlsx, column 'item_id'.*may be rounded.*as text"):
        store_of(config(int))
    assert str(first + step) in values_of(config(str), "item")


def test_a_workbooks_long_numbers_that_lose_nothing_are_read(tmp_path, plain):
    rows = [
        e | {"timestamp": e["timestamp"] * 10**9, "order": 10**17 + i} for i, e in enumerate(EVENTS)
    ]
    workbook_of(rows).save(tmp_path / "log.xlsx")
    assert_same_log(log_config(tmp_path / "log.xlsx"), plain)
    ids = [4 * 10**15 + i % 7 for i in range(len(EVENTS))]
    workbook_of([e | {"item_id": i} for e, i in zip(EVENTS, ids, strict=True)]).save(
        tmp_path / "ids.xlsx"
    )
    assert values_of(log_config(tmp_path / "ids.xlsx"), "item") == set(map(str, ids))


@pytest.mark.parametrize(("epoch", "days"), [(WINDOWS_EPOCH, 25_569), (MAC_EPOCH, 24_107)])
def test_days_count_from_the_workbooks_own_start(tmp_path, plain, epoch, days):
    rows = [e | {"timestamp": days + e["timestamp"] / 86400} for e in EVENTS]
    rows[0]["timestamp"] = datetime.fromtimestamp(EVENTS[0]["timestamp"], UTC).replace(tzinfo=None)
    book = workbook_of(rows)
    book.epoch = epoch
    book.save(tmp_path / "log.xlsx")
    assert_same_log(log_config(tmp_path / "log.xlsx", {"data.time_format": "spreadsheet"}), plain)


@pytest.mark.parametrize("margin", [0, 2])
def test_merged_cells_hold_their_value_throughout(tmp_path, margin):
    shared = ("user_id", "category", "timestamp")
    rows = [e | {name: EVENTS[i - i % 4][name] for name in shared} for i, e in enumerate(EVENTS)]
    book = workbook_of(rows, margin)
    book.active.insert_rows(2)  # for a header that is two rows high
    for column, name in enumerate(NAMES, margin + 1):
        spans = [(top, top + 3) for top in range(3, len(rows), 4) if name in shared]
        for top, bottom in [(1, 2), *spans]:
            book.active.merge_cells(None, top, column, bottom, column)
    book.save(tmp_path / "log.xlsx")
    plain = log_config(write_csv(tmp_path / "log.csv", rows))
    assert_same_log(log_config(tmp_path / "log.xlsx", {"data.max_bad_fraction": 0.0}), plain)


def test_a_heading_across_the_table_is_no_event(tmp_path, plain):
    book = workbook_of([*EVENTS, {"user_id": datetime(2024, 3, 1)}])
    book.active.merge_cells(None, len(EVENTS) + 2, 1, len(EVENTS) + 2, len(NAMES))
    book.save(tmp_path / "log.xlsx")
    assert_same_log(log_config(tmp_path / "log.xlsx"), plain)
