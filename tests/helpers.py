"""Small logs, configs and commands for the tests."""

import csv
import os
import re
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import build_model, load_config, load_dataset, load_run
from bst_jax.core.files import read_json, write_json
from bst_jax.data.counting.affinities import Counts
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.store.prepare import prepare_tables
from bst_jax.data.store.writing import write_store
from bst_jax.families import family_of
from bst_jax.learning.learner import Learner
from bst_jax.runs import folder as run_folder
from bst_jax.runs.building import build_trainer
from bst_jax.runs.provenance import custom_code_record
from bst_jax.runs.stored import Stamp
from bst_jax.second_stage.fitting import initial_weights
from bst_jax.settings import DataSettings
from bst_jax.training import checkpoints
from bst_jax.training.signals import Interrupted

ROOT = Path(__file__).parent.parent
START = 1_700_000_000
TINY = {
    "data.max_history": 5,
    "model.mlp_dims": (8,),
    "model.num_heads": 2,
    "model.item_dim": 4,
    "model.category_dim": 4,
    "model.position_dim": 2,
    "model.action_dim": 2,
    "train.batch_size": 32,
    "train.num_epochs": 1,
    "train.refit": False,  # So a run's folder serves the weights that gave its predictions.
}
TIMELINE = {key: value for key, value in TINY.items() if key != "model.position_dim"} | {
    "model.name": "timeline",
    "model.hidden_dim": 8,
    "model.event_reach": 3,
    "train.batch_windows": 4,
}
NEXT_ITEM = {
    f"model.{key}_dim": 8 for key in ("hidden", "item", "category", "feature", "action", "era")
} | {
    "model.mlp_dims": (8,),
    "model.event_reach": 3,
    "model.dropout_rate": 0.0,
    "model.num_blocks": 1,
    "model.candidates": 0,
    "data.max_history": 5,
    "train.batch_size": 16,
    "train.batch_windows": 4,
    "train.num_epochs": 2,
    "train.refit": False,
}
TWO_STAGES = NEXT_ITEM | {"model.candidates": 100}
ADDITIONS = {
    "data.item_trends": True,
    "model.small_table_scale": 3.0,
    "model.summary_dim": 3,
    "model.match_scale": 2.0,
    "model.product_scale": 10.0,
}
TINY_SHOP = TINY | {"data.shop.users": 60, "data.shop.events_per_user": 15}
PLAIN = {f"data.features.{scope}": () for scope in ("user", "item", "context", "crosses")}
PLAIN_SHOP = TINY_SHOP | PLAIN


def shared_data(folder):
    path = ROOT.parent / "shared" / "data" / folder
    if not path.exists():
        pytest.skip(f"{folder} may not be redistributed, and is not beside this checkout")
    return path


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def random_events(rows=400, users=20, items=60, seed=0, labels=True):
    rng = np.random.default_rng(seed)
    events = []
    for time in START + 60 * rng.permutation(rows):
        item = rng.integers(items)
        event = {"user_id": f"u{rng.integers(users)}", "item_id": f"i{item}"}
        event |= {"category": f"c{item % 5}", "timestamp": int(time)}
        events.append(event | ({"label": int(rng.integers(2))} if labels else {}))
    return events


def purchases(users=40, items=30, visits=6, seed=0):
    """Baskets without labels. Each user favours three items, so there are repeats and new items."""
    rng, events = np.random.default_rng(seed), []
    for user in range(users):
        liked = rng.choice(items, 3)
        for day in rng.choice(100, visits, replace=False):
            for item in (*rng.choice(liked, 2), *rng.choice(items, rng.integers(3))):
                event = {"user_id": f"u{user}", "item_id": f"i{item}", "category": f"c{item % 5}"}
                events.append(event | {"timestamp": START + 86_400 * int(day) + user})
    return events


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], **{"lineterminator": "\n"} | dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def log_config(path, overrides=None):
    return load_config("configs/log.py", TINY | {"data.path": str(path)} | (overrides or {}))


def shop_config(overrides=None):
    return load_config("configs/base.py", TINY_SHOP | (overrides or {}))


def settings_of(config):
    return DataSettings.of(config.data)


def store_of(config):
    return prepare_tables(settings_of(config), {})


def batcher_of(config):
    return load_dataset(config).batcher


def trainer_of(config):
    return build_trainer(config, load_dataset(config))


def untrained_run(config, folder, **tables):
    """A finished run's folder with large random weights, which every input moves."""
    dataset, rng = load_dataset(config, **tables), np.random.default_rng(0)
    model = build_model(config, dataset)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0), dataset.batcher.sample())
    params = jax.tree.map(lambda s: rng.normal(0, 0.4, (1, *s.shape)).astype(np.float32), shapes)
    folder.mkdir()
    stamp = Stamp(
        dataset.store.schema.content, len(dataset.store.users), custom_code_record(config)
    )
    run_folder.claim(folder, config, stamp)
    write_store(dataset.store, folder / "store")
    stage, batcher = family_of(config).second_stage(), dataset.batcher
    if config.model.candidates:
        known = KnownBaskets(batcher.histories, "test")
        counts = Counts.from_baskets(known, batcher.store.table_rows("item"), by_clock=True)
        rank = initial_weights(0)
        drawn = jax.tree.map(lambda x: rng.normal(0, 0.05, x.shape).astype(x.dtype), rank.params)
        stage = replace(stage, counts=counts, weights=rank._replace(params=drawn))
    whole = jax.tree.map(lambda _: False, params)
    checkpoints.save(folder / "weights", params, whole, host_arrays=stage.arrays())
    write_json(folder / "metrics.json", {"batch_size": config.train.batch_size})


def whole_split(config, name):
    """(store, examples, batch) of all the split's rows."""
    return _whole_split(load_dataset(config), name)


def _whole_split(dataset, name):
    examples = dataset.splits[name].all()
    return dataset.store, examples, dataset.batcher.gather(examples)


def all_batches(config):
    """All that a model could learn from the log."""
    dataset = load_dataset(config)
    parts = [_whole_split(dataset, name)[1:] for name in dataset.splits]
    return [(examples.labels, batch) for examples, batch in parts]


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_trees_close(actual, expected, atol=1e-5):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, 1e-4, atol), actual, expected)


def assert_delivers_what_it_learned(update, refit):
    """An update's model has learned the held-out rows if and only if it was refitted."""
    metrics = read_json(update / "metrics.json")
    assert ("refit" in metrics) == ("replay" in metrics["test"]) == refit
    assert metrics["learning"]["steps"] >= metrics["steps"] + refit > refit
    run = load_run(update)._saved
    assert ([*run.coder.store.schema.splits] == ["train"]) == refit
    assert run.learner.is_intact()


@contextmanager
def stopped_after_rounds(rounds):
    """The block's run gets a SIGTERM once it has learned for this many rounds, and must stop."""
    learn = Learner.learn

    def learn_and_signal(learner, period):
        learn(learner, period)
        if learner.tally.rounds == rounds:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Learner, "learn", learn_and_signal)
        yield


def scores_in(workdir):
    return pq.read_table(workdir / "predictions.parquet")["score"].to_numpy()


def as_flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def ready_made_folder(folder):
    """Writes train.csv and test.csv in BARS's layout, and returns their rows. 0 is a real id."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(250):
        item, *past = rng.integers(0, 90, rng.integers(1, 7))
        row = {"label": rng.integers(2), "user_id": rng.integers(30), "item_id": item}
        row |= {"cate_id": item % 4, "item_history": "^".join(map(str, past))}
        rows.append(row | {"cate_history": "^".join(str(i % 4) for i in past)})
    write_csv(folder / "train.csv", rows[:200])
    write_csv(folder / "test.csv", rows[200:])
    return rows


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def impressions(requests=240, users=12, seed=0, noise=False):
    """A shop's two logs. Items come and go, and a user mostly clicks the one they last viewed."""
    rng, shown, viewed = np.random.default_rng(seed), [], []
    for request in range(requests):
        user, time = f"u{rng.integers(users)}", START + 50 * request
        items = request // 6 + rng.choice(12, rng.integers(2, 8), replace=False)
        liked, other = rng.choice(items, 2)
        action = ("view", "zoom")[request % 2]
        view = {"user_id": user, "item_id": f"i{liked}", "timestamp": time - 5, "action": action}
        viewed += [view, view | {"item_id": f"i{other}", "timestamp": time}][: 1 + request % 2]
        clicked = other if noise or rng.random() < 0.2 else liked
        shown += [
            {"request_id": f"r{request}", "user_id": user, "item_id": f"i{item}"}
            | {"category": f"c{item % 3}", "timestamp": time, "label": int(item == clicked)}
            | {"position": place, "device": ("phone", "desk")[request % 2]}
            for place, item in enumerate(items)
        ]
    return shown, viewed
