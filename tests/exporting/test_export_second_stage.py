"""An export of a model with two stages gives the scores of the whole model."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import onnxruntime
import pytest
from jax import export
from scipy.special import expit, logit

from bst_jax import load_config, load_run
from bst_jax.data.counting.latest import MAX_EVENTS_PER_HISTORY
from bst_jax.exporting.onnx import affinities
from bst_jax.exporting.stages import select_model_fields
from bst_jax.exporting.writing import write_jax, write_onnx
from bst_jax.second_stage.scorer import TwoStageScorer
from bst_jax.serving.saved import open_run
from bst_jax.serving.trained import TrainedModel
from tests.commands import finish, start
from tests.exporting.test_export_checks import assert_refused
from tests.exporting.test_onnx_features import CLIENT, RELEASED_CLIENT, client, ranked
from tests.helpers import START, TWO_STAGES, impressions, purchases, untrained_run, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
DAY = 86_400
NOW = START + 101 * DAY


def bought(user, item, time):
    return {"user_id": user, "item_id": item, "category": "c0", "timestamp": time}


# This user's baskets have three events each, so the oldest one that the counts read is cut.
REGULAR = [bought("regular", f"i{n * n % 23}", START + n // 3 * 20_000) for n in range(310)]
# Everyone buys "once" and "twice" just before the counted events end, so both items surge.
RUSH = [
    bought(f"u{user}", item, START + 84 * DAY + 60 * user + at)
    for user in range(40)
    for at, item in enumerate(["once", "twice", "twice"])
]
EVENTS = purchases() + REGULAR + RUSH
ITEMS = [*(f"i{number}" for number in range(30)), "once", "twice", "new", "other"]


def split_at(time):
    """The counts read the first two splits, and the rush ends the training rows."""
    if time < START + 85 * DAY:
        return "train"
    return "valid" if time < START + 86 * DAY else "test"


def past_of(user, events=EVENTS):
    return [event for event in events if event["user_id"] == user]


def assert_same_scores(scores, expected):
    np.testing.assert_allclose(scores, expected, 1e-4, 1e-30)


def exported(folder, options, events):
    """An untrained run, and the documented client of its ONNX export.

    The network's logits are kept small. A score near 1 would hide an error, and never meet a floor.
    """
    config = load_config("log.py:next_item", TWO_STAGES | options | {"model.logit_scale": 2.0})
    untrained_run(config, folder / "run", events=events)
    run = open_run(folder / "run")
    params = jax.tree.map(lambda weights: weights / 10, run.network.params)
    run = run.with_learned(run.coder.store, params, run.second_stage)
    write_onnx(run, folder / "exported")
    return run, client(CLIENT, folder / "exported")


@pytest.fixture(scope="module", params=["hidden", "file_order"])
def shop(request, tmp_path_factory):
    """A model of purchases, its ONNX export's client, its run, and their folder."""
    folder = tmp_path_factory.mktemp("two_stages")
    options = {"data.columns.split": "split", "data.same_time": request.param}
    events = [event | {"split": split_at(event["timestamp"])} for event in EVENTS]
    run, score = exported(folder, options, events)
    return SimpleNamespace(model=TrainedModel(run), score=score, run=run, folder=folder)


@pytest.mark.parametrize("user", ["u0", "u7", "regular", "stranger"])
@pytest.mark.parametrize("time", [START - 1, START + 40 * DAY, NOW])
def test_onnx_ranks_as_the_model_does(shop, user, time):
    assert len(REGULAR) > MAX_EVENTS_PER_HISTORY
    model, score = shop.model, shop.score
    scores = score({"user_id": user, "timestamp": time}, ITEMS, past_of(user))["score"]
    assert_same_scores(scores, ranked(model, ITEMS, user=user, time=time))


@pytest.mark.parametrize("items", [["i3"], ["new"], ITEMS * 4])
def test_onnx_takes_any_number_of_candidates_and_the_same_one_twice(shop, items):
    model, score = shop.model, shop.score
    request = {"user_id": "u0", "timestamp": NOW}
    expected = model.score([request | {"item_id": item} for item in items])
    assert_same_scores(score(request, items, past_of("u0"))["score"], expected)


def test_onnx_tells_a_new_item_of_the_history_from_another(shop):
    model, score = shop.model, shop.score
    past = [*past_of("u0"), bought("u0", "new", NOW - 9), bought("u0", "third", NOW - 9)]
    scores = score({"user_id": "u0", "timestamp": NOW}, ITEMS, past)["score"]
    assert_same_scores(scores, ranked(model, ITEMS, user="u0", time=NOW, history=past))


def test_onnx_holds_a_surging_item_at_its_floor(shop):
    run, score = shop.run, shop.score
    surging = ["once", "twice"]
    floors = np.log(run.second_stage.counts.surges[run.coder.vocabularies["item"].codes(surging)])

    def is_at_floor(user):
        scores = score({"user_id": user, "timestamp": NOW}, surging, past_of(user))["score"]
        return np.isclose(logit(scores), floors, atol=1e-4).tolist()

    assert is_at_floor("regular") == [True, True]
    assert is_at_floor("u0") == [False, True]  # This user had both, and few repeat the first.


def test_onnx_says_that_it_holds_both_stages(shop):
    described = onnxruntime.InferenceSession(shop.folder / "exported/model.onnx").get_modelmeta()
    assert described.custom_metadata_map == {"holds": "network, second_stage"}


def test_a_client_of_the_jax_export_gets_the_models_scores(shop):
    model, folder = shop.model, shop.folder
    write_jax(shop.run, folder / "jax")
    events = [*past_of("u0"), *REGULAR, bought("u0", "new", NOW), bought("u0", "new", NOW + 1)]
    events = sorted(events, key=lambda event: event["timestamp"])
    labelled = [event | {"label": 1} for event in events]
    (folder / "events.json").write_text(json.dumps(labelled))
    output = finish(start("tests.exported_user", folder / "jax", folder / "events.json"))
    scores = json.loads(output.splitlines()[-1])[:-1]
    assert_same_scores(scores, model.score(events, events))


def test_onnx_counts_clicks_and_behaviour_once_they_are_known(tmp_path, monkeypatch):
    monkeypatch.setattr(affinities, "_SIEVE_SIZE", 4)  # Many other items then pass the sieve.
    shown, viewed = impressions(users=4)
    options = {"data.behaviour_path": str(write_csv(tmp_path / "views.csv", viewed))}
    options |= {"data.outcome_delay": 900, "data.history": "all"}
    run, score = exported(tmp_path, options, shown)
    model = TrainedModel(run)
    user = shown[-1]["user_id"]
    past = past_of(user, shown + viewed)
    for seconds in (-3000, 1, 900, 901):
        time = shown[-1]["timestamp"] + seconds
        for items in (["i30", "i34"], [f"i{number}" for number in range(55)]):
            scores = score({"user_id": user, "timestamp": time}, items, past)["score"]
            assert_same_scores(scores, ranked(model, items, user=user, time=time))


def test_onnx_takes_a_log_in_which_no_item_has_a_neighbour(tmp_path):
    events = [bought(f"u{n % 9}", f"i{n}", START + n) for n in range(60)]
    run, score = exported(tmp_path, {}, events)
    model = TrainedModel(run)
    assert not len(run.second_stage.counts.neighbours.codes)
    scores = score({"user_id": "u1", "timestamp": NOW}, ITEMS, past_of("u1", events))["score"]
    assert_same_scores(scores, ranked(model, ITEMS, user="u1", time=NOW))


@pytest.mark.parametrize("write", [write_onnx, write_jax])
def test_an_export_without_the_corrections_is_refused(tmp_path, monkeypatch, write):
    untrained_run(load_config("log.py:next_item", TWO_STAGES), tmp_path / "run", events=purchases())
    monkeypatch.setattr(TwoStageScorer, "traceable_corrections", lambda _, priors, __: 0 * priors)
    assert_refused(write, tmp_path / "run", tmp_path, "export differs from the model")


def test_a_stored_run_is_exported_with_both_stages(stored, tmp_path):
    folder = stored / "runs_v3/next_item"
    run = open_run(folder)
    model = load_run(folder)
    write_onnx(run, tmp_path / "onnx")
    items = [f"i{number}" for number in range(12, 24)]
    past = [{"item_id": item, "timestamp": NOW - at // 2} for at, item in enumerate(items[:5], 2)]
    expected = ranked(model, items, user="u1", time=NOW, history=past)
    for code in (CLIENT, RELEASED_CLIENT):
        score = client(code, tmp_path / "onnx")
        scores = score({"user_id": "u1", "timestamp": NOW}, items, past)["score"]
        assert_same_scores(scores, expected)

    write_jax(run, tmp_path / "jax")
    function = export.deserialize(bytearray((tmp_path / "jax/model.jax").read_bytes()))
    batch = run.coder.batcher.sample()
    scores = function.call(*select_model_fields(run, batch))
    assert_same_scores(scores, expit(run.scorer.logits(batch))[:, 0])
