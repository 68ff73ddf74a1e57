"""The digest by which stores, runs and sweeps know their data again."""

from bst_jax.core.files import digest, file_digest
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.data.reading.sql import first_row
from bst_jax.data.reading.typed import open_parquet
from bst_jax.settings import DataSettings


def content_digest(files: LogFiles, data: DataSettings) -> str:
    return digest({role: _content(source, role, data) for role, source in files.sources.items()})


def _content(source: Source, role: str, data: DataSettings) -> list:
    if not source.generated:
        return [*map(file_digest, source.paths), *source.constants]
    # The bytes of a Parquet file change with the library that wrote it. Its values do not.
    with reading(data, f"the table of {role}") as reader:
        table = open_parquet(reader.db, source.paths[0], role)
        (values,) = first_row(
            reader.db,
            f"""SELECT bit_xor(md5_number(to_json(numbered)))
            FROM (SELECT row_number() OVER () AS n, * FROM {table.relation}) AS numbered""",
        )
    return [values, *(column.name for column in table.columns)]
