"""A file's format, by its first bytes or else its name, and the contents of a packed file."""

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
_SUFFIXES = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
}
ARCHIVES = ("zip", "tar")
# The formats that are not read, each with the way on.
UNREAD = {
    "SQLite": "is an SQLite database. Write the table to a file, with "
    "pandas.read_sql('SELECT * FROM TABLE', sqlite3.connect(PATH)).to_parquet('log.parquet').",
    "DuckDB": "is a DuckDB database. Write the table to a file, with "
    "duckdb.connect(PATH).table('TABLE').to_parquet('log.parquet').",
    "Avro": "is an Avro file. Convert it, with "
    "polars.read_avro(PATH).write_parquet('log.parquet').",
    "7z": "is a 7z archive. Unpack it, and give the files in it.",
    "RAR": "is a RAR archive. Unpack it, and give the files in it.",
}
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
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(pa.input_stream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.input_stream, compression="lz4"),
}
_IN_WORKBOOKS = rb"xl/work|opendocument\.spreadsheet"
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_HEAD_BYTES = 2**16


def format_of(path: Path) -> str | None:
    """What the file holds once it is decompressed. None is most likely delimited text."""
    named, start = _SUFFIXES.get(Path(inner_name(path)).suffix.lower()), head(path)
    if named == "workbook":  # Most are zip archives too.
        return named
    signed = (name for name, signature in _SIGNATURES.items() if re.match(signature, start, re.S))
    kind = next(signed, named)
    if kind == "zip" and path.suffix.lower() != ".zip" and re.search(_IN_WORKBOOKS, start):
        return "workbook"
    return "json" if not named and re.match(rb'(\xef\xbb\xbf)?\s*\{ *"', start) else kind


def is_binary(path: Path) -> bool:
    """Whether the file has bytes that no text has, unless that is in UTF-16 or UTF-32."""
    start = head(path)
    wide = re.match(rb"\xff\xfe|\0{,2}\xfe\xff|(\0{,3}[ -~]\0{1,3}){4}", start)
    return not wide and bool(re.search(rb"[\0\x02-\x08]", start))


def inner_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name


def is_packed(path: Path) -> bool:
    return _decompressor(path) is not None or format_of(path) in ARCHIVES


def head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed."""
    decompress = _decompressor(path)
    try:
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # The system's errors have one, and a codec's have none.
            raise
        raise UserError(f"Cannot read {path}: {error}. Copy it again.") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding)


@contextmanager
def members(path: Path) -> Iterator[Iterator[tuple[Path, Any]]]:
    """The names and bytes of an archive's files. Any other file is its own only member."""
    kind = format_of(path)
    with open_bytes(path) as file:
        if kind == "zip":
            yield _zipped(zipfile.ZipFile(file), path)
        elif kind == "tar":
            tar = tarfile.open(fileobj=file, mode="r|")  # noqa: SIM115
            yield ((Path(m.name), tar.extractfile(m)) for m in tar if m.isfile())
        else:
            yield iter([(Path(inner_name(path)), file)])


def unpack(path: Path, folder: Path) -> None:
    folder.mkdir()
    with members(path) as found:
        for name, file in found:
            target = folder.joinpath(*(p for p in name.parts if p not in ("..", name.anchor)))
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as copy:
                shutil.copyfileobj(file, copy)


def _zipped(archive: zipfile.ZipFile, path: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    try:
        yield from ((Path(m.filename), archive.open(m)) for m in archive.filelist if not m.is_dir())
    except RuntimeError as error:  # A password, or a method such as Deflate64.
        raise UserError(f"Cannot read {path}: {error}. Unpack it, and give its files.") from None


def _decompressor(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        start = file.read(8)
    return next((call for sign, call in _DECOMPRESSORS.items() if re.match(sign, start)), None)
