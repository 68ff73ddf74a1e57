"""A run starts from another's weights and learning state, on a log with newer events."""

import shutil
from functools import cache

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.core.batch import UNKNOWN
from bst_jax.core.files import read_json
from bst_jax.data.counting.affinities import Counts
from bst_jax.data.counting.neighbours import Neighbours
from bst_jax.evaluation.row_metrics import auc
from bst_jax.families import family_of
from bst_jax.reports.log_checks.values import unknown_share
from bst_jax.runs.building import build_trainer
from bst_jax.runs.folder import is_extension
from bst_jax.runs.parent import inherit_from_parent
from bst_jax.runs.stored import StoredRun
from bst_jax.training import checkpoints
from tests.commands import run_command
from tests.helpers import (
    START,
    TIMELINE,
    TINY,
    TWO_STAGES,
    as_flags,
    assert_trees_equal,
    random_events,
    stamps,
    stopped_after_rounds,
    untrained_run,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
OLD = [
    e | {"price": int(e["item_id"][1:]), "slot": at % 3}
    for at, e in enumerate(random_events(300, items=30))
]
# New ids sort before the old ones, and prices have risen.
NEW = [
    e
    | {"timestamp": e["timestamp"] + 10**5, "price": 100 + at % 50, "slot": at % 5 - 2}
    | ({"item_id": f"a{at}", "user_id": f"a{at % 4}", "category": "a"} if at % 2 else {})
    for at, e in enumerate(random_events(300, items=30, seed=1))
]
FEATURES = {
    "data.features.context": "price:numeric,slot",
    "data.features.crosses": "slot*category,user*item",
    "data.features.max_cross_rows": 400,
    "model.user_dim": 2,
    "model.small_table_scale": 3.0,
}
KINDS = {
    "bst": ("log.py", TINY | FEATURES),
    "refitted": ("log.py", TINY | FEATURES | {"train.refit": True, "data.item_trends": True}),
    "timeline": ("log.py", TIMELINE | FEATURES | {"train.schedule": "cosine"}),
    "next_item": ("log.py:next_item", TWO_STAGES | {"train.num_epochs": 1}),
}


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents")

    @cache
    def parent(kind):
        train_and_evaluate(load_config(*KINDS[kind]), folder / kind, events=OLD)
        return folder / kind

    return parent


def child_config(parent, overrides=None):
    name, options = KINDS[parent.name]
    return load_config(name, options | {"train.init_from": str(parent)} | (overrides or {}))


def first_learning_state(config):
    config, parent = inherit_from_parent(config)
    trainer = build_trainer(config, load_dataset(config, events=OLD + NEW))
    return parent.learning_state(family_of(config), trainer)


def count_no_new_event(parent, monkeypatch):
    """An update gets the parent's item counts. Its own would hold the new events at any rate."""
    (starts, others, values), items, surges, best_sellers = load_run(parent)._saved.scorer._counts

    def earlier_counts(known, table_rows, by_clock):
        new_items = table_rows - len(items)
        return Counts(
            Neighbours(np.pad(starts, (0, new_items), "edge"), others, values),
            np.pad(items, ((0, new_items), (0, 0))),
            np.pad(surges, (0, new_items)),
            np.pad(best_sellers, (0, new_items)),
        )

    monkeypatch.setattr(Counts, "from_baskets", earlier_counts)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [*((kind, "new") for kind in KINDS), ("refitted", "all"), ("next_item", "all")],
)
def test_without_learning_the_new_run_scores_as_the_earlier_one(
    parents, kind, rows, tmp_path, monkeypatch
):
    parent = parents(kind)
    if kind == "next_item":
        count_no_new_event(parent, monkeypatch)
    before = stamps(parent)
    config = child_config(parent, {"train.learning_rate": 1e-12, "train.init_rows": rows})
    metrics = train_and_evaluate(config, tmp_path, events=OLD + NEW)
    assert stamps(parent) == before
    assert metrics["parent"]["folder"] == str(parent) and metrics["resumed_from_step"] == 0
    old, new = (load_run(folder).score(OLD[:80]) for folder in (parent, tmp_path))
    if kind == "next_item":  # Its scores are small, so their logits tell more.
        old, new = (np.log(x / (1 - x)) for x in (old, new))
    np.testing.assert_allclose(new, old, atol=1e-5)
    assert np.ptp(old) > 1e-3


def test_codes_and_edges_stay_and_only_newer_rows_train(parents):
    parent = parents("bst")
    old = load_run(parent)._saved.coder.store
    dataset = load_dataset(child_config(parent), events=OLD + NEW)
    new, until = dataset.store, old.schema.splits["train"].end
    for field in ("item", "user", "category", "feature_1"):
        was, now = (
            dict(zip(*s.tables[field].to_pydict().values(), strict=True)) for s in (old, new)
        )
        assert {k: code for k, code in was.items() if code > 1}.items() < now.items()
        assert sorted(code for code in now.values() if code > 1) == [
            *range(2, new.table_rows(field))
        ]
    assert new.schema.fields["feature_0"] == old.schema.fields["feature_0"]
    rows = dataset.splits["train"].events
    assert len(rows) == 0.8 * (600 - 240) and (new.times[rows] > until).all()
    past = dataset.batcher.histories.history_for_rows(rows)
    assert (past.times[past.mask] <= until).any()
    everything = load_dataset(child_config(parent, {"train.init_rows": "all"}), events=OLD + NEW)
    assert len(everything.splits["train"]) == 240 + len(rows)


def test_an_update_goes_on_from_the_learning_state_that_the_refit_ended_with(parents):
    parent = parents("refitted")
    state = first_learning_state(child_config(parent))
    trees = {"current": state.current, "good": state.good}
    arrays = checkpoints.flatten_by_name(jax.tree.map(lambda x: x[0], trees))
    assert_trees_equal(arrays, checkpoints.load_arrays(parent / "learner"))
    learning = read_json(parent / "metrics.json")["learning"]
    assert (state.plan.rate_factor, state.plan.rate_was_chosen) == (learning["rate_factor"], True)
    assert state.current.network.moments.weight[0] > 0


def test_a_run_that_has_not_learned_in_rounds_gives_its_weights_alone(parents, tmp_path):
    parent = shutil.copytree(
        parents("bst"), tmp_path / "bst", ignore=shutil.ignore_patterns("checkpoints")
    )
    state = first_learning_state(child_config(parent))
    params = checkpoints.flatten_by_name(state.whole_params())
    assert_trees_equal(params, checkpoints.load_arrays(parent / "weights"))
    assert state.current.network.moments.weight[0] == 0 and not state.plan.rate_was_chosen


def test_a_damaged_learning_state_is_refused_by_name_and_can_be_repaired(parents, tmp_path):
    parent = shutil.copytree(parents("refitted"), tmp_path / "refitted")
    files = (path for path in parent.glob("learner/**/*") if path.is_file())
    damaged = max(files, key=lambda path: path.stat().st_size)
    damaged.write_bytes(b"")
    with pytest.raises(UserError, match=f"learner/.*{damaged.name}"):
        first_learning_state(child_config(parent))

    train_and_evaluate(load_config(*KINDS["refitted"]), parent, events=OLD)
    folders = (run / "learner" for run in (parent, parents("refitted")))
    assert_trees_equal(*map(checkpoints.load_arrays, folders))


def test_training_on_all_rows_starts_from_the_weights_with_a_fresh_optimizer(parents):
    config = child_config(parents("timeline"), {"train.init_rows": "all"})
    config, parent = inherit_from_parent(config)
    dataset = load_dataset(config, events=OLD + NEW)
    state = build_trainer(config, dataset, parent.warm_start).initial_state()
    moments = [weights.moments for weights in (state.network, *state.tables.values())]
    assert not any(array.any() for array in jax.tree.leaves((state.step, moments)))

    earlier = checkpoints.load_arrays(parent.folder / "weights")["tables-item"]
    items = np.asarray(state.tables["item"].value[0])
    np.testing.assert_array_equal(items[: len(earlier)], earlier)
    assert len(items) > len(earlier) and (items[len(earlier) :] == earlier[UNKNOWN]).all()


def test_an_update_needs_no_flag_and_keeps_those_that_differ_from_the_first_runs(tmp_path):
    first = load_config("log.py", TINY | {"train.num_epochs": 2, "train.learning_rate": 0.01})
    first.data.split.valid_start = str(START + 14400)
    first.data.split.test_start = str(START + 16200)
    train_and_evaluate(first, tmp_path / "0", events=OLD)
    bare = load_config("log.py", {"train.init_from": str(tmp_path / "0"), "train.refit": False})
    train_and_evaluate(bare, tmp_path / "1", events=NEW)
    stored = load_run(tmp_path / "1").config
    assert (stored.train.learning_rate, stored.train.batch_size) == (0.01, 32)
    assert stored.model == first.model

    for command in (first, bare):
        command.train.init_from = str(tmp_path / "1")
        second, parent = inherit_from_parent(command)
        assert (second.train.learning_rate, second.data.split.valid_start) == (0.01, "")
        assert not parent.warnings(second)

    first.train.num_epochs = 3
    first.train.learning_rate = 0.005
    second, parent = inherit_from_parent(first)
    (warning,) = parent.warnings(second)
    assert second.train.learning_rate == 0.005 and "train.num_epochs is 3, but" in warning
    first.train.init_rows = "all"
    assert not parent.warnings(inherit_from_parent(first)[0])


def test_an_id_is_not_called_unknown_if_the_update_learns_it(parents, tmp_path, caplog):
    events = [e | {"item_id": f"new{e['slot']}"} if n % 4 else e for n, e in enumerate(STEADY)]
    log = write_csv(tmp_path / "log.csv", events)
    config = child_config(parents("bst"), {"data.path": str(log)})
    assert unknown_share(load_dataset(config).store, "item", "valid") > 0.5
    caplog.clear()
    flags = as_flags({"data.path": log, "train.init_from": parents("bst")})
    output = run_command("bst_jax.main", "--config=configs/log.py", *flags, "--dry_run")
    train_and_evaluate(config, tmp_path / "run")
    assert "unknown to training" not in output + caplog.text
    assert unknown_share(load_run(tmp_path / "run")._saved.coder.store, "item", "valid") == 0


def test_an_update_that_is_stopped_goes_on_exactly(parents, tmp_path):
    config = child_config(parents("refitted"))
    with stopped_after_rounds(1):
        train_and_evaluate(config, tmp_path / "stopped", events=STEADY)
    faster = child_config(parents("refitted"), {"train.learning_rate": 0.1})
    with pytest.raises(UserError, match="a run with other settings"):
        train_and_evaluate(faster, tmp_path / "stopped", events=STEADY)

    folders = (tmp_path / "stopped", tmp_path / "whole")
    stopped, whole = (train_and_evaluate(config, folder, events=STEADY) for folder in folders)
    assert 0 < stopped["resumed_from_step"] < stopped["steps"]
    assert (stopped["test"], stopped["learning"]) == (whole["test"], whole["learning"])
    assert_trees_equal(*(checkpoints.load_arrays(folder / "learner") for folder in folders))


def test_an_update_that_is_extended_ends_as_if_that_had_been_asked_at_once(parents, tmp_path):
    def update(name, options):
        config = child_config(parents("refitted"), options | {"train.checkpoint_every_steps": 1})
        metrics = train_and_evaluate(config, tmp_path / name, events=STEADY)
        return metrics["test"], metrics["learning"], metrics["steps"]

    *_, steps = update("extended", {"train.max_steps": 3, "train.refit": False})
    expected = update("whole", {})
    assert steps == 3 and update("extended", {}) == expected
    for part in ("weights", "learner"):
        folders = (tmp_path / name / part for name in ("extended", "whole"))
        assert_trees_equal(*map(checkpoints.load_arrays, folders))


def test_an_update_learns_from_all_of_the_new_week(parents, tmp_path):
    week = [
        e | {"item_id": ("miss", "hit")[n % 2], "label": n % 2} if n % 3 else e
        for n, e in enumerate(NEW)
    ]
    train_and_evaluate(child_config(parents("refitted")), tmp_path, events=week)
    model = load_run(tmp_path)
    assert model.rank(["miss", "hit"], user="u1")["item_id"].to_pylist() == ["hit", "miss"]
    store = model._saved.coder.store
    assert len(store.train_rows) == 600 and [*store.schema.splits] == ["train"]


@pytest.mark.parametrize("kind", ["refitted", "next_item"])
def test_the_earlier_model_is_measured_on_the_same_rows(parents, kind, tmp_path):
    metrics = train_and_evaluate(child_config(parents(kind)), tmp_path, events=NEW)
    tested = pq.read_table(tmp_path / "predictions.parquet").select(["timestamp"]).to_pydict()
    rows = [e for e in NEW if e["timestamp"] in tested["timestamp"]]
    scores = load_run(parents(kind)).score(rows, history=OLD + NEW)
    earlier, labels = metrics["parent"]["test"], np.array([e["label"] for e in rows])
    assert earlier["rows"] == metrics["test"]["rows"] == len(rows)
    assert earlier["auc"] == pytest.approx(auc(labels, scores))
    assert "test, the earlier model" in (tmp_path / "report.html").read_text()
    if kind == "next_item":
        assert earlier["ranking"]["users"] == metrics["test"]["ranking"]["users"]
    else:
        assert earlier["calibration"] == pytest.approx(scores.mean() / labels.mean(), 1e-5)


@pytest.mark.parametrize("side_table", [False, True])
@pytest.mark.parametrize("overlap", [0, 100])
def test_a_log_of_new_events_alone_gives_what_the_whole_log_gives(tmp_path, side_table, overlap):
    def described(item):
        n = int(item[1:])
        columns = {"brand": f"b{n % 7}" if n % 4 else None, "cost": n * 1.5, "look": [n, n % 3, 1]}
        return {"item_id": item, "tags": "|".join("xyz"[: n % 4]) or None} | columns

    old = sorted(OLD + OLD[:9], key=lambda e: e["timestamp"])
    late = [e | {"timestamp": e["timestamp"] + 1} for e in OLD[:5]]
    new = late + [e for e in NEW if e["item_id"] not in ("i1", "i2") and e["user_id"] != "u1"]
    old, new = ([e | {"weight": 1 + e["slot"] % 3} for e in own] for own in (old, new))

    def tables(events):
        if side_table:
            return {"events": events, "items": [*map(described, {e["item_id"] for e in events})]}
        return {"events": [e | described(e["item_id"]) for e in events]}

    options = TINY | {
        "data.features.item": "brand,cost:numeric,tags:multi,look:vector",
        "data.features.context": "slot",
        "data.columns.weight": "weight",
        "train.refit": True,
    }
    train_and_evaluate(load_config("log.py", options), tmp_path, **tables(old))
    config = load_config("log.py", options | {"train.init_from": str(tmp_path)})
    whole, part = (
        load_dataset(config, **tables(own + new)) for own in (old, old[len(old) - overlap :])
    )
    assert len(whole.store.users) == len(old + new)
    assert sum(len(split) for split in part.splits.values()) == len(new)
    for name in whole.splits:
        assert_trees_equal(*([*own.batches(name)] for own in (part, whole)))
    for own in (whole, part):
        own.everything = own.batcher.targets(*[np.arange(len(old + new))] * 2, training=False)
    assert_trees_equal(part.everything, whole.everything)
    if side_table:  # The earlier run's table need not be given again.
        assert load_dataset(config, events=new).store.tables["items"].num_rows == 30


def test_one_new_day_with_one_date_is_split_by_user(parents):
    day = [e | {"timestamp": START + 10**5} for e in NEW]
    store = load_dataset(child_config(parents("refitted")), events=day).store
    users = [{*store.users[store.split_rows(name)]} for name in ("valid", "test")]
    assert all(users) and not users[0] & users[1]


def test_a_few_new_events_with_rare_clicks_can_be_split(parents):
    rare = sorted(NEW, key=lambda e: e["timestamp"])[:30]
    rare = [e | {"label": int(n % 8 == 0)} for n, e in enumerate(rare)]
    splits = load_dataset(child_config(parents("refitted")), events=rare).splits
    assert [len(split) for split in splits.values()] == [16, 8, 6]


@pytest.mark.parametrize("by", ["time", "user"])
def test_no_row_that_the_earlier_run_trained_on_is_held_out(parents, by):
    options = {"data.split.by": by, "data.split.last_events": 9, "data.split.test_fraction": 0.7}
    store = load_dataset(child_config(parents("refitted"), options), events=OLD + NEW).store
    assert store.times[store.split_numbers > 0].min() >= (START + 10**5) * 10**6


def changed(column, change, events=NEW):
    return [e | {column: change(e)} for e in events]


STEADY = changed("timestamp", lambda e: e["timestamp"] + 10**5, OLD)


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (changed("item_id", lambda e: e["item_id"].upper(), OLD + STEADY), "'i0' where .* 'I0'"),
        (OLD + changed("user_id", lambda e: "00" + e["user_id"], STEADY), "'user_id' are not the"),
        (changed("item_id", lambda e: "sku" + e["item_id"], STEADY), "'item_id' are not the"),
        ([e | {"user_id": e["item_id"], "item_id": e["user_id"]} for e in STEADY], "are swapped"),
        (changed("category", lambda e: f"c{int(e['item_id'][1:]) // 6}", STEADY), "'category' has"),
        (changed("slot", lambda e: "abc"[e["slot"]], STEADY), "'slot' has changed its meaning"),
        (changed("price", lambda e: 100 * e["price"], STEADY), "'price' .* or its unit"),
        (changed("item_id", lambda e: e["item_id"][e["slot"] > 0 :], STEADY), "'i1' where .* '1'"),
        (changed("label", lambda e: 1 - e["label"], OLD + STEADY), "other labels in 'label'"),
        (changed("timestamp", lambda e: e["timestamp"] + 7, OLD + STEADY), "items or times"),
    ],
)
def test_a_log_that_has_changed_its_meaning_is_refused(parents, events, cause):
    with pytest.raises(UserError, match=cause):
        load_dataset(child_config(parents("refitted")), events=events)


@pytest.mark.parametrize(
    "events",
    [
        changed("user_id", lambda e: e["user_id"] + "x" * (e["slot"] > 0), STEADY),
        changed("slot", lambda e: "a new campaign", STEADY),
        changed("price", lambda e: 2 * e["price"], OLD + STEADY),
        changed("label", lambda e: e["label"] | (e["price"] < 3), OLD + STEADY),
    ],
)
def test_ordinary_change_is_no_change_of_meaning(parents, events):
    assert len(load_dataset(child_config(parents("refitted")), events=events).splits["test"]) == 30


def test_new_users_who_have_the_numbers_of_known_items_are_no_swap(tmp_path):
    """As in MovieLens, users and items are numbered from 1, and each user rates in one sitting."""
    events = [
        {"user_id": 1 + n // 10, "item_id": 1 + n * 7 % 60, "timestamp": START + n, "label": n % 2}
        for n in range(600)
    ]
    train_and_evaluate(load_config("log.py", TINY), tmp_path, events=events[:500])
    update = load_config("log.py", TINY | {"train.init_from": str(tmp_path)})
    assert load_dataset(update, events=events[500:]).store.user_count == 60


def described(event, week=0):
    n = int(event["item_id"][1:])
    columns = {"cost": 1 + n, "kg": 1 + n * 7 % 30, "sale": int(n % 10 < (8 if week else 1))}
    campaign = f"{(event['timestamp'] - START) // 6000}-{event['slot']}"
    return event | columns | {"tags": f"t{n % 4}|s{n % 3}", "campaign": campaign}


def test_features_that_are_swapped_or_renamed_are_refused_and_a_sale_is_not(tmp_path):
    options = TINY | {
        "data.features.item": "cost:numeric,kg:numeric,sale,tags:multi",
        "data.features.context": "campaign",
    }
    untrained_run(load_config("log.py", options), tmp_path / "run", events=[*map(described, OLD)])
    update, week = {"train.init_from": str(tmp_path / "run")}, [described(e, 1) for e in STEADY]
    config, renamed = (
        load_config("log.py", update),
        changed("tags", lambda e: e["tags"].upper(), week),
    )
    assert len(load_dataset(config, events=week).store.users) == 600
    with pytest.raises(UserError, match="'cost' has changed its meaning"):
        load_dataset(config, events=[e | {"cost": e["kg"], "kg": e["cost"]} for e in week])
    with pytest.raises(UserError, match=r"list tags in data\.literal_values"):
        load_dataset(config, events=renamed)
    config = load_config("log.py", update | {"data.literal_values": "tags"})
    assert len(load_dataset(config, events=renamed).store.users) == 600


def test_late_events_and_a_stray_time_do_not_block_an_update(tmp_path):
    config = load_config("log.py", TINY | {"train.refit": True})
    train_and_evaluate(config, tmp_path, events=[*OLD, OLD[0] | {"timestamp": 2 * 10**9}])
    late = [e | {"timestamp": START + 16_201 + 59 * n} for n, e in enumerate(OLD[:30])]
    config.train.init_from = str(tmp_path)
    splits = load_dataset(config, events=late + STEADY).splits
    assert [len(split) for split in splits.values()] == [270, 30, 30]


def test_an_update_keeps_the_protocol_and_learns_what_the_earlier_run_held_out(tmp_path):
    newcomer = {"user_id": "u1", "item_id": "new", "category": "novel"}
    old = [*random_events(300, labels=False), newcomer | {"timestamp": START + 20_000}]
    week = changed(
        "timestamp", lambda e: e["timestamp"] + 10**5, [old[-1] | {"timestamp": START}, *old]
    )
    kept = {"data.start": START + 6000, "data.drop_repeats": True, "data.num_negatives": 3}
    untrained_run(load_config("log.py", TINY | kept), tmp_path / "run", events=old)
    config = load_config("log.py", {"train.init_from": str(tmp_path / "run")})
    for events in (week, 2 * (old + week)):
        dataset = load_dataset(config, events=events)
        store, items = dataset.store, dataset.store.tables["item"]["value"].to_pylist()
        assert (len(store.users), dataset.splits["train"].examples_per_event) == (201 + 302, 4)
        assert store.arrays["category"][store.items == items.index("new")].min() > 1


def test_an_update_of_a_run_that_was_trained_again_is_refused(tmp_path):
    config = load_config("log.py", TINY | {"train.init_from": str(tmp_path / "first")})
    train_and_evaluate(load_config("log.py", TINY), tmp_path / "first", events=OLD)
    metrics = train_and_evaluate(config, tmp_path / "update", events=NEW)
    assert train_and_evaluate(config, tmp_path / "update", events=NEW) == metrics
    shutil.rmtree(tmp_path / "first")
    train_and_evaluate(load_config("log.py", TINY | {"seed": 1}), tmp_path / "first", events=OLD)
    with pytest.raises(UserError, match=r"the earlier run, .* has changed since"):
        train_and_evaluate(config, tmp_path / "update", events=NEW)
    update = StoredRun(tmp_path / "update")
    with pytest.raises(UserError, match="has changed since"):  # A sweep asks this of its trials.
        is_extension(update, update.config)


def test_an_id_that_one_log_lacks_keeps_its_row_in_later_runs(parents, tmp_path):
    parent, without = parents("bst"), [e for e in NEW if e["item_id"] != "i3"]
    train_and_evaluate(child_config(parent), tmp_path / "bst", events=without)
    later = [e | {"timestamp": e["timestamp"] + 10**6} for e in OLD]
    store = load_dataset(child_config(tmp_path / "bst"), events=later).store
    first, second = (
        load_run(f)._saved.coder.vocabularies["item"].codes(["i3"])[0]
        for f in (parent, tmp_path / "bst")
    )
    third = store.item_codes[store.tables["item"]["value"].to_pylist().index("i3")]
    assert first == second == third > 1


def test_a_run_of_format_version_1_can_be_trained_on_from(stored, tmp_path):
    config = load_run(stored / "run_v1").config
    config.train.init_from, config.train.init_rows = str(stored / "run_v1"), "all"
    config.train.learning_rate = 1e-12
    metrics = train_and_evaluate(config, tmp_path)
    assert metrics["test"]["auc"] == pytest.approx(metrics["parent"]["test"]["auc"])
    before, after = (
        load_run(own).score(stored / "run_v1_test_rows.csv")
        for own in (stored / "run_v1", tmp_path)
    )
    np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "events", "cause"),
    [
        ({"model.item_dim": 6}, NEW, "model.item_dim: was 4, now 6"),
        ({"data.label.threshold": 1}, NEW, "data.label.threshold: was None"),
        ({"train.optimizer": "sgd"}, NEW, "train.optimizer: was 'adam'"),
        ({"data.columns.category": "slot"}, NEW, "category: was 'category', now 'slot'"),
        ({"data.columns.user": "item_id", "data.columns.item": "user_id"}, NEW, "user: was"),
        ({}, [{k: v for k, v in e.items() if k != "category"} for e in NEW], "differ in: category"),
        ({"data.history": "positive"}, NEW, "the array tables-action"),
        ({"data.end": START + 9000}, OLD, "only newer ones can be held out"),
    ],
)
def test_another_shape_is_refused_by_name(parents, tmp_path, overrides, events, cause):
    with pytest.raises(UserError, match=cause):
        train_and_evaluate(child_config(parents("bst"), overrides), tmp_path, events=events)


def test_the_earlier_run_is_no_workdir(parents):
    with pytest.raises(UserError, match="stays as it is"):
        train_and_evaluate(child_config(parents("bst")), parents("bst") / "next", events=NEW)


@pytest.mark.parametrize("max_history", [19, 21])
def test_a_large_table_of_positions_cannot_change_its_size(tmp_path, max_history):
    keys = TINY | {"model.position": "index", "data.max_history": 20, "train.large_table_rows": 8}
    train_and_evaluate(load_config("log.py", keys), tmp_path / "parent", events=OLD)
    keys |= {"data.max_history": max_history, "train.init_from": str(tmp_path / "parent")}
    with pytest.raises(UserError, match=r"shape \(23, \d+\).*Keep its data.max_history"):
        train_and_evaluate(load_config("log.py", keys), tmp_path / "update", events=OLD + NEW)
