"""This module helps a layout to find a publisher's files in the folder they were unpacked to."""

import re
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.reading import formats
from bst_jax.data.reading.parts import is_data, is_hidden, without_packed_copies
from bst_jax.data.reading.sources import training_data_path
from bst_jax.settings import DataSettings


def given_folder(data: DataSettings) -> Path:
    """Returns `data.path` if it is a folder, and otherwise the folder of that file."""
    path = training_data_path(data.path, "data.path")
    return path if path.is_dir() else path.parent


def files_in(folder: Path, pattern: str, required: bool = True) -> tuple[Path, ...]:
    """Returns the files that match a glob, in the folder or else in its subfolder `data`.

    A compressed file matches too, so `a.csv` finds `a.csv.gz`, unless its unpacked copy is there.
    If nothing matches and the files are `required`, it raises a `UserError`.
    """
    patterns = [pattern + suffix for suffix in ("", *formats.COMPRESSED_SUFFIXES)]
    for directory in (folder, folder / "data"):
        matches = {path for each in patterns for path in directory.glob(each)}
        files = sorted(path for path in matches if path.is_file())
        data_files = files
        if pattern.endswith("*"):  # Such a pattern also matches notes, checksums and backups.
            data_files = [path for path in files if is_data(path)]
        if paths := without_packed_copies(data_files, files):
            return tuple(paths)
    if required:
        raise UserError(f"{folder} has no {pattern}. Set data.path to the data set's folder.")
    return ()


def lacks_header(path: Path) -> bool:
    """Says whether a CSV file starts with a row of data, whose last value is an epoch time."""
    if formats.format_of(path) not in (None, "text", *formats.ARCHIVES):
        return False
    with formats.members(path) as members:
        start = next((file.read(1000) for name, file in members if not is_hidden(name)), b"")
    return bool(re.match(rb"[^\r\n]*,\d+ *([\r\n]|$)", start))
