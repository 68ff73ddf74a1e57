"""This module tells a file's format, and gives access to the contents of a packed file.

A file is *packed* if it is compressed, or is an archive of other files. Its format is told by its
first bytes after decompression, or else by its name, since exports often have misleading suffixes.
"""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from bst_jax.core.errors import UserError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
ARCHIVES = ("zip", "tar")
# These formats are recognised but not read. Each text follows the file's name in the error.
UNSUPPORTED = {
    "SQLite": "is an SQLite database. Write the table to a file, with "
    "pandas.read_sql('SELECT * FROM TABLE', sqlite3.connect(PATH)).to_parquet('log.parquet').",
    "DuckDB": "is a DuckDB database. Write the table to a file, with "
    "duckdb.connect(PATH).table('TABLE').to_parquet('log.parquet').",
    "Avro": "is an Avro file. Convert it, with "
    "polars.read_avro(PATH).write_parquet('log.parquet').",
    "7z": "is a 7z archive. Unpack it, and give the files in it.",
    "RAR": "is a RAR archive. Unpack it, and give the files in it.",
}

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
}
# For each binary format, a pattern for the bytes that its files start with.
_SIGNATURES = {
    "parquet": rb"PAR1\x15",
    "feather": rb"ARROW1\0|FEA1\0",
    "arrow stream": rb"\xff{4}..\0\0",
    "orc": rb"ORC.{,8}[\0-\x08]",
    "zip": rb"PK\x03\x04",
    "tar": rb".{257}ustar(\0| {2}\0)",
    "SQLite": rb"SQLite format 3\0",
    "DuckDB": rb".{8}DUCK..\0\0",
    "Avro": rb"Obj\x01",
    "7z": rb"7z\xbc\xaf",
    "RAR": rb"Rar!\x1a",
}
# For the first bytes of each kind of compressed file, the function that opens it.
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pa.input_stream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.input_stream, compression="lz4"),
}
# Most workbooks are zip archives, and these texts near the start tell them from others.
_WORKBOOK_MEMBERS = rb"xl/work|opendocument\.spreadsheet"
_JSON_OBJECT_START = rb'(\xef\xbb\xbf)?\s*\{ *"'
# Text in UTF-16 or UTF-32 starts with a byte order mark, or with letters between zero bytes.
_WIDE_TEXT_START = rb"\xff\xfe|\0{,2}\xfe\xff|(\0{,3}[ -~]\0{1,3}){4}"
_DAMAGED_FILE_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_HEAD_BYTES = 2**16


def format_of(path: Path) -> str | None:
    """Returns the format of what the file holds once it is decompressed.

    That is "text", "json", "workbook", or a binary format such as "parquet" or "zip". It is None
    if neither the bytes nor the name say anything, and the file is then most likely delimited text.
    """
    format_by_name = _FORMAT_BY_SUFFIX.get(Path(inner_name(path)).suffix.lower())
    start = head(path)
    if format_by_name == "workbook":  # Its bytes would say "zip".
        return format_by_name

    file_format = _format_by_signature(start) or format_by_name
    is_unnamed_zip = file_format == "zip" and path.suffix.lower() != ".zip"
    if is_unnamed_zip and re.search(_WORKBOOK_MEMBERS, start):
        return "workbook"
    if not format_by_name and re.match(_JSON_OBJECT_START, start):
        return "json"
    return file_format


def is_binary(path: Path) -> bool:
    """Says whether the file has control bytes, and is not text in UTF-16 or UTF-32."""
    start = head(path)
    if re.match(_WIDE_TEXT_START, start):
        return False
    return bool(re.search(rb"[\0\x02-\x08]", start))


def inner_name(path: Path) -> str:
    """Returns the file's name without a suffix for compression: `a.csv` for `a.csv.gz`."""
    return path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name


def is_packed(path: Path) -> bool:
    """Says whether the file is compressed, or is an archive."""
    return _find_decompressor(path) is not None or format_of(path) in ARCHIVES


def head(path: Path) -> bytes:
    """Returns the first bytes of the file, decompressed."""
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens the file's decompressed bytes. Damage that shows while reading is a `UserError`."""
    decompress = _find_decompressor(path)
    try:
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except (*_DAMAGED_FILE_ERRORS, OSError) as error:
        if getattr(error, "errno", None):  # The system's errors have one, and a codec's have none.
            raise
        raise UserError(f"Cannot read {path}: {error}. Copy it again.") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Opens the file's decompressed contents as text, in which every line ends in a newline."""
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding)


@contextmanager
def members(path: Path) -> Iterator[Iterator[tuple[Path, Any]]]:
    """Provides the name and the open bytes of each file in an archive.

    A member can only be read until the next one is taken. A file that is not an archive is its own
    only member.
    """
    file_format = format_of(path)
    with open_bytes(path) as file:
        if file_format == "zip":
            yield _zip_members(zipfile.ZipFile(file), path)
        elif file_format == "tar":
            tar = tarfile.open(fileobj=file, mode="r|")  # noqa: SIM115
            yield ((Path(entry.name), tar.extractfile(entry)) for entry in tar if entry.isfile())
        else:
            yield iter([(Path(inner_name(path)), file)])


def unpack(path: Path, folder: Path) -> None:
    """Writes the members of a packed file into a new folder."""
    folder.mkdir()
    with members(path) as files:
        for name, file in files:
            # A name that is absolute, or has `..`, must not lead out of the folder.
            safe_parts = [part for part in name.parts if part not in ("..", name.anchor)]
            target = folder.joinpath(*safe_parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as copy:
                shutil.copyfileobj(file, copy)


def _format_by_signature(start: bytes) -> str | None:
    """Returns the binary format whose files start with these bytes, if there is one."""
    for file_format, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return file_format
    return None


def _zip_members(archive: zipfile.ZipFile, path: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Yields the name and the open bytes of each file in the zip archive at `path`."""
    try:
        for entry in archive.filelist:
            if not entry.is_dir():
                yield Path(entry.filename), archive.open(entry)
    except RuntimeError as error:  # It needs a password, or a method such as Deflate64.
        raise UserError(f"Cannot read {path}: {error}. Unpack it, and give its files.") from None


def _find_decompressor(path: Path) -> Callable[[Path], Any] | None:
    """Returns the function that opens this compressed file, or None if it is not compressed."""
    with path.open("rb") as file:
        start = file.read(8)
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, start):
            return decompress
    return None
