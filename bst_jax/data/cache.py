"""Folders that are built once, named by what shaped them, and never used half-built or damaged."""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from bst_jax.core.files import acquired, atomic, digest, file_digest, first_damaged, write_digests

logger = logging.getLogger(__name__)


def cache_root(cache_dir: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bst_jax"
    return Path(cache_dir or os.environ.get("BST_JAX_CACHE") or default).expanduser().absolute()


def cached_folder(parent: Path, key: object, build: Callable[[Path], None]) -> Path:
    # The code is part of the key, so that editing it never serves a stale folder.
    code = [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return folder_built_once(parent / digest([key, code]), build)


def folder_built_once(folder: Path, build: Callable[[Path], None]) -> Path:
    if not first_damaged(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with acquired(folder.with_suffix(".lock"), "data.cache_dir"):
        if damaged := first_damaged(folder):
            with atomic(folder, folder.with_suffix(".partial")) as partial:
                if folder.is_dir():
                    logger.warning("The cache's %s is missing or damaged. Rebuilding it.", damaged)
                partial.mkdir()
                build(partial)
                write_digests(partial)
                shutil.rmtree(folder, ignore_errors=True)
    return folder
