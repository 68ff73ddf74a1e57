"""The digest by which stores, runs and sweeps know their data again."""

import duckdb

from bst_jax.data.cache import digest
from bst_jax.data.reading.typed import open_parquet
from bst_jax.data.sources import LogFiles, Source
from bst_jax.data.sql import first_row
from bst_jax.files import file_digest


def content_digest(files: LogFiles) -> str:
    return digest({role: _content(source) for role, source in files.sources.items()})


def _content(source: Source) -> list:
    if not source.generated:
        return [*map(file_digest, source.paths), *source.constants]
    # The bytes of a Parquet file change with the library that wrote it. Its values do not.
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        table = open_parquet(db, source.paths[0], source.paths[0].stem)
        (values,) = first_row(
            db,
            f"""SELECT bit_xor(md5_number(to_json(numbered)))
            FROM (SELECT row_number() OVER () AS n, * FROM {table.relation}) AS numbered""",
        )
    return [values, *(column.name for column in table.columns)]
