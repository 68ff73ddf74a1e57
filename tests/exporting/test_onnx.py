"""An ONNX export scores raw values as `predict` does."""

import re

import numpy as np
import onnxruntime
import pytest

from bst_jax import UserError, load_config, load_run, train_and_evaluate
from bst_jax.exporting.writing import write_onnx
from bst_jax.serving.saved import open_run
from tests.helpers import (
    NEXT_ITEM,
    TIMELINE,
    TINY,
    TWO_STAGES,
    purchases,
    python_blocks,
    ready_made_folder,
    untrained_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
CLIENT = python_blocks("export.md")[0]
RNG = np.random.default_rng(0)
EVENTS = [
    e
    | {"label": int(RNG.integers(2)), "like": [None, 0, 1][at % 3], "stars": 1 + at % 5}
    | {"slot": [None, 1, 2][at % 3], "wait": RNG.random(), "mood": RNG.normal(size=3).tolist()}
    | {"keys": [["a", "b"], ["c", ""], ["", ""]][at % 3]}
    for at, e in enumerate(purchases(users=12))
]
USERS = [{"user_id": f"u{n}", "age": 20 + n} for n in range(11)]
ITEMS = [{"item_id": f"i{n}", "tags": f"t{n % 3}|t{n % 7}", "shape": [n, n % 4]} for n in range(33)]
FEATURES = {
    "data.features.user": "age:numeric",
    "data.features.item": "tags:multi,shape:vector",
    "data.features.context": "slot,wait:numeric,keys:multi,mood:vector",
    "data.features.token": "age,tags,slot,keys,mood",
    "data.features.crosses": "age*category,user*item*slot",
    "data.features.max_cross_rows": 500,
    "model.user_dim": 2,
}
RATED = {"data.columns.label": "stars", "data.columns.action": "stars", "data.label.threshold": 4}
CASES = {
    "default": ("", TINY | {"data.columns.labels": "like,label"}),
    "paper": ("paper", TINY | RATED | {"model.num_blocks": 2, "model.position": "index"}),
    "best": ("best", TINY | FEATURES),
    "timeline": ("timeline", TIMELINE | FEATURES | {"model.num_blocks": 2}),
    "next_item": ("next_item", TWO_STAGES | FEATURES | {"model.num_blocks": 2}),
    "unlabelled": ("next_item", NEXT_ITEM | {"data.columns.label": ""}),
    "other_action": ("paper", TINY | {"data.label.threshold": 1, "data.columns.action": "stars"}),
    "din": ("", TINY | {"model.name": "din", "model.position": "sinusoid"}),
    "dien": ("", TINY | {"model.name": "dien"}),
    "gru": ("", TINY | {"model.name": "gru"}),
    "wdl_seq": ("", TINY | FEATURES | {"model.name": "wdl_seq"}),
}


def client_of(folder, monkeypatch):
    write_onnx(open_run(folder / "run"), folder / "exported")
    monkeypatch.chdir(folder)
    exec(CLIENT, names := {})
    return names["score"]


@pytest.mark.parametrize("case", CASES)
def test_the_documented_client_gets_the_scores_of_predict(tmp_path, monkeypatch, case):
    recipe, options = CASES[case]
    options = options | {"model.encoder_scale": 0.5}  # so that the encoder moves the scores
    untrained_run(
        load_config(f"log.py:{recipe}", options),
        tmp_path / "run",
        events=EVENTS,
        users=USERS,
        items=ITEMS,
    )
    score, model = client_of(tmp_path, monkeypatch), load_run(tmp_path / "run")
    items = [f"i{n}" for n in range(70)]
    stranger = EVENTS[5] | {"user_id": "new"}
    for request in (EVENTS[0], EVENTS[7], EVENTS[-1], EVENTS[-9] | {"timestamp": 2e9}, stranger):
        request = {key: value for key, value in request.items() if key != "category"}
        past = [e for e in EVENTS if e["user_id"] == request["user_id"]]
        rows = [request | {"item_id": item} for item in items]
        scores = score(request, items, past)
        np.testing.assert_allclose(scores["score"], model.score(rows), rtol=2e-4, atol=1e-30)
        assert scores["score"].max() > 1.003 * scores["score"].min()
    if case == "default":
        np.testing.assert_allclose(scores["score_label"], model.score(rows, outcome="label"), 1e-5)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("timeline", TIMELINE | {"data.features.item": "tags:multi"}), CASES["paper"]],
)
def test_every_size_of_history_and_of_request_gets_the_scores_of_predict(
    tmp_path, monkeypatch, recipe, options
):
    monkeypatch.setattr("bst_jax.exporting.onnx.blocks.SHORT_HISTORY", 2)
    monkeypatch.setattr("bst_jax.exporting.onnx.blocks.BLOCK_SIZE", 4)
    config = load_config(f"log.py:{recipe}", options | {"model.encoder_scale": 0.5})
    untrained_run(config, tmp_path / "run", events=EVENTS, items=ITEMS)
    score, model = client_of(tmp_path, monkeypatch), load_run(tmp_path / "run")
    assert model._saved.scorer.model.ignores_padding

    request = {key: value for key, value in EVENTS[0].items() if key != "category"}
    request["timestamp"] = 1.71e9 + 100
    # These events have a time each, and enter the history under every recipe.
    events = [
        event | {"user_id": "u0", "timestamp": 1.71e9 + at, "label": 1, "stars": 5}
        for at, event in enumerate(EVENTS[:12])
    ]
    later = events[0] | {"timestamp": request["timestamp"] + 1}  # A given history needs a row.
    for length, count in [(0, 4), (1, 1), (2, 9), (3, 10), (5, 5), (12, 29)]:
        items = [f"i{n}" for n in range(count)]
        rows = [request | {"item_id": item} for item in items]
        expected = model.score(rows, [*events[:length], later])
        np.testing.assert_allclose(score(request, items, events[:length])["score"], expected, 2e-4)


def test_times_are_in_the_unit_of_the_log(tmp_path, monkeypatch):
    events = [e | {"timestamp": 1000 * e["timestamp"]} for e in EVENTS]
    config = load_config("log.py", TINY | {"model.encoder_scale": 0.5})
    untrained_run(config, tmp_path / "run", events=events)
    past = [e for e in events if e["user_id"] == "u0"]
    last = max(past, key=lambda e: e["timestamp"])
    scores = client_of(tmp_path, monkeypatch)(last, [last["item_id"]], past)
    assert scores["score"] == pytest.approx(load_run(tmp_path / "run").score([last]), abs=1e-6)


def test_the_client_needs_only_numpy_and_onnx_runtime():
    assert re.findall(r"^\s*(?:import|from) (\w+)", CLIENT, re.MULTILINE) == [
        "numpy",
        "onnxruntime",
    ]
    assert "jax" not in CLIENT


def test_ready_made_histories(tmp_path):
    row = max(ready_made_folder(tmp_path), key=lambda row: len(row["item_history"]))
    train_and_evaluate(
        load_config("bars.py", TINY | {"data.path": str(tmp_path)}), tmp_path / "run"
    )
    write_onnx(open_run(tmp_path / "run"), tmp_path / "exported")
    session = onnxruntime.InferenceSession(tmp_path / "exported/model.onnx")
    given = {i.name: np.array(str(row[i.name]).split("^"), object) for i in session.get_inputs()}
    expected = pytest.approx(load_run(tmp_path / "run").score([row]), abs=1e-6)
    assert session.run(None, given)[0] == expected
    padded = {name: np.append(x, "NULL") for name, x in given.items() if "history" in name}
    assert session.run(None, given | padded)[0] == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data.features.derived": "tests.families.test_timeline_runs:Recent"}, "Recent is Python"),
        ({"data.features.context": "score"}, "'score' has the name of an output"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(tmp_path, options, cause):
    events = [e | {"score": 1} for e in EVENTS]
    untrained_run(load_config("log.py", TINY | options), tmp_path / "run", events=events)
    with pytest.raises(UserError, match=cause):
        write_onnx(open_run(tmp_path / "run"), tmp_path / "exported")
    assert not (tmp_path / "exported").exists()
