"""The cache of compiled programs on several hosts, and the time that compiling takes."""

import time

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from bst_jax import load_run
from bst_jax.settings import TrainSettings
from bst_jax.training import compilation
from bst_jax.training.loop import Loop
from bst_jax.training.step import TrainingStep
from tests.helpers import PLAIN, PLAIN_SHOP, shop_config, trainer_of, untrained_run


@pytest.fixture
def restored_cache():
    names = ("jax_compilation_cache_dir", "jax_enable_compilation_cache")
    before = {name: jax.config.values[name] for name in names}
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def finds_a_program_in_the_cache():
    events = []

    def note(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    jax.jit(lambda x: x + 1)(np.float32(1))
    jax.monitoring.unregister_event_listener(note)
    return "/jax/compilation_cache/cache_hits" in events


def test_a_folder_that_cannot_be_written_is_not_used(tmp_path, restored_cache):
    before = jax.config.values["jax_compilation_cache_dir"]
    (tmp_path / "file").touch()
    compilation.cache_compilations(tmp_path / "file" / "compiled")
    assert jax.config.values["jax_compilation_cache_dir"] == before


def test_a_loaded_run_does_not_choose_the_cache(tmp_path, monkeypatch, restored_cache):
    """Its folder may come from anyone, and a cache holds code."""
    folder = tmp_path / "run"
    untrained_run(shop_config(PLAIN_SHOP | {"data.cache_dir": str(tmp_path / "theirs")}), folder)
    (tmp_path / "mine").mkdir()
    monkeypatch.setenv("BST_JAX_CACHE", str(tmp_path / "mine"))
    load_run(folder).rank([1, 2], user=1)
    assert any((tmp_path / "mine" / "compiled").iterdir())
    assert not (tmp_path / "theirs" / "compiled").exists()


@pytest.mark.parametrize("set_by_user", [False, True])
def test_on_several_hosts_no_host_skips_compiling(
    tmp_path, monkeypatch, restored_cache, set_by_user
):
    if set_by_user:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / "users"))
        compilation_cache.reset_cache()
    compilation.cache_compilations(tmp_path / "compiled")
    assert not finds_a_program_in_the_cache()
    assert finds_a_program_in_the_cache()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    compilation.cache_compilations(tmp_path / "compiled")
    assert not finds_a_program_in_the_cache()


def test_the_timer_counts_nested_tracing_once_and_nothing_else():
    @jax.jit
    def inner(x):
        time.sleep(0.3)
        return x

    outer = jax.jit(lambda x: inner(x) + 1)
    started = time.time()
    with compilation.CompileTimer() as first:
        outer(np.float32(1))
    assert 0.3 <= first.seconds <= time.time() - started
    with compilation.CompileTimer() as second:
        outer(np.float32(2))
    assert second.seconds == 0


def test_the_timer_leaves_out_what_was_compiled_before_its_block():
    with compilation.CompileTimer() as timer:
        now = time.time()
        event = "/jax/core/compile/backend_compile_duration"
        jax.monitoring.record_event_time_span(event, now - 3600, now)
    assert 0 <= timer.seconds < 3600 / 2


def test_compiling_is_no_time_of_the_training_steps(tmp_path, monkeypatch):
    """Each compilation of the step moves the clocks by an hour, and the steps take seconds."""
    config = shop_config(PLAIN | {"model.name": "wdl", "train.steps_per_dispatch": 4})
    compilations = []
    train_many = TrainingStep.train_many

    def slow_to_compile(*arguments):
        compilations.append(1)
        return train_many(*arguments)

    def trained_until(step):
        monkeypatch.setattr(compilation, "_open_caches", [])
        config.train.max_steps = step
        loop = Loop(trainer_of(config), TrainSettings.of(config.train), tmp_path)
        loop.run()
        return loop.progress

    for name in ("time", "perf_counter"):
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock: clock() + 3600 * len(compilations))
    monkeypatch.setattr(TrainingStep, "train_many", slow_to_compile)
    trained_until(4)
    progress = trained_until(6)
    assert len(compilations) == 2 and progress.train_seconds > 7200
    assert 0 < progress.train_seconds - progress.starting_seconds < 3600
