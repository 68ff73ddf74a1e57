"""Describes the files of a log's tables, and finds them from a path, a folder or a glob.

A layout (see `data/layouts/`) returns `LogFiles`, which holds a `Source` for each table. The
`Reader` then opens each source. `parts.py` decides which files of a folder are data.
"""

import glob
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.reading import formats, output_records, parts

logger = logging.getLogger(__name__)
# This pattern finds each `{column}` in the SQL of a derived column.
COLUMN_PLACEHOLDER = r"{(\w+)}"


@dataclass(frozen=True)
class Source:
    """A `Source` is the files of one table, with what a layout knows of them beforehand.

    Attributes:
        paths: The files, whose rows are read one after the other.
        separator: The separator of a text file's fields. If it is empty, it is detected.
        names: The columns' names, for files without a header.
        encoding: The encoding of text files, if the layout knows it.
        derived: Further columns by name, as SQL over `{column}` names. Of several forms of SQL, the
            first whose columns the file has is used.
        constants: Further columns that have one value in each file, in the order of `paths`.
        short_lines: Whether a line may lack its last fields.
        overlapping: Whether the files repeat each other's events, which then count once.
        typed_header: Whether the header has RecBole's form, `name:type`.
        decode: A function that yields the rows, for formats that DuckDB cannot read.
        generated: Whether it is one Parquet file that we wrote, from a simulation or a data frame.
        stated_names: Column names that the user gave. Unlike with `names`, a header may exist too.
        name: What messages call the table, if its paths mean nothing to the user.
    """

    paths: tuple[Path, ...]
    separator: str = ""
    names: tuple[str, ...] = ()
    encoding: str = ""
    derived: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    constants: tuple[dict[str, str], ...] = ()
    short_lines: bool = False
    overlapping: bool = False
    typed_header: bool = False
    decode: Callable[[], Iterable[pa.Table]] | None = None
    generated: bool = False
    stated_names: tuple[str, ...] = ()
    name: str = ""

    def label(self, part: int = 0) -> str:
        """Returns what messages call one part of the table."""
        # A workbook's sheets are several parts in one file.
        return self.name or str(self.paths[min(part, len(self.paths) - 1)])


@dataclass(frozen=True)
class LogFiles:
    """`LogFiles` holds the `Source` of each table that a log has."""

    events: Source
    users: Source | None = None
    items: Source | None = None
    split_column: str = ""  # the column that names each row's split, if the layout provides one
    behaviour: Source | None = None
    clicks: Source | None = None

    @property
    def sources(self) -> dict[str, Source]:
        """The sources that are present, by their role, such as "events" or "items"."""
        return {role: source for role, source in vars(self).items() if isinstance(source, Source)}


def training_data_path(text: str, key: str) -> Path:
    """Returns the file or folder of training data that the config key `key` names as `text`.

    If that file is an output of one of our commands, it counts as the user's data from here on.
    """
    path = _require_path(text, key)
    output_records.adopt_as_data(path)
    return path


def find_training_table(text: str, key: str, without: Iterable[Path] = ()) -> Source:
    """Returns a table of training data, as `find_table` does.

    If `text` names an output of one of our commands, it counts as the user's data from here on.
    """
    source = find_table(text, key, without)
    output_records.adopt_as_data(Path(text).expanduser())
    return source


def find_table(text: str, key: str, without: Iterable[Path] = ()) -> Source:
    """Returns the table that is one file, or the data files under a folder or a glob.

    A folder named `name=value` on the way to a file gives its rows the column `name`.

    Args:
        text: The path or the glob, as the user gave it.
        key: The config key, flag or argument that gave it, for error messages.
        without: Files that belong to other tables.
    """
    pattern = Path(text).expanduser().absolute()
    if glob.has_magic(text) and not pattern.exists():
        root = next(folder for folder in pattern.parents if folder.exists())
        matches = _glob_matches(root, pattern.relative_to(root))
    else:
        root = _require_path(text, key)
        if not root.is_dir():
            return Source((root,))
        matches = [root]
    # A glob that states how the names end, like *.log, means every file that it matches.
    stated = () if text.endswith("*") else matches
    source = source_under(root, matches, stated, without)
    if not source.paths:
        raise UserError(f"{pattern} holds no data file, such as CSV or Parquet. Check {key}.")
    return source


def _require_path(text: str, key: str) -> Path:
    if not text:
        raise UserError(f"{key} is not set. Add --config.{key}=YOUR_DATA.")
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check {key}.")
    return path


def _glob_matches(root: Path, pattern: Path) -> list[Path]:
    """Returns the matches of a pattern. Hidden ones count only if the pattern is hidden itself."""
    matches = sorted(root.glob(str(pattern)))
    if parts.is_hidden(pattern):
        return matches
    return [path for path in matches if not parts.is_hidden(path.relative_to(root))]


def source_under(
    root: Path, paths: Iterable[Path], stated: Iterable[Path] = (), without: Iterable[Path] = ()
) -> Source:
    """Returns the table of the data files among and under some paths.

    Args:
        root: The folder below which `name=value` folders are columns.
        paths: Files and folders under `root`.
        stated: Files that count as data whatever their names and contents are.
        without: Files that belong to other tables.
    """
    files = list(dict.fromkeys(file for path in paths for file in parts.files_under(path)))
    stated = set(stated)
    without = set(without)
    candidates = [file for file in files if file not in without]

    outputs = output_records.outputs_among(candidates)
    if outputs:
        logger.warning(
            "Left out %d output(s) of bst_jax: %s. To read one, give its own path.",
            len(outputs),
            ", ".join(sorted(file.name for file in outputs)[:10]),
        )
    candidates = [file for file in candidates if file not in outputs]

    data_files = [file for file in candidates if file in stated or parts.is_data(file)]
    parts.refuse_versioned_tables(data_files)
    other_names = sorted({file.name for file in set(candidates) - set(data_files)})
    if other_names:
        examples = ", ".join(other_names[:10])
        logger.info("Left out %d file(s) as no data: %s", len(other_names), examples)

    nonempty_files = [file for file in data_files if formats.head(file)]  # Dumps leave empty parts.
    table_paths = tuple(parts.without_packed_copies(nonempty_files, files))
    constants = [_partition_columns(path.relative_to(root)) for path in table_paths]
    return Source(table_paths, constants=tuple(constants) if any(constants) else ())


def _partition_columns(path: Path) -> dict[str, str]:
    """Returns the columns that a path's folders state: `day=1/a.csv` gives {"day": "1"}."""
    columns = {}
    for folder in path.parent.parts:
        name, equals_sign, value = folder.partition("=")
        if equals_sign:
            columns[unquote(name)] = unquote(value)
    return columns
