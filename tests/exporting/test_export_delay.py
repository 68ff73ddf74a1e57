"""Under `data.outcome_delay`, an export lets an example into its user's past when `score` does."""

import json

import numpy as np
import pytest

from bst_jax import load_config, load_run
from bst_jax.core.files import read_json
from bst_jax.exporting.writing import write_jax, write_onnx, write_vectors
from bst_jax.serving.saved import open_run
from bst_jax.serving.trained import TrainedModel
from tests.commands import finish, start
from tests.exporting.test_onnx_features import CLIENT, client, exported, ranked
from tests.helpers import (
    NEXT_ITEM,
    TIMELINE,
    TINY,
    impressions,
    random_events,
    untrained_run,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
DELAY = 900
SHOWN, VIEWED = impressions(users=4)
LAST = SHOWN[-1]
PAST = [event for event in SHOWN + VIEWED if event["user_id"] == LAST["user_id"]]
ITEMS = [f"i{number}" for number in range(25, 50)]
RECIPES = {
    "": TINY | {"data.history": "all", "model.encoder_scale": 0.5},
    "best": TINY | {"data.live_counts": False, "model.encoder_scale": 0.5},
    "timeline": TIMELINE | {"model.num_blocks": 2, "model.small_table_scale": 1.0},
    "next_item": NEXT_ITEM,
}


@pytest.fixture(scope="module", params=RECIPES)
def delayed(request, tmp_path_factory):
    """A model with behaviour, the documented client of its ONNX export, and their folder."""
    folder = tmp_path_factory.mktemp("delayed")
    options = {"data.behaviour_path": str(write_csv(folder / "views.csv", VIEWED))}
    options |= RECIPES[request.param] | {"data.outcome_delay": DELAY}
    return *exported(folder, load_config(f"log.py:{request.param}", options), events=SHOWN), folder


@pytest.mark.parametrize("seconds", [-3000, 1, DELAY, DELAY + 1, 10**6])
def test_onnx_ranks_as_the_model_does(delayed, seconds):
    model, score, _ = delayed
    request = {"user_id": LAST["user_id"], "timestamp": LAST["timestamp"] + seconds}
    expected = ranked(model, ITEMS, user=request["user_id"], time=request["timestamp"])
    np.testing.assert_allclose(score(request, ITEMS, PAST)["score"], expected, 2e-4, 1e-30)


def test_onnx_waits_for_an_example_and_not_for_behaviour(delayed):
    _, score, _ = delayed
    view = {"user_id": "new", "item_id": "i30", "timestamp": LAST["timestamp"]}

    def is_seen(event, seconds):
        request = {"user_id": "new", "timestamp": LAST["timestamp"] + seconds}
        return any(score(request, ITEMS, [event])["score"] != score(request, ITEMS, [])["score"])

    assert is_seen(view, 1)
    assert not is_seen(view | {"label": 1}, DELAY)
    assert is_seen(view | {"label": 1}, DELAY + 1)


def test_the_other_formats_pass_their_comparison(delayed):
    model, _, folder = delayed
    write_jax(open_run(folder / "run"), folder / "jax")
    assert read_json(folder / "jax/inputs.json")["history_delay"] == DELAY * 10**6
    if model.config.model.name == "next_item":
        write_vectors(open_run(folder / "run"), folder / "vectors")


def test_a_client_of_the_jax_export_gets_the_models_scores(tmp_path):
    events = sorted(random_events(rows=120, users=4, items=9), key=lambda e: e["timestamp"])
    options = TIMELINE | {"data.outcome_delay": DELAY, "data.live_counts": True}
    untrained_run(load_config("log.py:timeline", options), tmp_path / "run", events=events)
    write_jax(open_run(tmp_path / "run"), tmp_path / "jax")
    (tmp_path / "events.json").write_text(json.dumps(events))
    output = finish(start("tests.exported_user", tmp_path / "jax", tmp_path / "events.json"))
    scores = json.loads(output.splitlines()[-1])[:-1]
    np.testing.assert_allclose(scores, load_run(tmp_path / "run").score(events), atol=1e-5)


def test_onnx_counts_an_items_row_that_came_after_the_clocks_stop(tmp_path):
    untrained_run(
        load_config("log.py:timeline", RECIPES["timeline"]), tmp_path / "run", events=SHOWN
    )
    stray = LAST | {"timestamp": LAST["timestamp"] + 10**7, "label": 1, "request_id": "stray"}
    run = open_run(tmp_path / "run").with_observed_events([stray], "events")
    write_onnx(run, tmp_path / "exported")
    request = {"user_id": "new", "timestamp": stray["timestamp"] + 10**5}
    scores = client(CLIENT, tmp_path / "exported")(request, ITEMS, [])["score"]
    expected = ranked(TrainedModel(run), ITEMS, user="new", time=request["timestamp"])
    np.testing.assert_allclose(scores, expected, 2e-4)
