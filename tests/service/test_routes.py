"""The routes answer as the Python methods do, and refuse bad input without any change."""

import errno
import inspect
import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bst_jax import TrainedModel, load_config, load_run
from bst_jax.service.bodies import MAX_ROWS, MAX_USERS, RankBody, RecommendBody
from bst_jax.service.live import StateError
from tests.helpers import TINY, ready_made_folder, untrained_run, write_csv
from tests.service.clients import JSON, NOW, client_of, in_process, metric, shown_rows, write_shop

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")

ITEMS = ["i30", "i31", "i32", "i33", "i34", "i35"]
RANK = {"candidates": ITEMS, "user": "u1"}
HISTORY = [{"item_id": "i31", "timestamp": NOW - 9, "label": 1}]
EVENT = shown_rows("u1", ["i31"], NOW)[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("routes") / "run")


@pytest.fixture(scope="module")
def service(run):
    with in_process(run, run.with_name("state")) as service:
        yield service


@pytest.fixture
def live(service):
    return service[0]


@pytest.fixture
def client(service):
    with client_of(*service) as client:
        yield client


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("rank", RANK),
        ("rank", {"candidates": []}),
        ("rank", RANK | {"time": NOW + 0.5, "context": {"device": "phone"}, "cap": 1}),
        ("rank", RANK | {"exclude": ["i31"], "weights": {"label": 2}, "time": "2023-11-15T02:00Z"}),
        ("rank", {"candidates": [{"item_id": "new", "category": "c1"}], "history": HISTORY}),
        ("rank", {"candidates": {"item_id": ["i1", 2**64 - 1], "device": ["desk", None]}}),
        ("recommend", {"users": "u1"}),
        ("recommend", {"users": ["u1", "nobody"], "k": 3, "seen": "exclude", "time": NOW}),
        ("recommend", {"users": ["u1"], "items": ITEMS, "history": HISTORY, "exclude": ["i30"]}),
        (
            "recommend",
            {"users": [{"user_id": "u2"}], "items": ITEMS, "cap": 1, "cap_by": "maker"}
            | {"details": [{"item_id": item, "maker": "=1+1 <b>"} for item in ITEMS[:4]]},
        ),
    ],
)
def test_a_route_answers_as_its_method(client, live, method, arguments):
    expected = getattr(live.model, method)(**arguments).to_pylist()
    assert client.post(f"/{method}", json=arguments).json() == {"items": expected}


@pytest.mark.parametrize(
    ("body", "method", "left_out"),
    [
        (RankBody, TrainedModel.rank, set()),
        (RecommendBody, TrainedModel.recommend, {"rerank", "candidates", "progress"}),
    ],
)
def test_a_body_has_every_argument_that_is_data(body, method, left_out):
    assert set(inspect.signature(method).parameters) - {"self"} - left_out == set(body.model_fields)


def test_a_ranking_sees_what_was_observed_until_its_user_is_forgotten(client):
    rank = RANK | {"user": "new", "time": NOW + 500}
    events_before = client.get("/health").json()["events"]
    rows_before = metric(client, "bst_observed_rows_total", table="events")
    unseen = client.post("/rank", json=rank).json()

    events = shown_rows("new", ITEMS, NOW, clicked=["i32"])
    assert client.post("/observe", json={"events": events}).json() == {"events": 6, "clicks": 0}
    assert client.get("/health").json()["events"] == events_before + 6
    assert metric(client, "bst_observed_rows_total", table="events") == rows_before + 6
    assert client.post("/rank", json=rank).json() != unseen
    assert client.post("/forget", json={"user": "new"}).json()["events"] == events_before


def test_no_field_is_read_as_a_path(client, tmp_path):
    path = str(write_csv(tmp_path / "table.csv", [EVENT | {"user_id": "u2", "item_id": "secret"}]))
    tables = {
        "/rank": (RANK, "candidates", "history", "exclude"),
        "/recommend": ({"users": "u1"}, "items", "history", "exclude", "details", "rerank"),
        "/observe": ({}, "events", "clicks"),
        "/reload": ({}, "workdir"),
    }
    for route, (body, *fields) in tables.items():
        for field in fields:
            for value in (path, {"item_id": path}):
                answer = client.post(route, json=body | {field: value})
                assert answer.status_code == 422
                assert answer.json()["detail"].startswith(f"body[{field!r}]")

    # Where an id may stand, a path is an id.
    lists = client.post("/recommend", json={"users": path, "items": [path], "exclude": ["i1"]})
    assert [(row["user_id"], row["item_id"]) for row in lists.json()["items"]] == [(path, path)]
    ranked = client.post("/rank", json={"candidates": ["secret", path], "exclude": [path]})
    assert [row["item_id"] for row in ranked.json()["items"]] == ["secret"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/rank", b"", "Field required"),
        ("/rank", b'{"candidates": [1', "not valid JSON"),
        ("/rank", b'{"user": "\xff"}', "cannot be read"),
        pytest.param("/rank", b"[" * 200_000, "cannot be read", id="deep"),
        pytest.param("/rank", b"9" * 9000, "cannot be read", id="digits"),
        ("/rank", [], "dictionary"),
        ("/rank", {"user": "u1"}, "body['candidates']: Field required"),
        ("/rank", RANK | {"users": 1}, "body['users']: Extra inputs"),
        ("/rank", RANK | {"\ud800": 1}, "unicode"),
        (
            "/rank",
            RANK | {"user": "\ud800"},
            "body['user']: Input should be a valid string, unable",
        ),
        ("/rank", RANK | {"user": "a\0"}, "body['user']: String should have no NUL"),
        ("/rank", RANK | {"user": True}, "body['user']: Input should be a valid integer or string"),
        ("/rank", RANK | {"time": float("nan")}, "body['time']: Input should be a finite number"),
        ("/rank", RANK | {"time": 10**400}, "body['time']: Input should be less than"),
        ("/rank", RANK | {"time": "9" * 30}, "time cannot be"),
        ("/rank", RANK | {"time": "9" * 400}, "time cannot be"),
        ("/rank", RANK | {"time": "noon"}, "time cannot be 'noon'"),
        ("/rank", RANK | {"context": {"colour": 1}}, "context has 'colour'"),
        ("/rank", RANK | {"context": {"\ud800": 1}}, "body['context']"),
        ("/rank", RANK | {"weights": {"label": float("inf")}}, "finite"),
        ("/rank", RANK | {"weights": {"like": 1}}, "no outcome 'like'"),
        ("/rank", {"candidates": ["i1", None]}, "body['candidates'][1]"),
        ("/rank", {"candidates": [{"item_id": [[1]]}]}, "body['candidates'][0]['item_id'][0]"),
        ("/rank", {"candidates": [{"sku": 1}]}, "no column 'item_id'"),
        ("/rank", {"candidates": {"item_id": [1, 2], "category": [1]}}, "not a table"),
        ("/rank", {"candidates": [1] * (MAX_ROWS + 1)}, f"at most {MAX_ROWS} items"),
        ("/rank", {"candidates": [{f"c{i}": 1} for i in range(300)]}, "200 different columns"),
        ("/rank", RANK | {"context": dict.fromkeys(range(300))}, "at most 200 keys"),
        ("/rank", RANK | dict.fromkeys(range(300)), "at most 200 keys"),
        ("/recommend", {"k": 3}, "body['users']: Field required"),
        ("/recommend", {"users": None}, "body['users']"),
        ("/recommend", {"users": "u1", "k": 0}, "body['k']"),
        ("/recommend", {"users": [1] * (MAX_USERS + 1), "k": 1}, "at most 1,000 rows"),
        ("/recommend", {"users": {"user_id": [1] * 101}, "k": 100}, "users × k"),
        ("/observe", {}, "Give `events`"),
        ("/observe", {"events": [EVENT] * (MAX_ROWS + 1)}, f"at most {MAX_ROWS} items"),
        ("/observe", {"events": [EVENT, EVENT | {"timestamp": "noon"}]}, "time"),
        ("/observe", {"events": [EVENT, EVENT | {"item_id": None}]}, "item"),
        ("/observe", {"events": [EVENT | {"label": float("nan")}]}, "['label']"),
        ("/forget", {"user": ""}, "body['user']"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_changes_nothing(client, live, route, body, cause):
    model = live.model
    content = body if isinstance(body, bytes) else json.dumps(body)
    answer = client.post(route, content=content, headers=JSON)
    assert answer.status_code in (400, 422)
    assert cause in answer.json()["detail"]
    assert live.model is model


@pytest.mark.parametrize("error", [StateError("The disk is full."), OSError(errno.ENOSPC, "full")])
def test_a_failed_write_asks_for_a_retry(client, live, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(live, "observe", fail)
    failures = metric(client, "bst_failures_total", task="observe")
    answer = client.post("/observe", json={"events": [EVENT]})
    assert (answer.status_code, answer.json()) == (503, {"detail": str(error)})
    assert metric(client, "bst_failures_total", task="observe") == failures + 1


def test_slow_calls_hold_up_no_ranking(client, live, monkeypatch):
    begun = threading.Semaphore(0)
    release = threading.Event()
    recommend = TrainedModel.recommend

    def wait(*_):
        begun.release()
        release.wait(120)

    for method in ("observe", "forget", "reload"):
        monkeypatch.setattr(live, method, wait)
    monkeypatch.setattr(TrainedModel, "recommend", lambda *a, **k: wait() or recommend(*a, **k))
    calls = {"/observe": {"events": []}, "/forget": {"user": 1}, "/reload": {}}
    calls["/recommend"] = {"users": "u1"}
    with ThreadPoolExecutor(48) as pool:
        slow = [pool.submit(client.post, path, json=calls[path]) for path in [*calls] * 12]
        try:
            assert all(begun.acquire(timeout=120) for _ in range(3))
            assert client.post("/rank", json=RANK).status_code == 200
            assert client.get("/health").json()["status"] == "ok"
            assert not any(call.done() for call in slow)
        finally:
            release.set()
        assert {call.result().status_code for call in slow} == {200}


@pytest.mark.filterwarnings("error::bst_jax.InputWarning")
def test_unknown_ids_are_counted_and_other_notes_are_logged_once(client, caplog):
    def counts():
        names = ("bst_ids_total", "bst_unknown_ids_total")
        return [metric(client, name, kind=kind) for kind in ("user", "item") for name in names]

    before = counts()
    body = {"candidates": ["i20", "x", "y"], "user": "stranger"}
    with caplog.at_level(logging.INFO, "bst_jax"):
        client.post("/rank", json=body)
        assert [new - old for new, old in zip(counts(), before, strict=True)] == [1, 1, 3, 2]
        assert not caplog.messages
        for seconds in (5, 86_400):
            client.post("/rank", json=body | {"time": seconds})
    (message,) = caplog.messages
    assert "over a year before" in message
    assert "stranger" not in message + client.get("/metrics").text


def test_the_metrics_give_latencies_and_ages(client, live):
    def calls(route, status):
        return metric(client, "bst_request_seconds_count", route=route, status=status)

    before = [calls("/rank", "200"), calls("/rank", "415"), calls("other", "404")]
    client.post("/rank", json=RANK)
    client.post("/rank", content="{}")
    client.get("/u1")
    after = [calls("/rank", "200"), calls("/rank", "415"), calls("other", "404")]
    assert after == [count + 1 for count in before]

    status = live.status()
    ages = {"newest_event": status.present, "weights": status.weights_changed_at}
    for name, moment in ages.items():
        earliest = time.time()
        assert (
            earliest <= moment + metric(client, f"bst_{name}_age_seconds") + 1e-3 < time.time() + 1
        )


def test_a_served_list_reaches_the_running_metrics(run, tmp_path):
    with in_process(run, tmp_path / "state") as service, client_of(*service) as client:
        ranked = client.post("/rank", json=RANK | {"time": NOW}).json()["items"]
        expected = load_run(run).rank(**RANK, time=NOW).to_pylist()
        assert ranked == expected
        events = shown_rows("u1", ITEMS, NOW, clicked=[ranked[1]["item_id"]])
        client.post("/observe", json={"events": events + shown_rows("u2", ITEMS, NOW + 100)})
        deadline = time.monotonic() + 120
        while not metric(client, "bst_measured_requests") and time.monotonic() < deadline:
            time.sleep(0.05)
        assert metric(client, "bst_request_auc") == 0.8

        client.post("/forget", json={"user": "u1"})
        assert metric(client, "bst_measured_requests") == 0


def test_rounds_and_setbacks_reach_the_metrics(client, service):
    _, metrics = service
    metrics.round_ended(examples=7, seconds=0.5)
    metrics.setback("It did harm.")
    names = ("learned_examples_total", "round_seconds_sum", "setbacks_total")
    assert [metric(client, f"bst_{name}") for name in names] == [7, 0.5, 1]


def test_a_run_on_ready_made_histories_only_ranks(tmp_path):
    ready_made_folder(tmp_path)
    untrained_run(load_config("bars.py", TINY | {"data.path": str(tmp_path)}), tmp_path / "run")
    body = {
        "candidates": [1, 2],
        "user": 3,
        "context": {"item_history": [4, 5], "cate_history": [0, 1]},
    }
    with in_process(tmp_path / "run", tmp_path / "state") as service, client_of(*service) as client:
        expected = service[0].model.rank(**body).to_pylist()
        assert client.post("/rank", json=body).json()["items"] == expected
        assert metric(client, "bst_measured_requests") == 0
        refused = {"/recommend": {"users": 3}, "/observe": {"events": [EVENT]}}
        for route, body in (refused | {"/forget": {"user": 3}}).items():
            answer = client.post(route, json=body)
            assert answer.status_code == 422
            assert "ready-made" in answer.json()["detail"]
