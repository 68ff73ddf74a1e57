"""Folders that are built once, named by what shaped them, and never seen half-built."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from bst_jax.files import atomic, file_digest


def cache_root(cache_dir: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bst_jax"
    return Path(cache_dir or os.environ.get("BST_JAX_CACHE") or default).expanduser().absolute()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def cached_folder(parent: Path, key: object, build: Callable[[Path], None]) -> Path:
    # The code is part of the key, so that editing it never serves a stale folder.
    code = [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return folder_built_once(parent / digest([key, code]), build)


def folder_built_once(folder: Path, build: Callable[[Path], None]) -> Path:
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            with atomic(folder, folder.with_suffix(".partial")) as partial:
                partial.mkdir()
                build(partial)
    return folder
