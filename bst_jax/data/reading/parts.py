"""Which files of a folder, a glob or an archive are the parts of its table."""

import csv
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.core.files import file_digest
from bst_jax.data.reading import formats

_TABLES = re.compile(r"\.(csv|tsv|jsonl|ndjson|parquet|pq)(\.|$)")
_NOTES = re.compile(
    r"readme.*|(licen[cs]e|copying|notice|notes?|changelog|manifest|metadata|schema|checksums?"
    r"|(md5|sha\d*)(sums?)?)(\..*)?"
)
_NO_DATA = re.compile(  # Documents, code, checksums, markers and backups.
    r".*(~|\.(md|rst|pdf|html?|docx?|pptx?|odt|png|jpe?g|svg|py|ipynb|r|sh|sql|ya?ml|toml|xml|ini"
    r"|npz|pt|crc|(md5|sha\d*|check)(sum)?|sig|asc|done|ok|lock|meta(data)?|manifest|schema"
    r"|(bak|backup|bkp?|old|orig|save)[-_.\d]*|copy|prev|sw[op]|te?mp|crdownload))"
)
# Such as part-2, 000000_0.deflate and events.2024-03-01.
_NUMBERED = re.compile(
    r"part([-_.\d].*)?|\d[^.]*(\.(txt|part|deflate|snappy|lzo))?|.*[-_.]\d+(\.txt)?"
)
# Tables whose folders also hold deleted rows: what marks one, and the call that gives its rows.
_VERSIONED = {
    "Delta Lake": ("_delta_log", "deltalake.DeltaTable(PATH).to_pyarrow_table()"),
    "Iceberg": ("metadata/[0-9v]*.metadata.json*", ""),
    "Hudi": (".hoodie", ""),
    "Paimon": ("snapshot/snapshot-*", ""),
    "Lance": ("_versions/*.manifest", ""),
}


def is_hidden(path: Path) -> bool:
    """Such as Spark's _SUCCESS, __MACOSX and Excel's lock files, but no `_name=value` folder."""
    return any(name.startswith((".", "_", "~$")) and "=" not in name for name in path.parts)


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    inside = (p for p in sorted(path.iterdir()) if not is_hidden(Path(p.name)) and not _is_run(p))
    return [file for p in inside for file in files_under(p)]


def _is_run(path: Path) -> bool:
    """A run may be kept in its log's folder."""
    return (path / "run.json").exists() and (path / "config.json").exists()


def is_data(path: Path) -> bool:
    """In doubt a file is data, so that it is read or refused, and never lost."""
    name = formats.inner_name(path).lower()
    if _named_as_no_data(name) or _is_backup(path):
        return False
    if _TABLES.search(name) or _NUMBERED.fullmatch(name):
        return True
    if formats.format_of(path) not in (None, "text"):
        return True
    # Under other suffixes lie programs' logs and settings, which often have one comma a line.
    return _has_rows(path, 2 if Path(name).suffix in ("", ".txt", ".dat") else 3)


def _is_backup(path: Path) -> bool:
    """Beside a.csv, a.csv.1 is a backup if it repeats that file's rows, and else a rotated log."""
    original = path.with_name(Path(formats.inner_name(path)).stem)
    if not (_TABLES.search(original.name.lower()) and original.is_file()):
        return False
    own, others = ({*formats.head(file).splitlines()[1:]} for file in (path, original))
    return 2 * len(own & others) > min(len(own), len(others))


def _named_as_no_data(name: str) -> bool:
    return bool(_NO_DATA.fullmatch(name) or (_NOTES.fullmatch(name) and not _TABLES.search(name)))


def _has_rows(path: Path, least_fields: int) -> bool:
    """Whether most of the first lines have the same number of fields."""
    text = formats.head(path).decode("latin-1").replace("\0", "").replace("::", "\x01")
    lines = [line for line in re.split("[\r\n]", text) if line.strip()][:200]
    for separator in ",\t;|\x01 ":
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for fields, count in Counter(map(len, rows)).most_common(1):
            least = 3 if separator == " " else least_fields  # A checksum's line has two words.
            if fields >= least and count > max(len(lines) / 2, 1):
                return True
    return False


def without_packed_copies(paths: Sequence[Path], files: Sequence[Path]) -> list[Path]:
    """Leaves out each compressed file or archive whose contents lie among the `files` too."""
    by_name = defaultdict(list)
    for file in files:
        by_name[file.name].append(file)

    def is_copy(path: Path) -> bool:
        equal, namesakes = [], set()
        with formats.members(path) as members:
            for name, file in members:
                if not is_hidden(name) and not _named_as_no_data(name.name.lower()):
                    twins = [twin for twin in by_name[name.name] if twin != path]
                    digest = hashlib.file_digest(file, "sha256").hexdigest() if twins else ""
                    equal.append(digest in map(file_digest, twins))
                    namesakes.update(twins)
        unclear = not all(equal) and formats.format_of(path) in formats.ARCHIVES
        if unclear and (clashes := namesakes.intersection(paths)):
            raise UserError(
                f"{min(clashes)} may have been unpacked from {path}, but their contents differ. "
                "Unpack what is needed and move the archive away, or give a glob without it."
            )
        return all(equal)

    return [p for p in paths if not (len(files) > 1 and formats.is_packed(p) and is_copy(p))]


def refuse_versioned_tables(paths: Iterable[Path]) -> None:
    for folder in sorted({folder for path in paths for folder in path.parents}):
        for kind, (marker, call) in _VERSIONED.items():
            if any(folder.glob(marker)):
                way = (
                    f"pyarrow.parquet.write_table({call}, 'log.parquet')" if call else "its engine"
                )
                raise UserError(
                    f"{folder} is a table of {kind}, whose files may hold rows that were deleted "
                    f"or replaced. Write its live rows to a Parquet file elsewhere, with {way}."
                )
