"""Batches that are gathered ahead and sent in few bytes, against the stream's own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import orbax.checkpoint.experimental.v1 as ocp
import pytest

from bst_jax import load_config, load_dataset, train_and_evaluate
from bst_jax.core import threads
from bst_jax.runs.building import build_trainer
from bst_jax.training import feed
from bst_jax.training.checkpoints import newest_first
from tests.helpers import (
    NEXT_ITEM,
    PLAIN,
    TIMELINE,
    TINY,
    assert_trees_equal,
    purchases,
    shop_config,
)


@pytest.mark.parametrize(
    ("recipe", "sizes"), [("", TINY), ("timeline", TIMELINE), ("next_item", NEXT_ITEM)]
)
@pytest.mark.parametrize("rows_per_call", [64, 10**6])
def test_a_device_rebuilds_the_streams_batches(recipe, sizes, rows_per_call):
    config = load_config(f"log.py:{recipe}", sizes)
    dataset = load_dataset(config, events=purchases(items=900))
    stream, end = dataset.stream, dataset.stream.steps_per_epoch
    stream.rows_per_call = rows_per_call
    trainer = build_trainer(config, dataset)
    dispatches = [range(end - 7, end - 2), range(end - 2, end), range(end, end + 1)]
    fed, tables = feed.Feed(trainer.gatherer, lambda _: dispatches), trainer.model.tables
    for steps in dispatches:
        (count, arrays), _ = fed.next(steps.start, lambda: True)
        assert count == len(steps) and arrays[0].target["item"].shape[:2] == (1, 16)
        assert [arrays[0].history[field].itemsize for field in ("item", "category")] == [2, 1]
        for place, step in enumerate(steps):
            batch, supervision = jax.tree.map(lambda x, at=place: x[0, at], arrays)
            plain, expected = stream.batches(step, 1)
            assert_trees_equal(feed.expand(batch), tables.select_fields(plain))
            assert_trees_equal(supervision, expected)


def test_calls_run_ahead_and_come_back_in_order(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)
    second_done, asked = threading.Event(), []

    def call(number):
        assert number or second_done.wait(60)
        second_done.set()
        return 10 // (3 - number)

    futures = threads.prefetch(call, (asked.append(n) or n for n in range(99)))
    assert [next(futures).result() for _ in range(3)] == [3, 5, 10]
    assert asked == [0, 1, 2, 3, 4]
    with pytest.raises(ZeroDivisionError):
        next(futures).result()


def test_each_object_works_out_its_property_once_and_beside_the_others():
    both, calls = threading.Barrier(2, timeout=60), []

    class Slow:
        @threads.locked_cached_property
        def value(self):
            calls.append(both.wait())
            return id(self)

    objects = [Slow(), Slow()] * 3
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(lambda own: own.value, objects)] == [*map(id, objects)]
    assert len(calls) == 2


@pytest.mark.parametrize("idle", [True, False])
def test_only_idle_devices_count_as_waiting(idle):
    asked = threading.Event()

    def gather(steps):
        asked.wait(60)
        time.sleep(0.5)
        return steps

    gatherer = SimpleNamespace(inputs=gather, groups=lambda dispatches: [dispatches])
    inputs, waited = feed.Feed(gatherer, lambda step: [range(step, 3)]).next(
        0, lambda: asked.set() or idle
    )
    assert inputs == range(3) and (waited > 0.25) == idle


def test_a_run_reports_the_wait_for_a_slow_host(tmp_path, monkeypatch):
    inputs_of = feed.Feed.next
    monkeypatch.setattr(feed.Feed, "next", lambda *arguments: (inputs_of(*arguments)[0], 0.25))
    metrics = train_and_evaluate(shop_config(PLAIN | {"train.steps_per_dispatch": 100}), tmp_path)
    notes = ocp.metadata(newest_first(tmp_path / "checkpoints")[0]).custom_metadata
    assert 0 < notes["starting_seconds"] < metrics["train_seconds"]
    stepping = metrics["train_seconds"] - notes["starting_seconds"]
    assert metrics["waiting_share"] == pytest.approx(2 * 0.25 / stepping)
    assert (
        f"{metrics['waiting_share']:.1%} of the training" in (tmp_path / "report.html").read_text()
    )
