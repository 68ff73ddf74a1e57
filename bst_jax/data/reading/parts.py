"""Decides which files of a folder, a glob or an archive are the parts of its table.

A real log's folder also holds notes, checksums, backups, archives that were unpacked in place, and
perhaps a run. `sources.py` uses the functions here to leave those out.
"""

import csv
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.core.files import file_digest
from bst_jax.data.reading import formats, output_records

_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|jsonl|ndjson|parquet|pq)(\.|$)")
_NAME_OF_NOTES = re.compile(
    r"readme.*|(licen[cs]e|copying|notice|notes?|changelog|manifest|metadata|schema|checksums?"
    r"|(md5|sha\d*)(sums?)?)(\..*)?"
)
# These are the suffixes of documents, code, checksums, markers and backups.
_NAME_OF_NON_DATA = re.compile(
    r".*(~|\.(md|rst|pdf|html?|docx?|pptx?|odt|png|jpe?g|svg|py|ipynb|r|sh|sql|ya?ml|toml|xml|ini"
    r"|npz|pt|crc|(md5|sha\d*|check)(sum)?|sig|asc|done|ok|lock|meta(data)?|manifest|schema"
    r"|(bak|backup|bkp?|old|orig|save)[-_.\d]*|copy|prev|sw[op]|te?mp|crdownload))"
)
# It matches names such as part-2, 000000_0.deflate and events.2024-03-01.
_NAME_OF_NUMBERED_PART = re.compile(
    r"part([-_.\d].*)?|\d[^.]*(\.(txt|part|deflate|snappy|lzo))?|.*[-_.]\d+(\.txt)?"
)
_SAMPLE_LINES = 200


class _VersionedFormat(NamedTuple):
    """A table format whose folder keeps the rows that were deleted or replaced."""

    name: str
    marker: str  # a glob that matches something in such a folder
    live_rows_call: str = ""  # Python code that returns the current rows, for the error's advice


_VERSIONED_FORMATS = (
    _VersionedFormat("Delta Lake", "_delta_log", "deltalake.DeltaTable(PATH).to_pyarrow_table()"),
    _VersionedFormat("Iceberg", "metadata/[0-9v]*.metadata.json*"),
    _VersionedFormat("Hudi", ".hoodie"),
    _VersionedFormat("Paimon", "snapshot/snapshot-*"),
    _VersionedFormat("Lance", "_versions/*.manifest"),
)


def is_hidden(path: Path) -> bool:
    """Returns whether any name in a path is hidden, like Spark's _SUCCESS or Excel's lock files.

    A partition's folder, such as `_day=1`, is not hidden.
    """
    return any(name.startswith((".", "_", "~$")) and "=" not in name for name in path.parts)


def files_under(path: Path) -> list[Path]:
    """Returns a file itself, or a folder's files at any depth, without hidden ones and runs."""
    if not path.is_dir():
        return [path]
    files = []
    for child in sorted(path.iterdir()):
        if not is_hidden(Path(child.name)) and not _is_run_folder(child):
            files += files_under(child)
    return files


def _is_run_folder(path: Path) -> bool:
    return (path / "run.json").exists() and (path / "config.json").exists()


def is_data(path: Path) -> bool:
    """Returns whether a file that was found in a folder holds rows of the table.

    In doubt a file is data, so that it is read or refused, and never lost.
    """
    name = formats.inner_name(path).lower()
    if _is_named_as_non_data(name) or output_records.belongs_to_output(path) or _is_backup(path):
        return False
    if _TABLE_SUFFIX.search(name) or _NAME_OF_NUMBERED_PART.fullmatch(name):
        return True
    if formats.format_of(path) not in (None, "text"):
        return True
    # Under other suffixes lie programs' logs and settings, which often have one comma a line.
    min_fields = 2 if Path(name).suffix in ("", ".txt", ".dat") else 3
    return _has_delimited_rows(path, min_fields)


def _is_backup(path: Path) -> bool:
    """Returns whether a file such as a.csv.1 mostly repeats the rows of the a.csv beside it.

    If it does not, it is a rotated log, whose rows are needed.
    """
    original = path.with_name(Path(formats.inner_name(path)).stem)
    if not (_TABLE_SUFFIX.search(original.name.lower()) and original.is_file()):
        return False
    rows = set(formats.head(path).splitlines()[1:])
    original_rows = set(formats.head(original).splitlines()[1:])
    return 2 * len(rows & original_rows) > min(len(rows), len(original_rows))


def _is_named_as_non_data(name: str) -> bool:
    if _NAME_OF_NON_DATA.fullmatch(name):
        return True
    return bool(_NAME_OF_NOTES.fullmatch(name)) and not _TABLE_SUFFIX.search(name)


def _has_delimited_rows(path: Path, min_fields: int) -> bool:
    """Returns whether, under some separator, most of the first lines have equally many fields."""
    text = formats.head(path).decode("latin-1").replace("\0", "")
    text = text.replace("::", "\x01")  # The csv module takes only a separator of one character.
    lines = [line for line in re.split("[\r\n]", text) if line.strip()][:_SAMPLE_LINES]
    for separator in ",\t;|\x01 ":
        needed_fields = 3 if separator == " " else min_fields  # A checksum's line has two words.
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for field_count, row_count in Counter(map(len, rows)).most_common(1):
            if field_count >= needed_fields and row_count > max(len(lines) / 2, 1):
                return True
    return False


def without_packed_copies(paths: Sequence[Path], files: Sequence[Path]) -> list[Path]:
    """Leaves out each compressed file or archive whose contents also lie there unpacked.

    Args:
        paths: The files that would be read as the table.
        files: All the files that were found with them, whether they are data or not.
    """
    if len(files) <= 1:
        return list(paths)
    files_by_name = defaultdict(list)
    for file in files:
        files_by_name[file.name].append(file)
    return [
        path
        for path in paths
        if not (formats.is_packed(path) and _was_unpacked(path, files_by_name, paths))
    ]


def _was_unpacked(
    packed: Path, files_by_name: Mapping[str, list[Path]], table_paths: Sequence[Path]
) -> bool:
    """Returns whether each data file in `packed` has an identical copy of the same name outside."""
    has_all_copies = True
    namesakes: set[Path] = set()
    with formats.members(packed) as members:
        for name, member in members:
            if is_hidden(name) or _is_named_as_non_data(name.name.lower()):
                continue
            same_name = [file for file in files_by_name.get(name.name, ()) if file != packed]
            namesakes.update(same_name)
            digest = hashlib.file_digest(member, "sha256").hexdigest() if same_name else ""
            if digest not in map(file_digest, same_name):
                has_all_copies = False
    if has_all_copies:
        return True
    clashes = namesakes.intersection(table_paths)
    if clashes and formats.format_of(packed) in formats.ARCHIVES:
        raise UserError(
            f"{min(clashes)} may have been unpacked from {packed}, but their contents differ. "
            "Unpack what is needed and move the archive away, or give a glob without it."
        )
    return False


def refuse_versioned_tables(paths: Iterable[Path]) -> None:
    """Raises a `UserError` if a file lies inside a table of Delta Lake, Iceberg or the like."""
    folders = {folder for path in paths for folder in path.parents}
    for folder in sorted(folders):
        for table_format in _VERSIONED_FORMATS:
            if not any(folder.glob(table_format.marker)):
                continue
            means = "its engine"
            if table_format.live_rows_call:
                means = f"pyarrow.parquet.write_table({table_format.live_rows_call}, 'log.parquet')"
            raise UserError(
                f"{folder} is a table of {table_format.name}, whose files may hold rows that were "
                "deleted or replaced. Write its live rows to a Parquet file elsewhere, with "
                f"{means}."
            )
