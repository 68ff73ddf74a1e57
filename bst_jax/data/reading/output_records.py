"""Hidden records tell the outputs of our commands from the user's data.

`predict`, `recommend` and `similar` write a *record* beside each output: `.top.csv.bst_jax` holds
the digest of each output that was written as `top.csv`. `export` puts a marker into its folder. Two
rules rest on these:

- A command replaces only a file that matches its record (see `serving/destination.py`).
- A folder or a glob that is read as a table leaves outputs out (see `sources.py`). That includes
  an output that was renamed, copied or compressed within its folder.

A file is thus either an output, which may be replaced, or data, which a run may train on. It is
never both: training on an output by its own path removes the record.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from bst_jax.core import files
from bst_jax.core.errors import UserError

_RECORD_SUFFIX = ".bst_jax"
_EXPORT_MARKER = ".bst_jax_export"


@contextmanager
def writing_output(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. If the block succeeds, it becomes the output `path`.

    The record gains the new digest before the file is swapped, and keeps the earlier ones. So a
    kill at any moment leaves a file that matches it, and an earlier output stays known by its
    content.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    record = _record_beside(path)
    with files.atomic(path) as partial:
        yield partial
        new_digest = files.file_digest(partial)
        digests = _read_record(record)
        if new_digest not in digests:
            _write_record(record, [*digests, new_digest])


def mark_export(folder: Path) -> None:
    """Marks a folder as an export, so that its tables are never read as parts of a log."""
    (folder / _EXPORT_MARKER).touch()


def is_unchanged_output(path: Path) -> bool:
    """Returns whether a command wrote this file, and nothing has changed it since."""
    file = path.resolve()
    if not file.is_file():
        return False
    digests = _read_record(_record_beside(file))
    return bool(digests) and files.file_digest(file) in digests


def outputs_among(paths: list[Path]) -> set[Path]:
    """Returns those of a table's files that are not data, since one of our commands wrote them."""
    outputs = {path for path in paths if belongs_to_output(path)}

    # A renamed, copied or compressed output has no record under its name, so its content decides.
    folders = {path.parent for path in paths}
    digests_by_folder = {folder: _digests_recorded_in(folder) for folder in folders}
    for path in set(paths) - outputs:
        digests = digests_by_folder[path.parent]
        if digests and _unpacked_digest(path) in digests:
            outputs.add(path)
    return outputs


def _digests_recorded_in(folder: Path) -> set[str]:
    records = folder.glob(f".*{_RECORD_SUFFIX}")
    return {digest for record in records for digest in _read_record(record)}


def _unpacked_digest(path: Path) -> str | None:
    """Returns the digest of a file's bytes, unpacked if its name ends as a compressed file's."""
    try:
        with pa.input_stream(path) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:  # The reader reports a damaged file, if it is one of the table's parts.
        return None


def belongs_to_output(path: Path) -> bool:
    """Returns whether a file is an output, a part of an export, a record, or half written.

    Raises:
        UserError: The file has a record but has changed. It may be an edited output, or data under
            the name of a deleted one, and either guess could spoil a log.
    """
    if path.name.startswith(".") and path.name.endswith((_RECORD_SUFFIX, ".partial")):
        return True
    file = path.resolve()
    if (file.parent / _EXPORT_MARKER).exists():
        return True
    record = _record_beside(file)
    if not os.path.lexists(record):  # Unlike Path.exists, it allows a name that is too long.
        return False
    if not is_unchanged_output(file):
        raise UserError(
            f"{path} was an output of predict, recommend or similar, and has changed since. If it "
            f"is data, delete its record {record}. Otherwise move it out of the folder."
        )
    return True


def adopt_as_data(path: Path) -> None:
    """Removes a file's record, if it has one, so that no command replaces the file any more."""
    # Whoever cannot remove the record cannot replace the file beside it either.
    with suppress(OSError):
        _record_beside(path.resolve()).unlink()


def _record_beside(path: Path) -> Path:
    return path.parent / f".{path.name}{_RECORD_SUFFIX}"


def _read_record(record: Path) -> list[str]:
    """Returns the digests in a record, which has one to a line. A missing record has none."""
    try:
        return record.read_text(encoding="ascii", errors="replace").split()
    except FileNotFoundError:
        return []


def _write_record(record: Path, digests: list[str]) -> None:
    files.write_text(record, "\n".join(digests) + "\n")
