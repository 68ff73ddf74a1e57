"""The race against lambdarank, and the trees' features. These tests need the extra `bench`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytest.importorskip("lightgbm")

from experiments.peers import features
from tests.commands import finish, start
from tests.data.derived.test_counts import dataset_of
from tests.helpers import TIMELINE, impressions


def test_cutting_off_the_padding_changes_no_feature(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_ROWS_PER_CHUNK", 64)
    dataset = dataset_of(tmp_path, *impressions(users=40))
    examples = dataset.splits["train"].all()
    expected = features._batch_columns(dataset, dataset.batcher.gather(examples))
    columns = features.feature_columns(dataset, examples)
    assert list(columns) == list(expected)
    for name, column in columns.items():
        np.testing.assert_allclose(column, expected[name], 1e-5, 1e-6, err_msg=name)


def test_the_race_reads_both_sides_curves(tmp_path):
    for name, rows in zip(("shown", "viewed"), impressions(requests=600), strict=True):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    config = tmp_path / "tiny.py"
    config.write_text(
        "from bst_jax import load_config\n"
        f"def get_config(recipe=''): return load_config('log.py:timeline', {TIMELINE})"
    )
    process = start(
        "experiments.peers.race_trees",
        f"--config={config}",
        f"--path={tmp_path}/shown.parquet",
        f"--behaviour_path={tmp_path}/viewed.parquet",
        "--live",
        "--seconds=0",
    )
    output = finish(process)
    goal = float(re.search(r"Its best AUC is ([\d.]+\d)", output)[1])
    ours = float(re.search(r"Ours: ([\d.]+) at [\d.]+ s\n", output)[1])
    assert goal > 0.6
    assert ("We reach it" if ours >= goal else "We have not reached it") in output
