"""This module keeps files sound when a process is killed, a disk fills up or a copy goes wrong.

It has atomic writes, locks, and digests. A digest is a SHA-256 hash that tells whether a file or a
value has changed. A folder records the digests of all its files in DIGESTS.
"""

import errno
import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from bst_jax.core.errors import UserError
from bst_jax.core.threads import prefetch

DIGESTS = "digests.json"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds this path to any `OSError` in the block that names no file, as when the disk is full."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from None


@contextmanager
def atomic(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, and renames it to `path` after the block.

    So a reader never sees half of it. If the block fails, the temporary path is removed.

    Args:
        path: The final path.
        partial: The temporary path, in place of a random one. A caller that holds a lock can name
            it, so that what a killed writer left there is cleared.
    """
    partial = partial or path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(path):
            yield partial
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Writes a JSON file atomically."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, remedy: str = "Copy it again.") -> Any:
    """Returns a JSON file's value. If it is missing or damaged, the error ends with `remedy`."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        raise damaged_file_error(path, remedy) from None


def damaged_file_error(path: Path, remedy: str) -> UserError:
    """Returns the error to raise for a file that is damaged or missing."""
    problem = "damaged" if path.exists() else "missing"
    return UserError(f"{path} is {problem}. {remedy}")


def digest(value: object) -> str:
    """Returns a short digest of a JSON value. The order of a dict's keys does not matter."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    """Returns the digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_digests(folder: Path) -> None:
    """Records the digests of a folder's files as they are, in place of any earlier record."""
    write_json(folder / DIGESTS, _compute_digests(folder))


def folder_digests(folder: Path) -> dict[str, str]:
    """Returns a folder's recorded digests by relative path, or computes them if it has none."""
    if (folder / DIGESTS).exists():
        return read_json(folder / DIGESTS)
    return _compute_digests(folder)


def _compute_digests(folder: Path) -> dict[str, str]:
    """Reads all files below a folder but its DIGESTS, in threads, and returns their digests."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path != folder / DIGESTS]
    paths.sort()
    return {
        path.relative_to(folder).as_posix(): future.result()
        for path, future in zip(paths, prefetch(file_digest, paths), strict=True)
    }


def first_damaged(folder: Path) -> Path | None:
    """Returns the first file that has gone or changed since `write_digests`, or None."""
    try:
        digests = read_json(folder / DIGESTS)
    except UserError:
        return folder / DIGESTS
    for name, recorded_digest in digests.items():
        path = folder / name
        if not path.is_file() or file_digest(path) != recorded_digest:
            return path
    return None


def acquire_lock(lock: Path, setting: str, blocking: bool = True) -> AbstractContextManager:
    """Takes a file lock, and returns a context manager that releases it.

    The system also releases it if this process dies.

    Args:
        lock: The lock's file.
        setting: The flag or key that says where the file lies, for an error's message.
        blocking: Whether to wait for a lock that is held, or else to raise `filelock.Timeout`.
    """
    try:
        return FileLock(lock, fallback_to_soft=False, thread_local=False).acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise UserError(
            f"The file system of {lock.parent} has no flock, so a killed job would leave it "
            f"locked. Give a {setting} on another one, such as a local disk."
        ) from None
