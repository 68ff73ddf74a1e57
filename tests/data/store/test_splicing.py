"""An update that copies its settled users' arrays equals one that decodes all of its parent."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from bst_jax import load_config
from bst_jax.core import chunks
from bst_jax.data.store import prepare
from bst_jax.data.store.events import EventStore, first_number
from bst_jax.data.store.indexes import user_indexes
from bst_jax.data.store.learned import as_learned
from bst_jax.data.store.settled import settled_users
from bst_jax.data.store.writing import write_store
from bst_jax.serving.saved import open_run
from tests.helpers import START, TIMELINE, TINY, random_events, settings_of, untrained_run
from tests.serving import observed_logs

ITEM_FEATURES = "brand,cost:numeric,tags:multi,look:vector"
OPTIONS = TIMELINE | {
    "data.features.item": ITEM_FEATURES,
    "data.features.user": "tier",
    "data.features.context": "device,words:multi",
    "data.min_count": 3,
}
CASES = {
    "features in the log": {},
    "side tables": {},
    "clicks as rows": {},
    "no labels": {"data.columns.label": ""},
    "two labels": {"data.columns.labels": "label,bought", "data.columns.weight": "weight"},
    "split by user": {"data.split.by": "user", "data.split.last_events": 1},
    "held-out parent": {},
    "shorter period": {},
}
UPDATE_ONLY = {"shorter period": {"data.start": START + 400, "data.split.period": 1}}


def described(item, week):
    """In the second week, one item has another brand, and one gets the brand that it lacked."""
    brand = {3: "new" if week else "b3", 5: "b0" if week else None}.get(item, f"b{item % 17}")
    return {"item_id": f"i{item}", "brand": brand, "cost": 1.5 * item + 1} | {
        "tags": "|".join(f"t{tag}" for tag in range(item % 3, item % 7)) or None,
        "look": [item, item % 3, 1],
    }


def drawn_log(rng, week, case):
    """Returns a week's tables. The second is short, has new ids, and begins with late events."""
    shown, viewed, clicks = [], [], []
    for request in range(150, 190) if week else range(160):
        user = int(rng.integers(50, 70) if week else rng.integers(60))
        time = START + 50 * request + week
        items = rng.choice(90 if week else 80, 3, replace=False).tolist()
        if request == 170:
            items = [3, 5, 85]
        ids = {"user_id": f"u{user}", "request_id": f"r{week}-{request}", "timestamp": time}
        clicked = rng.choice(items)
        for item in items:
            row = ids | {"item_id": f"i{item}", "category": f"c{item % 4}"}
            if item == clicked:
                clicks.append(ids | {"item_id": f"i{item}", "timestamp": time + 7})
            row |= {"device": f"d{request % 2}", "words": f"w{request % 5}|v{request // 2}"}
            row |= {"weight": 1 + item % 2, "bought": int(item == clicked and user == 7 + week)}
            if case != "clicks as rows":
                row["label"] = int(item == clicked)
            if case != "side tables":
                row |= described(item, week) | {"tier": f"g{user % 3}"}
            shown.append(row)
        viewer = int(rng.integers(45, 75) if week else rng.integers(64))
        viewed.append({"user_id": f"u{viewer}", "item_id": f"i{request % 83}", "timestamp": time})

    tables = {"path": shown, "behaviour_path": viewed}
    if case == "clicks as rows":
        tables["clicks_path"] = clicks
    if case == "side tables":
        tables["items_path"] = [described(item, week) for item in range(90)]
        tiers = {user: f"g{(user + week * (user == 9)) % 3}" for user in range(75)}
        tables["users_path"] = [{"user_id": f"u{u}", "tier": tier} for u, tier in tiers.items()]
    if case == "no labels":
        del tables["behaviour_path"]
    return tables


def with_reversed_numbers(store, field):
    """Returns the store with a field's values in an order that no preparation gives them."""
    codes = store.id_codes(field)
    order = np.r_[: first_number(field), len(codes) - 1 : first_number(field) - 1 : -1]
    arrays = store.arrays | {field: order.astype(np.int32)[store.field_values(field)]}
    if field == "user":
        rows = np.argsort(arrays["user"], kind="stable")
        arrays |= {name: own[rows] for name, own in arrays.items() if len(own) == len(rows)}
        arrays |= user_indexes(arrays, store.user_count)
    texts = pa.table({"value": store.field_texts(field)[::-1]})
    store = store.replacing(arrays=arrays, tables=store.tables | {field: texts})
    return store.with_codes(field, codes[order])


def content(store):
    """Returns a store's arrays and tables, with each list and vector in the place of its index."""
    arrays = dict(store.arrays)
    for field in store.list_fields:
        arrays[field] = arrays.pop(f"{field}_lists")[arrays[field]]
    tables = {name: table.to_pydict() for name, table in store.tables.items()}
    return arrays, {name: array.dtype for name, array in arrays.items()}, tables


def assert_equals_plain(data, tables, parent, folder, monkeypatch):
    """Prepares an update twice: with its settled users, and as if it had none."""
    found = []

    def updated(copies):
        def chosen_users(*arguments):
            found.append(settled_users(*arguments))
            return found[-1] & copies

        monkeypatch.setattr(prepare, "settled_users", chosen_users)
        own_cache = replace(data, cache_dir=str(folder / str(copies)))
        return prepare.prepare_tables(own_cache, tables, parent, gives_new_codes=False)

    monkeypatch.setattr(chunks, "CHUNK_ROWS", 100)
    spliced, plain = updated(copies=True), updated(copies=False)
    assert 0.1 < found[0].mean() < 0.9
    assert spliced.schema == plain.schema
    np.testing.assert_equal(content(spliced), content(plain))


@pytest.mark.parametrize(("seed", "case"), [*enumerate(CASES)])
def test_copying_the_settled_users_changes_nothing(tmp_path, monkeypatch, seed, case):
    rng = np.random.default_rng(seed)
    options = OPTIONS | CASES[case]
    parent = prepare.prepare_tables(
        settings_of(load_config("log.py:timeline", options)), drawn_log(rng, 0, case)
    )
    if case != "held-out parent":
        for field in ("user", "item", "category"):
            parent = with_reversed_numbers(parent, field)
        write_store(as_learned(parent, np.flatnonzero(parent.example_flags())), tmp_path / "parent")
        parent = EventStore(tmp_path / "parent")
    data = settings_of(load_config("log.py:timeline", options | UPDATE_ONLY.get(case, {})))
    assert_equals_plain(data, drawn_log(rng, 1, case), parent, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["behaviour", "baskets"])
def test_the_parent_may_have_observed_and_learned(tmp_path, monkeypatch, name):
    case = observed_logs.CASES[name]
    events = case.later_events()
    run = open_run(case.write_run(tmp_path / "run")).with_observed_events(events[:-36], "events")
    store = run.coder.known.store
    write_store(as_learned(store, np.flatnonzero(store.example_flags())), tmp_path / "parent")

    start = events[-36]["timestamp"]
    logs = {"path": case.events, "behaviour_path": case.behaviour}
    tables = {key: [e for e in log if e["timestamp"] >= start] for key, log in logs.items() if log}
    config = case.config(**{"data.split.valid_start": "", "data.split.test_start": ""})
    parent = EventStore(tmp_path / "parent")
    assert_equals_plain(settings_of(config), tables, parent, tmp_path, monkeypatch)


def test_an_update_leaves_out_the_events_that_were_observed_without_a_label(tmp_path):
    events = sorted(random_events(), key=lambda event: event["timestamp"])
    config = load_config(
        "log.py", TINY | {"data.history": "all", "data.columns.action": "category"}
    )
    untrained_run(config, tmp_path / "run", events=events[:300])
    unlabelled = [event.copy() for event in events[300:350]]
    for event in unlabelled:
        del event["label"]
    run = open_run(tmp_path / "run").with_observed_events(unlabelled, "events")
    assert run.coder.known.store.event_count == 350
    write_store(run.coder.known.store, tmp_path / "parent")

    parent = EventStore(tmp_path / "parent")
    update = prepare.prepare_tables(settings_of(config), {"path": events[320:]}, parent, False)
    kept = events[:300] + events[320:]
    assert update.event_count == len(kept)
    assert update.labels.sum() == sum(event["label"] for event in kept)
