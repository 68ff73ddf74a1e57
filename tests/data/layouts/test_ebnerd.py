"""EB-NeRD's files, with made-up rows, give the batches of a table with a row for each article."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, load_dataset
from tests.helpers import all_batches, assert_trees_equal

FOLDERS = {"train": datetime(2023, 5, 18, 7), "validation": datetime(2023, 5, 25, 7)}


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The publisher's two folders, and beside them their twin as two plain tables."""
    folder = tmp_path_factory.mktemp("ebnerd")
    rng = np.random.default_rng(0)
    reads = [
        {"user_id": n % 9, "item_id": 9_000_000 + n % 31}
        | {"timestamp": FOLDERS["train"] + timedelta(seconds=24_007 * (n - 75))}
        for n in range(100)
    ]
    shown = []
    for name, start in FOLDERS.items():
        behaviors = []
        for n in range(56):
            articles = (9_000_000 + rng.choice(31, 5, replace=False)).tolist()
            time = start + timedelta(seconds=10_799 * n)
            shared = {"user_id": n % 9, "device_type": n % 3, "is_subscriber": n % 4 == 0}
            clicked = articles[n % 5]
            behaviors.append(
                {"impression_id": len(shown), "article_id": articles[0] if n % 2 else None}
                | {"impression_time": time, "read_time": 2.0, "session_id": n // 2}
                | {"article_ids_inview": articles, "article_ids_clicked": [clicked], **shared}
            )
            shared |= {"request_id": len(shown), "timestamp": time, "on_article": n % 2 == 1}
            shown += [shared | {"item_id": a, "label": int(a == clicked)} for a in articles]
        write(folder / name / "behaviors.parquet", behaviors)
        past = [r for r in reads if start - timedelta(days=21) <= r["timestamp"] < start]
        histories = [
            {"user_id": user}
            | {"impression_time_fixed": [r["timestamp"] for r in past if r["user_id"] == user]}
            | {"article_id_fixed": [r["item_id"] for r in past if r["user_id"] == user]}
            for user in range(9)
        ]
        write(folder / name / "history.parquet", histories)
    write(folder / "impressions.parquet", shown)
    write(folder / "reads.parquet", reads)
    return folder


def config_of(path, **keys):
    keys = {f"data.{key}": str(value) for key, value in keys.items()}
    return load_config("ebnerd.py:timeline", {"data.path": str(path)} | keys)


def test_the_archive_gives_the_batches_of_its_twin(folder):
    twin = config_of(folder / "impressions.parquet", behaviour_path=folder / "reads.parquet")
    assert_trees_equal(all_batches(config_of(folder)), all_batches(twin))


def test_its_files_may_be_named_and_tell_no_order(folder):
    config = config_of(folder / "*/behaviors.parquet", behaviour_path=folder / "*/history.parquet")
    schema = load_dataset(config).store.schema
    assert (schema.examples, schema.behaviour_events, schema.tells_order) == (560, 100, False)
    assert ["events", "article_ids_clicked", "list of clicked items"] in schema.columns
    assert ["events", "read_time", "unused"] in schema.columns
