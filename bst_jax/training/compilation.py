"""Timing compilation, and reusing its results: on disk, and in memory between a sweep's trials."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

T = TypeVar("T")
KEPT_IN_MEMORY = 16
_chosen_here: set[str] = set()
_open_caches: list[dict[Hashable, Any]] = []
_made = itertools.count(1)


def cache_compilations(folder: Path) -> None:
    """Turns on JAX's persistent cache in this folder, unless the user has set up their own.

    A run of several processes uses no persistent cache at all. XLA divides the tuning of a GPU's
    kernels among the processes, so if only some of them found a program in a cache, the others
    would wait for them forever. Only the first process writes to a cache, and nothing ensures that
    the others see the same files.
    """
    if jax.process_count() > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return
    current = jax.config.values["jax_compilation_cache_dir"]
    if current != str(folder) and (current is None or current in _chosen_here):
        _chosen_here.add(str(folder))
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX looks for a cache once, at its first compilation.


class CompileTimer:
    """Measures the time that JAX spends on tracing and compiling one program in its block."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._first_start = math.inf

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        # The spans of inner functions lie within those of outer ones, so they cannot be summed.
        if event.startswith("/jax/core/compile/"):
            self._first_start = min(self._first_start, start_time)
            self.seconds = end_time - self._first_start


@contextmanager
def reusing_steps() -> Iterator[None]:
    """Lets the runs in this block share their compiled steps.

    Outside such a block every run traces its model again, so a notebook's edits take effect.
    """
    _open_caches.append({})
    try:
        yield
    finally:
        _open_caches.pop()


def reused(key: Hashable, make: Callable[[], T], may_clear: bool = True) -> T:
    """Serving passes `may_clear=False`, since other loaded models would have to compile again."""
    cache = _open_caches[0] if _open_caches else {}
    if key not in cache:
        if may_clear and next(_made) % KEPT_IN_MEMORY == 0:
            # JAX keeps every program loaded, in hundreds of memory maps, and Linux allows 65,530.
            cache.clear()
            jax.clear_caches()
        cache[key] = make()
    return cache[key]
