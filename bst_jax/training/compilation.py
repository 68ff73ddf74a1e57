"""Keeping compiled steps on disk, so that a second run starts in seconds."""

from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_chosen_here: set[str] = set()


def cache_compilations(folder: Path) -> None:
    """Leaves alone a cache that the user has set up."""
    current = jax.config.values["jax_compilation_cache_dir"]
    if current != str(folder) and (current is None or current in _chosen_here):
        _chosen_here.add(str(folder))
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX looks for a cache once, at its first compilation.
