"""Events mean the same however they arrive, and a model can forget them again."""

from datetime import UTC, datetime

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from bst_jax import UserError, load_dataset, load_run
from bst_jax.data.derived.counts import ItemCounts
from bst_jax.data.derived.interface import Pairs, StoreItems
from bst_jax.data.store import coding
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.serving import given_history, known_log
from bst_jax.serving.request_ids import request_keys
from tests.helpers import assert_trees_equal, untrained_run
from tests.serving.deliveries import ITEMS, KINDS, NOW, USERS, as_call, unruly_calls, with_ids

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
SEEDS = st.integers(0, 2**32)
NO_SHRINKING = settings(
    phases=[Phase.generate], max_examples=12
)  # No seed is simpler than another.
EVENT = {"user_id": "u0", "item_id": "i12", "timestamp": NOW}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrival")
    return {name: load_run(kind.write_run(folder / name)) for name, kind in KINDS.items()}


def after(model, *calls):
    model = model.copy()
    for call in calls:
        model.observe(**call)
    return model


def content(store):
    """A store's events and the entries of its counts, with texts in place of all numbers."""
    rows = np.arange(store.event_count)
    columns = [store.raw_ids(field, rows).to_pylist() for field in ("user", "item")]
    columns += [store.times, store.labels, store.is_behaviour(rows)]
    columns.append(np.where(store.is_behaviour(rows), 0, store.logged_times(rows)))
    if store.click_lags is not None:
        columns.append(store.click_lags)
    for field in store.vocabulary_fields[2:]:
        texts = np.array(["", "", *store.field_texts(field).to_pylist()])
        columns.append(texts[store.value_numbers(field, rows)])
    entries = []
    if ItemEvents.exist_in(store):
        entries = ItemEvents.from_store(store).table(store.item_ids).to_pylist()
    return sorted(zip(*columns, strict=True)), sorted(tuple(entry.values()) for entry in entries)


def store_of(model):
    return model._saved.coder.known.store


def scores(model, users=USERS):
    ranked = (
        model.rank(ITEMS, user=user, time=time).sort_by("item_id")["score"]
        for user in users
        for time in (NOW + 20, NOW + 200, None)
    )
    return np.array(list(ranked))


@pytest.mark.parametrize("name", KINDS)
@given(seed=SEEDS, max_recent=st.sampled_from([2, 20, known_log.MAX_RECENT]))
@NO_SHRINKING
def test_events_mean_the_same_however_they_arrive(models, name, seed, max_recent):
    rng = np.random.default_rng(seed)
    rows = with_ids(KINDS[name].draw(rng))
    at_once = after(models[name], as_call(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(known_log, "MAX_RECENT", max_recent)
        unruly = after(models[name], *unruly_calls(rows, rng))
    assert_trees_equal(scores(unruly), scores(at_once))
    assert content(store_of(unruly)) == content(store_of(at_once))
    assert unruly.event_count == at_once.event_count == store_of(unruly).event_count
    assert unruly.present == at_once.present


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", KINDS)
def test_they_mean_what_they_would_in_the_training_log(models, name, seed):
    kind = KINDS[name]
    rng = np.random.default_rng(seed)
    later = kind.draw(rng)
    model = after(models[name], *unruly_calls(with_ids(later), rng))
    whole = load_dataset(kind.config(), **kind.whole_log(later)).store
    # The bias is estimated anew from the longer log, so only the shares may differ.
    (events, entries), (true_events, true_entries) = content(store_of(model)), content(whole)
    assert events == true_events
    assert [entry[:3] for entry in entries] == [entry[:3] for entry in true_entries]


@pytest.mark.parametrize("name", KINDS)
@given(seed=SEEDS)
@settings(NO_SHRINKING, max_examples=4)
def test_the_two_parts_of_the_known_log_answer_as_their_merge_does(models, name, seed):
    rng = np.random.default_rng(seed)
    model = after(models[name], *unruly_calls(with_ids(KINDS[name].draw(rng)), rng))
    run = model._saved
    known = run.coder.known
    assert known.recent.by_user
    merged = model.copy()
    merged._saved = run.with_fewer_events(known.store)
    assert_trees_equal(scores(model, [*USERS, "u4"]), scores(merged, [*USERS, "u4"]))
    assert model.recommend(["u0", "u4"]) == merged.recommend(["u0", "u4"])


@given(seed=SEEDS)
@NO_SHRINKING
def test_counts_are_the_same_wherever_their_entries_are_cut(models, seed):
    rng = np.random.default_rng(seed)
    late_rows = [
        {"user_id": f"u{index}", "item_id": f"i{rng.integers(20)}", "label": int(rng.integers(2))}
        | {"timestamp": NOW - int(rng.integers(4000))}
        for index in range(30)
    ]
    known = after(models["labels"], {"events": late_rows[:9]}, {"events": late_rows[9:]})
    known = known._saved.coder.known
    items = rng.integers(-1, known.items.value_count(), 300)
    times = (NOW + rng.integers(-4000, 200, 300)) * 10**6

    def counts(store):
        return ItemCounts(60).values(Pairs(None, None, None, times, StoreItems(store, items)))

    assert_trees_equal(counts(known.item_store), counts(known.store))


@pytest.mark.parametrize("name", KINDS)
def test_small_tables_need_no_database_and_are_read_as_files_are(
    models, name, tmp_path, monkeypatch
):
    rng = np.random.default_rng(1)
    call = as_call(with_ids(KINDS[name].draw(rng)))
    if name == "labels":  # an impression that waits for its click, and behaviour that says nothing
        call["events"] += [EVENT | {"item_id": "a", "position": 1}, EVENT | {"item_id": "b"}]
    for argument, rows in call.items():
        blank = dict.fromkeys(key for row in rows for key in row)
        pq.write_table(pa.Table.from_pylist([blank | row for row in rows]), tmp_path / argument)
    from_files = after(models[name], {argument: tmp_path / argument for argument in call})
    monkeypatch.delattr(given_history, "reading")
    singly = ({argument: [row]} for argument, rows in call.items() for row in rows)
    assert content(store_of(after(models[name], *singly))) == content(store_of(from_files))


def test_an_item_that_only_behaviour_has_brought_can_be_ranked(models):
    model = after(models["labels"], {"events": [EVENT | {"item_id": "new item"}]})
    assert np.isfinite(scores(model)).all()


def test_two_actions_in_one_second_are_two_events(models):
    calls = ({"events": [EVENT | {"action": action}]} for action in ("cart", "view", "cart"))
    assert after(models["actions"], *calls).event_count == models["actions"].event_count + 2


def test_events_without_labels_are_told_apart_by_their_ids(models):
    calls = ({"events": [EVENT | {"action": "cart", "event_id": id_}]} for id_ in (1, 2, 1, None))
    assert after(models["actions"], *calls).event_count == models["actions"].event_count + 2


def test_events_of_one_second_follow_their_ids(models):
    rows = [EVENT | {"item_id": f"i{n}", "action": "view", "event_id": f"e{n}"} for n in (10, 8, 9)]
    items = after(models["actions"], {"events": rows}).events("u0")["item_id"].to_pylist()
    assert items[-3:] == ["i8", "i9", "i10"]


def test_an_impression_that_comes_again_keeps_its_click(models):
    shown = EVENT | {"request_id": "q", "position": 2}
    calls = (
        {"events": [row]} for row in (shown, EVENT | {"label": 1}, shown, shown | {"label": 0})
    )
    model = after(models["labels"], *calls)
    assert model.event_count == models["labels"].event_count + 1
    assert model.events("u0")["label"][-1].as_py() == 1


def test_a_save_remembers_the_ids(models, tmp_path):
    event = EVENT | {"action": "view", "event_id": "once"}
    after(models["actions"], {"events": [event]}).save(tmp_path / "save")
    model = after(load_run(tmp_path / "save"), {"events": [event | {"user_id": "u1"}]})
    assert model.event_count == models["actions"].event_count + 1


def test_a_strict_call_refuses_what_would_be_left_out(models):
    rows = [EVENT | {"action": "view"}, EVENT | {"action": "view", "item_id": None}]
    assert after(models["actions"], {"events": rows}).event_count > models["actions"].event_count
    with pytest.raises(UserError, match="1 with no item"):
        models["actions"].copy().observe(rows, strict=True)


@pytest.mark.parametrize("name", KINDS)
def test_a_forgotten_user_might_never_have_come(models, name, tmp_path):
    later = KINDS[name].draw(np.random.default_rng(3))
    secrets = {"user_id": "Ada's id", "item_id": "only hers", "category": "her secret"}
    rows = with_ids(later)
    others = after(models[name], as_call(rows))
    model = after(others, {"events": [later["events"][0] | secrets]})
    assert model.events("Ada's id").num_rows == 1
    model.forget("Ada's id")
    assert content(store_of(model)) == content(store_of(others))
    assert_trees_equal(scores(model), scores(others))

    model.forget(["u0", "nobody"])
    assert not model.events("u0").num_rows
    assert_trees_equal(scores(model, ["u0"]), scores(model, ["nobody"]))
    assert model.events("u1") == others.events("u1")
    model.save(tmp_path / "save")
    for path in (tmp_path / "save" / "store").glob("*.parquet"):
        cells = {cell for row in pq.read_table(path).to_pylist() for cell in row.values()}
        assert not cells & {"u0", *secrets.values()}, path
    assert_trees_equal(scores(load_run(tmp_path / "save")), scores(model))


@pytest.mark.parametrize("name", ["labels", "clicks"])
def test_expiry_leaves_the_log_of_the_newest_events(models, name):
    kind = KINDS[name]
    model = models[name].copy()
    model.expire(10**6)
    assert model.event_count == models[name].event_count
    model.expire(200)
    assert 200 <= model.event_count < 210
    assert model.present == models[name].present

    oldest_time = store_of(model).times.min()
    events, entries = content(store_of(model))
    all_events, all_entries = content(store_of(models[name]))
    assert events == [event for event in all_events if event[2] >= oldest_time]
    assert entries == [entry for entry in all_entries if entry[1] >= oldest_time]
    listed = model.recommend("u0", k=100, seen="include")["item_id"].to_pylist()
    assert set(listed) == {event[1] for event in events}

    # An item that comes back has its embedding again.
    gone = kind.tables["events"][0]["item_id"]
    assert gone not in listed
    model.observe([EVENT | {"item_id": gone, "request_id": "q", "position": 0}])
    codes = [m._saved.coder.known.items.codes([gone]) for m in (model, models[name])]
    assert_trees_equal(*codes)


def test_a_model_goes_on_learning_after_it_has_dropped_events(models):
    model = models["labels"].copy()
    model.expire(20)
    model.forget("u1")
    before = scores(model)
    rows = KINDS["labels"].draw(np.random.default_rng(0))["events"]
    model.observe([*rows, EVENT | {"timestamp": NOW + 9000, "label": 0}])
    assert model.learn() == len(rows)
    assert np.isfinite(scores(model)).all() and (scores(model) != before).any()


@given(texts=st.lists(st.sampled_from(["1.50", "2.5", "007", "a", "b", "TRUE", "é"]), unique=True))
def test_an_extended_vocabulary_is_the_one_of_all_its_values(texts):
    def vocabulary(values):
        codes = pa.array([5 if value == "first" else 1 for value in values], pa.int32())
        return coding.Vocabulary(pa.table({"value": pa.array(values, pa.string()), "code": codes}))

    extended = vocabulary(["first"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coding, "_MAX_ADDED_VALUES", 2)
        for text in texts:
            extended.extended(["a dead end"])
            extended = extended.extended([text])
    whole = vocabulary(["first", *texts])
    queries = ["first", "1.5", "2.50", "7", "true", "a dead end", None, *texts]
    assert_trees_equal(extended.lookup(queries), whole.lookup(queries))
    assert extended.table() == whole.table()


def test_an_item_that_a_request_shows_twice_is_no_click(models):
    first = EVENT | {"request_id": "q", "position": 0}
    second = first | {"position": 4, "timestamp": NOW + 5}
    model = after(models["clicks"], {"events": [first]}, {"events": [second]})
    assert model.event_count == models["clicks"].event_count + 2


@pytest.mark.parametrize("time", [1_701_151_030, 1_701_151_030_000])
def test_an_epoch_time_is_read_even_if_its_digits_spell_a_date(tmp_path, time):
    kind = KINDS["actions"]
    events = [
        row | {"timestamp": datetime.fromtimestamp(row["timestamp"], UTC).isoformat()}
        for row in kind.tables["events"]
    ]
    untrained_run(kind.config(), tmp_path / "run", events=events)
    event = EVENT | {"timestamp": time, "action": "view"}
    times = after(load_run(tmp_path / "run"), {"events": [event]}).events("u0")["timestamp"]
    assert times[-1].value == 1_701_151_030 * 10**6


@given(ids=st.lists(st.none() | st.text(min_size=1), min_size=1, max_size=3))
@example(ids=["'); --\0é"] * 2)
def test_a_request_has_the_key_that_training_gives_it(ids):
    with duckdb.connect() as db:
        keys = [db.execute("SELECT hash(?::VARCHAR)", [text]).fetchall()[0][0] for text in ids]
    assert request_keys(ids).tolist() == keys
