"""The check of a prepared log finds each fault, and the key that it names mends it."""

import re
from datetime import UTC, datetime

import numpy as np
import pytest

from bst_jax import UserError, load_dataset
from bst_jax.reports.data_summary import data_summary
from bst_jax.reports.log_checks import log_warnings
from tests.helpers import log_config, random_events, write_csv

EVENTS = random_events(600, users=40)
READY_MADE = {"data.columns.item_history": "past", "model.position": "index"}


def found_in(path, overrides=None):
    config = log_config(path, overrides)
    return "\n".join(log_warnings(load_dataset(config)))


def changed(**columns):
    return [e | {k: make(i, e) for k, make in columns.items()} for i, e in enumerate(EVENTS)]


# The rows, their config, what is said, and a change of config that mends it.
FAULTS = {
    "label under another name": (
        [{k.replace("label", "engaged"): v for k, v in e.items()} for e in EVENTS],
        {},
        "If 'engaged' is its label, set data.columns.label",
        {"data.columns.label": "engaged"},
    ),
    "repeated rows": (
        EVENTS + EVENTS[::2],
        {"data.split.by": "user"},
        "33.4% of the rows repeat another's.*data.drop_repeats",
        {"data.drop_repeats": True},
    ),
    "one user for all guests": (
        changed(user_id=lambda i, e: "walk-in" if i % 2 else e["user_id"]),
        {},
        "The user 'walk-in' has [45].% .*user_id=walk-in in data.missing_values",
        {"data.missing_values": ("user_id=walk-in",), "data.max_bad_fraction": 0.6},
    ),
    "a user for each row": (
        changed(visit=lambda i, _: i),
        {"data.columns.user": "visit"},
        "100% of the training rows have an empty history.*data.columns.user",
        {"data.columns.user": "user_id"},
    ),
    "an item for each row": (
        changed(impression=lambda i, _: i),
        {"data.columns.item": "impression"},
        "100% of the validation rows have an item that is unknown.*data.columns.item",
        {"data.columns.item": "item_id"},
    ),
    "times in 1970": (
        changed(timestamp=lambda i, _: 90_000_000 + i),
        {},
        "run from 1972.*data.time_format",
        {"data.time_format": "s"},
    ),
    "times far in the future, too many to be dropped as strays": (
        changed(timestamp=lambda i, e: e["timestamp"] if i >= 10 else 9 * 10**9),
        {},
        "to 2255.*data.end",
        {"data.end": "2030-01-01"},
    ),
    "a feature that training never saw": (
        changed(day=lambda _, e: f"d{e['timestamp'] // 600}"),
        {"data.features.context": "day"},
        "'day' is missing, or unknown to training, in",
        {"data.features.context": ""},
    ),
    "histories with another separator": (
        changed(past=lambda i, _: f"i{i % 60};i{i % 7}"),
        READY_MADE,
        "no training row's item.*data.features.list_separator",
        {"data.features.list_separator": ";"},
    ),
    "histories that are padded with 0": (
        changed(past=lambda i, _: f"[i{i % 60}, i{i % 7}, i{i % 11}, 0]"),
        READY_MADE,
        "list past=0 in data.missing_values",
        {"data.missing_values": ("past=0",)},
    ),
    "categories between commas": (
        changed(category=lambda i, _: f"c{i % 5}, c{i % 7}"),
        {},
        "seems to hold lists.*data.features.list_separator=','",
        {"data.features.list_separator": ","},
    ),
    "histories that end in a clicked target": (
        changed(
            past=lambda i, e: f"i{i % 60}|{e['item_id'] if e['label'] else 'i1'}",
            earlier=lambda i, _: f"i{i % 60}",
        ),
        READY_MADE,
        "Whether the history ends in the target",
        {"data.columns.item_history": "earlier"},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_said_and_its_remedy_works(tmp_path, name):
    rows, options, said, remedy = FAULTS[name]
    path = write_csv(tmp_path / "log.csv", rows)
    assert re.search(said, found_in(path, options))
    assert found_in(path, options | remedy) == ""


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda i, n: f"{n}" if i % 2 else f"000{n}", "without their leading zeros"),
        (lambda _, n: f"1.{n}E+17", "rounded long ids"),
        (lambda _, n: int(float(9_100_000_000_000_001 + 3 * n)), "rounded long ids"),
        (lambda _, n: int(np.float32(20_000_001 + 3 * n)), "rounded long ids"),
    ],
)
def test_ids_that_a_tool_has_damaged_are_noticed(tmp_path, damage, said):
    rows = changed(user_id=lambda i, e: damage(i, int(e["user_id"][1:]) + 1))
    assert said in found_in(write_csv(tmp_path / "log.csv", rows))


@pytest.mark.parametrize("first", [20_000_001, 9_100_000_000_000_001])
def test_long_ids_that_are_whole_are_not_doubted(tmp_path, first):
    rows = changed(user_id=lambda _, e: first + int(e["user_id"][1:]))
    assert found_in(write_csv(tmp_path / "log.csv", rows)) == ""


def test_hours_written_as_numbers_get_a_pattern_that_works(tmp_path):
    hours = [1_698_000_000 // 3600 * 3600 + 3600 * i for i in range(len(EVENTS))]
    rows = changed(timestamp=lambda i, _: f"{datetime.fromtimestamp(hours[i], UTC):%y%m%d%H}")
    path = write_csv(tmp_path / "log.csv", rows)
    with pytest.raises(UserError, match=r"data.time_format to '%y%m%d%H'"):
        load_dataset(log_config(path))
    store = load_dataset(log_config(path, {"data.time_format": "%y%m%d%H"})).store
    assert sorted(store.times // 10**6) == hours


def test_the_summary_gives_the_histories_that_the_model_sees(tmp_path):
    config = log_config(write_csv(tmp_path / "log.csv", EVENTS))
    dataset = load_dataset(config)
    lengths = dataset.batcher.gather(dataset.splits["train"].all()).mask.sum(1)
    training = data_summary(dataset)["Histories"][0]
    assert f"{(lengths == 0).mean():.1%}" in training.values()
