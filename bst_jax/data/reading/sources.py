"""The files of a log's tables, and finding them from a path, a folder or a glob."""

import glob
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.reading import formats, parts

logger = logging.getLogger(__name__)
DERIVED_PART = r"{(\w+)}"  # a column's name in the SQL of a derived one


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
    overlapping: bool = False  # whether its files repeat each other's events, which count once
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
    behaviour: Source | None = None
    clicks: Source | None = None

    @property
    def sources(self) -> dict[str, Source]:
        return {role: source for role, source in vars(self).items() if isinstance(source, Source)}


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
        wanted = pattern.relative_to(root)
        matches = sorted(root.glob(str(wanted)))
        if not parts.is_hidden(wanted):
            matches = [path for path in matches if not parts.is_hidden(path.relative_to(root))]
    else:
        root = existing_path(text, key)
        if not root.is_dir():
            return Source((root,))
        matches = [root]
    # A glob that states how the names end means every file that it matches.
    source = source_under(root, matches, () if text.endswith("*") else matches, without)
    if not source.paths:
        raise UserError(f"{pattern} holds no data file, such as CSV or Parquet. Check {key}.")
    return source


def source_under(
    root: Path, places: Iterable[Path], stated: Iterable[Path] = (), without: Iterable[Path] = ()
) -> Source:
    """The table of the data files in these `places`, with the `stated` files whatever they hold."""
    files = list(dict.fromkeys(file for place in places for file in parts.files_under(place)))
    stated, without = set(stated), set(without)
    data = [
        path for path in files if path not in without and (path in stated or parts.is_data(path))
    ]
    parts.refuse_versioned_tables(data)
    if others := sorted({path.name for path in set(files) - without - set(data)}):
        logger.info("Left out %d file(s) as no data: %s", len(others), ", ".join(others[:10]))
    # Exports leave empty parts.
    paths = tuple(parts.without_packed_copies([p for p in data if formats.head(p)], files))
    constants = [_partitions(path.relative_to(root)) for path in paths]
    return Source(paths, constants=tuple(constants) if any(constants) else ())


def _partitions(path: Path) -> dict[str, str]:
    folders = (folder.partition("=") for folder in path.parent.parts)
    return {unquote(name): unquote(value) for name, equals, value in folders if equals}
