"""Every model and option scores raw test rows as its run did, in a new process."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.data.layouts.shop import simulate
from bst_jax.exporting.writing import write_jax
from bst_jax.serving.saved import open_run
from tests.commands import finish, start
from tests.helpers import (
    PLAIN,
    TINY,
    log_config,
    random_events,
    ready_made_folder,
    scores_in,
    shop_config,
    write_csv,
)
from tests.model.test_model import VARIANTS

# The data's options are spread over the models', since each run takes seconds to compile.
SHOP_OPTIONS = {
    "best": {"data.features.max_cross_rows": 7, "data.item_trends": True},
    "deep": PLAIN | {"data.history": "positive", "model.num_heads": 2},
    "flatten": PLAIN | {"model.dtype": "bfloat16", "data.min_count": 3},
    "mean": PLAIN | {"data.features.context": "slot", "data.features.token": "slot"},
    "wdl": PLAIN | {"data.features.crosses": "user*category"},
}


def shop_case(name):
    events = simulate(60, 15, 0)[0]
    options = {f"model.{key}": value for key, value in VARIANTS[name].items()}
    return shop_config(options | SHOP_OPTIONS[name]), events


def unlabelled_case(folder):
    """Prices change over time, and histories carry an action."""
    events = [
        e | {"price": i, "kind": "ab"[i % 2]} for i, e in enumerate(random_events(labels=False))
    ]
    options = {
        "model.name": "din",
        "data.item_trends": True,
        "data.features.item": "price:numeric",
        "data.features.token": "price",
    }
    config = log_config(
        write_csv(folder / "log.csv", events), options | {"data.columns.action": "kind"}
    )
    return config, pa.Table.from_pylist(events)


def ready_made_case(folder):
    ready_made_folder(folder)
    return load_config(
        "bars.py:best", TINY | {"data.path": str(folder), "model.name": "wdl_seq"}
    ), None


def test_every_model_and_option(tmp_path):
    cases = {name: shop_case(name) for name in SHOP_OPTIONS}
    cases |= {"unlabelled": unlabelled_case(tmp_path), "ready_made": ready_made_case(tmp_path)}
    for name, (config, events) in cases.items():
        folder = tmp_path / "cases" / name
        train_and_evaluate(config, tmp_path / "trained")
        shutil.move(tmp_path / "trained", folder)
        rows = pq.read_table(folder / "predictions.parquet").drop_columns(["score", "label"])
        if events is None:
            tested = (tmp_path / "test.csv").read_text().splitlines()
            order = rows["timestamp"].to_numpy() - 200 + 1
            (folder / "rows.csv").write_text("\n".join(tested[i] for i in (0, *order)))
            continue
        pq.write_table(events, folder / "log.parquet")
        own = {(str(e["user_id"]), e["timestamp"]): e for e in events.to_pylist()}
        if name == "unlabelled":  # Its examples describe each item by the stored values.
            own = {key: {"kind": event["kind"]} for key, event in own.items()}
        write_csv(
            folder / "rows.csv", [own[r["user_id"], r["timestamp"]] | r for r in rows.to_pylist()]
        )
    (tmp_path / "log.csv").unlink()

    output = finish(
        start(
            "tests.serving.test_predict", tmp_path / "cases", BST_JAX_CACHE=str(tmp_path / "none")
        )
    )
    for name, found in json.loads(output.splitlines()[-1]).items():
        for scores in found:
            np.testing.assert_allclose(
                scores, scores_in(tmp_path / "cases" / name), atol=1e-5, err_msg=name
            )
        del cases[name]
    assert not cases
    assert not (tmp_path / "none").exists()

    events, users, items = (table.to_pylist() for table in simulate(60, 15, 0))
    joined = [event | users[event["user_id"]] | items[event["item_id"]] for event in events[:60]]
    (tmp_path / "events.json").write_text(json.dumps(joined))
    output = finish(
        start("tests.exported_user", tmp_path / "cases/best/export", tmp_path / "events.json")
    )
    model = load_run(tmp_path / "cases/best")
    expected, last = model.score(events[:60]), events[59]
    request = {
        "user": last["user_id"],
        "time": last["timestamp"],
        "context": {"slot": last["slot"]},
    }
    ranked = model.rank([last["item_id"], "a new item"], **request).sort_by("item_id")
    assert ranked["score"][0].as_py() == pytest.approx(expected[-1], abs=1e-5)
    assert json.loads(output.splitlines()[-1]) == pytest.approx([*expected, expected[-1]], abs=1e-5)


if __name__ == "__main__":
    results = {}
    for folder in Path(sys.argv[1]).iterdir():
        model, histories = load_run(folder), [None, *folder.glob("log.parquet")]
        results[folder.name] = [model.score(folder / "rows.csv", h).tolist() for h in histories]
        write_jax(open_run(folder), folder / "export")
    print(json.dumps(results))
