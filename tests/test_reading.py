"""Files as people have them, and the errors for those that cannot be read."""

import gzip
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax.config.files import load_config
from bst_jax.data.examples import Split
from bst_jax.data.prepare import prepare_store
from bst_jax.errors import UserError
from tests.helpers import (
    ROOT,
    all_batches,
    assert_trees_equal,
    log_config,
    random_events,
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


TEXT_CHANGES = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "quoted": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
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
        ("timestamp", dated("%d/%m/%Y %H:%M:%S"), {"data.time_format": "%d/%m/%Y %H:%M:%S"}),
        ("timestamp", dated("%Y%m%d%H%M%S"), {"data.time_format": "%Y%m%d%H%M%S"}),
    ],
)
def test_ambiguous_values_are_refused_until_stated(tmp_path, clean, column, change, stated):
    path = write_csv(tmp_path / "log.csv", with_column(column, change))
    with pytest.raises(UserError, match=f"log.csv, column '{column}'.*{next(iter(stated))}"):
        prepare_store(log_config(path).data)
    assert_trees_equal(all_batches(log_config(path, stated)), clean)


def test_side_tables_join_on_their_ids(tmp_path, clean):
    events = [{k: v for k, v in event.items() if k != "category"} for event in EVENTS]
    items = [{"item_id": f"i{i}", "category": f"c{i % 5}"} for i in range(60)]
    options = {"data.items_path": str(write_csv(tmp_path / "items.csv", items * 2))}
    config = log_config(write_csv(tmp_path / "log.csv", events), options)
    assert_trees_equal(all_batches(config), clean)
    write_csv(tmp_path / "items.csv", [*items, {"item_id": "i3", "category": "other"}])
    with pytest.raises(UserError, match=r"items.csv has differing rows for the item 'i3'"):
        prepare_store(config.data)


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
        (b"user_id,item_id,timestamp\n1,2,3\n1,3,3\n", "train split is empty"),
    ],
)
def test_unreadable_logs_name_the_file_and_the_cause(tmp_path, content, message):
    (tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(UserError, match=f"log.csv.*{message}"):
        prepare_store(log_config(tmp_path / "log.csv").data)


@pytest.mark.parametrize(
    ("events", "overrides", "message"),
    [
        (with_column("label", lambda _: 1), {}, "every row of the train split has the label 1"),
        (EVENTS, {"data.split.test_start": "2040-01-01"}, "test split is empty"),
        (EVENTS, {"data.columns.label": "click"}, "no column 'click'"),
        (EVENTS, {"data.features.item": "category:numeric"}, "'c.', which is no number"),
        (EVENTS, {"data.features.user": "age"}, "no column 'age'.*data.features.user"),
        (EVENTS, {"data.path": "missing.csv"}, "missing.csv does not exist"),
        (EVENTS, {"data.path": ""}, "data.path is not set"),
    ],
)
def test_settings_that_do_not_fit_the_log(tmp_path, events, overrides, message):
    with pytest.raises(UserError, match=message):
        prepare_store(log_config(write_csv(tmp_path / "log.csv", events), overrides).data)


@pytest.mark.parametrize(
    ("config", "folder", "rows"),
    [
        ("kuairand", "kuairand-pure", [171_805, 27_206, 29_318]),
        ("movielens", "ml-100k", [79_999, 10_001, 10_000]),
        ("amazon", "amazon-beauty", [307_552, 44_726, 44_726]),
    ],
)
def test_reference_logs_follow_their_protocols(config, folder, rows):
    path = ROOT.parent / "shared" / "data" / folder
    if not path.exists():
        pytest.skip(f"{folder} may not be redistributed, and is not beside this checkout")
    for recipe in ("", ":paper"):
        store = prepare_store(load_config(f"{config}.py{recipe}", {"data.path": str(path)}).data)
        assert [len(Split(store, name, 1)) for name in ("train", "valid", "test")] == rows
