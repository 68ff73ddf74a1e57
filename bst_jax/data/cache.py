"""The cache holds folders that take long to build, such as event stores.

A folder is named by a digest of everything that shaped it. It is built once, even if several
processes ask for it at the same time, and it is never used while half-built or damaged.
"""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from bst_jax.core.files import (
    acquire_lock,
    atomic,
    digest,
    file_digest,
    first_damaged,
    write_digests,
)

logger = logging.getLogger(__name__)


def cache_root(cache_dir: str) -> Path:
    """Returns `cache_dir` if it is set, else $BST_JAX_CACHE, else a folder in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bst_jax"
    return Path(cache_dir or os.environ.get("BST_JAX_CACHE") or default).expanduser().absolute()


def cached_folder(parent: Path, key: object, build: Callable[[Path], None]) -> Path:
    """Returns the folder under `parent` that belongs to `key`, and builds it if that is needed.

    The source of the package `data` is part of the key, so editing it never serves a stale folder.
    """
    source_digests = [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return folder_built_once(parent / digest([key, source_digests]), build)


def folder_built_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Returns the folder, after building it if it is missing or damaged.

    `build` is given an empty folder to fill, which takes the name `folder` once it is complete.
    """
    if not first_damaged(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with acquire_lock(folder.with_suffix(".lock"), "data.cache_dir"):
        # Another process may have built the folder while this one waited for the lock.
        damaged = first_damaged(folder)
        if not damaged:
            return folder
        with atomic(folder, folder.with_suffix(".partial")) as partial:
            if folder.is_dir():
                logger.warning("The cache's %s is missing or damaged. Rebuilding it.", damaged)
            partial.mkdir()
            build(partial)
            write_digests(partial)
            shutil.rmtree(folder, ignore_errors=True)
    return folder
