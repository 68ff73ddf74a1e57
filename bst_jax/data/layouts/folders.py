"""Finding a publisher's files in the folder that they were unpacked to."""

import re
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.reading import formats
from bst_jax.data.reading.parts import is_data, is_hidden, without_packed_copies
from bst_jax.data.reading.sources import existing_path
from bst_jax.settings import DataSettings


def given_folder(data: DataSettings) -> Path:
    """`data.path`, or the folder of the file that it names."""
    path = existing_path(data.path, "data.path")
    return path if path.is_dir() else path.parent


def files_in(folder: Path, pattern: str, required: bool = True) -> tuple[Path, ...]:
    """The files that match, plain or compressed, in the folder or else in its `data/`."""
    for place in (folder, folder / "data"):
        forms = (pattern + suffix for suffix in ("", *formats.COMPRESSED_SUFFIXES))
        found = sorted({path for form in forms for path in place.glob(form) if path.is_file()})
        data = [path for path in found if not pattern.endswith("*") or is_data(path)]
        if paths := without_packed_copies(data, found):
            return tuple(paths)
    if required:
        raise UserError(f"{folder} has no {pattern}. Set data.path to the data set's folder.")
    return ()


def lacks_header(path: Path) -> bool:
    """Whether the file starts with a line of comma-separated values that ends in a time."""
    if formats.format_of(path) not in (None, "text", *formats.ARCHIVES):
        return False
    with formats.members(path) as members:
        start = next((file.read(1000) for name, file in members if not is_hidden(name)), b"")
    return bool(re.match(rb"[^\r\n]*,\d+ *([\r\n]|$)", start))
