"""Files as people have them, and the errors for those that cannot be read."""

import gzip
import json
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import load_dataset
from bst_jax.core.errors import UserError
from bst_jax.data.reading.times import parse_timestamp
from bst_jax.data.store.coding import Vocabulary
from tests.helpers import (
    all_batches,
    assert_trees_equal,
    log_config,
    random_events,
    store_of,
    write_csv,
)

EVENTS = random_events(200)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return all_batches(log_config(write_csv(tmp_path_factory.mktemp("clean") / "log.csv", EVENTS)))


def dated(pattern):
    return lambda time: datetime.fromtimestamp(time, UTC).strftime(pattern)


def with_column(name, change):
    return [event | {name: change(event[name])} for event in EVENTS]


def without(row, name):
    return {key: value for key, value in row.items() if key != name}


TEXT_CHANGES = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "quoted": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "mixed line ends": lambda text: text.replace("1\n", "1\r\n"),
    "title": lambda text: "Clicks, March\n\n" + text,
    "blank rows": lambda text: text.replace("\nu1,", "\n\n  \n,,,,\nu1,") + "\n\n",
    "header spelling": lambda text: text.replace("user_id,item_id", " User ID,ITEM_ID "),
    "spaces": lambda text: text.replace(",", ", "),
}
VALUE_CHANGES = {
    "boolean labels": ("label", lambda label: ["FALSE", "TRUE"][label]),
    "float labels": ("label", float),
    "milliseconds": ("timestamp", lambda time: time * 1000),
    "microseconds": ("timestamp", lambda time: time * 10**6),
    "float seconds": ("timestamp", float),
    "ISO": ("timestamp", dated("%Y-%m-%d %H:%M:%S")),
    "ISO with a zone": ("timestamp", lambda t: dated("%Y-%m-%dT%H:%M:%S+08:00")(t + 8 * 3600)),
    "a space before the zone": (
        "timestamp",
        lambda t: dated("%Y-%m-%d %H:%M:%S -0500")(t - 5 * 3600),
    ),
    "day first": ("timestamp", dated("%d.%m.%Y %H:%M:%S")),
    "month first": ("timestamp", dated("%m/%d/%Y %I:%M:%S %p")),
    "slashes": ("timestamp", dated("%Y/%m/%d %H:%M:%S")),
}


@pytest.mark.parametrize("change", TEXT_CHANGES)
def test_ordinary_dialects_read_like_the_clean_file(tmp_path, clean, change):
    path = write_csv(tmp_path / "log.csv", EVENTS)
    path.write_bytes(TEXT_CHANGES[change](path.read_text()).encode())
    assert_trees_equal(all_batches(log_config(path)), clean)


@pytest.mark.parametrize("change", VALUE_CHANGES)
def test_ordinary_values_read_like_the_clean_file(tmp_path, clean, change):
    path = write_csv(tmp_path / "log.csv", with_column(*VALUE_CHANGES[change]))
    assert_trees_equal(all_batches(log_config(path)), clean)


def test_parquet_and_gzip_read_like_the_clean_file(tmp_path, clean):
    typed = with_column("timestamp", lambda time: datetime.fromtimestamp(time, UTC))
    pq.write_table(pa.Table.from_pylist(typed), tmp_path / "log.parquet")
    text = write_csv(tmp_path / "log.csv", EVENTS).read_bytes()
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(text))
    for name in ("log.parquet", "log.csv.gz"):
        assert_trees_equal(all_batches(log_config(tmp_path / name)), clean)


@pytest.mark.parametrize("name", ["log.jsonl", "log.json.gz"])
def test_json_lines_read_like_the_clean_file(tmp_path, clean, name):
    rows = [e | {"label": bool(e["label"]), "extra": {"a/b": [None]}} for e in EVENTS]
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    assert_trees_equal(all_batches(log_config(tmp_path / name)), clean)


def test_json_ids_stay_text_and_lists_stay_lists(tmp_path):
    rows = [e | {"item_id": [7, "007", 7.0][i % 3], "tags": ["a", 1]} for i, e in enumerate(EVENTS)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    store = store_of(log_config(tmp_path / "log.jsonl", {"data.features.item": "tags:multi"}))
    assert Vocabulary(store.tables["item"]).values() == ["007", "7"]
    assert Vocabulary(store.tables["feature_0"]).values() == ["1", "a"]


@pytest.mark.parametrize("pattern", ["", "*/*", "**/part*"])
def test_folders_and_globs_read_like_one_file(tmp_path, clean, pattern):
    for number in range(5):
        folder = tmp_path / f"category=c{number}"
        folder.mkdir()
        (folder / "_SUCCESS").touch()
        rows = [without(e, "category") for e in EVENTS if e["category"] == f"c{number}"]
        if number % 2:
            write_csv(folder / "part.csv", [dict(reversed(row.items())) for row in rows])
        else:
            pq.write_table(pa.Table.from_pylist(rows), folder / "part.parquet")
    assert_trees_equal(all_batches(log_config(tmp_path / pattern)), clean)


def test_a_part_that_lacks_a_column_is_named(tmp_path):
    write_csv(tmp_path / "a.csv", [without(event, "label") for event in EVENTS])
    write_csv(tmp_path / "b.csv", EVENTS)
    with pytest.raises(UserError, match=r"a.csv has no column 'label'"):
        store_of(log_config(tmp_path))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gbk"])
def test_encodings_are_refused_until_stated(tmp_path, clean, encoding):
    path = write_csv(tmp_path / "log.csv", with_column("category", lambda text: f"é{text}"))
    path.write_bytes(path.read_text().encode(encoding))
    with pytest.raises(UserError, match=r"log.csv is not text.*data.encoding"):
        store_of(log_config(path))
    assert_trees_equal(all_batches(log_config(path, {"data.encoding": encoding})), clean)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_tables_in_memory_read_like_the_clean_file(tmp_path, clean, library):
    items = library([{"item_id": f"i{i}", "category": f"c{i % 5}"} for i in range(60)])
    events = library([without(event, "category") for event in EVENTS])
    dataset = load_dataset(log_config(""), events=events, items=items)
    assert_trees_equal(next(dataset.batches("test"))[0], clean[2][1])


def test_a_table_in_memory_with_a_repeated_column_is_refused_by_name():
    table = pa.Table.from_pylist(EVENTS)
    with pytest.raises(UserError, match="several columns named 'item_id'"):
        load_dataset(log_config(""), events=table.append_column("item_id", table["user_id"]))


def test_tables_in_memory_are_known_by_their_values():
    def content(table):
        return load_dataset(log_config(""), events=table).store.schema.content

    table = pa.Table.from_pylist(EVENTS)
    known = content(table)
    assert content(table.replace_schema_metadata({"writer": "a later version"})) == known
    assert content([EVENTS[0] | {"category": "other"}, *EVENTS[1:]]) != known
    assert content(EVENTS[::-1]) != known
    swapped = {"item_id": "category", "category": "item_id"}
    assert content(table.rename_columns(swapped)) != known
    with pytest.raises(UserError, match="the table of events"):
        content({})


@pytest.mark.parametrize(
    ("extra", "overrides", "message"),
    [
        ({"category": "x" * 1_000_001}, {}, "a field of over 1,000,000 bytes"),
        ({"category": "x" * 4_000_001}, {}, "a line of over 4,000,000 bytes"),
        ({f"c{i}": 0 for i in range(5000)}, {}, "over 5,000 columns"),
        ({"t": "a|" * 1001}, {"data.features.item": "t:multi"}, "list of 1,001 values"),
    ],
)
def test_limits_are_named(tmp_path, extra, overrides, message):
    path = write_csv(tmp_path / "log.csv", [EVENTS[0] | extra, *EVENTS[1:]])
    with pytest.raises(UserError, match=message):
        store_of(log_config(path, overrides))


def test_names_and_paths_stay_text(tmp_path, clean):
    name = 'it\'s "x"); DROP TABLE events; --'
    rows = [{name if k == "category" else k: v for k, v in e.items()} for e in EVENTS]
    write_csv(tmp_path / "it's 1.csv", random_events(seed=1))
    path = write_csv(tmp_path / "it's [1].csv", rows)
    assert_trees_equal(all_batches(log_config(path, {"data.columns.category": name})), clean)


@pytest.mark.parametrize(
    ("column", "change", "stated"),
    [
        ("label", lambda label: 3 + label, {"data.label.threshold": 4}),
        ("label", lambda label: ["view", "Buy"][label], {"data.label.positive_values": "buy,cart"}),
        (
            "timestamp",
            lambda t: dated("03/04/2024 %H:%M:%S")(t - 20 * 3600),
            {"data.time_format": "day_first"},
        ),
        ("timestamp", lambda t: 25569 + t / 86400, {"data.time_format": "spreadsheet"}),
        ("timestamp", dated("%Y%m%d%H%M%S"), {"data.time_format": "%Y%m%d%H%M%S"}),
    ],
)
def test_ambiguous_values_are_refused_until_stated(tmp_path, clean, column, change, stated):
    path = write_csv(tmp_path / "log.csv", with_column(column, change))
    with pytest.raises(UserError, match=f"log.csv, column '{column}'.*{next(iter(stated))}"):
        store_of(log_config(path))
    assert_trees_equal(all_batches(log_config(path, stated)), clean)


@pytest.mark.parametrize("stated", [{}, {"data.time_format": "%d/%m/%y %H:%M:%S"}])
def test_two_digit_years_are_read(tmp_path, clean, stated):
    path = write_csv(tmp_path / "log.csv", with_column("timestamp", dated("%d/%m/%y %H:%M:%S")))
    assert_trees_equal(all_batches(log_config(path, stated)), clean)


def test_side_tables_join_on_their_ids(tmp_path, clean):
    events = [{k: v for k, v in event.items() if k != "category"} for event in EVENTS]
    items = [{"item_id": f"i{i}", "category": f"c{i % 5}"} for i in range(60)]
    options = {"data.items_path": str(write_csv(tmp_path / "items.csv", items * 2))}
    config = log_config(write_csv(tmp_path / "log.csv", events), options)
    assert_trees_equal(all_batches(config), clean)
    write_csv(tmp_path / "items.csv", [*items, {"item_id": "i3", "category": "other"}])
    with pytest.raises(UserError, match=r"items.csv has differing rows for the item 'i3'"):
        store_of(config)


def test_a_databases_missing_values_are_dropped_aloud(tmp_path, clean, caplog):
    bad = [EVENTS[0] | {"item_id": "\\N"}, EVENTS[1] | {"label": "NULL"}]
    config = log_config(write_csv(tmp_path / "log.csv", EVENTS + bad))
    assert_trees_equal(all_batches(config), clean)
    assert "1 row(s) with no item" in caplog.text
    assert "1 row(s) with no label" in caplog.text


def test_stray_quotes_swallow_no_rows(tmp_path, clean):
    titles = {3: '"Best of', 9: 'Pipe, 12"'}
    rows = [[*map(str, e.values()), titles.get(i, "x")] for i, e in enumerate(EVENTS)]
    path = tmp_path / "log.tsv"
    path.write_text("\n".join(map("\t".join, [[*EVENTS[0], "title"], *rows])))
    with pytest.raises(UserError, match=r"log.tsv.*whole rows.*Best of.*data.quotes"):
        store_of(log_config(path))
    assert_trees_equal(all_batches(log_config(path, {"data.quotes": "none"})), clean)


def test_parts_may_be_empty_and_json_may_leave_keys_out(tmp_path):
    parts = [EVENTS[:190], [], [without(event, "category") for event in EVENTS[190:]]]
    (tmp_path / "log").mkdir()
    for number, part in enumerate(parts):
        (tmp_path / f"log/{number}.jsonl").write_text("".join(json.dumps(e) + "\n" for e in part))
    plain = write_csv(tmp_path / "log.csv", parts[0] + parts[2])
    assert_trees_equal(all_batches(log_config(tmp_path / "log")), all_batches(log_config(plain)))


def test_a_positive_value_that_no_row_has_gets_a_warning(tmp_path, caplog):
    path = write_csv(tmp_path / "log.csv", with_column("label", ["view", "click"].__getitem__))
    store_of(log_config(path, {"data.label.positive_values": "click,bye"}))
    assert "has 'bye'" in caplog.text
    assert "has 'click'" not in caplog.text


@pytest.mark.parametrize(
    ("text", "time_format"),
    [
        ("20240301", "%Y%m%d"),
        ("20240301", "iso"),
        ("45352", "spreadsheet"),
        ("1709251200", "spreadsheet"),
    ],
)
def test_a_cut_can_be_written_like_the_logs_times(text, time_format):
    assert parse_timestamp(text, "key", time_format) == parse_timestamp("2024-03-01", "key", "s")


def test_a_few_incomplete_rows_are_dropped_aloud(tmp_path, clean, caplog):
    bad = [EVENTS[0] | {"user_id": ""}, EVENTS[1] | {"timestamp": "soon"}]
    assert_trees_equal(
        all_batches(log_config(write_csv(tmp_path / "log.csv", EVENTS + bad))), clean
    )
    assert "1 row(s) with no user" in caplog.text
    assert "1 row(s) with no valid time" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"user_id,item_id,timestamp\n", "has no rows"),
        (b"user,item_id,timestamp\n1,2,3\n", "no column 'user_id'.*data.columns.user.*'user'"),
        (b"User ID,userid,item_id,timestamp\n1,1,2,3\n", "'User ID' and 'userid' all match"),
        (b"user_id,item_id,timestamp\n1,2,3\n1,2,3,4\n", "line 3, cannot be read"),
        (b"user_id,item_id,timestamp\ncaf\xe9,2,3\n", "data.encoding"),
        (b"user_id,item_id,timestamp\n1,2,3\n1,2,soon\n", "no valid time.*'soon'"),
        (b"user_id,item_id,timestamp\n1,2,2024030110\n", "read in two ways"),
        (b"user_id,item_id,timestamp\n1,2,3\n1,3,3\n", "train split is empty"),
    ],
)
def test_unreadable_logs_name_the_file_and_the_cause(tmp_path, content, message):
    (tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(UserError, match=f"log.csv.*{message}"):
        store_of(log_config(tmp_path / "log.csv"))


@pytest.mark.parametrize(
    ("events", "overrides", "message"),
    [
        (with_column("label", lambda _: 1), {}, "every row of the train split has the label 1"),
        (EVENTS, {"data.split.test_start": "2040-01-01"}, "test split is empty"),
        (EVENTS, {"data.columns.label": "click"}, "no column 'click'"),
        (EVENTS, {"data.features.item": "category:numeric"}, "'c.', which is not a number"),
        (EVENTS, {"data.features.user": "age"}, "no column 'age'.*data.features.user"),
        (EVENTS, {"data.path": "missing.csv"}, "missing.csv does not exist"),
        (EVENTS, {"data.path": ""}, "data.path is not set"),
    ],
)
def test_settings_that_do_not_fit_the_log(tmp_path, events, overrides, message):
    with pytest.raises(UserError, match=message):
        store_of(log_config(write_csv(tmp_path / "log.csv", events), overrides))
