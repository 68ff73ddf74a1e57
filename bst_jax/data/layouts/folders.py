"""Finding a publisher's files in the folder that they were unpacked to."""

from pathlib import Path

from bst_jax.data.reading.delimited import open_text
from bst_jax.data.reading.sources import existing_path, format_of
from bst_jax.errors import UserError
from bst_jax.settings import DataSettings


def given_folder(data: DataSettings) -> Path:
    """`data.path`, or the folder of the file that it names."""
    path = existing_path(data.path, "data.path")
    return path if path.is_dir() else path.parent


def files_in(folder: Path, pattern: str, required: bool = True) -> tuple[Path, ...]:
    """The files that match, in the folder or its `data/`, or else their gzipped forms."""
    for form in (pattern, f"data/{pattern}", f"{pattern}.gz"):
        if paths := sorted(path for path in folder.glob(form) if path.is_file()):
            return tuple(paths)
    if required:
        raise UserError(f"{folder} has no {pattern}. Set data.path to the data set's folder.")
    return ()


def lacks_header(path: Path) -> bool:
    """Whether the file starts with a line of comma-separated values that ends in a time."""
    if format_of(path) != "text":
        return False
    with open_text(path, "latin-1") as file:
        return file.readline(1000).strip().rpartition(",")[2].isdecimal()
