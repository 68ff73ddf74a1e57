"""Publishers' layouts: on made-up rows, and on the real samples where they are at hand."""

import functools
import hashlib
import http.server
import json
import shutil
import struct
import sys
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds

from bst_jax import UserError, load_config
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import build_histories
from bst_jax.data.layouts import find_files, kuairand, movielens
from bst_jax.data.layouts.downloads import Archive, downloaded
from bst_jax.data.reading.reader import reading
from bst_jax.data.store.coding import Vocabulary
from bst_jax.serving.coder import Coder
from bst_jax.serving.rows import Rows, open_input
from bst_jax.settings import DataSettings
from tests.helpers import (
    random_events,
    ready_made_folder,
    settings_of,
    shared_data,
    store_of,
    trainer_of,
    whole_split,
    write_csv,
)

EVENTS = sorted(random_events(300), key=lambda event: (event["user_id"], event["timestamp"]))


def config_of(name, path, overrides=None):
    return load_config(name, {"data.path": str(path)} | (overrides or {}))


def lines(path, template, rows=EVENTS, header="", encoding="utf-8"):
    path.write_text(header + "".join(template.format(**row) + "\n" for row in rows), encoding)
    return path


def assert_holds_the_events(config, labelled=True):
    store, rows = store_of(config), np.arange(len(EVENTS))
    categories = Vocabulary(store.tables["category"]).values()
    found = {
        "user_id": store.raw_ids("user", rows).to_pylist(),
        "item_id": store.raw_ids("item", rows).to_pylist(),
        "category": [categories[code - 2] for code in store.arrays["category"]],
        "timestamp": list(store.times // 10**6),
    } | ({"label": list(store.labels)} if labelled else {})
    assert found == {name: [event[name] for event in EVENTS] for name in found}
    assert trainer_of(config).state_shapes.tables["item"].value.shape[0] == store.table_rows("item")
    if config.data.layout != "tfds":
        assert_reads_as_rows_to_score(config, store)
    return store


def assert_reads_as_rows_to_score(config, store):
    data = settings_of(config)
    coder, path = (
        Coder(Batcher(build_histories(store, data)), data),
        find_files(data).events.paths[0],
    )
    with reading(data, path) as reader:
        (chunk,) = Rows(reader, coder, open_input(reader, coder, path, "rows"))
    assert chunk.columns["item_id"][: len(EVENTS)] == [event["item_id"] for event in EVENTS]
    assert list(chunk.times[: len(EVENTS)] // 10**6) == [event["timestamp"] for event in EVENTS]


@pytest.mark.parametrize(
    ("config", "folder", "rows", "dropped"),
    [
        ("kuairand", "kuairand-pure", [171_805, 27_206, 29_318], 0),
        ("movielens", "ml-100k", [79_999, 10_001, 10_000], 0),
        ("amazon", "amazon-beauty", [307_552, 44_726, 44_726], 0),
        ("movielens", "ml-100k-recbole", [79_999, 10_001, 10_000], 0),
        ("recbole", "ml-100k-recbole", [159_998, 20_002, 20_000], 0),
        ("movielens", "ml-latest-small", 100_836, 0),
        ("movielens", "ml-1m-sample", None, 0),
        ("taobao", "taobao", 2 * (84_476 - 36), 36),
        ("taobao_ads", "taobao-ads-joined-sample", [100, 100, 100], 0),
    ],
)
def test_real_samples(config, folder, rows, dropped):
    path = shared_data(folder)
    store = store_of(config_of(config, path))
    found = [
        len(Split(Batcher(build_histories(store, DataSettings())), name))
        for name in ("train", "valid", "test")
    ]
    rows = rows or (path / "ratings.dat").read_bytes().count(b"\n")
    assert (found if isinstance(rows, list) else sum(found)) == rows
    assert sum(store.schema.dropped.values()) == dropped
    assert store.table_rows("category") > 12


RATED = [e | {"rating": 3 + e["label"], "ms": e["timestamp"] * 1000} for e in EVENTS]
ITEMS = [{"item_id": f"i{i}", "category": f"c{i % 5}"} for i in range(60)]
META_2014 = (
    "{{'asin': '{item_id}', 'title': \"it's\", 'categories': [['All', '{category}'], ['x']]}}"
)
META_2018 = '{{"asin": "{item_id}", "category": ["All", "{category}"]}}'
META_2023 = '{{"parent_asin": "{item_id}", "main_category": "{category}", "categories": []}}'
REVIEW = '{{"reviewerID": "{user_id}", "asin": "{item_id}", "unixReviewTime": {timestamp}}}'
REVIEW_2023 = (
    '{{"user_id": "{user_id}", "asin": "x", "parent_asin": "{item_id}", "timestamp": {ms}}}'
)


@pytest.mark.parametrize(
    ("edition", "name", "header", "line", "metadata"),
    [
        ("2014", "r.csv", "", "{user_id},{item_id},5.0,{timestamp}", META_2014),
        ("2018", "r.csv", "", "{item_id},{user_id},5.0,{timestamp}", META_2018),
        (
            "",
            "r.csv",
            "user_id,parent_asin,rating,timestamp\n",
            "{user_id},{item_id},5,{ms}",
            META_2023,
        ),
        ("", "r.json", "", REVIEW, META_2014),
        ("", "r.jsonl", "", REVIEW_2023, META_2023),
    ],
)
def test_amazon(tmp_path, edition, name, header, line, metadata):
    lines(tmp_path / name, line, RATED, header)
    lines(tmp_path / "meta_Beauty.json", metadata, ITEMS * 2)
    assert_holds_the_events(config_of("amazon", tmp_path, {"data.edition": edition}), False)
    if edition:
        with pytest.raises(UserError, match=r"data.edition"):
            store_of(config_of("amazon", tmp_path))


def movielens_1m(folder):
    folder.mkdir()
    lines(folder / "ratings.dat", "{user_id}::{item_id}::{rating}::{timestamp}", RATED)
    lines(
        folder / "movies.dat", '{item_id}::"Léon: a film::{category}|x', ITEMS, encoding="latin-1"
    )
    lines(folder / "users.dat", "u{n}::F::25::10::48067", [{"n": n} for n in range(20)])
    return folder


def test_movielens_1m_has_gender_before_age(tmp_path):
    store = assert_holds_the_events(config_of("movielens", movielens_1m(tmp_path / "ml")))
    assert Vocabulary(store.tables["feature_1"]).values() == ["F"]


def test_a_named_file_is_never_swapped_for_its_neighbour(tmp_path):
    folder = movielens_1m(tmp_path / "ml")
    assert_holds_the_events(config_of("movielens", folder / "ratings.dat"))
    (folder / "subset.dat").write_text("u1::i1::5::1700000000")
    with pytest.raises(UserError, match=r"subset.dat, but the movielens layout reads ratings.dat"):
        store_of(config_of("movielens", folder / "subset.dat"))


def test_movielens_csv(tmp_path):
    header = "userId,movieId,rating,timestamp\n"
    lines(tmp_path / "ratings.csv", "{user_id},{item_id},{rating}.5,{timestamp}", RATED, header)
    lines(
        tmp_path / "movies.csv", '{item_id},"A, The",{category}|x', ITEMS, "movieId,title,genres\n"
    )
    assert_holds_the_events(config_of("movielens", tmp_path))


def test_recbole(tmp_path):
    header = "user_id:token\titem_id:token\tlabel:float\ttimestamp:float\n"
    lines(tmp_path / "a.inter", "{user_id}\t{item_id}\t{label}\t{timestamp}", header=header)
    lines(tmp_path / "a.item", "{item_id}\t{category} x", ITEMS, "item_id:token\tclass:token_seq\n")
    store = store_of(config_of("recbole", tmp_path))
    names = Vocabulary(store.tables["category"]).values()
    lists = store.arrays["category_lists"][store.arrays["category"]]
    assert [[names[code - 2] for code in own] for own in lists] == [
        [event["category"], "x"] for event in EVENTS
    ]
    config = config_of("recbole", tmp_path, {"data.features.item": "class:multi"})
    assert store_of(config).field_lists("feature_0")[1:].shape == (5, 2)
    lines(tmp_path / "a.item", "{item_id}\t{category}", ITEMS, "item_id:token\tclass:token_seq\n")
    assert_holds_the_events(config_of("recbole", tmp_path))


BY_FRACTION = {"data.split.valid_start": "", "data.split.test_start": ""}


def test_taobao_drops_stray_times_and_a_cut_off_line(tmp_path):
    path = lines(tmp_path / "UserBehavior.csv", "{user_id},{item_id},{category},pv,{timestamp}")
    path.write_text(path.read_text() + "u1,i1,c1,pv,-2134949234\nu1,i1,c1,buy,2122867355\nu1,i1,c")
    options = BY_FRACTION | {"data.start": "2023-01-01", "data.end": "2024-01-01"}
    store = assert_holds_the_events(config_of("taobao", tmp_path, options), False)
    assert sorted(store.schema.dropped.values()) == [1, 2]


def test_taobao_ads_with_missing_profiles(tmp_path):
    header = "user,time_stamp,adgroup_id,pid,nonclk,clk\n"
    lines(
        tmp_path / "raw_sample.csv", "{user_id},{timestamp},{item_id},4_1,0,{label}", header=header
    )
    header = "adgroup_id,cate_id,campaign_id,customer,brand,price\n"
    lines(tmp_path / "ad_feature.csv", "{item_id},{category},1,2,NULL,9.5", ITEMS, header)
    header = (
        "userid,cms_segid,cms_group_id,final_gender_code,age_level,pvalue_level,shopping_level,"
        "occupation,new_user_class_level \n"
    )
    lines(
        tmp_path / "user_profile.csv",
        "u{n},0,5,2,5,,3,0,3",
        [{"n": n} for n in range(1, 20)],
        header,
    )
    store = assert_holds_the_events(config_of("taobao_ads", tmp_path, BY_FRACTION))
    assert list(store.arrays["feature_7"] == UNKNOWN) == [
        event["user_id"] == "u0" for event in EVENTS
    ]


def test_ready_made_histories(tmp_path):
    rows = ready_made_folder(tmp_path)
    config = config_of("bars", tmp_path, {"data.max_history": 3})
    store, examples, batch = whole_split(config, "train")
    assert [split.events for split in store.schema.splits.values()] == [180, 20, 50]
    for field, column in (("item", "item_history"), ("category", "cate_history")):
        vocabulary = Vocabulary(store.tables[field])
        for row, codes in zip(
            store.times[examples.rows] // 10**6, batch.history[field], strict=True
        ):
            past = [value for value in rows[row][column].split("^") if value][-3:]
            assert list(codes) == [0] * (3 - len(past)) + list(vocabulary.codes(past))
            assert UNKNOWN not in codes
    assert {0, 1, 2, 3} == set(batch.mask.sum(1))
    write_csv(tmp_path / "test.csv", [row | {"cate_history": "1"} for row in rows])
    with pytest.raises(UserError, match=r"A history has \d items"):
        store_of(config)


class MadeUpRatings(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = dict.fromkeys(("user_id", "movie_id"), np.str_)
        features |= {"timestamp": np.int64, "user_rating": np.float32}
        features |= {"movie": {"category": np.str_, "tags": tfds.features.Sequence(np.int64)}}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for number, event in enumerate(RATED):
            row = {"user_id": event["user_id"], "movie_id": event["item_id"]}
            row |= {"timestamp": event["timestamp"], "user_rating": event["rating"]}
            yield (
                number,
                row | {"movie": {"category": event["category"], "tags": [1, 2][: number % 3]}},
            )


def as_tfrecord(builder):
    """The same records in TFDS's default format, which it cannot write without TensorFlow."""
    source = builder.as_data_source("train").data_source
    records = [source[index] for index in range(len(source))]
    framed = b"".join(struct.pack("<QI", len(r), 0) + r + bytes(4) for r in records)
    (shard,) = builder.data_path.glob("*.array_record-*")
    shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(framed)
    shard.unlink()
    info = builder.data_path / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))


@pytest.mark.parametrize("file_format", ["array_record", "parquet", "tfrecord"])
def test_tfds(tmp_path, file_format, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    builder = MadeUpRatings(
        data_dir=tmp_path, file_format=file_format.replace("tfrecord", "array_record")
    )
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(
            try_download_gcs=False, num_shards=1 if file_format == "tfrecord" else 4
        )
    )
    if file_format == "tfrecord":
        as_tfrecord(builder)
    options = {"data.tfds.name": "made_up_ratings", "data.tfds.data_dir": str(tmp_path)}
    options |= {
        "data.columns.category": "movie/category",
        "data.features.context": "movie/tags:multi",
    }
    store = assert_holds_the_events(load_config("tfds", options))
    assert Vocabulary(store.tables["feature_0"]).values() == ["1", "2"]
    assert "tensorflow" not in sys.modules
    with pytest.raises(UserError, match="no prepared data set 'other'"):
        store_of(load_config("tfds", options | {"data.tfds.name": "other"}))


@pytest.fixture
def site(tmp_path, monkeypatch):
    """(a folder, the URL that serves it)."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield tmp_path / "site", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_movielens_downloads_itself_once(tmp_path, site, monkeypatch):
    movielens_1m(tmp_path / "ml-1m")
    shutil.make_archive(site[0] / "ml-1m", "zip", tmp_path, "ml-1m")
    content = (site[0] / "ml-1m.zip").read_bytes()
    archive = Archive(f"{site[1]}/ml-1m.zip", f"sha256:{hashlib.sha256(content).hexdigest()}")
    monkeypatch.setattr(movielens, "ARCHIVES", {"1m": archive})
    cache = tmp_path / "cache"
    config = load_config("movielens", {"data.edition": "1m", "data.cache_dir": str(cache)})

    (site[0] / "ml-1m.zip").write_bytes(content[:100])
    with pytest.raises(UserError, match="fails its sha256 checksum"):
        store_of(config)
    assert [path.name for path in (cache / "downloads").iterdir()] == ["ml-1m.lock"]
    (site[0] / "ml-1m.zip").write_bytes(content)
    assert_holds_the_events(config)
    (site[0] / "ml-1m.zip").unlink()
    assert_holds_the_events(config)


def test_offline_the_message_says_where_to_put_the_archive(tmp_path, site, monkeypatch):
    folder = tmp_path / "Pure" / "data"
    folder.mkdir(parents=True)
    for name in (
        "log_standard_1",
        "log_standard_2",
        "log_random",
        "user_features_pure",
        "video_features_basic_pure",
    ):
        (folder / f"{name}.csv").touch()
    packed = shutil.make_archive(tmp_path / "Pure", "gztar", tmp_path, "Pure")
    checksum = hashlib.md5((tmp_path / "Pure.tar.gz").read_bytes()).hexdigest()
    archive = Archive(f"{site[1]}/Pure.tar.gz", f"md5:{checksum}")
    place = tmp_path / "cache" / "downloads" / "Pure.tar.gz"
    with pytest.raises(UserError, match=f"Fetch {archive.url} yourself and put it at {place}"):
        downloaded(archive, tmp_path / "cache")
    shutil.copy(packed, place)
    monkeypatch.setattr(kuairand, "ARCHIVE", archive)
    files = kuairand.files(
        settings_of(load_config("kuairand", {"data.cache_dir": str(tmp_path / "cache")}))
    )
    assert [path.stem for path in files.events.paths] == ["log_standard_1", "log_standard_2"]
