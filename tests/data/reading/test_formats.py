"""Packed files, files without a suffix and folders of parts read like a plain file."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from functools import partial

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

from bst_jax import UserError, load_config, load_run
from tests.helpers import log_config, random_events, store_of, untrained_run

EVENTS = random_events(120)
A, B, C = EVENTS[:40], EVENTS[40:80], EVENTS[80:]
NOTES = {
    "README": b"Clicks, by day\nExported, then checked\n",
    "README.txt": b"Clicks of March.\n",
    "about.txt": b"Exported on Monday, by hand.\nAsk the data team.\n",
    "VERSION": b"3\n",
    "SHA256SUMS": b"ab12  part-0.csv\ncd34  part-1.csv\n",
    "part-0.csv.md5": b"ab12\n",
    "part-0.csv.done": b"40\n",
    "manifest.json": b'{"files": 3}',
    "export.log": b"2024-03-01 10:00:00,120 started\n2024-03-01 10:00:01,350 is done\n",
    "export.sql": b"SELECT a, b,\n c, d,\n e, f FROM t",
    "Thumbs.db": bytes(range(256)),
    "_SUCCESS": b"{}",
    "__MACOSX/._part-0.csv": b"\0\5\26\7",
    "_temporary/0/part-9.csv": b"user_id\nu1\n",
}


def text(rows, **options):
    return pd.DataFrame(rows).to_csv(index=False, **options).encode()


def json_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


def written(write, rows):
    file = io.BytesIO()
    write(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def write_stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


parquet = partial(written, pq.write_table)
workbook = partial(written, lambda table, file: table.to_pandas().to_excel(file, index=False))
zstd = partial(pa.compress, codec="zstd", asbytes=True)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def assert_holds_the_events(config):
    store = store_of(config)
    ids = (store.raw_ids(field, slice(None)).to_pylist() for field in ("user", "item"))
    read = zip(*ids, store.times // 10**6, store.labels, strict=True)
    names = ("user_id", "item_id", "timestamp", "label")
    assert sorted(read) == sorted(tuple(event[name] for name in names) for event in EVENTS)


PARTS = {"log/a.csv": text(A), "log/b.csv.gz": gzip.compress(text(B)), "log/c": parquet(C)}
FILES = {
    "log.csv.zst": zstd(text(A)) + zstd(text(B + C, header=False)),
    "log.csv.bz2": bz2.compress(text(EVENTS)),
    "log.jsonl.xz": lzma.compress(json_lines(EVENTS)),
    "log.csv.lz4": pa.compress(text(EVENTS), "lz4", asbytes=True),
    "log.parquet.gz": gzip.compress(parquet(EVENTS)),
    "log.zip": zipped({"log.csv": text(EVENTS)}),
    "parts.zip": zipped(PARTS | NOTES),
    "workbook.zip": zipped({"log.xlsx": workbook(EVENTS)}, zipfile.ZIP_STORED),
    "log.tar": tarred(PARTS),
    "log.tgz": gzip.compress(tarred({f"./{name}": c for name, c in (PARTS | NOTES).items()})),
    "log.tar.zst": zstd(tarred({"../log.csv": text(EVENTS)})),
    "log.feather": written(feather.write_feather, EVENTS),
    "log.arrows": written(write_stream, EVENTS),
    "log.orc": written(orc.write_table, EVENTS),
    "array.json": json.dumps(EVENTS, indent=2).encode("utf-8-sig"),
    "parquet": parquet(EVENTS),
    "parquet.csv": parquet(EVENTS),
    "gzip": gzip.compress(text(EVENTS)),
    "json": json_lines(EVENTS),
    "workbook": workbook(EVENTS),
    "ORCID": text([{"ORCID": 1} | event for event in EVENTS], sep="\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_by_what_it_holds(tmp_path, name):
    assert_holds_the_events(log_config(folder_of(tmp_path, {name: FILES[name]}) / name))


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_every_part_is_read_and_no_note(tmp_path, pattern):
    forms = {
        "part-0.csv": text,
        "part-1.csv.zst": lambda rows: zstd(text(rows)),
        "part-2": text,
        "000000_0": parquet,
        "0.part": text,
        "xaa": json_lines,
        "events.dat": partial(text, sep="|"),
        "events.csv.1": text,
        "part-0.csv.2": text,
        "more/events.log": partial(text, sep="\t"),
        "april.zip": lambda rows: zipped({"april.csv": text(rows)}),
        "may.xlsx": workbook,
        "june.orc": partial(written, orc.write_table),
    }
    parts = {name: form(EVENTS[i :: len(forms)]) for i, (name, form) in enumerate(forms.items())}
    others = {
        "columns.xlsx": workbook([{"column": "user_id", "meaning": "the buyer"}]),
        "pictures.zip": zipped({"1.png": b"\x89PNG"}),
        **{f"part-0.csv.{end}": parts["part-0.csv"] for end in ("bak", "backup", "swp", "1")},
        "part-3.csv.gz": gzip.compress(b""),
    }
    assert_holds_the_events(log_config(folder_of(tmp_path, parts | others | NOTES) / pattern))


def test_what_was_unpacked_beside_its_archive_is_read_once(tmp_path):
    packed = {
        "a.zip": zipped({"a.csv": text(A), "README": b"x"}),
        "b.csv.gz": gzip.compress(text(B)),
    }
    files = {"a/a.csv": text(A), "b.csv": text(B), "later/b.csv.gz": gzip.compress(text(C))}
    assert_holds_the_events(log_config(folder_of(tmp_path, packed | files)))
    folder_of(tmp_path, {"a/a.csv": text(A[1:])})
    with pytest.raises(UserError, match=r"a.csv may have been unpacked from .*a.zip"):
        store_of(log_config(tmp_path))


def test_rows_to_score_and_their_history_may_be_packed(tmp_path):
    folder_of(tmp_path, {"log.csv": text(EVENTS), "rows.zip": zipped(PARTS)} | FILES)
    untrained_run(log_config(tmp_path / "log.csv"), tmp_path / "run")
    model, plain = load_run(tmp_path / "run"), tmp_path / "log.csv"
    packed = model.score(tmp_path / "rows.zip", history=tmp_path / "log.csv.zst")
    assert packed.tolist() == model.score(plain, history=plain).tolist()


def test_hives_parts_have_no_header_and_no_suffix(tmp_path):
    parts = {"000000_0": EVENTS[:1], "000001_0": EVENTS[1:]}
    folder_of(
        tmp_path, {name: text(rows, sep="\x01", header=False) for name, rows in parts.items()}
    )
    assert_holds_the_events(log_config(tmp_path, {"data.column_names": tuple(EVENTS[0])}))


def test_ready_splits_may_be_packed_or_lack_a_suffix(tmp_path):
    files = {"train-0": text(A), "train-1.csv.xz": lzma.compress(text(B)), "test.csv": text(C)}
    folder_of(tmp_path, files | {"train.py": b"pass"})
    assert_holds_the_events(log_config(tmp_path, {"data.layout": "split_files"}))


def test_taobaos_log_is_read_from_its_zip(tmp_path):
    lines = (f"{i % 9},{i % 31},3,pv,{1_511_550_000 + 6100 * i}\n" for i in range(120))
    folder_of(tmp_path, {"UserBehavior.csv.zip": zipped({"UserBehavior.csv": "".join(lines)})})
    config = load_config("taobao", {"data.path": str(tmp_path / "UserBehavior.csv.zip")})
    assert len(store_of(config).times) == 120


@pytest.mark.parametrize("pattern", ["t", "", "t/*/*.parquet", "**/*", "t/day=1"])
@pytest.mark.parametrize(
    ("kind", "marker"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused_by_name(tmp_path, kind, marker, pattern):
    folder_of(tmp_path / "t", {marker: b"{}", "day=1/part-0.parquet": parquet(EVENTS)})
    with pytest.raises(UserError, match=f"t is a table of {kind}.*live rows"):
        store_of(log_config(tmp_path / pattern))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.pkl", pickle.dumps(EVENTS), " is a binary file of no known format"),
        ("log.7z", b"7z\xbc\xaf\x27\x1c", " is a 7z archive"),
        ("log.zip", zipped(NOTES), " holds no data file"),
        ("log.zip", zipped({"_delta_log/0.json": "{}", "0": parquet(A)}), " is a table of Delta"),
        ("log.zip", zipped({"a.csv": text(A) + b"1,2\n"}), "/a.csv, line 42"),
        ("log.zip", zipped({"a.csv": text(A), "b.csv": "item_id\ni1"}), "/b.csv has no.*Unpack"),
        ("log.csv.zst", zstd(text(A).decode().encode("utf-16")), " is not text.*data.encoding"),
        *(
            (name, FILES[name][:-40], ": ")
            for name in FILES
            if name.startswith("log.") and "tar" not in name
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=name + message):
        store_of(log_config(folder_of(tmp_path, {name: content}) / name))


def test_a_part_in_an_unknown_codec_is_not_skipped(tmp_path):
    folder_of(tmp_path, {"a.csv": text(A), "b.csv.snappy": pa.compress(text(B), "snappy", True)})
    with pytest.raises(UserError, match=r"b.csv.snappy is a binary file"):
        store_of(log_config(tmp_path))


@pytest.mark.parametrize("kind", ["SQLite", "DuckDB", "Avro"])
def test_a_refusal_names_the_format_and_a_call_that_converts_it(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(EVENTS)
    if kind == "SQLite":
        with closing(sqlite3.connect("shop.db")) as db:
            frame.to_sql("events", db, index=False)
    elif kind == "DuckDB":
        with duckdb.connect("shop.db") as db:
            db.from_df(frame).create("events")
    else:
        pl.DataFrame(EVENTS).write_avro("shop.db")
    with pytest.raises(UserError, match=f"shop.db is an? {kind}") as refusal:
        store_of(log_config("shop.db"))
    call = str(refusal.value).partition(", with ")[2].rstrip(".").replace("TABLE", "events")
    eval(
        call, {"pandas": pd, "polars": pl, "sqlite3": sqlite3, "duckdb": duckdb, "PATH": "shop.db"}
    )
    assert_holds_the_events(log_config("log.parquet"))
