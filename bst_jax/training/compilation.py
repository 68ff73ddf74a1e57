"""This module saves compilation time, and measures it.

JAX's persistent cache keeps compiled programs on disk, between processes. Within one process,
`build_or_reuse` also keeps the traced steps, so that several runs of one model, as in a sweep, do
not trace it again.
"""

import atexit
import gc
import itertools
import math
import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

T = TypeVar("T")

# All compiled programs are dropped each time `build_or_reuse` has built this many results.
BUILDS_BETWEEN_CLEARS = 16
_cache_folders_set_here: set[str] = set()  # Any other folder in JAX's config is the user's.
_open_caches: list[dict[Hashable, Any]] = []  # one for each `reusing_steps` block, outermost first
_build_counter = itertools.count(1)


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
    current_folder = jax.config.values["jax_compilation_cache_dir"]
    is_set_by_user = current_folder is not None and current_folder not in _cache_folders_set_here
    if is_set_by_user or current_folder == str(folder) or not _is_writable(folder):
        return
    _cache_folders_set_here.add(str(folder))
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX looks for a cache once, at its first compilation.


def _is_writable(folder: Path) -> bool:
    """Returns whether files can be written there. A server's home folder is often read-only."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def speed_up_tracing() -> None:
    """Tunes the whole process for JAX's tracing, so only commands and their workers call it."""
    # Tracing makes millions of short-lived objects. Each collection would otherwise visit all the
    # objects of the imported modules again.
    gc.freeze()
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # JAX would record a whole stack with each operation, which only profilers read.
    jax.config.update("jax_include_full_tracebacks_in_locations", False)


class CompileTimer:
    """This context manager measures how long JAX traces and compiles one program in its block."""

    def __init__(self) -> None:
        self.seconds = 0.0  # It stays 0 if nothing is compiled.
        self._first_start_time = math.inf
        self._entering_time = 0.0

    def __enter__(self) -> Self:
        self._entering_time = time.time()
        jax.monitoring.register_event_time_span_listener(self._record_span)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._record_span)

    def _record_span(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        # The spans of inner functions lie within those of outer ones, so they cannot be summed.
        if event.startswith("/jax/core/compile/"):
            # Another thread's compilation may end in the block, but have begun long before it.
            start_time = max(start_time, self._entering_time)
            self._first_start_time = min(self._first_start_time, start_time)
            self.seconds = end_time - self._first_start_time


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


def build_or_reuse(key: Hashable, make: Callable[[], T], may_clear: bool = True) -> T:
    """Returns `make()`, or within a `reusing_steps` block its earlier result for the same key.

    Args:
        key: It must hold everything that the result depends on.
        make: It builds the jitted functions.
        may_clear: Whether this call may drop all compiled programs, as is done now and then.
            Serving passes False, since other loaded models would have to compile again.
    """
    cache = _open_caches[0] if _open_caches else {}
    if key not in cache:
        if may_clear and next(_build_counter) % BUILDS_BETWEEN_CLEARS == 0:
            # JAX keeps every program loaded, in hundreds of memory maps, and Linux allows 65,530.
            cache.clear()
            jax.clear_caches()
        cache[key] = make()
    return cache[key]
