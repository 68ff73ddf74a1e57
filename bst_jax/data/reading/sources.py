"""The files of a log's tables, and finding them from a path, a folder or a glob."""

import glob
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from bst_jax.errors import UserError

_FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "text"),
}
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclass(frozen=True)
class Source:
    """The files of one table, and what a layout knows of them beforehand."""

    paths: tuple[Path, ...]
    separator: str = ""
    names: tuple[str, ...] = ()  # for files without a header
    encoding: str = ""
    # More columns, as SQL over {column} names. Of several forms, the first that fits is taken.
    derived: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    constants: tuple[dict[str, str], ...] = ()  # more columns, for each file
    short_lines: bool = False  # whether a line may lack its last fields
    typed_header: bool = False  # RecBole's `name:type`
    decode: Callable[[], Iterable[pa.Table]] | None = None  # for formats that DuckDB lacks
    generated: bool = False  # one Parquet file that we wrote, from a simulation or a data frame
    stated_names: tuple[str, ...] = ()  # `names` from the user, whose files may have a header too
    name: str = ""  # for messages, if the paths mean nothing to the user

    def label(self, part: int = 0) -> str:
        return self.name or str(self.paths[min(part, len(self.paths) - 1)])  # Sheets share a file.


@dataclass(frozen=True)
class LogFiles:
    events: Source
    users: Source | None = None
    items: Source | None = None
    split_column: str = ""  # for a layout whose files are the splits

    @property
    def sources(self) -> dict[str, Source]:
        return {role: source for role, source in vars(self).items() if isinstance(source, Source)}


def format_of(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOKS


def existing_path(text: str, key: str) -> Path:
    if not text:
        raise UserError(f"{key} is not set. Add --config.{key}=YOUR_DATA.")
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check {key}.")
    return path


def find_source(text: str, key: str, without: Iterable[Path] = ()) -> Source:
    """A file, or the data files under a folder or a glob. `name=value` folders are columns."""
    pattern = Path(text).expanduser().absolute()
    if glob.has_magic(text) and not pattern.exists():
        root = next(p for p in pattern.parents if p.exists())
        matches = sorted(root.glob(str(pattern.relative_to(root))))
    else:
        root = existing_path(text, key)
        if not root.is_dir():
            return Source((root,))
        matches = [root]
    left_out = set(without)
    # Beside other data files, a workbook is someone's notes.
    for wanted in (format_of, is_workbook):
        found = (path for match in matches for path in _files_under(match, wanted))
        if paths := tuple(dict.fromkeys(path for path in found if path not in left_out)):
            break
    else:
        raise UserError(f"{pattern} holds no {', '.join(_FORMATS)} or .xlsx file. Check {key}.")
    constants = [_partitions(path.relative_to(root)) for path in paths]
    return Source(paths, constants=tuple(constants) if any(constants) else ())


def _partitions(path: Path) -> dict[str, str]:
    folders = (folder.partition("=") for folder in path.parent.parts)
    return {unquote(name): unquote(value) for name, equals, value in folders if equals}


def _files_under(path: Path, wanted: Callable[[Path], object]) -> list[Path]:
    # Such as Spark's _SUCCESS, and Excel's lock files.
    if path.name.startswith((".", "_", "~$")) and path.is_file():
        return []
    if not path.is_dir():
        return [path] if path.stat().st_size else []  # Exports leave empty parts.
    inside = [p for p in sorted(path.iterdir()) if not p.name.startswith((".", "_"))]
    return [file for p in inside if p.is_dir() or wanted(p) for file in _files_under(p, wanted)]
